"""Detects search ranges in another tool's syntax, which would reach trials as constants."""

import json
from collections.abc import Iterator
from typing import Any

from tunecli.model.serialization import escape_control_characters, to_json_value
from tunecli.spec.diagnostics import Diagnostics, KeyPath, format_path
from tunecli.spec.domains import OPERATORS, get_operator_name
from tunecli.spec.schema import get_setting
from tunecli.spec.trees import get_children, has_migrated_key, replace_value_at

#: The keys of the lower and upper bound in W&B, Optuna and ConfigSpace.
_BOUND_KEYS = (("min", "max"), ("low", "high"), ("lower", "upper"))
_OPTION_KEYS = ("values", "choices")
_MODIFIER_KEYS = {"distribution", "type", "q", "step", "log", "log_scale", "probabilities"}
_MAX_SUGGESTION_LENGTH = 200


def check_foreign_ranges(spec: dict[str, Any], diagnostics: Diagnostics) -> None:
    """Add each mapping in `spec` that is a W&B, Optuna, Ax or NNI range to `diagnostics`.

    A mapping such as `{min: 0, max: 1}` can also be data. It is an error if the samples would be
    identical or if it has keys that only a sweep uses, and a warning otherwise.
    """
    ranges = find_foreign_ranges(spec)
    if not ranges:
        return
    samples_are_identical = get_setting(spec, "num_samples") != 1 and not _has_random_operator(spec)
    for path, mapping, suggestion in ranges:
        if has_migrated_key(mapping):
            continue
        message = (
            f"{format_path(path)} is not searched: every trial would get this mapping unchanged"
        )
        hint = f"Write {suggestion}, or {{literal: ...}} around it if the mapping is the value."
        distribution = str(mapping.get("distribution"))
        if samples_are_identical or "_type" in mapping or distribution.endswith("_values"):
            diagnostics.add_error(path, f"{message}\n{hint}")
        elif mapping.keys() != {"choices"}:  # The compiler warns of that misspelled operator.
            diagnostics.add_note(path, f"{message}. {hint}")


def find_foreign_ranges(spec: dict[str, Any]) -> list[tuple[KeyPath, dict[Any, Any], str]]:
    """Return the path, mapping and equivalent operator of each range in `spec`."""
    ranges: list[tuple[KeyPath, dict[Any, Any], str]] = []
    for section in ("config", "variants"):
        ranges += _find_ranges(spec.get(section), (section,))
    return ranges


def escape_foreign_ranges(config: dict[Any, Any]) -> dict[Any, Any]:
    """Return a trial's `config` with `literal` around every value that resembles a range."""
    for path, mapping, _ in list(_find_ranges(config, ("config",))):
        config = replace_value_at(config, path[1:], {"literal": mapping})
    return config


def _find_ranges(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, dict[Any, Any], str]]:
    if get_operator_name(value) == "literal":
        return
    section_depth = 2 if path[0] == "variants" else 1
    if len(path) > section_depth and type(value) is dict:
        suggestion = _suggest_operator(value)
        if suggestion:
            yield path, value, suggestion
            return
    for key, item in get_children(value):
        if type(item) in (dict, list, tuple):
            yield from _find_ranges(item, (*path, key))


def _has_random_operator(value: Any) -> bool:
    operator = get_operator_name(value)
    if operator == "literal":
        return False
    if operator and operator != "grid_search":
        return True
    return any(_has_random_operator(item) for _, item in get_children(value))


def _suggest_operator(mapping: dict[Any, Any]) -> str | None:
    """Return the operator equivalent to `mapping`, or None if it is not a known kind of range."""
    keys = mapping.keys() - _MODIFIER_KEYS
    if keys == {"_type", "_value"} and str(mapping["_type"]) in OPERATORS:
        return _format_operator(mapping["_type"], mapping["_value"])
    for key in _OPTION_KEYS:
        if keys == {key} and type(mapping[key]) is list:
            return _format_operator("choice", mapping[key])
    if keys == {"mu", "sigma"} and mapping.get("distribution") == "normal":
        return _format_operator("randn", [mapping["mu"], mapping["sigma"]])
    if keys == {"bounds"} and mapping.get("type") == "range":
        return _suggest_interval(mapping, mapping["bounds"])
    for lower_key, upper_key in _BOUND_KEYS:
        if keys == {lower_key, upper_key}:
            return _suggest_interval(mapping, [mapping[lower_key], mapping[upper_key]])
    return None


def _suggest_interval(mapping: dict[Any, Any], bounds: Any) -> str | None:
    if type(bounds) is not list or len(bounds) != 2:
        return None
    if any(type(bound) not in (int, float) for bound in bounds):
        return None
    lower, upper = bounds
    distribution = str(mapping.get("distribution") or mapping.get("type") or "")
    is_logarithmic = "log" in distribution or mapping.get("log") or mapping.get("log_scale")
    prefix = "log" if is_logarithmic else ""
    if distribution in ("log_uniform", "q_log_uniform"):
        return "{loguniform: [LOW, HIGH]} with the values, not their logarithms"
    step = mapping.get("q") or mapping.get("step")
    if step:
        return _format_operator(f"q{prefix}uniform", [lower, upper, step])
    has_integer_bounds = type(lower) is int and type(upper) is int
    if distribution.startswith("int") or (has_integer_bounds and distribution in ("", "range")):
        return _format_operator(f"{prefix}randint", [lower, upper + 1])
    return _format_operator(f"{prefix}uniform", [lower, upper])


def _format_operator(name: str, arguments: Any) -> str:
    text = escape_control_characters(json.dumps(to_json_value(arguments), ensure_ascii=False))
    if len(text) > _MAX_SUGGESTION_LENGTH:
        text = "[...]"
    return f"{{{name}: {text}}}"
