"""Reads progress.csv as Ray or tunecli wrote it, or as a spreadsheet saved it again."""

import ast
import csv
import io
import re
from pathlib import Path
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.model.serialization import escape_spreadsheet_formula

_ITERATION_KEY = "training_iteration"
_DELIMITERS = ",;\t|"
_KEYWORD_VALUES = {"true": True, "false": False, "none": None}
_NON_FINITE_NUMBER = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)
#: Columns whose values are strings even if they look like numbers.
_STRING_COLUMNS = frozenset({"trial_id", "experiment_id", "node_ip", "hostname", "date"})
#: The syntax of a number, by decimal separator. The other separator, a space or an apostrophe may
#: be the thousands separator.
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[+-]?(?=[{decimal}]?\d)(\d*|[1-9]\d{{0,2}}([{thousands} '\u2019\xa0\u202f]\d{{3}})+)"
        rf"([{decimal}]\d*)?([eE][+-]?\d+)?( ?%)?",
        re.ASCII,
    )
    for decimal, thousands in ((".", ","), (",", "."))
}
#: A spreadsheet's accounting and currency formats, such as `(0.5)`, `0.5-` and `$0.50`.
_ACCOUNTING_NUMBER = re.compile(
    r"\([\d.,]+\)|[\d.,]+-|-?[$€£][ \xa0]?-?[\d.,]+|-?[\d.,]+[ \xa0]?[$€£]"
)
#: From this magnitude, a float no longer represents every integer.
_MAX_EXACT_INTEGER = 2**53

#: A row's line number, and its non-empty fields by column name.
_Record = tuple[int, dict[str, str]]


def read_progress_csv(path: Path) -> list[dict[str, Any]]:
    """Return the results in the CSV file `path`, with parsed values and without empty fields.

    Raises:
        TuneError: If the file is not UTF-8, has no header, or has an ambiguous row or number.
    """
    try:
        text = path.read_bytes().decode("utf-8-sig")
        records, delimiter = _parse_records(text, path)
    except UnicodeDecodeError as error:
        raise TuneError(f"{path} is not UTF-8 text. Save it again as 'CSV UTF-8'.") from error
    except csv.Error as error:
        raise TuneError(f"{path} cannot be read as CSV: {error}.") from error
    decimal_separator = _detect_decimal_separator(records, delimiter, path)
    results = []
    for _, fields in records:
        result: dict[str, Any] = dict(fields)
        for key, field in fields.items():
            if key not in _STRING_COLUMNS:
                result[key] = _parse_field(field, decimal_separator)
        results.append(result)

    iterations = [result.get(_ITERATION_KEY) for result in results]
    are_integers = all(type(iteration) is int for iteration in iterations)
    if are_integers and len(set(iterations)) == len(results):
        # The user may have sorted the rows by another column.
        results.sort(key=lambda result: result[_ITERATION_KEY])
    return results


def _parse_records(text: str, path: Path) -> tuple[list[_Record], str]:
    """Return the data rows of `text` and its delimiter. Lines before the header are ignored."""
    lines = io.StringIO(text, newline="").readlines()
    header_index = _find_header_index(lines, path)
    delimiter = max(_DELIMITERS, key=lines[header_index].count)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True)
    ends_with_newline = text.endswith(("\n", "\r"))
    header: list[str] = []
    records = []
    for raw_fields in reader:
        line_number = header_index + reader.line_num
        fields = [field.strip() for field in raw_fields]
        if not header or _ITERATION_KEY in fields:  # Ray repeats the header after a restart.
            header = [_unescape_formula(field) for field in fields]
            if _ITERATION_KEY not in header:
                raise TuneError(
                    f"{path}:{line_number}: the header has no column named {_ITERATION_KEY}."
                )
            continue
        if any(fields[len(header) :]):
            raise TuneError(
                f"{path}:{line_number}: the row has {len(fields)} fields, but the header has "
                f"{len(header)} columns, so the values cannot be assigned to columns."
            )
        is_last_line = line_number >= len(lines)
        if is_last_line and not ends_with_newline and len(fields) < len(header):
            continue  # The row is truncated or still being written.
        row = {key: field for key, field in zip(header, fields, strict=False) if key and field}
        # An empty row, a total or a comment has no iteration number.
        if row.get(_ITERATION_KEY, "")[:1].isdigit():
            records.append((line_number, row))
    return records, delimiter


def _find_header_index(lines: list[str], path: Path) -> int:
    for index, line in enumerate(lines):
        if _ITERATION_KEY in line.lower():
            return index
    raise TuneError(f"{path} has no header with a column {_ITERATION_KEY}, so it has no results.")


def _detect_decimal_separator(records: list[_Record], delimiter: str, path: Path) -> str:
    """Infer the decimal separator from the numbers in `records`. `1,234` alone is ambiguous."""
    # For each separator, the first field that is a number only with that separator.
    examples: dict[str, str] = {}
    ambiguous_example = None
    for line_number, fields in records:
        for key, field in fields.items():
            if field.isdigit() or key in _STRING_COLUMNS:
                continue
            description = f"{field!r} ({key}, line {line_number})"
            separators = [
                separator
                for separator, pattern in _NUMBER_PATTERNS.items()
                if pattern.fullmatch(field)
            ]
            if len(separators) == 1:
                examples.setdefault(separators[0], description)
            elif separators and ("," in field or "." in field):
                ambiguous_example = ambiguous_example or description
            elif _ACCOUNTING_NUMBER.fullmatch(field):
                raise TuneError(
                    f"{path}: {description} has an accounting or currency format. "
                    "Save it as an unformatted number."
                )
    if delimiter == "," and "." in examples:
        return "."  # A field such as "64,64" is then a string.
    if len(examples) == 2:
        raise TuneError(
            f"{path} has both a decimal point, in {examples['.']}, and a decimal comma, in "
            f"{examples[',']}. Save it with one of them."
        )
    if ambiguous_example and not examples and delimiter != ",":
        raise TuneError(
            f"{path}: {ambiguous_example} may have a decimal separator or a thousands separator. "
            "Save the file with commas as delimiters and with decimal points."
        )
    return next(iter(examples), ".")


def _parse_field(field: str, decimal_separator: str) -> Any:
    number_text = field.replace("\u2212", "-")  # The Unicode minus sign.
    if _NUMBER_PATTERNS[decimal_separator].fullmatch(number_text):
        return _parse_number(number_text, decimal_separator)
    if _NON_FINITE_NUMBER.fullmatch(field):
        return float(field)
    if field.startswith("{"):  # Before 2019, Ray wrote a nested result as its repr.
        try:
            return ast.literal_eval(re.sub(r"(?<=: )(nan|-?inf)\b", "None", field))
        except ValueError, TypeError, SyntaxError, RecursionError, MemoryError:
            return field
    return _KEYWORD_VALUES.get(field.lower(), _unescape_formula(field))


def _parse_number(text: str, decimal_separator: str) -> float:
    ungrouped_text = re.sub(rf"[^\deE+\-{decimal_separator}]", "", text)
    number = float(ungrouped_text.replace(decimal_separator, "."))
    if text.endswith("%"):
        return number / 100
    # A spreadsheet writes 1000 as 1000.00 or 1E+03, and 13.0 as 13, so only the value has meaning.
    if number.is_integer() and abs(number) < _MAX_EXACT_INTEGER:
        return int(number)
    return number


def _unescape_formula(field: str) -> str:
    """Return `field` without the apostrophe that `escape_spreadsheet_formula` may have added."""
    if escape_spreadsheet_formula(field[1:]) == field:
        return field[1:]
    return field
