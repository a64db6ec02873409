"""Parsing of spec files as editors save them."""

import json
import math

import pytest

from tunecli.spec.diagnostics import SpecError
from tunecli.spec.limits import MAX_BYTES
from tunecli.spec.loader import load_experiments

CLEAN = """\
run: train.py:train
num_samples: 1000000
metric: précision
mode: max
fail_fast: true
resources_per_trial:
  cpu: 2
config:
  lr: -0.5
  名前: Zoë
  size:
    randint: [1, 100]
"""
SPEC = {
    "run": "train.py:train",
    "num_samples": 1_000_000,
    "metric": "précision",
    "mode": "max",
    "fail_fast": True,
    "resources_per_trial": {"cpu": 2},
    "config": {"lr": -0.5, "名前": "Zoë", "size": {"randint": [1, 100]}},
}
JSON = json.dumps(SPEC, indent="\t")
EQUIVALENT_FILES = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "powershell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "tabs": CLEAN.replace("  ", "\t"),
    "tab after colon": CLEAN.replace(": ", ":\t"),
    "tab on a blank line": CLEAN.replace("config:\n", "config:\n\t\n\t# remark\n").encode(),
    "curly quotes": CLEAN.replace("Zoë", "\u201cZoë\u201d"),
    "minus sign": CLEAN.replace("-0.5", "\u22120.5"),
    "quoted count": CLEAN.replace("1000000", '"1000000"').replace("cpu: 2", "cpu: '2'"),
    "quoted boolean": CLEAN.replace("true", '"True"'),
    "underscores": CLEAN.replace("1000000", "1_000_000"),
    "exponent": CLEAN.replace("1000000", "1e6"),
    "document marks": f"---\n{CLEAN}...\n---\n",
    "letter case": CLEAN.replace("run:", "Run:").replace("max", "Max").replace("cpu", "CPU"),
    "dashes": CLEAN.replace("num_samples", "num-samples"),
    "empty keys": CLEAN + "stop:\nrestore: null\nupload_dir: ''\n",
    "json": JSON,
    "json on one line": json.dumps(SPEC, separators=(",", ":"), ensure_ascii=False),
    "json with comments": "// a\n/* b\n c */" + JSON.replace(",\n", ', // it\'s "so"\n'),
    "json with a trailing comma": JSON.replace("\n}", ",\n}"),
    "json with a schema": json.dumps({"$schema": "x.json", **SPEC}),
    "json in utf-16": JSON.encode("utf-16"),
}


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_load_reads_file_variant_like_clean_file(load_spec, variant):
    spec = load_spec(EQUIVALENT_FILES[variant]).spec
    assert json.dumps(spec, sort_keys=True) == json.dumps(SPEC, sort_keys=True)


@pytest.mark.parametrize("name", ["sweep.YAML", "sweep", "sweep.txt", "sweep.json"])
def test_load_ignores_file_extension(load_spec, name):
    assert (load_spec(CLEAN, name=name).name, load_spec(JSON, name=name).spec) == ("sweep", SPEC)


def test_input_paths_are_relative_to_spec_directory(tmp_path):
    directory = tmp_path / "my [exp] é"
    directory.mkdir()
    (directory / "s.yaml").write_text("run: a.py:f\nrestore: saved")
    [experiment] = load_experiments([directory / "s.yaml"])
    assert (experiment.base_dir, experiment.spec["restore"]) == (str(directory), "saved")
    assert experiment.get_distinct_settings()[0].restore == str(directory / "saved")


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("1e-4", 1e-4),
        ("1E6", 1e6),
        ("-.5e+1", -5.0),
        ("'1e-4'", "1e-4"),
        ("2024-01-02", "2024-01-02"),
        ("12:30", "12:30"),
        ("1.2.3", "1.2.3"),
        ("0x1F", 31),
        ("-.inf", -math.inf),
        ("yes", True),
        ("~", None),
        ("=", "="),
        ("!!python/tuple [1, 2]", (1, 2)),
        ("{on: 1, true: 2}", {"on": 1, True: 2}),
    ],
)
def test_load_parses_scalars(load_spec, written, value):
    experiment = load_spec(f"run: f\nconfig:\n  x: {written}")
    assert (repr(experiment.spec["config"]["x"]), experiment.notes) == (repr(value), [])


@pytest.mark.parametrize(
    ("written", "value", "note"),
    [
        ("x: None", "None", "write null"),
        ("x: 0,001", "0,001", "is a string"),
        ("x: [64 64]", ["64 64"], "is a string"),
        ("x: 010", 10, "the number 10"),
        ("x: 1, x: 2".replace(", ", "\n  "), 2, "4:3: 'x' is given twice"),
        ("x: {choices: [1]}", {"choices": [1]}, "Did you mean 'choice'?"),
        ("x: {grid_search: [1], y: 2}", {"grid_search": [1], "y": 2}, "must be the only key"),
    ],
)
def test_load_warns_of_ambiguous_value(load_spec, written, value, note):
    experiment = load_spec(f"run: f\nconfig:\n  {written}")
    assert experiment.spec["config"]["x"] == value
    [only] = experiment.notes
    assert note in only


def test_load_preserves_json_semantics(load_spec):
    config = {"url": "http://a/*b*/ //c", "face": "\U0001f600\x85", "top": math.inf, "t": "NaN"}
    for ascii_only in (True, False):
        text = json.dumps({"run": "f", "config": config}, ensure_ascii=ascii_only)
        assert load_spec(text).spec["config"] == config


def test_load_expands_anchors_and_merge_keys(load_spec):
    experiment = load_spec("""
        run: f
        config:
          a: &a {x: 1, y: 1}
          b: &b {y: 2, z: 2}
          c: {x: 3, <<: [*a, *b]}
          same: 1
          same: 1
    """)
    assert (experiment.spec["config"]["c"], experiment.notes) == ({"x": 3, "y": 1, "z": 2}, [])


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)
)
DEEP_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99))
INVALID_FILES = {
    "latin-1": (CLEAN.replace("名前", "n").encode("latin-1"), "spec.yaml:3:11: this is not UTF-8"),
    "mixed tabs": ("run: f\nconfig:\n  a: 1\n\tb: 2", "cannot mix tabs and spaces"),
    "no-break space": ("run: f\nconfig:\n\xa0\xa0a: 1", "'\\xa0'"),
    "split curly quotes": ("run: f\nconfig: {a: [\u201cx, y\u201d]}", "curly quotes"),
    "curly quotes in a command": ("command: a --n \u201cx y\u201d", "curly quotes"),
    "no space after a colon": ("run: f\nconfig: {lr:0.1}", "needs a space"),
    "backslashes": ('run: f\nlocal_dir: "C:\\Users"', "single quotes"),
    "control character": ("run: f\nconfig: {a: \x1b}", "spec.yaml:2:13: the character '\\x1b'"),
    "markdown": ("```yaml\nrun: f\n```", "belong to Markdown"),
    "empty": ("# nothing", "is empty"),
    "a list": ("- run: f", "a spec is a mapping"),
    "two documents": ("run: f\n---\nrun: g", "second YAML document"),
    "python object": ("run: !!python/name:os.getcwd ''", "is not supported"),
    "fraction as a count": ("run: f\nnum_samples: 2.5", "an integer, not 2.5"),
    "one key in two cases": ("run: f\nseed: 1\nSeed: 2", "one setting, but they differ"),
    "alias bomb": (ALIAS_BOMB, "at most 200,000 values"),
    "alias tower": (DEEP_ALIASES, "at most 50 deep"),
    "alias cycle": ("a: &a [*a]", "inside, its anchor"),
    "deep": ("[" * 100_000, "at most 50 deep"),
    "large": (b"#" * (MAX_BYTES + 1), "at most 2,000,000 bytes"),
    "many settings": ("run: f\n" + "".join(f"k{i}: 1\n" for i in range(5000)), "5,000 values"),
    "long number": ("run: f\nseed: " + "9" * 5000, "not a valid int"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_load_error_names_cause(get_spec_error, case):
    content, cause = INVALID_FILES[case]
    assert cause in get_spec_error(content)


def test_load_names_every_unreadable_file(tmp_path):
    with pytest.raises(SpecError, match=r"(?s)absent.yaml: cannot be read.*is a directory"):
        load_experiments([tmp_path / "absent.yaml", tmp_path])


@pytest.mark.parametrize(("start", "indent"), [("run: f\n", ""), ("one:\n", "  ")])
def test_settings_limit_applies_before_file_is_parsed(get_spec_error, start, indent):
    settings = "".join(f"{indent}k{i}: 1\n" for i in range(11_000))
    assert "5,000 values" in get_spec_error(f"{start}{settings}]]] not YAML")


def test_settings_limit_excludes_config_and_is_per_experiment(load_spec):
    values = list(range(11_000))
    assert load_spec(f"run: f\nParam-Space: {{x: {values}}}").spec["config"]["x"] == values
    assert load_spec(f"one:\n  run: f\n  config: {{x: {values}}}").spec["config"]["x"] == values
    words = ["a"] * 3000
    assert load_spec("".join(f"e{i}:\n  command: {words}\n" for i in range(4))).name == "e0"
