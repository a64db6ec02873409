"""Every use of a private name of Stable-Baselines3.

tests/rl/test_sb3_internals.py fails if a release of Stable-Baselines3 removes one of these names.
"""

from collections.abc import Callable, Mapping
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

#: The model attributes that count training progress. Only DQN has `_n_calls`.
PROGRESS_COUNTERS = ("num_timesteps", "_n_updates", "_n_calls", "_episode_num")


class RolloutEndCallback(BaseCallback):  # type: ignore[misc]
    """Calls `function` after each rollout, before the update that follows it."""

    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__()
        self._function = function

    def _on_step(self) -> bool:
        return True  # False would stop the training.

    def _on_rollout_end(self) -> None:
        self._function()


def restore_progress_counters(model: Any, saved_attributes: Mapping[str, Any]) -> None:
    """Set the `PROGRESS_COUNTERS` of `model` from `saved_attributes`, the data in a model.zip."""
    for name in PROGRESS_COUNTERS:
        if name in saved_attributes:
            setattr(model, name, saved_attributes[name])


def request_env_reset(model: Any) -> None:
    """Make the next `model.learn` reset the environments without resetting the timestep count."""
    model._last_obs = None
