"""One run of one trial's process, from its launch to its exit."""

import logging
import math
from collections.abc import Callable

from msgspec.structs import replace

from tunecli.engine.attempt_phases import TRAINING_PHASES, TRANSITIONS, Phase, PhaseMachine, Trigger
from tunecli.engine.decision_policy import DecisionPolicy, RequestedStop
from tunecli.engine.history import History
from tunecli.engine.recovery import build_recovery_event
from tunecli.model import events
from tunecli.model.commands import (
    Command,
    Exited,
    Failure,
    Kill,
    Launch,
    Placement,
    RestorePoint,
    StopRequest,
    TrialDirective,
    WaitRequest,
)
from tunecli.model.decisions import Action, Decision
from tunecli.model.plan import TrainableCapabilities
from tunecli.model.stopping import Threshold
from tunecli.model.trial import Cause, Trial

logger = logging.getLogger(__name__)

#: A trial that loses its node or fork server more often than this is assumed to be the cause.
MAX_LOSSES = 10
#: How long a trial that cannot checkpoint has to reach a result before SIGTERM.
SIGTERM_DELAY_S = 0.5
#: The delay before SIGKILL, after a timeout or the end of a budget.
SIGKILL_DELAY_S = 3.0
#: At the end of a budget, a class that must still checkpoint or export may finish its step. It is
#: assumed to hang after this multiple of its last step's duration, but not before the minimum.
_FINAL_STEP_TIMEOUT_FACTOR = 5
_MIN_FINAL_STEP_TIMEOUT_S = 120.0

_SIGNALLED_PHASES = frozenset(
    {Phase.SIGNALLED, Phase.SIGNALLED_EXITING, Phase.SIGNALLED_FINISHING, Phase.FINISH_TIMED_OUT}
)


class Attempt:
    """Controls the process that runs `trial` at `placement`.

    Decisions are recorded in `history`, and commands for the executor are passed to
    `send_command`. `attempt_phases.TRANSITIONS` defines what can happen in each phase.
    """

    def __init__(
        self,
        history: History,
        trial: Trial,
        capabilities: TrainableCapabilities,
        placement: Placement,
        send_command: Callable[[Command], None],
    ) -> None:
        self.trial = trial
        self.placement = placement
        self.settings = history.get_settings(trial)
        self.policy = DecisionPolicy(history, trial, capabilities)
        self._history = history
        self._capabilities = capabilities
        self._send_command = send_command
        self._machine = PhaseMachine(f"trial {trial.id}, attempt {trial.attempt}")
        #: The first interrupt or exhausted budget. Later ones do not replace it.
        self._requested_stop: RequestedStop | None = None
        #: Set in the phases FAILING and FAILING_EXITING.
        self._failure: Failure | None = None
        # A deadline that does not apply is infinite.
        self._trial_deadline = trial.started_at + (self.settings.trial_timeout_s or math.inf)
        self._finish_deadline = math.inf
        self._sigterm_deadline = math.inf
        self._sigkill_deadline = math.inf

    @property
    def phase(self) -> Phase:
        """The current phase."""
        return self._machine.phase

    @property
    def is_exiting(self) -> bool:
        """Whether the trainable has returned, or was directed to pause or stop."""
        return self.phase not in TRAINING_PHASES

    @property
    def deadline(self) -> float:
        """The next time at which `check_deadlines` must be called, or infinity."""
        return min(
            self._trial_deadline,
            self._finish_deadline,
            self._sigterm_deadline,
            self._sigkill_deadline,
        )

    def launch_process(self) -> None:
        """Send the `Launch` command, with the checkpoints that the trial can restore."""
        trial = self.trial
        restore_points = [
            RestorePoint(trial.directory_name, checkpoint.name, checkpoint.rows)
            for checkpoint in reversed(trial.checkpoints.values())
        ]
        inherited = trial.inherited_checkpoint
        if inherited:
            # The checkpoint may have been deleted, if this trial completed and was then revived.
            source_trial = self._history.state.trials[inherited.source_trial]
            if inherited.checkpoint in source_trial.checkpoints:
                restore_points.insert(0, self._build_inherited_restore_point())
        wait_at = self.policy.get_wait_thresholds()
        self._send_command(
            Launch(trial, self.settings, self.placement, wait_at, tuple(restore_points))
        )

    def decide_and_queue_directive(self, now: float, has_iteration_budget: bool) -> None:
        """Decide what the waiting trial does next, and queue the directive for it.

        `has_iteration_budget` is whether `iteration_budget` allows another iteration.
        """
        failure = self.policy.check_stop_keys()
        if failure:
            self._fail_attempt(failure, now)
        if self._failure:
            self._machine.apply_trigger(Trigger.STOP)
            self._send_command(TrialDirective(self.trial.index, Action.STOP))
            return
        decision = self.policy.decide_next_action(now, self._requested_stop, has_iteration_budget)
        if decision.action is Action.CONTINUE:
            self._machine.apply_trigger(Trigger.CONTINUE)
        elif decision.action is Action.STOP and decision.complete:
            self._start_finishing(now)
        else:
            self._machine.apply_trigger(Trigger.STOP)
            self._cancel_stop_signals()
        self._send_command(self._build_directive(decision))

    def handle_return(self, now: float) -> None:
        """Start `finish_timeout_s` for a trainable that returned while its threads still run."""
        if self.phase in (Phase.RUNNING, Phase.STOP_REQUESTED):
            self.policy.record_decision(*self.trial.get_done_decision(), now)
            self._start_finishing(now)

    def request_interrupt(self, reason: str, now: float, grace_s: float) -> None:
        """Stop for `reason`, so that a resume continues the trial. Kill it after `grace_s`."""
        self._schedule_sigkill(now + grace_s)
        if self._requested_stop is None:
            requested_stop = RequestedStop(Cause.INTERRUPT, reason)
            capabilities = self._capabilities
            wait_for_result = capabilities.can_checkpoint and capabilities.kind != "script"
            self._request_stop(requested_stop, now, wait_for_result)

    def request_budget_stop(self, reason: str, now: float) -> None:
        """End the trial for the budget `reason`, at its next result or sooner if that is safe."""
        if self._requested_stop or self.is_exiting:
            return
        wait_for_result = self._needs_final_checkpoint_or_export()
        self._request_stop(RequestedStop(Cause.BUDGET, reason), now, wait_for_result)
        delay_s = SIGKILL_DELAY_S
        if wait_for_result:
            step_s = self.trial.last_result.get("time_this_iter_s", 0)
            delay_s = max(_MIN_FINAL_STEP_TIMEOUT_S, _FINAL_STEP_TIMEOUT_FACTOR * step_s)
        self._schedule_sigkill(now + delay_s)

    def replace_history(self, history: History) -> None:
        """Continue under `history`, which was replayed with an updated spec.

        The attempt keeps its resources. It gets its new stop rules at its next result.
        """
        previous_timeout_s = self.settings.trial_timeout_s
        self.trial = history.state.trials[self.trial.index]
        self.settings = replace(history.get_settings(self.trial), resources=self.settings.resources)
        policy = DecisionPolicy(history, self.trial, self._capabilities)
        policy.copy_reported_keys(self.policy)
        self.policy = policy
        self._history = history
        if self.phase is Phase.RUNNING:
            self._send_command(WaitRequest(self.trial.index))
        if Trigger.FAIL not in TRANSITIONS[self.phase]:  # `trial_timeout_s` no longer applies.
            return
        timeout_s = self.settings.trial_timeout_s or math.inf
        if previous_timeout_s:
            self._trial_deadline += timeout_s - previous_timeout_s
        else:
            self._trial_deadline = self.trial.started_at + timeout_s

    def shift_deadlines(self, offset_s: float) -> None:
        """Move every pending deadline by `offset_s` seconds."""
        self._trial_deadline += offset_s
        self._finish_deadline += offset_s
        self._sigterm_deadline += offset_s
        self._sigkill_deadline += offset_s

    def check_deadlines(self, now: float) -> None:
        """Apply the timeouts and send the signals that are due at `now`."""
        if now >= self._finish_deadline:
            self._finish_deadline = math.inf
            self._machine.apply_trigger(Trigger.FINISH_TIMEOUT)
            self._sigterm_deadline = now
            self._schedule_sigkill(now + SIGKILL_DELAY_S)
        if now >= self._trial_deadline:
            self._trial_deadline = math.inf
            reason = f"timed out: trial_timeout_s is {self.settings.trial_timeout_s:g}"
            self._fail_attempt(Failure(reason, reason), now)
        if now >= self._sigkill_deadline:
            self._sigterm_deadline = math.inf
            self._sigkill_deadline = math.inf
            self._send_signal(force=True)
        elif now >= self._sigterm_deadline:
            self._sigterm_deadline = math.inf
            self._send_signal(force=False)

    def handle_exit(self, exited: Exited) -> events.TrialEvent:
        """End the attempt, and return the event that gives the trial's status after `exited`."""
        event = self._build_exit_event(exited)
        self._machine.apply_trigger(Trigger.EXIT)
        return event

    def _build_exit_event(self, exited: Exited) -> events.TrialEvent:
        now = exited.time
        if self._failure:
            return self._build_failed_event(self._failure, now)
        if self._was_killed_after_completion(now):
            return self._build_decided_finish_event(now, killed=True)
        failure = exited.failure
        if exited.lost:
            assert failure
            return self._build_lost_event(failure, now)
        if failure and failure.disk_full:
            return events.Requeued(self.trial.index, now, events.Reason.DISK_FULL.value)
        if self.phase in _SIGNALLED_PHASES:
            return self._build_stopped_event(now)
        if failure and self._is_stop_requested_by(Cause.INTERRUPT):
            note = f"trial {self.trial.id}, on being stopped: {failure.reason}"
            self._history.notes.append(note)
            return self._build_stopped_event(now)
        if failure:
            return self._build_failed_event(failure, now)
        if exited.restart:
            return events.Requeued(self.trial.index, now, "restarting from a donor")
        decision = self.trial.pending_decision
        if not (self.is_exiting and decision and self.trial.cause):
            decision, cause = self.trial.get_done_decision()
            return events.Finished(self.trial.index, now, cause, decision.reason)
        if decision.action is Action.STOP:
            return self._build_decided_finish_event(now, killed=False)
        return build_recovery_event(self._history, self.trial, now, decision.reason)

    def _was_killed_after_completion(self, now: float) -> bool:
        """Return whether the trial was killed at its full length and will not run again."""
        if self.phase is Phase.SIGNALLED_FINISHING:
            # After an interrupt, a function or script runs its remaining code on resume instead.
            recovery_event = build_recovery_event(self._history, self.trial, now, "")
            return isinstance(recovery_event, events.Finished)
        return self.phase is Phase.FINISH_TIMED_OUT

    def _build_decided_finish_event(self, now: float, killed: bool) -> events.Finished:
        trial = self.trial
        assert trial.pending_decision and trial.cause
        return events.Finished(trial.index, now, trial.cause, trial.pending_decision.reason, killed)

    def _build_lost_event(self, failure: Failure, now: float) -> events.TrialEvent:
        if self.trial.losses < MAX_LOSSES:
            return build_recovery_event(self._history, self.trial, now, failure.reason, lost=True)
        reason = f"{failure.reason}, {MAX_LOSSES + 1} times"
        return self._build_failed_event(Failure(reason, failure.details, fatal=True), now)

    def _build_stopped_event(self, now: float) -> events.TrialEvent:
        """Return the event for a process that a requested stop ended before it exited cleanly."""
        assert self._requested_stop
        reason = self._requested_stop.reason
        if self._requested_stop.cause is Cause.BUDGET and not self.is_exiting:
            return events.Finished(self.trial.index, now, Cause.BUDGET, reason)
        return build_recovery_event(self._history, self.trial, now, reason)

    def _build_failed_event(self, failure: Failure, now: float) -> events.Failed:
        final = failure.fatal or 0 <= self.settings.max_failures <= self.trial.failures
        return events.Failed(self.trial.index, now, failure.reason, failure.details, final)

    def _build_directive(self, decision: Decision) -> TrialDirective:
        wait_at: tuple[Threshold, ...] = ()
        exploit = None
        if decision.action is Action.CONTINUE:
            wait_at = self.policy.get_wait_thresholds()
            if decision.exploit:
                exploit = (self.trial.config, self._build_inherited_restore_point())
        return TrialDirective(
            self.trial.index,
            decision.action,
            wait_at,
            checkpoint=self.policy.needs_checkpoint(decision, self._requested_stop is not None),
            export=decision.action is Action.STOP and bool(self.settings.export_formats),
            complete=decision.complete,
            exploit=exploit,
        )

    def _build_inherited_restore_point(self) -> RestorePoint:
        inherited = self.trial.inherited_checkpoint
        assert inherited
        directory_name = self._history.state.trials[inherited.source_trial].directory_name
        return RestorePoint(
            directory_name, inherited.checkpoint, inherited.result_count, inherited.result
        )

    def _needs_final_checkpoint_or_export(self) -> bool:
        if self._capabilities.kind != "class":
            return False
        return self.settings.checkpoint_at_end or bool(self.settings.export_formats)

    def _is_stop_requested_by(self, cause: Cause) -> bool:
        return self._requested_stop is not None and self._requested_stop.cause is cause

    def _request_stop(self, stop: RequestedStop, now: float, wait_for_result: bool) -> None:
        self._machine.apply_trigger(Trigger.REQUEST_STOP)
        self._requested_stop = stop
        self._send_command(StopRequest(self.trial.index))
        if wait_for_result or self.is_exiting:
            return
        self._sigterm_deadline = now
        if self._capabilities.kind != "script":
            self._sigterm_deadline += SIGTERM_DELAY_S

    def _start_finishing(self, now: float) -> None:
        self._machine.apply_trigger(Trigger.FINISH)
        self._finish_deadline = now + self.settings.finish_timeout_s
        self._trial_deadline = math.inf
        self._cancel_stop_signals()

    def _fail_attempt(self, failure: Failure, now: float) -> None:
        self._machine.apply_trigger(Trigger.FAIL)
        self._failure = self._failure or failure
        self._send_command(StopRequest(self.trial.index))
        # A fatal failure is found while the trial waits, so a directive can stop it.
        self._sigterm_deadline = math.inf if failure.fatal else now
        self._schedule_sigkill(now + SIGKILL_DELAY_S)

    def _cancel_stop_signals(self) -> None:
        """Let an exiting trial take its time. Only an interrupt's grace period still applies."""
        self._sigterm_deadline = math.inf
        if self._is_stop_requested_by(Cause.BUDGET):
            self._sigkill_deadline = math.inf

    def _schedule_sigkill(self, deadline: float) -> None:
        self._sigkill_deadline = min(self._sigkill_deadline, deadline)

    def _send_signal(self, force: bool) -> None:
        signal_name = "SIGKILL" if force else "SIGTERM"
        logger.debug(
            "trial %s: sending %s in phase %s", self.trial.id, signal_name, self.phase.name
        )
        self._machine.apply_trigger(Trigger.SIGNAL)
        self._send_command(Kill(self.trial.index, force))
