"""Converting users' values to JSON and to display text.

`to_json_value` and `to_strict_json` are lossy and never fail. `pack_value` is lossless. Results
(`to_result_value`) and command arguments (`to_argument_value`) have their own conversions, which
raise an error for a value that they would otherwise misrepresent.
"""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

#: Matches text that a reader would interpret as a number.
NUMERIC_TEXT_PATTERN = r"-?[\d.]++(?:[eE][-+]?\d++)?+"

_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})
_KEY_TYPES = frozenset({str})
_PACK_TAGS = frozenset({"$tuple", "$items", "$object"})
_MAX_DESCRIPTION_LENGTH = 200
_CONTROL_CHARACTER = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def describe_object(value: object) -> str:
    """Return a short description of `value` that is the same in every process."""
    name = getattr(value, "__qualname__", None)
    if isinstance(name, str):
        return name
    return re.sub(r" at 0x\w+", "", repr(value))[:_MAX_DESCRIPTION_LENGTH]


def get_callable_name(trainable: object, attribute: str = "__qualname__") -> str:
    """Return `attribute` of `trainable`, or else its `__name__` or the name of its type.

    `repr` is never used, because that of a partial or an instance can include an entire data set.
    """
    while isinstance(trainable, partial) and not hasattr(trainable, "__name__"):
        trainable = trainable.func
    default_name = getattr(trainable, "__name__", type(trainable).__name__)
    return str(getattr(trainable, attribute, default_name))


def is_flat(mapping: dict[Any, Any]) -> bool:
    """Return whether `mapping` has only string keys and scalar values."""
    # `map` and `issuperset` run no Python code per item.
    if not _KEY_TYPES.issuperset(map(type, mapping)):
        return False
    return _SCALAR_TYPES.issuperset(map(type, mapping.values()))


def to_json_value(value: Any) -> Any:
    """Return `value` in JSON types. An object with no JSON equivalent becomes its description."""
    if type(value) in _SCALAR_TYPES:
        return value
    if isinstance(value, dict):
        if is_flat(value):
            return dict(value)
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if getattr(value, "shape", None) == ():
        return to_json_value(value.item())
    return describe_object(value)


def to_strict_json(value: Any) -> Any:
    """Return `to_json_value(value)` with non-finite numbers as "NaN", "Infinity" or "-Infinity"."""
    if isinstance(value, float) and not math.isfinite(value):
        return _format_non_finite(value)
    if isinstance(value, dict):
        return {str(key): to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_strict_json(item) for item in value]
    return to_json_value(value)


def _format_non_finite(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    if value > 0:
        return "Infinity"
    return "-Infinity"


def pack_value(value: Any, store_object: Callable[[object], str]) -> Any:
    """Return JSON from which `unpack_value` rebuilds `value`.

    `store_object` is called with each object that JSON cannot hold, and returns a name for it.
    """
    value_type = type(value)
    if value_type in _SCALAR_TYPES:
        return value
    if value_type is list:
        return [pack_value(item, store_object) for item in value]
    if value_type is tuple:
        return {"$tuple": [pack_value(item, store_object) for item in value]}
    if value_type is not dict:
        return {"$object": [store_object(value), to_json_value(value)]}
    if _PACK_TAGS.isdisjoint(value) and _KEY_TYPES.issuperset(map(type, value)):
        if is_flat(value):
            return value
        return {key: pack_value(item, store_object) for key, item in value.items()}
    return {"$items": [pack_value([key, item], store_object) for key, item in value.items()]}


def unpack_value(value: Any, load_object: Callable[[str, object], object] | None = None) -> Any:
    """Rebuild the original from `value`, which `pack_value` returned.

    `load_object` is called with the name and description of each stored object. Without it,
    nothing is unpickled and the description replaces the object.
    """
    if type(value) is list:
        return [unpack_value(item, load_object) for item in value]
    if type(value) is not dict:
        return value
    if "$tuple" in value:
        return tuple(unpack_value(value["$tuple"], load_object))
    if "$items" in value:
        return dict(unpack_value(value["$items"], load_object))
    if "$object" in value:
        name, description = value["$object"]
        if load_object is None:
            return description
        return load_object(name, description)
    return {key: unpack_value(item, load_object) for key, item in value.items()}


def escape_control_characters(text: str) -> str:
    """Return `text` on one line, with terminal control characters replaced by Python escapes."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_multiline_text(text: str) -> str:
    """Return `text` with every control character except the newline escaped."""
    return "\n".join(map(escape_control_characters, text.split("\n")))


def format_value(value: Any) -> str:
    """Format `value` for a table or a directory name. Floats get five significant digits."""
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(format_value, value)) + "]"
    if isinstance(value, dict):
        items = [f"{key}: {format_value(item)}" for key, item in value.items()]
        return "{" + ", ".join(items) + "}"
    return escape_control_characters(str(to_json_value(value)))


def escape_spreadsheet_formula(value: Any) -> Any:
    """Return `value`, with a leading apostrophe if a spreadsheet would evaluate it as a formula."""
    if type(value) is str and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return value
