"""Search ranges in another tool's syntax."""

import pytest

from tunecli.model.trial import Point
from tunecli.spec.pinning import pin_to_point


@pytest.mark.parametrize(
    ("mapping", "expected"),
    [
        ("{min: 0.001, max: 0.1}", "{uniform: [0.001, 0.1]}"),
        ("{min: 1, max: 4}", "{randint: [1, 5]}"),
        ("{distribution: log_uniform_values, min: 0.01, max: 1}", "{loguniform: [0.01, 1]}"),
        ("{distribution: q_uniform, min: 0, max: 8, q: 2}", "{quniform: [0, 8, 2]}"),
        ("{distribution: normal, mu: 0, sigma: 2}", "{randn: [0, 2]}"),
        ("{values: [16, 32]}", "{choice: [16, 32]}"),
        ("{type: float, low: 0.01, high: 1, log: true}", "{loguniform: [0.01, 1]}"),
        ("{type: range, bounds: [0.0, 1.0]}", "{uniform: [0.0, 1.0]}"),
        ("{_type: choice, _value: [1, 2]}", "{choice: [1, 2]}"),
    ],
)
def test_load_rejects_identical_samples_from_foreign_range(get_spec_error, mapping, expected):
    message = get_spec_error(f"run: f\nnum_samples: 3\nconfig:\n  model:\n    x: {mapping}")
    assert "config.model.x" in message
    assert expected in message


def test_load_warns_of_range_that_may_be_data(load_spec):
    spec = "run: f\nnum_samples: 3\nconfig: {lr: {uniform: [0, 1]}, clip: {min: 0.0, max: 1.0}}"
    [note] = load_spec(spec).notes
    assert "config.clip" in note


@pytest.mark.parametrize(
    "config",
    ["{min: 0, max: 1}", "{x: {literal: {min: 0, max: 1}}}", "{x: {min: 0, max: 1, axis: 2}}"],
)
def test_load_accepts_mapping_that_is_no_range(load_spec, config):
    assert not load_spec(f"run: f\nnum_samples: 3\nconfig: {config}").notes


def test_pin_to_point_accepts_config_value_that_resembles_range(load_spec):
    config = {"layers": [{"_type": "choice", "_value": [1]}], "clip": {"min": 0, "max": 1}}
    assert not pin_to_point(load_spec("run: f"), Point("key", config)).notes
