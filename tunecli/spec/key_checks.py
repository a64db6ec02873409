"""Checks on an experiment's keys that a JSON Schema cannot express with a clear message."""

import os
import re
from typing import Any

from tunecli.model.file_names import is_reserved_name
from tunecli.model.serialization import escape_control_characters
from tunecli.spec.diagnostics import Diagnostics, format_for_message, format_path
from tunecli.spec.domains import get_operator_name
from tunecli.spec.foreign_spaces import check_foreign_ranges
from tunecli.spec.key_aliases import normalise_spec_key
from tunecli.spec.limits import MAX_SETTINGS
from tunecli.spec.schema import get_key_schemas
from tunecli.spec.script_settings import check_script_keys
from tunecli.spec.trees import as_list, get_children, get_value_at

STRATEGY_KEYS = ("scheduler", "search_alg")
#: The keys whose values do not count towards MAX_SETTINGS.
UNLIMITED_SIZE_KEYS = ("config", "param_space", "env", "variants", *STRATEGY_KEYS)
#: A `${NAME}` reference in a value of `env_vars`.
ENV_VARIABLE_PATTERN = re.compile(r"\$\{(\w+)\}")
_SHELL_VARIABLE = re.compile(r"\$\{?[A-Za-z_]")
MAX_NAME_LENGTH = 200
TOO_MANY_SETTINGS_MESSAGE = f"an experiment may have at most {MAX_SETTINGS:,} values outside config"


def check_name(name: Any, diagnostics: Diagnostics) -> str:
    """Return the experiment name `name` as a string. Add an error to `diagnostics` if invalid."""
    text = ""
    if type(name) in (str, int, float):
        text = str(name)
    if not text.strip() or escape_control_characters(text) != text or len(text) > MAX_NAME_LENGTH:
        diagnostics.add_error(
            ("name",),
            f"{format_for_message(name)} cannot name an experiment\n"
            f"A name is one line of at most {MAX_NAME_LENGTH} characters.",
        )
    return text


def check_size(spec: dict[Any, Any], diagnostics: Diagnostics) -> None:
    """Raise SpecError, through `diagnostics`, if `spec` has more than MAX_SETTINGS settings.

    Schema validation is slow for each value, so settings have a lower limit than the config.
    """
    settings = {
        key: spec[key] for key in spec if normalise_spec_key(key) not in UNLIMITED_SIZE_KEYS
    }
    if _count_values(settings) > MAX_SETTINGS:
        diagnostics.add_error((), TOO_MANY_SETTINGS_MESSAGE)
        diagnostics.raise_errors()


def _count_values(value: Any) -> int:
    return 1 + sum(_count_values(item) for _, item in get_children(value))


def normalise_values(spec: dict[str, Any]) -> dict[str, Any]:
    """Return `spec` with unambiguous shorthands, and values that YAML mistyped, converted."""
    spec = dict(spec)
    for key in ("command", "resume_args"):
        if type(spec.get(key)) in (list, tuple):
            spec[key] = [_restore_string(argument) for argument in spec[key]]
    env_vars = spec.get("env_vars")
    if type(env_vars) is dict:
        spec["env_vars"] = {name: _restore_string(value) for name, value in env_vars.items()}
    variants = spec.get("variants")
    if type(variants) is dict:
        spec["variants"] = variants | {name: {} for name in variants if variants[name] is None}
    for key in ("callbacks", "warm_start", "export_formats", "tasks"):
        if key not in spec or type(spec[key]) in (list, tuple) or get_operator_name(spec[key]):
            continue
        spec[key] = [spec[key]]
    for key in ("local_dir", "upload_dir", "restore"):
        if isinstance(spec.get(key), str) and not spec[key]:  # In Ray, "" means unset.
            del spec[key]
    return spec


def _restore_string(value: Any) -> Any:
    if type(value) is dict and list(value.values()) == [None]:  # An unquoted {placeholder}.
        return f"{{{next(iter(value))}}}"
    if type(value) is int:
        return str(value)
    return value


def get_strategy_option(strategy: Any, name: str) -> Any:
    """Return the option `name` of `strategy`, a scheduler or searcher as a mapping or instance."""
    if isinstance(strategy, dict):
        return strategy.get(name)
    return getattr(strategy, name, None)


def infer_objective(spec: dict[str, Any], diagnostics: Diagnostics) -> dict[str, Any]:
    """Return `spec` with a missing `metric` or `mode` taken from its scheduler or searcher.

    Ray allows them there. Their origin is recorded in `diagnostics`.
    """
    for key in STRATEGY_KEYS:
        metric = get_strategy_option(spec.get(key), "metric")
        mode = get_strategy_option(spec.get(key), "mode")
        reward_attr = get_strategy_option(spec.get(key), "reward_attr")
        if reward_attr:
            metric = metric or reward_attr
            mode = mode or "max"
        if "metric" in spec and metric not in (None, spec["metric"]):
            continue  # The strategy's mode belongs to another metric.
        for name, value in (("metric", metric), ("mode", mode)):
            if name not in spec and isinstance(value, str | list):
                spec = spec | {name: value}
                diagnostics.record_origin((name,), (key, name))
    return spec


def check_key_combinations(spec: dict[str, Any], diagnostics: Diagnostics) -> None:
    """Add the conflicts and likely mistakes among the keys of `spec` to `diagnostics`."""
    if "run" in spec and "command" in spec:
        diagnostics.add_error(("command",), "an experiment has 'run' or 'command', not both")
    elif "run" not in spec and "command" not in spec:
        diagnostics.add_error(
            (),
            f"experiment {diagnostics.name!r} has no 'run' or 'command'\n"
            "For example, 'run: train.py:train' or 'command: python train.py {args}'.",
        )
    check_script_keys(spec, diagnostics)
    check_foreign_ranges(spec, diagnostics)
    _check_objective_keys(spec, diagnostics)
    local_dir = spec.get("local_dir")
    if isinstance(local_dir, str) and "://" in local_dir:
        message = "local_dir must be a directory on this machine\nFor a URL, use upload_dir."
        diagnostics.add_error(("local_dir",), message)
    _check_log_names(spec.get("log_to_file"), diagnostics)
    _warn_misindented_keys(spec, diagnostics)
    _warn_shell_variables(spec, diagnostics)
    _warn_repeated_seed(spec, diagnostics)
    _warn_stop_ranges(spec.get("stop"), diagnostics)


def _check_objective_keys(spec: dict[str, Any], diagnostics: Diagnostics) -> None:
    if "metric" in spec and "mode" not in spec:
        message = "metric needs a direction\nAdd 'mode: max' or 'mode: min'."
        diagnostics.add_error(("metric",), message)
    if "mode" in spec and "metric" not in spec:
        diagnostics.add_error(("mode",), "mode needs a metric\nAdd 'metric' with a result key.")
    for key in ("constraints", "warm_start"):
        if spec.get(key) and "metric" not in spec:
            diagnostics.add_error((key,), f"{key} needs a metric\nAdd 'metric' and 'mode'.")
    for key, rule in get_children(spec.get("constraints")):
        above = get_value_at(rule, ("above",))
        below = get_value_at(rule, ("below",))
        if {type(above), type(below)} <= {int, float} and above > below:
            message = f"no value is both above {above} and below {below}"
            diagnostics.add_error(("constraints", key), message)
    metric = spec.get("metric", [])
    if "keep_checkpoints_of_best" in spec and isinstance(metric, list) and len(metric) != 1:
        message = "keep_checkpoints_of_best needs one metric to rank by"
        diagnostics.add_error(("keep_checkpoints_of_best",), message)


def _warn_stop_ranges(stop: Any, diagnostics: Diagnostics) -> None:
    """`above` with `below` is a range in `pass_criteria`, but not in `stop`."""
    for key, rule in get_children(stop):
        above = get_value_at(rule, ("above",))
        below = get_value_at(rule, ("below",))
        if {type(above), type(below)} <= {int, float} and above <= below:
            path = ("stop", key)
            diagnostics.add_note(
                path,
                f"{format_path(path)} is not a range: either bound stops a trial, "
                "so every value does",
            )


def _warn_repeated_seed(spec: dict[str, Any], diagnostics: Diagnostics) -> None:
    config = spec.get("config")
    repeats = spec.get("repeats")
    if type(config) is not dict or config.get("seed") is None:
        return
    if type(repeats) is int and repeats > 1:
        diagnostics.add_note(
            ("config", "seed"),
            "all repeats of a config get the same config.seed, so analyze counts them as one run. "
            "Remove or rename it, and each repeat uses its own seed",
        )


def _warn_misindented_keys(spec: dict[str, Any], diagnostics: Diagnostics) -> None:
    config = spec.get("config")
    if type(config) is not dict:
        return
    for key in get_key_schemas():
        # One-word keys, such as `scheduler` and `seed`, are also common in configs.
        if "_" in key and key in config and key not in spec:
            diagnostics.add_note(
                ("config", key),
                f"{key} is under config, so it is only passed to the trainable. "
                "If it is meant for tunecli, put it beside config",
            )


def _warn_shell_variables(spec: dict[str, Any], diagnostics: Diagnostics) -> None:
    for key in ("local_dir", "upload_dir", "working_dir", "restore"):
        path = spec.get(key)
        if isinstance(path, str) and _SHELL_VARIABLE.search(path):
            message = f'{key} does not expand variables. To use a variable: --set "{key}=$NAME"'
            diagnostics.add_note((key,), message)
    for name, value in get_children(spec.get("env_vars")):
        if isinstance(value, str) and _SHELL_VARIABLE.search(ENV_VARIABLE_PATTERN.sub("", value)):
            message = f"{name} keeps its $: only ${{NAME}} is expanded"
            diagnostics.add_note(("env_vars", name), message)


def _check_log_names(names: Any, diagnostics: Diagnostics) -> None:
    for name in as_list(names):
        if not isinstance(name, str):
            continue
        parts = name.split("/")
        if not parts[0] or ".." in parts or parts[-1] in ("", "."):
            reason = "is not a file inside the trial directory\nUse a name such as 'train.log'."
        elif is_reserved_name(os.path.normpath(name).partition("/")[0]):
            reason = "is a name that tunecli uses in the trial directory\nUse another name."
        else:
            continue
        diagnostics.add_error(("log_to_file",), f"log_to_file {format_for_message(name)} {reason}")
