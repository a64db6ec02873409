"""The status table as CSV or Markdown."""

from collections.abc import Sequence
from typing import Any

from tunecli.display.status_table import StatusTable
from tunecli.display.tables import print_records


def print_trials(
    tables: Sequence[StatusTable], output_format: str, limit: int | None = None
) -> None:
    """Print the trials of all `tables` as one table in `output_format`, at most `limit` of each."""
    records: list[dict[str, Any]] = []
    for table in tables:
        trials = table.state.trials if limit is None else table.select_trials(limit)
        values_by_title: dict[str, list[Any]] = {"experiment": [table.name] * len(trials)}
        for column in table.build_columns(
            trials, full_names=True, raw_status=output_format == "csv"
        ):
            title = column.title
            while title in values_by_title:  # A parameter may have a built-in column's name.
                title += "_"
            values_by_title[title] = column.values
        for row in zip(*values_by_title.values(), strict=True):
            records.append(dict(zip(values_by_title, row, strict=True)))
    print_records(records, output_format)
