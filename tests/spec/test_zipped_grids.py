"""The spec key `zip`, a run's first variants, and points with given values."""

import random

import pytest

from tunecli.model.errors import TuneError
from tunecli.spec.changes import check_extension, keep_base_variant
from tunecli.spec.experiment import Experiment
from tunecli.spec.pinning import pin_to_point

CONFIG = {
    "lr": {"grid_search": [1, 2, 2]},
    "data": {"batch": {"grid_search": [10, 20, 30]}},
    "depth": {"grid_search": [5, 6]},
}
PAIRS = {(1, 10), (2, 20), (2, 30)}


def build_experiment(config=CONFIG, **keys):
    spec = {"run": "train", "config": config, "zip": [["lr", "data.batch"]], **keys}
    return Experiment.from_json("zipped", spec)


def get_pair(point):
    return point.config["lr"], point.config["data"]["batch"]


def test_zip_pairs_grid_values():
    space = build_experiment().space
    points = list(space.iterate_points(0, 0))
    assert space.combination_count == len({point.key for point in points}) == 6
    assert set(map(get_pair, points)) == set(map(get_pair, space.get_smoke_points(0))) == PAIRS


def test_zip_leaves_out_a_key_that_a_variant_fixes():
    space = build_experiment(variants={"paired": {}, "fixed": {"lr": 7}}).space
    pairs = {get_pair(point) for point in space.iterate_points(0, 0)}
    assert pairs == PAIRS | {(7, 10), (7, 20), (7, 30)}


@pytest.mark.parametrize(
    ("groups", "config", "expected"),
    [
        ([["lr", "depth"]], {}, "lr has 3, depth has 2"),
        ([["lr", "dept"]], {}, r"'dept'.*\n.*'depth'"),
        ([["lr", "lr"]], {}, "'lr' more than once"),
        (["lr", "depth"], {}, "zip.0 must be a list"),
        ([["lr", "depth"]], {"depth": {"choice": [1, 2, 3]}}, "'depth' is not a grid_search"),
        ([["lr", "depth"]], {"depth": [1, 2, 3]}, "'depth' is not a grid_search"),
    ],
)
def test_zip_rejects_invalid_groups(groups, config, expected):
    with pytest.raises(TuneError, match=expected):
        build_experiment(CONFIG | config, zip=groups)


def test_zip_extension_keeps_existing_pairs():
    def build_with(rates, batches):
        grids = {"lr": {"grid_search": rates}, "data": {"batch": {"grid_search": batches}}}
        return build_experiment(grids)

    old = build_with([1, 2], [10, 20])
    assert check_extension(old, build_with([0, 1, 2], [5, 10, 20])) == ["config"]
    with pytest.raises(TuneError, match="zip pairs"):
        check_extension(old, build_with([0, 1, 2], [10, 20, 30]))


def test_zip_is_dropped_when_pinned_to_a_point():
    experiment = build_experiment()
    assert not pin_to_point(experiment, next(experiment.space.iterate_points(0, 0))).notes


def test_given_values_keep_their_pairs():
    space = build_experiment().space
    for seed in range(10):
        rng = random.Random(seed)
        assert get_pair(space.sample_point_with_values({"depth": 9}, "", rng)) in PAIRS
        assert get_pair(space.sample_point_with_values({"data.batch": 10}, "", rng)) == (1, 10)
        assert space.sample_point_with_values({"lr": 8}, "", rng).config["lr"] == 8
    fixed_points = space.with_fixed_values({"lr": 1}).iterate_points(0, 0)
    assert list(map(get_pair, fixed_points)) == [(1, 10), (1, 10)]


def test_given_values_select_the_variant_that_has_them():
    variants = {"small": {"width": 1}, "large": {"width": 2}}
    space = build_experiment(variants=variants).space
    for seed in range(5):
        point = space.sample_point_with_values({"width": 2}, "", random.Random(seed))
        assert point.variant == "large"


def test_first_variant_keeps_the_original_points():
    old = build_experiment()
    edited = build_experiment(variants={"deep": {"depth": 50}})
    new = keep_base_variant(old, edited)
    assert check_extension(old, new) == ["variants"]
    points = list(new.space.iterate_points(0, 0))
    assert points[:6] == list(old.space.iterate_points(0, 0))
    assert [point.variant for point in points[6:]] == ["deep"] * 3
    assert check_extension(new, keep_base_variant(new, edited)) == []
