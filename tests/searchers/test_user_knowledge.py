"""`constraints`, `warm_start` and `points_to_evaluate`, with every searcher that learns."""

import shutil
from itertools import pairwise
from statistics import fmean, median

import pytest

from tests.support.earlier_runs import write_ray_run
from tests.support.search_jobs import (
    CONDITIONAL_SPACE,
    FLAT_SPACE,
    compute_distance,
    compute_result,
    get_configs,
    make_optuna_param,
    simulate_search,
)
from tunecli.model.errors import TuneError
from tunecli.model.leaderboard import find_leaders

GENETIC = {"type": "genetic", "population_size": 8, "max_generation": 20}
NSGA2 = {"type": "nsga2", "population_size": 8}
learning_searchers = pytest.mark.parametrize(
    "search_alg",
    [
        "auto",
        "gp",
        pytest.param(GENETIC, id="genetic"),
        make_optuna_param("tpe"),
        make_optuna_param("cmaes"),
        make_optuna_param(NSGA2, "nsga2"),
    ],
)
LATENCY_LIMIT = {"latency": {"below": -1}}


def compute_result_with_latency(trial, iteration):
    return compute_result(trial, iteration) | {"latency": trial.config["x"]}


def get_winner(simulation):
    (leader,) = find_leaders(simulation.state)
    return leader.trials[0]


def compute_corner_result(trial, iteration):
    """The optimum is at x = 4, far from the centre, where a cold search starts."""
    return {"loss": (trial.config["x"] - 4) ** 2 + 10 / iteration}


@pytest.fixture(scope="module")
def earlier_run(tmp_path_factory):
    """A run of `compute_corner_result` on another scale."""

    def train(trial, iteration):
        return {"loss": 1000 + 50 * compute_corner_result(trial, iteration)["loss"]}

    simulation = simulate_search("random", train, iterations=4, num_samples=30).run()
    return write_ray_run(tmp_path_factory.mktemp("earlier"), simulation)


@learning_searchers
def test_constraints_steer_search_away_from_infeasible_optimum(search_alg):
    def get_late_latencies(**spec):
        simulation = simulate_search(
            search_alg, compute_result_with_latency, iterations=8, num_samples=30, **spec
        ).run()
        return simulation, [config["x"] for config in get_configs(simulation)[12:30]]

    simulation, latencies = get_late_latencies(constraints=LATENCY_LIMIT)
    _, unconstrained_latencies = get_late_latencies()
    assert median(latencies) < -0.5 < median(unconstrained_latencies)
    assert -3.5 < get_winner(simulation).config["x"] <= -1
    assert get_winner(simulation).rows == 8


def test_auto_promotes_no_trial_known_to_be_infeasible():
    simulation = simulate_search(
        "auto",
        compute_result_with_latency,
        iterations=20,
        iteration_budget=120,
        constraints=LATENCY_LIMIT,
    ).run()
    infeasible_trials = [trial for trial in simulation.state.trials if trial.config["x"] > -1]
    assert infeasible_trials and all("latency" in trial.reason for trial in infeasible_trials)


def test_auto_meets_constraint_that_only_late_results_satisfy():
    def train(trial, iteration):
        return compute_result(trial, iteration) | {"accuracy": iteration - trial.config["x"]}

    constraints = {"accuracy": 20}
    simulation = simulate_search(
        "auto", train, iterations=20, iteration_budget=200, constraints=constraints
    ).run()
    assert -2 < get_winner(simulation).config["x"] <= 0


@pytest.mark.parametrize("latency", [{}, {"latency": float("nan")}, {"latency": 0}])
def test_constraints_give_no_leader_without_feasible_value(latency):
    simulation = simulate_search(
        "auto",
        lambda trial, iteration: compute_result(trial, iteration) | latency,
        iterations=8,
        iteration_budget=50,
        constraints=LATENCY_LIMIT,
    ).run()
    assert simulation.state.iteration_count == 50 and not find_leaders(simulation.state)


def test_constraints_exclude_config_with_one_infeasible_repeat():
    def train(trial, iteration):
        return {"loss": trial.config["x"], "latency": int(trial.index == 1)}

    simulation = simulate_search(
        "random",
        train,
        config={"x": {"grid_search": [1, 2]}},
        repeats=2,
        constraints={"latency": {"below": 0.6}},
    ).run()
    assert get_winner(simulation).config == {"x": 2}


@learning_searchers
def test_warm_start_begins_near_earlier_optimum(search_alg, earlier_run):
    simulation = simulate_search(
        search_alg, compute_corner_result, iterations=8, num_samples=6, warm_start=earlier_run
    ).run()
    positions = [config["x"] for config in get_configs(simulation)]
    assert len(positions) == 6 and positions[0] == pytest.approx(4, abs=0.7)
    assert median(positions[:3]) > 2


@pytest.mark.parametrize(
    ("config", "expected_x"),
    [
        ({"x": {"uniform": [3, 6]}}, 4),
        ({"x": {"uniform": [-5, 0]}}, 0),
        ({"x": {"choice": [-4, 0, 4]}, "y": FLAT_SPACE["y"]}, None),
        (FLAT_SPACE | {"z": {"choice": ["a", "b"]}, "w": {"randint": [0, 9]}}, 4),
        (FLAT_SPACE | {"dataset": {"grid_search": ["new", "newer"]}}, 4),
        (CONDITIONAL_SPACE, 4),
    ],
    ids=["shifted", "narrowed", "no-shared-option", "added-keys", "added-grid", "added-branches"],
)
def test_warm_start_adapts_to_changed_space(config, expected_x, earlier_run):
    spec = {"config": config, "iterations": 8, "num_samples": 10, "warm_start": earlier_run}
    if expected_x is None:
        with pytest.raises(TuneError, match="warm_start"):
            simulate_search("auto", compute_corner_result, **spec)
        return
    simulation = simulate_search("auto", compute_corner_result, **spec).run()
    assert get_configs(simulation)[0]["x"] == pytest.approx(expected_x, abs=0.7)


def test_auto_recovers_from_misleading_warm_start(earlier_run):
    def train(trial, iteration):
        return {"loss": (trial.config["x"] + 3) ** 2 + 10 / iteration}

    simulation = simulate_search(
        "auto", train, iterations=20, iteration_budget=120, warm_start=earlier_run
    ).run()
    assert get_winner(simulation).config["x"] == pytest.approx(-3, abs=0.5)


@pytest.mark.parametrize(
    ("search_alg", "spec", "expected"),
    [
        ("random", {}, "does not learn"),
        ("gp", {"metric": "error"}, "'error'"),
        ("gp", {"warm_start": "absent"}, "absent does not exist"),
    ],
)
def test_warm_start_rejects_unusable_setting(search_alg, spec, expected, earlier_run):
    with pytest.raises(TuneError, match=expected):
        simulate_search(search_alg, **{"warm_start": earlier_run} | spec)


@pytest.mark.parametrize("default_x", [2.3, -4.5], ids=["good", "bad"])
def test_auto_samples_near_default_until_it_is_outweighed(default_x):
    search_alg = {"type": "auto", "points_to_evaluate": [{"x": default_x, "y": 0.01}]}
    simulation = simulate_search(search_alg, iterations=20, iteration_budget=120).run()
    assert fmean(abs(config["x"] - default_x) for config in get_configs(simulation)[1:3]) < 2
    assert compute_distance(get_winner(simulation).config) < 0.5


@pytest.mark.parametrize("search_alg", ["gp", make_optuna_param("tpe")])
def test_searcher_tries_every_discrete_config_before_repeating(search_alg):
    config = {
        "x": {"randint": [0, 5]},
        "model": {"choice": [{"y": 1}, {"y": {"choice": [0.001, 0.01, 0.1]}}]},
    }
    simulation = simulate_search(search_alg, config=config, num_samples=22).run()
    configs = list(map(repr, get_configs(simulation)))
    assert len(configs) == 22 and len(set(configs[:20])) == 20


def test_auto_evaluates_no_near_duplicates():
    simulation = simulate_search(
        "auto",
        compute_corner_result,
        config={"x": FLAT_SPACE["x"]},
        iterations=32,
        iteration_budget=200,
    ).run()
    positions = sorted(config["x"] for config in get_configs(simulation))
    gaps = sorted(high - low for low, high in pairwise(positions))
    assert gaps[1] > 0.1  # Two startup configs may be neighbours.


TRAIN = """
    import math

    def train(config):  # The loss is lowest early in a run with a high rate, and then overfits.
        for epoch in range(1, 9):
            progress = config["lr"] * epoch
            yield {"loss": math.exp(-progress) + 0.1 * progress + epoch / 20, "cost": config["lr"]}
"""
SPEC = """
    run: train.py:train
    config: {lr: {loguniform: [0.01, 1]}}
    metric: loss
    mode: min
    seed: 0
    stop: {training_iteration: 8}
    search_alg: auto
    iteration_budget: 40
    constraints: {cost: {below: 0.2}}
"""


@pytest.mark.slow
def test_commands_agree_on_feasible_full_length_winner(project):
    project.write("train.py", TRAIN)
    project.write("spec.yaml", SPEC)
    (experiment,) = project.run_cli_json("run", "spec.yaml", "-j1")["experiments"]
    best = experiment["best"]
    assert best["iterations"] == 8 and best["config"]["lr"] <= 0.2
    assert project.run_cli_json("analyze", experiment["path"])["best"]["id"] == best["id"]
    assert "Basis:" in project.run_cli("analyze", experiment["path"]).stdout
    rerun = project.run_cli_json("run", "spec.yaml", "--from-best", experiment["path"])
    assert rerun["experiments"][0]["best"]["value"] == best["value"]

    options = ["--set", f"warm_start={experiment['path']}", "--set", "name=warm"]
    (warm,) = project.run_cli_json("run", "spec.yaml", "-j1", *options)["experiments"]
    shutil.rmtree(experiment["path"])
    process = project.run_cli("resume", warm["path"], "--set", "iteration_budget=44")
    assert "without warm_start" in process.stderr and "Basis:" in process.stdout
