import copy
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunecli.model.errors import TuneError
from tunecli.schedulers.mutations import Explorer
from tunecli.spec import domains


def build_explorer(mutations, resample=0, factors=(1.2, 0.8), custom=None, base_dir="."):
    explorer = Explorer(mutations, resample, factors, custom)
    explorer.set_base_dir(base_dir)
    return explorer


def collect_mutated_values(mutation, value, **options):
    explorer = build_explorer({"x": mutation}, **options)
    return {explorer.mutate_config({"x": value}, Random(seed))["x"] for seed in range(60)}


@pytest.mark.parametrize(
    ("mutation", "value", "expected"),
    [
        ({"uniform": [0, 100]}, 10, {8.0, 12.0}),
        ({"uniform": [9, 11]}, 10.0, {9.0, 11.0}),
        ({"uniform": [0, 1]}, 50.0, {1.0}),
        ({"randn": [0, 1]}, -10.0, {-8.0, -12.0}),
        ({"randint": [1, 10]}, 1, {1, 2}),
        ({"randint": [0, 10]}, 0, {0, 1}),
        ({"randint": [1, 10]}, 9, {7, 9}),
        ({"qrandint": [16, 64, 16]}, 32, {16, 48}),
        ({"quniform": [0.1, 1, 0.1]}, 0.2, {0.1, 0.3}),
        (domains.lograndint(1, 1000), 100, {80, 120}),
        ([1, 2, 3, 4], 2, {1, 3}),
        ((1, 2, 3, 4), 4, {3, 4}),
        ([0.1, 1.0, 10.0, 100.0], 1, {0.1, 10.0}),
        ({"choice": ["a", "b", "c"]}, "unlisted", {"a", "b", "c"}),
        (lambda: 7, 1, {1, 2}),
        (lambda: 7, 10.0, {8.0, 12.0}),
        (lambda: "drawn", "text", {"drawn"}),
        (lambda: False, True, {False}),
    ],
)
def test_explorer_perturbs_value_to_neighbour(mutation, value, expected):
    assert sorted(map(repr, collect_mutated_values(mutation, value))) == sorted(map(repr, expected))


def test_explorer_resamples_regardless_of_value():
    assert collect_mutated_values([1, 2, 3, 4, 5], 1, resample=1) == {1, 2, 3, 4, 5}


@given(
    st.sampled_from(
        [
            domains.uniform(-1, 1),
            domains.loguniform(1e-5, 1),
            domains.quniform(-1, 1, 0.25),
            domains.randint(-3, 4),
            domains.qrandint(3, 50, 8),
            domains.qlograndint(2, 500, 2),
        ]
    ),
    st.tuples(st.floats(0.01, 100), st.floats(0.01, 100)),
    st.integers(),
)
def test_explorer_keeps_value_in_domain(domain, factors, seed):
    explorer = build_explorer({"x": domain}, 0.2, factors)
    rng = Random(seed)
    config = explorer.fill_missing_keys({}, rng)
    for _ in range(20):
        config = explorer.mutate_config(config, rng)
        assert domain.lower <= config["x"] <= domain.upper
        assert type(config["x"]) is (int if domain.integer else float)
        assert not domain.q or config["x"] % domain.q == 0


@pytest.mark.parametrize("mutations", [{"opt": {"lr": [5]}}, {"opt/lr": [5]}, {"opt.lr": [5]}])
def test_explorer_mutates_nested_keys_in_copy(mutations):
    config = {"opt": {"lr": 1, "beta": 2}, "depth": 3}
    original_config = copy.deepcopy(config)
    explorer = build_explorer(mutations)
    assert explorer.mutate_config(config, Random(0)) == {"opt": {"lr": 5, "beta": 2}, "depth": 3}
    assert explorer.fill_missing_keys(config, Random(0)) == config == original_config
    assert explorer.fill_missing_keys({}, Random(0)) == {"opt": {"lr": 5}}


def test_explorer_loads_references_lazily_and_calls_custom_function_last(tmp_path):
    (tmp_path / "exploring.py").write_text(
        "open(__file__ + '.loaded', 'w').close()\n"
        "def draw(): return 4\n"
        "def double(config):\n"
        "    config['sizes'].append(2 * config['x'])\n"
        "    return config\n"
    )
    explorer = build_explorer(
        {"x": "exploring.py:draw"}, 1, custom="exploring.py:double", base_dir=tmp_path
    )
    assert not (tmp_path / "exploring.py.loaded").exists()
    source_config = {"x": 1, "sizes": []}
    assert explorer.mutate_config(source_config, Random(0)) == {"x": 4, "sizes": [8]}
    assert source_config == {"x": 1, "sizes": []}


@pytest.mark.parametrize(
    ("mutations", "custom", "pattern"),
    [
        ({}, None, "hyperparam_mutations.* custom_explore_fn"),
        ({"a": {"b": 0.1}}, None, "hyperparam_mutations.a.b: .* not 0.1"),
        ({"a": []}, None, "hyperparam_mutations.a: .*at least one"),
        ({"a": {"uniform": [2, 1]}}, None, "hyperparam_mutations.a: .*lower"),
        ({"a": {"grid_search": [1, 2]}}, None, "not grid_search"),
        ({"a": [{"uniform": [0, 1]}]}, None, "hyperparam_mutations.a: .*distributions"),
        ({"a": {"logunifrom": [0.1, 1]}}, None, "Did you mean 'loguniform'"),
        ({"a": {"b": [0.1, 1]}}, None, "does not fit the config"),
        ({}, "absent.py:explore", "absent.py"),
        ({}, lambda config: None, "custom_explore_fn .* not None"),
        ({}, lambda config: config["b"], "raised KeyError: 'b'"),
    ],
)
def test_explorer_rejects_invalid_mutation(mutations, custom, pattern):
    with pytest.raises(TuneError, match=pattern):
        build_explorer(mutations, custom=custom).mutate_config({"a": 1}, Random(0))
