"""Rendering the status table as rich text, dropping and truncating columns to fit a width."""

from collections.abc import Sequence

from rich.text import Text

from tunecli.display.columns import COLUMN_GAP, measure_width, pad_text, truncate_text
from tunecli.display.config_table import build_config_columns, select_points
from tunecli.display.status_table import Column, StatusTable
from tunecli.model.serialization import format_value
from tunecli.model.trial import PRUNED_LABEL, STOPPED_LABEL, Status

_STATUS_STYLES: dict[str, str] = {
    Status.RUNNING: "cyan",
    Status.PAUSED: "yellow",
    Status.PENDING: "dim",
    Status.ERROR: "red",
    Status.INTERRUPTED: "yellow",
    PRUNED_LABEL: "magenta",
    STOPPED_LABEL: "magenta",
}
_MAX_COLUMN_WIDTH = 24
#: Text is truncated to no less than this width. Numbers are never truncated.
_MIN_TEXT_WIDTH = 10
#: A task's name is truncated to no less than this width, if the id, status, iteration and
#: metric still have `_WIDTH_BESIDE_TASK` columns.
_MIN_TASK_WIDTH = 32
_WIDTH_BESIDE_TASK = 45
#: With fewer rows than this, there is no space for the view by config.
_MIN_ROWS_FOR_CONFIGS = 8


def render_heading(table: StatusTable) -> Text:
    """Return the line above `table`: the experiment's name, running time and trial counts."""
    details = COLUMN_GAP + table.format_elapsed() + COLUMN_GAP + table.format_counts()
    return Text.assemble((table.name, "bold"), details)


def join_lines(lines: Sequence[Text], width: int) -> Text:
    """Truncate `lines` to `width`, in place, and return them as one text."""
    for line in lines:
        line.rstrip()
        line.truncate(width)
    return Text("\n", no_wrap=True).join(lines)


def render_table(table: StatusTable, max_rows: int, width: int, ascii_only: bool) -> list[Text]:
    """Return the lines of `table`, with at most `max_rows` trials and the columns that fit `width`.

    With repeats, a table of configs comes first, and takes some of the rows.
    With `ascii_only`, `~` replaces the ellipsis. `rich.Table` is not used because it takes ten
    times as long, and cannot drop columns.
    """
    state = table.state
    if not state.trials:
        return []
    lines = []
    if state.repeats_per_point > 1 and state.objectives and max_rows >= _MIN_ROWS_FOR_CONFIGS:
        points = select_points(table, max_rows // 2)
        best_flags = [
            any(trial.index in table.best_indices for trial in repeats) for repeats in points
        ]
        lines += _render_columns(build_config_columns(table, points), best_flags, width, ascii_only)
        hidden_count = len(state.trials_by_point) - len(points)
        lines.append(
            Text(f"{hidden_count:,} more configs not shown" if hidden_count else "", "dim")
        )
        max_rows -= len(lines)
    trials = table.select_trials(max_rows)
    best_flags = [trial.index in table.best_indices for trial in trials]
    lines += _render_columns(table.build_columns(trials), best_flags, width, ascii_only)
    footer = _format_footer(table, len(trials))
    if footer:
        lines.append(Text(footer, "dim"))
    return lines


def _render_columns(
    columns: Sequence[Column], best_flags: Sequence[bool], width: int, ascii_only: bool
) -> list[Text]:
    """Return the header and rows of `columns`. A row starts with `*` if its flag is set."""
    texts = [_format_column(column) for column in columns]
    ellipsis = "~" if ascii_only else "…"
    lines = [Text(" ", "bold")]
    lines += [Text("*", "bold green") if is_best else Text(" ") for is_best in best_flags]
    column_widths = _allocate_widths(columns, texts, width - 1)
    for index, column_width in sorted(column_widths.items()):
        column = columns[index]
        for line, text in zip(lines, texts[index], strict=True):
            style = ""
            if column.title == "status":
                style = _STATUS_STYLES.get(text, "")
            text = truncate_text(text, column_width, ellipsis, keep_end=column.title != "why")
            line.append(pad_text(text, column_width, align_right=column.is_numeric), style)
            line.append(COLUMN_GAP)
    return lines


def _format_column(column: Column) -> list[str]:
    """Return the title of `column`, followed by the text of each value."""
    texts = [format_value(column.title)]
    for value in column.values:
        texts.append("" if value is None else column.formatter(value))
    return texts


def _format_footer(table: StatusTable, row_count: int) -> str:
    notes = []
    hidden_count = len(table.state.trials) - row_count
    if hidden_count:
        notes.append(f"{hidden_count:,} more not shown")
    if table.best_indices:
        objectives = ", ".join(
            f"{objective.mode} {format_value(objective.metric)}"
            for objective in table.state.objectives
        )
        criterion = " by the mean of repeats" if table.state.repeats_per_point > 1 else ""
        if len(table.points_by_task) > 1:
            criterion = " mean of each task" if criterion else " of each task"
        notes.append(f"* best{criterion} ({objectives})")
    return "; ".join(notes)


def _allocate_widths(
    columns: Sequence[Column], texts: Sequence[list[str]], total_width: int
) -> dict[int, int]:
    """Return, by index, the width of each column that fits in `total_width`.

    Columns get their minimum width, lowest `drop_priority` first. The remaining width then
    extends them towards their maximum, in the same sequence.
    """
    available_width = total_width + len(COLUMN_GAP)
    widths = {}
    max_widths = {}
    for index in sorted(range(len(columns)), key=lambda index: columns[index].drop_priority):
        min_width, max_widths[index] = _get_width_range(columns[index], texts[index], total_width)
        if min_width + len(COLUMN_GAP) <= available_width:
            widths[index] = min_width
            available_width -= min_width + len(COLUMN_GAP)
    for index in widths:
        extra_width = min(available_width, max_widths[index] - widths[index])
        widths[index] += extra_width
        available_width -= extra_width
    return widths


def _get_width_range(column: Column, texts: list[str], total_width: int) -> tuple[int, int]:
    """Return the minimum and maximum width of `column`, whose title and values are `texts`."""
    title_width = measure_width(texts[0])
    value_width = max(map(measure_width, texts[1:]))
    min_width = value_width
    if column.drop_priority and not column.is_numeric:
        min_width = min(value_width, _MIN_TEXT_WIDTH)
    if column.is_task:
        min_width = min(
            value_width, _MIN_TASK_WIDTH, max(_MIN_TEXT_WIDTH, total_width - _WIDTH_BESIDE_TASK)
        )
    max_width = value_width
    if column.title != "why" and not column.is_task:
        max_width = min(value_width, _MAX_COLUMN_WIDTH)
    return (
        max(min_width, min(title_width, _MIN_TEXT_WIDTH)),
        max(min_width, max_width, min(title_width, _MAX_COLUMN_WIDTH)),
    )
