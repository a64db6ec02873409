"""What an engine asks an elastic executor for, and how it counts the loss of nodes."""

import pytest

from tests.support.simulation import Simulation
from tunecli.engine.attempt import MAX_LOSSES
from tunecli.model.trial import Status

SPEC = {"stop": {"training_iteration": 3}, "config": {"x": {"uniform": [0, 1]}}}


@pytest.mark.parametrize(
    ("spec", "expected_count"),
    [
        ({"num_samples": 7}, 5),
        ({"num_samples": 2}, 0),
        ({"num_samples": 100}, 10),
        ({"num_samples": -1, "time_budget_s": 100}, 10),
        ({"num_samples": 7, "max_concurrent_trials": 3}, 1),
    ],
)
def test_estimate_demand_counts_trials_without_slot(spec, expected_count):
    engine = Simulation(SPEC | spec, lambda *_: {}, workers=2).engine
    assert engine.estimate_demand(10) == [{"cpu": 1}] * expected_count


def test_estimate_demand_is_empty_after_interrupt():
    simulation = Simulation(SPEC | {"num_samples": 7}, lambda *_: {})
    simulation.interrupt_run()
    assert simulation.engine.estimate_demand(10) == []


def test_trial_that_progresses_survives_any_number_of_losses():
    spec = {"stop": {"training_iteration": 10 * MAX_LOSSES}, "checkpoint_freq": 1}
    simulation = Simulation(spec, lambda *_: {})
    [trial] = simulation.state.trials
    for result_count in range(1, 2 * MAX_LOSSES):
        while trial.max_result_count < 2 * result_count:
            simulation.run_step()
        simulation.fail_trial(0, lost=True)
    simulation.run()
    assert trial.status is Status.TERMINATED
    assert trial.attempt > MAX_LOSSES + 1
