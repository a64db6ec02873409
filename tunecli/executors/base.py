"""The interface between the runner and the processes that run trials."""

from abc import ABC, abstractmethod

from msgspec import Struct

from tunecli.executors.gpus import selects_gpus
from tunecli.executors.source_collector import SourceCollector
from tunecli.executors.wakeup_pipe import WakeupPipe
from tunecli.model.commands import Command, Note, TrialMessage
from tunecli.model.errors import TuneError
from tunecli.model.plan import Resources, TrainableCapabilities
from tunecli.trainable.base import SpecReview
from tunecli.worker.protocol import Job


class PreparedJob(Struct, frozen=True):
    """The result of `Executor.prepare_job`."""

    capabilities: TrainableCapabilities
    #: Messages for the user.
    notes: tuple[str, ...]
    #: A digest of each of the user's source files, by absolute path.
    source_digests: dict[str, str]


class NodesChanged(Struct, frozen=True):
    """The result of `Executor.get_nodes` has changed."""


#: A message, with the name of the job that it concerns.
JobMessage = tuple[str, TrialMessage | Note | NodesChanged]


class Executor(ABC):
    """Runs attempts. Each `Launch` produces the attempt's events, in order, then one `Exited`."""

    #: Whether nodes may join later.
    is_elastic = False
    #: Writing to it makes `wait_for_messages` return.
    wakeup_pipe: WakeupPipe

    @abstractmethod
    def get_nodes(self) -> dict[str, Resources]:
        """Return each node's capacity by its name. The name of a removed node is never reused."""

    def select_gpus(self, env_vars: dict[str, str]) -> frozenset[int] | None:
        """Return the indices of the GPUs that `env_vars` restricts trials to, or None for all.

        Raises:
            TuneError: `env_vars` selects GPUs that this executor cannot assign.
        """
        if selects_gpus(env_vars):
            raise TuneError(
                "env_vars cannot select GPUs on a cluster, where each node has its own. "
                "Remove CUDA_VISIBLE_DEVICES from env_vars, and set it where the node starts"
            )
        return None

    @abstractmethod
    def prepare_job(self, job: Job, review: SpecReview) -> PreparedJob:
        """Load the trainable of `review.settings` for `job` and check it, without writing a file.

        Raises:
            TuneError: The trainable cannot be loaded, or does not support the settings.
        """

    @abstractmethod
    def get_source(self, job: Job) -> SourceCollector:
        """Return the source that the trials of `job` run, as `prepare_job` read it."""

    @abstractmethod
    def open_job(self, job: Job, directory: str, lock: int) -> None:
        """Allow launches for `job`, whose trial directories are in `directory`.

        A duplicate of the descriptor `lock` stays open as long as any of its trials is alive.
        """

    @abstractmethod
    def send_command(self, job: Job, command: Command) -> None:
        """Send `command` to a trial of `job` without blocking. Drop it if the trial has exited."""

    @abstractmethod
    def wait_for_messages(self, timeout_s: float | None) -> list[JobMessage]:
        """Return the new messages once there is one, `wake_up` is called, or `timeout_s` passes."""

    def release_paused_trials(self, job: Job, trial_index: int | None = None) -> None:  # noqa: B027
        """End any process that is kept for `trial_index` of `job`, or for all its trials."""

    def get_trial_limit(self) -> int | None:
        """Return how many concurrent trials of the prepared jobs the open-file limit allows."""
        return None

    def request_resources(self, demand: list[Resources]) -> None:  # noqa: B027
        """Ask for nodes that fit one more trial with each of `demand`, which replaces the last.

        It is called only if `is_elastic`. An empty entry is a trial whose resources are unknown.
        """

    def wake_up(self) -> None:
        """Make `wait_for_messages` return. Safe on any thread."""
        self.wakeup_pipe.notify()

    @abstractmethod
    def close(self) -> None:
        """Kill all trials, and return once they and their descendants have exited."""
