"""How much training each group needed until its metric first reached a threshold."""

import math
from statistics import median
from typing import Any

from msgspec import Struct

from tunecli.analysis.groups import Group, group_by_seed
from tunecli.analysis.ranking import Ranking
from tunecli.analysis.records import TrialRecord
from tunecli.analysis.results import read_trial_results
from tunecli.analysis.tables import Table
from tunecli.model.keys import normalize_key
from tunecli.model.objectives import get_number
from tunecli.model.serialization import format_value
from tunecli.model.stopping import Threshold


class ThresholdTimes(Struct, frozen=True):
    """Holds when the independent runs of `group` first met `threshold`."""

    group: Group
    threshold: Threshold
    #: For each run, the value of the query's progress key, or None if it never met `threshold`.
    times: list[float | None]

    @property
    def reached_count(self) -> int:
        """The number of runs that met the threshold."""
        return sum(time is not None for time in self.times)

    @property
    def median_time(self) -> float | None:
        """The median over all runs, or None unless more than half of them met the threshold.

        The runs that never met it count as the slowest: omitting them would favour their group.
        """
        middle = median(math.inf if time is None else time for time in self.times)
        return None if middle == math.inf else middle


def measure_threshold_times(ranking: Ranking) -> list[ThresholdTimes]:
    """Return the times of each group of `ranking` or, without groups, of each trial.

    The threshold is `query.threshold`. Without it, groups use the stop rule on the metric that
    ended some run of their task, and the list is empty if there is none.
    """
    query = ranking.query
    if not query.modes or (query.threshold is None and not ranking.groups):
        return []
    measurements = []
    for task_ranking in ranking.split_by_task():
        threshold = _select_threshold(task_ranking)
        if threshold is None:
            continue
        for group in task_ranking.groups or task_ranking.build_point_groups():
            times = [
                _find_first_time(members[0].trial, threshold, query.progress_key)
                for members in group_by_seed(group.members).values()
            ]
            measurements.append(ThresholdTimes(group, threshold, times))
    return measurements


def build_threshold_table(ranking: Ranking) -> Table:
    """Return a table with a row for each item of `measure_threshold_times(ranking)`."""
    rows = [
        [
            ranking.format_group_label(measurement.group),
            format_value(str(measurement.threshold)),
            f"{measurement.reached_count} of {len(measurement.times)}",
            measurement.median_time,
        ]
        for measurement in measure_threshold_times(ranking)
    ]
    return ["group", "threshold", "reached", f"median {ranking.query.progress_key}"], rows


def build_threshold_json(ranking: Ranking) -> list[dict[str, Any]]:
    """Return a JSON object for each item of `measure_threshold_times(ranking)`."""
    return [
        {
            "experiment": measurement.group.experiment,
            "key": measurement.group.key,
            "threshold": measurement.threshold.limit,
            "unit": ranking.query.progress_key,
            "reached": measurement.reached_count,
            "median": measurement.median_time,
            "times": measurement.times,
        }
        for measurement in measure_threshold_times(ranking)
    ]


def _select_threshold(ranking: Ranking) -> Threshold | None:
    objective = ranking.query.objectives[0]
    is_minimised = objective.mode == "min"
    if ranking.query.threshold is not None:
        return Threshold(objective.metric, ranking.query.threshold, is_minimised)
    for scored_trial in ranking.trials:
        rule = scored_trial.trial.stop_threshold
        if rule is None or rule.below != is_minimised:
            continue
        if normalize_key(rule.key) == normalize_key(objective.metric):
            return rule
    return None


def _find_first_time(trial: TrialRecord, threshold: Threshold, progress_key: str) -> float | None:
    for result in read_trial_results(trial, [threshold.key, progress_key]):
        time = get_number(result, progress_key)
        if time is not None and threshold.is_met(result):
            return time
    return None
