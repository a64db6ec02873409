"""Aliases of spec keys, and their translation to the canonical keys of the schema."""

import re
from typing import Any, Literal

from msgspec import Struct

from tunecli.model.keys import ABSENT
from tunecli.spec.diagnostics import (
    Diagnostics,
    KeyPath,
    format_for_message,
    format_path,
    suggest_name,
)
from tunecli.spec.schema import get_key_schemas
from tunecli.spec.trees import compute_fingerprint, get_value_at, is_mapping, merge_trees


class KeyAlias(Struct, frozen=True):
    """Another name for a spec key. A deprecated alias causes a note, and a removed one an error."""

    kind: Literal["accepted", "deprecated", "removed"]
    #: None if the key has no effect in tunecli.
    canonical_key: str | None = None
    note_suffix: str = ""


_REPEAT_HINT = " ('repeats' is different: it runs each sampled config again, and averages)"
KEY_ALIASES: dict[KeyPath, KeyAlias] = {
    ("param_space",): KeyAlias("accepted", "config"),
    ("storage_path",): KeyAlias("accepted", "local_dir"),
    ("checkpoint_config", "checkpoint_frequency"): KeyAlias("accepted", "checkpoint_freq"),
    ("checkpoint_config", "checkpoint_at_end"): KeyAlias("accepted", "checkpoint_at_end"),
    ("checkpoint_config", "num_to_keep"): KeyAlias("accepted", "keep_checkpoints_num"),
    ("checkpoint_config", "checkpoint_score_attribute"): KeyAlias(
        "accepted", "checkpoint_score_attr"
    ),
    ("failure_config", "max_failures"): KeyAlias("accepted", "max_failures"),
    ("failure_config", "fail_fast"): KeyAlias("accepted", "fail_fast"),
    ("alg",): KeyAlias("deprecated", "run"),
    ("repeat",): KeyAlias("deprecated", "num_samples", _REPEAT_HINT),
    ("trial_resources",): KeyAlias("deprecated", "resources_per_trial"),
    ("resources",): KeyAlias("deprecated", "resources_per_trial"),
    ("frameworks",): KeyAlias("deprecated"),
    ("driver_cpu_limit",): KeyAlias("deprecated"),
    ("driver_gpu_limit",): KeyAlias("deprecated"),
    ("resources_per_trial", "driver_cpu_limit"): KeyAlias("deprecated"),
    ("resources_per_trial", "driver_gpu_limit"): KeyAlias("deprecated"),
    ("loggers",): KeyAlias("removed", "callbacks"),
    ("num_trials",): KeyAlias("removed", "num_samples"),
}
#: Ray 2's groups of keys. Translation moves their keys to the top level.
_KEY_GROUPS = ("checkpoint_config", "failure_config")
_SCORE_ORDER_KEY = "checkpoint_score_order"
ENV_NEEDS_MAPPING_MESSAGE = "env cannot be moved into a config that is not a mapping"


def normalise_key(key: Any) -> Any:
    """Return a string `key` in lower case, with underscores for dashes and spaces."""
    if not isinstance(key, str):
        return key
    return re.sub(r"[\s-]", "_", key.strip().lower())


def normalise_spec_key(key: Any) -> Any:
    """Return `normalise_key(key)` if that is a spec key or an alias, else `key`."""
    normalised_key = normalise_key(key)
    if normalised_key in get_key_schemas() or (normalised_key,) in KEY_ALIASES:
        return normalised_key
    return key


def translate_aliases(
    raw_spec: dict[Any, Any], diagnostics: Diagnostics, replace: bool = False
) -> dict[str, Any]:
    """Return `raw_spec` with canonical keys only, no null values, and `env` inside the config.

    If a key and its alias have different values, an error is added to `diagnostics`, unless
    `replace` is true: then the alias takes precedence.
    """
    spec: dict[str, Any] = {}

    def set_key(key: str, value: Any, origin: KeyPath) -> None:
        is_duplicate = key in spec and not replace
        if is_duplicate and compute_fingerprint(spec[key]) != compute_fingerprint(value):
            message = f"{format_path(origin)} and {key} are one setting, but they differ"
            diagnostics.add_error(origin, message)
        spec[key] = value
        if origin != (key,):
            diagnostics.record_origin((key,), origin)

    # Keys that are already normalised come first.
    for key in sorted(raw_spec, key=lambda key: normalise_spec_key(key) != key):
        if raw_spec[key] is not None and key != "$schema":
            set_key(normalise_spec_key(key), raw_spec[key], (key,))
    for group in _KEY_GROUPS:
        if is_mapping(spec.get(group)):
            spec[group] = {
                normalise_key(key): value for key, value in spec[group].items() if value is not None
            }
    for path, alias in KEY_ALIASES.items():
        value = get_value_at(spec, path)
        if value is ABSENT:
            continue
        if len(path) == 1:
            del spec[path[0]]
        else:
            spec[path[0]] = {key: item for key, item in spec[path[0]].items() if key != path[1]}
        _report_alias(path, alias, diagnostics)
        if path == ("storage_path",) and "://" in str(value):
            set_key("upload_dir", value, path)
        elif alias.canonical_key and alias.kind != "removed":
            set_key(alias.canonical_key, value, path)
    _remove_groups(spec, diagnostics)
    _move_env(spec, diagnostics, replace)
    _remove_false_stop_rules(spec, diagnostics)
    return spec


def _report_alias(path: KeyPath, alias: KeyAlias, diagnostics: Diagnostics) -> None:
    old_key = path[-1]
    new_key = alias.canonical_key
    if alias.kind == "removed":
        diagnostics.add_error(path, f"{old_key!r} is no longer supported\nUse {new_key!r} instead.")
    elif alias.kind == "deprecated" and new_key:
        message = f"{old_key!r} is deprecated and was read as {new_key!r}{alias.note_suffix}"
        diagnostics.add_note(path, message)
    elif alias.kind == "deprecated":
        diagnostics.add_note(path, f"{old_key!r} has no effect in tunecli and was ignored")


def _remove_groups(spec: dict[str, Any], diagnostics: Diagnostics) -> None:
    """Remove the key groups from `spec`, and handle the keys in them that are not aliases."""
    for group in _KEY_GROUPS:
        remaining = spec.pop(group, {})
        if not isinstance(remaining, dict):
            message = f"{group} must be a mapping, not {format_for_message(remaining)}"
            diagnostics.add_error((group,), message)
            continue
        known_keys = [path[1] for path in KEY_ALIASES if path[0] == group]
        for key, value in remaining.items():
            if (group, key) == ("checkpoint_config", _SCORE_ORDER_KEY):
                _apply_score_order(spec, normalise_key(value), diagnostics)
            else:
                hint = suggest_name(key, [*known_keys, _SCORE_ORDER_KEY])
                message = f"unknown key {format_for_message(key)} in {group}{hint}"
                diagnostics.add_error((group, key), message)


def _apply_score_order(spec: dict[str, Any], mode: Any, diagnostics: Diagnostics) -> None:
    path = ("checkpoint_config", _SCORE_ORDER_KEY)
    metric = spec.get("checkpoint_score_attr") or spec.get("metric") or "training_iteration"
    if mode not in ("max", "min"):
        message = f"{_SCORE_ORDER_KEY} must be 'max' or 'min', not {format_for_message(mode)}"
        diagnostics.add_error(path, message)
    elif not isinstance(metric, str):
        diagnostics.add_error(path, f"{_SCORE_ORDER_KEY} needs one checkpoint_score_attribute")
    else:
        if "checkpoint_score_attr" not in spec:
            diagnostics.record_origin(("checkpoint_score_attr",), path)
        spec["checkpoint_score_attr"] = f"{mode}-{re.sub('^(min|max)-', '', metric)}"


def _move_env(spec: dict[str, Any], diagnostics: Diagnostics, replace: bool) -> None:
    config = spec.get("config", {})
    if "env" not in spec or not isinstance(config, dict):
        return
    env = spec.pop("env")
    diagnostics.keeps_env = True
    config_env = config.get("env")
    is_duplicate = config_env is not None and not replace
    if is_duplicate and compute_fingerprint(config_env) != compute_fingerprint(env):
        diagnostics.add_note(
            ("env",),
            f"env {format_for_message(env)} replaces config.env {format_for_message(config_env)}",
        )
    diagnostics.record_origin(("config", "env"), ("env",))
    if is_mapping(config):
        spec["config"] = config | {"env": env}
        return
    # The config is an operator. Merging replaces it with a mapping unless its options are mappings.
    merged_config = merge_trees(config, {"env": env})
    if is_mapping(merged_config):
        diagnostics.add_error(("env",), ENV_NEEDS_MAPPING_MESSAGE)
    else:
        spec["config"] = merged_config


def _remove_false_stop_rules(spec: dict[str, Any], diagnostics: Diagnostics) -> None:
    stop = spec.get("stop", ABSENT)
    if not is_mapping(stop):
        return
    spec["stop"] = {}
    for key, rule in stop.items():
        if rule is False:
            message = f"the stop rule {format_for_message(key)} is false and was ignored"
            diagnostics.add_note(("stop", key), message)
        else:
            spec["stop"][key] = rule
