"""Deciding what a waiting trial does next, and at which results it must wait."""

import logging

from msgspec import Struct
from msgspec.structs import replace

from tunecli.engine.history import History
from tunecli.model import events
from tunecli.model.commands import Failure
from tunecli.model.decisions import CONTINUE, Action, Decision
from tunecli.model.keys import get_nested
from tunecli.model.plan import TrainableCapabilities
from tunecli.model.stopping import Threshold
from tunecli.model.trial import Cause, Trial
from tunecli.schedulers.base import EVERY_RESULT, Scheduler

logger = logging.getLogger(__name__)

#: A class fails if none of its stop keys is in this many results, because it would never end.
MAX_RESULTS_WITHOUT_STOP_KEY = 1000
_STOP_KEY_LIMIT = Threshold("iterations_since_restore", MAX_RESULTS_WITHOUT_STOP_KEY)


class RequestedStop(Struct, frozen=True):
    """Describes the interrupt or the exhausted budget for which an attempt must stop."""

    cause: Cause
    reason: str


class DecisionPolicy:
    """Makes the decisions for one attempt of `trial`, and records them in `history`."""

    def __init__(self, history: History, trial: Trial, capabilities: TrainableCapabilities) -> None:
        self._history = history
        self._trial = trial
        self._capabilities = capabilities
        self._settings = history.get_settings(trial)
        self._saves_on_request = capabilities.kind == "class" and capabilities.can_checkpoint
        #: The scheduler returned PAUSE for a result that has no checkpoint. It is asked again.
        self._is_pause_deferred = False
        #: The stop keys of a class, until a result contains one of them.
        self._unreported_stop_keys: list[str] = []
        if capabilities.kind == "class" and not self._settings.stop.functions:
            self._unreported_stop_keys = self._settings.stop.get_keys()

    def on_result(self, event: events.Reported) -> None:
        """Note whether the result in `event` contains a stop key."""
        for key in self._unreported_stop_keys:
            if get_nested(event.result, key) is not None:
                self._unreported_stop_keys = []
                return

    def copy_reported_keys(self, previous: DecisionPolicy) -> None:
        """Count the stop keys as reported if they were under `previous`, which this replaces."""
        if not previous._unreported_stop_keys:
            self._unreported_stop_keys = []

    def check_stop_keys(self) -> Failure | None:
        """Return a fatal failure if too many results have lacked every stop key."""
        if not self._unreported_stop_keys or not _STOP_KEY_LIMIT.is_met(self._trial.last_result):
            return None
        keys = ", ".join(self._unreported_stop_keys)
        reason = f"none of its stop keys ({keys}) was in {MAX_RESULTS_WITHOUT_STOP_KEY:,} results"
        return Failure(reason, reason, fatal=True)

    def decide_next_action(
        self, now: float, requested_stop: RequestedStop | None, has_iteration_budget: bool
    ) -> Decision:
        """Return the decision on the trial's last result, and record it if a resume needs it.

        The precedence is: `done`, stop rules, an earlier STOP, budgets, an interrupt, and then the
        scheduler. `has_iteration_budget` is whether `iteration_budget` allows another iteration.
        """
        trial = self._trial
        if trial.last_result.get("done"):
            return self.record_decision(*trial.get_done_decision(), now)
        if trial.rows:
            reason = self._history.stop_rule_evaluator.get_stop_reason(trial, self._settings.stop)
            if reason:
                decision = Decision(Action.STOP, reason, complete=True)
                return self.record_decision(decision, Cause.RULE, now)
        is_recomputing = trial.rows < trial.max_result_count
        pending = trial.pending_decision
        if pending and pending.action is Action.STOP and not is_recomputing:
            if pending.complete and trial.cause:  # Recorded again to mark the trial as finishing.
                return self.record_decision(pending, trial.cause, now)
            return pending
        if requested_stop and requested_stop.cause is Cause.BUDGET:
            decision = Decision(Action.STOP, requested_stop.reason)
            return self.record_decision(decision, Cause.BUDGET, now)
        if not has_iteration_budget and not is_recomputing:
            decision = Decision(Action.STOP, "iteration_budget")
            return self.record_decision(decision, Cause.BUDGET, now)
        if requested_stop and self._can_interrupt_now():
            decision = Decision(Action.PAUSE, requested_stop.reason)
            return self.record_decision(decision, Cause.INTERRUPT, now)
        is_decided = (
            trial.rows <= trial.decided_result_count
            and trial.index not in self._history.ended_while_paused
        )
        if is_decided or is_recomputing:
            return CONTINUE
        return self._ask_scheduler(now)

    def record_decision(self, decision: Decision, cause: Cause, now: float) -> Decision:
        """Record that `cause` led to `decision` at `now`, and return `decision`."""
        if decision.action is not Action.CONTINUE or decision.exploit:
            logger.debug("trial %s: %s (%s)", self._trial.id, decision.action, decision.reason)
        is_complete = decision.action is Action.STOP and decision.complete
        finishing = is_complete and self._capabilities.kind != "class"
        decided = events.Decided(self._trial.index, now, decision, cause, finishing)
        self._history.record_event(decided)
        return decision

    def needs_checkpoint(self, decision: Decision, is_stop_requested: bool) -> bool:
        """Return the `checkpoint` field of the directive for `decision`."""
        if self._capabilities.kind == "class":
            return self._must_save_now(decision)
        # A function or script that is to be paused continues until it has a checkpoint.
        if decision.action is not Action.CONTINUE or self._trial.restorable:
            return False
        return self._is_pause_deferred or is_stop_requested

    def get_wait_thresholds(self) -> tuple[Threshold, ...]:
        """Return the thresholds at which the trial must next wait for a directive."""
        rules = self._settings.stop
        if (
            rules.plateaus
            or rules.functions
            or self._history.plan.iteration_budget is not None
            or self._is_pause_deferred
            or self._trial.rows < self._trial.max_result_count
        ):
            return (EVERY_RESULT,)
        thresholds = rules.thresholds
        if self._unreported_stop_keys:
            thresholds += (_STOP_KEY_LIMIT,)
        milestone = self._history.scheduler.milestone(self._trial)
        if milestone:
            thresholds += (milestone,)
        return thresholds

    def get_final_warnings(self) -> list[str]:
        """Return a warning if a function finished without the checkpoint that a pause needed."""
        should_checkpoint = self._capabilities.can_checkpoint and not self._saves_on_request
        if should_checkpoint and self._is_pause_deferred and not self._trial.checkpoints:
            return ["a trial ran to its end because it reported no checkpoint to pause at"]
        return []

    def _ask_scheduler(self, now: float) -> Decision:
        scheduler = self._history.scheduler
        if type(scheduler) is Scheduler:
            return CONTINUE
        decision = scheduler.decide(self._trial, self._history.get_population())
        self._history.validate_decision(decision)
        self._is_pause_deferred = (
            decision.action is Action.PAUSE and not decision.exploit and not self._can_pause()
        )
        if self._is_pause_deferred:
            return CONTINUE
        if decision.checkpoint and not self._must_save_now(decision):
            decision = replace(decision, checkpoint=False)
        return self.record_decision(decision, Cause.SCHEDULER, now)

    def _must_save_now(self, decision: Decision) -> bool:
        if not self._saves_on_request or decision.exploit:
            return False
        if self._trial.restorable or not self._trial.rows:
            return False
        if decision.action is Action.STOP and self._settings.checkpoint_at_end:
            return True
        return decision.checkpoint or decision.action is Action.PAUSE

    def _can_pause(self) -> bool:
        return self._saves_on_request or self._trial.restorable

    def _can_interrupt_now(self) -> bool:
        # A script gets SIGTERM instead, and its results count until it has saved and exited.
        if self._capabilities.kind == "script":
            return False
        return self._can_pause() or not self._capabilities.can_checkpoint
