"""Printing tables and JSON on standard output, with users' text escaped for each format."""

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from tunecli.display.columns import COLUMN_GAP, measure_width, pad_text
from tunecli.model.serialization import (
    escape_spreadsheet_formula,
    format_value,
    to_json_value,
    to_strict_json,
)

_MARKDOWN_SYNTAX = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"
#: A table is split into parts rather than wrapping a column to less than this width.
_MIN_COLUMN_WIDTH = 12
_GAP_WIDTH = len(COLUMN_GAP)
#: In an unwrapped table, a longer value extends its row instead of widening the column.
_MAX_PADDED_WIDTH = 60
_UNLIMITED_WIDTH = 1_000_000


def print_json(value: Any) -> None:
    """Print `value` as strict JSON, in which non-finite numbers are strings."""
    print(json.dumps(to_strict_json(value), allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], output_format: str) -> None:
    """Print `rows` of raw values under `headers`. None is printed as an empty field.

    `output_format` is `table`, `csv` or `markdown`. CSV keeps every digit of a number, and the
    others show five significant digits.
    """
    if output_format == "csv":
        import csv

        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(_to_csv_field, headers))
        writer.writerows(map(_to_csv_field, row) for row in rows)
    elif output_format == "markdown":
        for row in (headers, ["---"] * len(headers), *rows):
            fields = [escape_markdown(_format_field(value)) for value in row]
            print(f"| {' | '.join(fields)} |")
    else:
        _print_wrapped_table(headers, rows)


def print_records(
    records: Sequence[Mapping[str, Any]], output_format: str, leading_headers: Sequence[str] = ()
) -> None:
    """Print `records` as `print_table` does, with columns for `leading_headers` and all keys.

    In the `table` format, each record stays on one line however wide it is.
    """
    headers = list(dict.fromkeys(chain(leading_headers, *records)))
    rows = [[record.get(header) for header in headers] for record in records]
    if output_format == "table":
        _print_unwrapped_table(headers, rows)
    else:
        print_table(headers, rows, output_format)


def escape_markdown(text: str) -> str:
    """Return `text` with every character that Markdown could interpret escaped."""
    return re.sub(_MARKDOWN_SYNTAX, r"\\\g<0>", text)


def _format_field(value: Any) -> str:
    return "" if value is None else format_value(value)


def _format_rows(rows: Iterable[Sequence[Any]]) -> tuple[list[list[str]], list[int]]:
    """Return the text of each value in `rows`, and the width of each column."""
    text_rows = [list(map(_format_field, row)) for row in rows]
    widths = [max(map(measure_width, column)) for column in zip(*text_rows, strict=True)]
    return text_rows, widths


def _to_csv_field(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        value = json.dumps(to_json_value(value), ensure_ascii=False)
    if isinstance(value, str):
        value = "\n".join(map(format_value, value.split("\n")))
    return escape_spreadsheet_formula(value)


def _print_unwrapped_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print one line per row. For 1,000 rows, `rich.Table` takes longer than a complete dry run."""
    text_rows, widths = _format_rows([headers, *rows])
    for row in text_rows:
        fields = [
            pad_text(text, min(width, _MAX_PADDED_WIDTH))
            for text, width in zip(row, widths, strict=True)
        ]
        print(COLUMN_GAP.join(fields).rstrip())


def _print_wrapped_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print every value in full, wrapping text and splitting the table to fit the terminal."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    has_width_limit = sys.stdout.isatty() or os.environ.get("COLUMNS", "").isdigit()
    console = Console(highlight=False, width=None if has_width_limit else _UNLIMITED_WIDTH)
    # Row numbers identify the rows in each part of a split table, if no other columns do.
    numbered_rows = [[number, *row] for number, row in enumerate(rows, 1)]
    text_rows, widths = _format_rows([["#", *headers], *numbered_rows])
    titles = text_rows.pop(0)
    for column_indices in _split_columns(text_rows, widths, console.width):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index in column_indices:
            is_numeric = all(isinstance(row[index], int | float | None) for row in numbered_rows)
            justify: Any = "right" if is_numeric else "left"
            table.add_column(Text(titles[index]), justify=justify, overflow="fold")
        for row in text_rows:
            table.add_row(*(Text(row[index]) for index in column_indices))
        # rich exits on a closed pipe. With `print`, the command's handling of that applies.
        with console.capture() as capture:
            console.print(table)
        for line in capture.get().rstrip("\n").split("\n"):
            print(line.rstrip())
        if column_indices[-1] != len(widths) - 1:
            print()


def _split_columns(
    rows: Sequence[Sequence[str]], widths: Sequence[int], available_width: int
) -> list[list[int]]:
    """Return the column indices of each part of a table, so that each fits `available_width`.

    Column 0 has the row numbers. Each part starts with the leading columns that identify the
    `rows` or, if those are too wide, with the row numbers.
    """
    wrap_width = max(_MIN_COLUMN_WIDTH, available_width // 4)
    required_widths = [min(width, wrap_width) + _GAP_WIDTH for width in widths]
    value_indices = list(range(1, len(widths)))
    if sum(required_widths[1:]) - _GAP_WIDTH <= available_width:
        return [value_indices]

    key_indices = [0]
    for count in range(1, len(widths)):
        if sum(required_widths[1 : count + 1]) > available_width * 2 // 3:
            break
        if len({tuple(row[1 : count + 1]) for row in rows}) == len(rows):
            key_indices = value_indices[:count]
            value_indices = value_indices[count:]
            break

    parts = [list(key_indices)]
    for index in value_indices:
        part_width = sum(required_widths[member] for member in (*parts[-1], index)) - _GAP_WIDTH
        if parts[-1] != key_indices and part_width > available_width:
            parts.append(list(key_indices))
        parts[-1].append(index)
    return parts
