"""Formatting config values as program arguments: single values, options and Hydra overrides."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.model.serialization import describe_object

#: A JSON string, which is skipped, or a mantissa without a decimal point, which is group 1.
_STRING_OR_INTEGER_MANTISSA = re.compile(r'"(?:\\.|[^"\\])*+"|(?<![\d.])(\d)(?=e)')
_HYDRA_KEY = re.compile(r"(~|\+\+?)?[\w$][\w$./@-]*", re.ASCII)
#: A string that Hydra reads as a string without quotes.
_HYDRA_WORD = re.compile(r"(?!(true|false|null|inf|nan)\Z)[a-z_/][\w./-]*", re.ASCII | re.I)


def to_argument_value(value: Any, key: str = "") -> Any:
    """Convert `value` to JSON types, or raise TuneError if it has no such form.

    `key` is the dotted path of `value` in the config, for the error message.
    """
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, dict):
        prefix = f"{key}." if key else ""
        return {
            str(name): to_argument_value(item, prefix + str(name)) for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [to_argument_value(item, key) for item in value]
    for method in ("tolist", "__fspath__", "isoformat"):
        if hasattr(value, method) and not isinstance(value, type):
            return to_argument_value(getattr(value, method)(), key)
    raise TuneError(
        f"config key {key!r} is {describe_object(value)}, which cannot be passed to a command. "
        "Use numbers, strings, booleans, lists and mappings"
    )


def format_argument(value: Any) -> str:
    """Return the JSON-compatible `value` as one command-line argument."""
    if isinstance(value, str):
        return value
    if not isinstance(value, float):
        return json.dumps(value, ensure_ascii=False)
    if _is_exact_integer(value):  # `type=int` rejects 100000.0; `type=float` accepts 100000.
        return str(int(value))
    if value < 0 and "e" in repr(value):  # argparse parses -1e-05 as an option.
        from decimal import Decimal

        return format(Decimal(repr(value)), "f")
    return repr(value)


def format_options(config: dict[str, Any], bool_args: str | None) -> Iterator[str]:
    """Yield the arguments that `{args}` expands to, with booleans in the style of `bool_args`."""
    for key, value in _iter_leaves(config):
        if isinstance(value, list):
            yield f"--{key}"
            yield from map(format_argument, value)
        elif isinstance(value, bool) and bool_args is None:
            raise TuneError(
                f"config key {key!r} is a boolean, and programs differ in how they parse one. "
                f"Set bool_args to flag (--{key} or nothing), no-flag (--{key} or --no-{key}) "
                f"or value (--{key}=false)"
            )
        elif isinstance(value, bool) and bool_args != "value":
            if value:
                yield f"--{key}"
            elif bool_args == "no-flag":
                yield f"--no-{key}"
        elif value is not None:
            yield f"--{key}={format_argument(value)}"


def format_overrides(config: dict[str, Any]) -> Iterator[str]:
    """Yield the arguments that `{overrides}` expands to: `config` in Hydra's override grammar."""
    for key, value in _iter_leaves(config):
        _check_hydra_key(key, _HYDRA_KEY)
        yield f"{key}={_format_hydra_value(value)}"


def format_config_file(config: dict[str, Any]) -> str:
    """Return `config` as JSON that a YAML parser reads identically.

    PyYAML reads 1e-05 as a string, so such numbers are written as 1.0e-05.
    """
    return _STRING_OR_INTEGER_MANTISSA.sub(_add_decimal_point, json.dumps(config, indent=2)) + "\n"


def _add_decimal_point(match: re.Match[str]) -> str:
    if match[1]:
        return match[0] + ".0"
    return match[0]


def _is_exact_integer(value: float) -> bool:
    return value.is_integer() and abs(value) <= 2**53


def _iter_leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield dotted keys and values. Unlike in `flatten_dict`, a Hydra group's `/` is kept."""
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _iter_leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _format_hydra_value(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ",".join(map(_format_hydra_value, value)) + "]"
    if isinstance(value, dict):
        pairs = []
        for key, item in value.items():
            _check_hydra_key(key, _HYDRA_WORD)
            pairs.append(f"{key}:{_format_hydra_value(item)}")
        return "{" + ",".join(pairs) + "}"
    if isinstance(value, float) and not (_is_exact_integer(value) and abs(value) > 1):
        # Hydra infers the type, and libraries read 1.0 as a fraction but 1 as a count.
        return repr(value)
    if not isinstance(value, str):
        return format_argument(value)
    if _HYDRA_WORD.fullmatch(value):
        return value
    # OmegaConf parses the output of Hydra's parser, and would treat ${...} as an interpolation.
    text = _escape_token(value, r"\$\{")
    # Backslashes before the closing quote must be doubled, but that quote must stay unescaped.
    text = _escape_token(text + "'", "'").removesuffix("\\'")
    return f"'{text}'"


def _escape_token(text: str, token_pattern: str) -> str:
    """Escape each match of `token_pattern`, and double the backslashes that directly precede it.

    Any other backslash is literal in the grammars of both Hydra and OmegaConf.
    """
    return re.sub(rf"(?<!\\)(\\*+)({token_pattern})", r"\1\1\\\2", text)


def _check_hydra_key(key: str, pattern: re.Pattern[str]) -> None:
    if not pattern.fullmatch(key):
        raise TuneError(f"{{overrides}} cannot pass the key {key!r}: Hydra has no syntax for it")
