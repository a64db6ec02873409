"""Distributions, and the Python constructors of search-space operators under Ray's names."""

import math
import random
from collections.abc import Callable, Iterable
from contextlib import suppress
from numbers import Real
from typing import Any

from msgspec import Struct

from tunecli.model.errors import TuneError
from tunecli.model.signatures import get_signature
from tunecli.spec import wandb_distributions
from tunecli.spec.diagnostics import format_for_message


class Domain(Struct, frozen=True):
    """The base class of distributions."""

    def get_quantile(self, fraction: float) -> Any:
        """Return the value at the cumulative probability `fraction`, which is in [0, 1)."""
        raise NotImplementedError

    def to_operator(self) -> dict[str, Any]:
        """Return this domain in the syntax of a spec file."""
        raise NotImplementedError

    def draw_value(self, rng: random.Random) -> Any:
        """Sample one value from `rng`."""
        return self.get_quantile(rng.random())

    def sample(self, spec: Any = None, size: int = 1, random_state: Any = None) -> Any:
        """Sample one value, or a list of values if `size` is not 1.

        Args:
            spec: Unused; Ray's signature has it.
            size: The number of values.
            random_state: A seed or a generator. Default: the global generator of `random`.
        """
        if isinstance(random_state, int):
            rng: Any = random.Random(random_state)
        else:
            rng = random_state or random
        values = [self.draw_value(rng) for _ in range(size)]
        if size == 1:
            return values[0]
        return values


class Interval(Domain, frozen=True):
    """Numbers from `lower` to `upper`, which are multiples of `q` unless it is None.

    Both bounds are inclusive, so `randint(0, 10)` has `upper` 9. Integers always have a `q`.
    """

    lower: float
    upper: float
    log: bool = False
    q: float | None = None
    integer: bool = False

    def get_quantile(self, fraction: float) -> float:
        if self.integer and self.q:
            first = self.lower // self.q
            last = self.upper // self.q
            if self.log:
                index = math.floor(self._interpolate_bounds(first, last + 1, fraction))
                return min(max(index, first), last) * self.q
            return min(first + int(fraction * (last + 1 - first)), last) * self.q
        value = self._interpolate_bounds(self.lower, self.upper, fraction)
        return min(max(_round_to_multiple(value, self.q), self.lower), self.upper)

    def to_operator(self) -> dict[str, Any]:
        name = "randint" if self.integer else "uniform"
        if self.log:
            name = f"log{name}"
        if self.integer and self.q == 1:
            return {name: [self.lower, self.upper + 1]}
        return _make_operator(name, [self.lower, self.upper], self.q)

    def _interpolate_bounds(self, lower: float, upper: float, fraction: float) -> float:
        if self.log:
            return math.exp(math.log(lower) * (1 - fraction) + math.log(upper) * fraction)
        return lower * (1 - fraction) + upper * fraction


class Normal(Domain, frozen=True):
    """A normal distribution, rounded to multiples of `q` unless it is None."""

    mean: float = 0.0
    sd: float = 1.0
    q: float | None = None

    def get_quantile(self, fraction: float) -> float:
        from statistics import NormalDist

        clamped_fraction = min(max(fraction, 2**-53), 1 - 2**-53)
        return _round_to_multiple(NormalDist(self.mean, self.sd).inv_cdf(clamped_fraction), self.q)

    def to_operator(self) -> dict[str, Any]:
        return _make_operator("randn", [self.mean, self.sd], self.q)


class WandbDistribution(Domain, frozen=True):
    """The W&B sweep distribution `name`, whose `arguments` are in the order of its parameters."""

    name: str
    arguments: tuple[float, ...]

    def get_quantile(self, fraction: float) -> float:
        return wandb_distributions.compute_quantile(self.name, self.arguments, fraction)

    def to_operator(self) -> dict[str, Any]:
        return {"wandb_distribution": [self.name, *self.arguments]}


class Choice(Domain, frozen=True):
    """Equally likely `options`, which are unresolved and so may contain operators."""

    options: tuple[Any, ...]

    def get_option_index(self, fraction: float) -> int:
        """Return the index of the option at the cumulative probability `fraction`."""
        return min(int(fraction * len(self.options)), len(self.options) - 1)

    def get_quantile(self, fraction: float) -> Any:
        return self.options[self.get_option_index(fraction)]

    def to_operator(self) -> dict[str, Any]:
        return {"choice": list(self.options)}


class Sampled(Struct, frozen=True):
    """The return value of `sample_from`."""

    func: Callable[..., Any]

    def to_operator(self) -> dict[str, Any]:
        """Return the `eval` operator that represents `func` in a spec."""
        return {"eval": self.func}

    def sample(self, spec: Any = None) -> Any:
        """Call `func`, with `spec` if it accepts an argument."""
        try:
            get_signature(self.func).bind(spec)
        except TypeError, ValueError:
            return self.func()
        return self.func(spec)


def grid_search(values: Iterable[Any]) -> dict[str, list[Any]]:
    """Run a trial for every value, in every combination with the other grids.

    Args:
        values: At least one value. They may contain operators.
    """
    return {"grid_search": to_option_list("grid_search", values)}


def sample_from(func: Callable[..., Any]) -> Sampled:
    """Compute the value for each trial by calling a function.

    Args:
        func: Takes no argument, or one that supports both `spec.config.lr` and `config["lr"]`.
    """
    if not callable(func):
        raise TuneError(f"sample_from needs a function, not {format_for_message(func)}")
    return Sampled(func)


def choice(categories: Iterable[Any]) -> Choice:
    """Sample one of the given values, each with the same probability.

    Args:
        categories: At least one value. They may contain operators.
    """
    return Choice(tuple(to_option_list("choice", categories)))


def uniform(lower: float, upper: float) -> Interval:
    """Sample a float uniformly.

    Args:
        lower: The lower bound.
        upper: The upper bound.
    """
    return _make_float_interval("uniform", lower, upper)


def quniform(lower: float, upper: float, q: float) -> Interval:
    """Sample a float uniformly, and round it to a multiple of `q`.

    Args:
        lower: The lower bound, a multiple of `q`.
        upper: The upper bound, a multiple of `q`.
        q: The step, above 0.
    """
    return _make_float_interval("quniform", lower, upper, _parse_positive("quniform", "q", q))


def loguniform(lower: float, upper: float, base: float = 10) -> Interval:
    """Sample a float whose logarithm is uniform.

    Args:
        lower: The lower bound, above 0.
        upper: The upper bound.
        base: Accepted as in Ray. The distribution is the same in every base.
    """
    return _make_float_interval("loguniform", lower, upper)


def qloguniform(lower: float, upper: float, q: float, base: float = 10) -> Interval:
    """Sample a float whose logarithm is uniform, and round it to a multiple of `q`.

    Args:
        lower: The lower bound, a multiple of `q` above 0.
        upper: The upper bound, a multiple of `q`.
        q: The step, above 0.
        base: Accepted as in Ray. The distribution is the same in every base.
    """
    return _make_float_interval("qloguniform", lower, upper, _parse_positive("qloguniform", "q", q))


def randn(mean: float = 0.0, sd: float = 1.0) -> Normal:
    """Sample a normally distributed float.

    Args:
        mean: The mean.
        sd: The standard deviation, above 0.
    """
    return Normal(_parse_number("randn", mean), _parse_positive("randn", "sd", sd))


def qrandn(mean: float, sd: float, q: float) -> Normal:
    """Sample a normally distributed float, and round it to a multiple of `q`.

    Args:
        mean: The mean.
        sd: The standard deviation, above 0.
        q: The step, above 0.
    """
    return Normal(
        _parse_number("qrandn", mean),
        _parse_positive("qrandn", "sd", sd),
        _parse_positive("qrandn", "q", q),
    )


def randint(lower: int, upper: int) -> Interval:
    """Sample an integer uniformly.

    Args:
        lower: The inclusive lower bound.
        upper: The exclusive upper bound.
    """
    return _make_integer_interval("randint", lower, upper, 1)


def qrandint(lower: int, upper: int, q: int = 1) -> Interval:
    """Sample a multiple of `q` uniformly.

    Args:
        lower: The inclusive lower bound.
        upper: The upper bound, which is inclusive unless `q` is 1.
        q: The step, an integer above 0.
    """
    return _make_integer_interval("qrandint", lower, upper, q)


def lograndint(lower: int, upper: int, base: float = 10) -> Interval:
    """Sample a float whose logarithm is uniform, and round it down to an integer.

    Args:
        lower: The inclusive lower bound, above 0.
        upper: The exclusive upper bound.
        base: Accepted as in Ray. The distribution is the same in every base.
    """
    return _make_integer_interval("lograndint", lower, upper, 1)


def qlograndint(lower: int, upper: int, q: int, base: float = 10) -> Interval:
    """Sample a multiple of `q` log-uniformly.

    Args:
        lower: The inclusive lower bound, above 0.
        upper: The upper bound, which is inclusive unless `q` is 1.
        q: The step, an integer above 0.
        base: Accepted as in Ray. The distribution is the same in every base.
    """
    return _make_integer_interval("qlograndint", lower, upper, q)


#: The constructor and parameter names of each numeric operator.
NUMERIC_OPERATORS: dict[str, tuple[Callable[..., Domain], tuple[str, ...]]] = {
    "uniform": (uniform, ("lower", "upper")),
    "quniform": (quniform, ("lower", "upper", "q")),
    "loguniform": (loguniform, ("lower", "upper")),
    "qloguniform": (qloguniform, ("lower", "upper", "q")),
    "randn": (randn, ("mean", "sd")),
    "qrandn": (qrandn, ("mean", "sd", "q")),
    "randint": (randint, ("lower", "upper")),
    "qrandint": (qrandint, ("lower", "upper", "q")),
    "lograndint": (lograndint, ("lower", "upper")),
    "qlograndint": (qlograndint, ("lower", "upper", "q")),
}
#: Shorter argument lists that are valid because Ray's signatures have defaults for the rest.
_SHORT_ARGUMENT_COUNTS = {"randn": 0, "qrandint": 2}
OPERATORS = frozenset(
    {*NUMERIC_OPERATORS, "grid_search", "choice", "eval", "literal", "wandb_distribution"}
)


def get_operator_name(value: Any) -> str | None:
    """Return the key of `value` if it is a dict whose only key is in OPERATORS, else None."""
    if type(value) is not dict or len(value) != 1:
        return None
    [name] = value
    if name in OPERATORS:
        return str(name)
    return None


def parse_domain(value: Any) -> Domain | None:
    """Return the domain that `value` is or describes, or None. Raises TuneError if malformed."""
    if isinstance(value, Domain):
        return value
    name = get_operator_name(value)
    if name == "choice":
        return choice(value[name])
    if name == "wandb_distribution":
        return WandbDistribution(*wandb_distributions.parse_operator(value[name]))
    if name is None or name not in NUMERIC_OPERATORS:
        return None
    constructor, parameters = NUMERIC_OPERATORS[name]
    arguments = value[name]
    valid_counts = {len(parameters), _SHORT_ARGUMENT_COUNTS.get(name)}
    if not isinstance(arguments, list | tuple) or len(arguments) not in valid_counts:
        raise TuneError(
            f"{name} takes [{', '.join(parameters)}], not {format_for_message(arguments)}"
        )
    return constructor(*arguments)


def to_option_list(name: str, values: Any) -> list[Any]:
    """Return `values` as the options of the operator `name`. Raises TuneError if there are none."""
    if isinstance(values, str | bytes | dict) or not isinstance(values, Iterable):
        raise TuneError(f"{name} takes a list of values, not {format_for_message(values)}")
    if getattr(values, "ndim", None) == 1 and hasattr(values, "tolist"):
        values = values.tolist()
    options = list(values)
    if isinstance(values, set | frozenset):
        # A set's order differs between processes, and the order determines the seeded samples.
        options.sort(key=repr)
    if not options:
        raise TuneError(f"{name} needs at least one value")
    return options


def _make_operator(name: str, arguments: list[float], q: float | None) -> dict[str, Any]:
    if q is None:
        return {name: arguments}
    return {f"q{name}": [*arguments, q]}


def _round_to_multiple(value: float, q: float | None) -> float:
    if q is None or not math.isfinite(value / q):
        return value
    return float(f"{round(value / q) * q:.15g}")  # 0.3, and not 0.30000000000000004.


def _parse_number(name: str, value: Any) -> float:
    if isinstance(value, Real | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            number = float(value)
            if math.isfinite(number):
                return number
    raise TuneError(f"{name} takes finite numbers, not {format_for_message(value)}")


def _parse_integer(name: str, value: Any) -> int:
    number = _parse_number(name, value)
    if not number.is_integer():
        raise TuneError(f"{name} takes integers, not {format_for_message(value)}")
    if type(value) is int:  # A float cannot represent every large integer.
        return value
    return int(number)


def _parse_positive(name: str, parameter: str, value: Any) -> float:
    number = _parse_number(name, value)
    if number <= 0:
        raise TuneError(f"{name} needs {parameter} above 0, not {format_for_message(value)}")
    return number


def _check_bounds(name: str, lower: float, upper: float) -> None:
    if lower > upper:
        raise TuneError(f"{name} takes the lower bound first, but {lower:g} is above {upper:g}")
    if "log" in name:
        _parse_positive(name, "a lower bound", lower)


def _make_float_interval(name: str, lower: Any, upper: Any, q: float | None = None) -> Interval:
    lower = _parse_number(name, lower)
    upper = _parse_number(name, upper)
    _check_bounds(name, lower, upper)
    for bound in (lower, upper):
        if not math.isclose(bound, _round_to_multiple(bound, q)):
            raise TuneError(f"{name} needs bounds that are multiples of {q:g}, unlike {bound:g}")
    return Interval(lower, upper, "log" in name, q)


def _make_integer_interval(name: str, lower: Any, upper: Any, q: Any) -> Interval:
    lower = _parse_integer(name, lower)
    upper = _parse_integer(name, upper)
    q = _parse_integer(name, q)
    _parse_positive(name, "q", q)
    _check_bounds(name, lower, upper)
    _parse_number(name, upper - lower)  # Sampling converts the width to a float.
    first = -(-lower // q) * q  # Rounds up, in integer arithmetic.
    if q == 1:
        last = upper - 1
        reason = "the upper bound is exclusive"
    else:
        last = upper // q * q
        reason = f"it contains no multiple of {q}"
    if first > last:
        raise TuneError(f"{name} has an empty range from {lower} to {upper}: {reason}")
    return Interval(first, last, "log" in name, q, integer=True)
