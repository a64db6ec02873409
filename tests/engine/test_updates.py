"""Updating the spec while attempts are stopping."""

import math

import pytest

from tests.support.simulation import CHECKPOINTING_FUNCTION, Simulation
from tunecli.engine.attempt_phases import Phase
from tunecli.engine.history import History
from tunecli.model.trial import Cause
from tunecli.runner.components import build_components
from tunecli.spec.experiment import Experiment


def train(trial, iteration):
    return {"score": iteration}


def update_spec(simulation, changes):
    simulation.spec |= changes
    experiment = Experiment.from_json("simulated", simulation.spec)
    plan = experiment.build_plan(simulation.seed)
    history = History(plan, *build_components(experiment, plan, True))
    for event in simulation.journal:
        history.apply_event(event)
    simulation.engine.replace_history(history, lambda trial: (trial.id, trial.id), simulation.now)
    simulation.state = history.state
    simulation.process_engine_output()


def run_until_phase(simulation, phase):
    attempt = simulation.engine.attempts[0]
    while attempt.phase is not phase:
        assert simulation.run_step()
    return attempt


@pytest.mark.parametrize("phase", [Phase.STOP_REQUESTED, Phase.EXITING])
@pytest.mark.parametrize("timeout_s", [None, 15])
def test_update_changes_timeout_of_stopping_attempt(phase, timeout_s):
    simulation = Simulation({"trial_timeout_s": 5}, train)
    simulation.interrupt_run()
    attempt = run_until_phase(simulation, phase)
    update_spec(simulation, {"trial_timeout_s": timeout_s})
    simulation.engine.check_deadlines(10)
    assert attempt.phase is phase
    grace_deadline = 20
    assert attempt.deadline == min(timeout_s or math.inf, grace_deadline)


def test_stop_of_finishing_trial_overrides_raised_stop_rule():
    spec = {"stop": {"training_iteration": 2}}
    simulation = Simulation(spec, train, capabilities=CHECKPOINTING_FUNCTION)
    run_until_phase(simulation, Phase.FINISHING)
    update_spec(simulation, {"stop": {"training_iteration": 5}})
    simulation.engine.stop_trial(simulation.state.trials[0], simulation.now)
    simulation.process_engine_output()
    simulation.run().kill_and_resume()
    (trial,) = simulation.run().state.trials
    assert (trial.cause, trial.iteration, trial.killed_while_finishing) == (Cause.USER, 2, False)
