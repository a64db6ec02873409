"""Comparing metric values. NaN and missing values rank below every number."""

import math
from collections.abc import Iterable, Sequence
from operator import ge
from typing import Any, Literal, Self

from msgspec import Struct

from tunecli.model.eligibility import Eligibility
from tunecli.model.keys import get_nested
from tunecli.model.trial import Cause, Trial

Mode = Literal["max", "min"]
#: How many tasks a config has no value for, and the fraction of its runs that failed. A mean of the
#: other runs is biased, so a config with a greater penalty ranks lower whatever its mean.
Penalty = tuple[int, float]


def is_number(value: float | None) -> bool:
    """Return whether `value` is neither None nor NaN."""
    return value is not None and not math.isnan(value)


def get_number(result: dict[str, Any], key: str) -> float | None:
    """Return the number at `key` in `result`, which may be NaN, or None if there is no number."""
    value = result.get(key)
    if value is None:
        value = get_nested(result, key)
    if isinstance(value, (int, float)):
        return value
    return None


def has_non_numeric_value(result: dict[str, Any], key: str) -> bool:
    """Return whether `result` has a value at `key` that is neither a number nor None."""
    return not isinstance(get_nested(result, key), int | float | None)


class Objective(Struct, frozen=True):
    """Names a metric and whether to maximise or minimise it."""

    metric: str
    mode: Mode

    @classmethod
    def from_score_attr(cls, score_attr: str) -> Self:
        """Parse `score_attr`, Ray's `checkpoint_score_attr`: `acc`, `max-acc` or `min-loss`."""
        if score_attr.startswith("min-"):
            return cls(score_attr.removeprefix("min-"), "min")
        return cls(score_attr.removeprefix("max-"), "max")

    def value(self, result: dict[str, Any]) -> float | None:
        """Return the metric's value in `result`.

        Args:
            result: A result, which may be nested.

        Returns:
            The number, which may be NaN, or None if `result` has no number for the metric.
        """
        return get_number(result, self.metric)

    def rank(self, value: float | None) -> tuple[bool, float]:
        """Return a sort key that is greater for a better value.

        Args:
            value: A value of the metric. None and NaN rank below every number.

        Returns:
            Whether `value` is a number, and its score: `value`, negated if `mode` is "min".
        """
        if value is None or math.isnan(value):
            return (False, 0.0)
        if self.mode == "max":
            return (True, value)
        return (True, -value)


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of `values` without None and NaN, or None if no value remains."""
    numbers = [value for value in values if value is not None and not math.isnan(value)]
    if not numbers:
        return None
    return sum(numbers) / len(numbers)


def aggregate_repeats(rows: Iterable[Sequence[float | None]]) -> list[float | None]:
    """Return each metric's mean over `rows`, which hold one repeat's values each.

    None and NaN are ignored, and a metric without any number has the mean None. Without rows,
    the list is empty.
    """
    return [compute_mean(column) for column in zip(*rows, strict=True)]


def find_truncated_repeats(repeats: Sequence[Trial]) -> set[int]:
    """Return the indices of the `repeats` that a budget or the user ended early.

    Their values would bias the mean. The set is empty if no repeat reached its full length.
    """
    if not any(trial.cause in (Cause.DONE, Cause.RULE) for trial in repeats):
        return set()
    return {trial.index for trial in repeats if trial.cause in (Cause.BUDGET, Cause.USER)}


def find_pareto_front(
    rows: Sequence[Sequence[float | None]], objectives: Sequence[Objective]
) -> list[int]:
    """Return the sorted indices of the `rows` that no other row dominates.

    A row has one value for each of `objectives`. A row with None or NaN is never on the front.
    """
    indices_by_scores: dict[tuple[float, ...], list[int]] = {}
    for index, row in enumerate(rows):
        ranks = [objective.rank(value) for objective, value in zip(objectives, row, strict=True)]
        if all(is_number for is_number, _ in ranks):
            scores = tuple(score for _, score in ranks)
            indices_by_scores.setdefault(scores, []).append(index)
    # Rows are visited by descending first score, so a row is dominated if an earlier row is at
    # least as good in the other scores (the tail). Only undominated tails need to be compared,
    # and with two objectives there is just one.
    front: list[int] = []
    best_tails: list[tuple[float, ...]] = []
    for scores in sorted(indices_by_scores, reverse=True):
        tail = scores[1:]
        if any(_weakly_dominates(other, tail) for other in best_tails):
            continue
        best_tails = [other for other in best_tails if not _weakly_dominates(tail, other)]
        best_tails.insert(0, tail)
        front += indices_by_scores[scores]
    return sorted(front)


def find_best_indices(
    rows: Sequence[Sequence[float | None]],
    objectives: Sequence[Objective],
    penalties: Sequence[Penalty] | None = None,
    eligibilities: Sequence[Eligibility] | None = None,
) -> list[int]:
    """Return the index of the first best row or, with several `objectives`, the Pareto front.

    `penalties` and `eligibilities` have an item for each of `rows`. Of the feasible rows that have
    numbers, only those with the highest eligibility and then the lowest penalty are candidates.
    The list is empty if there is no objective or no candidate.
    """
    if not objectives:
        return []
    candidates = [index for index, row in enumerate(rows) if all(map(is_number, row))]
    if eligibilities is not None:
        required = max([Eligibility.PARTIAL, *(eligibilities[index] for index in candidates)])
        candidates = [index for index in candidates if eligibilities[index] == required]
    if not candidates:
        return []
    if penalties is not None:
        min_penalty = min(penalties[index] for index in candidates)
        candidates = [index for index in candidates if penalties[index] == min_penalty]
    if len(objectives) > 1:
        front = find_pareto_front([rows[index] for index in candidates], objectives)
        return [candidates[index] for index in front]
    return [max(candidates, key=lambda index: objectives[0].rank(rows[index][0]))]


def _weakly_dominates(scores: tuple[float, ...], other_scores: tuple[float, ...]) -> bool:
    return all(map(ge, scores, other_scores, strict=False))
