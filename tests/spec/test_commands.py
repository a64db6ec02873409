import csv
import io
import json
import re
import subprocess
import sys

import pytest
import yaml
from jsonschema import Draft202012Validator
from msgspec.structs import asdict

from tests.support.project import REPOSITORY_ROOT
from tunecli.display import dry_run
from tunecli.model.plan import TrialSettings
from tunecli.spec import limits
from tunecli.spec.domains import OPERATORS
from tunecli.spec.key_aliases import KEY_ALIASES
from tunecli.spec.schema import get_key_schemas, get_searchable_keys, load_schema

DOCS = REPOSITORY_ROOT / "docs"
SPEC = """
    run: train.py:train
    repeat: 1
    repeats: 2
    config: {x: {grid_search: ["[red]|", .nan]}}
"""


def test_validate_imports_no_user_code_or_heavy_library(project):
    project.write("train.py", "raise SystemExit(9)")
    project.write("spec.yaml", SPEC)
    result = project.run_cli("validate", "spec.yaml", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.stdout == "spec.yaml is valid: spec, 4 trials\n"
    assert "note: spec.yaml:2:1: 'repeat' is deprecated" in result.stderr
    assert not re.search(r"\| +(numpy|rich|simpleeval|pandas)$", result.stderr, re.MULTILINE)
    assert sorted(path.name for path in project.path.iterdir()) == ["spec.yaml", "train.py"]


def test_validate_reports_every_file(project):
    project.write("a.yaml", "run: f\nsed: 1")
    project.write("b.yaml", "{run: f, metric: a, mode: max, repeats: 2,\n scheduler: asha}")
    result = project.run_cli("validate", "a.yaml", "b.yaml", status=2)
    assert result.stdout == ""
    assert re.fullmatch(r"(?s)a.yaml:2:1: unknown key.*\n\nb.yaml:2:2: 'repeats'.*", result.stderr)


def test_schema_command_prints_self_contained_schema(project):
    schema = json.loads(project.run_cli("schema").stdout)
    references = set(re.findall(r'"\$ref": "(.*?)"', json.dumps(schema)))
    assert all(reference.startswith("#/") for reference in references)
    is_valid = Draft202012Validator(schema).is_valid
    good = {"run": "f", "config": {"a": [{"uniform": [0, 1]}]}, "scheduler": {"type": "asha"}}
    assert is_valid(good)
    assert is_valid({"name": good})
    for invalid in ({"sed": 1}, {"config": {"a": {"uniform": [0]}}}, {"search_alg": "tep"}):
        assert not is_valid(good | invalid)
    assert not is_valid({"name": {"seed": 1}})


@pytest.mark.slow
def test_schema_satisfies_metaschema():
    Draft202012Validator.check_schema(load_schema())


def test_import_jsonschema_without_formats_restores_sys_modules():
    code = (
        "from tunecli.spec.validation import import_jsonschema_without_formats as f; f();"
        "import sys; assert 'jsonschema' in sys.modules and 'idna' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def get_dry_run_output(capsys, experiment, output_format):
    dry_run.print_dry_run([experiment], output_format, ["from the runner"])
    captured = capsys.readouterr()
    assert "note: from the runner" in captured.err
    return captured.out


def test_dry_run_supports_every_output_format(load_spec, capsys):
    experiment = load_spec(SPEC)
    report = json.loads(get_dry_run_output(capsys, experiment, "json"))
    [listed] = report["experiments"]
    assert (listed["name"], listed["trial_count"], len(report["notes"])) == ("spec", 4, 2)
    assert [trial["config"]["x"] for trial in listed["trials"]] == ["[red]|"] * 2 + ["NaN"] * 2
    rows = list(csv.DictReader(io.StringIO(get_dry_run_output(capsys, experiment, "csv"))))
    assert rows[1] == {"experiment": "spec", "id": "00001", "repeat": "1", "x": "[red]|"}
    assert "00001  1       [red]|\n" in get_dry_run_output(capsys, experiment, "table")
    assert r"| 00001 | 1 | \[red\]\| |" in get_dry_run_output(capsys, experiment, "markdown")


def test_dry_run_shows_a_value_that_a_variant_fixes(load_spec, capsys):
    experiment = load_spec(
        "{run: f, config: {x: {grid_search: [1]}}, variants: {a: {x: 5}, b: {}}}"
    )
    rows = csv.DictReader(io.StringIO(get_dry_run_output(capsys, experiment, "csv")))
    assert [row["x"] for row in rows] == ["5", "1"]


@pytest.mark.parametrize(
    ("keys", "count", "listed"),
    [
        ("num_samples: -1", None, 1000),
        ("num_samples: 1e9, repeats: 3", 3 * 10**9, 1000),
        ("num_samples: 5, search_alg: 'absent.py:Mine'", 5, 0),
    ],
)
def test_dry_run_lists_only_what_is_known(load_spec, capsys, keys, count, listed):
    [found] = json.loads(get_dry_run_output(capsys, load_spec(f"{{run: f, {keys}}}"), "json"))[
        "experiments"
    ]
    assert (found["trial_count"], len(found["trials"])) == (count, listed)


def get_first_column_names(page):
    fields = re.findall(r"(?m)^\| (`.*?) \|", (DOCS / page).read_text())
    return {name for field in fields for name in re.findall(r"`([\w$]+)", field)}


def test_reference_lists_exactly_the_schema_keys():
    aliases = {path[0] for path in KEY_ALIASES}
    assert get_first_column_names("spec.md") == get_key_schemas().keys() | aliases
    assert get_first_column_names("search-space.md") == OPERATORS
    assert all(key.get("description") for key in get_key_schemas().values())
    assert set(load_schema()["$defs"]["isOperator"]["propertyNames"]["enum"]) == OPERATORS
    assert aliases - get_key_schemas().keys() == {"loggers", "num_trials"}


def test_plan_fields_match_spec_keys_and_defaults(load_spec):
    given = {"repeats": 3, "time_budget_s": 4.5, "iteration_budget": 6, "fail_fast": True}
    for_trials = {"checkpoint_freq": 7, "keep_checkpoints_num": 8, "trial_timeout_s": 9}
    plan = load_spec(json.dumps({"run": "f", **given, **for_trials})).build_plan(0)
    assert given.items() <= asdict(plan).items()
    assert for_trials.items() <= asdict(plan.get_settings({})).items()
    plan = load_spec("run: f").build_plan(0)
    fields = asdict(plan) | asdict(plan.get_settings({}))
    stated = {name: key["default"] for name, key in get_key_schemas().items() if "default" in key}
    assert {name: fields.get(name, default) for name, default in stated.items()} == stated


def test_searchable_keys_are_trial_settings():
    renamed = {"resources_per_trial": "resources", "checkpoint_score_attr": "checkpoint_score"}
    fields = {renamed.get(key, key) for key in get_searchable_keys()}
    assert "stop" in fields and fields <= set(TrialSettings.__struct_fields__)


def test_reference_states_schema_defaults_and_limits():
    text = (DOCS / "spec.md").read_text()
    stated = dict(re.findall(r"(?m)^\| `(\w+)` \| `([^`]*)` \|", text))
    defaults = {name: key["default"] for name, key in get_key_schemas().items() if "default" in key}
    assert {name: yaml.safe_load(stated[name]) for name in defaults} == defaults
    numbers = set(re.findall(r"\d[\d,]*\d", text.partition("## Limits")[2]))
    assert {f"{limit:,}" for name, limit in vars(limits).items() if name.isupper()} <= numbers
