"""Finding a config that no trial has had, in a space with discrete values."""

import random
from collections.abc import Callable, Iterator
from functools import cache

from tunecli.model.trial import Point
from tunecli.searchers.encoding import CoordinateSampler, UnitCoordinates, decode_coordinate
from tunecli.spec.domains import Choice, Domain

_NEIGHBOUR_COUNT = 120
#: After this many neighbours, one more coordinate is resampled.
_NEIGHBOURS_PER_DISTANCE = 20
#: A range is scanned at this many coordinates for its distinct values.
_SCAN_RESOLUTION = 4096

#: Returns the point whose coordinates its argument samples.
PointBuilder = Callable[[CoordinateSampler], Point]


def iterate_neighbours(
    coordinates: UnitCoordinates, rng: random.Random
) -> Iterator[UnitCoordinates]:
    """Yield copies of `coordinates` with one, and later more, resampled from `rng`."""
    names = sorted(coordinates)
    for attempt in range(_NEIGHBOUR_COUNT):
        resampled_count = min(len(names), 1 + attempt // _NEIGHBOURS_PER_DISTANCE)
        yield coordinates | {name: rng.random() for name in rng.sample(names, resampled_count)}


def iterate_all_points(build_point: PointBuilder) -> Iterator[Point]:
    """Yield one point for each combination of the operators' values, in depth-first order."""
    # For each operator on the current branch: the index of its value, and its number of values.
    path: list[list[int]] = []
    depth = 0

    def sample_coordinate(_: str, domain: Domain) -> float:
        nonlocal depth
        coordinates = _list_distinct_coordinates(domain)
        if depth == len(path):
            path.append([0, len(coordinates)])
        index, _count = path[depth]
        depth += 1
        return coordinates[index % len(coordinates)]  # An `eval` may return a different domain.

    while True:
        depth = 0
        yield build_point(sample_coordinate)
        while path and path[-1][0] + 1 == path[-1][1]:
            path.pop()
        if not path:
            return
        path[-1][0] += 1


def _list_distinct_coordinates(domain: Domain) -> list[float]:
    if isinstance(domain, Choice):
        option_count = len(domain.options)
        return [(index + 0.5) / option_count for index in range(option_count)]
    return _scan_range(domain)


@cache
def _scan_range(domain: Domain) -> list[float]:
    coordinates = [index / _SCAN_RESOLUTION for index in range(_SCAN_RESOLUTION + 1)]
    by_value = {decode_coordinate(domain, coordinate): coordinate for coordinate in coordinates}
    return list(by_value.values())
