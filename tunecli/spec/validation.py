"""Validates a spec against the schema, and coerces values that have one valid interpretation."""

import math
import os
import sys
from contextlib import suppress
from datetime import timedelta
from functools import cache
from numbers import Real
from typing import TYPE_CHECKING, Any

from tunecli.model.keys import ABSENT
from tunecli.model.serialization import escape_control_characters
from tunecli.spec.diagnostics import (
    Diagnostics,
    KeyPath,
    format_for_message,
    format_path,
    suggest_name,
)
from tunecli.spec.domains import get_operator_name
from tunecli.spec.key_aliases import normalise_key
from tunecli.spec.schema import get_key_schemas, load_schema
from tunecli.spec.trees import get_value_at, replace_value_at

if TYPE_CHECKING:
    from jsonschema import ValidationError

#: From Python, these keys accept instances or callables, which a schema cannot describe.
_OBJECT_KEYS = ("scheduler", "search_alg", "callbacks")
_CALLABLE_KEYS = ("run", "stop", "trial_name_creator", "trial_dirname_creator")
_FORMAT_LIBRARIES = (
    *("fqdn", "idna", "isoduration", "jsonpointer", "rfc3339_validator", "rfc3986_validator"),
    *("rfc3987", "rfc3987_syntax", "uri_template", "webcolors"),
)
#: In the order in which coercion tries the types.
_TYPE_DESCRIPTIONS = {
    "integer": "an integer",
    "number": "a number",
    "string": "a string",
    "boolean": "true or false",
    "array": "a list",
    "object": "a mapping",
    "null": "null",
}
_BOUND_DESCRIPTIONS = {
    "minimum": "at least",
    "maximum": "at most",
    "exclusiveMinimum": "above",
    "exclusiveMaximum": "below",
}
_BOOLEAN_STRINGS = {"true": True, "yes": True, "false": False, "no": False}
_MAX_COERCION_PASSES = 8


def import_jsonschema_without_formats() -> None:
    """Import jsonschema without its `format` libraries, which can take a second to import.

    The spec schemas do not use `format`. Call this only in the CLI's process: a user's program
    may need those checks.
    """
    hidden_modules = [name for name in _FORMAT_LIBRARIES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden_modules))  # type: ignore[arg-type]
    try:
        import jsonschema  # noqa: F401
    finally:
        for name in hidden_modules:
            del sys.modules[name]


def coerce_and_validate(spec: dict[str, Any], diagnostics: Diagnostics) -> dict[str, Any]:
    """Return `spec` with quoted numbers, floats such as `1e6` and letter case coerced.

    The remaining schema violations are added to `diagnostics`.
    """
    for _ in range(_MAX_COERCION_PASSES):
        previous_spec = spec
        errors = []
        instance = spec
        if callable(spec.get("run")):
            # jsonschema formats each mismatch, and a trainable's `repr` can contain a data set.
            instance = spec | {"run": callable}
        for error in _get_validator().iter_errors(instance):
            path = tuple(error.absolute_path)
            value = get_value_at(spec, path)
            if value is ABSENT:  # Its key was renamed in this pass.
                continue
            coerced_value = _coerce_value(error, value)
            if coerced_value is not ABSENT:
                spec = replace_value_at(spec, path, coerced_value)
            elif not _is_allowed_python_object(path, value):
                errors += _format_errors(error, path, diagnostics.name)
        if spec is previous_spec:
            break
    for path, message in dict(reversed(errors)).items():  # Keeps the first error of each path.
        diagnostics.add_error(path, message)
    return spec


@cache
def _get_validator() -> Any:
    from jsonschema import Draft202012Validator, validators

    type_checker = Draft202012Validator.TYPE_CHECKER.redefine_many(
        {
            "integer": lambda _, value: type(value) is int,
            "number": lambda _, value: _is_number(value),
        }
    )
    # The compiler checks operators, and is much faster than the recursive `searchable` schema.
    definitions = load_schema()["$defs"] | {"searchable": True}
    schema = {"$defs": definitions, "$ref": "#/$defs/experiment"}
    extend: Any = validators.extend
    return extend(Draft202012Validator, type_checker=type_checker)(schema)


def _is_number(value: Any) -> bool:
    """Return False for NaN, and for an integer that is too large for a float."""
    if type(value) not in (int, float):
        return False
    return bool(abs(value) <= sys.float_info.max or abs(value) == math.inf)


def _get_expected_types(error: ValidationError) -> list[str]:
    expected: Any = error.validator_value
    if isinstance(expected, str):
        return [expected]
    return list(expected)


def _get_known_keys(error: ValidationError) -> set[str]:
    schema: Any = error.schema
    return set(schema.get("properties", ()))


def _is_allowed_python_object(path: KeyPath, value: Any) -> bool:
    if len(path) == 2 and path[0] == "with_parameters":
        return callable(value)
    if not path or type(value) in (str, int, float, bool, list, dict, type(None)):
        return False
    if path[0] in _CALLABLE_KEYS:
        return callable(value) and all(type(key) is int for key in path[1:])
    return path[0] in _OBJECT_KEYS


def _coerce_value(error: ValidationError, value: Any) -> Any:
    """Return the unambiguous replacement for `value` that fixes `error`, or ABSENT."""
    if error.validator == "enum" and isinstance(value, str):
        options: Any = error.validator_value
        for option in options:
            if normalise_key(option) == normalise_key(value):
                return option
    elif error.validator == "additionalProperties":
        known_keys = _get_known_keys(error)
        new_keys = {key: normalise_key(key) for key in value if normalise_key(key) in known_keys}
        return _rename_keys(value, new_keys)
    elif error.validator == "type" and "propertyNames" in error.absolute_schema_path:
        new_keys = {key: format_for_message(key) for key in value if not isinstance(key, str)}
        return _rename_keys(value, new_keys)
    elif error.validator == "type":
        for json_type in sorted(_get_expected_types(error), key=list(_TYPE_DESCRIPTIONS).index):
            converted = _convert_to_type(value, json_type)
            if converted is not ABSENT:
                return converted
    return ABSENT


def _rename_keys(mapping: dict[Any, Any], new_keys: dict[Any, Any]) -> Any:
    """Return `mapping` with `new_keys` applied, or ABSENT if none changes or two collide."""
    renamed = {new_keys.get(key, key): item for key, item in mapping.items()}
    if len(renamed) != len(mapping) or list(renamed) == list(mapping):
        return ABSENT
    return renamed


def _convert_to_type(value: Any, json_type: str) -> Any:
    if json_type in ("integer", "number"):
        number = _convert_to_number(value)
        if json_type == "integer" and type(number) is float:
            if number.is_integer():
                return int(number)
        elif _is_number(number):
            return number
    elif json_type == "boolean" and isinstance(value, str):
        return _BOOLEAN_STRINGS.get(value.strip().lower(), ABSENT)
    elif json_type == "string" and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif json_type == "array" and type(value) is tuple:
        return list(value)
    return ABSENT


def _convert_to_number(value: Any) -> Any:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Real | str) and not isinstance(value, bool):
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(str(value))
    return ABSENT


def _format_errors(
    error: ValidationError, path: KeyPath, experiment_name: str
) -> list[tuple[KeyPath, str]]:
    value: Any = error.instance
    if error.validator == "additionalProperties":
        known_keys = _get_known_keys(error)
        location = f"experiment {experiment_name!r}"
        if path:
            location = f"{format_path(path)} of {location}"
        errors = []
        for key in value:
            if key not in known_keys:
                hint = _get_unknown_key_hint(key, value, known_keys, path)
                message = f"unknown key {format_for_message(key)} in {location}\n{hint}"
                errors.append(((*path, key), message))
        return errors
    if error.validator == "required":
        required_keys: Any = error.validator_value
        missing_keys = [key for key in required_keys if key not in value]
        return [(path, f"{format_path(path)} needs {key!r}") for key in missing_keys]
    return [(path, f"{format_path(path)} {_describe_constraint(error)}")]


def _describe_constraint(error: ValidationError) -> str:
    keyword = str(error.validator)
    expected: Any = error.validator_value
    value: Any = error.instance
    actual = format_for_message(value)
    if keyword == "enum":
        names = ", ".join(map(format_for_message, expected))
        return f"must be one of {names}, not {actual}{suggest_name(value, expected)}"
    if keyword == "type":
        json_types = _get_expected_types(error)
        names = " or ".join(_TYPE_DESCRIPTIONS[json_type] for json_type in json_types)
        text = f"must be {names}, not {actual}"
        if get_operator_name(value):
            text += "\nThis key cannot be searched."
        elif "string" in json_types and not isinstance(value, list) and value is not None:
            text += "\nIf it is meant as a string, put it in quotes."
        return text
    if keyword in _BOUND_DESCRIPTIONS:
        return f"must be {_BOUND_DESCRIPTIONS[keyword]} {expected:,}, not {actual}"
    if keyword in ("minItems", "minProperties", "minLength") and expected == 1:
        return "must not be empty"
    if isinstance(error.schema, dict) and "title" in error.schema:
        return f"must be {error.schema['title']}, not {actual}"
    return f"is not valid: {escape_control_characters(error.message[:200])}"


def _get_unknown_key_hint(key: Any, mapping: Any, known_keys: set[str], path: KeyPath) -> str:
    """Return a hint about the unknown `key` of `mapping`, which is at `path`."""
    if normalise_key(key) in known_keys:
        return f"It repeats {normalise_key(key)!r}."
    if not path and isinstance(mapping.get("config"), dict) and key in mapping["config"]:
        return f"Did you mean {f'config.{key}'!r}?"
    if not path and key in ("tune_config", "run_config", "sync_config"):
        return "Write its keys directly in the experiment."
    hint = suggest_name(key, known_keys).strip()
    if hint:
        return hint
    if not path:
        return "The trainable's own values go under 'config'."
    if key in get_key_schemas():
        return "It is a key of the experiment: check its indentation."
    hint = f"The keys here are {', '.join(sorted(known_keys))}."
    if len(path) == 2 and path[0] in ("stop", "pass_criteria", "constraints"):
        hint += f" A nested result is written {format_for_message(f'{path[1]}/{key}')}."
    return hint
