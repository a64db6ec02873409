"""`--figure`: learning curves, distributions and performance profiles, drawn with matplotlib."""

import io
import math
import os
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunecli.analysis import task_statistics
from tunecli.analysis.curves import compute_band, is_drawable, read_group_curves
from tunecli.analysis.groups import Group
from tunecli.analysis.pooling import PooledConfig
from tunecli.analysis.query import AGGREGATES, Query
from tunecli.analysis.ranking import Ranking
from tunecli.model.errors import TuneError, import_extra
from tunecli.model.serialization import format_value

_FORMATS = ("pdf", "svg", "png")
#: Okabe and Ito's palette, which is distinguishable with any colour vision deficiency.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_LINE_STYLES = ("-", "--", "-.", ":")
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A user's `$` is text.
    "text.usetex": False,
    "pdf.fonttype": 42,  # Many publishers reject the default Type 3 fonts.
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "savefig.dpi": 200,
}
_PANEL_WIDTH_INCHES = 3.1
_PANEL_HEIGHT_INCHES = 2.2
_MAX_CURVE_POINTS = 400
_MAX_TITLE_LENGTH = 36
_MAX_AXIS_LABEL_LENGTH = 28
_MAX_LABEL_LENGTH = 80
#: A box plot of fewer runs than this is misleading, so only the runs are drawn.
_MIN_RUNS_FOR_BOX = 5


def get_figure_format(path: str) -> str:
    """Return the format that the suffix of `path` names. Raise TuneError if it is unavailable."""
    suffix = os.path.splitext(path)[1].removeprefix(".").lower()
    if suffix not in _FORMATS:
        raise TuneError(f"The figure {path!r} must end in .pdf, .svg or .png.")
    import_extra("matplotlib", "report", "--figure")
    return suffix


def write_figure(ranking: Ranking, path: str, max_config_count: int | None = None) -> None:
    """Draw the best `max_config_count` configs of `ranking`, at most eight, to the file `path`."""
    figure_format = get_figure_format(path)
    if not ranking.query.modes:
        raise TuneError("--figure needs a direction: add --mode max or --mode min.")
    configs = [config for config in ranking.configs if config.scores]
    if not configs:
        label = ranking.query.describe_metric(ranking.query.metrics[0])
        raise TuneError(f"No trial has a value for {label}, so there is no figure to draw.")
    from matplotlib import rc_context

    # Rendered in memory, so that a failure cannot truncate an existing file.
    content = io.BytesIO()
    with rc_context(_STYLE):
        figure = _build_figure(ranking, configs[:max_config_count][: len(_COLOURS)])
        figure.savefig(content, format=figure_format)
    try:
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        with open(path, "wb") as file:
            file.write(content.getvalue())
    except OSError as error:
        raise TuneError(f"Cannot write the figure {path}: {error.strerror}") from None


def _build_figure(ranking: Ranking, configs: list[PooledConfig]) -> Any:
    from matplotlib.figure import Figure

    tasks = ranking.split_by_task()
    has_groups = bool(ranking.groups)
    # Each task has two adjacent panels. Many tasks are laid out in several such pairs of columns.
    column_count = 2 * math.ceil(math.sqrt(len(tasks) / 4))
    has_pooled_panels = has_groups or ranking.has_multiple_tasks
    task_row_count = math.ceil(2 * len(tasks) / column_count)
    row_count = task_row_count + has_pooled_panels
    labels = [
        f"{index + 1}: {_shorten_text(ranking.format_group_label_with_missing(config))}"
        for index, config in enumerate(configs)
    ]
    width = _PANEL_WIDTH_INCHES * column_count
    legend_column_count = max(1, min(4, int(width * 14) // (max(map(len, labels)) + 8)))
    legend_height = 0.4 + 0.17 * math.ceil(len(labels) / legend_column_count)
    size = (width, _PANEL_HEIGHT_INCHES * row_count + legend_height)
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.add_gridspec(row_count, column_count)

    for task_index, task in enumerate(tasks):
        groups = {
            index: config.groups[task_index]
            for index, config in enumerate(configs)
            if task_index in config.groups
        }
        curve_axes = figure.add_subplot(grid[2 * task_index])
        distribution_axes = figure.add_subplot(grid[2 * task_index + 1])
        _draw_curves(curve_axes, groups, ranking.query)
        _draw_distributions(distribution_axes, groups, ranking.query, len(configs))
        for axes in (curve_axes, distribution_axes):
            axes.set_title(textwrap.fill(_shorten_text(task.task_label), _MAX_TITLE_LENGTH))
    if has_pooled_panels:
        middle = column_count // 2
        _draw_profiles(figure.add_subplot(grid[task_row_count, :middle]), configs)
        _draw_aggregates(figure.add_subplot(grid[task_row_count, middle:]), configs)
    _add_legend(figure, ranking, labels, legend_column_count)
    return figure


def _add_legend(figure: Any, ranking: Ranking, labels: list[str], column_count: int) -> None:
    from matplotlib.lines import Line2D

    notes = []
    if len(labels) < len(ranking.configs):
        notes.append(f"The best {len(labels)} of {len(ranking.configs)} configs.")
    if ranking.groups:
        notes.append("Curves are means; bands and bars are 95% intervals.")
    if ranking.query.smoothing > 1:
        notes.append(f"Smoothed over {ranking.query.smoothing} results.")
    handles = [Line2D([], [], **_get_line_style(index)) for index in range(len(labels))]
    figure.legend(
        handles,
        labels,
        loc="outside upper center",
        ncols=column_count,
        frameon=False,
        title=" ".join(notes),
        title_fontsize=7,
    )


def _draw_curves(axes: Any, groups: dict[int, Group], query: Query) -> None:
    metric = query.metrics[0]
    for index, group in reversed(groups.items()):  # The best is drawn last, so it is on top.
        band = compute_band(read_group_curves(group, metric, query), _MAX_CURVE_POINTS)
        marker = "o" if len(band.x) == 1 else None
        axes.plot(band.x, band.y, marker=marker, **_get_line_style(index))
        axes.fill_between(band.x, band.low, band.high, color=_COLOURS[index], alpha=0.18, lw=0)
    axes.set_xlabel(_shorten_text(query.progress_key))
    axes.set_ylabel(textwrap.fill(_shorten_text(metric), _MAX_AXIS_LABEL_LENGTH))


def _draw_distributions(
    axes: Any, groups: dict[int, Group], query: Query, config_count: int
) -> None:
    rng = np.random.default_rng(0)
    for index, group in groups.items():
        values = list(filter(is_drawable, group.valid_values))
        if len(values) >= _MIN_RUNS_FOR_BOX:
            style = {"color": _COLOURS[index]}
            axes.boxplot(
                [values],
                positions=[index + 1],
                widths=0.6,
                showfliers=False,
                showcaps=False,
                manage_ticks=False,
                boxprops=style,
                whiskerprops=style,
                medianprops=style,
            )
        offsets = rng.uniform(-0.18, 0.18, len(values)) * (len(values) > 1)
        axes.scatter(index + 1 + offsets, values, s=10, color=_COLOURS[index], alpha=0.7, lw=0)
    axes.set_xlim(0.4, config_count + 0.6)
    axes.set_xticks(range(1, config_count + 1))
    axes.set_xlabel("config")
    label = _shorten_text(query.describe_metric(query.metrics[0]))
    axes.set_ylabel(textwrap.fill(label, _MAX_AXIS_LABEL_LENGTH))


def _draw_profiles(axes: Any, configs: Sequence[PooledConfig]) -> None:
    thresholds = task_statistics.PROFILE_THRESHOLDS
    for index, config in enumerate(configs):
        estimates = task_statistics.estimate_config_profile(config)
        axes.plot(thresholds, [estimate.value for estimate in estimates], **_get_line_style(index))
        intervals = [estimate.ci95 for estimate in estimates if estimate.ci95]
        if intervals:
            low, high = zip(*intervals, strict=True)
            axes.fill_between(thresholds, low, high, color=_COLOURS[index], alpha=0.18, lw=0)
    axes.set_title("Performance profiles")
    axes.set_xlabel("normalised score")
    axes.set_ylabel("fraction of runs above it")


def _draw_aggregates(axes: Any, configs: Sequence[PooledConfig]) -> None:
    # With one task, the median of the tasks' means is the mean.
    has_several_tasks = any(len(config.scores) > 1 for config in configs)
    names = [name for name in AGGREGATES if has_several_tasks or name != "median"]
    for index, estimates in enumerate(task_statistics.estimate_configs(configs)):
        offset = 0.7 * ((index + 0.5) / len(configs) - 0.5)
        for position, name in enumerate(names):
            estimate = estimates[name]
            axes.plot(position + offset, estimate.value, "o", ms=3.5, color=_COLOURS[index])
            if estimate.ci95:
                axes.vlines(position + offset, *estimate.ci95, color=_COLOURS[index])
    axes.set_xticks(range(len(names)), ["IQM" if name == "iqm" else name for name in names])
    axes.grid(False, axis="x")
    axes.set_title("Aggregates")
    axes.set_ylabel("normalised score")


def _get_line_style(index: int) -> dict[str, Any]:
    line_style = _LINE_STYLES[index % len(_LINE_STYLES)]
    return {"color": _COLOURS[index], "linestyle": line_style, "linewidth": 1.3}


def _shorten_text(text: str) -> str:
    text = format_value(text) if text else text
    if len(text) > _MAX_LABEL_LENGTH:
        return text[: _MAX_LABEL_LENGTH - 1] + "…"
    return text
