"""Translating the `parameters` of a W&B sweep file to a spec's `config`."""

import math
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.spec import wandb_distributions
from tunecli.spec.diagnostics import (
    Diagnostics,
    KeyPath,
    format_for_message,
    format_path,
    suggest_name,
)
from tunecli.spec.domains import OPERATORS
from tunecli.spec.trees import compute_fingerprint
from tunecli.spec.wandb_distributions import PARAMETER_DEFAULTS, PARAMETER_NAMES

_KEYS_BY_DISTRIBUTION = {
    "constant": ("value",),
    "categorical": ("values",),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": ("min", "max"),
    **PARAMETER_NAMES,
}
_MAX_GRID_RANGE_LENGTH = 100_000


class ParameterTranslator:
    """Translates parameters for the search `method`, and adds problems to `diagnostics`."""

    def __init__(self, method: str, diagnostics: Diagnostics) -> None:
        self._method = method
        self._diagnostics = diagnostics

    def translate_group(self, parameters: Any, path: KeyPath) -> dict[Any, Any]:
        """Return the config for `parameters`, the value at `path` in the sweep file."""
        if not isinstance(parameters, dict):
            message = f"{format_path(path)} must be a mapping, not {format_for_message(parameters)}"
            self._diagnostics.add_error(path, message)
            return {}
        config = {}
        for name, definition in parameters.items():
            try:
                if len(parameters) == 1 and name in OPERATORS:
                    raise TuneError("a group's only parameter cannot be named like an operator")
                config[name] = self._translate_parameter(definition, (*path, name))
            except TuneError as error:
                self._diagnostics.add_error((*path, name), f"parameter {name!r}: {error}")
        return config

    def _translate_parameter(self, definition: Any, path: KeyPath) -> Any:
        if not isinstance(definition, dict):
            key = "values" if isinstance(definition, list) else "value"
            raise TuneError(f"expected a mapping\nWrite {{{key}: ...}} around its value.")
        if "parameters" in definition:
            return self.translate_group(definition["parameters"], (*path, "parameters"))
        name = _infer_distribution(definition)
        for key in definition:
            if key != "distribution" and key not in _KEYS_BY_DISTRIBUTION[name]:
                self._diagnostics.add_note((*path, key), f"{name} ignores {key}, as in W&B")
        if name == "constant":
            return _escape_value(_get_required(definition, "value"))
        if name.startswith("categorical"):
            return self._translate_categorical(name, definition, path)
        arguments = [_get_number(definition, key) for key in _KEYS_BY_DISTRIBUTION[name]]
        problem = wandb_distributions.find_argument_problem(name.removeprefix("int_"), arguments)
        if problem:
            raise TuneError(problem)
        if self._method == "grid":
            return {"grid_search": _list_grid_values(name, arguments)}
        if name.endswith("log_uniform") and 0 < arguments[0] < arguments[1] <= 1:
            message = (
                f"{name} takes natural exponents, so {path[-1]} is not between min and max. "
                f"For that range, use {name}_values"
            )
            self._diagnostics.add_note(path, message)
        return _build_operator(name, arguments)

    def _translate_categorical(self, name: str, definition: dict[Any, Any], path: KeyPath) -> Any:
        values = _get_required(definition, "values")
        if not isinstance(values, list) or not values:
            raise TuneError(f"values must be a non-empty list, not {format_for_message(values)}")
        if name == "categorical_w_probabilities":
            weights = _get_probabilities(definition, len(values))
            if self._method == "grid":
                raise TuneError("method grid cannot use probabilities")
            if self._method == "random":
                return {"eval": f"random.choices({values!r}, {weights!r})[0]"}
            self._diagnostics.add_note(
                (*path, "probabilities"), "with method bayes, probabilities only exclude values"
            )
            values = [value for value, weight in zip(values, weights, strict=True) if weight]
        if self._method != "grid":
            return {"choice": [_escape_value(value) for value in values]}
        distinct_values = {compute_fingerprint(value): value for value in values}
        return {"grid_search": [_escape_value(value) for value in distinct_values.values()]}


def _infer_distribution(definition: dict[Any, Any]) -> str:
    name = definition.get("distribution")
    if name in (None, "categorical") and "probabilities" in definition:
        return "categorical_w_probabilities"
    if name is not None:
        if str(name) not in _KEYS_BY_DISTRIBUTION:
            hint = suggest_name(name, _KEYS_BY_DISTRIBUTION)
            raise TuneError(f"unknown distribution {format_for_message(name)}{hint}")
        return str(name)
    if "values" in definition:
        return "categorical"
    if "value" in definition:
        return "constant"
    if "min" not in definition or "max" not in definition:
        raise TuneError("it needs value, values, min and max, distribution or parameters")
    if type(definition["min"]) is int and type(definition["max"]) is int:
        return "int_uniform"
    return "uniform"


def _get_required(definition: dict[Any, Any], key: str) -> Any:
    if key not in definition:
        raise TuneError(f"its distribution needs {key}")
    return definition[key]


def _get_number(definition: dict[Any, Any], key: str) -> float:
    value = _get_required(PARAMETER_DEFAULTS | definition, key)
    try:
        if not isinstance(value, bool) and math.isfinite(float(value)):
            return value if isinstance(value, int) else float(value)
    except TypeError, ValueError, OverflowError:
        pass
    raise TuneError(f"{key} must be a finite number, not {format_for_message(value)}")


def _get_probabilities(definition: dict[Any, Any], value_count: int) -> list[float]:
    weights = _get_required(definition, "probabilities")
    is_valid = (
        isinstance(weights, list)
        and len(weights) == value_count
        and all(type(weight) in (int, float) and 0 <= weight <= 1 for weight in weights)
        and math.isclose(sum(weights), 1, abs_tol=1e-3)
    )
    if not is_valid:
        raise TuneError(
            f"probabilities must be {value_count} numbers that sum to 1, "
            f"not {format_for_message(weights)}"
        )
    return list(weights)


def _escape_value(value: Any) -> Any:
    """Return `value` in a form in which no mapping is read as an operator or as a range."""
    if isinstance(value, dict):
        return {"literal": value}
    if isinstance(value, list):
        return [_escape_value(item) for item in value]
    return value


def _get_integer_bounds(arguments: list[float]) -> list[int]:
    """Return the inclusive bounds `arguments` as a half-open range."""
    if any(bound != int(bound) for bound in arguments):
        raise TuneError(f"int_uniform needs integers as min and max, not {arguments}")
    return [int(arguments[0]), int(arguments[1]) + 1]


def _list_grid_values(name: str, arguments: list[float]) -> list[float]:
    if name == "int_uniform":
        arguments = [*_get_integer_bounds(arguments), 1]
    elif name != "q_uniform":
        raise TuneError(
            f"method grid cannot enumerate {name}\nList its values, or use method random or bayes."
        )
    lower, upper, step = arguments
    length = (upper - lower) / step  # As in W&B, `q_uniform` excludes its upper bound here.
    if length > _MAX_GRID_RANGE_LENGTH:
        raise TuneError(f"a range in a grid may have at most {_MAX_GRID_RANGE_LENGTH:,} values")
    count = max(1, math.ceil(length - 1e-9))
    return [wandb_distributions.multiply_step(step, index, lower) for index in range(count)]


def _build_operator(name: str, arguments: list[float]) -> dict[str, Any]:
    first, second = arguments[:2]
    match name:
        case "int_uniform":
            return {"randint": _get_integer_bounds(arguments)}
        case "uniform":
            return {"uniform": arguments}
        case "log_uniform_values" | "inv_log_uniform_values":
            return {"loguniform": arguments}
        case "log_uniform":
            return {"loguniform": [math.exp(first), math.exp(second)]}
        case "inv_log_uniform":
            return {"loguniform": [math.exp(-second), math.exp(-first)]}
        case "normal":
            return {"randn": arguments}
    return {"wandb_distribution": [name, *arguments]}
