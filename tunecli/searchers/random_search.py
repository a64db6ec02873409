"""Searchers whose points do not depend on results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, islice
from typing import TYPE_CHECKING, Any

from tunecli.model.errors import TuneError
from tunecli.model.events import Created, TrialEvent
from tunecli.model.plan import Plan
from tunecli.model.trial import Point
from tunecli.searchers.base import NoPoint, Searcher, Suggestion

if TYPE_CHECKING:
    from tunecli.spec.search_space import SearchSpace

#: If a choice contains a grid, `planned` counts points by generating them, up to this many.
_MAX_COUNTED_POINTS = 10_000
#: From this many points, `planned` treats the search as unlimited.
_UNLIMITED_POINT_COUNT = 2**63


class _SequenceSearcher(Searcher):
    """Suggests the points of `generate_points` in order, skipping those that have trials."""

    is_adaptive = False

    def __init__(self) -> None:
        self._created_keys: set[str] = set()
        self._point_iterator: Iterator[Point] | None = None

    def generate_points(self) -> Iterator[Point]:
        """Return a new iterator over all points."""
        raise NotImplementedError

    def observe(self, event: TrialEvent) -> None:
        if isinstance(event, Created):
            self._created_keys.add(event.point.key)

    def suggest(self) -> Suggestion:
        if self._point_iterator is None:
            self._point_iterator = self.generate_points()
        for point in self._point_iterator:
            if point.key not in self._created_keys:
                return point
        return NoPoint.EXHAUSTED


class FixedPoints(_SequenceSearcher):
    """Runs exactly `points`."""

    def __init__(self, points: Iterable[Point]) -> None:
        super().__init__()
        self._points = list(points)

    def generate_points(self) -> Iterator[Point]:
        return iter(self._points)

    def planned(self) -> int:
        return len(self._points)


class RandomSearch(_SequenceSearcher):
    """Runs every grid combination once for each sample, with the other values drawn at random.

    Args:
        points_to_evaluate: Mappings that each fix some config keys in one of the first samples.
            All of them run, even if `num_samples` is lower.
    """

    def __init__(self, points_to_evaluate: Sequence[Mapping[str, Any]] | None = None) -> None:
        super().__init__()
        self._points_to_evaluate = list(points_to_evaluate or ())

    def begin(self, space: SearchSpace, plan: Plan) -> None:
        self._space = space
        self._plan = plan
        self._created_keys = set()
        self._point_iterator = None
        try:
            self._initial_spaces = [
                space.with_fixed_values(values) for values in self._points_to_evaluate
            ]
        except TuneError as error:
            raise TuneError(f"points_to_evaluate: {error}") from None

    def generate_points(self) -> Iterator[Point]:
        for sample in count():
            if sample < len(self._initial_spaces):
                yield from self._initial_spaces[sample].iterate_points(self._plan.seed, sample)
            elif self._plan.num_samples is None or sample < self._plan.num_samples:
                yield from self._space.iterate_points(self._plan.seed, sample)
            else:
                return

    def planned(self) -> int | None:
        if self._plan.num_samples is None:
            return None
        if self._space.has_nested_grids:
            point_count = sum(1 for _ in islice(self.generate_points(), _MAX_COUNTED_POINTS + 1))
            if point_count > _MAX_COUNTED_POINTS:
                return None
            return point_count
        random_sample_count = max(0, self._plan.num_samples - len(self._initial_spaces))
        point_count = sum(space.combination_count for space in self._initial_spaces)
        point_count += random_sample_count * self._space.combination_count
        if point_count >= _UNLIMITED_POINT_COUNT:
            return None
        return point_count
