"""Encodes results as rows of `progress.csv`."""

import csv
import io
from collections.abc import Iterable
from typing import Any

from tunecli.model.keys import flatten_dict
from tunecli.model.serialization import escape_spreadsheet_formula


def flatten_result(result: dict[str, Any]) -> dict[str, Any]:
    """Return the values of `result` by column name. An empty dict has no column."""
    if dict not in map(type, result.values()):
        return result
    return flatten_dict({key: value for key, value in result.items() if value != {}})


def encode_row(values: Iterable[Any]) -> bytes:
    """Return `values` as one CSV record, with its line ending."""
    return encode_rows([values])


def encode_rows(rows: Iterable[Iterable[Any]]) -> bytes:
    """Return one CSV record for each of `rows`."""
    text = io.StringIO()
    writer = csv.writer(text)
    for values in rows:
        writer.writerow(
            [escape_spreadsheet_formula(value) if type(value) is str else value for value in values]
        )
    return text.getvalue().encode(errors="backslashreplace")
