import itertools
import random
import statistics
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunecli.model.errors import TuneError
from tunecli.model.events import Created
from tunecli.searchers.base import NoPoint
from tunecli.searchers.random_search import FixedPoints, RandomSearch
from tunecli.spec import domains
from tunecli.spec.diagnostics import SpecError
from tunecli.spec.domains import Choice, choice, parse_domain, sample_from, uniform
from tunecli.spec.experiment import Experiment


def make_grid(*values):
    return {"grid_search": list(values)}


def make_space(config, **keys):
    return Experiment("e", "f", config=config, **keys).space


def get_configs(config, seed=0, sample=0, **keys):
    return [point.config for point in make_space(config, **keys).iterate_points(seed, sample)]


def test_grid_order_matches_ray():
    found = get_configs({"b": make_grid("x", [make_grid(1, 2)]), "a": make_grid(0, 1)})
    pairs = [(0, "x"), (1, "x"), (0, [1]), (0, [2]), (1, [1]), (1, [2])]
    assert [(config["a"], config["b"]) for config in found] == pairs
    assert list(found[0]) == ["b", "a"]


def test_large_grid_is_lazy():
    huge = make_space({f"k{i:02}": make_grid(*range(10)) for i in range(12)})
    assert huge.combination_count == 10**12
    assert [p.config["k00"] for p in itertools.islice(huge.iterate_points(0, 0), 3)] == [0, 1, 2]
    assert len(huge.get_smoke_points(0)) == 10


def test_equal_grid_values_have_distinct_keys():
    assert (
        len(
            {
                combination.key
                for combination in make_space(
                    {"a": make_grid(1, 1, 1.0, True, "1")}
                ).iterate_combinations()
            }
        )
        == 5
    )


def test_literal_passes_value_unchanged():
    assert get_configs({"a": ({"literal": make_grid(1, 2)}, make_grid(3))}) == [
        {"a": (make_grid(1, 2), 3)}
    ]


def test_variants_replace_operators_and_nested_keys():
    base = {"lr": make_grid(1, 2), "model": {"depth": 1, "eval": False}, "sizes": [1, 2]}
    variants = {"a": None, "b": {"lr": 3, "model.eval": True, "sizes/0": uniform(5, 5)}}
    points = list(make_space(base, variants=variants).iterate_points(0, 0))
    assert [(p.variant, p.config["lr"]) for p in points] == [("a", 1), ("a", 2), ("b", 3)]
    assert points[2].config == {"lr": 3, "model": {"depth": 1, "eval": True}, "sizes": [5, 2]}
    assert points[2].varied == {"sizes/0": 5}


def test_env_and_variants_merge_into_each_grid_config():
    found = get_configs(make_grid({"a": 1}, {"a": 2}), env="E", variants={"v": {"b": 0}})
    assert found == [{"a": 1, "env": "E", "b": 0}, {"a": 2, "env": "E", "b": 0}]


def test_varied_prefixes_config_key_that_collides_with_spec_key():
    point = next(
        Experiment("e", make_grid("f"), config={"run": make_grid(1)}).space.iterate_points(0, 0)
    )
    assert point.varied == {"config/run": 1, "run": "f"}


@pytest.mark.parametrize(
    "hidden",
    [
        choice([[make_grid(1, 2), make_grid(3, 4)]]),
        {"eval": str([make_grid(1, 2), make_grid(3, 4)])},
    ],
)
def test_nested_grid_expands_under_random_search(hidden):
    points = list(make_space({"a": hidden, "u": uniform(0, 1)}).iterate_points(0, 0))
    assert [point.config["a"] for point in points] == [[1, 3], [2, 3], [1, 4], [2, 4]]
    assert len({point.key for point in points}) == 4
    assert len({point.config["u"] for point in points}) == 1


def test_resolve_point_draws_selected_option_with_scoped_names():
    branches = [{"lr": uniform(0, 1)}, {"lr": make_grid(5, 6)}]
    searched = make_space({"opt": choice(branches), "twice": {"eval": "2 * spec.config.opt.lr"}})
    [combination] = searched.iterate_combinations()
    names = []
    for index, lr in enumerate((0.5, 6)):
        requested = {}

        def draw_value(name, domain, index=index, requested=requested):
            assert name not in requested
            requested[name] = domain
            return index if isinstance(domain, Choice) else 0.5

        point = searched.resolve_point(combination, "key", draw_value, random.Random(0))
        assert (point.key, point.config) == ("key", {"opt": {"lr": lr}, "twice": 2 * lr})
        assert point.varied["opt/lr"] == lr
        names.append(list(requested))
    assert names[0][0] == names[1][0] == "opt"
    assert names[0][1] != names[1][1]


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("spec.config.z * 2", 6),
        ("spec['config']['z'] + spec.stop.n", 12),
        ("spec.config.m", {"items": 3}),
        ("spec.config.m.items", 3),
        ("spec.config.get('absent', 4)", 4),
        ("spec.config.sizes + [0]", [3, 6, 0]),
        ("[2 ** i for i in range(spec.config.z)]", [1, 2, 4]),
        ("f'{math.sqrt(4):.1f}' if spec.config.z > 2 else None", "2.0"),
        ("np.random.randint(5, 6, size=2)", [5, 5]),
        ("[64] * np.random.randint(2, 3) + list(np.random.randint(5, 6, 1))", [64, 64, 5]),
        ("[2 * x for x in np.random.randint(5, 6, size=(1, 2))[0]]", [10, 10]),
        ("max(random.choice([1]), round(np.exp(0)))", 1),
    ],
)
def test_eval_reads_values_in_any_order(expression, value):
    config = {
        "a": {"eval": expression},
        "m": {"items": {"eval": "spec.config.z"}},
        "sizes": [make_grid(3), {"eval": "spec.config.sizes[0] * 2"}],
        "z": {"eval": "1 + 2"},
    }
    assert repr(get_configs(config, stop={"n": 9})[0]["a"]) == repr(value)


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("spec.config.lrr", "Did you mean 'lr'"),
        ("lr", "Did you mean 'spec.config.lr'"),
        ("spec.config.a", "depends on itself"),
        ("spec", "depends on itself"),
        ("1 +", "one expression"),
        ("x = 1", "one expression"),
        ("open('x')", "'open' is not one of"),
        ("__import__('math')", "is not one of"),
        ("().__class__", "not arbitrary Python"),
        ("spec._resolution", "not arbitrary Python"),
        ("(lambda: 1)()", "not arbitrary Python"),
        ("np.load('x')", "np.load is not available"),
        ("random.random", "itself, not a value"),
        ("np.random.rand(2) * 2", "arithmetic on an np.random array"),
        ("[1, 1] + np.random.rand(2, 3)[0][:2]", "arithmetic on an np.random array"),
        ("9 ** 9 ** 9", "too large"),
        ("range(10 ** 12)", "too large"),
        ("round(1, -10 ** 9)", "too large"),
        ("np.random.rand(10 ** 6, 10 ** 6)", "too large"),
        ("np.random.uniform(size=10 ** 12)", "too large"),
        ("random.choices([1], k=10 ** 12)", "too large"),
        ("'%999999999999d' % 1", "too large"),
        ("f'{1:999999999999}'", "narrower"),
        ("'a'.ljust(10 ** 12)", "not allowed"),
        ("[[0] * 10000] * 10000", "more than 100,000 values"),
        ("[np.random.choice(99999, 1, False) for _ in range(999)]", "more than 100,000 values"),
    ],
)
def test_eval_errors_are_raised_on_load(expression, cause):
    with pytest.raises(SpecError, match=cause):
        make_space({"a": {"eval": expression}, "lr": 1})


def test_eval_rejects_exponential_result():
    config = {"k00": {"a": 1}}
    for level in range(40):
        config[f"k{level + 1:02}"] = {key: {"eval": f"spec.config.k{level:02}"} for key in "ab"}
    with pytest.raises(SpecError, match="more than 10,000 values"):
        make_space(config)


def test_sample_from_accepts_spec_config_or_no_argument():
    counter = itertools.count()
    config = {
        "a": sample_from(lambda spec: spec.config.n + 1),
        "b": sample_from(lambda config: config["a"] + 1),
        "c": sample_from(lambda: np.int64(next(counter))),
        "n": make_grid(1),
    }
    assert repr(get_configs(config)) == repr([{"a": 2, "b": 3, "c": 0, "n": 1}])


def test_seed_determines_all_samples_and_preserves_global_generators():
    config = {
        "domain": uniform(0, 1),
        "eval": {"eval": "random.random()"},
        "numpy": {"eval": "np.random.rand()"},
        "function": sample_from(lambda _: random.random()),
        "legacy": sample_from(lambda _: np.random.rand()),
    }
    state = random.getstate()
    drawn = [get_configs(config, *where)[0] for where in [(1, 0), (1, 0), (2, 0), (1, 1)]]
    assert drawn[0] == drawn[1]
    assert len({value for item in drawn for value in item.values()}) == 15
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("operator", "values"),
    [
        ({"randint": [-1, 2]}, {-1, 0, 1}),
        ({"randint": ["1", 3e0]}, {1, 2}),
        ({"qrandint": [1, 10, 5]}, {5, 10}),
        ({"qrandint": [1, 3]}, {1, 2}),
        ({"lograndint": [1, 5]}, {1, 2, 3, 4}),
        ({"qlograndint": [2, 8, 2]}, {2, 4, 6, 8}),
        ({"quniform": [0.1, 0.4, 0.1]}, {0.1, 0.2, 0.3, 0.4}),
        ({"qloguniform": [0.5, 1.5, 0.5]}, {0.5, 1.0, 1.5}),
        ({"choice": ["a", None]}, {"a", None}),
    ],
)
def test_discrete_domain_samples_exactly_its_values(operator, values):
    domain = parse_domain(operator)
    drawn = [
        *domain.sample(size=300, random_state=0),
        domain.get_quantile(0),
        domain.get_quantile(1 - 1e-16),
    ]
    assert set(map(repr, drawn)) == set(map(repr, values))
    assert parse_domain(domain.to_operator()) == domain


def test_samples_follow_their_distributions():
    searched = make_space(
        {
            "log": domains.loguniform(1e-4, 1),
            "n": domains.qrandn(5, 2, 0.5),
            "c": choice(["a", "b"]),
        }
    )
    drawn = [next(searched.iterate_points(0, sample)).config for sample in range(2000)]
    assert sum(item["log"] < 1e-2 for item in drawn) == pytest.approx(1000, abs=70)
    assert Counter(item["c"] for item in drawn)["a"] == pytest.approx(1000, abs=70)
    normal = [item["n"] for item in drawn]
    assert (statistics.mean(normal), statistics.stdev(normal)) == pytest.approx((5, 2), abs=0.15)
    assert all(value % 0.5 == 0 for value in normal)


@pytest.mark.parametrize(
    "operator",
    [
        {"uniform": [2, 1]},
        {"uniform": [1]},
        {"uniform": [0, float("inf")]},
        {"uniform": [False, True]},
        {"loguniform": [0, 1]},
        {"quniform": [0.1, 1, 0.25]},
        {"randn": [0, 0]},
        {"randint": [1, 1]},
        {"randint": [0, 1.5]},
        {"qrandint": [1, 4, 5]},
        {"choice": "ab"},
    ],
)
def test_parse_domain_rejects_malformed_operator(operator):
    with pytest.raises(TuneError, match=next(iter(operator))):
        parse_domain(operator)


def begin_search(experiment, searcher):
    searcher.begin(experiment.space, experiment.build_plan(0))
    return searcher


def get_suggestions(searcher):
    return list(iter(searcher.suggest, NoPoint.EXHAUSTED))


def test_random_search_runs_only_what_is_missing():
    config = {"a": make_grid(1, 2), "u": uniform(0, 1)}
    first = get_suggestions(
        begin_search(Experiment("e", "f", config=config, num_samples=30), RandomSearch())
    )
    longer = Experiment("e", "f", config=config, num_samples=60)
    resumed = begin_search(longer, RandomSearch())
    for index, point in enumerate(first):
        resumed.observe(Created(index, 0.0, point, 0, "", ""))
    assert first + get_suggestions(resumed) == get_suggestions(begin_search(longer, RandomSearch()))
    assert (len(first), resumed.planned()) == (60, 120)


def test_points_to_evaluate_come_first():
    config = {"a": make_grid(1, 2), "m": {"u": uniform(0, 1), "k": 0}}
    experiment = Experiment("e", "f", config=config, num_samples=3)
    searcher = begin_search(experiment, RandomSearch([{"a": 7, "m": {"u": 8}}, {"m.u": 9}]))
    points = get_suggestions(searcher)
    varied = [{"a": 7, "m/u": 8}, {"a": 1, "m/u": 9}, {"a": 2, "m/u": 9}]
    assert [point.varied for point in points[:3]] == varied
    assert len(points) == searcher.planned() == 5
    with pytest.raises(TuneError, match="'b' is not a key"):
        begin_search(experiment, RandomSearch([{"b": 1}]))


def test_planned_counts_what_will_run():
    hidden = Experiment("e", "f", config={"a": choice([0, make_grid(1, 2, 3)])}, num_samples=9)
    searcher = begin_search(hidden, RandomSearch())
    points = get_suggestions(searcher)
    assert searcher.planned() == len(points) > 9
    assert begin_search(Experiment("e", "f", num_samples=-1), RandomSearch()).planned() is None
    assert get_suggestions(FixedPoints(points)) == points


TREES = st.recursive(
    st.integers(0, 3) | st.just({"uniform": [0, 1]}),
    lambda inner: (
        st.dictionaries(st.sampled_from("abc"), inner, min_size=1)
        | st.builds(
            lambda kind, options: {kind: options},
            st.sampled_from(["grid_search", "grid_search", "choice"]),
            st.lists(inner, min_size=1, max_size=3),
        )
    ),
    max_leaves=8,
)


def extend_grids(tree):
    """Return `tree` with one more value at the front of each grid."""
    if isinstance(tree, list):
        return [extend_grids(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    return {
        k: ["new"] * (k == "grid_search") + extend_grids(v)
        if isinstance(v, list)
        else extend_grids(v)
        for k, v in tree.items()
    }


@given(TREES, TREES)
def test_extended_space_keeps_every_point(first, second):
    old = make_space({"x": first}, variants={"v": {"y": second}})
    new = make_space(
        {"x": extend_grids(first)}, variants={"u": {}, "v": {"y": extend_grids(second)}}
    )
    points = list(new.iterate_points(3, 1))
    by_key = {point.key: point for point in points}
    assert len(by_key) == len(points)
    assert all(by_key[point.key] == point for point in old.iterate_points(3, 1))
    assert old.combination_count == len(list(old.iterate_combinations()))


def test_smoke_points_cover_all_grid_values_and_variants():
    config = {
        "a": make_grid(1, 2, 3),
        "b": make_grid("x", make_grid("y", "z")),
        "c": choice([0, make_grid(8, 9)]),
    }
    points = make_space(config, variants={"v": {}, "w": {"d": make_grid(4, 5)}}).get_smoke_points(0)
    used = {value for point in points for value in (point.variant, *point.config.values())}
    assert used >= {1, 2, 3, 4, 5, 8, 9, "x", "y", "z", "v", "w"}
    assert len({point.key for point in points}) == len(points) == 4
