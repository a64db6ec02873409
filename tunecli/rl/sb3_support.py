"""Determines whether Stable-Baselines3 (SB3) can apply every key of a config."""

from typing import Any

from msgspec.structs import replace

from tunecli.model.errors import TuneError
from tunecli.model.plan import RELEASED_RL_BACKEND
from tunecli.model.stopping import StopRules
from tunecli.rl import key_effects
from tunecli.rl.algorithm_config import AlgorithmConfig
from tunecli.rl.config import flatten_groups
from tunecli.rl.config_keys import get_settings_by_key
from tunecli.rl.translation import translate_config

#: SB3 applies only some values of these settings. Any other setting is left unapplied only where
#: it has no effect, as `lr` has beside `lr_schedule`.
_PARTLY_SUPPORTED_SETTINGS = (
    "n_steps",
    "exploration_config/type",
    "exploration_config/random_timesteps",
)


def find_unsupported_keys(
    algorithm: str, config: dict[str, Any], unapplied_keys: list[str]
) -> list[str]:
    """Return those of `unapplied_keys` whose values in `config` ask for what `algorithm` lacks."""
    values = dict(flatten_groups(config))
    unsupported_keys = []
    for key in unapplied_keys:
        has_no_effect = (
            key_effects.is_inert(key)
            or is_overridden_setting(algorithm, key)
            or key_effects.is_disabled_parameter(key, values)
        )
        if not has_no_effect and not key_effects.is_sb3_default(algorithm, key, values[key]):
            unsupported_keys.append(key)
    if "train_batch_size_per_learner" in values and values.get("num_learners") not in (None, 0, 1):
        unsupported_keys.append("num_learners")  # It multiplies the batch size.
    return unsupported_keys


def is_overridden_setting(algorithm: str, key: str) -> bool:
    """Return whether `key`, which `algorithm` left unapplied, has no effect due to another key."""
    setting = get_settings_by_key(algorithm).get(key)
    return setting is not None and setting.name not in _PARTLY_SUPPORTED_SETTINGS


def make_unsupported_error(algorithm: str, keys: list[str], advice: str) -> TuneError:
    """Return the error for `keys`, which SB3's `algorithm` cannot apply. `advice` ends it."""
    return TuneError(
        f"Stable-Baselines3's {algorithm} cannot apply config key {', '.join(map(repr, keys))}, "
        f"which would change the algorithm. {advice}"
    )


def translate_supported_config(
    algorithm: str,
    config: dict[str, Any],
    stop_rules: StopRules,
    spec_directory: str,
    backend: str,
) -> AlgorithmConfig:
    """Return the result of `translate_config`, and raise `TuneError` for an unsupported key.

    If `backend` is `RELEASED_RL_BACKEND`, `config` has the meaning that it had in tunecli 0.1.0.
    """
    if backend == RELEASED_RL_BACKEND:
        return _translate_released_config(algorithm, config, stop_rules, spec_directory)
    translated = translate_config(algorithm, config, stop_rules, spec_directory)
    keys = find_unsupported_keys(algorithm, config, translated.unapplied_keys)
    if keys:
        raise make_unsupported_error(algorithm, keys, "Remove it, or set rl_backend: rllib.")
    return translated


def _translate_released_config(
    algorithm: str, config: dict[str, Any], stop_rules: StopRules, spec_directory: str
) -> AlgorithmConfig:
    """Omit what 0.1.0 ignored, so that its checkpoints continue with the same networks."""
    kept_values = {}
    omitted_keys = []
    for key, value in flatten_groups(config):
        if key.startswith("model_config/") or key in ("no_done_at_end", "model/dim"):
            omitted_keys.append(key)
            continue
        is_null_activation = key.endswith("fcnet_activation") and value is None
        is_auto_length = key in ("rollout_fragment_length", "sample_batch_size", "train_freq")
        if not is_null_activation and not (is_auto_length and value == "auto"):
            kept_values[key] = value
    translated = translate_config(algorithm, kept_values, stop_rules, spec_directory)
    return replace(
        translated,
        env=replace(translated.env, atari_size=None),
        unapplied_keys=translated.unapplied_keys + omitted_keys,
    )
