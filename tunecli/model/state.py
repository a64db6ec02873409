"""The state of an experiment, computed from its events. Runs, resumes and readers all use it."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from tunecli.model import events
from tunecli.model.decisions import Action
from tunecli.model.eligibility import Eligibility
from tunecli.model.objectives import Objective, get_number, has_non_numeric_value
from tunecli.model.stopping import Threshold
from tunecli.model.tasks import get_task_id
from tunecli.model.trial import (
    TRANSITIONS,
    Cause,
    CheckpointRecord,
    InheritedCheckpoint,
    Point,
    Status,
    Trial,
)

#: These can be journaled after a run has ended, so their time is not running time.
_UNTIMED_EVENTS = (events.Sealed, events.Discarded)


class InvalidEventError(ValueError):
    """Raised for an event that cannot follow the events before it."""


class ExperimentState:
    """Holds the trials and totals that result from applying an experiment's events in sequence.

    Each trial tracks its latest value of the `objectives` and the pass `criteria`. `repeats` is
    the number of trials per point. `task_keys` are the config keys that define tasks.
    """

    def __init__(
        self,
        objectives: Sequence[Objective] = (),
        criteria: Sequence[Threshold] = (),
        repeats: int = 1,
        task_keys: Sequence[str] = (),
    ) -> None:
        self.repeats_per_point = repeats
        self.task_keys = tuple(task_keys)
        self.objectives = tuple(objectives)
        #: The result keys of `Trial.tracked_values`: objectives, criteria, then constraints.
        self.tracked_keys = [objective.metric for objective in objectives]
        self.tracked_keys += [criterion.key for criterion in criteria]
        #: These two come from the `Opened` events, so that every reader of a journal has them.
        self.constraints: tuple[Threshold, ...] = ()
        self._prefers_full_length = False
        self.trials: list[Trial] = []
        #: For each status, its trials by index, ordered by when they entered the status.
        self.trials_by_status: dict[Status, dict[int, Trial]] = {
            status: {} for status in TRANSITIONS
        }
        #: The repeats of each point, by `Point.key`.
        self.trials_by_point: dict[str, list[Trial]] = {}
        self.planned_trial_count: int | None = None
        #: By key, oldest first: the points that the user added and that have no trial yet.
        self.queued_points: dict[str, Point] = {}
        #: All points that the user added, with or without a trial.
        self.added_point_count = 0
        #: The latest `update --jobs`.
        self.jobs: int | None = None
        self.closed_event: events.Closed | None = None
        #: The results of all trials, excluding those that were recomputed after a restore.
        self.iteration_count = 0
        #: By (trial index, result count): `tracked_values` at each checkpoint whose result lacks
        #: a tracked key.
        self._checkpoint_values: dict[tuple[int, int], tuple[float | None, ...]] = {}
        self._earlier_runs_elapsed_s = 0.0
        #: When the current runner first started a trial.
        self._first_start_time = math.inf
        self._latest_event_time = 0.0

    @property
    def finished(self) -> bool:
        """Whether the last runner closed the experiment with no work remaining."""
        return self.closed_event is not None and self.closed_event.finished

    def get_elapsed_s(self, now: float | None = None) -> float:
        """Return the run time over all resumes, up to `now` or else the latest event.

        The time that each runner waited before it started its first trial is excluded.
        """
        if now is None:
            now = self._latest_event_time
        return self._earlier_runs_elapsed_s + max(0.0, now - self._first_start_time)

    def count_by_status(self, live: bool = True) -> dict[str, int]:
        """Return the non-zero trial counts by status. Trials not yet created count as PENDING.

        `live` is whether a runner holds the experiment. If not, RUNNING counts as INTERRUPTED.
        """
        counts: Counter[str] = Counter()
        for status, trials in self.trials_by_status.items():
            counts[status.value] = len(trials)
        if self.planned_trial_count is not None:
            counts[Status.PENDING.value] += max(0, self.planned_trial_count - len(self.trials))
        if not live:
            counts[Status.INTERRUPTED.value] = counts.pop(Status.RUNNING.value)
        return {status: count for status, count in counts.items() if count}

    def get_eligibility(self, repeats: Sequence[Trial]) -> Eligibility:
        """Return the eligibility of the point with `repeats`, each of which must be feasible."""
        first_index = len(self.tracked_keys) - len(self.constraints)
        for index, constraint in enumerate(self.constraints, first_index):
            for trial in repeats:
                has_results = trial.rows and trial.status is not Status.ERROR
                if has_results and not constraint.is_met_by(trial.tracked_values[index]):
                    return Eligibility.INFEASIBLE
        if self._prefers_full_length and not all(
            trial.status is Status.TERMINATED and trial.reached_full_length for trial in repeats
        ):
            return Eligibility.PARTIAL
        return Eligibility.ELIGIBLE

    def apply_event(self, event: events.Event) -> None:
        """Update the state with `event`. Raise InvalidEventError if it cannot occur now."""
        if type(event) is events.Created:
            self._apply_created(event)
        elif isinstance(event, events.TrialEvent):
            if not 0 <= event.trial < len(self.trials):
                raise InvalidEventError(f"there is no trial {event.trial}")
            self._apply_trial_event(self.trials[event.trial], event)
        elif type(event) is events.Opened:
            self._earlier_runs_elapsed_s = self.get_elapsed_s()
            self._first_start_time = math.inf
            self._latest_event_time = event.time
            self.planned_trial_count = event.planned
            self._prefers_full_length = event.prefers_full_length
            if not (self.constraints or self.trials):
                self.constraints = event.constraints
                self.tracked_keys += [constraint.key for constraint in event.constraints]
            self.closed_event = None
        elif type(event) is events.Closed:
            self.closed_event = event
            self._latest_event_time = event.time
        elif type(event) is events.ClockStepped:
            self._first_start_time += event.step_s
            self._latest_event_time = event.time
        elif type(event) is events.Amended:
            self.closed_event = None
            self.planned_trial_count = event.planned
        elif type(event) is events.Queued:
            self._apply_queued(event)
        elif type(event) is events.JobsChanged:
            self.jobs = event.jobs

    def _apply_queued(self, event: events.Queued) -> None:
        self.queued_points[event.point.key] = event.point
        self.added_point_count += 1
        self.closed_event = None
        if self.planned_trial_count is not None:
            self.planned_trial_count += self.repeats_per_point

    def _apply_trial_event(self, trial: Trial, event: events.TrialEvent) -> None:
        if event.time > self._latest_event_time and type(event) not in _UNTIMED_EVENTS:
            self._latest_event_time = event.time
        if type(event) is events.Reported:
            self._apply_reported(trial, event)
        elif type(event) is events.Started:
            self._apply_started(trial, event)
        elif type(event) is events.Finished:
            self._apply_finished(trial, event)
        elif type(event) is events.Decided:
            self._apply_decided(trial, event)
        elif type(event) is events.Saved:
            self._apply_saved(trial, event)
        elif type(event) is events.Restored:
            self._apply_restored(trial, event)
        elif type(event) is events.Suggested:
            trial.config = trial.config | {event.name: event.value}
            varied = trial.point.varied | {event.name: event.value}
            trial.point = replace(trial.point, config=trial.config, varied=varied)
        elif type(event) is events.Paused:
            self._apply_paused(trial, event)
        elif type(event) is events.Requeued:
            self._apply_requeued(trial, event)
        elif type(event) is events.Failed:
            self._apply_failed(trial, event)
        elif type(event) is events.Discarded:
            _validate_directory_name(event.checkpoint)
            trial.checkpoints.pop(event.checkpoint, None)
        elif type(event) is events.StopRequested:
            trial.is_stop_requested = True

    def _apply_created(self, event: events.Created) -> None:
        if event.trial != len(self.trials):
            raise InvalidEventError(
                f"trial {event.trial} was created, but the next index is {len(self.trials)}"
            )
        _validate_directory_name(event.folder)
        self.queued_points.pop(event.point.key, None)
        repeats = self.trials_by_point.setdefault(event.point.key, [])
        point = event.point
        if repeats:
            point = repeats[0].point  # Repeats refer to one object, which saves memory.
        trial = Trial(
            index=event.trial,
            point=point,
            repeat=event.repeat,
            seed=event.seed,
            name=event.name,
            directory_name=event.folder,
            config=point.config,
            task=sys.intern(get_task_id(point.config, self.task_keys)),
            tracked_values=(None,) * len(self.tracked_keys),
        )
        self.trials.append(trial)
        repeats.append(trial)
        self.trials_by_status[Status.PENDING][trial.index] = trial

    def _apply_started(self, trial: Trial, event: events.Started) -> None:
        self._set_status(trial, Status.RUNNING, event, "")
        self._first_start_time = min(self._first_start_time, event.time)
        trial.killed_while_finishing = False
        trial.attempt = event.attempt
        trial.node = event.node
        trial.started_at = event.time
        if event.code_version:
            others = [version for version in trial.code_versions if version != event.code_version]
            trial.code_versions = (*others, sys.intern(event.code_version))

    def _apply_reported(self, trial: Trial, event: events.Reported) -> None:
        if trial.status is not Status.RUNNING:
            raise InvalidEventError(f"a trial that is not RUNNING reported a result: {trial}")
        trial.rows += 1
        trial.result_at_stop = None
        if event.final:
            trial.result_at_stop = trial.last_result
        trial.last_result = event.result
        if trial.rows > trial.max_result_count:
            trial.max_result_count = trial.rows
            trial.losses = 0  # A long trial may outlive any number of time-limited nodes.
            trial.decided_result_count = trial.rows
            if event.waiting:
                trial.decided_result_count -= 1
            self.iteration_count += 1
        if self.tracked_keys:
            self._update_tracked_values(trial)
        if event.checkpoint:
            self._add_checkpoint(trial, event.checkpoint)

    def _apply_saved(self, trial: Trial, event: events.Saved) -> None:
        self._add_checkpoint(trial, event.checkpoint)
        if trial.pending_decision and trial.pending_decision.action is Action.CONTINUE:
            _complete_decision(trial)

    def _apply_restored(self, trial: Trial, event: events.Restored) -> None:
        if trial.result_at_stop is not None and event.rows < trial.rows:
            trial.result_at_stop = None
            trial.max_result_count -= 1  # The final result's index is free for a new iteration.
            trial.decided_result_count = min(trial.decided_result_count, trial.max_result_count)
        if event.rows == 0:
            trial.code_versions = trial.code_versions[-1:]
            trial.tracked_values = (None,) * len(self.tracked_keys)
        # A value that was measured after the restored checkpoint belongs to discarded weights.
        checkpoint_key = (trial.index, event.rows)
        trial.tracked_values = self._checkpoint_values.get(checkpoint_key, trial.tracked_values)
        trial.rows = event.rows
        trial.last_result = event.result
        trial.retried = False
        self._update_tracked_values(trial)
        trial.checkpoints = {
            name: checkpoint
            for name, checkpoint in trial.checkpoints.items()
            if checkpoint.rows <= event.rows and name not in event.damaged
        }
        if trial.inherited_checkpoint and trial.inherited_checkpoint.result_count != event.rows:
            trial.inherited_checkpoint = None

    def _apply_decided(self, trial: Trial, event: events.Decided) -> None:
        decision = event.decision
        exploit = decision.exploit
        if exploit:
            trial.config = exploit.config
            trial.inherited_checkpoint = InheritedCheckpoint(
                exploit.donor, exploit.checkpoint, trial.rows, trial.last_result
            )
            trial.decided_result_count = max(trial.decided_result_count, trial.rows)
        if trial.status is Status.PAUSED and decision.action is not Action.STOP:
            if decision.action is Action.CONTINUE:
                self._set_status(trial, Status.PENDING, event, decision.reason)
        elif decision.action is Action.CONTINUE and not decision.checkpoint:
            _complete_decision(trial)
        else:
            trial.pending_decision = decision
            trial.cause = event.cause
            trial.finishing = event.finishing

    def _apply_paused(self, trial: Trial, event: events.Paused) -> None:
        reason = ""
        if trial.pending_decision:
            reason = trial.pending_decision.reason
        self._set_status(trial, Status.PAUSED, event, reason)
        _complete_decision(trial)

    def _apply_requeued(self, trial: Trial, event: events.Requeued) -> None:
        if trial.status is Status.ERROR:
            trial.failures = 0
            trial.losses = 0
            trial.retried = True
        self._set_status(trial, Status.PENDING, event, event.reason)
        if event.lost:
            trial.losses += 1
        trial.killed_while_finishing = trial.finishing
        _discard_decision_unless_pruned(trial)

    def _apply_failed(self, trial: Trial, event: events.Failed) -> None:
        status = Status.ERROR if event.final else Status.PENDING
        self._set_status(trial, status, event, event.reason)
        trial.failures += 1
        _discard_decision_unless_pruned(trial)

    def _apply_finished(self, trial: Trial, event: events.Finished) -> None:
        self._set_status(trial, Status.TERMINATED, event, event.reason)
        reached_max_t = trial.pending_decision is not None and trial.pending_decision.complete
        trial.reached_full_length = reached_max_t or event.cause in (Cause.DONE, Cause.RULE)
        trial.cause = event.cause
        trial.pending_decision = None
        trial.finishing = False
        trial.is_stop_requested = False
        trial.killed_while_finishing = event.killed
        if trial.last_result:
            trial.last_result = _build_final_result(trial.last_result)

    def _update_tracked_values(self, trial: Trial) -> None:
        values = list(trial.tracked_values)
        for index, key in enumerate(self.tracked_keys):
            value = get_number(trial.last_result, key)
            if value is not None:
                values[index] = value
            elif has_non_numeric_value(trial.last_result, key):  # Older versions recorded these.
                values[index] = None
        trial.tracked_values = tuple(values)

    def _add_checkpoint(self, trial: Trial, checkpoint: CheckpointRecord) -> None:
        _validate_directory_name(checkpoint.name)
        trial.checkpoints.pop(checkpoint.name, None)  # A reused name becomes the newest entry.
        trial.checkpoints[checkpoint.name] = checkpoint
        trial.inherited_checkpoint = None
        if any(get_number(trial.last_result, key) is None for key in self.tracked_keys):
            self._checkpoint_values[trial.index, checkpoint.rows] = trial.tracked_values

    def _set_status(self, trial: Trial, status: Status, event: events.Event, reason: str) -> None:
        if status not in TRANSITIONS[trial.status]:
            raise InvalidEventError(
                f"{event} cannot change the status from {trial.status} to {status}: {trial}"
            )
        del self.trials_by_status[trial.status][trial.index]
        self.trials_by_status[status][trial.index] = trial
        trial.status = status
        trial.reason = reason


def _complete_decision(trial: Trial) -> None:
    trial.pending_decision = None
    trial.decided_result_count = max(trial.decided_result_count, trial.rows)


def _discard_decision_unless_pruned(trial: Trial) -> None:
    """Keep only a scheduler's STOP. The next attempt makes any other decision again."""
    trial.finishing = False
    is_stopping = (
        trial.pending_decision is not None and trial.pending_decision.action is Action.STOP
    )
    if not (is_stopping and trial.cause is Cause.SCHEDULER):
        trial.pending_decision = None
        trial.cause = None


def _validate_directory_name(name: str) -> None:
    """Reject an unsafe `name`: names from a journal become paths that are written and deleted."""
    if not name or name.startswith(".") or "/" in name or "\0" in name:
        raise InvalidEventError(f"{name!r} is not a valid directory name")


def _build_final_result(result: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `result` with `done` set. Interning its common strings halves its memory."""
    final_result = dict(zip(map(sys.intern, result), result.values(), strict=True))
    for key in ("date", "hostname", "node_ip"):
        if type(final_result.get(key)) is str:
            final_result[key] = sys.intern(final_result[key])
    final_result["done"] = True
    return final_result
