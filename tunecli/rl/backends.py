"""The interface between the built-in trainables and the libraries that train for them."""

from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct

from tunecli.model.errors import TuneError, import_extra
from tunecli.rl.episodes import Episode

#: Only an RLlib checkpoint has this file.
RLLIB_STATE_FILE = "rllib_state.pkl"


class IterationOutcome(Struct, frozen=True):
    """Holds what one iteration of a back end produced."""

    #: The training episodes that ended in the iteration.
    episodes: list[Episode]
    #: None if no evaluation was due.
    evaluation_episodes: list[Episode] | None
    #: The library's own metrics, under RLlib's result keys.
    metrics: dict[str, Any]


class Backend(Protocol):
    """Trains one trial's algorithm with Stable-Baselines3 or RLlib."""

    @property
    def model(self) -> Any:
        """The library's algorithm object."""

    @property
    def timesteps(self) -> int:
        """The number of timesteps since the start of the trial."""

    @property
    def episode_window(self) -> int:
        """The number of recent episodes over which episode statistics are computed."""

    def train_iteration(self, iteration: int) -> IterationOutcome:
        """Run the iteration with the number `iteration`, from 1, and any evaluation that is due."""

    def write_checkpoint(self, directory: Path) -> None:
        """Write the training state to `directory`."""

    def read_checkpoint(self, directory: Path) -> None:
        """Restore the training state from `directory`. Hyperparameters come from the config."""

    def export_model(self, directory: Path) -> Path:
        """Write the trained policies into `directory`, and return their path."""

    def update_config(self, config: dict[str, Any]) -> bool:
        """Apply the trial config `config` in place, or return False if that is not possible."""

    def close(self) -> None:
        """Close the environments and stop any threads."""


def require_rllib(cause: str) -> None:
    """Import RLlib, or raise `TuneError` with the install command. `cause` is what needs it."""
    import_extra("ray.rllib", "rllib", cause)


def check_checkpoint_backend(directory: Path, expects_rllib: bool) -> None:
    """Raise `TuneError` if the checkpoint in `directory` is from the other back end."""
    is_from_rllib = (directory / RLLIB_STATE_FILE).exists()
    if is_from_rllib != expects_rllib:
        backend = "rllib" if is_from_rllib else "sb3"
        raise TuneError(
            f"checkpoint {directory} was saved with a different back end than this trial's. "
            f"Set rl_backend: {backend}"
        )
