"""The events of an experiment. The journal stores one per line.

Class and field names are the journal's tags and keys, so renaming one changes the format.
"""

from enum import StrEnum
from typing import Any

from msgspec import Struct

from tunecli.model.decisions import Decision
from tunecli.model.stopping import Threshold
from tunecli.model.trial import Cause, CheckpointRecord, Point


class Reason(StrEnum):
    """Names the `reason` texts that code compares. Other reasons are free text.

    Store a member's `value`, because `to_json_value` does not convert an enum to its text.
    """

    DISK_FULL = "disk full"
    USER = "stopped by user"


class Event(Struct, frozen=True, omit_defaults=True, tag=True, tag_field="event"):
    """The base of all events. An event and its contents are never modified, so threads share it."""


class Opened(Event, frozen=True):
    """A runner locked the experiment directory."""

    time: float
    #: The number of trials that the spec requests, if that is known.
    planned: int | None = None
    #: The spec's `constraints`, which are the same in every `Opened` of an experiment.
    constraints: tuple[Threshold, ...] = ()
    #: Whether a trial that reached the full length outranks every trial that did not.
    prefers_full_length: bool = False


class Closed(Event, frozen=True):
    """The runner exited cleanly. `finished` is true if no work remained."""

    time: float
    finished: bool
    reason: str = ""


class Amended(Event, frozen=True):
    """A resume or `update` changed the spec. `spec` is the complete new spec."""

    time: float
    spec: dict[str, Any]
    #: As in `Opened`. Only `update` sets it, since no `Opened` follows.
    planned: int | None = None


class Queued(Event, frozen=True):
    """The user added `point`, whose trials are created before any that the searcher suggests."""

    time: float
    point: Point


class JobsChanged(Event, frozen=True):
    """The user set the maximum number of concurrent trials to `jobs`."""

    time: float
    jobs: int


class RunStopRequested(Event, frozen=True):
    """The user interrupted the run with `stop`."""

    time: float


class ClockStepped(Event, frozen=True):
    """The wall clock jumped by `step_s` seconds, which do not count as elapsed time."""

    time: float
    step_s: float


class TrialEvent(Event, frozen=True):
    """The base of the events that concern one trial. `trial` is the trial's index."""

    trial: int
    time: float


class Created(TrialEvent, frozen=True):
    """A trial was created for `point`, with the status PENDING."""

    point: Point
    seed: int
    name: str
    #: The name of the trial directory.
    folder: str
    repeat: int = 0


class Started(TrialEvent, frozen=True):
    """An attempt was launched, and the trial is RUNNING. Attempts are numbered from 1."""

    attempt: int
    node: str = ""
    #: The digest of the source that the attempt runs.
    code_version: str | None = None


class Restored(TrialEvent, frozen=True):
    """A later attempt reported its starting point. The trial keeps its first `rows` results."""

    attempt: int
    rows: int
    result: dict[str, Any]
    #: The names of newer checkpoints that failed verification.
    damaged: tuple[str, ...] = ()


class Reported(TrialEvent, frozen=True):
    """The trial reported a result, and saved `checkpoint` with it if that is set."""

    attempt: int
    #: Includes the automatic fields, except `config`.
    result: dict[str, Any]
    #: The trial blocks until it receives a directive.
    waiting: bool = False
    checkpoint: CheckpointRecord | None = None
    #: The code after the training loop reported this result. It repeats the previous iteration.
    final: bool = False


class Saved(TrialEvent, frozen=True):
    """The trial saved a checkpoint for its latest result, after it had sent that result."""

    attempt: int
    checkpoint: CheckpointRecord
    #: The trial blocks until it receives a directive.
    waiting: bool = False


class Suggested(TrialEvent, frozen=True):
    """An Optuna objective drew `value` for its parameter `name`, which joins the trial's config."""

    attempt: int
    name: str
    value: Any
    #: The distribution as Optuna's JSON, with indices in place of categorical choices.
    distribution: str
    #: The value in that distribution.
    position: int | float


class Decided(TrialEvent, frozen=True):
    """The engine made a decision on the trial. CONTINUE makes a PAUSED trial PENDING."""

    decision: Decision
    cause: Cause = Cause.SCHEDULER
    #: The trial is not complete until it has run the code after its training loop.
    finishing: bool = False


class StopRequested(TrialEvent, frozen=True):
    """The user stopped the trial. It is TERMINATED as soon as it has no process."""


class Paused(TrialEvent, frozen=True):
    """The trial is PAUSED: its process has exited and its resources are released."""


class Requeued(TrialEvent, frozen=True):
    """The trial is PENDING again without a failure: interrupted, lost, restarted or revived."""

    reason: str
    lost: bool = False


class Failed(TrialEvent, frozen=True):
    """The trial is ERROR if `final`, and otherwise PENDING for a retry."""

    reason: str
    details: str
    final: bool


class Finished(TrialEvent, frozen=True):
    """The trial is TERMINATED."""

    cause: Cause
    reason: str
    #: The trial reached its full length, but was killed before it exited.
    killed: bool = False


class Discarded(TrialEvent, frozen=True):
    """The retention policy selected `checkpoint` for deletion."""

    checkpoint: str


class Sealed(TrialEvent, frozen=True):
    """The trial's result files were complete at `sizes` bytes, so a resume can reuse them."""

    sizes: tuple[int, ...]


AnyEvent = (
    Opened
    | Closed
    | Amended
    | Queued
    | JobsChanged
    | RunStopRequested
    | StopRequested
    | ClockStepped
    | Created
    | Started
    | Restored
    | Reported
    | Saved
    | Suggested
    | Decided
    | Paused
    | Requeued
    | Failed
    | Finished
    | Discarded
    | Sealed
)
