"""Validates the spec of a built-in algorithm, and selects its back end, before any trial starts."""

from typing import Any

from gymnasium import spaces
from msgspec import Struct

from tunecli import registry
from tunecli.model.errors import TuneError
from tunecli.model.keys import get_nested, normalize_key
from tunecli.model.plan import RELEASED_RL_BACKEND
from tunecli.rl import key_effects, sb3_support
from tunecli.rl.algorithm_config import AlgorithmConfig, EnvConfig
from tunecli.rl.backends import require_rllib
from tunecli.rl.config import flatten_groups
from tunecli.rl.env_sources import RetiredEnvError, create_env
from tunecli.rl.environments import adapt_env, check_action_space, check_replay_memory
from tunecli.rl.multi_agent import is_multi_agent_env
from tunecli.rl.translation import translate_config, translate_env_config
from tunecli.trainable.base import SpecReview

EXPORT_FORMATS = ("model", "checkpoint")


class ReviewOutcome(Struct, frozen=True):
    """Holds the back end for all trials of a spec, and notes for the user."""

    backend: str
    notes: list[str]


def review_spec(algorithm: str, review: SpecReview) -> ReviewOutcome:
    """Check the configs and settings in `review` for `algorithm`, and select one back end.

    All trials get the same back end, so that a comparison of configs is not one of libraries.

    Raises:
        TuneError: If a trial could not run, or a key that changes the algorithm cannot be applied.
    """
    for export_format in review.settings.export_formats:
        if export_format not in EXPORT_FORMATS:
            supported = " and ".join(EXPORT_FORMATS)
            raise TuneError(f"{algorithm} exports {supported}, not {export_format!r}")
    requested = review.settings.rl_backend
    if requested == "rllib" and algorithm not in registry.RLLIB_ALGORITHMS:
        raise TuneError(f"RLlib has no {algorithm}. Remove rl_backend: rllib.")
    envs = _create_environments(algorithm, review)
    try:
        if requested == "rllib":
            return _review_with_rllib(algorithm, review, envs, "rl_backend: rllib", [])
        cause = _find_rllib_cause(algorithm, review, envs)
        if not cause:
            return _review_with_sb3(algorithm, review, envs)
        if algorithm not in registry.RLLIB_ALGORITHMS:
            raise TuneError(
                f"Stable-Baselines3's {algorithm} does not support {cause}, and RLlib has no "
                f"{algorithm}. Remove the cause, or use another algorithm."
            )
        if requested != "auto":
            raise TuneError(
                f"Stable-Baselines3 does not support {cause}. Start a new run with "
                "rl_backend: auto or rllib."
            )
        notes = []
        if algorithm in registry.SB3_ALGORITHMS:
            notes.append(
                f"{algorithm}: training with RLlib because of {cause}, so omitted keys have "
                "RLlib's defaults"
            )
        return _review_with_rllib(algorithm, review, envs, cause, notes)
    finally:
        for _, env in envs:
            env.close()


def _create_environments(algorithm: str, review: SpecReview) -> list[tuple[EnvConfig, Any]]:
    """Create each environment source only once, because a simulator may be slow to start."""
    envs = []
    sources: list[Any] = []
    retired_errors: dict[str, RetiredEnvError] = {}
    for config in review.configs:
        env_config = translate_env_config(algorithm, config)
        if env_config.source in sources:
            continue
        sources.append(env_config.source)
        try:
            envs.append((env_config, create_env(env_config, review.spec_dir)))
        except RetiredEnvError as error:
            retired_errors[env_config.source] = error
    if retired_errors:
        current_ids = []
        for source in sources:
            is_retired = isinstance(source, str) and source in retired_errors
            current_ids.append(retired_errors[source].current_id if is_retired else str(source))
        option = f"env={current_ids[0]}"
        if len(current_ids) > 1:
            option = f"'env={{grid_search: [{', '.join(current_ids)}]}}'"
        messages = " ".join(map(str, retired_errors.values()))
        raise TuneError(f"{messages}\nRun with --set {option}")
    return envs


def _find_rllib_cause(
    algorithm: str, review: SpecReview, envs: list[tuple[EnvConfig, Any]]
) -> str | None:
    """Return a description of what SB3 cannot do for `review`, or None."""
    if algorithm not in registry.SB3_ALGORITHMS:
        return f"run: {algorithm}"
    if review.settings.rl_backend == RELEASED_RL_BACKEND:
        return None
    for env_config, env in envs:
        if is_multi_agent_env(env):
            return f"the multi-agent env {env_config.name}"
        if algorithm == "SAC" and isinstance(getattr(env, "action_space", None), spaces.Discrete):
            return f"the discrete actions of env {env_config.name}"
    keys = []
    for config in review.configs:
        translated = translate_config(algorithm, config, review.settings.stop, review.spec_dir)
        keys += sb3_support.find_unsupported_keys(algorithm, config, translated.unapplied_keys)
        # `review.configs` has only some values of a sampled key. The others may be unsupported.
        values = dict(flatten_groups(config))
        for key in translated.unapplied_keys:
            is_fixed_in_sb3 = not (
                key_effects.is_inert(key)
                or key_effects.is_disabled_parameter(key, values)
                or sb3_support.is_overridden_setting(algorithm, key)
            )
            if is_fixed_in_sb3 and _is_varied(key, review):
                keys.append(key)
    if not keys:
        return None
    return f"config key {', '.join(map(repr, dict.fromkeys(keys)))}"


def _review_with_sb3(
    algorithm: str, review: SpecReview, envs: list[tuple[EnvConfig, Any]]
) -> ReviewOutcome:
    backend = review.settings.rl_backend
    dropped_keys = []
    warnings = []
    configs: list[AlgorithmConfig] = []
    for config in review.configs:
        translated = sb3_support.translate_supported_config(
            algorithm, config, review.settings.stop, review.spec_dir, backend
        )
        values = dict(flatten_groups(config))
        for key in translated.unapplied_keys:
            is_honoured = key_effects.is_sb3_default(algorithm, key, values[key])
            if not is_honoured or key_effects.is_inert(key):
                dropped_keys.append(key)
        warnings += translated.warnings
        configs.append(translated)
    for env_config, env in envs:
        translated = next(config for config in configs if config.env.source == env_config.source)
        adapted_env = adapt_env(env, translated.env)
        check_action_space(algorithm, adapted_env, env_config)
        check_replay_memory(translated, adapted_env.observation_space)
    if backend == "auto":
        backend = "sb3"
    return ReviewOutcome(backend, _build_notes(algorithm, review, dropped_keys, warnings))


def _review_with_rllib(
    algorithm: str,
    review: SpecReview,
    envs: list[tuple[EnvConfig, Any]],
    cause: str,
    notes: list[str],
) -> ReviewOutcome:
    require_rllib(cause)
    from tunecli.rl.rllib import builder, environments, translation

    spaces_by_env = [environments.describe_spaces(env, env_config) for env_config, env in envs]
    sources = [env_config.source for env_config, _ in envs]
    dropped_keys = []
    warnings = []
    for config in review.configs:
        settings = translation.translate_config(
            algorithm, config, review.settings.stop, review.spec_dir
        )
        env_spaces = spaces_by_env[sources.index(settings.env.source)]
        builder.build_rllib_config(settings, env_spaces, review.spec_dir)
        dropped_keys += settings.dropped_keys
        warnings += settings.warnings
    return ReviewOutcome("rllib", notes + _build_notes(algorithm, review, dropped_keys, warnings))


def _build_notes(
    algorithm: str, review: SpecReview, dropped_keys: list[str], warnings: list[str]
) -> list[str]:
    """Return the notes for `review`, or raise `TuneError` if it varies an overridden key."""
    dropped_keys = list(dict.fromkeys(dropped_keys))
    varied_keys = [key for key in dropped_keys if _is_varied(key, review)]
    overridden_keys = [key for key in varied_keys if not key_effects.is_inert(key)]
    if overridden_keys:
        raise TuneError(
            f"{algorithm} does not apply {', '.join(map(repr, overridden_keys))} with this "
            "config's other keys, so varying it would give equivalent trials."
        )
    notes = []
    if dropped_keys:
        notes.append(f"{algorithm}: these config keys are not applied: {', '.join(dropped_keys)}")
    if varied_keys:
        notes.append(
            f"{algorithm}: trials that differ only in {', '.join(varied_keys)} run the same config"
        )
    notes += [f"{algorithm}: {warning}" for warning in warnings]
    has_seed = any(config.get("seed") is not None for config in review.configs)
    if has_seed and "seed" not in review.varied:
        notes.append(
            "config.seed gives every trial the same seed, so samples and repeats of one config are "
            "identical. For a reproducible run with a seed for each trial, put seed beside run."
        )
    return list(dict.fromkeys(notes))


def _is_varied(key: str, review: SpecReview) -> bool:
    """Return whether the search varies `key`, a part of its value, or `key` through its group."""
    values = [get_nested(config, key) for config in review.configs]
    has_different_values = any(value != values[0] for value in values)
    for path in map(normalize_key, review.varied):
        if path == key or path.startswith(f"{key}/"):
            return True
        if key.startswith(f"{path}/") and has_different_values:
            return True
    return False
