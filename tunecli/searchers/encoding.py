"""Unit-cube encoding: each sampled value as a coordinate from 0 to 1 in its domain.

The plug-in API (`EvaluatedPoint.shares`) and point memos call the coordinates "shares".
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any

from tunecli.spec.domains import Choice, Domain, Interval, Normal

#: Coordinates by operator name. An operator on a branch that was not selected has none.
UnitCoordinates = dict[str, float]
#: Returns the coordinate for an operator's name and domain.
CoordinateSampler = Callable[[str, Domain], float]

#: Coordinates are clamped this far inside [0, 1]. Models often propose the bounds, but `uniform`
#: excludes its upper bound and `randn` is unbounded.
_MARGIN = 1e-6
_NORMAL_MARGIN = 1e-3
_BISECTION_SIZE = 2**40


def decode_coordinate(domain: Domain, coordinate: float) -> Any:
    """Return the number at `coordinate` in `domain` or, for a choice, the option's index."""
    if isinstance(domain, Choice):
        return domain.get_option_index(coordinate)
    margin = _MARGIN if isinstance(domain, Interval) else _NORMAL_MARGIN
    return domain.get_quantile(min(max(coordinate, margin), 1 - margin))


def encode_option(domain: Choice, index: int) -> float:
    """Return the centre of the coordinates that decode to option `index` of `domain`."""
    return (index + 0.5) / len(domain.options)


def encode_number(domain: Domain, value: float) -> float:
    """Return the coordinate that decodes to `value`, or to the nearest number in `domain`."""
    if isinstance(domain, Interval):
        value = min(max(value, domain.lower), domain.upper)
    return extrapolate_coordinate(domain, value)


def extrapolate_coordinate(domain: Domain, value: float) -> float:
    """Return the coordinate of `value`, which is outside [0, 1] if `value` is outside `domain`.

    `value` must be positive if `domain` is logarithmic.
    """
    if isinstance(domain, Normal):
        return (1 + math.erf((value - domain.mean) / domain.sd / math.sqrt(2))) / 2
    if not isinstance(domain, Interval):
        return _invert_quantile(domain, value)
    lower = domain.lower
    upper = domain.upper
    if domain.integer and domain.q:  # An integer covers the interval up to the next one.
        upper += domain.q
        value += domain.q / 2
    if domain.log:
        lower = math.log(lower)
        upper = math.log(upper)
        value = math.log(value)
    if upper <= lower:
        return 0.5
    return (value - lower) / (upper - lower)


def _invert_quantile(domain: Domain, value: float) -> float:
    """Return the centre of the coordinates that decode to `value`, by bisection."""
    indices = range(_BISECTION_SIZE)

    def get_value(index: int) -> Any:
        return domain.get_quantile(index / _BISECTION_SIZE)

    first = bisect_left(indices, value, key=get_value)
    return (first + bisect_right(indices, value, key=get_value)) / 2 / _BISECTION_SIZE


def is_unordered(domain: Domain) -> bool:
    """Return whether `domain` is categorical: any choice but a sorted list of 3 or more numbers."""
    if not isinstance(domain, Choice):
        return False
    options = list(domain.options)
    is_numeric = len(options) > 2 and all(type(option) in (int, float) for option in options)
    return not (is_numeric and sorted(options) in (options, options[::-1]))
