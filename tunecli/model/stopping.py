"""Stop rules, and the conditions under which they are met."""

import math
from collections import deque
from collections.abc import Collection
from typing import Any

from msgspec import Struct

from tunecli.model.episode_statistics import is_unmeasured
from tunecli.model.objectives import Mode, get_number


class Threshold(Struct, frozen=True):
    """Compares one value of a result with a limit.

    Args:
        key: The result key, which may be nested.
        limit: The threshold is met by a value of at least `limit`.
        below: If true, the threshold is met by a value of at most `limit` instead.
    """

    key: str
    limit: float
    below: bool = False

    def is_met(self, result: dict[str, Any]) -> bool:
        """Return whether the value at `key` in `result` meets the threshold."""
        return self.is_met_by(get_number(result, self.key))

    def is_met_by(self, value: float | None) -> bool:
        """Return whether `value` meets the threshold. None and NaN never do."""
        if value is None:
            return False
        if self.below:
            return value <= self.limit
        return value >= self.limit

    def __str__(self) -> str:
        operator = "<=" if self.below else ">="
        return f"{self.key} {operator} {self.limit:.10g}"


class Plateau(Struct, frozen=True):
    """Stops a trial once the standard deviation of its last `num_results` values is below `std`.

    The trial must have `grace_period` results. If `metric_threshold` is set, the latest value must
    also be at least that good, according to `mode`.
    """

    key: str
    std: float = 0.01
    num_results: int = 4
    grace_period: int = 4
    metric_threshold: float | None = None
    mode: Mode | None = None

    def observe_result(self, window: deque[float], result: dict[str, Any], count: int) -> bool:
        """Add the value in `result` to `window`, and return whether the rule is now met.

        `window` holds one trial's latest values, and starts empty. `count` is the number of that
        trial's results, including `result`. A result without a measured value is skipped.
        """
        value = get_number(result, self.key)
        if value is None or is_unmeasured(result, self.key):
            return False
        window.append(value)
        if len(window) > self.num_results:
            window.popleft()
        if len(window) < self.num_results or count < self.grace_period:
            return False
        if self.metric_threshold is not None:
            threshold = Threshold(self.key, self.metric_threshold, below=self.mode == "min")
            if not threshold.is_met_by(value):
                return False
        return compute_standard_deviation(window) < self.std


class StopRules(Struct, frozen=True, omit_defaults=True):
    """Holds a trial's stop rules. The trial ends when any rule is met."""

    thresholds: tuple[Threshold, ...] = ()
    plateaus: tuple[Plateau, ...] = ()
    #: Callables of (trial id, result), `Stopper`s, or `file.py:name` references to either.
    functions: tuple[Any, ...] = ()

    def get_keys(self) -> list[str]:
        """Return the result keys that the thresholds and plateau rules read."""
        return [rule.key for rule in self.thresholds] + [rule.key for rule in self.plateaus]


def compute_standard_deviation(values: Collection[float]) -> float:
    """Return the population standard deviation of `values`. It is NaN or infinite if one is."""
    mean = sum(values) / len(values)
    return math.dist(values, [mean] * len(values)) / math.sqrt(len(values))
