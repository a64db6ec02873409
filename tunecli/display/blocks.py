"""Printing a report that is a sequence of paragraphs, preformatted lines and tables."""

import shutil
import textwrap
from collections.abc import Iterable
from typing import TextIO

from tunecli.analysis.tables import Table
from tunecli.display.tables import escape_markdown, print_table
from tunecli.model.serialization import escape_control_characters

_MIN_TERMINAL_WIDTH = 20

#: A paragraph, which is wrapped; preformatted lines; or a table.
type Block = str | list[str] | Table


def print_blocks(blocks: Iterable[Block], output_format: str) -> None:
    """Print `blocks`, separated by empty lines. `output_format` is `table` or `markdown`."""
    is_markdown = output_format == "markdown"
    for index, block in enumerate(blocks):
        if index:
            print()
        if isinstance(block, tuple):
            headers, rows = block
            print_table(headers, rows, output_format)
        elif isinstance(block, list):
            indent = "    " if is_markdown else ""
            lines = [indent + escape_control_characters(line.expandtabs()) for line in block]
            print("\n".join(lines))
        elif is_markdown:
            print(escape_markdown(escape_control_characters(block)))
        else:
            text = escape_control_characters(block)
            width = get_terminal_width()
            print(textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False))


def get_terminal_width() -> int:
    """Return the number of columns that text should be wrapped to."""
    return max(_MIN_TERMINAL_WIDTH, shutil.get_terminal_size().columns)


def supports_unicode(stream: TextIO) -> bool:
    """Return whether the encoding of `stream` can represent box-drawing characters."""
    return stream.encoding.lower().startswith("utf")
