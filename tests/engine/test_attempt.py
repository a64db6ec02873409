"""An attempt's phases, driven directly: each case is a sequence of inputs and its outcome."""

import pytest

from tests.support.simulation import CHECKPOINTING_FUNCTION, CLASS, Simulation
from tunecli.engine.attempt import MAX_LOSSES, SIGKILL_DELAY_S
from tunecli.engine.attempt_phases import TRANSITIONS, InvalidTransitionError, Phase
from tunecli.model import events
from tunecli.model.commands import Exited, Failure, Finishing, Kill, TrialDirective
from tunecli.model.decisions import Action
from tunecli.model.plan import TrainableCapabilities
from tunecli.model.trial import Status

FUNCTION = CHECKPOINTING_FUNCTION
SCRIPT = TrainableCapabilities("script", can_checkpoint=False)
SPEC = {"stop": {"score": 1}, "trial_timeout_s": 100, "finish_timeout_s": 50}
CRASH = Failure("crash", "crash")


class AttemptHarness:
    """Sends inputs to the first attempt of an engine. No simulated process replies."""

    def __init__(self, capabilities, **spec):
        self.engine = Simulation(SPEC | spec, lambda *_: {}, capabilities=capabilities).engine
        self.attempt = self.engine.attempts[0]
        self.trial = self.attempt.trial
        self.now = 0.0

    def report_result(self, score=0):
        result = {"training_iteration": self.trial.iteration + 1, "score": score}
        self._send_message(events.Reported(0, self.now, 1, result, waiting=True))

    def meet_stop_rule(self):
        self.report_result(score=1)

    def return_from_trainable(self):
        self._send_message(Finishing(0, self.now, 1))

    def interrupt_run(self):
        self.engine.interrupt_run("interrupted", self.now)

    def exhaust_budget(self):
        self.attempt.request_budget_stop("time_budget_s", self.now)

    def reach_deadline(self):
        self.now = self.attempt.deadline
        self.engine.check_deadlines(self.now)

    def exit_process(self, **exit_fields):
        self._send_message(Exited(0, self.now, 1, **exit_fields))

    def apply_inputs(self, inputs):
        for name in inputs.split():
            INPUTS[name](self)

    def _send_message(self, message):
        self.engine.handle_message(message, self.now)


INPUTS = {
    "result": AttemptHarness.report_result,
    "stop_rule": AttemptHarness.meet_stop_rule,
    "return": AttemptHarness.return_from_trainable,
    "interrupt": AttemptHarness.interrupt_run,
    "budget": AttemptHarness.exhaust_budget,
    "deadline": AttemptHarness.reach_deadline,
}
TIMED_OUT = "timed out: trial_timeout_s is 100"

# Capabilities, inputs, the phase after them, the process's failure, and the trial after the exit.
CASES = [
    (CLASS, "result", "RUNNING", None, "TERMINATED", "done"),
    (CLASS, "result", "RUNNING", CRASH, "ERROR", "crash"),
    (CLASS, "stop_rule", "FINISHING", None, "TERMINATED", "score >= 1"),
    (CLASS, "stop_rule budget", "FINISHING", CRASH, "ERROR", "crash"),
    (FUNCTION, "return result", "FINISHING", None, "TERMINATED", "done"),
    (FUNCTION, "return deadline", "FINISH_TIMED_OUT", CRASH, "TERMINATED", "done"),
    (CLASS, "interrupt", "STOP_REQUESTED", CRASH, "PENDING", "interrupted"),
    (CLASS, "interrupt result", "EXITING", None, "PENDING", "interrupted"),
    (CLASS, "interrupt result return", "EXITING", None, "PENDING", "interrupted"),
    (CLASS, "interrupt stop_rule", "FINISHING", None, "TERMINATED", "score >= 1"),
    (FUNCTION, "interrupt result", "STOP_REQUESTED", CRASH, "PENDING", "interrupted"),
    (CLASS, "interrupt deadline", "SIGNALLED", CRASH, "PENDING", "interrupted"),
    (SCRIPT, "interrupt deadline result", "SIGNALLED", None, "PENDING", "interrupted"),
    (CLASS, "interrupt result deadline", "SIGNALLED_EXITING", CRASH, "PENDING", "interrupted"),
    (
        CLASS,
        "stop_rule interrupt deadline",
        "SIGNALLED_FINISHING",
        CRASH,
        "TERMINATED",
        "score >= 1",
    ),
    (
        SCRIPT,
        "stop_rule interrupt deadline",
        "SIGNALLED_FINISHING",
        CRASH,
        "PENDING",
        "interrupted",
    ),
    (CLASS, "budget result", "EXITING", None, "TERMINATED", "time_budget_s"),
    (CLASS, "budget interrupt deadline", "SIGNALLED", CRASH, "TERMINATED", "time_budget_s"),
    (CLASS, "deadline", "FAILING", None, "ERROR", TIMED_OUT),
    (CLASS, "deadline stop_rule", "FAILING_EXITING", None, "ERROR", TIMED_OUT),
    (CLASS, "budget result deadline", "FAILING_EXITING", CRASH, "ERROR", TIMED_OUT),
    (CLASS, "", "RUNNING", Failure("x", "x", disk_full=True), "PENDING", "disk full"),
]


@pytest.mark.parametrize(("capabilities", "inputs", "phase", "failure", "status", "reason"), CASES)
def test_attempt_phase_and_exit_status(capabilities, inputs, phase, failure, status, reason):
    harness = AttemptHarness(capabilities)
    harness.apply_inputs(inputs)
    assert harness.attempt.phase is Phase[phase]
    harness.exit_process(failure=failure)
    assert harness.attempt.phase is Phase.EXITED
    assert (harness.trial.status, harness.trial.reason) == (status, reason)


@pytest.mark.parametrize(
    ("capabilities", "spec", "inputs", "expected_signals"),
    [
        (CLASS, {}, "", [(100, False), (100 + SIGKILL_DELAY_S, True)]),
        (CLASS, {}, "stop_rule budget", [(50, False), (50 + SIGKILL_DELAY_S, True)]),
        (CLASS, {}, "interrupt", [(20, True)]),
        (SCRIPT, {}, "interrupt", [(0, False), (20, True)]),
        (CLASS, {}, "budget", [(0.5, False), (SIGKILL_DELAY_S, True)]),
        (CLASS, {"checkpoint_at_end": True, "trial_timeout_s": 999}, "budget", [(120, True)]),
    ],
)
def test_attempt_signals_unresponsive_process(capabilities, spec, inputs, expected_signals):
    harness = AttemptHarness(capabilities, **spec)
    harness.apply_inputs(inputs)
    for time, force in expected_signals:
        harness.reach_deadline()
        assert (harness.now, harness.engine.commands[-1]) == (time, Kill(0, force))


@pytest.mark.parametrize(("losses", "status"), [(0, Status.PENDING), (MAX_LOSSES, Status.ERROR)])
def test_attempt_requeues_lost_trial_until_limit(losses, status):
    harness = AttemptHarness(CLASS)
    harness.trial.losses = losses
    harness.exit_process(failure=CRASH, lost=True)
    assert harness.trial.status is status


def test_attempt_answers_thread_that_reports_after_return():
    harness = AttemptHarness(FUNCTION)
    harness.apply_inputs("return result")
    assert harness.engine.commands == [TrialDirective(0, Action.STOP, complete=True)]


def test_attempt_rejects_invalid_transition_with_history():
    harness = AttemptHarness(CLASS)
    harness.apply_inputs("interrupt result")
    history = "RUNNING -REQUEST_STOP-> STOP_REQUESTED -STOP-> EXITING"
    with pytest.raises(InvalidTransitionError, match=f"trial 00000, attempt 1: STOP .*{history}"):
        harness.report_result()


def test_cases_cover_every_phase():
    assert {Phase[case[2]] for case in CASES} | {Phase.EXITED} == set(TRANSITIONS) == set(Phase)
