"""A trial, its statuses and the transitions between them."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any

from msgspec import Struct

from tunecli.model.decisions import DONE, SELF_PRUNED, SELF_PRUNED_KEY, Decision

_MAX_LISTED_TRIALS = 10
#: Starts the key of a point that the user added. The rest is its index among those points.
ADDED_KEY_PREFIX = "added:"
#: Terminal tables show these instead of TERMINATED if the scheduler, or else a budget or the user,
#: ended a trial before its full length.
PRUNED_LABEL = "PRUNED"
STOPPED_LABEL = "STOPPED"
_STOPPED_REASONS = ("time_budget_s", "iteration_budget", "stop_all", "stopped by user")


class Status(StrEnum):
    """Names the stages of a trial's life cycle."""

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    TERMINATED = "TERMINATED"
    ERROR = "ERROR"
    #: Never journaled. A reader displays it for RUNNING if the runner has exited.
    INTERRUPTED = "INTERRUPTED"


#: For each status, the statuses that can follow it.
TRANSITIONS = {
    Status.PENDING: {Status.RUNNING, Status.TERMINATED, Status.ERROR},
    Status.RUNNING: {Status.PENDING, Status.PAUSED, Status.TERMINATED, Status.ERROR},
    Status.PAUSED: {Status.PENDING, Status.TERMINATED},
    Status.TERMINATED: {Status.PENDING},  # A limit was raised.
    Status.ERROR: {Status.PENDING},  # --retry-errored.
}


class Cause(StrEnum):
    """Names what ended or paused a trial. Raising a limit revives only RULE and BUDGET."""

    DONE = "done"
    RULE = "rule"
    BUDGET = "budget"
    SCHEDULER = "scheduler"
    INTERRUPT = "interrupt"
    USER = "user"


class Point(Struct, frozen=True, omit_defaults=True):
    """Identifies one point of a search space. All repeats of the point refer to it."""

    #: Unique in the experiment, and stable when the space gains samples, grid values or variants.
    key: str
    config: dict[Any, Any]
    #: The values that the space varies, by path: "lr", "model/depth"; outside the config, "run",
    #: "stop/training_iteration" and so on.
    varied: dict[str, Any] = {}
    variant: str | None = None
    #: Varied spec keys outside the config, nested as in the spec.
    overrides: dict[str, Any] = {}
    #: JSON that the searcher's `observe` receives in the `Created` event, also on a resume.
    memo: Any = None
    #: With tasks: equal for the points that random search gives one config on different tasks.
    config_key: str | None = None

    @property
    def is_added(self) -> bool:
        """Whether the user added the point, instead of a searcher suggesting it."""
        return self.key.startswith(ADDED_KEY_PREFIX)


class CheckpointRecord(Struct, frozen=True, omit_defaults=True):
    """Describes a checkpoint in the journal."""

    #: The name of the checkpoint directory, inside the trial directory.
    name: str
    iteration: int
    #: How many results the trial had when it saved the checkpoint.
    rows: int
    #: The weights may belong to an adjacent result, so retention must not rank the checkpoint.
    uncertain: bool = False


class InheritedCheckpoint(Struct, frozen=True):
    """Refers to a source trial's checkpoint, which is pinned until the target trial saves one."""

    source_trial: int
    checkpoint: str
    #: The target trial's result count and last result when it inherited the checkpoint.
    result_count: int
    result: dict[str, Any]


class Trial(Struct, eq=False, kw_only=True):
    """Holds the state of one trial. Only `ExperimentState.apply_event` modifies it."""

    index: int
    point: Point
    repeat: int
    seed: int
    name: str
    directory_name: str
    #: The point's config, until a scheduler changes it.
    config: dict[Any, Any]
    #: Equal for all trials of one task, and empty if the experiment has no tasks.
    task: str = ""
    status: Status = Status.PENDING
    reason: str = ""
    cause: Cause | None = None
    attempt: int = 0
    failures: int = 0
    #: How many attempts lost their node or fork server since `max_result_count` last grew.
    losses: int = 0
    #: The user passed `--retry-errored`, so the trial may restart if no checkpoint is usable.
    retried: bool = False
    node: str = ""
    #: The versions of the source that produced the results, most recently used last.
    code_versions: tuple[str, ...] = ()
    started_at: float = 0.0
    last_result: dict[str, Any] = {}
    #: The latest value of each tracked key; a result without the key keeps the previous value.
    tracked_values: tuple[float | None, ...] = ()
    #: How many results the trial has. A restore can decrease it.
    rows: int = 0
    #: The maximum of `rows` so far. Schedulers and searchers observe only results beyond it.
    max_result_count: int = 0
    #: The number of results on which the scheduler has already decided.
    decided_result_count: int = 0
    #: By name, oldest first.
    checkpoints: dict[str, CheckpointRecord] = {}
    inherited_checkpoint: InheritedCheckpoint | None = None
    #: A decision that is journaled but not yet completely executed.
    pending_decision: Decision | None = None
    #: The user has stopped the trial, which has not ended yet.
    is_stop_requested: bool = False
    #: If TERMINATED: the trainable ended, or reached a stop rule or the scheduler's `max_t`.
    reached_full_length: bool = False
    #: The function or script has reached its full length and has not exited yet.
    finishing: bool = False
    #: The trial was killed after it had reached its full length, so its files may be incomplete.
    killed_while_finishing: bool = False
    #: The result at which the trial stopped, if the code after its loop has added another.
    result_at_stop: dict[str, Any] | None = None

    @property
    def id(self) -> str:
        """The zero-padded index, such as "00003"."""
        return format_trial_id(self.index)

    @property
    def iteration(self) -> int:
        """The `training_iteration` of the last result, or 0."""
        return int(self.last_result.get("training_iteration", 0))

    @property
    def ended(self) -> bool:
        """Whether the status is TERMINATED or ERROR."""
        return self.status is Status.TERMINATED or self.status is Status.ERROR

    def get_done_decision(self) -> tuple[Decision, Cause]:
        """Return the decision and its cause, given that the trainable has ended by itself."""
        if self.last_result.get(SELF_PRUNED_KEY) is True:
            return SELF_PRUNED, Cause.SCHEDULER
        return DONE, Cause.DONE

    def get_displayed_status(self, live: bool) -> Status:
        """Return the status to display. `live` is whether a runner holds the experiment."""
        if self.status is Status.RUNNING and not live:
            return Status.INTERRUPTED
        return self.status

    def get_status_label(self, live: bool) -> str:
        """Return the status for a terminal table. `live` is as in `get_displayed_status`."""
        status = self.get_displayed_status(live)
        return format_status_label(status, not self.reached_full_length, self.reason)

    def is_stopped_early(self, live: bool) -> bool:
        """Return whether a scheduler, a budget or the user ended training before the full length.

        `live` is whether a runner holds the experiment, so that the trial may still continue.
        """
        if self.status is Status.TERMINATED:
            return not self.reached_full_length
        return self.status is not Status.ERROR and self.attempt > 0 and not live

    @property
    def newest_checkpoint(self) -> CheckpointRecord | None:
        """The checkpoint that was saved last, if any."""
        return next(reversed(self.checkpoints.values()), None)

    @property
    def at_checkpoint(self) -> bool:
        """Whether the latest result has a checkpoint."""
        newest = self.newest_checkpoint
        return newest is not None and newest.rows == self.rows

    @property
    def restorable(self) -> bool:
        """Whether a new process could continue from the latest result without recomputing any."""
        return self.at_checkpoint or (
            self.inherited_checkpoint is not None
            and self.inherited_checkpoint.result_count == self.rows
        )


def describe_killed_trials(trials: Iterable[Trial]) -> list[str]:
    """Return a warning that names those of `trials` that were killed while finishing, if any."""
    ids = [trial.id for trial in trials if trial.killed_while_finishing]
    if not ids:
        return []
    listed = ", ".join(ids[:_MAX_LISTED_TRIALS])
    if len(ids) > _MAX_LISTED_TRIALS:
        listed += f" and {len(ids) - _MAX_LISTED_TRIALS} more"
    return [
        f"Killed while finishing, so files may be incomplete: trial {listed}. "
        "An interrupted trial finishes on resume; a slow save needs a higher finish_timeout_s"
    ]


def format_status_label(status: Status, is_stopped_early: bool, reason: str) -> str:
    """Return `status`, or PRUNED or STOPPED if the trial was terminated early for `reason`."""
    if status is not Status.TERMINATED or not is_stopped_early:
        return status.value
    if reason in _STOPPED_REASONS:
        return STOPPED_LABEL
    return PRUNED_LABEL


def format_trial_id(index: int) -> str:
    """Return the id of the trial with `index`, such as "00003"."""
    return str(index).zfill(5)
