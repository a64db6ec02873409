"""Wraps single-agent environments, and checks that an algorithm supports their spaces."""

import os
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tunecli import registry
from tunecli.model.errors import TuneError
from tunecli.model.serialization import describe_object
from tunecli.model.signatures import get_signature
from tunecli.rl import atari
from tunecli.rl.algorithm_config import AlgorithmConfig, EnvConfig
from tunecli.rl.env_sources import create_env, is_gymnasium_id
from tunecli.rl.episodes import Episode, EpisodeRecorder

#: SB3's convolutional network needs at least this many pixels on each side.
_MIN_IMAGE_SIDE = 36
_FLAT_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
#: The action space that each algorithm needs. PPO and A2C support all of `_FLAT_SPACES`.
_REQUIRED_ACTION_SPACES = {
    "DQN": spaces.Discrete,
    "SAC": spaces.Box,
    "TD3": spaces.Box,
    "DDPG": spaces.Box,
}


class _TerminationAsTruncation(gymnasium.Wrapper):  # type: ignore[misc]
    """Implements `no_done_at_end`: the value of an episode's last state is bootstrapped."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, False, terminated or truncated, info


def make_env(env_config: EnvConfig, spec_directory: str, vector_index: int = 0) -> Any:
    """Create one environment, with its horizon and with spaces that SB3 supports.

    Args:
        env_config: The environment's source and options.
        spec_directory: The directory against which references are resolved.
        vector_index: The environment's index among the trial's training environments.

    Raises:
        TuneError: If the environment cannot be created or lacks Gymnasium's interface.
    """
    return adapt_env(create_env(env_config, spec_directory, vector_index), env_config)


def adapt_env(env: Any, env_config: EnvConfig) -> Any:
    """Return `env`, a result of `create_env` for `env_config`, wrapped as `make_env` describes."""
    _check_interface(env, env_config)
    if _needs_atari_preprocessing(env, env_config):
        assert env_config.atari_size
        env = atari.preprocess_frames(env, env_config.atari_size, "frameskip" in env_config.config)
    if has_nonzero_start(env.action_space):
        env = _shift_actions_to_zero(env)
    if env_config.horizon:
        env = gymnasium.wrappers.TimeLimit(env, env_config.horizon)

    subspaces = [env.observation_space]
    if isinstance(env.observation_space, spaces.Dict):
        subspaces = list(env.observation_space.values())
    if env_config.normalize and any(is_image(space) for space in subspaces):
        raise TuneError(
            f"env {env_config.name} observes images, which are always scaled to "
            "[0, 1]. Remove observation_filter."
        )
    if any(_needs_flattening(space, env_config.normalize) for space in subspaces):
        env = gymnasium.wrappers.FlattenObservation(env)
    return env


def add_training_wrappers(env: Any, env_config: EnvConfig, finished_episodes: list[Episode]) -> Any:
    """Record the episodes of `env` in `finished_episodes`, then apply what only training sees.

    So the reported rewards are unclipped, and an Atari episode is an entire game.
    """
    env = EpisodeRecorder(env, finished_episodes)
    clip_rewards = env_config.clip_rewards
    if _needs_atari_preprocessing(env, env_config):
        env = atari.add_training_wrappers(env)
        if clip_rewards is None:
            clip_rewards = True
    if env_config.bootstraps_at_end:
        env = _TerminationAsTruncation(env)
    if clip_rewards:
        env = gymnasium.wrappers.TransformReward(env, partial(clip_reward, limit=clip_rewards))
    return env


def clip_reward(reward: float, limit: bool | float) -> float:
    """Return the sign of `reward` if `limit` is True, or else `reward` clipped to `limit`."""
    if limit is True:
        return float(np.sign(reward))
    return float(np.clip(reward, -limit, limit))


def check_replay_memory(config: AlgorithmConfig, observation_space: Any) -> None:
    """Raise `TuneError` if the replay buffer of `config` cannot be allocated."""
    capacity = config.arguments.get("buffer_size")
    if not capacity or not isinstance(observation_space, spaces.Box):
        return
    try:
        np.empty((capacity, *observation_space.shape), observation_space.dtype)
    except MemoryError:
        step_bytes = 2 * observation_space.low.nbytes  # An observation and its successor.
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        fitting_capacity = 10 ** int(np.log10(memory_bytes / 2 / step_bytes))
        raise TuneError(
            f"a replay buffer of {capacity} steps of env {config.env.name} needs "
            f"{capacity * step_bytes / 1e9:.0f} GB, but this machine has "
            f"{memory_bytes / 1e9:.0f} GB.\nRun with --set config.buffer_size={fitting_capacity}"
        ) from None


def select_policy(observation_space: Any) -> str:
    """Return the name of the SB3 policy that suits `observation_space`."""
    if isinstance(observation_space, spaces.Dict):
        return "MultiInputPolicy"
    if is_image(observation_space):
        return "CnnPolicy"
    return "MlpPolicy"


def check_action_space(algorithm: str, env: Any, env_config: EnvConfig) -> None:
    """Raise `TuneError` unless `algorithm` supports the actions of `env`, named by `env_config`."""
    space = env.action_space
    if not _supports_action_space(algorithm, space):
        alternatives = [
            name for name in registry.SB3_ALGORITHMS if _supports_action_space(name, space)
        ]
        advice = "No built-in algorithm supports it."
        if alternatives:
            advice = f"Use {', '.join(alternatives)}."
        raise TuneError(
            f"{algorithm} does not support the action space {space} of env "
            f"{env_config.name}. {advice}"
        )
    if isinstance(space, spaces.Box) and not space.is_bounded():
        raise TuneError(f"the action space of env {env_config.name} needs finite bounds: {space}")


def _supports_action_space(algorithm: str, space: Any) -> bool:
    return isinstance(space, _REQUIRED_ACTION_SPACES.get(algorithm, _FLAT_SPACES))


def _needs_atari_preprocessing(env: Any, env_config: EnvConfig) -> bool:
    """A game from the user's function or class has the user's own preprocessing."""
    is_named_by_id = is_gymnasium_id(env_config.source)
    return bool(env_config.atari_size) and is_named_by_id and atari.is_atari_game(env)


def _check_interface(env: Any, env_config: EnvConfig) -> None:
    if not isinstance(env, gymnasium.Env):
        raise TuneError(
            f"env {env_config.name} returned {describe_object(type(env))}, which "
            "does not extend gymnasium.Env, a PettingZoo class or RLlib's MultiAgentEnv."
        )
    try:
        get_signature(env.unwrapped.reset).bind_partial(seed=0)
    except TypeError:
        raise TuneError(
            f"env {env_config.name} has the old Gym interface. Gymnasium's is "
            "reset(self, *, seed=None, options=None), which returns (observation, info), and a "
            "step that returns (observation, reward, terminated, truncated, info)."
        ) from None


def has_nonzero_start(space: Any) -> bool:
    """Return whether `space` is discrete and does not start at 0, as the libraries assume."""
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and bool(space.start.any())


def make_zero_based_space(space: Any) -> Any:
    """Return a discrete space with the size of `space` that starts at 0."""
    size = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return type(space)(size)


def _shift_actions_to_zero(env: Any) -> Any:
    space = env.action_space
    return gymnasium.wrappers.TransformAction(
        env, lambda action: action + space.start, make_zero_based_space(space)
    )


def _needs_flattening(space: Any, normalize: bool) -> bool:
    supported_types = spaces.Box if normalize else _FLAT_SPACES
    if not isinstance(space, supported_types) or has_nonzero_start(space):
        return True
    # SB3 treats every 3-D byte array as an image, even one too small for its convolutions.
    return _is_3d_byte_array(space) and not is_image(space)


def _is_3d_byte_array(space: Any) -> bool:
    if not isinstance(space, spaces.Box) or space.dtype != "uint8" or len(space.shape) != 3:
        return False
    return bool(space.low.max() == 0 and space.high.min() == 255)


def is_image(space: Any) -> bool:
    """Return whether `space` holds byte images that are large enough for convolutions."""
    if not _is_3d_byte_array(space):
        return False
    _channel_count, shorter_side, _longer_side = sorted(space.shape)
    return bool(shorter_side >= _MIN_IMAGE_SIDE)
