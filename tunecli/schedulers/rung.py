"""The scores at one of ASHA's rungs. Adding a score takes logarithmic time."""

import math
from collections.abc import Callable
from heapq import heappop, heappush, heappushpop
from operator import neg

#: (score, -trial index), so that of two equal scores the earlier trial's is the greater.
_Entry = tuple[float, int]


class _PartitionedHeap[T: (float, _Entry)]:
    """Values in two heaps, with constant-time access to the values on either side of a rank."""

    def __init__(self, negate: Callable[[T], T]) -> None:
        self._negate: Callable[[T], T] = negate
        #: A min-heap of the greatest values.
        self.upper: list[T] = []
        #: A min-heap of the negations of the other values.
        self.negated_lower: list[T] = []

    def __len__(self) -> int:
        return len(self.upper) + len(self.negated_lower)

    def add_value(self, value: T, upper_size: int) -> None:
        """Add `value` and grow `upper` to `upper_size`, which must not decrease between calls."""
        heappush(self.negated_lower, self._negate(heappushpop(self.upper, value)))
        while self.negated_lower and len(self.upper) < upper_size:
            heappush(self.upper, self._negate(heappop(self.negated_lower)))


def _negate_entry(entry: _Entry) -> _Entry:
    return -entry[0], -entry[1]


class StoppingRung:
    """Passes a score that reaches the 1 - 1 / `reduction_factor` quantile of the earlier ones."""

    def __init__(self, reduction_factor: float) -> None:
        self._reduction_factor = reduction_factor
        self._scores = _PartitionedHeap[float](neg)

    def add_score(self, score: float, trial_index: int) -> bool:
        """Record `score` and return whether it passes. NaN fails, and is not recorded."""
        if math.isnan(score):
            return False
        previous_count = len(self._scores)
        is_pruned = previous_count > 0 and score < self._compute_cutoff()
        self._scores.add_value(score, int(previous_count / self._reduction_factor) + 1)
        return not is_pruned

    def _compute_cutoff(self) -> float:
        """Return the quantile, interpolated linearly between the two scores around it."""
        lower_weight = (len(self._scores) - 1) / self._reduction_factor % 1
        upper_score = self._scores.upper[0]
        if not lower_weight:
            return upper_score
        lower_score = -self._scores.negated_lower[0]
        if lower_score in (upper_score, -math.inf):
            return upper_score
        return upper_score * (1 - lower_weight) + lower_score * lower_weight


class PromotionRung:
    """Passes a score among the best 1 / `reduction_factor`, and queues the paused trials."""

    def __init__(self, reduction_factor: float) -> None:
        self._reduction_factor = reduction_factor
        self._scores = _PartitionedHeap[_Entry](_negate_entry)
        #: Includes NaN scores, which are not in `_scores`.
        self._score_count = 0
        #: (-score, trial index) of the best trial so far.
        self._leader = (math.inf, math.inf)
        #: A heap of (-score, trial index). A removed trial's entry stays until it is at the root.
        self._paused_heap: list[tuple[float, int]] = []
        self._paused_indices: set[int] = set()

    def add_score(self, score: float, trial_index: int) -> bool:
        """Record the `score` of trial `trial_index` and return whether it passes. NaN fails."""
        self._score_count += 1
        if math.isnan(score):
            return False
        self._leader = min(self._leader, (-score, trial_index))
        passing_count = int(self._score_count / self._reduction_factor)
        self._scores.add_value((score, -trial_index), passing_count)
        return self._is_passing(score, trial_index)

    def _is_passing(self, score: float, trial_index: int) -> bool:
        return bool(self._scores.upper) and (score, -trial_index) >= self._scores.upper[0]

    def add_paused_trial(self, score: float, trial_index: int) -> None:
        """Queue trial `trial_index`, which has paused here with `score`, for promotion."""
        self._paused_indices.add(trial_index)
        heappush(self._paused_heap, (-score, trial_index))

    def remove_paused_trial(self, trial_index: int) -> None:
        """Remove trial `trial_index` from the queue, if it is there."""
        self._paused_indices.discard(trial_index)
        while self._paused_heap and self._paused_heap[0][1] not in self._paused_indices:
            heappop(self._paused_heap)

    def get_best_paused_trial(self) -> int | None:
        """Return the index of the paused trial with the best score, or None if none is paused."""
        if not self._paused_heap:
            return None
        return self._paused_heap[0][1]

    def get_paused_leader(self) -> int | None:
        """Return the index of the best trial that ever reached this rung, if it is paused here."""
        if self._paused_heap and self._paused_heap[0] == self._leader:
            return self.get_best_paused_trial()
        return None

    def get_promotable_trial(self) -> int | None:
        """Return the index of the best paused trial, if its score now passes."""
        if self._paused_heap:
            negated_score, trial_index = self._paused_heap[0]
            if self._is_passing(-negated_score, trial_index):
                return trial_index
        return None
