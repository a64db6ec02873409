"""The commands that the engine sends to an executor, and the replies that are not journaled."""

from typing import Any

from msgspec import Struct

from tunecli.model.decisions import Action
from tunecli.model.events import Reported, Restored, Saved, Suggested
from tunecli.model.plan import TrialSettings
from tunecli.model.stopping import Threshold
from tunecli.model.trial import Trial


class RestorePoint(Struct, frozen=True):
    """Identifies a checkpoint by name, because paths differ among executors."""

    #: The directory name of the trial that saved the checkpoint.
    trial_directory_name: str
    checkpoint: str
    #: How many results the restored trial keeps.
    result_count: int
    #: Only for an inherited checkpoint: the target trial's last result, whose counters continue.
    result: dict[str, Any] | None = None


class Placement(Struct, frozen=True):
    """Identifies the node and the GPUs that are allocated to an attempt."""

    node: str
    #: Indices into the node's list of GPUs.
    gpus: tuple[int, ...] = ()


class Launch(Struct, frozen=True):
    """Starts an attempt of `trial`."""

    trial: Trial
    settings: TrialSettings
    placement: Placement
    #: The trial waits for a directive after a result that meets any of these thresholds.
    wait_at: tuple[Threshold, ...]
    #: The checkpoints to try, newest first.
    restore: tuple[RestorePoint, ...] = ()


class TrialDirective(Struct, frozen=True):
    """Instructs a waiting trial to continue, pause or stop."""

    trial: int
    action: Action
    #: Replaces `Launch.wait_at` if the trial continues.
    wait_at: tuple[Threshold, ...] = ()
    #: A class saves now. A function waits for another directive after its next checkpoint.
    checkpoint: bool = False
    #: Export the model in the spec's `export_formats` before exiting.
    export: bool = False
    #: As in `Decision`.
    complete: bool = False
    #: The config and checkpoint to load. A trainable that cannot do so in its process restarts.
    exploit: tuple[dict[Any, Any], RestorePoint] | None = None


class StopRequest(Struct, frozen=True):
    """Makes the trial wait for a directive after every further result."""

    trial: int


class WaitRequest(Struct, frozen=True):
    """Makes the trial wait for a directive after its next result, to receive new thresholds."""

    trial: int


class Kill(Struct, frozen=True):
    """Sends SIGTERM to the trial's processes, or SIGKILL if `force` is true."""

    trial: int
    force: bool


#: The commands for an attempt that has been launched.
AttemptCommand = TrialDirective | StopRequest | WaitRequest | Kill
Command = Launch | AttemptCommand


class Failure(Struct, frozen=True):
    """Describes why an attempt failed."""

    #: One line, for the status table.
    reason: str
    #: The text for error.txt.
    details: str
    #: A retry would fail in the same way.
    fatal: bool = False
    #: The run must stop, and the failure does not count against the trial.
    disk_full: bool = False
    #: Of the worker or script, if the failure is that process's exit. Negative for a signal.
    exit_code: int | None = None


class Exited(Struct, frozen=True):
    """Reports that all processes of an attempt have exited. It is the attempt's last message."""

    trial: int
    time: float
    attempt: int
    failure: Failure | None = None
    #: The attempt ended because its node or fork server died.
    lost: bool = False
    #: The attempt exited so that the trial can restart from an inherited checkpoint.
    restart: bool = False


class Finishing(Struct, frozen=True):
    """Reports that the trainable has returned and its threads or child processes still run."""

    trial: int
    time: float
    attempt: int


class Note(Struct, frozen=True):
    """Carries a message for the user. Identical texts are shown once."""

    text: str


TrialMessage = Reported | Restored | Saved | Suggested | Finishing | Exited
