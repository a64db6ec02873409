"""Recovering trials whose attempt did not complete, within a run and on a resume."""

import math
from collections.abc import Iterable

from tunecli.engine.history import History
from tunecli.model import events
from tunecli.model.decisions import Action
from tunecli.model.plan import Script, TrialSettings
from tunecli.model.trial import Cause, Status, Trial

#: A trial is revived only if the time budget covers this multiple of the work to recompute.
#: Otherwise the budget could end the trial at an earlier iteration than it had already reached.
_RECOMPUTE_SAFETY_FACTOR = 1.5


def recover_trials(history: History, now: float, revive: bool, retry_errored: bool) -> None:
    """Record the events that prepare the replayed trials in `history` for a new runner.

    Afterwards no trial is RUNNING. With `revive`, trials whose stop rule or budget was raised are
    requeued. With `retry_errored`, so are those with the status ERROR.
    """
    trials_by_status = history.state.trials_by_status
    for trial in history.state.trials:
        if trial.is_stop_requested:
            history.record_event(build_user_stop_event(trial, now))
    for trial in list(trials_by_status[Status.RUNNING].values()):
        history.record_event(build_recovery_event(history, trial, now, "interrupted"))
    for trial in list(trials_by_status[Status.PAUSED].values()):
        if trial.pending_decision:
            history.record_event(build_recovery_event(history, trial, now, "exporting"))
    if revive:
        revive_trials(history, trials_by_status[Status.TERMINATED].values(), now)
    if retry_errored:
        for trial in list(trials_by_status[Status.ERROR].values()):
            history.record_event(events.Requeued(trial.index, now, "retrying"))
    for trial in trials_by_status[Status.PENDING].values():
        if trial.rows and not _can_resume(trial, history.get_settings(trial)):
            history.notes.append("trials that have no checkpoint start again from iteration 1")
            break


def build_recovery_event(
    history: History, trial: Trial, now: float, reason: str, lost: bool = False
) -> events.TrialEvent:
    """Return the event for `trial`, which has no process although its attempt did not complete.

    If the pending decision needs no more work from the trial, the event completes that decision.
    Otherwise the trial is requeued for `reason`. `lost` is whether its node or fork server died.
    """
    requeued = events.Requeued(trial.index, now, reason, lost)
    if trial.finishing:  # The code after its loop may not have saved the model yet.
        return requeued
    decision = trial.pending_decision
    cause = trial.cause
    if trial.index in history.reported_done:  # A function's return value gets no decision.
        decision, cause = trial.get_done_decision()
    if decision is None or cause is None or trial.rows != trial.max_result_count:
        return requeued
    if decision.action is Action.PAUSE and cause is Cause.SCHEDULER and trial.restorable:
        return events.Paused(trial.index, now)
    if decision.action is Action.STOP:
        settings = history.get_settings(trial)
        needs_checkpoint = settings.checkpoint_at_end and not trial.restorable
        if not needs_checkpoint and not settings.export_formats:
            return events.Finished(trial.index, now, cause, decision.reason)
    return requeued


def build_user_stop_event(trial: Trial, now: float) -> events.Finished:
    """Return the event that ends `trial`, which the user stopped and which has no process."""
    return events.Finished(trial.index, now, Cause.USER, events.Reason.USER.value, trial.finishing)


def revive_trials(history: History, terminated_trials: Iterable[Trial], now: float) -> None:
    """Requeue those of `terminated_trials` whose stop rule or budget has been raised."""
    remaining_s = (history.plan.time_budget_s or math.inf) - history.state.get_elapsed_s(now)
    for trial in list(terminated_trials):
        if not is_limit_raised(history, trial, trial.cause):
            continue
        recompute_s = _estimate_recompute_s(trial)
        if recompute_s > remaining_s:
            history.notes.append(
                "some trials are not resumed: time_budget_s leaves too little time to redo "
                "the iterations after their last checkpoint"
            )
            continue
        remaining_s -= recompute_s
        history.record_event(events.Requeued(trial.index, now, "its limit was raised"))


def is_limit_raised(history: History, trial: Trial, cause: Cause | None) -> bool:
    """Return whether `trial`, if `cause` ended it, would continue while the budgets allow that."""
    if cause is Cause.RULE:
        rules = history.get_settings(trial).stop
        return not history.stop_rule_evaluator.get_stop_reason(trial, rules)
    return cause is Cause.BUDGET


def _estimate_recompute_s(trial: Trial) -> float:
    """Return the time to reserve for the results of `trial` after its newest checkpoint."""
    if trial.restorable or not trial.rows:
        return 0.0
    unsaved_fraction = 1.0
    if trial.newest_checkpoint:
        unsaved_fraction -= trial.newest_checkpoint.rows / trial.rows
    total_s: float = trial.last_result.get("time_total_s", 0)
    return _RECOMPUTE_SAFETY_FACTOR * unsaved_fraction * total_s


def _can_resume(trial: Trial, settings: TrialSettings) -> bool:
    if trial.checkpoints or trial.inherited_checkpoint:
        return True
    return isinstance(settings.run, Script) and bool(settings.run.resume_args)
