"""Tasks in a run: scheduling, searching, retention and ranking never compare across tasks."""

import math
from collections import Counter

import pytest

from tests.support.simulation import CLASS, NON_CHECKPOINTING_FUNCTION, Simulation
from tunecli.model import events, leaderboard
from tunecli.model.errors import TuneError
from tunecli.spec.experiment import Experiment
from tunecli.spec.pinning import pin_to_point

SPEC = {
    "config": {"env": {"grid_search": ["easy", "hard"]}, "x": {"uniform": [0, 1]}},
    "num_samples": 9,
    "metric": "score",
    "mode": "max",
    "stop": {"training_iteration": 9},
}
PBT = {
    "type": "pbt",
    "time_attr": "training_iteration",
    "perturbation_interval": 2,
    "hyperparam_mutations": {"x": {"uniform": [0, 1]}},
}


def make_trainable(hard_offset):
    def train(trial, iteration):
        offset = hard_offset if trial.config["env"] == "hard" else 0
        return {"score": offset + trial.config["x"] * iteration}

    return train


def get_outcomes(simulation):
    return [(trial.config, trial.iteration) for trial in simulation.state.trials]


@pytest.mark.parametrize(
    "scheduler",
    [
        "asha",
        {"type": "asha", "promotion": True},
        "hyperband",
        {"type": "median", "time_attr": "training_iteration", "grace_period": 1},
        PBT,
        PBT | {"synch": True},
    ],
)
def test_scheduler_decisions_ignore_task_offsets(scheduler):
    spec = SPEC | {"scheduler": scheduler}
    simulations = [Simulation(spec, make_trainable(offset), 3).run() for offset in (-1024, 1024)]
    assert get_outcomes(simulations[0]) == get_outcomes(simulations[1])
    trials = simulations[0].state.trials
    assert {trial.config["env"] for trial in trials if trial.iteration == 9} == {"easy", "hard"}
    assert all(trial.config["env"] == trial.point.config["env"] for trial in trials)
    decisions = [
        event.decision for event in simulations[0].journal if type(event) is events.Decided
    ]
    assert any(decision.exploit for decision in decisions) or min(t.iteration for t in trials) < 9


def test_scheduler_compares_across_envs_with_empty_tasks():
    spec = SPEC | {"scheduler": "asha", "tasks": []}
    trials = Simulation(spec, make_trainable(-1024)).run().state.trials
    assert {trial.iteration for trial in trials if trial.config["env"] == "hard"} == {1}


def test_per_task_scheduler_resumes_with_same_decisions():
    spec = SPEC | {"scheduler": {"type": "asha", "promotion": True}, "checkpoint_freq": 1}
    expected = get_outcomes(Simulation(spec, make_trainable(-1024)).run())
    simulation = Simulation(spec, make_trainable(-1024))
    for _ in range(40):
        simulation.run_step()
    simulation.kill_and_resume()
    assert get_outcomes(simulation.run()) == expected


@pytest.mark.parametrize("search_alg", ["random", "qmc"])
def test_search_gives_every_task_the_same_configs(search_alg):
    config = SPEC["config"] | {"noise": {"eval": "np.random.uniform()"}}
    spec = SPEC | {"search_alg": search_alg, "config": config}
    trials = Simulation(spec, make_trainable(0)).run().state.trials
    counts = Counter((t.config["x"], t.config["noise"], t.point.config_key) for t in trials)
    assert list(counts.values()) == [2] * 9


@pytest.mark.parametrize(
    ("budget", "capabilities"),
    [({"iteration_budget": 160}, CLASS), ({"time_budget_s": 160}, NON_CHECKPOINTING_FUNCTION)],
)
def test_auto_search_finishes_a_good_trial_of_each_task(budget, capabilities):
    spec = SPEC | budget | {"search_alg": {"type": "auto", "points_to_evaluate": [{"x": 0.25}]}}
    del spec["num_samples"]
    state = Simulation(spec, make_trainable(-1024), capabilities=capabilities).run().state
    for points in leaderboard.group_points_by_task(state).values():
        (leader,) = leaderboard.find_task_leaders(state, points)
        assert leader.trials[0].iteration == 9
        assert leader.trials[0].config["x"] > 0.8
        assert 65 <= sum(repeats[0].iteration for repeats in points) <= 95
        assert [repeats[0].config["x"] for repeats in points].count(0.25) == 1


def test_retention_keeps_best_checkpoints_of_each_task():
    spec = SPEC | {"keep_checkpoints_of_best": 1, "checkpoint_at_end": True}
    trials = Simulation(spec, make_trainable(-1024)).run().state.trials
    best_x = max(trial.config["x"] for trial in trials)
    kept = [trial.config for trial in trials if trial.checkpoints]
    assert kept == [{"env": "easy", "x": best_x}, {"env": "hard", "x": best_x}]


def test_leaderboard_ranks_by_normalised_scores_and_checks_each_task():
    scores = {"easy": {"a": 1000, "b": 900, "c": 0}, "hard": {"a": 1, "b": 3, "c": 2}}
    config = SPEC["config"] | {"x": {"grid_search": ["a", "b", "c"]}}
    spec = SPEC | {"config": config, "num_samples": 1, "pass_criteria": {"score": 10}}
    simulation = Simulation(spec, lambda t, _: {"score": scores[t.config["env"]][t.config["x"]]})
    state = simulation.run().state
    (leader,) = leaderboard.find_leaders(state)
    assert leader.trials[0].config["x"] == "b"
    assert leader.pooled_scores == [pytest.approx(0.95)]
    criteria = simulation.engine.history.plan.pass_criteria
    (message,) = leaderboard.describe_missed_criteria(state, criteria)
    assert "env=hard" in message


def test_leaderboard_and_retention_prefer_config_without_failed_repeats():
    def train(trial, _):
        if trial.config["x"] == "unstable":
            return {"score": math.nan if trial.repeat else 110}
        return {"score": 100}

    spec = SPEC | {"config": {"x": {"grid_search": ["unstable", "stable"]}}, "num_samples": 1}
    spec |= {"repeats": 3, "keep_checkpoints_of_best": 1, "checkpoint_at_end": True}
    state = Simulation(spec, train).run().state
    assert leaderboard.find_leaders(state)[0].trials[0].config["x"] == "stable"
    assert {trial.config["x"] for trial in state.trials if trial.checkpoints} == {"stable"}


@pytest.mark.parametrize(("key", "expected"), [("evn", "'env'"), ("x", "grid_search")])
def test_tasks_rejects_unknown_and_sampled_keys(key, expected):
    with pytest.raises(TuneError, match=f"(?s)tasks: '{key}'.*{expected}"):
        Experiment.from_json("s", SPEC | {"run": "f", "tasks": [key]})


def test_pbt_rejects_mutation_of_task_key():
    scheduler = PBT | {"hyperparam_mutations": {"env": ["easy", "hard"]}}
    with pytest.raises(TuneError, match=r"'env'.*tasks: \[\]"):
        Simulation(SPEC | {"scheduler": scheduler}, make_trainable(0))


def test_values_zipped_with_task_do_not_distinguish_configs():
    config = SPEC["config"] | {"horizon": {"grid_search": [200, 500]}}
    spec = SPEC | {"config": config, "zip": [["env", "horizon"]]}
    state = Simulation(spec, make_trainable(0)).run().state
    (leader,) = leaderboard.find_leaders(state)
    assert leader.missing_task_count == 0
    points = leaderboard.list_config_points(state, leader.trials[0])
    rerun = pin_to_point(Experiment.from_json("s", spec | {"run": "f"}), points[0], (), points)
    assert [point.config for point in rerun.space.iterate_points(0, 0)] == [
        point.config for point in points
    ]


def test_spec_notes_repeats_that_share_a_config_seed():
    spec = {"run": "f", "config": {"seed": {"grid_search": [1, 2]}}}
    assert not Experiment.from_json("s", spec).notes
    (note,) = Experiment.from_json("s", spec | {"repeats": 3}).notes
    assert "seed" in note
