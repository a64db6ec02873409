"""The structured arguments and return values of `NodeActor`'s methods."""

from msgspec import Struct

from tunecli.model.commands import RestorePoint
from tunecli.model.plan import TrainableCapabilities, TrialSettings
from tunecli.worker.protocol import Assignment, Job


class NodeInfo(Struct, frozen=True):
    """Describes an actor that has started."""

    #: Holds all of the actor's files, and is deleted when it exits.
    scratch_directory: str
    #: The actor's PYTHONPATH, on which tunecli can be imported.
    python_path: str = ""


class SourceFile(Struct, frozen=True):
    """Replaces a callable `TrialSettings.run`, whose `TrainableSource` was sent with the code."""

    path: str
    #: The value for `TrainableSource.run`.
    reference: str | None


class CheckpointDownload(Struct, frozen=True):
    """A checkpoint that only the object storage at `url` holds."""

    url: str
    point: RestorePoint
    target_directory: str


class StartRequest(Struct, frozen=True, kw_only=True):
    """One attempt, with the node's paths."""

    job: Job
    settings: TrialSettings
    assignment: Assignment
    capabilities: TrainableCapabilities
    #: The names of the trial's checkpoints on the runner.
    used_checkpoint_names: set[str]
    #: The experiment's URL in object storage, if the node is to upload checkpoints itself.
    upload_url: str | None
    downloads: list[CheckpointDownload]
    #: The trial's working directory, if that is in the node's copy of the code.
    copied_working_directory: str | None
