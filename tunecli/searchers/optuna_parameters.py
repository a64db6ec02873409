"""The search space as a user's Optuna sampler sees it: with real names, ranges and options."""

from collections.abc import Mapping
from typing import Any

from tunecli.searchers.encoding import decode_coordinate, encode_number, encode_option
from tunecli.spec.domains import Choice, Domain, Interval, Normal

_PRIMITIVE_TYPES = (type(None), bool, int, float, str)


class ParameterMapper:
    """Maps the operators of one study to Optuna parameters.

    Values are as `SearchSpace.resolve_point` takes them: a number, or an option's index.
    """

    def __init__(self) -> None:
        self._parameter_names: dict[str, str] = {}
        self._signatures: dict[str, object] = {}

    def suggest_value(self, trial: Any, operator_name: str, domain: Domain) -> Any:
        """Return the value that the Optuna `trial` gives the operator `operator_name`."""
        name = self._get_parameter_name(operator_name, domain, trial.params)
        if isinstance(domain, Choice):
            categories = _get_categories(domain)
            return categories.index(trial.suggest_categorical(name, categories))
        if isinstance(domain, Normal):
            value = trial.suggest_float(
                name, decode_coordinate(domain, 0), decode_coordinate(domain, 1), step=domain.q
            )
            return _round_to_step(value, domain.q)
        if not isinstance(domain, Interval):
            return decode_coordinate(domain, trial.suggest_float(name, 0, 1))
        # Optuna has no step on a logarithmic scale.
        step = None if domain.log else domain.q
        if domain.integer:
            value = trial.suggest_int(
                name, domain.lower, domain.upper, step=step or 1, log=domain.log
            )
            return round(_round_to_step(value, domain.q) if domain.log else value)
        value = trial.suggest_float(name, domain.lower, domain.upper, step=step, log=domain.log)
        return _round_to_step(value, domain.q)

    def build_parameters(
        self, values: Mapping[str, Any], domains: Mapping[str, Domain]
    ) -> dict[str, Any]:
        """Return `values`, which are by operator name, as `Study.enqueue_trial` takes them."""
        parameters: dict[str, Any] = {}
        for operator_name, value in values.items():
            domain = domains[operator_name]
            name = self._get_parameter_name(operator_name, domain, parameters)
            if isinstance(domain, Choice):
                value = _get_categories(domain)[value]
            parameters[name] = value
        return parameters

    def _get_parameter_name(
        self, operator_name: str, domain: Domain, used_names: Mapping[str, Any]
    ) -> str:
        """Return the operator's path, with its `@branch` suffix only if the path would conflict."""
        if operator_name not in self._parameter_names:
            path = operator_name.partition("@")[0]
            signature = _get_signature(domain)
            is_compatible = self._signatures.setdefault(path, signature) == signature
            is_free = is_compatible and path not in used_names
            self._parameter_names[operator_name] = path if is_free else operator_name
        return self._parameter_names[operator_name]


def to_unit_coordinate(domain: Domain, value: Any) -> float:
    """Return the position from 0 to 1, in `domain`, of a value from `suggest_value`."""
    if isinstance(domain, Choice):
        return encode_option(domain, value)
    return encode_number(domain, value)


def _get_categories(domain: Choice) -> list[Any]:
    """Return the options if Optuna can store and distinguish them, and otherwise their indices."""
    options = list(domain.options)
    is_primitive = all(isinstance(option, _PRIMITIVE_TYPES) for option in options)
    if is_primitive and len(set(options)) == len(options):
        return options
    return list(range(len(options)))


def _get_signature(domain: Domain) -> object:
    """Return what Optuna requires to be the same in all distributions of one parameter."""
    if isinstance(domain, Choice):
        return _get_categories(domain)
    if isinstance(domain, Interval):
        return domain.integer, domain.log
    return False, False


def _round_to_step(value: float, step: float | None) -> float:
    if step is None:
        return float(value)
    return float(f"{round(value / step) * step:.15g}")
