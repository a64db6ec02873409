"""Resuming trials whose runner was killed just before they ended."""

import pytest

from tests.support.simulation import NON_CHECKPOINTING_FUNCTION, Simulation
from tunecli.model import events
from tunecli.model.trial import Cause


def resume_after_last_event(simulation, event_type):
    last_index = max(
        index for index, event in enumerate(simulation.journal) if isinstance(event, event_type)
    )
    simulation.kill_and_resume(kept_event_count=last_index + 1)
    return simulation.run().state.trials[0]


def report_done_at_iteration_three(trial, iteration):
    return {"done": iteration == 3}


def test_resume_does_not_rerun_done_trial():
    simulation = Simulation(
        {}, report_done_at_iteration_three, capabilities=NON_CHECKPOINTING_FUNCTION
    ).run()
    trial = resume_after_last_event(simulation, events.Reported)
    assert (trial.cause, trial.attempt, simulation.computed_result_count) == (Cause.DONE, 1, 3)


def test_resume_reruns_done_trial_without_final_checkpoint():
    simulation = Simulation({"checkpoint_at_end": True}, report_done_at_iteration_three).run()
    trial = resume_after_last_event(simulation, events.Reported)
    assert (trial.cause, trial.newest_checkpoint.iteration) == (Cause.DONE, 3)


@pytest.mark.parametrize("event_type", [events.Requeued, events.Started, events.Restored])
def test_resume_does_not_treat_revived_trial_as_done(event_type):
    spec = {"stop": {"training_iteration": 2}, "checkpoint_at_end": True}
    simulation = Simulation(spec, lambda *_: {}).run()
    simulation.spec["stop"] = {"training_iteration": 5}
    simulation.kill_and_resume()
    assert resume_after_last_event(simulation.run(), event_type).iteration == 5
