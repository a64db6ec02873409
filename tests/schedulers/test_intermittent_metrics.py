"""Schedulers, searchers and stop rules with a metric that only some iterations measure."""

import math

import pytest

import tunecli as tune
from tests.support.simulation import Simulation
from tunecli.model import events, leaderboard
from tunecli.model.objectives import Objective
from tunecli.model.state import ExperimentState
from tunecli.model.trial import CheckpointRecord, Point, Status

METRIC = "evaluation/episode_reward_mean"
PBT = {
    "type": "pbt",
    "time_attr": "training_iteration",
    "perturbation_interval": 3,
    "hyperparam_mutations": {"x": {"uniform": [0, 1]}},
}


def evaluate_every_fourth_iteration(trial, iteration):
    if iteration % 4:
        return {"loss": 1.0}
    reward = trial.config["x"] + iteration / 1000
    return {"loss": 1.0, "evaluation": {"episode_reward_mean": reward}}


def build_spec(**keys):
    return {
        "metric": METRIC,
        "mode": "max",
        "num_samples": 12,
        "config": {"x": {"uniform": [0, 1]}},
        "stop": {"training_iteration": 19},
        **keys,
    }


@pytest.mark.parametrize(
    "scheduler",
    [
        {"type": "asha"},
        {"type": "asha", "promotion": True},
        {"type": "hyperband"},
        {"type": "median", "time_attr": "training_iteration", "grace_period": 1},
        PBT,
        PBT | {"synch": True},
    ],
    ids=["asha", "promotion", "hyperband", "median", "pbt", "synchronous_pbt"],
)
def test_scheduler_acts_only_on_measured_values_across_a_resume(scheduler):
    simulation = Simulation(build_spec(scheduler=scheduler), evaluate_every_fourth_iteration, 2)
    for _ in range(60):
        simulation.run_step()
    simulation.kill_and_resume()
    trials = simulation.run().state.trials
    assert {trial.status for trial in trials} == {Status.TERMINATED}
    pruned_iterations = [trial.iteration for trial in trials if trial.iteration < 19]
    decisions = [event.decision for event in simulation.journal if type(event) is events.Decided]
    assert pruned_iterations or any(decision.exploit for decision in decisions)
    assert all(iteration >= 4 for iteration in pruned_iterations)
    if scheduler["type"] != "median":  # It also compares the latest value when a peer catches up.
        assert all(iteration % 4 == 0 for iteration in pruned_iterations)
    (leader,) = leaderboard.find_leaders(simulation.state)
    assert leader.means == [leader.trials[0].config["x"] + 0.016]


@pytest.mark.parametrize("searcher", [pytest.param("tpe", marks=pytest.mark.slow), "auto"])
def test_searcher_learns_from_an_intermittent_metric(searcher):
    spec = build_spec(search_alg=searcher, num_samples=20)
    state = Simulation(spec, evaluate_every_fourth_iteration).run().state
    assert all(trial.iteration == 19 or trial.iteration % 4 == 0 for trial in state.trials)
    assert leaderboard.find_leaders(state)[0].means[0] > 0.9


@pytest.mark.parametrize(
    ("rule", "expected_iteration"), [({"plateau": {}}, 16), (5, 4)], ids=["plateau", "threshold"]
)
def test_stop_rule_counts_only_measured_iterations(rule, expected_iteration):
    def train(trial, iteration):
        return {} if iteration % 4 else {METRIC: 5}

    simulation = Simulation({"stop": {METRIC: rule, "training_iteration": 30}}, train).run()
    assert simulation.state.trials[0].iteration == expected_iteration


def end_episode_every_fifth_iteration(trial, iteration):
    reward = iteration // 5 if iteration >= 5 else math.nan
    return {"episode_reward_mean": reward, "episodes_this_iter": int(iteration % 5 == 0)}


@pytest.mark.parametrize(
    "keys",
    [
        {"scheduler": "asha"},
        {"stop": {"episode_reward_mean": {"plateau": {}}, "training_iteration": 19}},
        {
            "stop": [
                tune.TrialPlateauStopper("episode_reward_mean"),
                tune.MaximumIterationStopper(19),
            ]
        },
    ],
    ids=["asha", "plateau", "stopper"],
)
def test_iteration_without_an_episode_is_neither_divergence_nor_plateau(keys):
    spec = build_spec(metric="episode_reward_mean", num_samples=1, **keys)
    simulation = Simulation(spec, end_episode_every_fifth_iteration).run()
    assert simulation.state.trials[0].iteration == 19


@pytest.mark.parametrize(("key", "is_warning_expected"), [(METRIC, False), ("los", True)])
def test_plateau_stopper_warns_only_if_no_result_has_its_metric(
    key, is_warning_expected, capsys, tmp_path
):
    def train(config):
        yield from ({"loss": 1}, {METRIC: 1}, {"loss": 1})

    tune.run(train, stop=tune.TrialPlateauStopper(key), local_dir=str(tmp_path))
    assert (f"stop key {key!r}" in capsys.readouterr().err) == is_warning_expected


def test_restore_discards_a_value_measured_after_the_checkpoint():
    state = ExperimentState([Objective("score", "max")])
    journal = [
        events.Created(0, 0, Point("p", {}), 0, "t", "t"),
        events.Started(0, 0, 1),
        events.Reported(0, 0, 1, {"score": 1}),
        events.Reported(0, 0, 1, {}, False, CheckpointRecord("checkpoint_000002", 2, 2)),
        events.Reported(0, 0, 1, {"score": 9}),
        events.Restored(0, 0, 1, 2, {}),
    ]
    for event in journal:
        state.apply_event(event)
    assert state.trials[0].tracked_values == (1,)


def test_best_result_is_the_latest_one_that_measured_the_metric(tmp_path):
    def train(config):
        yield from ({METRIC: 1}, {"evaluation": {"episode_reward_mean": 2}}, {"loss": 1})

    analysis = tune.run(train, metric=METRIC, mode="max", local_dir=str(tmp_path))
    for result in (analysis.best_result, tune.ResultGrid(analysis).get_best_result().metrics):
        assert (result[METRIC], result["training_iteration"]) == (2, 2)
    assert METRIC not in analysis.best_trial.last_result
