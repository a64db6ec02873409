"""The quantile functions of the numeric distributions of W&B sweeps."""

import math
from collections.abc import Sequence
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.spec.diagnostics import format_for_message

#: The parameters of each distribution. With the prefix `q_`, it also has the step `q`.
_PARAMETER_NAMES = {
    "uniform": ("min", "max"),
    "log_uniform": ("min", "max"),
    "log_uniform_values": ("min", "max"),
    "inv_log_uniform": ("min", "max"),
    "inv_log_uniform_values": ("min", "max"),
    "normal": ("mu", "sigma"),
    "log_normal": ("mu", "sigma"),
    "beta": ("a", "b"),
}
PARAMETER_NAMES: dict[str, tuple[str, ...]] = {
    **_PARAMETER_NAMES,
    **{f"q_{name}": (*names, "q") for name, names in _PARAMETER_NAMES.items()},
}
PARAMETER_DEFAULTS = {"mu": 0.0, "sigma": 1.0, "a": 1.0, "b": 1.0, "q": 1}
#: The exponential of a greater number overflows a float.
_MAX_EXPONENT = 700


def parse_operator(items: Any) -> tuple[str, tuple[float, ...]]:
    """Return the name and the arguments in `items`, a `wandb_distribution`, or raise TuneError."""
    if not isinstance(items, list | tuple) or not items or str(items[0]) not in PARAMETER_NAMES:
        raise TuneError(
            f"wandb_distribution takes [name, *arguments], not {format_for_message(items)}\n"
            f"The names are: {', '.join(PARAMETER_NAMES)}."
        )
    name, *arguments = items
    are_numbers = all(type(item) in (int, float) and abs(item) < 1e300 for item in arguments)
    if not are_numbers or len(arguments) != len(PARAMETER_NAMES[name]):
        raise TuneError(f"{name} takes finite numbers as {', '.join(PARAMETER_NAMES[name])}")
    problem = find_argument_problem(name, arguments)
    if problem:
        raise TuneError(problem)
    return name, tuple(arguments)


def find_argument_problem(name: str, arguments: Sequence[float]) -> str | None:
    """Return why `arguments`, in the order of `PARAMETER_NAMES[name]`, are invalid, or None."""
    values = dict(zip(PARAMETER_NAMES[name], arguments, strict=True))
    positive_keys = ["sigma", "a", "b", "q"]
    if name.endswith("_values"):
        positive_keys.append("min")
    for key in positive_keys:
        if values.get(key, 1) <= 0:
            return f"{name} needs {key} above 0, not {values[key]}"
    if values.get("min", 0) > values.get("max", 0):
        return f"{name} needs min below max, but {values['min']} is above {values['max']}"
    if name.endswith("log_uniform") and max(map(abs, arguments[:2])) > _MAX_EXPONENT:
        return f"{name} takes natural exponents as min and max. For values, use {name}_values"
    return None


def compute_quantile(name: str, arguments: Sequence[float], fraction: float) -> float:
    """Return the value of the distribution `name` at the cumulative probability `fraction`.

    With the prefix `q_` it is a multiple of `q`, which may lie outside the bounds as in W&B, and an
    integer if `q` is one.
    """
    first, second, *steps = arguments
    fraction = min(max(fraction, 2**-53), 1 - 2**-53)
    match name.removeprefix("q_"):
        case "uniform":
            value = first + (second - first) * fraction
        case "log_uniform":
            value = math.exp(first + (second - first) * fraction)
        case "inv_log_uniform":
            value = math.exp((second - first) * fraction - second)
        case "log_uniform_values" | "inv_log_uniform_values":
            value = first * (second / first) ** fraction
        case "beta":
            from scipy.special import betaincinv

            value = float(betaincinv(first, second, fraction))
        case _:
            from statistics import NormalDist

            value = NormalDist(first, second).inv_cdf(fraction)
            if name.endswith("log_normal"):
                value = math.exp(min(value, _MAX_EXPONENT))
    if not steps:
        return value
    return multiply_step(steps[0], round(value / steps[0]))


def multiply_step(step: float, count: int, offset: float = 0) -> float:
    """Return `offset + step * count`, as 0.3 and not as 0.30000000000000004."""
    value = offset + step * count
    if isinstance(value, int):
        return value
    return float(f"{value:.15g}")
