"""Builds the HTML report's table columns, its parameter axes and their importance."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tunecli.analysis import tables
from tunecli.analysis.curves import is_drawable
from tunecli.analysis.importance import MIN_TRIAL_COUNT, compute_importances
from tunecli.analysis.ranking import NULL_TEXT, Ranking, replace_none
from tunecli.model.errors import TuneError
from tunecli.model.keys import flatten_dict
from tunecli.model.serialization import format_value

JsonObject = dict[str, Any]
#: By header, a column's value for each trial of the ranking. None is an empty table cell.
Columns = dict[str, list[Any]]

#: A numeric parameter with at most this many distinct values gets a categorical axis.
_MAX_NUMERIC_LEVELS = 6
#: The minimum ratio of a parameter's largest value to its smallest for a logarithmic axis.
_MIN_LOG_AXIS_RATIO = 30


def encode_cell(value: Any) -> Any:
    """Return the display text of `value`; for a drawable number, that text and the number."""
    if value is None:
        return ""
    if _is_drawable_number(value):
        return [format_value(value), value]
    return format_value(value)


def encode_table(table: tables.Table) -> JsonObject:
    """Return the `headers` and the `rows` of `table`, with each value passed to `encode_cell`."""
    headers, rows = table
    return {"headers": headers, "rows": [list(map(encode_cell, row)) for row in rows]}


def build_trial_columns(ranking: Ranking) -> tuple[Columns, list[str]]:
    """Return the columns of the trials table of `ranking`, and the headers of its parameters.

    A parameter whose values are dicts, as those of a nested `choice` are, is replaced by a column
    for each leaf. Otherwise every trial would be a category of its own.
    """
    headers, rows = tables.build_trials_table(ranking, ranking.trials, labels_early_stops=True)
    parameter_headers = {
        f"config/{name}" if f"config/{name}" in headers else name
        for name in tables.list_parameter_names(ranking)
    }
    columns: Columns = {}
    parameters: dict[str, None] = {}
    for index, header in enumerate(headers):
        values = [row[index] for row in rows]
        if header not in parameter_headers:
            columns[header] = values
            continue
        leaves = [{} if value is None else flatten_dict({header: value}) for value in values]
        for key in dict.fromkeys(key for trial_leaves in leaves for key in trial_leaves):
            columns[key] = [
                replace_none(trial_leaves[key]) if key in trial_leaves else None
                for trial_leaves in leaves
            ]
            parameters[key] = None
    return columns, list(parameters)


def build_parameter_axis(name: str, cells: Sequence[Any]) -> JsonObject | None:
    """Return the axis of the parameter `name`, whose column is `cells`, or None if it is constant.

    A numeric axis has `values` and `isLog`. A categorical axis has `levels`, and its `values` are
    indices into them.
    """
    values = [None if isinstance(cell, str) and cell == NULL_TEXT else cell for cell in cells]
    present_values = [value for value in values if value is not None]
    is_numeric = all(_is_drawable_number(value) for value in present_values)
    if is_numeric and len(set(present_values)) > _MAX_NUMERIC_LEVELS:
        return {"name": name, "values": values, "isLog": _needs_log_scale(present_values)}

    if is_numeric:
        labels = [format_value(value) for value in sorted(present_values)]
    else:
        labels = sorted(format_value(value) for value in present_values)
    if len(present_values) < len(values):
        labels.append(NULL_TEXT)
    indices_by_label = {label: index for index, label in enumerate(dict.fromkeys(labels))}
    if len(indices_by_label) < 2:
        return None
    indices = [indices_by_label[format_value(replace_none(value))] for value in values]
    return {"name": name, "values": indices, "levels": list(indices_by_label)}


def build_importance(axes: Sequence[JsonObject], scores: Sequence[float | None]) -> JsonObject:
    """Return the `fractions` of `axes` in predicting `scores`, or a `note` on why there are none.

    `scores` has a value for each trial, in the order of the axes' values.
    """
    scores_by_index = {index: score for index, score in enumerate(scores) if is_drawable(score)}
    if not axes or len(scores_by_index) < MIN_TRIAL_COUNT:
        return {
            "note": f"This needs {MIN_TRIAL_COUNT} trials with a value, and a varied parameter."
        }
    columns = []
    for axis in axes:
        values = [axis["values"][index] for index in scores_by_index]
        # Only ranks matter, so an absent parameter can be encoded as the lowest value.
        column = tuple(-math.inf if value is None else value for value in values)
        columns.append((axis["name"], column))
    return _fit_importance(tuple(columns), tuple(scores_by_index.values()))


@lru_cache(maxsize=1)  # Most updates of a served report leave the arguments unchanged.
def _fit_importance(
    columns: tuple[tuple[str, tuple[float, ...]], ...], scores: tuple[float, ...]
) -> JsonObject:
    try:
        importances = compute_importances(dict(columns), scores)
    except TuneError as error:  # scikit-learn is not installed.
        return {"note": str(error)}
    if not importances:
        return {"note": "In these trials, the parameters do not predict the metric."}
    return {"fractions": sorted(importances.items(), key=lambda item: -item[1])}


def _is_drawable_number(value: Any) -> bool:
    return type(value) in (int, float) and is_drawable(value)


def _needs_log_scale(values: list[float]) -> bool:
    """Return whether `values` are positive, span a wide range and cluster at its low end."""
    if min(values) <= 0 or max(values) / min(values) < _MIN_LOG_AXIS_RATIO:
        return False
    return bool(np.median(values) < max(values) / 4)
