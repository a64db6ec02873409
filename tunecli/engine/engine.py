"""One experiment's control logic: messages and the time go in, events and commands come out."""

import logging
import math
from collections.abc import Callable
from itertools import islice

from msgspec.structs import replace

from tunecli.engine.attempt import Attempt
from tunecli.engine.budgets import find_exhausted_budget
from tunecli.engine.history import History
from tunecli.engine.recovery import (
    build_recovery_event,
    build_user_stop_event,
    is_limit_raised,
    recover_trials,
    revive_trials,
)
from tunecli.engine.resources import ResourceAllocator
from tunecli.engine.trial_factory import TrialFactory, TrialNamer
from tunecli.model import events
from tunecli.model.commands import Command, Exited, Finishing, TrialMessage
from tunecli.model.decisions import Action, Decision
from tunecli.model.errors import TuneError
from tunecli.model.plan import Resources, TrainableCapabilities, TrialSettings
from tunecli.model.trial import Cause, Point, Status, Trial
from tunecli.searchers.added_points import attach_search_memo
from tunecli.searchers.base import NoPoint, Revisit, Suggestion

logger = logging.getLogger(__name__)

#: A key in the spec that is in none of a trial's first results is probably misspelled.
_RESULTS_BEFORE_KEY_WARNING = 100
_RETRIES_WITHOUT_DELAY = 10
_RETRY_DELAY_INCREMENT_S = 0.1
_MAX_RETRY_DELAY_S = 30.0
#: An unlimited search stops once this many consecutive trials have ended without a result.
_MAX_CONSECUTIVE_EMPTY_TRIALS = 50


class Engine:
    """Creates, starts and ends the trials of one experiment.

    Replay the journal into `history.apply_event`, call `open`, and pass in messages until
    `is_done`. After each call, journal `history.unjournaled_events` before executing `commands`.

    `allocator` provides resources, `get_capabilities` describes a trial's trainable and `namer`
    names new trials. After an interrupt, trials have `grace_s` seconds to save a checkpoint.
    """

    def __init__(
        self,
        history: History,
        allocator: ResourceAllocator,
        get_capabilities: Callable[[TrialSettings], TrainableCapabilities],
        namer: TrialNamer,
        grace_s: float = 20.0,
    ) -> None:
        self.history = history
        self.state = history.state
        self.commands: list[Command] = []
        self.notes = history.notes
        #: The running attempts, by trial index.
        self.attempts: dict[int, Attempt] = {}
        #: Set once the run is interrupted, so that the experiment remains unfinished.
        self.interrupt_reason: str | None = None
        self.last_start_time = -math.inf
        #: Recorded with each attempt that starts.
        self.code_version: str | None = None
        self._plan = history.plan
        self._allocator = allocator
        self._get_capabilities = get_capabilities
        self._namer = namer
        self._grace_s = grace_s
        #: The indices of the running trials that started before the latest `replace_history`.
        self._outdated_trials: set[int] = set()
        #: The name of the budget that is exhausted, if any.
        self._exhausted_budget: str | None = None
        self._is_search_finished = False
        #: Whether the searcher and the scheduler had no trial to offer when they were last asked.
        self._is_search_waiting = False
        self._consecutive_empty_trials = 0
        #: By trial index: the earliest time of a delayed retry.
        self._retry_times: dict[int, float] = {}
        self._factory = TrialFactory(history, namer)

    @property
    def is_done(self) -> bool:
        """Whether no attempt is running and none will start."""
        return not self.attempts and not self.may_start_trials()

    @property
    def is_blocked_on_resources(self) -> bool:
        """Whether no trial runs only because other experiments hold the required resources."""
        if self.attempts or self.is_done:
            return False
        resources = self._factory.expected_resources
        trial = next(iter(self.state.trials_by_status[Status.PENDING].values()), None)
        if trial:
            resources = self.history.get_settings(trial).resources
        if self._allocator.find_placement(resources):
            return False
        return not self._allocator.describe_shortage(resources)

    def open(self, now: float, retry_errored: bool = False) -> None:
        """Begin or resume the run at `now`. With `retry_errored`, requeue the failed trials."""
        self.history.record_event(self.history.build_opened_event(now))
        self._exhausted_budget = find_exhausted_budget(self.history, now)
        revive = not self._exhausted_budget
        recover_trials(self.history, now, revive=revive, retry_errored=retry_errored)
        self._factory = TrialFactory(self.history, self._namer)
        self._discard_checkpoints(now)

    def replace_history(self, history: History, namer: TrialNamer, now: float) -> None:
        """Continue under `history`, into which the journal was replayed with an updated spec.

        Attempts keep running. As on a resume, trials whose limit was raised are requeued.
        """
        history.notes = self.notes  # The replay repeats notes that were shown.
        self.history = history
        self.state = history.state
        self._plan = history.plan
        self._namer = namer
        self._is_search_finished = False
        self._is_search_waiting = False
        self._exhausted_budget = None
        self._outdated_trials = set(self.attempts)
        for attempt in self.attempts.values():
            attempt.replace_history(history)
        self._check_budgets(now)
        if not self._exhausted_budget:
            revive_trials(history, self.state.trials_by_status[Status.TERMINATED].values(), now)
        self._factory = TrialFactory(self.history, self._namer)
        self._discard_checkpoints(now)

    def queue_point(self, point: Point, now: float) -> None:
        """Create the trials of the user's `point` before any that the searcher suggests."""
        self.history.record_event(events.Queued(now, point))
        self._is_search_finished = False
        self._is_search_waiting = False

    def stop_trial(self, trial: Trial, now: float) -> None:
        """End `trial`, which has not ended. If it is running, it may first save a checkpoint."""
        self.history.record_event(events.StopRequested(trial.index, now))
        attempt = self.attempts.get(trial.index)
        if attempt:
            attempt.request_interrupt(events.Reason.USER.value, now, self._grace_s)
            return
        self._retry_times.pop(trial.index, None)
        self.history.record_event(build_user_stop_event(trial, now))
        self._discard_checkpoints(now)

    def close(self, now: float) -> None:
        """Record the end of the run at `now`. Call this once `is_done` is true."""
        finished = self.interrupt_reason is None
        if finished and self._exhausted_budget:
            self._terminate_waiting_trials(self._exhausted_budget, now)
        reason = self.interrupt_reason or self._exhausted_budget or ""
        self.history.record_event(events.Closed(now, finished, reason))
        if finished:
            self.notes += self.history.scheduler.get_final_warnings(self.state.trials)

    def handle_message(self, message: TrialMessage, now: float) -> None:
        """Process a trial's `message`, received at `now`, and reply if the trial is waiting."""
        attempt = self.attempts.get(message.trial)
        if attempt is None or attempt.trial.attempt != message.attempt:
            return  # The message is from an earlier attempt, which was considered lost.
        if isinstance(message, Exited):
            self._handle_exit(attempt, replace(message, time=now))
        elif isinstance(message, Finishing):
            attempt.handle_return(now)
        elif isinstance(message, events.Suggested):
            self.history.record_event(message)
        else:
            self.history.record_event(message)
            if isinstance(message, events.Reported):
                attempt.policy.on_result(message)
                if attempt.trial.rows == _RESULTS_BEFORE_KEY_WARNING:
                    self.notes += self.history.pop_missing_key_warnings(attempt.trial)
                if message.waiting:
                    self._reply_to_trial(attempt, now)
            elif isinstance(message, events.Restored) or message.waiting:
                self._reply_to_trial(attempt, now)
        if self.history.retention.dirty_trials:
            self._discard_checkpoints(now)

    def interrupt_run(self, reason: str, now: float, immediately: bool = False) -> None:
        """Stop every attempt for `reason`. With `immediately`, allow no grace period."""
        if self.is_done:
            return
        logger.debug("interrupting %s: %s", self._plan.name, reason)
        self.interrupt_reason = self.interrupt_reason or reason
        grace_s = 0 if immediately else self._grace_s
        for attempt in self.attempts.values():
            attempt.request_interrupt(reason, now, grace_s)

    def adjust_clock(self, now: float, step_s: float, stall_s: float) -> None:
        """Exclude a wall clock step of `step_s` and a runner stall of `stall_s` from timeouts."""
        if step_s:
            self.history.record_event(events.ClockStepped(now, step_s))
            for index in self._retry_times:
                self._retry_times[index] += step_s
            self.last_start_time += step_s
        for attempt in self.attempts.values():
            attempt.shift_deadlines(step_s + stall_s)

    def get_next_deadline(self, now: float) -> float:
        """Return the next time at which `check_deadlines` must be called, or infinity."""
        deadlines = [attempt.deadline for attempt in self.attempts.values()]
        deadlines += self._retry_times.values()
        if self._plan.time_budget_s is not None and not self._exhausted_budget:
            deadlines.append(now + self._plan.time_budget_s - self.state.get_elapsed_s(now))
        return min(deadlines, default=math.inf)

    def check_deadlines(self, now: float) -> None:
        """Act on the budgets, timeouts and retry delays that have expired by `now`."""
        self._check_budgets(now)
        for attempt in self.attempts.values():
            if now >= attempt.deadline:
                attempt.check_deadlines(now)
        if self._retry_times:
            self._retry_times = {
                index: time for index, time in self._retry_times.items() if time > now
            }

    def start_next_trial(self, now: float) -> bool:
        """Start one trial at `now`, creating it if necessary. Return whether one started."""
        limit = self._plan.max_concurrent_trials
        while self.may_start_trials():
            if limit is not None and len(self.attempts) >= limit:
                return False
            if not self._has_iteration_budget():
                return False
            trial = self._find_pending_trial()
            if trial:
                if self._start_attempt(trial, now):
                    return True
                if trial.status is Status.PENDING:  # It waits for resources.
                    return False
                continue
            if not self._allocator.find_placement(self._factory.expected_resources):
                return False
            self._is_search_waiting = not self._queue_next_trial(now)
            if self._is_search_waiting:
                return False
        return False

    def estimate_demand(self, max_count: int) -> list[Resources]:
        """Return the resources of up to `max_count` trials that would start on a larger cluster."""
        if not self.may_start_trials() or not self._has_iteration_budget():
            return []
        limit = self._plan.max_concurrent_trials
        if limit is not None:
            max_count = max(0, min(max_count, limit - len(self.attempts)))
        pending_trials = islice(self.state.trials_by_status[Status.PENDING].values(), max_count)
        demand = [self.history.get_settings(trial).resources for trial in pending_trials]
        future_count = 0
        if not self._is_search_waiting:
            future_count = max_count
            planned_count = self.history.count_planned_trials()
            if planned_count is not None:
                paused_count = len(self.state.trials_by_status[Status.PAUSED])
                future_count = planned_count - len(self.state.trials) + paused_count
        if not demand and not self.attempts:
            future_count = max(future_count, 1)  # Even the search's end is found on a free node.
        future_count = min(future_count, max_count - len(demand))
        return demand + [self._factory.expected_resources] * future_count

    def may_start_trials(self) -> bool:
        """Return whether the search, the budgets and the absence of an interrupt allow a trial."""
        return not (self._is_search_finished or self._exhausted_budget or self.interrupt_reason)

    def _find_pending_trial(self) -> Trial | None:
        for trial in self.state.trials_by_status[Status.PENDING].values():
            if trial.index not in self._retry_times:
                return trial
        return None

    def _queue_next_trial(self, now: float) -> bool:
        """Try to make a trial PENDING. Return False if another call now would have no effect."""
        if not self.state.queued_points and self._review_paused_trials(now):
            return True
        incomplete_point = self._factory.get_incomplete_point()
        if incomplete_point:
            self._factory.create_trial(incomplete_point, now)
            return True
        suggestion: Suggestion
        if self.state.queued_points:
            queued_point = next(iter(self.state.queued_points.values()))
            suggestion = attach_search_memo(self.history.searcher, queued_point)
        else:
            suggestion = self.history.searcher.suggest()
        if isinstance(suggestion, Point):
            if suggestion.key in self.state.trials_by_point:
                raise TuneError(f"the searcher suggested the point {suggestion.key!r} twice")
            trial_index = len(self.state.trials)
            config = self.history.scheduler.initial_config(suggestion.config, trial_index)
            self._factory.create_trial(replace(suggestion, config=config), now)
        elif isinstance(suggestion, Revisit):
            trial = self.state.trials[suggestion.trial]
            self._decide_paused_trial(trial, suggestion.decision, now)
        elif suggestion is NoPoint.COMPUTING:
            return False
        elif not self._review_paused_trials(now, is_searcher_exhausted=True):
            if self.attempts or self._retry_times:
                return False
            paused_trials = list(self.state.trials_by_status[Status.PAUSED].values())
            self._is_search_finished = not paused_trials
            for trial in paused_trials:
                self._decide_paused_trial(trial, Decision(Action.STOP, "not promoted"), now)
        return True

    def _review_paused_trials(self, now: float, is_searcher_exhausted: bool = False) -> bool:
        """Let the scheduler decide on one paused trial. Return whether it did."""
        if not self.state.trials_by_status[Status.PAUSED]:
            return False
        choice = self.history.scheduler.review(self.history.get_population(is_searcher_exhausted))
        if choice is None:
            return False
        trial, decision = choice
        return self._decide_paused_trial(trial, decision, now)

    def _decide_paused_trial(self, trial: Trial, decision: Decision, now: float) -> bool:
        """Record `decision` for `trial`. Return False if it would change nothing."""
        if trial.status is not Status.PAUSED:
            return False
        if decision.action is Action.PAUSE and not decision.exploit:
            return False
        self.history.validate_decision(decision)
        logger.debug("paused trial %s: %s (%s)", trial.id, decision.action, decision.reason)
        self.history.record_event(events.Decided(trial.index, now, decision))
        if decision.action is Action.STOP:
            self.history.record_event(build_recovery_event(self.history, trial, now, "exporting"))
        self._discard_checkpoints(now)
        return True

    def _start_attempt(self, trial: Trial, now: float) -> bool:
        """Launch `trial` and return True, if its resources are free. Fail it if they never are."""
        settings = self.history.get_settings(trial)
        placement = self._allocator.find_placement(settings.resources)
        if placement is None:
            shortage = self._allocator.describe_shortage(settings.resources)
            if shortage and self._allocator.elastic:
                self.notes.append(f"{shortage}; waiting for a node to join")
            elif shortage:
                self._record_failure(events.Failed(trial.index, now, shortage, shortage, True))
            return False
        self.last_start_time = now
        self._allocator.allocate(placement, settings.resources)
        self.history.record_event(
            events.Started(trial.index, now, trial.attempt + 1, placement.node, self.code_version)
        )
        logger.debug("trial %s: starting attempt %d at %s", trial.id, trial.attempt, placement)
        capabilities = self._get_capabilities(settings)
        attempt = Attempt(self.history, trial, capabilities, placement, self.commands.append)
        self.attempts[trial.index] = attempt
        attempt.launch_process()
        return True

    def _reply_to_trial(self, attempt: Attempt, now: float) -> None:
        if self.history.stop_rule_evaluator.stop_all:
            self._check_budgets(now)
        attempt.decide_and_queue_directive(now, self._has_iteration_budget(requester=attempt))

    def _has_iteration_budget(self, requester: Attempt | None = None) -> bool:
        """Return whether `requester`, or else a new attempt, may run one more iteration.

        One iteration is reserved for every other attempt, so the budget is never exceeded.
        """
        if self._plan.iteration_budget is None:
            return True
        reserved_count = sum(
            not attempt.is_exiting and attempt is not requester
            for attempt in self.attempts.values()
        )
        return self.state.iteration_count + reserved_count < self._plan.iteration_budget

    def _handle_exit(self, attempt: Attempt, exited: Exited) -> None:
        trial = attempt.trial
        event = attempt.handle_exit(exited)
        del self.attempts[trial.index]
        self._allocator.release(attempt.placement, attempt.settings.resources)
        if trial.is_stop_requested:
            stop_event = build_user_stop_event(trial, exited.time)
            if not isinstance(event, events.Finished):
                event = stop_event
            elif is_limit_raised(self.history, trial, event.cause):  # It would be revived.
                event = replace(stop_event, killed=event.killed)
        if isinstance(event, events.Failed):
            self._record_failure(event)
        else:
            self.history.record_event(event)
        if trial.index in self._outdated_trials:  # The limit that ended it may have been raised.
            self._outdated_trials.remove(trial.index)
            if trial.status is Status.TERMINATED and not self._exhausted_budget:
                revive_trials(self.history, [trial], exited.time)
        logger.debug("trial %s is %s: %s", trial.id, trial.status, trial.reason)
        if trial.ended and self.state.planned_trial_count is None:
            self._count_empty_trials(trial, exited.time)
        if exited.failure and exited.failure.disk_full and isinstance(event, events.Requeued):
            # `interrupt_run` would not set the reason if this was the last attempt of a budget.
            self.interrupt_reason = self.interrupt_reason or events.Reason.DISK_FULL.value
            self.interrupt_run(events.Reason.DISK_FULL.value, exited.time, immediately=True)
        elif isinstance(event, events.Finished) and trial.rows:
            self.notes += self.history.pop_missing_key_warnings(trial)
            self.notes += attempt.policy.get_final_warnings()

    def _count_empty_trials(self, ended_trial: Trial, now: float) -> None:
        if ended_trial.max_result_count:
            self._consecutive_empty_trials = 0
            return
        self._consecutive_empty_trials += 1
        if self._consecutive_empty_trials == _MAX_CONSECUTIVE_EMPTY_TRIALS:
            reason = f"{_MAX_CONSECUTIVE_EMPTY_TRIALS} trials in a row gave no result"
            self.interrupt_run(reason, now)

    def _record_failure(self, event: events.Failed) -> None:
        self.history.record_event(event)
        excess_failures = self.state.trials[event.trial].failures - _RETRIES_WITHOUT_DELAY
        if event.final and self._plan.fail_fast:
            self.interrupt_run("fail_fast", event.time)
        elif not event.final and excess_failures > 0:  # Unlimited retries must not busy-loop.
            delay_s = min(_RETRY_DELAY_INCREMENT_S * excess_failures, _MAX_RETRY_DELAY_S)
            self._retry_times[event.trial] = event.time + delay_s

    def _check_budgets(self, now: float) -> None:
        if self._exhausted_budget:
            return
        self._exhausted_budget = find_exhausted_budget(self.history, now)
        if self._exhausted_budget:
            logger.debug("%s reached its %s", self._plan.name, self._exhausted_budget)
            for attempt in self.attempts.values():
                attempt.request_budget_stop(self._exhausted_budget, now)

    def _terminate_waiting_trials(self, budget: str, now: float) -> None:
        """Terminate the PAUSED and PENDING trials, except those that never started."""
        for status in (Status.PAUSED, Status.PENDING):
            for trial in list(self.state.trials_by_status[status].values()):
                if trial.attempt:
                    killed = trial.killed_while_finishing
                    finished = events.Finished(trial.index, now, Cause.BUDGET, budget, killed)
                    self.history.record_event(finished)
        self._discard_checkpoints(now)

    def _discard_checkpoints(self, now: float) -> None:
        for trial, name in self.history.retention.pop_discardable_checkpoints():
            self.history.record_event(events.Discarded(trial.index, now, name))
