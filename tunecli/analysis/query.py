"""Defines how a trial's results are reduced to one value for each metric."""

import math
import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from tunecli.analysis.records import TrialRecord
from tunecli.analysis.results import ITERATION_KEY, ResultRow, read_trial_results
from tunecli.model.errors import TuneError
from tunecli.model.keys import normalize_key
from tunecli.model.objectives import (
    Mode,
    Objective,
    compute_mean,
    get_number,
    has_non_numeric_value,
)
from tunecli.model.objectives import is_number as is_number
from tunecli.model.trial import Status

#: How repeats and tasks are pooled. `iqm` is the interquartile mean.
Aggregate = Literal["mean", "median", "iqm"]
AGGREGATES: tuple[Aggregate, ...] = ("mean", "median", "iqm")

_SCOPE_ALIASES = {"last": "last", "best": "best", "all": "best", "mean": "mean", "avg": "mean"}
#: The result keys that measure how long a trial has trained.
_LENGTH_KEY = re.compile(
    r"(^|[^a-z])(epochs?|(time)?steps?|iter(ation)?s?|episodes|rounds?|batches|samples|tokens|"
    r"updates|frames|time)($|[^a-z])",
    re.IGNORECASE,
)
_WINDOW_SCOPE = re.compile(r"last-(?P<window>[1-9]\d{0,8})(-avg)?")


class TrainingPoint(Struct, frozen=True):
    """Identifies the point in training at which the result key `key` reaches `limit`."""

    key: str
    limit: float

    def __str__(self) -> str:
        return f"{self.key}={self.limit:.12g}"


def parse_training_point(text: str) -> TrainingPoint:
    """Parse the `--at` value `text`: an iteration such as `200`, or `timesteps_total=1e7`."""
    key, _, limit_text = text.rpartition("=")
    try:
        limit = float(limit_text)
    except ValueError:
        limit = math.nan
    if not math.isfinite(limit):
        raise TuneError(
            f"Cannot parse --at {text!r}. Pass an iteration, as in --at 200, or a key and a "
            "number, as in --at timesteps_total=1e7."
        )
    return TrainingPoint(key.strip() or ITERATION_KEY, limit)


def parse_scope(text: str) -> tuple[str, int | None]:
    """Return `Query.scope` and `Query.window` for `text`, such as `best` or `last-10`."""
    if text.lower() in _SCOPE_ALIASES:
        return _SCOPE_ALIASES[text.lower()], None
    match = _WINDOW_SCOPE.fullmatch(text.lower())
    if match is None:
        raise TuneError(
            f"scope is {text!r}, but must be one of: last, best, mean, or last-K, as in last-10."
        )
    return "mean", int(match["window"])


class Query(Struct, frozen=True):
    """Specifies the metrics to compare, their modes, and which of a trial's results count."""

    metrics: tuple[str, ...] = ()
    #: One mode for each metric, or empty. A mode is never guessed.
    modes: tuple[Mode, ...] = ()
    #: `last`, `best` or `mean`.
    scope: str = "last"
    #: If set, results after the first one that reaches this point are ignored.
    at: TrainingPoint | None = None
    #: For the scope `mean`, the number of latest values to average. None means all.
    window: int | None = None
    aggregate: Aggregate = "mean"
    #: Curves show the mean of this many latest values. It does not affect the ranking.
    smoothing: int = 1
    #: The value of the first metric for which the time to reach it is reported.
    threshold: float | None = None
    #: The config keys that define tasks. None means those that the experiments recorded.
    task_keys: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.scope == "best" and not self.modes:
            raise TuneError("--scope best needs a direction: add --mode max or --mode min.")
        if self.threshold is not None and not self.modes:
            raise TuneError("--threshold needs a direction: add --mode max or --mode min.")
        if self.threshold is not None and not math.isfinite(self.threshold):
            raise TuneError(f"--threshold must be a finite number, not {self.threshold}.")
        if self.aggregate not in AGGREGATES:
            raise TuneError(f"aggregate is {self.aggregate!r}, but must be mean, median or iqm.")

    @property
    def scope_name(self) -> str:
        """The scope as `--scope` takes it, such as `last` or `last-10`."""
        if self.window:
            return f"last-{self.window}"
        return self.scope

    @property
    def metric(self) -> str | None:
        """The first metric, which is used for group statistics, charts and checkpoint scores."""
        if not self.metrics:
            return None
        return self.metrics[0]

    @property
    def objectives(self) -> list[Objective]:
        """An objective for each metric. Empty if there are no modes."""
        pairs = zip(self.metrics, self.modes, strict=False)
        return [Objective(metric, mode) for metric, mode in pairs]

    @property
    def objective(self) -> Objective | None:
        """The objective if there is exactly one, otherwise None."""
        if len(self.modes) != 1:
            return None
        return self.objectives[0]

    @property
    def progress_key(self) -> str:
        """The result key that measures training progress, which is the x axis of curves."""
        if self.at is None:
            return ITERATION_KEY
        return self.at.key

    def describe_metric(self, metric: str) -> str:
        """Return a label for this query's value of `metric`, such as `best loss up to step=5`."""
        if self.at is None:
            return f"{self.scope_name} {metric}"
        if self.scope == "last":
            return f"{metric} at {self.at}"
        return f"{self.scope_name} {metric} up to {self.at}"

    def compute_values(self, trial: TrialRecord) -> tuple[float | None, ...]:
        """Return the value of each metric for `trial`, with booleans converted to integers.

        A value is None if the trial did not report it. Without `at`, all values are None if the
        trial failed or is a truncated repeat.
        """
        values = []
        for value in self._compute_raw_values(trial):
            if isinstance(value, bool):
                value = int(value)
            values.append(value)
        return tuple(values)

    def _compute_raw_values(self, trial: TrialRecord) -> list[float | None]:
        if not self.metrics:
            return []
        if self.at is None:
            if trial.status is Status.ERROR or trial.is_truncated:
                return [None] * len(self.metrics)
            last_values = [get_number(trial.last_result, metric) for metric in self.metrics]
            if self.scope == "last" and None not in last_values:
                return last_values  # This avoids reading the other results.
        results = read_trial_results(trial, [*self.metrics, self.progress_key])
        # A run that a rule on its performance ended keeps its last value. Otherwise the runs that
        # reached their goal soonest would be missing.
        is_final = has_final_value(trial, self)
        return [
            self._reduce_results(results, index, is_final) for index in range(len(self.metrics))
        ]

    def _reduce_results(
        self, results: Sequence[ResultRow], metric_index: int, is_final: bool
    ) -> float | None:
        metric = self.metrics[metric_index]
        if self.at is not None:
            result_index = _find_result_index(results, metric, self.at)
            if result_index is not None:
                results = results[: result_index + 1]
            elif not is_final:
                return None
        if self.scope == "last":
            return _find_last_value(results, metric)
        numbers = [get_number(result, metric) for result in results]
        values = [number for number in numbers if number is not None]
        if not values:
            return None
        if self.scope == "best":
            return max(values, key=self.objectives[metric_index].rank)
        if self.window:
            values = values[-self.window :]
        mean = compute_mean(values)
        if mean is None:  # Every value is NaN.
            return math.nan
        return mean


def has_final_value(trial: TrialRecord, query: Query) -> bool:
    """Return whether `trial` ended at a goal or plateau, and not at a limit on its length.

    A metric of `query` is never a length, even with a name such as `reward_per_step`.
    """
    if trial.has_plateaued:
        return True
    threshold = trial.stop_threshold
    if threshold is None or normalize_key(threshold.key) == normalize_key(query.progress_key):
        return False
    if threshold.below or normalize_key(threshold.key) in map(normalize_key, query.metrics):
        return True
    return not _LENGTH_KEY.search(threshold.key)


def _find_result_index(
    results: Sequence[ResultRow], metric: str, point: TrainingPoint
) -> int | None:
    """Return the index of the first of `results` at or after `point` that has `metric`."""
    has_reached_point = False
    for index, result in enumerate(results):
        if not has_reached_point:
            progress = get_number(result, point.key)
            has_reached_point = progress is not None and progress >= point.limit
        if has_reached_point and get_number(result, metric) is not None:
            return index
    return None


def _find_last_value(results: Sequence[ResultRow], metric: str) -> float | None:
    for result in reversed(results):
        if has_non_numeric_value(result, metric):
            return None  # An older number must not be presented as the last value.
        value = get_number(result, metric)
        if value is not None:
            return value
    return None
