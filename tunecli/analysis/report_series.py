"""Reads every metric of a trial as arrays, and downsamples and encodes them for the HTML report."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from tunecli.analysis.curves import is_drawable
from tunecli.analysis.query import Query
from tunecli.analysis.records import SchedulePhase, TrialRecord
from tunecli.analysis.results import ITERATION_KEY, ResultRow, list_metric_names, read_trial_results
from tunecli.model.keys import normalize_key
from tunecli.model.objectives import get_number

#: The result keys that can be the x axis of a curve, besides the key of `--at`.
AXIS_KEYS = (ITERATION_KEY, "timesteps_total", "time_total_s")
_MIN_POINTS_PER_CURVE = 16
_MAX_POINTS_PER_CURVE = 1000


class History(Struct):
    """Holds a trial's results as one array for each key. NaN marks a value that is not drawable."""

    axes: dict[str, np.ndarray]
    metrics: dict[str, np.ndarray]
    #: The latest value of each metric, which may be NaN or infinite.
    latest_values: dict[str, float] = {}


def read_history(trial: TrialRecord, query: Query) -> History:
    """Read every numeric result key of `trial`. The keys of `query` keep the query's spelling."""
    results = read_trial_results(trial)
    query_keys = [*query.metrics, query.progress_key]
    columns = {key: [get_number(result, key) for result in results] for key in query_keys}
    normalized_keys = set(map(normalize_key, query_keys))
    for key, values in _iterate_numeric_columns(results):
        if normalize_key(key) not in normalized_keys:
            columns[key] = values

    history = History({}, {})
    for key in dict.fromkeys([query.progress_key, *AXIS_KEYS]):
        array = _to_array(columns.get(key, [None] * len(results)))
        if key == ITERATION_KEY:
            array = np.where(np.isnan(array), np.arange(1, len(results) + 1), array)
        if not np.isnan(array).all():
            history.axes[key] = array
    user_metrics = list_metric_names([dict.fromkeys(columns, 0)])
    for key in dict.fromkeys([*query.metrics, *user_metrics]):
        latest_value = next((value for value in reversed(columns[key]) if value is not None), None)
        if latest_value is not None:
            history.metrics[key] = _to_array(columns[key])
            history.latest_values[key] = latest_value
    return history


def join_lineage(schedule: Sequence[SchedulePhase], histories: Mapping[str, History]) -> History:
    """Return the history of the model that PBT trained in the phases of `schedule`.

    `histories` has the history of each phase's trial, by id. A trial keeps its counters when it
    copies a checkpoint, so each phase's axes are shifted to continue from the previous phase.
    """
    parts = []
    axis_ends: dict[str, float] = {}
    for phase in schedule:
        history = histories[phase.trial]
        iterations = history.axes.get(ITERATION_KEY, np.empty(0))
        rows = np.flatnonzero((iterations >= phase.first) & (iterations <= phase.last))
        if not rows.size:
            continue
        axes = {}
        for key, values in history.axes.items():
            start = np.nanmax(values[: rows[0]], initial=0)
            axes[key] = values[rows] - start + axis_ends.get(key, 0)
            axis_ends[key] = np.nanmax(axes[key], initial=axis_ends.get(key, 0))
        parts.append(History(axes, {key: values[rows] for key, values in history.metrics.items()}))
    row_counts = [len(part.axes[ITERATION_KEY]) for part in parts]
    return History(
        _concatenate_columns([part.axes for part in parts], row_counts),
        _concatenate_columns([part.metrics for part in parts], row_counts),
    )


def encode_history(
    history: History, point_budget: int, reported_values: Mapping[str, float | None]
) -> dict[str, Any]:
    """Return `history` as JSON for `assets/series.js`, with about `point_budget` points in total.

    A downsampled curve keeps its first, last, lowest and highest points, and the point that has
    its metric's value in `reported_values`.

    Returns:
        `axes`, a list of `[key, values]`, and `metrics`, a list of `[key, values, rows, count]`.
        `values` is a float64 array in base64. `rows` is a uint32 array of each point's index in the
        axes' values, or "" if the metric has a point at every index. `count` is the number of
        points before downsampling.
    """
    point_count = point_budget // max(1, len(history.metrics))
    point_count = min(max(point_count, _MIN_POINTS_PER_CURVE), _MAX_POINTS_PER_CURVE)
    rows_by_metric = {
        key: _select_rows(values, point_count, reported_values.get(key))
        for key, values in history.metrics.items()
    }
    all_rows = np.unique(np.concatenate([np.empty(0, int), *rows_by_metric.values()]))
    metrics = []
    for key, rows in rows_by_metric.items():
        encoded_rows = ""
        if len(rows) < len(all_rows):
            encoded_rows = _encode_array(np.searchsorted(all_rows, rows), "<u4")
        values = history.metrics[key]
        count = int(np.count_nonzero(~np.isnan(values)))
        metrics.append([key, _encode_array(values[rows], "<f8"), encoded_rows, count])
    axes = [[key, _encode_array(values[all_rows], "<f8")] for key, values in history.axes.items()]
    return {"axes": axes, "metrics": metrics}


def _iterate_numeric_columns(
    results: Sequence[ResultRow], prefix: str = ""
) -> Iterator[tuple[str, list[Any]]]:
    """Yield each key path at which `results` have a number, and its number or None in each."""
    all_fields: ResultRow = {}
    for result in results:
        all_fields.update(result)
    if not prefix:
        all_fields.pop("config", None)
    for field in all_fields:
        values = [result.get(field) for result in results]
        types = set(map(type, values))
        if dict in types:
            nested_results = [value if type(value) is dict else {} for value in values]
            yield from _iterate_numeric_columns(nested_results, f"{prefix}{field}/")
        if types & {int, float}:
            numbers = [value if type(value) in (int, float) else None for value in values]
            yield f"{prefix}{field}", numbers


def _to_array(values: Sequence[float | None]) -> np.ndarray:
    return np.array([value if is_drawable(value) else np.nan for value in values], dtype=float)


def _concatenate_columns(
    parts: Sequence[Mapping[str, np.ndarray]], row_counts: Sequence[int]
) -> dict[str, np.ndarray]:
    columns = {}
    for key in dict.fromkeys(key for part in parts for key in part):
        arrays = [
            part.get(key, np.full(row_count, np.nan))
            for part, row_count in zip(parts, row_counts, strict=True)
        ]
        columns[key] = np.concatenate(arrays)
    return columns


def _select_rows(values: np.ndarray, point_count: int, reported_value: float | None) -> np.ndarray:
    rows = np.flatnonzero(~np.isnan(values))
    if len(rows) <= point_count:
        return rows
    points = values[rows]
    is_selected = np.zeros(len(rows), bool)
    is_selected[np.arange(point_count) * (len(rows) - 1) // (point_count - 1)] = True
    is_selected[[points.argmin(), points.argmax()]] = True
    if is_drawable(reported_value):
        is_selected[(points == reported_value).argmax()] = True
    return rows[is_selected]


def _encode_array(values: np.ndarray, dtype: str) -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode("ascii")
