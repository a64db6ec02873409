"""The input of a surrogate model, and its size limit."""

import math
from collections.abc import Callable, Sequence

from msgspec import Struct

from tunecli.searchers.encoding import UnitCoordinates

#: A Gaussian process takes cubic time in its trial count, so it gets at most this many.
MAX_OBSERVATIONS = 250
_MIN_STAGE_FRACTION = 1 / 64


class Observation(Struct):
    """One trial's config and learning curve."""

    coordinates: UnitCoordinates
    #: (stage, score) pairs, oldest first. The end of training is stage 0. A failure scores None.
    scores: list[tuple[float, float | None]]
    #: If the trial is training, the stage at which its next score is expected.
    pending_stage: float | None = None
    #: (stage, margin) pairs, oldest first. A negative margin violates a constraint.
    margins: list[tuple[float, float]] = []

    @property
    def latest_score(self) -> float | None:
        """None if the trial has no score or has failed."""
        if not self.scores:
            return None
        return self.scores[-1][1]


def compute_stage(time: float, full_length: float) -> float:
    """Return the model's stage for `time`: the base-16 logarithm of `time / full_length`."""
    fraction = min(max(time / full_length, _MIN_STAGE_FRACTION), 1)
    return math.log(fraction, 16)


def subsample_observations[T](
    items: Sequence[T],
    get_score: Callable[[T], float | None],
    best_count: int = MAX_OBSERVATIONS // 2,
) -> list[T]:
    """Return at most `MAX_OBSERVATIONS` of `items`.

    They are the `best_count` best by `get_score`, for which None is worst, and an evenly spaced
    subsample of the others, which keeps the model away from bad regions.
    """
    if len(items) <= MAX_OBSERVATIONS:
        return list(items)

    def get_sort_key(item: T) -> float:
        score = get_score(item)
        return -math.inf if score is None else score

    ranking = sorted(items, key=get_sort_key, reverse=True)
    others = ranking[best_count:]
    subsample_size = MAX_OBSERVATIONS - best_count
    subsample = [others[index * len(others) // subsample_size] for index in range(subsample_size)]
    return ranking[:best_count] + subsample
