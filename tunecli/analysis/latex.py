"""`--format latex`: a booktabs table that pdfLaTeX compiles with no other package."""

import math
import unicodedata
from collections.abc import Sequence
from typing import Any

from tunecli.analysis import tables
from tunecli.analysis.groups import Group
from tunecli.analysis.ranking import Ranking
from tunecli.analysis.statistics import compute_group_interval
from tunecli.model.serialization import format_value

_ESCAPES = {
    **{character: "\\" + character for character in "#$%&_{}"},
    # After `\\` or a rule, a bracket or star would be read as an argument.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "ł": r"\l{}",
    "\N{MICRO SIGN}": r"$\mu$",
    "\N{GREEK SMALL LETTER LAMDA}": r"$\lambda$",
}
#: The accent command for each combining character that the default font encoding has.
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
_GREEK_PREFIX = "GREEK SMALL LETTER "
#: With more tasks than this, the tasks are the rows and the configs are the columns.
_MAX_TASK_COLUMNS = 4
_DEFAULT_MAX_ROWS = 25
_DEFAULT_MAX_CONFIG_COLUMNS = 4

#: The rows of a table as LaTeX source, starting with the header.
type _Rows = list[list[str]]


def escape_latex(text: str) -> str:
    """Return ASCII source that typesets `text`. A character without a glyph becomes `U+XXXX`."""
    source = "".join(map(_escape_character, unicodedata.normalize("NFC", text)))
    return source.replace("--", "-{}-{}")  # Adjacent hyphens would be joined into a dash.


def render_latex_table(ranking: Ranking, max_config_count: int | None = None) -> str:
    """Return a `tabular` of the best `max_config_count` configs, groups or trials of `ranking`."""
    query = ranking.query
    row_count = max_config_count or _DEFAULT_MAX_ROWS
    caption = ", ".join(map(query.describe_metric, query.metrics))
    if ranking.has_multiple_tasks and query.modes:
        total_count = len(ranking.configs)
        is_transposed = len(ranking.tasks) > _MAX_TASK_COLUMNS
        if is_transposed:
            row_count = max_config_count or _DEFAULT_MAX_CONFIG_COLUMNS
        rows = _build_task_rows(ranking, row_count)
        if is_transposed:
            rows = [list(column) for column in zip(*rows, strict=True)]
            rows[0][0] = "task"
    elif ranking.groups:
        total_count = len(ranking.groups)
        rows = _build_group_rows(ranking, ranking.groups[:row_count])
    else:
        total_count = len(ranking.trials)
        headers, values = tables.build_trials_table(ranking, ranking.trials[:row_count])
        rows = [list(map(_format_field, row)) for row in (headers, *values)]
    lines = [rf"% Needs \usepackage{{booktabs}}. {escape_latex(format_value(caption))}"]
    if ranking.groups:
        lines.append(f"% Each value is the {query.aggregate} of the runs, with its 95% interval.")
    if total_count > row_count:
        lines.append(f"% The first {row_count} of {total_count}; --top sets how many.")
    header, *body = [" & ".join(row) + r" \\" for row in rows]
    alignment = "l" + "r" * (len(rows[0]) - 1)
    lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _build_group_rows(ranking: Ranking, groups: Sequence[Group]) -> _Rows:
    headers = ["config", "n", "missing", *ranking.query.metrics]
    rows = [list(map(_format_field, headers))]
    for group in groups:
        interval = compute_group_interval(group, ranking.query.aggregate)
        labels = [ranking.format_group_label(group), len(group.valid_values), group.missing_count]
        row = list(map(_format_field, labels))
        row.append(_format_estimate(group.values[0], interval, group is ranking.best_group))
        rows.append(row + list(map(_format_field, group.values[1:])))
    return rows


def _build_task_rows(ranking: Ranking, config_count: int) -> _Rows:
    """Return a row for each config, with a column for each task and for the pooled score."""
    from tunecli.analysis.task_statistics import estimate_configs

    aggregate = ranking.query.aggregate
    configs = ranking.configs[:config_count]
    task_names = [_format_task_name(task) for task in ranking.tasks]
    rows = [list(map(_format_field, ["config", *task_names, f"normalised {aggregate}"]))]
    best_trials = [
        task.best_group.members[0] if task.best_group else task.best_trial for task in ranking.tasks
    ]
    for config, estimates in zip(configs, estimate_configs(configs), strict=True):
        row = [_format_field(ranking.format_group_label_with_missing(config))]
        for task_index, best_trial in enumerate(best_trials):
            group = config.groups.get(task_index)
            if group is None:
                row.append(_format_estimate(None, None, False))
                continue
            interval = compute_group_interval(group, aggregate)
            row.append(_format_estimate(group.values[0], interval, best_trial in group.members))
        interval = estimates[aggregate].ci95 if estimates else None
        is_best = config is ranking.best_config and not config.missing_task_count
        rows.append([*row, _format_estimate(config.values[0], interval, is_best)])
    return rows


def _format_task_name(task: Ranking) -> str:
    """A string such as `CartPole-v1` names the task by itself, but a number needs its key."""
    if all(isinstance(value, str) for value in task.task.values()):
        return ", ".join(task.task.values())
    return task.task_label


def _format_estimate(
    value: float | None, interval: tuple[float, float] | None, is_best: bool
) -> str:
    """Round `value` and `interval` to the second significant digit of the interval's width."""
    if value is None:
        return "--"
    decimal_count = None
    if interval is not None and 0 < interval[1] - interval[0] < math.inf:
        decimal_count = max(0, 1 - math.floor(math.log10(interval[1] - interval[0])))
    text = _format_number(value, decimal_count)
    if is_best:
        text = rf"\mathbf{{{text}}}"
    if interval is None or not all(map(math.isfinite, interval)):
        return f"${text}$"
    low, high = (_format_number(bound, decimal_count) for bound in interval)
    return rf"${text}$ {{\scriptsize $[{low}, {high}]$}}"


def _format_number(number: float, decimal_count: int | None = None) -> str:
    """Return `number` as source for math mode."""
    if math.isnan(number):
        return r"\mathrm{NaN}"
    if math.isinf(number):
        return r"\infty" if number > 0 else r"-\infty"
    if decimal_count is not None and decimal_count <= 6 and abs(number) < 1e7:
        return f"{number:z.{decimal_count}f}"
    mantissa, _, exponent = format_value(number).partition("e")
    if exponent:
        return rf"{mantissa} \times 10^{{{int(exponent)}}}"
    return mantissa


def _format_field(value: Any) -> str:
    if value is None:
        return ""
    if type(value) is float:
        return f"${_format_number(value)}$"
    return escape_latex(format_value(value))


def _escape_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character.isascii() and character.isprintable():
        return character
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
    name = unicodedata.name(character, "").removeprefix(_GREEK_PREFIX)
    if "\N{GREEK SMALL LETTER ALPHA}" <= character <= "ω" and name not in (
        "OMICRON",
        "FINAL SIGMA",
    ):
        return f"$\\{name.lower()}$"
    return f"{{[}}U+{ord(character):04X}{{]}}"
