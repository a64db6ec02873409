"""Parses `--filter` expressions: comparisons such as `lr<0.01`, joined by `and`. No code is run."""

import json
import operator
import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from tunecli.model.errors import TuneError
from tunecli.model.keys import ABSENT
from tunecli.model.serialization import format_value, to_json_value

MAX_FILTER_LENGTH = 10_000
_INEQUALITIES: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_QUOTES = "'\"\u2018\u2019\u201c\u201d"
_COMPARISON = re.compile(
    rf"(?P<key>[^<>=!]+)(?P<operator><=|>=|==|!=|<|>|=)\s*+"
    rf"(?:[{_QUOTES}](?P<quoted>[^{_QUOTES}]*+)[{_QUOTES}]|(?P<unquoted>[^<>=!]*?[^<>=!\s]))"
    # "and" is a separator only if another comparison follows: `name==rock and roll` is one value.
    r"(?:\s++and\s++(?=[^<>=!]++[<>=!])|\Z)",
    re.IGNORECASE,
)
_KEYWORD_VALUES = {"true": True, "false": False, "null": None, "none": None}


class Condition(Struct, frozen=True):
    """Represents one `KEY OP VALUE` comparison of a filter."""

    key: str
    operator: str
    value: Any
    #: `value` before parsing. A string setting such as "1e-4" is compared with this text.
    text: str

    @property
    def is_numeric(self) -> bool:
        """Whether `value` is a number and not a boolean."""
        return type(self.value) in (int, float)

    def is_satisfied_by(self, actual: Any) -> bool:
        """Return whether the comparison is true for `actual`. `ABSENT` satisfies only `!=`."""
        # A config can hold objects, such as arrays, whose comparisons do not return a boolean.
        value = to_json_value(actual)
        if self.key == "id" and self.is_numeric and isinstance(value, str) and value.isdecimal():
            value = int(value)  # `id==3` selects trial 00003, as `tunecli logs 3` does.
        if (
            self.is_numeric
            and isinstance(value, float)
            and float(format_value(value)) == self.value
        ):
            value = self.value  # Tables round numbers, and a value typed as displayed must match.
        if self.operator in _INEQUALITIES:
            compare = _INEQUALITIES[self.operator]
            return isinstance(value, int | float) and compare(value, self.value)
        is_equal = actual is not ABSENT and self._is_equal_to(value)
        if self.operator == "!=":
            return not is_equal
        return is_equal

    def _is_equal_to(self, value: Any) -> bool:
        are_both_nan = value != value and self.value != self.value
        return bool(value == self.value or value == self.text or are_both_nan)


def parse_filter(text: str) -> list[Condition]:
    """Return the conditions in the filter `text`, all of which a trial must satisfy.

    Raises:
        TuneError: If `text` is empty, malformed or longer than `MAX_FILTER_LENGTH`.
    """
    if len(text) > MAX_FILTER_LENGTH:
        raise TuneError(
            f"The filter has {len(text):,} characters, but the maximum is {MAX_FILTER_LENGTH:,}."
        )
    conditions: list[Condition] = []
    remaining_text = text.strip()
    while remaining_text or not conditions:
        match = _COMPARISON.match(remaining_text)
        if not match:
            raise TuneError(
                f"Cannot parse the filter {text!r}. Write KEY OP VALUE, where OP is one of "
                "< <= > >= == !=, and join several with 'and': 'lr<0.01 and optimizer==adam'."
            )
        condition = _build_condition(match)
        if condition.operator in _INEQUALITIES and not condition.is_numeric:
            raise TuneError(
                f"In the filter {text!r}, {condition.operator} needs a number, "
                f"not {condition.value!r}."
            )
        conditions.append(condition)
        remaining_text = remaining_text[match.end() :]
    return conditions


def _build_condition(match: re.Match[str]) -> Condition:
    if match["unquoted"] is None:
        value_text = match["quoted"]
        value = value_text
    else:
        value_text = match["unquoted"]
        value = _parse_value(value_text)
    return Condition(match["key"].strip(), match["operator"], value, value_text)


def _parse_value(text: str) -> Any:
    if text.lower() in _KEYWORD_VALUES:
        return _KEYWORD_VALUES[text.lower()]
    for parse in (int, float, json.loads):
        try:
            return parse(text)
        except ValueError, RecursionError:
            continue
    return text
