"""Small simulated jobs with known answers."""

import math

import pytest

from tests.support.simulation import Simulation

FLAT_SPACE = {"x": {"uniform": [-5, 5]}, "y": {"loguniform": [1e-4, 1]}}
CONDITIONAL_SPACE = {
    "x": {"uniform": [-5, 5]},
    "model": {
        "choice": [
            {"kind": "tree", "depth": {"randint": [1, 9]}},
            {"kind": "net", "y": {"loguniform": [1e-4, 1]}, "act": {"choice": ["relu", "tanh"]}},
        ]
    },
}


def make_optuna_param(value, name=None):
    return pytest.param(value, marks=pytest.mark.slow, id=name)


def compute_distance(config):
    """Return a loss that is 0 at x = 2, y = 0.01 and, if there is a model, a net with relu."""
    model = config.get("model", config)
    if model.get("kind") == "tree":
        return (config["x"] - 2) ** 2 + 5 + model["depth"]
    return (
        (config["x"] - 2) ** 2
        + (math.log10(model["y"]) + 2) ** 2
        + 2 * (model.get("act") == "tanh")
    )


def compute_result(trial, iteration):
    return {"loss": compute_distance(trial.config) + 10 / iteration}


def simulate_search(
    search_alg,
    train=compute_result,
    config=FLAT_SPACE,
    iterations=1,
    simulation_options=None,
    **spec,
):
    base = {"search_alg": search_alg, "config": config, "metric": "loss", "mode": "min"}
    stop = {"stop": {"training_iteration": iterations}} if iterations else {}
    return Simulation(base | stop | spec, train, **(simulation_options or {}))


def get_configs(simulation):
    return [trial.config for trial in simulation.state.trials]


def get_best_trial(simulation):
    scored = [
        trial
        for trial in simulation.state.trials
        if trial.rows and not math.isnan(trial.tracked_values[0])
    ]
    return min(scored, key=lambda trial: trial.tracked_values[0])


def run_until(simulation, condition):
    while not condition(simulation):
        assert simulation.run_step(), "the experiment ended before the condition held"
    return simulation
