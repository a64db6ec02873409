"""Optuna's samplers across resumes, and what a user's sampler sees."""

import itertools

import pytest

from tests.support.search_jobs import (
    CONDITIONAL_SPACE,
    FLAT_SPACE,
    compute_distance,
    get_configs,
    run_until,
    simulate_search,
)
from tunecli import searchers

pytestmark = pytest.mark.slow


@pytest.fixture
def optuna():
    return pytest.importorskip("optuna")


def assert_resumes_change_nothing(search_alg, resume_counts, **spec):
    expected = get_configs(simulate_search(search_alg, **spec).run())
    simulation = simulate_search(search_alg, **spec)
    for count in resume_counts:
        run_until(
            simulation, lambda simulation, count=count: len(simulation.state.trials) >= count
        ).kill_and_resume()
    assert get_configs(simulation.run()) == expected


@pytest.mark.parametrize("config", [FLAT_SPACE, CONDITIONAL_SPACE | {"g": {"grid_search": [1, 2]}}])
@pytest.mark.parametrize(
    "search_alg",
    [
        {"type": "tpe", "points_to_evaluate": [{"x": 1}]},
        {"type": "cmaes", "popsize": 4},
        {"type": "nsga2", "population_size": 5},
    ],
)
def test_built_in_sampler_gives_the_same_configs_after_resumes(search_alg, config):
    assert_resumes_change_nothing(search_alg, (3, 12, 17), config=config, num_samples=22)


def test_tpe_discards_the_same_points_after_a_resume(monkeypatch):
    monkeypatch.setattr("tunecli.searchers.optuna_search._MAX_STUDY_SIZE", 35)
    monkeypatch.setattr("tunecli.searchers.observations.MAX_OBSERVATIONS", 28)
    assert_resumes_change_nothing("tpe", (40,), num_samples=50)


@pytest.mark.parametrize("name", ["TPESampler", "CmaEsSampler", "QMCSampler"])
def test_seeded_user_sampler_gives_the_same_configs_after_resumes(optuna, name):
    sampler = getattr(optuna.samplers, name)(seed=1)
    search_alg = searchers.OptunaSearch(sampler=sampler, points_to_evaluate=[{"x": 1}])
    assert_resumes_change_nothing(search_alg, (3, 12), num_samples=16)


def test_unseeded_user_sampler_resumes_without_repeating(optuna):
    search_alg = searchers.OptunaSearch(sampler=optuna.samplers.TPESampler())
    simulation = simulate_search(search_alg, config=CONDITIONAL_SPACE, num_samples=14)
    run_until(simulation, lambda simulation: len(simulation.state.trials) >= 6).kill_and_resume()
    assert len({config["x"] for config in get_configs(simulation.run())}) == 14


def test_user_sampler_proposes_as_in_plain_optuna(optuna):
    def objective(trial):
        x = trial.suggest_float("x", -5, 5)
        return compute_distance({"x": x, "y": trial.suggest_float("y", 1e-4, 1, log=True)})

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=1))
    study.optimize(objective, n_trials=14)
    search_alg = searchers.OptunaSearch(sampler=optuna.samplers.TPESampler(seed=1))
    simulation = simulate_search(search_alg, num_samples=14).run()
    assert get_configs(simulation) == [trial.params for trial in study.trials]


def test_partial_fixed_sampler_fixes_real_values(optuna):
    fixed = {"y": 0.01, "layers": 3, "act": "tanh", "batch": 64, "q": 0.3, "n": 8, "z": 0.25}
    config = FLAT_SPACE | {
        "layers": {"randint": [1, 9]},
        "act": {"choice": ["relu", "tanh"]},
        "batch": {"choice": [16, 32, 64, 128]},
        "q": {"quniform": [0, 1, 0.1]},
        "n": {"qlograndint": [2, 64, 2]},
        "z": {"randn": [0, 1]},
    }
    sampler = optuna.samplers.PartialFixedSampler(fixed, optuna.samplers.RandomSampler(seed=1))
    variants = {"base": {}, "wide": {"y": {"loguniform": [1e-6, 1]}}}
    search_alg = searchers.OptunaSearch(sampler=sampler)
    configs = get_configs(
        simulate_search(search_alg, config=config, variants=variants, num_samples=3).run()
    )
    assert [{name: config[name] for name in fixed} for config in configs] == [fixed] * 6
    assert {type(config["n"]) for config in configs} == {int}


def test_grid_sampler_runs_each_point_once_and_ends(optuna):
    grid = {"x": [-1.0, 2.0], "y": [0.001, 0.01, 0.1]}
    simulation = simulate_search(
        searchers.OptunaSearch(sampler=optuna.samplers.GridSampler(grid)), num_samples=9
    )
    run_until(simulation, lambda simulation: len(simulation.state.trials) >= 3).kill_and_resume()
    points = sorted((config["x"], config["y"]) for config in get_configs(simulation.run()))
    assert points == list(itertools.product(grid["x"], grid["y"]))
