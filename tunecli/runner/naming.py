"""Builds the display name and directory name of each trial."""

import re
from collections.abc import Callable, Sequence
from string import Formatter
from typing import Any

from msgspec import Struct

from tunecli.model import file_names
from tunecli.model.errors import TuneError, format_name_suggestion
from tunecli.model.keys import ABSENT, flatten_dict, get_nested
from tunecli.model.plan import Plan, Script
from tunecli.model.serialization import format_value, get_callable_name
from tunecli.model.trial import Trial
from tunecli.registry import is_reference
from tunecli.runner.user_code import load_reference
from tunecli.spec.experiment import Experiment
from tunecli.store import paths

_RESERVED_NAMES = (file_names.MANIFEST, file_names.JOURNAL, file_names.OBJECTS)
#: A tag with more values would exceed the maximum length of a directory name anyway.
_MAX_TAG_VALUES = 30
#: Matches a key path up to its last component that is not a list index.
_KEY_PREFIX_PATTERN = re.compile(r"^.*/(?!\d+(/|$))")


class NamedTrial(Struct, frozen=True):
    """The argument of `trial_name_creator` and `trial_dirname_creator`, with Ray's field names."""

    trial_id: str
    trainable_name: str
    experiment_tag: str
    config: dict[Any, Any]
    evaluated_params: dict[str, Any]
    variant: str | None
    repeat: int
    seed: int

    def __str__(self) -> str:
        environment = self.config.get("env")
        if isinstance(environment, str):
            return f"{self.trainable_name}_{environment}_{self.trial_id}"
        return f"{self.trainable_name}_{self.trial_id}"


class TrialNamer:
    """Names the new trials of `experiment`. `trials` is the live list of the existing ones."""

    def __init__(self, experiment: Experiment, plan: Plan, trials: Sequence[Trial]) -> None:
        self._experiment = experiment
        self._plan = plan
        self._trials = trials
        #: Directory names in lower case, since some filesystems ignore case.
        self._used_names = set(_RESERVED_NAMES)
        self._name_creator = self._load_creator("trial_name_creator")
        self._directory_name_creator = self._load_creator("trial_dirname_creator")

    def __call__(self, trial: Trial) -> tuple[str, str]:
        """Return the display name of `trial` and a directory name that no other trial has."""
        point = trial.point
        named_trial = NamedTrial(
            trial_id=trial.id,
            trainable_name=get_trainable_name(self._plan.get_settings(point.overrides).run),
            experiment_tag=format_experiment_tag(trial),
            config=trial.config,
            evaluated_params=point.varied,
            variant=point.variant,
            repeat=trial.repeat,
            seed=trial.seed,
        )
        name = self._name_creator(named_trial) if self._name_creator else str(named_trial)
        if not self._directory_name_creator:
            return name, paths.sanitise_name(named_trial.experiment_tag)
        return name, self._make_unique_name(self._directory_name_creator(named_trial), trial.id)

    def _make_unique_name(self, requested_name: str, trial_id: str) -> str:
        """Return `requested_name`, with the trial id and then a counter appended if it is used."""
        known_count = len(self._used_names) - len(_RESERVED_NAMES)
        for trial in self._trials[known_count:]:
            self._used_names.add(trial.directory_name.lower())
        suffix = ""
        collision_count = 0
        while True:
            name = paths.sanitise_name(requested_name, paths.MAX_NAME_BYTES - len(suffix)) + suffix
            if name.lower() not in self._used_names:
                return name
            collision_count += 1
            suffix = f"_{trial_id}"
            if collision_count > 1:
                suffix += f"_{collision_count}"

    def _load_creator(self, key: str) -> Callable[[NamedTrial], str] | None:
        creator = self._experiment.spec.get(key)
        if creator is None:
            return None
        if is_reference(creator):
            creator = load_reference(self._experiment, key, creator)

        def create_name(trial: NamedTrial) -> str:
            try:
                if isinstance(creator, str):
                    return _format_name(creator, trial)
                return str(creator(trial))
            except Exception as error:
                reason = str(error) if isinstance(error, TuneError) else repr(error)
                message = f"{key} cannot name trial {trial.trial_id}: {reason}"
                raise TuneError(self._experiment.format_error((key,), message)) from error

        return create_name


def get_trainable_name(run: Any) -> str:
    """Return the unqualified name of `run`, the value of a spec's `run` or `command`."""
    if isinstance(run, Script):
        return "command"
    name = run if isinstance(run, str) else get_callable_name(run)
    return name.replace(":", ".").rpartition(".")[2].strip("<>")


def format_experiment_tag(trial: Trial) -> str:
    """Return the id of `trial` with its variant and searched values, as in `00003_lr=0.1`."""
    point = trial.point
    parts = []
    if point.variant is not None:
        parts.append(f"variant={point.variant}")
    for path in sorted(point.varied)[:_MAX_TAG_VALUES]:
        name = _KEY_PREFIX_PATTERN.sub("", path)
        parts.append(f"{name}={format_value(point.varied[path])}")
    if not parts:
        return trial.id
    return f"{trial.id}_{','.join(parts)}"


def _format_name(format_string: str, trial: NamedTrial) -> str:
    """Fill each field from the config, else the searched values, else the built-in fields."""
    built_in_fields = {
        "id": trial.trial_id,
        "trial_id": trial.trial_id,
        "run": trial.trainable_name,
        "variant": trial.variant,
        "repeat": trial.repeat,
        "seed": trial.seed,
    }
    name = ""
    for literal, field, format_spec, _ in Formatter().parse(format_string):
        name += literal
        if field is None:
            continue
        default = trial.evaluated_params.get(field, built_in_fields.get(field, ABSENT))
        value = get_nested(trial.config, field, default)
        if value is ABSENT:
            hint = format_name_suggestion(field, [*built_in_fields, *flatten_dict(trial.config)])
            raise TuneError(
                f"{{{field}}} is neither in its config nor one of "
                f"{', '.join(built_in_fields)}.{hint}"
            )
        name += format(value, format_spec) if format_spec else format_value(value)
    return name
