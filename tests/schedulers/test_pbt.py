import random

import pytest

from tests.support.learning_curves import (
    ITERATION_TIME_ATTR,
    MUTATIONS,
    get_events,
    get_exploits,
    get_iteration_counts,
    get_pauses,
    simulate_scheduler,
)
from tests.support.simulation import CHECKPOINTING_FUNCTION
from tunecli.model import events
from tunecli.model.errors import TuneError

PBT = {
    "type": "pbt",
    "perturbation_interval": 3,
    "hyperparam_mutations": MUTATIONS,
    **ITERATION_TIME_ATTR,
}
SYNCHRONOUS_PBT = PBT | {"synch": True}


@pytest.mark.parametrize("workers", [1, 3, 8])
def test_pbt_copies_best_quantile_to_worst_each_round(workers):
    simulation = simulate_scheduler(SYNCHRONOUS_PBT, [4, 0, 7, 2, 6, 1, 3, 5], workers=workers)
    exploits = get_exploits(simulation)
    assert [trial for trial, _ in exploits] == [1, 5, 1, 5]
    assert {exploit.donor for _, exploit in exploits} <= {2, 4}
    assert [exploit.checkpoint[-1] for _, exploit in exploits] == list("3366")
    assert get_iteration_counts(simulation) == [9] * 8


@pytest.mark.parametrize(
    ("trials", "fraction", "exploit_count"),
    [(1, 0.5, 0), (3, 0.5, 1), (5, 0.25, 2), (5, 0, 0), (25, 0.28, 7)],
)
def test_pbt_quantile_size_follows_fraction(trials, fraction, exploit_count):
    simulation = simulate_scheduler(
        SYNCHRONOUS_PBT | {"quantile_fraction": fraction}, range(trials), iterations=4
    )
    assert [trial for trial, _ in get_exploits(simulation)] == list(range(exploit_count))


def test_pbt_does_not_pause_with_worker_per_trial():
    simulation = simulate_scheduler(PBT, [3, 2, 1, 0], workers=4)
    assert 3 in dict(get_exploits(simulation))
    assert not get_pauses(simulation)
    assert len(get_events(simulation, events.Started)) == 4


def test_pbt_alternates_trials_on_one_worker():
    simulation = simulate_scheduler(PBT, [1, 0])
    assert get_pauses(simulation) == [(0, 3), (1, 3), (0, 6), (1, 6)]
    assert [(trial, exploit.donor) for trial, exploit in get_exploits(simulation)] == [(1, 0)] * 2


def test_pbt_mutates_source_config_and_reports_changes():
    scheduler = SYNCHRONOUS_PBT | {"resample_probability": 0, "perturbation_factors": [2, 2]}
    spec = {"config": {"lr": {"grid_search": [1.0, 3.0]}, "tag": {"eval": "spec.config.lr"}}}
    spec["num_samples"] = 1
    for log_config, reason in [(True, "pbt: copied 00001, lr=6"), (False, "pbt: copied 00001")]:
        simulation = simulate_scheduler(scheduler | {"log_config": log_config}, [0, 1], 4, spec)
        assert [trial.config for trial in simulation.state.trials] == [
            {"lr": 6.0, "tag": 3.0},
            {"lr": 3.0, "tag": 3.0},
        ]
        assert reason in [event.decision.reason for event in get_events(simulation, events.Decided)]


def test_pbt_does_not_rank_during_burn_in():
    assert get_pauses(simulate_scheduler(PBT | {"burn_in_period": 5}, [1, 0])) == [
        (0, 5),
        (1, 5),
        (0, 8),
        (1, 8),
    ]


def test_pbt_copies_only_source_with_checkpoint():
    simulation_options = {"capabilities": CHECKPOINTING_FUNCTION, "save_every": 5, "workers": 2}
    assert [
        exploit.checkpoint
        for _, exploit in get_exploits(simulate_scheduler(PBT, [1, 0], **simulation_options))
    ] == ["checkpoint_000005"]


def test_pbt_seeds_user_functions():
    def explore(config):
        config["noise"] = random.random()
        return config

    scheduler = SYNCHRONOUS_PBT | {
        "hyperparam_mutations": {"lr": random.random},
        "custom_explore_fn": explore,
    }
    populations = [
        simulate_scheduler(scheduler, [0, 1], seed=seed).state.trials for seed in (1, 1, 2)
    ]
    configs = [[trial.config for trial in trials] for trials in populations]
    assert configs[0] == configs[1] != configs[2]
    assert [set(config) for config in configs[0]] == [{"lr", "noise"}, {"lr"}]


@pytest.mark.parametrize(("key", "value"), [("repeats", 2), ("num_samples", -1)])
def test_pbt_rejects_repeats_and_unlimited_samples(key, value):
    with pytest.raises(TuneError, match=key):
        simulate_scheduler(PBT, [0, 1], spec={key: value, "time_budget_s": 10})
