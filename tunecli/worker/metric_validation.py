"""Ensuring that the metrics by which a trial is ranked or judged are numbers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.model.keys import ABSENT, get_nested, normalize_key
from tunecli.model.number_parsing import NumberFormatError, parse_number
from tunecli.model.serialization import escape_control_characters

_MAX_VALUE_LENGTH = 80
_MAX_LINE_LENGTH = 400
_NULL_CAUSE = "is not a number, and no later result has one (omit a metric that was not measured)"


class MetricValidator:
    """Converts the metrics of one attempt's results to numbers, and rejects other values.

    A result may omit a metric. A null, or a word in the first result (a script's header, or its
    settings), is an error only if no number follows it.

    Args:
        required_keys: Metrics whose values must be numbers: the objectives and `pass_criteria`.
        optional_keys: Metrics that are converted where possible, such as those of stop rules.
        redact: Removes secrets from text. It is applied before the text is truncated.
    """

    def __init__(
        self,
        required_keys: Sequence[str] = (),
        optional_keys: Sequence[str] = (),
        redact: Callable[[str], str] = str,
    ) -> None:
        self.required_keys = required_keys
        self._optional_keys = optional_keys
        self._redact = redact
        self._is_first_result = True
        self._source_lines: dict[str, str] = {}
        self._pending_errors: dict[str, str] = {}

    def record_source_line(self, metrics: dict[str, Any], line: str) -> None:
        """Record that a script printed `metrics` in `line`, which an error will quote."""
        for key in self.required_keys:
            if get_nested(metrics, key, ABSENT) is not ABSENT:
                self._source_lines[key] = line

    def record_null(self, key: str, text: str, line: str) -> None:
        """Record that `line`, which is not a result, has `text` such as N/A for metric `key`."""
        if key in self.required_keys:
            self._source_lines[key] = line
            self._pending_errors[key] = self._format_error(key, text, _NULL_CAUSE)

    def validate_result(self, result: dict[str, Any]) -> None:
        """Convert the metrics of `result`, which has JSON types only, in place.

        Raises:
            TuneError: The value of a required key is ambiguous or not a number.
        """
        for key in self.required_keys:
            value = get_nested(result, key, ABSENT)
            if isinstance(value, int | float):
                self._pending_errors.pop(key, None)
            elif value is None:
                self._pending_errors[key] = self._format_error(key, value, _NULL_CAUSE)
            elif value is not ABSENT:
                self._convert_required_value(result, key, value)
        for key in self._optional_keys:
            value = get_nested(result, key)
            if isinstance(value, str | list):
                with suppress(NumberFormatError):
                    _replace_value(result, key, _convert_to_number(value))
        self._is_first_result = False

    def get_pending_error(self) -> str | None:
        """Return an error message if the latest value of a required key was not a number."""
        return next(iter(self._pending_errors.values()), None)

    def clear_pending_errors(self) -> None:
        """Accept the latest values, because the attempt ends before the trial's full length."""
        self._pending_errors.clear()

    def _convert_required_value(self, result: dict[str, Any], key: str, value: Any) -> None:
        try:
            _replace_value(result, key, _convert_to_number(value))
        except NumberFormatError as error:
            # Kept even when raised, because the trainable may catch the exception.
            self._pending_errors[key] = self._format_error(key, value, str(error))
            is_word = isinstance(value, str) and not value.lstrip("-+.[('\"")[:1].isdigit()
            if not (self._is_first_result and is_word):
                raise TuneError(self._pending_errors[key]) from None
        else:
            self._pending_errors.pop(key, None)

    def _format_error(self, key: str, value: Any, cause: str) -> str:
        shown_value = self._format_excerpt(str(value), _MAX_VALUE_LENGTH)
        if isinstance(value, str):
            shown_value = f"'{shown_value}'"
        message = f"the value {shown_value} of metric {key!r} {cause}"
        if key not in self._source_lines:
            return message
        line = self._format_excerpt(self._source_lines[key], _MAX_LINE_LENGTH)
        return f"{message}. The line: {line}"

    def _format_excerpt(self, text: str, max_length: int) -> str:
        text = self._redact(text).strip()
        if len(text) > max_length:
            text = text[:max_length] + "..."
        return escape_control_characters(text)


def _convert_to_number(value: Any) -> int | float:
    while isinstance(value, list) and len(value) == 1:  # An array or tensor of one element.
        value = value[0]
    if isinstance(value, int | float):
        return value
    if isinstance(value, str):
        return parse_number(value)
    if isinstance(value, list):
        raise NumberFormatError(f"is not a number but a list of {len(value)} values")
    raise NumberFormatError("is not a number")


def _replace_value(tree: Any, key: str, number: float) -> None:
    """Set the value that `lookup(tree, key)` finds to `number`."""
    if isinstance(tree, dict) and key in tree:
        tree[key] = number
        return
    path = normalize_key(key)
    for name in tree if isinstance(tree, dict) else range(len(tree)):
        prefix = normalize_key(str(name))
        if prefix == path:
            tree[name] = number
            return
        remainder = key[len(prefix) + 1 :]
        if path.startswith(prefix + "/") and get_nested(tree[name], remainder) is not None:
            _replace_value(tree[name], remainder, number)
            return
