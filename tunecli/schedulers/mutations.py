"""PBT's config mutations. A mutated value keeps its type and stays inside its declared bounds."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random
from typing import Any

from tunecli import plugins, registry
from tunecli.model.errors import TuneError
from tunecli.model.keys import ABSENT, normalize_key
from tunecli.model.serialization import describe_object, format_value
from tunecli.spec import domains, trees
from tunecli.spec.domains import Choice, Domain, Interval, Normal
from tunecli.spec.resolver import call_with_seeded_globals

Config = dict[Any, Any]
KeyPath = tuple[Any, ...]
#: A user's function, or a reference to one that is loaded when it is first called.
UserFunction = Callable[..., Any] | str
#: What a mutated key's values are sampled from.
ValueSource = Domain | UserFunction

RESAMPLE_PROBABILITY = 0.25
PERTURBATION_FACTORS = (1.2, 0.8)


class Explorer:
    """Performs PBT's explore step. The parameters are options of `PopulationBasedTraining`."""

    def __init__(
        self,
        mutations: Mapping[Any, Any] | None,
        resample_probability: float,
        perturbation_factors: Sequence[float],
        custom_explore_fn: UserFunction | None,
    ) -> None:
        if not (mutations is None or isinstance(mutations, Mapping)):
            raise TuneError(
                f"pbt: hyperparam_mutations must be a mapping of config keys, not {mutations!r}"
            )
        if not (mutations or custom_explore_fn):
            raise TuneError(
                "pbt has nothing to explore: set hyperparam_mutations, as in "
                "{lr: {loguniform: [1e-5, 0.1]}}, or custom_explore_fn"
            )
        if not (custom_explore_fn is None or _is_function(custom_explore_fn)):
            raise TuneError(
                "pbt: custom_explore_fn must be a function or file.py:name, "
                f"not {custom_explore_fn!r}"
            )
        if not (isinstance(perturbation_factors, Sequence) and len(perturbation_factors) == 2):
            raise TuneError(
                f"pbt: perturbation_factors must be two numbers, not {perturbation_factors!r}"
            )
        self._sources = dict(_parse_mutations(trees.copy_tree(dict(mutations or {})), ()))
        self._resample_probability = plugins.validate_number(
            "resample_probability", resample_probability, minimum=0, maximum=1
        )
        self._factors = [
            plugins.validate_number("perturbation_factors", factor, greater_than=0)
            for factor in perturbation_factors
        ]
        self._custom_explore_fn = custom_explore_fn

    def get_config_keys(self) -> tuple[str, ...]:
        """Return the mutated config paths, as "a/b"."""
        return tuple(normalize_key("/".join(map(str, keys))) for keys in self._sources)

    def get_ignored_option_warnings(self) -> list[str]:
        """Return a warning for each option that none of the mutations uses."""
        warnings = []
        if not self._sources and self._resample_probability != RESAMPLE_PROBABILITY:
            warnings.append("pbt: resample_probability has no effect without hyperparam_mutations")
        has_only_choices = all(isinstance(source, Choice) for source in self._sources.values())
        is_never_scaled = has_only_choices or self._resample_probability == 1
        if is_never_scaled and tuple(self._factors) != PERTURBATION_FACTORS:
            warnings.append(
                "pbt: perturbation_factors has no effect: it scales only those mutations that are "
                "distributions or functions, when they are not resampled"
            )
        return warnings

    def set_base_dir(self, base_dir: str) -> None:
        """Resolve references from `base_dir`. Raises TuneError if a referenced file is missing."""
        self._base_dir = base_dir
        for source in (*self._sources.values(), self._custom_explore_fn):
            if isinstance(source, str):
                registry.get_reference_path(source, base_dir)

    def fill_missing_keys(self, config: Config, rng: Random) -> Config:
        """Return `config` with a value, sampled with `rng`, for each mutated key that it lacks."""
        for keys, source in self._sources.items():
            path = _resolve_path(config, keys)
            if trees.get_value_at(config, path) is ABSENT:
                config = _replace_value(config, path, self._sample_value(source, rng))
        return config

    def mutate_config(self, config: Config, rng: Random) -> Config:
        """Return a copy of `config` in which each mutated key is perturbed or resampled."""
        for keys, source in self._sources.items():
            path = _resolve_path(config, keys)
            value = ABSENT
            if rng.random() >= self._resample_probability:
                value = _perturb_value(trees.get_value_at(config, path), source, self._factors, rng)
            if value is ABSENT:
                value = self._sample_value(source, rng)
            config = _replace_value(config, path, value)
        if self._custom_explore_fn:
            # Copied, since such functions modify their argument and the source trial still runs.
            config = self._call_function(self._custom_explore_fn, rng, trees.copy_tree(config))
            if not isinstance(config, dict):
                raise TuneError(f"pbt: custom_explore_fn must return the config, not {config!r}")
        return config

    def describe_changes(self, old_config: Config, new_config: Config) -> list[str]:
        """Return text such as "lr=0.012" for each mutated key that differs in `new_config`."""
        changes = []
        for keys in self._sources:
            path = _resolve_path(new_config, keys)
            value = trees.get_value_at(new_config, path)
            if value is ABSENT:
                continue
            value_text = format_value(value)
            if value_text != format_value(trees.get_value_at(old_config, path)):
                changes.append(f"{'/'.join(map(str, path))}={value_text}")
        return changes

    def _sample_value(self, source: ValueSource, rng: Random) -> Any:
        if isinstance(source, Domain):
            return source.draw_value(rng)
        return self._call_function(source, rng)

    def _call_function(self, function: UserFunction, rng: Random, *arguments: Any) -> Any:
        name = function if isinstance(function, str) else describe_object(function)
        try:
            if callable(function):
                loaded_function = function
            else:
                loaded_function = registry.load_reference(function, self._base_dir)
            value = call_with_seeded_globals(lambda: loaded_function(*arguments), rng)
        except Exception as error:
            raise TuneError(f"pbt: {name} raised {type(error).__name__}: {error}") from error
        if getattr(value, "shape", None) == ():  # A NumPy or PyTorch scalar.
            return value.item()
        return value


def _is_function(value: Any) -> bool:
    return callable(value) or registry.is_reference(value)


def _parse_mutations(
    mutations: Config, parent_keys: KeyPath
) -> Iterator[tuple[KeyPath, ValueSource]]:
    for key, mutation in mutations.items():
        keys = (*parent_keys, key)
        if trees.is_mapping(mutation) and mutation and not _find_misspelled_operator(mutation):
            yield from _parse_mutations(mutation, keys)
            continue
        try:
            yield keys, _parse_value_source(mutation)
        except TuneError as error:
            raise TuneError(f"hyperparam_mutations.{'.'.join(map(str, keys))}: {error}") from None


def _find_misspelled_operator(mutation: Any) -> str | None:
    """Return the operator that `mutation` misspells, which would otherwise be a nested key."""
    from difflib import get_close_matches

    if not (trees.is_mapping(mutation) and len(mutation) == 1):
        return None
    [(key, value)] = mutation.items()
    if type(value) is not list:
        return None
    name = str(key).lower().removeprefix("tune.")
    return next(iter(get_close_matches(name, domains.OPERATORS, n=1, cutoff=0.85)), None)


def _parse_value_source(mutation: Any) -> ValueSource:
    if _is_function(mutation):
        function: UserFunction = mutation
        return function
    intended_name = _find_misspelled_operator(mutation)
    if intended_name:
        [name] = mutation
        raise TuneError(f"unknown distribution {str(name)!r}. Did you mean {intended_name!r}?")
    domain: Domain | None
    if isinstance(mutation, list | tuple | range) or getattr(mutation, "ndim", 0) == 1:
        domain = domains.choice(mutation)
    else:
        domain = domains.parse_domain(mutation)
    if domain is None:
        raise TuneError(
            "expected a list of values, a distribution such as {uniform: [0, 1]} or a function, "
            f"not {domains.get_operator_name(mutation) or format_value(mutation)}"
        )
    if isinstance(domain, Choice) and trees.find_operators(domain.options):
        raise TuneError("the listed values must be constants, not distributions")
    return domain


def _resolve_path(config: Config, keys: KeyPath) -> KeyPath:
    """Return the path in `config` for the nested `keys`, each of which may have the form `a/b`."""
    path: KeyPath = ()
    for key in keys:
        path += trees.parse_key_path(trees.get_value_at(config, path), key)
    return path


def _replace_value(config: Config, path: KeyPath, value: Any) -> Config:
    try:
        new_config: Config = trees.replace_value_at(config, path, value)
    except TuneError as error:
        raise TuneError(f"pbt: hyperparam_mutations does not fit the config: {error}") from None
    return new_config


def _perturb_value(value: Any, source: ValueSource, factors: list[float], rng: Random) -> Any:
    """Return a neighbour of `value`, or ABSENT if it has none and must be resampled."""
    if isinstance(source, Choice):
        return _perturb_option(value, source, rng)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return ABSENT
    scaled = value * rng.choice(factors)
    if not math.isfinite(scaled):
        return ABSENT
    if not isinstance(source, Interval | Normal):
        if isinstance(value, int):
            # Without bounds, 0 is avoided: few counts may be 0, and no factor changes it again.
            return _round_to_new_step(value, scaled, 1) or value
        return scaled
    if source.q:
        if value == 0:
            scaled = rng.choice((-1, 1)) * source.q
        scaled = _round_to_new_step(value, scaled, source.q)
    if isinstance(source, Interval):
        return min(max(scaled, source.lower), source.upper)
    return scaled


def _perturb_option(value: Any, choice: Choice, rng: Random) -> Any:
    fingerprints = [_compute_option_fingerprint(option) for option in choice.options]
    fingerprint = _compute_option_fingerprint(value)
    if fingerprint not in fingerprints:
        return ABSENT
    index = fingerprints.index(fingerprint) + rng.choice((-1, 1))
    return choice.options[min(max(index, 0), len(fingerprints) - 1)]


def _compute_option_fingerprint(value: Any) -> object:
    """Return a comparison key for `value` that is the same for 1 and 1.0."""
    if type(value) is int and abs(value) < 2**53:
        value = float(value)
    return trees.compute_fingerprint(value)


def _round_to_new_step(value: float, target: float, step: float) -> float:
    """Return the multiple of `step` nearest to `target`, at least one step from `value`."""
    step_count = round(target / step)
    if step_count == round(value / step):
        if target > value:
            step_count += 1
        elif target < value:
            step_count -= 1
    if isinstance(step, int):
        return step_count * step
    return float(f"{step_count * step:.15g}")
