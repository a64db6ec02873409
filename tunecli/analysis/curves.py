"""Builds the learning curve of a trial, and the mean curve of a group."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeGuard

from msgspec import Struct

from tunecli.analysis.groups import Group
from tunecli.analysis.query import Query, has_final_value
from tunecli.analysis.records import TrialRecord
from tunecli.analysis.results import ITERATION_KEY, ResultRow, read_trial_results
from tunecli.model.objectives import compute_mean, get_number

#: The square of a larger value can overflow, and a diverged loss can be that large.
_MAX_DRAWABLE_MAGNITUDE = 1e150
#: The characters of a sparkline, lowest first.
_UNICODE_LEVELS = "▁▂▃▄▅▆▇█"
_ASCII_LEVELS = "_.-:=+*#"
_CONSTANT_LEVEL_INDEX = 3


class Curve(Struct, frozen=True):
    """Holds the points of a learning curve."""

    x: list[float]
    y: list[float]

    def smooth(self, window: int) -> Curve:
        """Return the curve in which each value is the mean of the latest `window` values."""
        if window <= 1:
            return self
        import pandas as pd

        means = pd.Series(self.y, dtype=float).rolling(window, min_periods=1).mean()
        return Curve(self.x, means.tolist())

    def downsample(self, max_point_count: int) -> Curve:
        """Return at most `max_point_count` evenly spaced points, including the first and last."""
        if len(self.x) <= max_point_count:
            return self
        last_index = len(self.x) - 1
        indices = [
            round(step * last_index / (max_point_count - 1)) for step in range(max_point_count)
        ]
        return Curve([self.x[index] for index in indices], [self.y[index] for index in indices])


class Band(Struct, frozen=True):
    """Holds the mean of several curves."""

    x: list[float]
    #: The mean at each `x`.
    y: list[float]
    #: The bounds of the mean's 95% confidence interval at each `x`.
    low: list[float]
    high: list[float]
    #: The number of curves whose range includes each `x`.
    n: list[int]


def is_drawable(value: float | None) -> TypeGuard[float]:
    """Return whether `value` is finite and small enough to be squared."""
    return value is not None and abs(value) < _MAX_DRAWABLE_MAGNITUDE


def read_curve(trial: TrialRecord, metric: str, progress_key: str) -> Curve:
    """Read the results of `trial` and return the curve of `metric` against `progress_key`."""
    results = read_trial_results(trial, [metric, progress_key])
    return build_curve(results, metric, progress_key)


def read_group_curves(group: Group, metric: str, query: Query) -> list[Curve]:
    """Return the curve of `metric` for each independent run of `group`, smoothed as in `query`.

    A run that stopped at its goal keeps its last value to the end. Otherwise the group's mean
    would fall as its best runs stop.
    """
    trials = [member.trial for member in group.independent_members]
    curves = [read_curve(trial, metric, query.progress_key) for trial in trials]
    end = max((curve.x[-1] for curve in curves if curve.x), default=0)
    for trial, curve in zip(trials, curves, strict=True):
        if curve.x and curve.x[-1] < end and has_final_value(trial, query):
            curve.x.append(end)
            curve.y.append(curve.y[-1])
    return [curve.smooth(query.smoothing) for curve in curves]


def build_curve(
    results: Sequence[ResultRow], metric: str, progress_key: str = ITERATION_KEY
) -> Curve:
    """Return the drawable points of `metric` against `progress_key` in `results`.

    A result without `training_iteration` is numbered by its position, from 1.
    """
    curve = Curve([], [])
    for position, result in enumerate(results, 1):
        x = get_number(result, progress_key)
        y = get_number(result, metric)
        if x is None and progress_key == ITERATION_KEY:
            x = position
        if is_drawable(x) and is_drawable(y):
            curve.x.append(x)
            curve.y.append(float(y))
    return curve


def compute_band(curves: Sequence[Curve], max_point_count: int) -> Band:
    """Return the mean of `curves` and its confidence interval at up to `max_point_count` points.

    Trials report at different x values, so each curve is interpolated, but never extrapolated.
    """
    import numpy as np

    from tunecli.analysis.statistics import compute_confidence_margin

    curves = [curve for curve in curves if curve.x]
    if not curves:
        return Band([], [], [], [], [])
    all_x = sorted({x for curve in curves for x in curve.x})
    grid = Curve(all_x, all_x).downsample(max_point_count).x
    interpolated_curves = []
    for curve in curves:
        sorted_points = sorted(zip(curve.x, curve.y, strict=True))
        x, y = np.array(sorted_points).T
        interpolated_curves.append(np.interp(grid, x, y, left=np.nan, right=np.nan))
    values = np.ma.masked_invalid(interpolated_curves)
    with np.errstate(all="ignore"):
        means = values.mean(axis=0).filled(np.nan)
        counts = values.count(axis=0)
        deviations = values.std(axis=0, ddof=1).filled(0)
        margins = np.nan_to_num(compute_confidence_margin(deviations, counts))
    return Band(
        x=grid,
        y=means.tolist(),
        low=(means - margins).tolist(),
        high=(means + margins).tolist(),
        n=counts.tolist(),
    )


def render_sparkline(values: Sequence[float], width: int, use_unicode: bool) -> str:
    """Return the finite `values` as a line of at most `width` characters, scaled to their range.

    Adjacent values are averaged to fit. If `use_unicode` is false, the line is ASCII.
    """
    bin_count = min(width, len(values))
    bin_ends = [len(values) * step // bin_count for step in range(1, bin_count + 1)]
    means = [compute_mean(values[start:end]) or 0.0 for start, end in pairwise([0, *bin_ends])]
    minimum = min(means, default=0.0)
    span = max(means, default=0.0) - minimum
    levels = _UNICODE_LEVELS if use_unicode else _ASCII_LEVELS
    if not span:
        return levels[_CONSTANT_LEVEL_INDEX] * bin_count
    indices = [round((mean - minimum) / span * (len(levels) - 1)) for mean in means]
    return "".join(levels[index] for index in indices)
