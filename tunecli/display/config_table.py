"""The status table's view by config, for experiments with repeats. This imports no rich."""

import math
from heapq import nsmallest
from itertools import chain, zip_longest

from tunecli.display.status_table import Column, StatusTable
from tunecli.model import leaderboard
from tunecli.model.objectives import compute_mean, is_number
from tunecli.model.stopping import compute_standard_deviation
from tunecli.model.trial import Status, Trial


def select_points(table: StatusTable, limit: int) -> list[list[Trial]]:
    """Return the repeats of at most `limit` points of `table`: each task's best, task by task."""
    objective = table.state.objectives[0]

    def get_sort_key(repeats: list[Trial]) -> tuple[bool, float, float]:
        has_value, score = objective.rank(compute_mean(leaderboard.get_repeat_values(repeats)))
        return not has_value, leaderboard.compute_failure_fraction(repeats), -score

    rankings = [nsmallest(limit, points, get_sort_key) for points in table.points_by_task.values()]
    interleaved = [repeats for repeats in chain(*zip_longest(*rankings)) if repeats]
    selected_indices = {repeats[0].index for repeats in interleaved[:limit]}
    return [repeats for repeats in chain(*rankings) if repeats[0].index in selected_indices]


def build_config_columns(table: StatusTable, points: list[list[Trial]]) -> list[Column]:
    """Return the parameters, progress and mean of each of `points`, which belong to `table`."""
    state = table.state
    ended_counts = []
    failed_counts = []
    deviations = []
    for repeats in points:
        ended_count = sum(trial.status is Status.TERMINATED for trial in repeats)
        ended_counts.append(f"{ended_count}/{state.repeats_per_point}")
        failed_count = round(leaderboard.compute_failure_fraction(repeats) * len(repeats))
        failed_counts.append(failed_count or None)
        deviations.append(_compute_sample_deviation(repeats))
    columns = [
        *table.build_parameter_columns([repeats[0] for repeats in points]),
        Column("done", ended_counts, drop_priority=0, is_numeric=True),
        Column("failed", failed_counts, drop_priority=1, is_numeric=True),
    ]
    for index, objective in enumerate(state.objectives):
        means = [compute_mean(leaderboard.get_repeat_values(repeats, index)) for repeats in points]
        columns.append(Column(f"mean {objective.metric}", means, drop_priority=1, is_numeric=True))
        if index == 0:
            columns.append(Column("std", deviations, drop_priority=3, is_numeric=True))
    return [column for column in columns if any(value is not None for value in column.values)]


def _compute_sample_deviation(repeats: list[Trial]) -> float | None:
    all_values = leaderboard.get_repeat_values(repeats)
    values = [value for value in all_values if value is not None and is_number(value)]
    if len(values) < 2:
        return None
    return compute_standard_deviation(values) * math.sqrt(len(values) / (len(values) - 1))
