"""Pools each config's normalised scores over the tasks."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from msgspec import Struct

from tunecli.analysis.groups import Group, aggregate_values
from tunecli.analysis.query import Aggregate
from tunecli.model.eligibility import Eligibility
from tunecli.model.objectives import Penalty, compute_mean
from tunecli.model.tasks import ScoreScale


class PooledConfig(Struct, eq=False):
    """Holds the runs of one config, or of one set of `--group-by` values, on all tasks."""

    experiment: str
    #: The settings that all its runs share, without the task keys.
    key: dict[str, Any]
    #: By task index, its runs on each task that it ran on.
    groups: dict[int, Group]
    #: By task index, each independent run's normalised score for the first metric. A task without
    #: any score is absent.
    scores: dict[int, list[float]]
    #: For each metric, the aggregate of the normalised scores. Higher is better.
    values: tuple[float | None, ...]
    missing_task_count: int

    @property
    def missing_count(self) -> int:
        """The number of its runs that have no value."""
        return sum(group.missing_count for group in self.groups.values())

    @property
    def eligibility(self) -> Eligibility:
        """The lowest eligibility that it has on any task."""
        return min(group.eligibility for group in self.groups.values())

    @property
    def penalty(self) -> Penalty:
        """Ranks it below the configs that cover more tasks or have fewer failed runs."""
        failed_count = sum(group.failed_count for group in self.groups.values())
        run_count = sum(len(group.members) for group in self.groups.values())
        return self.missing_task_count, failed_count / run_count


def pool_config(
    key: dict[str, Any],
    groups: dict[int, Group],
    scales: Sequence[Sequence[ScoreScale]],
    aggregate: Aggregate,
) -> PooledConfig:
    """Return one config's pooled scores.

    Args:
        key: The config's settings.
        groups: Its runs, by task index.
        scales: For each task, the scale of each metric.
        aggregate: How the scores are reduced to one value.
    """
    scores_by_metric = []
    for metric_index in range(len(scales[0])):
        scores_by_task = {}
        for task_index, group in groups.items():
            scale = scales[task_index][metric_index]
            values = group.get_values_by_seed(metric_index).values()
            scores = [score for score in map(scale.normalise_value, values) if score is not None]
            if scores:
                scores_by_task[task_index] = scores
        scores_by_metric.append(scores_by_task)
    return PooledConfig(
        experiment=next(iter(groups.values())).experiment,
        key=key,
        groups=groups,
        scores=scores_by_metric[0],
        values=tuple(
            _aggregate_tasks(list(scores.values()), aggregate) for scores in scores_by_metric
        ),
        missing_task_count=len(scales) - len(scores_by_metric[0]),
    )


def _aggregate_tasks(scores_by_task: list[list[float]], aggregate: Aggregate) -> float | None:
    """Return the mean or median of the tasks' means, or the interquartile mean of all runs."""
    if aggregate == "iqm":
        return aggregate_values(list(chain.from_iterable(scores_by_task)), aggregate)
    return aggregate_values([compute_mean(scores) or 0.0 for scores in scores_by_task], aggregate)
