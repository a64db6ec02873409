"""Parsers of single config values. Each returns the value to use, or raises `InvalidValueError`."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from tunecli.plugins import NumberRange
from tunecli.registry import is_reference

Parser = Callable[[Any], Any]

#: RLlib's names for activation functions, and the names of their classes in `torch.nn`.
ACTIVATIONS = {
    "tanh": "Tanh",
    "relu": "ReLU",
    "elu": "ELU",
    "gelu": "GELU",
    "leaky_relu": "LeakyReLU",
    "sigmoid": "Sigmoid",
    "silu": "SiLU",
    "swish": "SiLU",
    "linear": "Identity",
}


class InvalidValueError(Exception):
    """Rejects a value. The message describes the expected value, and completes "must be ..."."""


def make_number_parser(
    minimum: float = 0, maximum: float = math.inf, integer: bool = False
) -> Parser:
    """Return a parser of numbers from `minimum` to `maximum`, inclusive. Booleans are rejected.

    The parser returns an int if `integer` is true, and otherwise a float.
    """
    number_range = NumberRange(
        minimum=minimum, maximum=maximum, integer=integer, allows_infinity=True
    )

    def parse_bounded_number(value: Any) -> float:
        if value not in number_range:
            raise InvalidValueError(number_range.description)
        if integer:
            return int(value)
        return float(value)

    return parse_bounded_number


def make_choice_parser(*choices: str) -> Parser:
    """Return a parser that accepts only `choices`."""

    def parse_choice(value: Any) -> Any:
        if value not in choices:
            raise InvalidValueError(" or ".join(map(repr, choices)))
        return value

    return parse_choice


def make_type_parser(expected_type: type, description: str) -> Parser:
    """Return a parser that accepts instances of `expected_type`, called `description` in errors."""

    def parse_instance(value: Any) -> Any:
        if not isinstance(value, expected_type):
            raise InvalidValueError(description)
        return value

    return parse_instance


def make_union_parser(*parsers: Parser) -> Parser:
    """Return a parser that gives the result of the first of `parsers` that accepts the value."""

    def parse_union(value: Any) -> Any:
        descriptions = []
        for parse in parsers:
            try:
                return parse(value)
            except InvalidValueError as error:
                descriptions.append(str(error))
        raise InvalidValueError(" or ".join(descriptions))

    return parse_union


parse_number = make_number_parser(minimum=-math.inf)
parse_non_negative = make_number_parser(minimum=0)
parse_fraction = make_number_parser(minimum=0, maximum=1)
parse_count = make_number_parser(minimum=1, integer=True)
parse_count_or_zero = make_number_parser(minimum=0, integer=True)
parse_count_or_minus_one = make_number_parser(minimum=-1, integer=True)
parse_boolean = make_type_parser(bool, "true or false")
parse_string = make_type_parser(str, "a string")
parse_mapping = make_type_parser(dict, "a mapping")
_parse_activation_name = make_choice_parser(*ACTIVATIONS)
_parse_frequency_unit = make_choice_parser("step", "episode")


def parse_positive(value: Any) -> float:
    """Parse `value` as a number greater than 0."""
    if parse_number(value) <= 0:
        raise InvalidValueError("a number above 0")
    return float(value)


def parse_reference(value: Any) -> Any:
    """Accept `value` if it is a callable or a reference such as `file.py:name`, without loading."""
    if not callable(value) and not is_reference(value):
        raise InvalidValueError("a reference such as file.py:name")
    return value


def parse_layers(value: Any) -> list[int]:
    """Parse `value` as a list of layer sizes."""
    try:
        return [parse_count(size) for size in _parse_sequence(value)]
    except InvalidValueError:
        raise InvalidValueError("a list of layer sizes, such as [64, 64]") from None


def parse_range(value: Any) -> tuple[int, int]:
    """Parse `value` as an inclusive range of counts, `[minimum, maximum]`."""
    try:
        minimum, maximum = map(parse_count, _parse_sequence(value))
        if minimum <= maximum:
            return minimum, maximum
    except InvalidValueError, ValueError:
        pass
    raise InvalidValueError("a range such as [1, 5]")


def parse_architecture(value: Any) -> Any:
    """Parse `value` as SB3's `net_arch`: layer sizes, or a mapping of them by network."""
    if isinstance(value, dict):
        return {network: parse_layers(sizes) for network, sizes in value.items()}
    return parse_layers(value)


def parse_activation(value: Any) -> Any:
    """Parse `value` as a reference or a key of `ACTIVATIONS`, also in the form `nn.ReLU`."""
    if not isinstance(value, str) or is_reference(value):
        return parse_reference(value)
    name = value.removeprefix("torch.").removeprefix("nn.").lower()
    return _parse_activation_name(name.replace("leakyrelu", "leaky_relu"))


def parse_points(value: Any) -> tuple[tuple[float, float], ...]:
    """Parse `value` as a non-empty list of `[timestep, value]` pairs with increasing timesteps."""
    expected = "a list of [timestep, value] pairs with increasing timesteps"
    points = []
    try:
        for pair in _parse_sequence(value):
            timestep, point_value = _parse_sequence(pair)
            points.append((parse_non_negative(timestep), parse_non_negative(point_value)))
    except InvalidValueError, ValueError:
        raise InvalidValueError(expected) from None
    timesteps = [timestep for timestep, _ in points]
    if not points or any(earlier >= later for earlier, later in pairwise(timesteps)):
        raise InvalidValueError(expected)
    return tuple(points)


def parse_linear_decay(value: Any) -> Any:
    """Accept `value` if it is `lin_` followed by a positive initial value."""
    if not _is_prefixed_number(value, "lin_"):
        raise InvalidValueError("a linear decay such as 'lin_3e-4'")
    return value


def parse_learned_entropy(value: Any) -> Any:
    """Accept `value` if it is `auto`, or `auto_` followed by a positive initial coefficient."""
    if value != "auto" and not _is_prefixed_number(value, "auto_"):
        raise InvalidValueError("'auto' or, with an initial value, 'auto_0.1'")
    return value


def parse_frequency(value: Any) -> Any:
    """Parse `value`, a number of steps or `[count, unit]`, as SB3's `train_freq` pair."""
    if isinstance(value, list | tuple) and len(value) == 2:
        count, unit = value
        return parse_count(count), _parse_frequency_unit(unit)
    return parse_count(value), "step"


parse_schedule = make_union_parser(
    parse_non_negative, parse_points, parse_linear_decay, parse_reference
)


def _parse_sequence(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise InvalidValueError("a list")
    return list(value)


def _is_prefixed_number(value: Any, prefix: str) -> bool:
    if not isinstance(value, str) or not value.startswith(prefix):
        return False
    try:
        return float(value.removeprefix(prefix)) > 0
    except ValueError:
        return False
