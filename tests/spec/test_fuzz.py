"""Whatever is typed, the get_value is an experiment that works or a SpecError."""

import json
import os
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunecli.spec.changes import check_extension
from tunecli.spec.diagnostics import SpecError
from tunecli.spec.domains import OPERATORS
from tunecli.spec.experiment import Experiment
from tunecli.spec.loader import apply_resume_overrides
from tunecli.spec.schema import get_key_schemas

SPEC = """\
sweep:
  run: {grid_search: [a.py:f, PPO]}
  env: "CartPole-v1"
  metric: score
  mode: max
  scheduler: {type: asha, max_t: 9}
  stop: {n: 3, loss: {below: 1e-3}}
  resources_per_trial: {cpu: {eval: 1 + spec.config.model.depth}}
  variants: {a: {lr: 1}, b: {model.depth: 2}}
  config:
    lr: &lr {loguniform: [1e-4, 1]}
    model:
      <<: {depth: 1}
      sizes:
        - *lr
"""
FRAGMENTS = [
    *"{}[]:,-&*!|>'\"#%@`\t\n\r \\\x00\xa0\u201c\ufeff\u2028",
    "<<: ",
    "!!int ",
    "? ",
    "---\n",
    "//",
    "/*",
    "1e999",
    "*lr",
    ": ~",
]
WORDS = [
    *sorted(OPERATORS),
    *("type", "asha", "tpe", "max", "Min", "below", "plateau", "std", "cpu", "custom_resources"),
    *(
        "a",
        "a.b",
        "0",
        "loss",
        "a.py:f",
        "1e3",
        "",
        "spec.config.a",
        "spec",
        "s3://b",
        "env",
        "mode",
    ),
    *("metric", "num_to_keep", "checkpoint_score_order", "model", "depth", "sizes", "lr"),
]
SCALARS = st.sampled_from(WORDS) | st.sampled_from(
    [None, True, False, 0, 1, 2, -1, 0.5, 1e308, 5e-324, float("inf"), float("nan"), 10**400]
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(SCALARS, inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(sorted(OPERATORS)), st.lists(inner, max_size=3), max_size=1
        )
    ),
    max_leaves=6,
)
KEYS = st.sampled_from(list(get_key_schemas())) | st.sampled_from(
    ["config", "variants", "stop", "run"]
)
EDITS = st.lists(
    st.tuples(st.integers(0, len(SPEC)), st.integers(0, 9), st.sampled_from(FRAGMENTS)), max_size=3
)
PATHS = st.builds(
    lambda head, rest: ".".join([head, *rest]), KEYS, st.lists(st.sampled_from(WORDS), max_size=3)
)
SLOW_EXAMPLE_COUNT = int(os.environ.get("TUNECLI_FUZZ_EXAMPLES", 500))
EXAMPLE_COUNTS = pytest.mark.parametrize(
    "examples", [60, pytest.param(SLOW_EXAMPLE_COUNT, marks=pytest.mark.slow)]
)


def assert_usable_or_rejected(make_experiment):
    try:
        experiment = make_experiment()
        points = [
            *islice(experiment.space.iterate_points(0, 0), 5),
            *experiment.space.get_smoke_points(0),
        ]
        for point in points:
            experiment.build_plan(0).get_settings(point.overrides)
    except SpecError as error:
        assert str(error).strip()
        return
    stored = Experiment.from_json(experiment.name, experiment.spec, experiment.base_dir)
    assert stored == experiment
    assert check_extension(experiment, stored) == []
    assert repr(stored.space.get_smoke_points(0)) == repr(experiment.space.get_smoke_points(0))


def run_fuzzer(examples, strategy, make_experiment):
    @settings(max_examples=examples)
    @given(strategy)
    def check_value(value):
        assert_usable_or_rejected(lambda: make_experiment(value))

    check_value()


@EXAMPLE_COUNTS
def test_load_handles_corrupted_text(load_spec, examples):
    def apply_edits(edits):
        text = SPEC
        for at, length, fragment in edits:
            text = text[:at] + fragment + text[at + length :]
        return text.encode()

    run_fuzzer(examples, EDITS.map(apply_edits) | st.binary(max_size=20), load_spec)


@EXAMPLE_COUNTS
def test_from_json_handles_arbitrary_values(examples):
    specs = st.builds(
        dict.__or__,
        st.sampled_from([{"run": "f"}, {"command": "c"}]),
        st.dictionaries(KEYS, VALUES, max_size=2),
    )
    run_fuzzer(examples, specs, lambda spec: Experiment.from_json("e", spec))


@EXAMPLE_COUNTS
def test_set_handles_arbitrary_overrides(load_spec, examples):
    experiment = load_spec(SPEC)
    texts = VALUES.map(json.dumps) | st.lists(st.sampled_from([*FRAGMENTS, "\udcff"])).map("".join)
    overrides = st.builds("{}={}".format, PATHS, texts) | st.text(max_size=8)

    def extend_experiment(overrides):
        new = apply_resume_overrides(experiment, overrides)
        assert_usable_or_rejected(lambda: (check_extension(experiment, new), new)[1])
        return new

    run_fuzzer(examples, st.lists(overrides, min_size=1, max_size=2), extend_experiment)
