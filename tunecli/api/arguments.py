"""Builds an `Experiment` from the arguments of `run`, `run_experiments` and `Tuner`."""

import warnings
from collections.abc import Mapping
from typing import Any

from tunecli import registry
from tunecli.api.reporters import CLIReporter
from tunecli.api.stoppers import get_stop_keys
from tunecli.api.wrappers import get_trainable_keys
from tunecli.model.errors import TuneError
from tunecli.model.serialization import describe_object
from tunecli.spec.domains import Domain
from tunecli.spec.experiment import Experiment
from tunecli.spec.key_checks import STRATEGY_KEYS, get_strategy_option

_UPLOAD_HINT = "Results are uploaded continuously: give upload_dir, or a URL as storage_path"
_NO_SERVER_HINT = "There is no server: use 'tunecli status' from another terminal"
#: Ray's arguments that have no meaning here, and what to do instead.
_UNSUPPORTED_ARGUMENTS = {
    "progress_reporter": "The table chooses its own columns; set verbose, or write a Callback",
    "sync_config": _UPLOAD_HINT,
    "sync_to_cloud": _UPLOAD_HINT,
    "storage_filesystem": "Give a URL that fsspec supports as storage_path",
    "resume_config": "Pass resume=True, 'AUTO' or 'AUTO+ERRORED'",
    "trial_executor": "Trials run on this machine, or on the cluster at ray_address",
    "queue_trials": "On a cluster, trials always wait for a node with enough resources",
    "ray_auto_init": "Ray is used only if ray_address or slurm is given",
    "server_port": _NO_SERVER_HINT,
    "with_server": _NO_SERVER_HINT,
    "global_checkpoint_period": "Every result is saved when it is reported",
}


def reject_unsupported(arguments: Mapping[str, Any]) -> None:
    """Raise TuneError if `arguments` sets any of Ray's arguments that tunecli does not support."""
    messages = []
    for name, hint in _UNSUPPORTED_ARGUMENTS.items():
        value = arguments.get(name)
        if isinstance(value, CLIReporter):
            if value.option_names:
                options = ", ".join(dict.fromkeys(value.option_names))
                warnings.warn(f"{name} ignores {options}. {hint}.", stacklevel=2)
        elif value not in (None, False):
            messages.append(f"{name} is not supported. {hint}.")
    if messages:
        raise TuneError("\n".join(messages))


def should_raise_on_failure(arguments: Mapping[str, Any]) -> bool:
    """Return whether `arguments` has `fail_fast="raise"`, directly or in `failure_config`."""
    if _is_raise_mode(arguments.get("fail_fast")):
        return True
    failure_config = arguments.get("failure_config")
    return isinstance(failure_config, Mapping) and _is_raise_mode(failure_config.get("fail_fast"))


def build_experiment(
    trainable: Any, arguments: Mapping[str, Any], has_started: bool = False
) -> Experiment:
    """Return the validated experiment that runs `trainable` with the keywords `arguments`.

    If `trainable` is an `Experiment`, `arguments` override its keys. `has_started` is whether that
    experiment is being resumed.
    """
    if isinstance(trainable, Experiment):
        experiment = trainable
        keys = _convert_arguments(arguments, trainable.spec)
        if keys:
            experiment = trainable.with_changes(keys, is_resume=has_started)
        return _expand_wrappers(experiment)
    keys = _convert_arguments(arguments, {})
    if not (callable(trainable) or isinstance(trainable, str | dict | Domain) or "command" in keys):
        raise TuneError(
            f"the trainable must be a function, a Trainable class or a name, not "
            f"{describe_object(trainable)}. Pass train, not train(config)"
        )
    return _expand_wrappers(Experiment(run=trainable, **keys))


def _expand_wrappers(experiment: Experiment) -> Experiment:
    """Replace `with_resources` and built-in stoppers by the equivalent spec keys."""
    spec = experiment.spec
    changes = get_stop_keys(spec)
    trainable = spec.get("run")
    if isinstance(trainable, str):
        trainable = registry.trainables.get(trainable)
    trainable_keys = get_trainable_keys(trainable)
    if trainable_keys["run"] is not trainable:
        if "resources_per_trial" in trainable_keys and "resources_per_trial" in spec:
            raise TuneError("with_resources and resources_per_trial are one setting. Give only one")
        changes |= trainable_keys
    if not changes:
        return experiment
    return experiment.with_spec(spec | changes)


def _convert_arguments(arguments: Mapping[str, Any], base_spec: dict[str, Any]) -> dict[str, Any]:
    """Return the spec keys that `arguments` add to `base_spec`."""
    reject_unsupported(arguments)
    keys = {}
    for name, value in arguments.items():
        if value is not None and name not in _UNSUPPORTED_ARGUMENTS:
            keys[name] = value
    if not keys.pop("chdir_to_trial_dir", True):
        keys.setdefault("working_dir", ".")
    if _is_raise_mode(keys.get("fail_fast")):
        keys["fail_fast"] = True
    elif should_raise_on_failure(keys):
        keys["failure_config"] = {**keys["failure_config"], "fail_fast": True}
    spec = base_spec | keys
    metrics = [get_strategy_option(spec.get(key), "metric") for key in STRATEGY_KEYS]
    if "mode" in keys and not spec.get("metric") and not any(metrics):
        keys["metric"] = "_metric"  # The result key of a function that returns a bare number.
    return keys


def _is_raise_mode(fail_fast: object) -> bool:
    return isinstance(fail_fast, str) and fail_fast.lower() == "raise"
