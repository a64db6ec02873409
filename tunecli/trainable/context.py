"""The identity and settings of the trial that this process runs."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Protocol

from msgspec import Struct

from tunecli.model.plan import Resources
from tunecli.model.stopping import StopRules
from tunecli.trainable.checkpoint import Checkpoint


class TrialContext(Struct, frozen=True, kw_only=True):
    """Describes a trial to its trainable. The defaults apply outside a run."""

    trial_dir: str
    trial_id: str = "default"
    trial_name: str = "default"
    experiment_name: str = "default"
    seed: int = 0
    repeat: int = 0
    resources: Resources = {}
    spec_dir: str = "."
    stop: StopRules = StopRules()
    node_ip: str = "127.0.0.1"
    rl_backend: str = "auto"

    def get_trial_dir(self) -> str:
        """Return the directory for the trial's files."""
        return self.trial_dir

    def get_trial_id(self) -> str:
        """Return the id of the trial, such as "00003"."""
        return self.trial_id

    def get_trial_name(self) -> str:
        """Return the name of the trial, such as "train_00003"."""
        return self.trial_name

    def get_experiment_name(self) -> str:
        """Return the name of the experiment."""
        return self.experiment_name

    def get_trial_resources(self) -> Resources:
        """Return a copy of the amounts that are allocated to the trial, by resource name."""
        return dict(self.resources)

    def get_seed(self) -> int:
        """Return the trial's seed, with which `random`, numpy and torch are already seeded."""
        return self.seed

    def get_repeat_index(self) -> int:
        """Return which of its config's `repeats` the trial is, from 0, as for choosing a fold."""
        return self.repeat


#: The trial that this process is running, if any.
current: TrialContext | None = None
#: Whether that trial raised an exception. Exit handlers read it.
has_failed = False


class FunctionCalls(Protocol):
    """Declares the worker's implementation of `report`, `get_checkpoint` and `checkpoint_dir`."""

    def track_training_loop(self) -> None:
        """Record the loop that is running, so that a restore can resume random streams there."""

    def set_return_hook(self, hook: Callable[[], None] | None) -> None:
        """Call `hook` when the function returns, instead of the hook that was set before."""

    def is_finishing(self) -> bool:
        """Return whether the trial has reached its full length."""

    def get_checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint to resume from, or None."""

    def open_checkpoint_block(
        self, step: int | None, caller: FrameType
    ) -> AbstractContextManager[str]:
        """Open the directory for a `checkpoint_dir(step)` block in the frame `caller`."""

    def report(
        self, metrics: Mapping[str, Any], checkpoint: Checkpoint | None, caller: FrameType
    ) -> None:
        """Send `metrics` and `checkpoint`, which the frame `caller` reported, to the runner."""


#: The driver of the function trainable that this process is running, if any.
function_driver: FunctionCalls | None = None
