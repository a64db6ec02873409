import json
import math
import os
import re
import statistics
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest

from tunecli.display.dry_run import Preview
from tunecli.model.errors import TuneError
from tunecli.model.keys import flatten_dict
from tunecli.searchers.encoding import decode_coordinate, encode_number
from tunecli.spec.conversion import format_spec, load_sweep
from tunecli.spec.domains import parse_domain
from tunecli.spec.loader import load_experiments
from tunecli.worker.scripts.command_line import expand_placeholders

DATA = Path(os.environ.get("TUNECLI_TEST_DATA", "/nonexistent"))


@pytest.fixture
def load(tmp_path):
    def load_text(text):
        (tmp_path / "sweep.yaml").write_text("program: train.py\n" + text)
        return load_sweep(tmp_path / "sweep.yaml")

    return load_text


def list_configs(experiment, count=1000):
    return [point.config for point, _ in islice(Preview(experiment).iter_trials(), count)]


@pytest.mark.parametrize(
    ("definition", "quartiles"),
    [
        ("min: 0, max: 4.0", (1, 2, 3)),
        ("min: 1, max: 3", (1, 2, 3)),
        ("distribution: log_uniform, min: 0, max: 4", (math.e, math.e**2, math.e**3)),
        ("distribution: inv_log_uniform, min: 0, max: 4", (math.e**-3, math.e**-2, 1 / math.e)),
        ("distribution: log_uniform_values, min: 1e-4, max: 1", (1e-3, 1e-2, 1e-1)),
        ("distribution: inv_log_uniform_values, min: 1e-4, max: 1", (1e-3, 1e-2, 1e-1)),
        ("distribution: q_uniform, min: 1, max: 41, q: 5", (10, 20, 30)),
        ("distribution: q_log_uniform, min: 0, max: 4", (3, 7, 20)),
        ("distribution: q_log_uniform_values, min: 1, max: 10000, q: 8", (8, 96, 1000)),
        ("distribution: normal, mu: 1", (0.3255, 1, 1.6745)),
        ("distribution: q_normal, sigma: 10, q: 2", (-6, 0, 6)),
        ("distribution: log_normal", (0.5094, 1, 1.963)),
        ("distribution: q_log_normal, q: 0.1", (0.5, 1.0, 2.0)),
        ("distribution: beta, a: 2", (0.5, 0.7071, 0.866)),
        ("distribution: q_beta, a: 2, q: 0.1", (0.5, 0.7, 0.9)),
    ],
)
def test_distribution_has_expected_quartiles(load, definition, quartiles):
    experiment = load(f"method: random\nparameters: {{x: {{{definition}}}}}")
    domain = parse_domain(experiment.spec["config"]["x"])
    values = [domain.get_quantile(fraction) for fraction in (0.25, 0.5, 0.75)]
    assert values == pytest.approx(quartiles, rel=1e-3)
    assert decode_coordinate(domain, encode_number(domain, values[0])) == pytest.approx(values[0])
    if "q_" in definition:
        assert list(map(type, values)) == list(map(type, quartiles))


def test_probabilities_weight_values(load):
    definition = "{values: [a, [1], c], probabilities: [0.8, 0.2, 0]}"
    configs = list_configs(load(f"method: random\nparameters: {{x: {definition}}}"), 300)
    counts = Counter(str(config["x"]) for config in configs)
    assert counts.keys() == {"a", "[1]"}
    assert 210 < counts["a"] < 270


def test_grid_enumerates_ranges_and_applies_run_cap(load):
    text = """
method: grid
parameters:
  a: {values: [1, 1, {min: 0, max: 1}]}
  b.c: {min: 1, max: 2}
  group: {parameters: {q: {distribution: q_uniform, min: 0.1, max: 0.4, q: 0.1}}}
"""
    configs = list_configs(load(text))
    assert len(configs) == 12
    assert {config["group"]["q"] for config in configs} == {0.1, 0.2, 0.3}
    assert configs[-1] == {"a": {"min": 0, "max": 1}, "b.c": 2, "group": {"q": 0.3}}
    assert list_configs(load(text + "run_cap: 5")) == configs[:5]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("${args}", ["--a=True", "--b=False", "--c={'d': [1.0, None]}"]),
        ("${args_no_boolean_flags}", ["--a", "--c={'d': [1.0, None]}"]),
        ("${args_no_hyphens}", ["a=True", "b=False", "c={'d': [1.0, None]}"]),
        ("${args_no_equals}", ["--a", "True", "--b", "False", "--c", "{'d': [1.0, None]}"]),
        ("${args_json}", ['{"a": true, "b": false, "c": {"d": [1.0, null]}}']),
        ("${args_json_file}", ["config.json"]),
        ("--user=${envvar:SWEEP_USER}", ["--user=ada"]),
        ("{a} ${oc.env:X}", ["{a} ${oc.env:X}"]),
    ],
)
def test_command_macro_expands_as_in_wandb(load, monkeypatch, word, expected):
    monkeypatch.setenv("SWEEP_USER", "ada")
    words = json.dumps(["${env}", "${interpreter}", "${program}", word])
    command = load(f"method: grid\ncommand: {words}").spec["command"]
    config = {"a": True, "b": False, "c": {"d": [1.0, None]}}
    argv = expand_placeholders(command, config, {"config_file": "config.json"})
    assert argv == ["python", "train.py", *expected]


@pytest.mark.parametrize(
    ("options", "first_band", "last_band"),
    [("max_iter: 27, s: 2", 3, 9), ("max_iter: 10, s: 5", 1, 3), ("min_iter: 4", 4, 1_000_000)],
)
def test_early_terminate_becomes_asha_rungs(load, options, first_band, last_band):
    text = f"method: grid\nmetric: {{name: m}}\nearly_terminate: {{type: hyperband, {options}}}"
    scheduler = load(text).spec["scheduler"]
    assert (scheduler["grace_period"], scheduler["max_t"]) == (first_band, last_band)
    assert not scheduler["stop_last_trials"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method: custom", ":2:1: method.*custom"),
        ("method: bayes", "metric.name"),
        ("method: random\nmetric: {name: }", "metric.*name"),
        ("method: grid\nparameters:\n  x: {min: 0, max: 0.5}", ":4:3: .*grid.*uniform"),
        ("method: grid\nparameters: {x: {min: 0, max: 1000000000}}", "100,000"),
        ("method: random\nparameters: {x: {min: 2, max: 1}}", "2 is above 1"),
        ("method: random\nparameters: {x: {distribution: log_unifrom}}", "'log_uniform'"),
        ("method: random\nparameters: {x: [1, 2]}", "values"),
        ("method: random\nrun_cap: many", ":3:1: .*many"),
    ],
)
def test_invalid_sweep_is_rejected_at_its_key(load, text, message):
    with pytest.raises(TuneError, match=message):
        load(text)


def test_converted_spec_is_equal(load, tmp_path):
    values = '["1e-4", 1e-8, "010", "yes", None, "(1, 2)", {eval: x}]'
    experiment = load(f"method: random\nrun_cap: 3\nparameters: {{x: {{values: {values}}}}}")
    (tmp_path / "spec.yaml").write_text(format_spec(experiment.spec))
    assert load_experiments([tmp_path / "spec.yaml"])[0].spec == experiment.spec


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(DATA.glob("wandb-sweeps/*")), ids=lambda path: path.stem)
def test_public_sweep_agrees_with_wandb_sampler(path):
    expected = json.loads((DATA / "wandb-sweeps.expected.json").read_text())[path.name]
    experiment = load_sweep(path)
    assert Preview(experiment).trial_count == expected.get("trial_count")
    configs = [flatten_dict(config) for config in list_configs(experiment)]
    assert len(configs[0]) == len(expected["parameters"])
    for name, parameter in expected["parameters"].items():
        values = [config[re.sub(r"\.wbnest\[\w+\]\.", "/", name)] for config in configs]
        if "values" in parameter:
            assert set(map(repr, values)) == set(map(repr, parameter["values"])), name
        else:
            lower, upper = parameter["median_between"]
            assert lower <= statistics.median(values) <= upper, name
            assert not parameter["integer"] or set(map(type, values)) == {int}
