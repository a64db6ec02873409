"""An experiment: a name and a validated spec."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from tunecli.model.errors import TuneError
from tunecli.model.plan import Plan, TrialSettings
from tunecli.model.serialization import get_callable_name
from tunecli.spec.diagnostics import (
    Diagnostics,
    KeyPath,
    SpecError,
    format_for_message,
    map_collecting_errors,
)
from tunecli.spec.key_aliases import translate_aliases
from tunecli.spec.key_checks import (
    check_key_combinations,
    check_name,
    check_size,
    infer_objective,
    normalise_values,
)
from tunecli.spec.overrides import Override, apply_overrides, replace_keys
from tunecli.spec.schema import get_searchable_keys, get_setting
from tunecli.spec.search_space import SearchSpace
from tunecli.spec.settings import apply_point_overrides, build_plan, build_trial_settings
from tunecli.spec.trees import (
    compute_fingerprint,
    copy_tree,
    find_operators,
    get_children,
    remove_operators,
)
from tunecli.spec.validation import coerce_and_validate


class Experiment:
    """A validated spec with a name. Functions, classes and other objects in it are never copied.

    Args:
        name: The name of the experiment and of its directory. Default: derived from `run`.
        run: The trainable, or a reference to it such as `train.py:train`.
        base_dir: The directory that input paths are relative to. Default: the current directory.
        **keys: The other keys of a spec file.

    Raises:
        SpecError: With all errors in the spec.
    """

    name: str
    #: Whether the directory's name gets a date, as it does for a callable without a `name`.
    has_dated_directory: bool = False
    #: Whether the spec was translated from a W&B sweep file.
    is_from_sweep: bool = False
    #: The absolute directory that input paths are relative to.
    base_dir: str
    #: Has canonical keys only. `from_json(name, spec, base_dir)` returns an equal experiment.
    spec: dict[str, Any]
    notes: list[str]
    space: SearchSpace

    def __init__(
        self, name: str | None = None, run: Any = None, *, base_dir: Any = None, **keys: Any
    ) -> None:
        self.has_dated_directory = not name and callable(run)
        self._load_spec({"run": run, **keys}, base_dir, Diagnostics(name or _derive_name(run)))

    @classmethod
    def from_json(cls, name: str, spec: Mapping[str, Any], base_dir: Any = None) -> Experiment:
        """Create an experiment from a mapping. Raises SpecError if it is invalid.

        Args:
            name: The experiment's name, unless `spec` has the key `name`.
            spec: The keys of a spec file. It is not modified.
            base_dir: The directory that input paths are relative to. Default: the current one.
        """
        return cls.from_diagnostics(spec, base_dir, Diagnostics(name))

    @classmethod
    def from_diagnostics(
        cls, spec: Any, base_dir: Any, diagnostics: Diagnostics, overrides: Iterable[Override] = ()
    ) -> Experiment:
        """Create an experiment like `from_json`, with `overrides` applied to `spec`.

        `diagnostics` provides the name and the source location of each key.
        """
        experiment = cls.__new__(cls)
        experiment._load_spec(spec, base_dir, diagnostics, overrides)
        return experiment

    def with_spec(self, spec: dict[str, Any], overrides: Iterable[Override] = ()) -> Experiment:
        """Return a copy with `spec` and `overrides`. Errors still refer to the original file."""
        return self._copy_with(spec, self._diagnostics.copy_without_messages(), overrides)

    def with_changes(
        self, keys: Mapping[str, Any], overrides: Iterable[Override] = (), is_resume: bool = False
    ) -> Experiment:
        """Return a copy in which `keys`, which may be aliases, and `overrides` replace values.

        If `is_resume` is true, the name must not change, and a new config inherits `config.env`.
        """
        diagnostics = self._diagnostics.copy_without_messages()
        diagnostics.keeps_env |= is_resume
        keys = _copy_spec(keys, diagnostics)
        translate_aliases(keys, diagnostics)  # Two aliases of one key within `keys` must agree.
        spec = replace_keys(self.spec, keys, diagnostics)
        experiment = self._copy_with(spec, diagnostics, overrides)
        if is_resume and experiment.name != self.name:
            message = f"a resumed run keeps its name: {self.name!r} cannot be {experiment.name!r}"
            raise SpecError([experiment.format_error(("name",), message)])
        return experiment

    def get_setting(self, key: str) -> Any:
        """Return the value of the spec key `key`, else its default, else None."""
        return get_setting(self.spec, key)

    def build_plan(self, seed: int) -> Plan:
        """Return the engine's plan for this experiment, with `seed` as its seed."""
        diagnostics = self._diagnostics.copy_without_messages()
        plan = build_plan(self.spec, self.name, seed, self._get_trial_settings, diagnostics)
        return replace(plan, task_keys=self.space.task_keys)

    def format_error(self, path: KeyPath, message: str) -> str:
        """Return `message` with the file, line and source text of the key at `path`, if known."""
        return self._diagnostics.get_location(tuple(path)).format_error(message)

    def get_distinct_settings(self) -> list[TrialSettings]:
        """Return a bounded list of settings that has each `run` and the extremes of resources."""
        return list(self._distinct_settings)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Experiment) and self._get_identity() == other._get_identity()

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Experiment({self.name!r}, {format_for_message(self.spec)})"

    def _get_identity(self) -> tuple[str, str, str]:
        return self.name, self.base_dir, compute_fingerprint(self.spec)

    def _copy_with(
        self, spec: dict[str, Any], diagnostics: Diagnostics, overrides: Iterable[Override]
    ) -> Experiment:
        experiment = self.from_diagnostics(spec, self.base_dir, diagnostics, overrides)
        experiment.has_dated_directory = self.has_dated_directory
        experiment.notes = list(dict.fromkeys(self.notes + experiment.notes))
        return experiment

    def _load_spec(
        self,
        raw_spec: Any,
        base_dir: Any,
        diagnostics: Diagnostics,
        overrides: Iterable[Override] = (),
    ) -> None:
        if base_dir is None:
            base_dir = os.curdir
        self.base_dir = os.path.abspath(base_dir)
        self._diagnostics = diagnostics
        self._settings_cache: dict[str, TrialSettings] = {}
        spec = translate_aliases(_copy_spec(raw_spec, diagnostics), diagnostics)
        spec = apply_overrides(spec, overrides, diagnostics)
        self.name = check_name(spec.pop("name", diagnostics.name), diagnostics)
        diagnostics.name = self.name
        spec = infer_objective(normalise_values(spec), diagnostics)
        self.spec = coerce_and_validate(spec, diagnostics)
        check_key_combinations(self.spec, diagnostics)
        self._compile_and_check(diagnostics)
        self.notes = diagnostics.notes

    def _compile_and_check(self, diagnostics: Diagnostics) -> None:
        """Each step continues with the valid keys, so that all errors are reported together."""
        self._remove_keys(diagnostics.get_rejected_keys())
        self.space = SearchSpace(self.spec, diagnostics)
        build_plan(self.spec, self.name, 0, self._get_trial_settings, diagnostics)  # For errors.
        rejected_keys = diagnostics.get_rejected_keys()
        if rejected_keys:
            self._remove_keys(rejected_keys)
            if rejected_keys & {"config", "variants"}:  # An `eval` elsewhere may read the config.
                self.spec = remove_operators(self.spec)
            self.space = SearchSpace(self.spec, diagnostics.copy_without_messages())
        try:
            all_settings = map_collecting_errors(
                self._get_trial_settings, self.space.iterate_extreme_overrides()
            )
        except SpecError as error:
            raise SpecError(diagnostics.format_errors() + error.problems) from None
        diagnostics.raise_errors()
        settings_by_id = {id(settings): settings for settings in all_settings}
        self._distinct_settings = list(settings_by_id.values())

    def _remove_keys(self, keys: set[Any]) -> None:
        self.spec = {key: value for key, value in self.spec.items() if key not in keys}

    def _get_trial_settings(self, overrides: dict[str, Any]) -> TrialSettings:
        """Return the settings for a point's `overrides`; for `{}`, those common to all trials."""
        cache_key = ""
        if overrides:
            cache_key = compute_fingerprint(overrides) + _format_callable_ids(overrides)
        if cache_key not in self._settings_cache:
            self._settings_cache[cache_key] = self._build_trial_settings(overrides)
        return self._settings_cache[cache_key]

    def _build_trial_settings(self, overrides: dict[str, Any]) -> TrialSettings:
        diagnostics = self._diagnostics.copy_without_messages()
        spec = apply_point_overrides(self.spec, overrides)
        searchable = {key: spec.pop(key) for key in get_searchable_keys() if key in spec}
        resolved = {}
        for key, value in remove_operators(searchable).items():
            # A null among a grid's values selects the default, but `run` has no default.
            if value is not None or key == "run":
                resolved[key] = value
        if any(find_operators(self.spec.get(key)) for key in resolved):
            resolved = coerce_and_validate(resolved, diagnostics)
            diagnostics.raise_errors()
        settings = build_trial_settings(spec | resolved, self.base_dir, diagnostics)
        diagnostics.raise_errors()
        return settings


def convert_to_experiment_list(experiments: Any) -> list[Experiment]:
    """Return `experiments` as a list. Raises TuneError for any other type or an invalid spec.

    Args:
        experiments: An `Experiment`, a list of them, a mapping of names to specs, or None.
    """
    if experiments is None:
        return []
    if isinstance(experiments, Experiment):
        return [experiments]
    if isinstance(experiments, Mapping):
        return map_collecting_errors(lambda item: Experiment.from_json(*item), experiments.items())
    is_sequence = isinstance(experiments, list | tuple)
    if is_sequence and all(isinstance(item, Experiment) for item in experiments):
        return list(experiments)
    raise TuneError(
        "experiments must be an Experiment, a list of them, or a mapping of names to specs, "
        f"not {format_for_message(experiments)}"
    )


def _copy_spec(raw_spec: Any, diagnostics: Diagnostics) -> dict[str, Any]:
    try:
        if not isinstance(raw_spec, Mapping):
            raise TuneError(
                f"experiment {diagnostics.name!r} must be a mapping with 'run' or 'command', "
                f"not {format_for_message(raw_spec)}"
            )
        # Only top-level values become dicts. Deeper, a dict subclass is the user's object.
        sections = dict(raw_spec.items())
        for key, value in sections.items():
            if isinstance(value, Mapping):
                sections[key] = dict(value)
        spec: dict[str, Any] = copy_tree(sections)
    except TuneError as error:
        raise SpecError([diagnostics.get_location(()).format_error(str(error))]) from None
    check_size(spec, diagnostics)
    return spec


def _format_callable_ids(value: Any) -> str:
    """Two different lambdas can have the same fingerprint, so the cache key includes their ids."""
    if callable(value):
        return f"@{id(value)}"
    return "".join(_format_callable_ids(item) for _, item in get_children(value))


def _derive_name(run: Any) -> str:
    if isinstance(run, str):
        return re.split(r"[:/\\]", run)[-1] or "experiment"
    if not callable(run):
        return "experiment"
    run = getattr(run, "func", run)  # Unwraps a `functools.partial`.
    return str(getattr(run, "_name", None) or get_callable_name(run, "__name__")).strip("<>")
