"""`Stopper`, and the built-in stoppers with Ray's names."""

import math
import time
from bisect import insort
from collections import Counter, deque
from copy import deepcopy
from datetime import timedelta
from typing import Any, cast

from tunecli.model.episode_statistics import is_unmeasured
from tunecli.model.errors import TuneError
from tunecli.model.objectives import Mode, get_number
from tunecli.model.stopping import Plateau, compute_standard_deviation
from tunecli.plugins import NumberRange, validate_integer

_NON_NEGATIVE = NumberRange(minimum=0, allows_infinity=True)
_AT_LEAST_ONE = NumberRange(minimum=1, allows_infinity=True)


class Stopper:
    """The base class of stop rules that keep state. Override either method, or both.

    A stopper receives each result once, while the trial waits. On a resume, a new copy first
    receives the earlier results again.
    """

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Return whether the trial should stop.

        Args:
            trial_id: The id of the trial that reported `result`.
            result: The trial's latest result.
        """
        return False

    def stop_all(self) -> bool:
        """Return whether the experiment should stop. It is called after each result."""
        return False


class _BuiltInStopper(Stopper):
    def __repr__(self) -> str:
        """Include the arguments: a resume compares these strings to detect a changed limit."""
        arguments = [f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_"]
        return f"{type(self).__name__}({', '.join(arguments)})"


class CombinedStopper(_BuiltInStopper):
    """Stops a trial or the experiment when any of its members would.

    Args:
        *stoppers: The members. Each receives every result.
    """

    def __init__(self, *stoppers: Stopper) -> None:
        self.stoppers = stoppers

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        # A list, so that `any` does not skip the remaining members.
        decisions = [stopper(trial_id, result) for stopper in self.stoppers]
        return any(decisions)

    def stop_all(self) -> bool:
        return any(stopper.stop_all() for stopper in self.stoppers)


class MaximumIterationStopper(_BuiltInStopper):
    """Stops each trial after a number of results.

    Args:
        max_iter: The number of results, at least 1.
    """

    def __init__(self, max_iter: int) -> None:
        self.max_iter = _AT_LEAST_ONE.validate_option("max_iter", max_iter)
        self._result_counts: Counter[str] = Counter()

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self._result_counts[trial_id] += 1
        return bool(self._result_counts[trial_id] >= self.max_iter)


class TimeoutStopper(_BuiltInStopper):
    """Stops the experiment after a time limit.

    The Python API replaces it with `time_budget_s`. Where it is not replaced, as in a stopper that
    a spec file names, its clock starts at the first result.

    Args:
        timeout: The limit, in seconds or as a `timedelta`.
    """

    def __init__(self, timeout: float | timedelta) -> None:
        if isinstance(timeout, timedelta):
            timeout = timeout.total_seconds()
        self.timeout = _NON_NEGATIVE.validate_option("timeout", timeout)
        self._start_time: float | None = None

    def stop_all(self) -> bool:
        if self._start_time is None:
            self._start_time = time.monotonic()
        return bool(time.monotonic() - self._start_time >= self.timeout)


class _PlateauStopper(_BuiltInStopper):
    def __init__(self, metric: str, std: float, mode: str | None) -> None:
        if mode not in (None, "min", "max"):
            raise TuneError(f"a stopper's mode must be 'min' or 'max', not {mode!r}")
        self.metric = metric
        self.std = _NON_NEGATIVE.validate_option("std", std)
        self.mode = mode

    @property
    def result_keys(self) -> tuple[str, ...]:
        """The keys that this stopper reads. The runner warns if no result has one of them."""
        return (self.metric,)


class TrialPlateauStopper(_PlateauStopper):
    """Stops a trial whose metric has stopped changing.

    Args:
        metric: The result key to watch.
        std: The trial stops when the standard deviation of its latest values is below this.
        num_results: The number of latest values to consider.
        grace_period: The minimum number of results before a trial can stop.
        metric_threshold: If set, a trial stops only if its latest value is at least this good.
        mode: "min" or "max", the better direction. Required with `metric_threshold`.
    """

    def __init__(
        self,
        metric: str,
        std: float = 0.01,
        num_results: int = 4,
        grace_period: int = 4,
        metric_threshold: float | None = None,
        mode: str | None = None,
    ) -> None:
        super().__init__(metric, std, mode)
        if metric_threshold is not None and mode is None:
            raise TuneError(f"metric_threshold={metric_threshold!r} needs mode='min' or mode='max'")
        self.num_results = validate_integer("num_results", num_results, minimum=1)
        self.grace_period = _NON_NEGATIVE.validate_option("grace_period", grace_period)
        self.metric_threshold = metric_threshold
        self._result_counts: Counter[str] = Counter()
        self._windows: dict[str, deque[float]] = {}

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self._result_counts[trial_id] += 1
        rule = Plateau(
            self.metric,
            self.std,
            self.num_results,
            self.grace_period,
            self.metric_threshold,
            cast("Mode | None", self.mode),
        )
        window = self._windows.setdefault(trial_id, deque())
        return bool(rule.observe_result(window, result, self._result_counts[trial_id]))


class ExperimentPlateauStopper(_PlateauStopper):
    """Stops the experiment when the best values of its metric have converged.

    Args:
        metric: The result key to watch.
        std: The best values have converged when their standard deviation is at most this.
        top: The number of best values to consider, over all results of all trials.
        mode: "min" or "max", the better direction.
        patience: The number of consecutive results for which they must have converged.
    """

    def __init__(
        self, metric: str, std: float = 0.001, top: int = 10, mode: str = "min", patience: int = 0
    ) -> None:
        super().__init__(metric, std, mode or "min")
        self.top = validate_integer("top", top, minimum=2)
        self.patience = _NON_NEGATIVE.validate_option("patience", patience)
        #: In ascending order, and negated if `mode` is "max".
        self._best_values: list[float] = []
        self._plateau_length = 0

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        value = get_number(result, self.metric)
        if value is not None and not math.isnan(value) and not is_unmeasured(result, self.metric):
            insort(self._best_values, value if self.mode == "min" else -value)
            del self._best_values[self.top :]
            if self.has_plateaued():
                self._plateau_length += 1
            else:
                self._plateau_length = 0
        return self.stop_all()

    def has_plateaued(self) -> bool:
        """Return whether there are `top` best values, and they have converged."""
        if len(self._best_values) != self.top:
            return False
        return bool(compute_standard_deviation(self._best_values) <= self.std)

    def stop_all(self) -> bool:
        return bool(self._plateau_length >= max(1, self.patience))


def get_stop_keys(spec: dict[str, Any]) -> dict[str, Any]:
    """Return the `stop` and `time_budget_s` for one run of `spec`, or {} without built-in stoppers.

    A `CombinedStopper` is flattened, and a `TimeoutStopper` becomes the time budget. Other built-in
    stoppers are copied, since each run reuses the same trial ids. User stoppers are not copied.
    """
    stop = spec.get("stop")
    pending_stoppers = list(stop) if isinstance(stop, list | tuple) else [stop]
    if not any(isinstance(stopper, _BuiltInStopper) for stopper in pending_stoppers):
        return {}
    stoppers = []
    time_budgets = []
    if "time_budget_s" in spec:
        time_budgets.append(spec["time_budget_s"])
    while pending_stoppers:
        stopper = pending_stoppers.pop(0)
        if type(stopper) is CombinedStopper:
            pending_stoppers[:0] = stopper.stoppers
        elif type(stopper) is TimeoutStopper:
            time_budgets.append(stopper.timeout)
        elif type(stopper).__module__ == __name__:
            stoppers.append(deepcopy(stopper))
        else:
            stoppers.append(stopper)
    return {"stop": stoppers or None, "time_budget_s": min(time_budgets, default=None)}
