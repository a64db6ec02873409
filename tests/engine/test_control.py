"""Stopping trials and adding points, under every built-in scheduler and searcher."""

import random

import pytest

from tests.support.simulation import Simulation
from tunecli.model import events
from tunecli.model.trial import Cause, Status
from tunecli.searchers.added_points import build_added_point
from tunecli.spec.experiment import Experiment

BASE_SPEC = {
    "config": {"x": {"uniform": [0, 1]}, "y": {"uniform": [0, 1]}},
    "metric": "score",
    "mode": "max",
    "num_samples": 8,
    "stop": {"training_iteration": 9},
}
PBT = {"type": "pbt", "perturbation_interval": 2, "hyperparam_mutations": {"x": [0.1, 0.9]}}
STRATEGIES = [
    {},
    {"repeats": 2},
    {"scheduler": {"type": "asha", "max_t": 9}},
    {"scheduler": {"type": "asha", "max_t": 9, "promotion": True}},
    {"scheduler": {"type": "hyperband", "max_t": 9}},
    {"scheduler": "median"},
    {"scheduler": PBT},
    {"scheduler": PBT | {"synch": True}},
    {"search_alg": "qmc"},
    pytest.param({"search_alg": "tpe"}, marks=pytest.mark.slow),
    {"search_alg": "gp"},
    {"search_alg": {"type": "genetic", "population_size": 4}},
    {"search_alg": "auto"},
]


def train(trial, iteration):
    return {"score": trial.config["x"] * iteration}


def add_point(simulation, values):
    space = Experiment.from_json("simulated", simulation.spec).space
    point = build_added_point(space, values, 0, simulation.state.added_point_count)
    simulation.engine.queue_point(point, simulation.now)


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
def test_engine_honours_random_stops_and_additions_across_kills(strategy):
    for seed in range(3):
        rng = random.Random(seed)
        simulation = Simulation(BASE_SPEC | strategy, train, workers=3)
        stopped_indices = set()
        added_values = []
        while simulation.run_step():
            unfinished = [trial for trial in simulation.state.trials if not trial.ended]
            action = rng.random()
            if action < 0.04 and unfinished:
                trial = rng.choice(unfinished)
                simulation.engine.stop_trial(trial, simulation.now)
                stopped_indices.add(trial.index)
            elif action < 0.08 and unfinished and len(added_values) < 3:
                added_values.append(rng.choice([rng.random(), 2.0]))
                add_point(simulation, {"x": added_values[-1]})
            simulation.process_engine_output()
            if unfinished and rng.random() < 0.02:
                simulation.kill_and_resume()

        state = simulation.state
        assert {trial.status for trial in state.trials} == {Status.TERMINATED}
        points = [repeats[0].point for repeats in state.trials_by_point.values()]
        assert [point.config["x"] for point in points if point.is_added] == added_values
        assert len(points) == 8 + len(added_values)
        requested_indices = set()
        for event in simulation.journal:
            if isinstance(event, events.StopRequested):
                requested_indices.add(event.trial)
            assert not (isinstance(event, events.Started) and event.trial in requested_indices)
        assert requested_indices == stopped_indices


def test_stopped_trial_checkpoints_and_is_not_revived():
    simulation = Simulation(BASE_SPEC | {"num_samples": 1}, train)
    simulation.run_step()
    simulation.engine.stop_trial(simulation.state.trials[0], simulation.now)
    simulation.process_engine_output()
    simulation.run()
    simulation.spec["stop"] = {"training_iteration": 20}
    simulation.kill_and_resume()
    (trial,) = simulation.run().state.trials
    assert (trial.cause, trial.reason, trial.failures) == (Cause.USER, "stopped by user", 0)
    assert trial.at_checkpoint
    assert trial.iteration < 9


def test_added_point_precedes_the_searchers_and_informs_it():
    simulation = Simulation(BASE_SPEC | {"search_alg": "gp"}, train)
    add_point(simulation, {"x": 0.25})
    assert simulation.state.planned_trial_count == 9
    assert simulation.run().state.trials[1].config["x"] == 0.25
    (evaluated_points,) = simulation.engine.history.searcher.tried.values()
    assert evaluated_points[0].shares["x"] == pytest.approx(0.25)
    assert evaluated_points[0].scores() == [0.25 * 9]


@pytest.mark.parametrize("search_alg", ["random", "gp", "auto"])
def test_added_point_reaches_metric_target_in_run_with_tasks(search_alg):
    config = BASE_SPEC["config"] | {"env": {"grid_search": ["a", "b"]}}
    spec = BASE_SPEC | {"config": config, "search_alg": search_alg, "metric_target": 15}
    simulation = Simulation(spec, train)
    add_point(simulation, {"x": 2.0, "env": "b"})
    assert len(simulation.run().state.trials) <= 3


def test_added_point_does_not_count_towards_max_trials():
    simulation = Simulation(BASE_SPEC | {"search_alg": "gp", "max_trials": 3}, train)
    add_point(simulation, {"x": 0.25})
    assert len(simulation.run().state.trials) == 4
    assert simulation.state.trials[1].point.memo is not None
