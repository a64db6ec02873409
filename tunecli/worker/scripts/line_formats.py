"""Detecting a result line that has a word, such as `diverged`, instead of a metric's value."""

import re

from tunecli.worker.scripts.patterns import MetricPattern

_TOKEN = re.compile(
    r"(?P<number>[-+]?(?:\.?\d[\d.,]*+(?:e[-+]?\d++)?|(?:nan|inf)\b))|(?P<word>[^\W\d]++)|\S",
    re.IGNORECASE,
)
_FAILURE_WORD = re.compile(
    r"diverg\w+|explod\w+|(over|under)flow\w*|fail\w*|err(or)?|invalid|undefined|unknown"
    r"|unavailable|missing|infinite|oom",
    re.IGNORECASE,
)


def find_word_value(line: str, result_line: str, pattern: MetricPattern, key: str) -> str | None:
    """Return the word that `line` has where `result_line` has the number of metric `key`.

    The lines must otherwise differ in numbers only. `loss improved` is an ordinary log line, so
    the word must name a failure unless other values follow it. `pattern` matched `result_line`.
    """
    tokens = list(_TOKEN.finditer(line))
    expected_tokens = list(_TOKEN.finditer(result_line))
    if len(tokens) != len(expected_tokens):
        return None
    differences = [
        (token, expected)
        for token, expected in zip(tokens, expected_tokens, strict=True)
        if token[0] != expected[0] and not (token["number"] and expected["number"])
    ]
    if len(differences) != 1:
        return None
    token, expected = differences[0]
    if not (token["word"] and expected["number"]):
        return None
    has_later_value = any(other["number"] and other.start() > token.start() for other in tokens)
    if not (has_later_value or _FAILURE_WORD.fullmatch(token[0])):
        return None
    # The word is in the position of `key` if a number there becomes the value of that group.
    probe = "0.918273645"
    captures = pattern.search_line(line[: token.start()] + probe + line[token.end() :]) or {}
    if key in captures and captures[key].text == probe:
        return token[0]
    return None
