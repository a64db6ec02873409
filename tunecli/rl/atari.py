"""The standard Atari preprocessing, from the wrappers of Gymnasium and Stable-Baselines3."""

import re
from typing import Any

import gymnasium

from tunecli.model.errors import import_extra

_FRAME_SKIP = 4
_STACKED_FRAME_COUNT = 4
_DETERMINISTIC_SUFFIX = re.compile(r"Deterministic(?=-v[04]$)")


def resolve_deterministic_id(env_id: str) -> str:
    """Return the `NoFrameskip` id for a `Deterministic` id, which ale-py no longer registers.

    The two differ only in a fixed frame skip, which `preprocess_frames` adds.
    """
    return _DETERMINISTIC_SUFFIX.sub("NoFrameskip", env_id)


def is_atari_game(env: Any) -> bool:
    """Return whether `env` is an Atari game that observes the screen."""
    return hasattr(env.unwrapped, "ale") and len(env.unwrapped.observation_space.shape) > 1


def preprocess_frames(env: Any, size: int, has_explicit_frame_skip: bool) -> Any:
    """Add no-op resets, frame skipping and a stack of grey `size` by `size` frames to `env`.

    If `has_explicit_frame_skip` is true and the emulator skips frames, no more are skipped.
    """
    import_extra("cv2", "atari", "Atari preprocessing")
    emulator_skip = env.spec.kwargs.get("frameskip")
    if emulator_skip == _FRAME_SKIP and not has_explicit_frame_skip:
        # The wrapper must see every frame, because it takes the maximum of the last two.
        env.close()
        env = gymnasium.make(env.spec, frameskip=1)
        emulator_skip = 1
    frame_skip = _FRAME_SKIP if emulator_skip == 1 else 1
    env = gymnasium.wrappers.AtariPreprocessing(env, frame_skip=frame_skip, screen_size=size)
    return gymnasium.wrappers.FrameStackObservation(env, _STACKED_FRAME_COUNT)


def add_training_wrappers(env: Any) -> Any:
    """End a training episode of `env` at each lost life, and press FIRE at each start."""
    from stable_baselines3.common import atari_wrappers

    env = atari_wrappers.EpisodicLifeEnv(env)
    if env.unwrapped.get_action_meanings()[1] == "FIRE":
        env = atari_wrappers.FireResetEnv(env)
    return env
