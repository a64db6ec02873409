"""Renders learning curves and histograms as text."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import plotext
from msgspec import Struct

from tunecli.analysis.curves import (
    Band,
    Curve,
    compute_band,
    is_drawable,
    read_curve,
    read_group_curves,
)
from tunecli.analysis.ranking import Group, Ranking
from tunecli.analysis.statistics import compute_bin_edges
from tunecli.model.serialization import format_value

_COLOURS = ("blue+", "orange+", "green+", "red+", "magenta+", "cyan+", "gray+", "orange")
#: These distinguish the curves if the terminal has no colour or no Unicode.
_SYMBOLS = "*o+x#@%="
_ASCII_TRANSLATION = str.maketrans("─│┌┐└┘┤├┬┴┼█", "-|+++++++++#")
_CURVE_PLOT_HEIGHT = 18
_HISTOGRAM_HEIGHT = 8
_MIN_PLOT_WIDTH = 20
_COLUMNS_PER_X_INTERVAL = 18
_Y_INTERVAL_COUNT = 4
_MIN_TICK_DIGITS = 3
_MAX_TICK_DIGITS = 9

#: A legend label and the points to draw.
_Series = tuple[str, Curve | Band]


class TerminalCapabilities(Struct, frozen=True):
    """Describes the output stream: its width in columns, and its colour and Unicode support."""

    width: int
    colour: bool
    unicode: bool


def render_plots(
    ranking: Ranking, terminal: TerminalCapabilities, max_series_count: int | None
) -> Iterator[str]:
    """Yield a learning-curve plot for each metric of `ranking`, then a histogram for each group.

    The plots fit `terminal`. They show the first `max_series_count` groups or, without groups,
    trials, but never more than there are colours.
    """
    if ranking.has_multiple_tasks:
        for task in ranking.tasks:
            for plot in render_plots(task, terminal, max_series_count):
                yield f"{task.task_label}: {plot}"
        return
    query = ranking.query
    series_count = min(max_series_count or len(_COLOURS), len(_COLOURS))
    groups = [group for group in ranking.groups if group.valid_members][:series_count]
    for metric in query.metrics:
        title = f"{metric} by {query.progress_key}"
        if groups:
            series = _read_group_series(ranking, groups, metric, terminal.width)
            title = f"mean {title}"
            if len(series) < len(ranking.groups):
                title += f" ({len(series)} of {len(ranking.groups)} groups)"
        else:
            series = _read_trial_series(ranking, series_count, metric, terminal.width)
            if len(series) < len(ranking.trials):
                title += f" ({len(series)} of {len(ranking.trials)} trials)"
        non_empty_series = [(label, curve) for label, curve in series if curve.x]
        yield _render_curves(format_value(title), non_empty_series, terminal)
    if groups:
        yield from _render_histograms(ranking, groups, terminal)


def _read_group_series(
    ranking: Ranking, groups: list[Group], metric: str, width: int
) -> list[_Series]:
    series: list[_Series] = []
    for group in groups:
        curves = read_group_curves(group, metric, ranking.query)
        series.append((ranking.format_group_label(group), compute_band(curves, 2 * width)))
    return series


def _read_trial_series(
    ranking: Ranking, trial_count: int, metric: str, width: int
) -> list[_Series]:
    series: list[_Series] = []
    for scored_trial in ranking.trials[:trial_count]:
        curve = read_curve(scored_trial.trial, metric, ranking.query.progress_key)
        # The legend's symbol and a space take three columns.
        label = ranking.format_trial_legend(scored_trial.trial)[: width - 3]
        series.append((label, curve.smooth(ranking.query.smoothing).downsample(4 * width)))
    return series


def _render_curves(title: str, series: list[_Series], terminal: TerminalCapabilities) -> str:
    if not series:
        return f"{title}: no finite values to draw"
    figure = _reset_figure(terminal, _CURVE_PLOT_HEIGHT)
    all_x = [x for _, curve in series for x in curve.x]
    all_y = [y for _, curve in series for y in curve.y]
    scale_x = _configure_axis(figure, "x", all_x, terminal.width // _COLUMNS_PER_X_INTERVAL)
    scale_y = _configure_axis(figure, "y", all_y, _Y_INTERVAL_COUNT)
    # Braille has a higher resolution, but only colour can distinguish two braille curves.
    can_use_braille = terminal.unicode and (terminal.colour or len(series) == 1)
    legend: list[str] = []
    for index in reversed(range(len(series))):  # The best series is drawn last, so it is on top.
        label, curve = series[index]
        point_style = _SYMBOLS[index]
        legend_symbol = _SYMBOLS[index]
        if can_use_braille and len(curve.x) > 1:
            point_style = "braille"
            legend_symbol = "⣿"
        marker = plotext.marker(point_style, pixel=_make_pixel(index))
        figure.draw(figure.signal(scale_x(curve.x), scale_y(curve.y), marker=marker).lines())
        legend.insert(0, f"{_colour_text(legend_symbol * 2, index, terminal)} {label}")
    return "\n".join([title, _render_figure(figure, terminal), *legend])


def _render_histograms(
    ranking: Ranking, groups: list[Group], terminal: TerminalCapabilities
) -> Iterator[str]:
    """Yield a histogram for each of `groups`. All have the same bins and the same y axis."""
    samples = [list(filter(is_drawable, group.valid_values)) for group in groups]
    all_values = [value for sample in samples for value in sample]
    edges = compute_bin_edges(all_values, terminal.width // 4)
    histograms = [np.histogram(sample, edges)[0].tolist() for sample in samples]
    max_count = max(1, *(max(counts) for counts in histograms))
    metric_label = format_value(ranking.query.describe_metric(ranking.query.metrics[0]))
    for index, (group, counts) in enumerate(zip(groups, histograms, strict=True)):
        figure = _reset_figure(terminal, _HISTOGRAM_HEIGHT)
        marker = plotext.marker("█", pixel=_make_pixel(index))
        scale_x = _configure_axis(figure, "x", edges, terminal.width // _COLUMNS_PER_X_INTERVAL)
        for (left, right), count in zip(pairwise(scale_x(edges)), counts, strict=True):
            if count:
                gap = (right - left) / 6
                figure.draw(figure.rectangle((left + gap, right - gap), (0, count), marker=marker))
        figure.ruler("y").lim(0, max_count).ticks([0, max_count], ["0", str(max_count)])
        group_label = ranking.format_group_label(group)
        title = f"{group_label}: histogram of {metric_label}, n={len(group.valid_values)}"
        yield f"{title}\n{_render_figure(figure, terminal)}"


def _configure_axis(
    figure: Any, axis_name: str, values: list[float], interval_count: int
) -> Callable[[list[float]], list[float]]:
    """Label the axis `axis_name` for `values`, and return the function that scales them to it.

    plotext only receives coordinates from 0 to 1, because a very wide or very narrow range can
    abort the process in its C++ kernel.
    """
    minimum = min(values)
    span = max(values) - minimum

    def scale_values(points: list[float]) -> list[float]:
        if not span:
            return [0.5] * len(points)
        return [(point - minimum) / span for point in points]

    divisor = max(1, interval_count)
    ticks = [minimum + span * index / divisor for index in range(divisor + 1)]
    if span >= interval_count and minimum.is_integer() and span.is_integer():
        ticks = [round(tick) for tick in ticks]
    ticks = list(dict.fromkeys(ticks))
    figure.ruler(axis_name).lim(0, 1).ticks(scale_values(ticks), _format_ticks(ticks))
    return scale_values


def _format_ticks(ticks: list[float]) -> list[str]:
    """Format `ticks` with enough significant digits to distinguish them."""
    digit_count = _MAX_TICK_DIGITS
    for candidate in range(_MIN_TICK_DIGITS, _MAX_TICK_DIGITS):
        if len({f"{tick:.{candidate}g}" for tick in ticks}) == len(ticks):
            digit_count = candidate
            break
    if all(isinstance(tick, int) for tick in ticks):
        digit_count += 2  # This shows 10000 instead of 1e+04.
    return [f"{tick:.{digit_count}g}" for tick in ticks]


def _make_pixel(series_index: int) -> Any:
    return plotext.pixel(foreground=_COLOURS[series_index])


def _colour_text(text: str, series_index: int, terminal: TerminalCapabilities) -> str:
    if not terminal.colour:
        return text
    return str(plotext.colorize(text, _make_pixel(series_index)).string())


def _reset_figure(terminal: TerminalCapabilities, height: int) -> Any:
    """Clear and resize plotext's global figure, and return it."""
    plotext.terminal.limit(False, False)
    figure = plotext.figure
    figure.clear()
    return figure.theme("colorless").plot_size(max(_MIN_PLOT_WIDTH, terminal.width), height)


def _render_figure(figure: Any, terminal: TerminalCapabilities) -> str:
    text = figure.build().string(colorless=not terminal.colour)
    text = re.sub(r" +\n", "\n", text).rstrip()
    if not terminal.unicode:
        text = text.translate(_ASCII_TRANSLATION)
    return str(text)
