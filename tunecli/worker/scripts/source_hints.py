"""Guessing from a script's source whether it reports on standard output, before it has.

Standard output takes precedence over every other source of results. The guess decides only whether
those others are published at once, or held until the script has exited without printing a result.
"""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

_MAX_SOURCE_BYTES = 1 << 20
_JSON_OUTPUT = r"""(import|from) tunecli|(print\(|stdout|= ?)[^#]{0,80}dumps\(|dump\(.*stdout"""
_JSON_TEXT = r"""(print|echo).{0,20}['"]\{\{?\\?\""""
#: Hydra sends `logging` to standard output.
_REDIRECTED_LOGGING = r"sys\.stdout|ext://|hydra|2>&1"
_PRINT_CALL = r"\b(print|printf|echo|puts|console\.log|tqdm\.write)\b"
_REGEX_SYNTAX = re.compile(r"\(\?P<\w+>|\\.|\[[^\]]*\]")


def may_print_results(paths: Iterable[str], patterns: Sequence[str]) -> bool:
    """Return whether the files at `paths` seem to print JSON, or a line that `patterns` match."""
    expressions = [_JSON_OUTPUT, _JSON_TEXT]
    if patterns:
        words = re.findall(r"[^\W\d]{2,}", _REGEX_SYNTAX.sub(" ", patterns[-1]))
        label = max(words, key=len, default="")
        # A printed variable may hold any text.
        expressions += [_REDIRECTED_LOGGING, rf"{_PRINT_CALL}(.*{label}|\(\s*([\w.]+\)|$))"]
    expression = re.compile("|".join(expressions), re.MULTILINE)
    for path in paths:
        with suppress(OSError):
            if not os.path.isfile(path):
                continue
            with open(path, errors="replace") as file:
                source = file.read(_MAX_SOURCE_BYTES)
            if "\0" in source or expression.search(source):  # A binary may print anything.
                return True
    return False
