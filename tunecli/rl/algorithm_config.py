"""The result of translating a trial's config to SB3's terms. The structs compare by value."""

from typing import Any

from msgspec import Struct

from tunecli.model.serialization import describe_object
from tunecli.rl.schedules import Schedule

#: Without a `horizon`, this ends an evaluation episode that would never terminate.
_MAX_EVALUATION_EPISODE_STEPS = 100_000


class EnvConfig(Struct, frozen=True):
    """Specifies how to create and wrap a trial's environments."""

    #: A Gymnasium id, a registered name, a reference, or a class or function.
    source: Any
    #: The value of `env_config`.
    config: dict[str, Any] = {}
    #: The number of training environments.
    count: int = 1
    #: The maximum number of steps in an episode.
    horizon: int | None = None
    #: True replaces a reward with its sign. A number limits a reward's magnitude. None is True for
    #: Atari games, and otherwise False.
    clip_rewards: bool | float | None = None
    #: Whether to normalise observations by their running mean and standard deviation.
    normalize: bool = False
    #: The side of an Atari frame after preprocessing. None disables the preprocessing.
    atari_size: int | None = 84
    #: Whether training treats a termination as a truncation.
    bootstraps_at_end: bool = False

    @property
    def evaluation_horizon(self) -> int:
        """The maximum number of steps in an evaluation episode."""
        return self.horizon or _MAX_EVALUATION_EPISODE_STEPS

    @property
    def name(self) -> str:
        """The source, formatted for a message."""
        if isinstance(self.source, str):
            return repr(self.source)
        return describe_object(self.source)


class EvaluationConfig(Struct, frozen=True):
    """Specifies the evaluation that runs every `interval` iterations."""

    env: EnvConfig
    interval: int
    #: The number of episodes or, if `in_timesteps` is true, the minimum number of steps.
    duration: int
    in_timesteps: bool
    #: Whether to sample actions instead of acting deterministically.
    explore: bool


class NoiseConfig(Struct, frozen=True):
    """Specifies Gaussian action noise or, if `theta` is set, Ornstein-Uhlenbeck noise."""

    sigma: float
    theta: float | None = None


class AlgorithmConfig(Struct, frozen=True, kw_only=True):
    """Holds everything that `Agent` and the trainable need from a trial's config."""

    env: EnvConfig
    #: The arguments of the SB3 constructor, with nested keys as `a/b`. References and activation
    #: functions are still strings.
    arguments: dict[str, Any]
    #: The hyperparameters that are functions of the timestep, including constant ones.
    schedules: dict[str, Schedule]
    steps_per_iteration: int
    #: The number of recent episodes over which episode statistics are computed.
    episode_window: int
    evaluation: EvaluationConfig | None
    #: The user's keys that had no effect on this config.
    unapplied_keys: list[str]
    warnings: list[str]
