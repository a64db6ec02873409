"""Parsing results from a script's standard output, in bounded memory, ignoring other text."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tunecli.model import json_lines
from tunecli.model.keys import normalize_key
from tunecli.model.number_parsing import NumberFormatError, parse_number
from tunecli.trainable.script_environment import RESULT_PREFIX
from tunecli.worker.metric_validation import MetricValidator
from tunecli.worker.scripts.line_formats import find_word_value
from tunecli.worker.scripts.patterns import NULL_WORD, PRINTED_VALUE, Capture, MetricPattern

MAX_LINE_BYTES = 16 << 20
#: Longer lines are not matched, since a pattern's cost can be quadratic in the line's length.
MAX_MATCHED_LENGTH = 10_000

ANSI_ESCAPE = re.compile(r"\x1b\[[\d;?]*+[a-zA-Z]")
#: The end of a tqdm bar, such as "[00:12<00:03, 8.1it/s, loss=0.3, lr=[0.1]]".
BAR_END = re.compile(
    r"\[\d[\d:]{4,9}(<[\d:?]{1,9})?, [^,\]]{1,40}/"
    r"(?:[^\[\]]|\[(?:[^\[\]]|\[[^\[\]]*+\])*+\]){1,1000}+\] *"
)
#: A JSON string, which is skipped, or a value that may need repair. Compiled on first use.
_JSON_VALUE = (
    rf'"(?:\\.|[^"\\])*+"|:\s*+(?P<value>{PRINTED_VALUE}|{NULL_WORD}|True|False)(?=\s*+[,}}])'
)
#: Replaces the start of a line that is too long. It is neither JSON nor short enough to match.
_TRUNCATION_FILLER = b"?" * (MAX_MATCHED_LENGTH + 1)


class OutputParser:
    """Parses results. A value that is not a number stays text, for `validator` to reject.

    Args:
        metrics_from: Regular expressions with named groups. The last one completes a result.
        send_note: Shows a warning to the user.
        validator: Names the required metrics, and receives the line that each was printed in.
    """

    def __init__(
        self,
        metrics_from: Sequence[str],
        send_note: Callable[[str], None],
        validator: MetricValidator | None = None,
    ) -> None:
        self._patterns = [MetricPattern(pattern) for pattern in metrics_from]
        #: Whether the patterns have completed a result.
        self.has_matched = False
        #: Whether the latest result came from `tunecli.report`.
        self.is_reported = False
        self._validator = validator or MetricValidator()
        #: By group name, the unit of its first number.
        self._units: dict[str, str] = {}
        #: By pattern and required metric, the latest line that had a value.
        self._result_lines: dict[tuple[MetricPattern, str], str] = {}
        self._send_note = send_note
        #: The output after the last newline.
        self._partial_line = bytearray()
        #: The start of a line that `tunecli.report` interrupted with a result.
        self._interrupted_line = ""
        #: The values matched so far, until the last pattern completes the result.
        self._partial_result: dict[str, Any] = {}

    def parse_chunk(self, data: bytes) -> Iterator[dict[str, Any]]:
        """Yield the results in the lines that `data`, the next chunk of output, completes."""
        head, newline, tail = data.rpartition(b"\n")
        if not newline:
            self._partial_line += tail
            if len(self._partial_line) > MAX_LINE_BYTES:
                self._truncate_partial_line()
            return
        block = self._partial_line + head
        self._partial_line = bytearray(tail)
        if self._patterns or self._interrupted_line or b"{" in block:
            for line in block.decode(errors="replace").split("\n"):
                result = self._parse_line(line)
                if result is not None:
                    yield result

    def match_line(self, line: str) -> dict[str, Any] | None:
        """Apply only the patterns to `line`, and return the result that it completes, if any."""
        return self._take_result([self._match_pattern(pattern, line) for pattern in self._patterns])

    def _truncate_partial_line(self) -> None:
        """Drop the line up to its last carriage return or reported result, or else all of it."""
        line = self._partial_line
        start = max(line.rfind(b"\r"), line.rfind(RESULT_PREFIX.encode()))
        if start > MAX_MATCHED_LENGTH * 2:
            line[:start] = _TRUNCATION_FILLER
            return
        if b'{"' in line[: MAX_MATCHED_LENGTH * 3]:
            self._send_note(f"a line of over {MAX_LINE_BYTES >> 20} MB is not read as a result")
        line[:] = _TRUNCATION_FILLER

    def _parse_line(self, line: str) -> dict[str, Any] | None:
        if self._interrupted_line:
            line = self._interrupted_line + line
            self._interrupted_line = ""
        self.is_reported = RESULT_PREFIX in line
        if self.is_reported:
            before, _, reported = line.rpartition(RESULT_PREFIX)
            result = _parse_json_object(reported)
            if result is not None:
                self._interrupted_line = before[-MAX_MATCHED_LENGTH - 1 :]
                self._validator.record_source_line(result, reported)
                return result
        if "\r" in line or "\x1b" in line:
            line = _extract_visible_text(line)
        if "{" in line:
            result = _parse_json_object(line)
            if result:
                self._validator.record_source_line(result, line)
                return self._drop_non_boolean_done(result)
        if len(line) > MAX_MATCHED_LENGTH:
            return None
        matches = [self._match_pattern(pattern, line) for pattern in self._patterns]
        if not any(matches):
            return self._parse_malformed_json(line)
        return self._take_result(matches)

    def _take_result(self, matches: list[bool]) -> dict[str, Any] | None:
        if not matches[-1]:
            return None
        self.has_matched = True
        result = self._partial_result
        self._partial_result = {}
        return result or None

    def _match_pattern(self, pattern: MetricPattern, line: str) -> bool:
        """Add the values that `pattern` finds in `line` to the current result, if it matches."""
        captures = pattern.search_line(line)
        if captures is None:
            self._record_word_values(pattern, line)
            return False
        null_names = [name for name, capture in captures.items() if capture.is_null]
        for name in null_names:
            self._validator.record_null(name, captures[name].text, line)
        required_names = captures.keys() & set(self._validator.required_keys)
        if null_names and not required_names.difference(null_names):
            return False
        metrics = {
            name: self._parse_capture(name, capture)
            for name, capture in captures.items()
            if not capture.is_null
        }
        self._validator.record_source_line(metrics, line)
        for name in required_names.difference(null_names):
            self._result_lines[pattern, name] = line
        self._partial_result |= metrics
        return True

    def _record_word_values(self, pattern: MetricPattern, line: str) -> None:
        """Record each required metric for which `line`, which did not match, has a word."""
        for key in self._validator.required_keys:
            result_line = self._result_lines.get((pattern, key))
            if result_line is None:
                continue
            word = find_word_value(line, result_line, pattern, key)
            if word:
                self._validator.record_null(key, word, line)

    def _parse_capture(self, name: str, capture: Capture) -> Any:
        text = capture.text
        is_required = name in self._validator.required_keys
        if is_required and text in ("None", "null"):
            return None
        unit = capture.unit
        if is_required and unit and self._units.setdefault(name, unit) != unit:
            return text + unit  # 900ms and then 1.2s are not comparable.
        try:
            return parse_number(text)
        except NumberFormatError as error:
            if not is_required and text[:1].isdigit():
                self._send_note(
                    f"metrics_from: a value of group {name!r} {error}, so it stays text"
                )
            return text

    def _parse_malformed_json(self, line: str) -> dict[str, Any] | None:
        """Parse a line that has a required metric, and a value such as `nan` that JSON lacks.

        If the line cannot be repaired, the metric's value is the line, which is then rejected.
        """
        line = line.strip()
        if not (line.startswith('{"') and line.endswith("}")):
            return None
        for key in self._validator.required_keys:
            names = (key, normalize_key(key).rpartition("/")[2])
            if any(re.search(rf'"{re.escape(name)}"\s*:', line) for name in names):
                repaired_line = re.sub(_JSON_VALUE, _repair_json_value, line)
                result = _parse_json_object(repaired_line) or {key: line}
                self._validator.record_source_line(result, line)
                return self._drop_non_boolean_done(result)
        return None

    def _drop_non_boolean_done(self, result: dict[str, Any]) -> dict[str, Any] | None:
        """Remove a `done` that is not a boolean: an unmodified script may count progress there."""
        if not isinstance(result.get("done", False), bool):
            self._send_note(
                "the script prints a 'done' that is not true or false, so it is dropped"
            )
            del result["done"]
        return result or None


def _repair_json_value(match: re.Match[str]) -> str:
    text = match["value"]
    if text is None:
        return match[0]
    if re.fullmatch(NULL_WORD, text):
        return ":null"
    if text in ("True", "False"):
        return ":" + text.lower()
    if text.startswith(("[", '"')):
        return match[0]
    try:
        return ":" + json.dumps(parse_number(text))
    except NumberFormatError:
        return ":" + json.dumps(text)


def _extract_visible_text(line: str) -> str:
    """Remove ANSI escapes, overwritten text and a leading progress bar from `line`."""
    line = ANSI_ESCAPE.sub("", line).rstrip("\r")
    _, carriage_return, line = line.rpartition("\r")
    if not carriage_return:
        return line
    bar = BAR_END.search(line)
    if bar:
        return line[bar.end() :]
    # Another kind of bar, or a truncated one, has no recognisable end, so search for JSON.
    json_text = line[line.find('{"') :]
    if _parse_json_object(json_text):
        return json_text
    return line


def _parse_json_object(text: str) -> dict[str, Any] | None:
    text = text.strip()
    if not (text.startswith("{") and text.endswith("}")):
        return None
    try:
        return dict(json_lines.loads(text.encode()))
    except ValueError, RecursionError:
        return None
