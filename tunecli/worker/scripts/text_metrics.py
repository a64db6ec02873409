"""Finding `name=value`, `name: value` and Python dict entries in a printed line."""

import re
from contextlib import suppress
from typing import Any

from tunecli.model.number_parsing import NumberFormatError, parse_number
from tunecli.worker.scripts.patterns import MetricPattern

_NAME = re.compile(r"(?<![\w./@-])(?P<name>[^\W\d][\w./@-]{0,100}+)['\"]? ?[=:]\s{0,20}+")
#: The label before the group makes it match every printed form of a number.
_VALUE = MetricPattern(r"^(?P<value>[\d.]+)")
_MAX_VALUE_LENGTH = 320
_PRECEDING_WORD = re.compile(r"(?<![\w./@-])(train\w*|val\w*|eval\w*|test\w*|dev) \Z", re.I)


def parse_named_values(line: str, required_keys: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the named numbers in `line`. `val loss: 0.3` is named `val_loss`.

    An ambiguous number is omitted, except that one of `required_keys` stays text, to be rejected.
    """
    values: dict[str, Any] = {}
    for match in _NAME.finditer(line):
        captures = _VALUE.search_line(line[match.end() : match.end() + _MAX_VALUE_LENGTH])
        if not captures or captures["value"].is_null:
            continue
        name = match["name"]
        split = _PRECEDING_WORD.search(line, max(0, match.start() - 20), match.start())
        if split:
            name = f"{split[1]}_{name}"
        if name in required_keys:
            values[name] = captures["value"].text
        with suppress(NumberFormatError):
            values[name] = parse_number(captures["value"].text)
    values.pop("done", None)
    return values
