"""Parsing a number as training code prints it: `1,020`, `95.2%`, `tensor(0.3, device=...)`."""

import re

#: Longer text is not a number. The limit also bounds the time that the patterns take.
MAX_NUMBER_LENGTH = 500

_SEPARATORS = ",_\u00a0\u2009\u202f"
_SIGN = "[-+\u2212]"
_EXPONENT = rf"(?:[eE]{_SIGN}?\d++|[dD]{_SIGN}\d++)?"
_GROUPED_DIGITS = rf"[1-9]\d{{0,2}}(?:[{_SEPARATORS}]\d{{3}}(?!\d))++"
#: A finite number without a sign or thousands separators. `1.0D-03` is Fortran's notation.
UNGROUPED_NUMBER = rf"(?:\d++(?:\.(?!\.)\d*+)?|\.\d++){_EXPONENT}"
UNSIGNED_NUMBER = rf"(?:{_GROUPED_DIGITS}(?:\.\d++)?|{UNGROUPED_NUMBER})"
NUMBER = rf"{_SIGN}?(?:{UNSIGNED_NUMBER}|(?i:nan|inf(?:inity)?)\b)"
#: The start of the `repr` of a scalar type, such as `np.float64(` or `tf.Tensor(`.
CONSTRUCTOR = r"(?:\w{1,12}\.){0,3}(?i:[a-z]{0,8}(?:tensor|array|decimal|float|int)\d{0,3})\("
TENSORFLOW_PREFIX = r"<tf\.\w{1,20}[^<>]{0,100}?numpy="

_PRINTED_NUMBER = re.compile(
    rf"""(?P<opening>(?:{CONSTRUCTOR}|{TENSORFLOW_PREFIX}|[\[('"\s])*+)
    (?P<number>{NUMBER})
    (?P<magnitude>[kKM]\b)?
    (?:\s?%)?
    (?:(?:±|\+/?-){UNSIGNED_NUMBER}%?)?
    [\s\])'"]*+
    (?:[,;|]\s*+[^\W\d][\w/]*+[=:].*|[\s,;.:|!}}\])>'"]*+)""",
    re.VERBOSE,
)
_MAGNITUDES = {"k": 1e3, "K": 1e3, "M": 1e6}
_TO_PYTHON_SYNTAX = str.maketrans("\u2212dD", "-ee", _SEPARATORS)
_INTEGER = re.compile(r"[-+]?\d{1,18}")
#: The first pattern that matches rejected text gives the cause.
_REJECTION_CAUSES = (
    (
        r"\W*\d+(\.\d{3})*,\d+\W*\Z",
        "is ambiguous: the comma could be a decimal mark or separate two values",
    ),
    (r"\W*[\d.,]+ ?[^\W\d]+\W*\Z", "is ambiguous: it has a unit, which could differ among results"),
    (r"\D*\d[\d.]*[\s,;:/]+-?\.?\d", "is ambiguous: it contains more than one number"),
)


class NumberFormatError(ValueError):
    """Raised for text that is not one number. The message is a predicate: "is not a number"."""


def parse_number(text: str) -> int | float:
    """Return the one number that `text` shows. A percentage keeps its scale: `95.2%` is 95.2.

    Raises:
        NumberFormatError: `text` has no number, or can be read in more than one way.
    """
    if len(text) > MAX_NUMBER_LENGTH:
        raise NumberFormatError("is not a number")
    match = _PRINTED_NUMBER.fullmatch(text)
    if match is None:
        for pattern, cause in _REJECTION_CAUSES:
            if re.match(pattern, text):
                raise NumberFormatError(cause)
        raise NumberFormatError("is not a number")
    if "," in match["number"] and "[" in match["opening"]:
        raise NumberFormatError("is ambiguous: the comma could separate the items of a list")
    literal = match["number"].translate(_TO_PYTHON_SYNTAX)
    if match["magnitude"]:
        scaled = float(literal) * _MAGNITUDES[match["magnitude"]]
        return float(f"{scaled:.15g}")  # 1.1 * 1000 is 1100.0000000000002.
    if _INTEGER.fullmatch(literal):
        return int(literal)
    return float(literal)
