"""Grouping the values that a script logs one call at a time into one result per evaluation."""

import math
import time
from collections.abc import Callable
from typing import Any

from tunecli.model.keys import get_nested

#: How long a result waits for values that have not followed its metric before.
_TRAILING_TIMEOUT_S = 0.5


class LogAssembler:
    """Makes a result of each logged value of `metric`, with the values logged around it.

    Values logged since the previous result are included, each with its latest value. So are those
    that follow at the same step. The first result waits to learn which keys follow; later ones are
    complete as soon as those keys have arrived.

    Args:
        metric: The key that makes a result. If None, every step is a result.
        open_result: Called when `metric` is logged, while the script is still at that point.
        close_result: Called with the complete result.
    """

    def __init__(
        self,
        metric: str | None,
        open_result: Callable[[], None],
        close_result: Callable[[dict[str, Any]], None],
    ) -> None:
        #: The `time.monotonic` at which `flush_result` must be called.
        self.deadline = math.inf
        #: The values that no result has yet.
        self.pending_values: dict[str, Any] = {}
        #: Values of the previous result's step that arrived after it was complete.
        self.late_values: dict[str, Any] = {}
        self._metric = metric
        self._open_result = open_result
        self._close_result = close_result
        self._is_open = False
        self._step: int | None = None
        #: The keys that follow the metric, or None before the first result is complete.
        self._trailing_keys: set[str] | None = None
        self._keys_after_metric: set[str] = set()
        self._previous_keys: set[str] = set()

    def add_values(self, values: dict[str, Any], step: int | None = None) -> None:
        """Add the `values` of one logging call, which has the x coordinate `step` or none."""
        if self._is_open and (step != self._step or self._is_next_step(values)):
            self.flush_result()
        if self._is_open:
            self._keys_after_metric.update(values)
        elif self._metric is None or get_nested(values, self._metric) is not None:
            self._is_open = True
            self._step = step
            self._open_result()
        elif self._is_late(values, step):
            assert self._trailing_keys is not None
            self._trailing_keys.update(values)
            self.late_values |= values
            return
        self.pending_values |= values
        if not self._is_open:
            return
        if self._trailing_keys is None:
            self.deadline = time.monotonic() + _TRAILING_TIMEOUT_S
        elif self._trailing_keys <= self._keys_after_metric:
            self.flush_result()

    def flush_result(self) -> None:
        """Complete the open result, if there is one."""
        self.deadline = math.inf
        if not self._is_open:
            return
        result = self.pending_values
        self._is_open = False
        self._trailing_keys = self._keys_after_metric
        self._keys_after_metric = set()
        self._previous_keys = set(result)
        self.pending_values = {}
        self.late_values = {}
        self._close_result(result)

    def _is_next_step(self, values: dict[str, Any]) -> bool:
        """Return whether `values` repeat a key, other than an `epoch` that every call has."""
        repeated_keys = values.keys() & self.pending_values.keys()
        if self._metric is None or repeated_keys == values.keys():
            return bool(repeated_keys)
        if get_nested(values, self._metric) is not None:
            return True
        return any(values[key] != self.pending_values[key] for key in repeated_keys)

    def _is_late(self, values: dict[str, Any], step: int | None) -> bool:
        """Return whether `values` belong to the previous result, which did not wait for them."""
        if not step or step != self._step or self.pending_values:
            return False
        return self._previous_keys.isdisjoint(values)
