"""Matching a `metrics_from` pattern so that each group yields the complete printed number.

A group such as `[\\d.]+` matches only part of `9e-05` or `1,020`, and none of `nan`, `-0.5` or
`tensor(0.3)`. So a numeric group after a label also accepts those forms, and captured text is
extended to the bounds of the number that it is part of.
"""

import re

from msgspec import Struct

from tunecli.model.number_parsing import (
    CONSTRUCTOR,
    MAX_NUMBER_LENGTH,
    NUMBER,
    TENSORFLOW_PREFIX,
    UNSIGNED_NUMBER,
)

#: Printed instead of a number that was not measured.
NULL_WORD = r"(?:None|null|N/A|n/a|NA)\b"
_CALL = rf"{CONSTRUCTOR}(?:[^()]|\([^()]{{0,100}}\)){{1,300}}+\)"
#: Any printed value that stands for a number, including one that `parse_number` rejects.
PRINTED_VALUE = (
    rf"{_CALL}|{TENSORFLOW_PREFIX}[^<>]{{1,200}}+>|\[++ ?{NUMBER}[^\[\]]{{0,300}}+\]++"
    rf"""|'{NUMBER}%?'|"{NUMBER}%?"|{NUMBER}(?:,\d++)?%?"""
)

_REGEX_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\(\?P<(?P<name>\w+)>|.", re.DOTALL)
_NUMERIC_SYNTAX = re.compile(r"(?:\\[d.+-]|\(\?:|nan|inf|[\d.,eE+*?|(){}\[\]-])++")
_LABEL_SEPARATORS = r"""(?:\\[st]|\\[^a-zA-Z]|[\s\d:=*+?'"\[\]@,>-])*+"""
_LABEL = re.compile(rf"(?:(?<!\\)[^\W\d]|(?<!\[)\^){_LABEL_SEPARATORS}\Z")
#: The complete pattern between two groups, if it has no wildcard.
_SEPARATOR = re.compile(_LABEL_SEPARATORS)

_NUMBER_FRAGMENT = re.compile(r"[-+\u2212.]*+\d[\d.,eE+-]*+")
#: A hyphen after a word or another hyphen is not a sign.
_NUMBER_TOKEN = re.compile(rf"(?:(?<![\w-])[-\u2212])?{UNSIGNED_NUMBER}")
#: Text after a number that changes its value, or makes it ambiguous.
_CONTINUATION = re.compile(r"(?:\.\d++)++(?:,\d++)?|(?::\d\d)++(?!\.?\d)|[kKMGBT]\b")
_DECIMAL_COMMA = re.compile(r"(?:,\d++)++(?!\.\d)")
_POSSIBLE_INTEGER_PART = re.compile(r"[^.]+|-?[1-9]\d{0,2}\.\d{3}")
_UNIT = re.compile(r"[^\W\d_]{1,8}\b(?![=:])")
_COMPLETE_VALUE = re.compile(PRINTED_VALUE)


class Capture(Struct, frozen=True):
    """What one named group matched."""

    text: str
    #: Letters directly after the number, if the pattern does not name them.
    unit: str = ""
    #: The group is numeric, and `text` is a `NULL_WORD`.
    is_null: bool = False


class _Group(Struct, frozen=True):
    name: str
    body_start: int
    body_end: int


class MetricPattern:
    """One compiled `metrics_from` regular expression, given as `source`."""

    def __init__(self, source: str) -> None:
        #: Groups next to a literal such as `-`, `,` or `ms`, which is then not part of the number.
        self._left_delimited: set[str] = set()
        self._right_delimited: set[str] = set()
        self._widened: set[str] = set()
        groups = _find_named_groups(source)
        for group in groups:
            before = source[: group.body_start].removesuffix(f"(?P<{group.name}>")
            if re.search(r"(?:[-,\d]|\\\.)\Z", before):
                self._left_delimited.add(group.name)
            after = source[group.body_end + 1 :]
            if re.match(r"[^\W\d]|\[[a-zA-Z]|[,:](?:\\d|\(|\[)|\\\.\\d", after):
                self._right_delimited.add(group.name)
        try:
            self._pattern = re.compile(self._widen_numeric_groups(source, groups))
        except re.PatternError:  # A group inside a lookbehind must keep its fixed width.
            self._pattern = re.compile(source)

    def search_line(self, line: str) -> dict[str, Capture] | None:
        """Return the non-empty groups of the first match in `line`, or None if there is none."""
        match = self._pattern.search(line)
        if match is None:
            return None
        spans = {name: match.span(name) for name, text in match.groupdict().items() if text}
        captures = {}
        for name, (start, end) in spans.items():
            if name in self._widened and re.fullmatch(NULL_WORD, match[name]):
                captures[name] = Capture(match[name], is_null=True)
                continue
            # A number never extends into another group, or over the character next to one.
            lower = max((other + 1 for _, other in spans.values() if other <= start), default=0)
            upper = min((other for other, _ in spans.values() if other >= end), default=len(line))
            if name in self._left_delimited:
                lower = start
            if name in self._right_delimited:
                upper = end
            lower = min(max(lower, start - MAX_NUMBER_LENGTH), start)
            captures[name] = _extend_capture(line[:upper], lower, start, end)
        return captures

    def _widen_numeric_groups(self, source: str, groups: list[_Group]) -> str:
        """Return `source` with each numeric group extended to match any printed value.

        A group without a label before it is unchanged, since it would match unrelated numbers.
        """
        parts = []
        position = 0
        for group in groups:
            body = source[group.body_start : group.body_end]
            if not (_NUMERIC_SYNTAX.fullmatch(body) and ("\\d" in body or "0-9" in body)):
                continue
            before = source[position : group.body_start]
            gap = before.removesuffix(f"(?P<{group.name}>")
            follows_group = position > 0 and _SEPARATOR.fullmatch(gap[1:])
            if not (follows_group or _LABEL.search(gap)):
                continue
            # The lookahead keeps `[\d.]+` from matching the dots of "Computing loss ...".
            parts += [before, rf"(?!\.++(?!\d))(?:{body})|(?-x:{PRINTED_VALUE}|{NULL_WORD})"]
            position = group.body_end
            self._widened.add(group.name)
        return "".join(parts) + source[position:]


def _find_named_groups(source: str) -> list[_Group]:
    groups = []
    open_tokens = []
    for token in _REGEX_TOKEN.finditer(source):
        if token[0].startswith("("):
            open_tokens.append(token)
        elif token[0] == ")" and open_tokens:
            opening = open_tokens.pop()
            if opening["name"]:
                groups.append(_Group(opening["name"], opening.end(), token.start()))
    return groups


def _extend_capture(line: str, lower: int, start: int, end: int) -> Capture:
    """Extend `line[start:end]` to a complete value that starts at or after index `lower`."""
    if not _NUMBER_FRAGMENT.fullmatch(line, start, end):
        value = _COMPLETE_VALUE.match(line, start)  # `\S+` ends at the space in `tensor(1, ...)`.
        if value:
            end = max(end, value.end())
        return Capture(line[start:end])
    for token in _NUMBER_TOKEN.finditer(line, lower):
        if token.end() > start:
            start = min(start, token.start())
            end = max(end, token.end())
            break
    continuation = _CONTINUATION.match(line, end)
    if continuation is None and _POSSIBLE_INTEGER_PART.fullmatch(line, start, end):
        continuation = _DECIMAL_COMMA.match(line, end)
    if continuation:
        return Capture(line[start : continuation.end()])
    unit = _UNIT.match(line, end)
    return Capture(line[start:end], unit[0] if unit else "")
