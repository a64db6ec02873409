"""Classifying the results that a trial reports after it has reached its full length."""

from enum import Enum, auto
from typing import Any

from tunecli.model.objectives import get_number
from tunecli.model.stopping import StopRules

DROPPED_RESULTS_NOTE = (
    "results that follow a trial's last iteration are not recorded if they may come from further "
    "training, and its own files may then be newer than its last result. Report a test score "
    "under a key of its own"
)
#: A trial that reports more late results than this is in a loop, whatever they contain.
MAX_LATE_RESULTS = 20
#: The same limit for late results with the training loop's keys: one per data split.
_MAX_REEVALUATIONS = 3
#: A shorter iteration time is mostly scheduling noise.
_MIN_MEASURABLE_ITERATION_S = 0.2
_PROGRESS_KEYS = (
    *("training_iteration", "iteration", "iter", "epoch", "step", "global_step"),
    *("timesteps_total", "episodes_total"),
)


class LateResult(Enum):
    """What a result means that follows the one at which the trial reached its full length."""

    #: It is from code after the training loop.
    FINAL = auto()
    #: It has the loop's keys with new values: an evaluation on other data, or further training.
    AMBIGUOUS = auto()
    #: The training loop continues, so the trial must stop.
    TRAINING = auto()


class LateResultClassifier:
    """Classifies one attempt's late results by their keys, values and timing."""

    def __init__(self, last_result: dict[str, Any], stop: StopRules) -> None:
        self._last_result = last_result
        self._stop = stop
        self._late_count = 0
        self._reevaluation_count = 0
        self._slow_count = 0

    def classify(
        self,
        metrics: dict[str, Any],
        duration_s: float,
        saves_in_loop: bool = False,
        is_after_loop: bool = False,
    ) -> LateResult:
        """Classify `metrics`, which took `duration_s` to compute.

        `saves_in_loop`: the trial has already saved a model, which further training overwrites.
        `is_after_loop`: the result is the first from a call site that the loop has not used.
        """
        self._late_count += 1
        if self._late_count > MAX_LATE_RESULTS:
            return LateResult.TRAINING
        if self._has_progressed(metrics):
            if is_after_loop:
                return LateResult.AMBIGUOUS
            return LateResult.TRAINING
        if is_after_loop or not metrics.keys() <= self._last_result.keys():
            return LateResult.FINAL
        self._reevaluation_count += 1
        iteration_s = self._last_result.get("time_this_iter_s", 0)
        is_slow = iteration_s >= _MIN_MEASURABLE_ITERATION_S and duration_s >= iteration_s / 2
        self._slow_count += is_slow
        if self._reevaluation_count > _MAX_REEVALUATIONS or self._slow_count > 1:
            return LateResult.TRAINING
        if metrics.items() <= self._last_result.items():
            return LateResult.FINAL
        if is_slow and saves_in_loop:
            return LateResult.TRAINING
        return LateResult.AMBIGUOUS

    def _has_progressed(self, metrics: dict[str, Any]) -> bool:
        """Return whether a counter in `metrics` has advanced. An integer stop key counts as one."""
        directions = dict.fromkeys(_PROGRESS_KEYS, 1)
        for threshold in self._stop.thresholds:
            if type(metrics.get(threshold.key)) is int:
                directions[threshold.key] = -1 if threshold.below else 1
        for key, direction in directions.items():
            value = get_number(metrics, key)
            previous = get_number(self._last_result, key)
            if value is not None and previous is not None and (value - previous) * direction > 0:
                return True
        return bool(metrics.get("timesteps_this_iter"))
