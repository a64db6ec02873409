"""The text of a comparison with `--baseline`."""

import sys
from collections.abc import Iterator

from tunecli.analysis.baseline import BaselineReport
from tunecli.display.blocks import Block, print_blocks
from tunecli.model.serialization import escape_control_characters

#: The table has every regression, and other configs up to this many rows.
_MAX_ROWS = 50


def print_baseline_report(report: BaselineReport, output_format: str) -> None:
    """Print `report` after other output in `output_format`.

    Unless that is `table` or `markdown`, only its failures are printed, on standard error.
    """
    if output_format in ("table", "markdown"):
        print()
        print_blocks(_build_blocks(report), output_format)
    else:
        for line in format_baseline_failures(report):
            print(line, file=sys.stderr)


def _build_blocks(report: BaselineReport) -> Iterator[Block]:
    headers, rows = report.build_table()
    if rows:
        yield f"Against the baseline {', '.join(report.paths)}:"
        row_count = max(_MAX_ROWS, len(report.regressions))
        yield headers, rows[:row_count]
        if len(rows) > row_count:
            yield f"{len(rows) - row_count} more rows have no regression."
    yield from report.notes
    yield from format_baseline_failures(report)
    if not report.exit_status:
        yield "No regression against the baseline."


def format_baseline_failures(report: BaselineReport) -> list[str]:
    """Return a line for each regression and error in `report`."""
    lines = [f"Failed --baseline: {item.describe_change()}" for item in report.regressions]
    lines += [f"Cannot check --baseline: {message}" for message in report.errors]
    return [escape_control_characters(line) for line in lines]
