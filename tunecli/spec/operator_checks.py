"""Detects misspelled operators, which would reach every trial as constants."""

import re
from functools import lru_cache
from typing import Any

from tunecli.spec.diagnostics import Diagnostics, KeyPath, format_for_message, format_path
from tunecli.spec.domains import OPERATORS

LITERAL_HINT = "To pass such a mapping unchanged, write {literal: ...} around it."
#: The operators whose argument is a list.
_LIST_OPERATORS = OPERATORS - {"eval", "literal"}
_OPERATORS_BY_LETTERS = {name.replace("_", ""): name for name in _LIST_OPERATORS}
_PYTHON_CALL = re.compile(r"(?:(?:ray\.)?tune(?:cli)?\.)?(\w+)\(")


def find_called_operator(text: str) -> str | None:
    """Return the operator's name if `text` starts like `tune.uniform(0, 1)`, else None."""
    match = _PYTHON_CALL.match(text)
    if match and match[1] in OPERATORS:
        return match[1]
    return None


def check_misspelled_operator(
    mapping: dict[Any, Any], path: KeyPath, source_path: KeyPath, diagnostics: Diagnostics
) -> None:
    """Add an error or note to `diagnostics` if `mapping` resembles an operator but is none.

    `path` is the mapping's path in the merged spec. `source_path` is where it was written, which
    differs for a value from a variant.
    """
    if len(mapping) != 1:
        _check_sibling_keys(mapping, path, source_path, diagnostics)
        return
    [(key, item)] = mapping.items()
    key_path = (*source_path, key)
    if str(key).lower() in ("sample_from", "eval") and type(item) is str:
        diagnostics.add_note(
            key_path,
            f"{format_path(path)} is passed unchanged, not computed. Write {{eval: EXPRESSION}}",
        )
        return
    if not isinstance(key, str) or type(item) is not list:
        return
    letters = re.sub(r"[\s_-]", "", key.lower()).removeprefix("tune.")
    if letters in _OPERATORS_BY_LETTERS:
        diagnostics.add_error(
            key_path,
            f"{format_path(path)}: unknown operator {key!r}\n"
            f"Did you mean {_OPERATORS_BY_LETTERS[letters]!r}? {LITERAL_HINT}",
        )
        return
    similar_name = _find_similar_operator(letters)
    if similar_name:
        diagnostics.add_note(
            key_path,
            f"{format_path(path)} is passed unchanged, not searched. "
            f"Did you mean {similar_name!r}?",
        )


def _check_sibling_keys(
    mapping: dict[Any, Any], path: KeyPath, source_path: KeyPath, diagnostics: Diagnostics
) -> None:
    # In `{choice: 1, 2}`, YAML parses the 2 as a key with a null value.
    lacks_brackets = any(item is None for item in mapping.values())
    for name in sorted(_LIST_OPERATORS.intersection(mapping)):
        if type(mapping[name]) is list:
            sibling_keys = [key for key in mapping if key != name]
            reason = f"must be the only key, without {format_for_message(sibling_keys)}"
        elif lacks_brackets and mapping[name] is not None:
            reason = "needs its values in [brackets]"
        else:
            continue
        diagnostics.add_note(source_path, f"{format_path(path)} is not searched: {name} {reason}")


@lru_cache(maxsize=1024)
def _find_similar_operator(letters: str) -> str | None:
    from difflib import get_close_matches

    matches = get_close_matches(letters[:40], [*_OPERATORS_BY_LETTERS, "grid"], n=1, cutoff=0.85)
    if not matches:
        return None
    return _OPERATORS_BY_LETTERS.get(matches[0], "grid_search")
