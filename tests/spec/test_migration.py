"""Recorded specs with constructs that a new spec may not have."""

import pytest

from tunecli.spec import key_checks, resolver, variant_merging
from tunecli.spec.changes import check_extension
from tunecli.spec.diagnostics import SpecError
from tunecli.spec.experiment import Experiment
from tunecli.spec.loader import apply_resume_overrides
from tunecli.spec.migration import migrate_recorded_spec, remove_migration_marks
from tunecli.spec.trees import get_children

RANGE = {"min": 0, "max": 1}
ARRAY_PRODUCT = {"eval": "np.random.rand(1) * 2"}
RECORDED_KEYS = [
    {"config": {"clip": RANGE}},
    {"config": {"clip": {"grid_search": [RANGE, {"inner": [RANGE]}]}}},
    {"config": {"x": {"choice": [{"_type": "choice", "_value": [{"uniform": [0, 1]}]}, 0]}}},
    {"config": {"clip": RANGE | {"axis": 1}}, "variants": {"a": {"clip": {"min": 2, "max": 3}}}},
    {"config": {"clip": RANGE}, "variants": {"a": {"clip.min": -1}}},
    {"config": {"sizes": [1]}, "variants": {"a": {"sizes[0]": 2}}},
    {"config": {"net": {"sizes": [1]}}, "variants": {"a": {"net.sizes[0]": 2}}},
    {"config": {"x": {"grid_search": [ARRAY_PRODUCT, {"choice": [ARRAY_PRODUCT]}]}}},
    {"max_failures": {"eval": "len(np.random.rand(1) * 2)"}},
]


def get_points(experiment):
    return [*experiment.space.iterate_points(0, 0), *experiment.space.iterate_points(0, 1)]


def get_types(value):
    types = {type(value)}
    for key, item in get_children(value):
        types |= {type(key)} | get_types(item)
    return types


@pytest.mark.parametrize("keys", RECORDED_KEYS)
def test_migration_keeps_points_of_spec_that_is_now_rejected(keys, monkeypatch):
    spec = {"run": "f", "num_samples": 2, **keys}
    with pytest.raises(SpecError):
        Experiment.from_json("e", spec)
    with monkeypatch.context() as patch:  # The behaviour before these checks existed.
        patch.setattr(key_checks, "check_foreign_ranges", lambda spec, diagnostics: None)
        patch.setattr(variant_merging, "reject_bracket_index", lambda tree, path: None)
        patch.setattr(resolver, "RandomArray", list)
        expected_points = get_points(Experiment.from_json("e", spec))

    recorded = Experiment.from_json("e", migrate_recorded_spec(spec))
    extended = apply_resume_overrides(recorded, ["num_samples=3"])
    assert check_extension(recorded, extended) == ["num_samples"]
    assert get_points(recorded) == get_points(extended) == expected_points
    for point in get_points(extended):
        types = get_types([point.config, point.varied, point.overrides])
        assert types <= {dict, list, str, int, float}
    stored_spec = remove_migration_marks(recorded.spec)
    assert (stored_spec, get_types(stored_spec)) == (spec, get_types(spec))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("{clip: {min: 2, max: 3}}", r"variants\.b\.clip"),
        ("{'sizes[0]': 2}", r"sizes\.0"),
        ("{x: {eval: 'np.random.rand(1) * 2'}}", r"config\.x"),
    ],
)
def test_migration_does_not_exempt_values_added_on_resume(values, expected):
    config = {"clip": RANGE, "sizes": [1]}
    spec = {"run": "f", "num_samples": 2, "config": config, "variants": {"a": {}}}
    recorded = Experiment.from_json("e", migrate_recorded_spec(spec))
    with pytest.raises(SpecError, match=expected):
        apply_resume_overrides(recorded, [f"variants.b={values}"])
