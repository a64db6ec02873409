"""The unit coordinates of configs from `points_to_evaluate` and `warm_start`."""

import math
import random
from typing import Any, NamedTuple

from tunecli.model.keys import ABSENT, get_nested
from tunecli.model.trial import Point
from tunecli.searchers.encoding import (
    UnitCoordinates,
    decode_coordinate,
    encode_number,
    encode_option,
    extrapolate_coordinate,
)
from tunecli.spec.domains import Choice, Domain, Interval, get_operator_name
from tunecli.spec.search_space import GridCombination, SearchSpace

#: A value further outside its range than this many times the range is moved to that distance.
_MAX_EXTRAPOLATION = 3.0


class EarlierLocation(NamedTuple):
    """Where the config of an earlier run lies in the current space."""

    #: Empty if the config has none of the searched keys, or a value that cannot be encoded.
    coordinates: UnitCoordinates
    #: The key of its grid combination, or None if the space has no such combination.
    combination_key: str | None
    #: A text that is equal for configs with the same variant and values of the space's grids.
    grid_values: str


def locate_point(
    point: Point, space: SearchSpace, combinations: list[GridCombination]
) -> tuple[GridCombination, UnitCoordinates | None]:
    """Return which of `combinations` contains `point`, and the point's coordinates in `space`.

    The coordinates are None if a value cannot be encoded, such as an option that no choice has.
    """
    coordinates: UnitCoordinates = {}
    option_indices: dict[str, int] = {}
    unencodable_names: list[str] = []

    def draw_value(name: str, domain: Domain) -> Any:
        path = name.partition("@")[0]
        value = get_nested(point.config, path, point.varied.get(path, ABSENT))
        coordinate = _encode_value(domain, value)
        if coordinate is None:
            unencodable_names.append(name)
            coordinate = 0.5
        coordinates[name] = coordinate
        if isinstance(domain, Choice):
            option_indices[name] = domain.get_option_index(coordinate)
        return decode_coordinate(domain, coordinate)

    # In a combination without option indices, each grid is drawn as a choice is.
    space.resolve_point(GridCombination("", point.variant, {}), "", draw_value, random.Random(0))
    candidates = [candidate for candidate in combinations if candidate.variant == point.variant]
    for combination in candidates:
        if combination.option_indices.items() <= option_indices.items():
            break
    else:  # `zip` does not pair these grid values.
        return candidates[0], None
    if unencodable_names:
        return combination, None
    for grid_name in combination.option_indices:
        del coordinates[grid_name]
    return combination, coordinates


def locate_earlier_config(
    config: dict[Any, Any],
    varied: dict[str, Any],
    variant: str | None,
    space: SearchSpace,
    combinations: list[GridCombination],
    domains: dict[str, Domain],
) -> EarlierLocation:
    """Return the location of a trial with `config`, `varied` and `variant` from another space.

    A key that `config` lacks has no coordinate, and a number outside its range has one outside
    [0, 1]. `combinations` are those of `space`. Each coordinate's domain is added to `domains`.
    """
    candidates = [candidate for candidate in combinations if candidate.variant == variant]
    first_combination = (candidates or combinations)[0]
    coordinates: UnitCoordinates = {}
    grid_indices: dict[str, int] = {}
    grid_values: list[Any] = [variant]
    unencodable_names: list[str] = []

    def draw_value(name: str, domain: Domain) -> Any:
        path = name.partition("@")[0]
        value = get_nested(config, path, varied.get(path, ABSENT))
        coordinate = _extrapolate_value(domain, value)
        if name in first_combination.option_indices:
            grid_values.append(value)
            if coordinate is not None:
                grid_indices[name] = decode_coordinate(domain, coordinate)
        elif coordinate is not None:
            coordinates[name] = coordinate
            domains[name] = domain
        elif value is not ABSENT:
            unencodable_names.append(name)
        return decode_coordinate(domain, 0.5 if coordinate is None else max(coordinate, 0))

    gridless_combination = GridCombination("", first_combination.variant, {})
    space.resolve_point(gridless_combination, "", draw_value, random.Random(0))
    keys = (candidate.key for candidate in candidates if candidate.option_indices == grid_indices)
    if unencodable_names:
        coordinates = {}
    return EarlierLocation(coordinates, next(keys, None), repr(grid_values))


def _extrapolate_value(domain: Domain, value: Any) -> float | None:
    if value is ABSENT:
        return None
    if not (isinstance(domain, Interval) and isinstance(value, int | float)):
        return _encode_value(domain, value)
    if not math.isfinite(value) or (domain.log and value <= 0):
        return None
    coordinate = extrapolate_coordinate(domain, value)
    return min(max(coordinate, -_MAX_EXTRAPOLATION), 1 + _MAX_EXTRAPOLATION)


def _encode_value(domain: Domain, value: Any) -> float | None:
    if isinstance(domain, Choice):
        options = domain.options
        matches = [index for index, option in enumerate(options) if _can_produce(option, value)]
        if not matches:
            return None
        constant_matches = [index for index in matches if not get_operator_name(options[index])]
        return encode_option(domain, (constant_matches or matches)[0])
    if isinstance(value, int | float) and not math.isnan(value):
        return encode_number(domain, value)
    return None


def _can_produce(option: Any, value: Any) -> bool:
    """Return whether `option`, which may contain operators, could resolve to `value`."""
    operator_name = get_operator_name(option)
    if operator_name:
        return operator_name != "literal" or _is_equal(option[operator_name], value)
    if isinstance(option, dict) and isinstance(value, dict):
        return all(key in option and _can_produce(option[key], item) for key, item in value.items())
    if isinstance(option, list | tuple) and isinstance(value, list | tuple):
        return len(option) == len(value) and all(map(_can_produce, option, value, strict=False))
    return _is_equal(option, value)


def _is_equal(option: Any, value: Any) -> bool:
    # `==` on arrays is elementwise, and its result has no truth value.
    return option is value or (option == value) is True
