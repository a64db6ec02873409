"""Identifies the config keys of a built-in RL algorithm that had no effect on its results."""

from tunecli import registry
from tunecli.model.keys import normalize_key
from tunecli.model.plan import RELEASED_RL_BACKEND
from tunecli.rl import key_effects
from tunecli.store.manifest import Manifest


def get_rl_backend(manifest: Manifest) -> str | None:
    """Return a back end of the experiment of `manifest`, or None if it has no RL algorithm."""
    if manifest.rl_backends:
        return next(iter(manifest.rl_backends.values()))
    if manifest.rl_backends is None and manifest.spec.get("run") in registry.SB3_ALGORITHMS:
        return RELEASED_RL_BACKEND
    return None


def is_ignored_setting(key: str, rl_backend: str | None) -> bool:
    """Return whether the config key `key` had no effect in an experiment with `rl_backend`."""
    if rl_backend is None:
        return False
    key = normalize_key(key)
    if rl_backend == RELEASED_RL_BACKEND:
        return key_effects.is_rllib_only(key)
    if rl_backend == "rllib" and key in key_effects.ITERATION_TIME_KEYS:
        return False
    return key_effects.is_inert(key)
