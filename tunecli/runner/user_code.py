"""Loads the user code that runs in the runner's process, such as stop functions and callbacks."""

from typing import Any

from msgspec.structs import replace

from tunecli import registry
from tunecli.model.errors import TuneError
from tunecli.model.plan import Plan, TrialSettings
from tunecli.runner.jobs import build_job
from tunecli.spec.experiment import Experiment
from tunecli.trainable.failures import build_failure


def load_reference(experiment: Experiment, key: str, reference: str) -> Any:
    """Return the object that `reference`, a `file.py:name` string, names in `experiment`.

    Raises TuneError, located at the spec's `key`, if loading fails.
    """
    try:
        return registry.load_reference(reference, experiment.base_dir)
    except (Exception, SystemExit) as error:
        failure = build_failure(error, experiment.base_dir, build_job(experiment).redact_text)
        message = f"cannot load {reference}\n{failure.details.rstrip()}"
        raise TuneError(experiment.format_error((key,), message)) from None


def load_stop_functions(experiment: Experiment, plan: Plan) -> Plan:
    """Return `plan` with the references and classes under the `stop` of `experiment` resolved.

    Each class is instantiated once, and shared by all trials.
    """
    if not any(settings.stop.functions for settings in experiment.get_distinct_settings()):
        return plan
    function_by_entry: dict[str | type, Any] = {}
    resolved_settings_by_id: dict[int, TrialSettings] = {}

    def resolve_function(entry: Any) -> Any:
        if not isinstance(entry, str | type):
            return entry
        if entry not in function_by_entry:
            function_by_entry[entry] = _load_stop_function(experiment, entry)
        return function_by_entry[entry]

    def get_settings(overrides: dict[str, Any]) -> TrialSettings:
        settings = plan.get_settings(overrides)
        if id(settings) not in resolved_settings_by_id:
            functions = tuple(map(resolve_function, settings.stop.functions))
            stop = replace(settings.stop, functions=functions)
            resolved_settings_by_id[id(settings)] = replace(settings, stop=stop)
        return resolved_settings_by_id[id(settings)]

    return replace(plan, get_settings=get_settings)


def _load_stop_function(experiment: Experiment, entry: str | type) -> Any:
    function: Any = entry
    if isinstance(entry, str):
        function = load_reference(experiment, "stop", entry)
    if not isinstance(function, type):
        return function
    try:
        return function()
    except TypeError as error:
        message = f"{entry} cannot be built without arguments: {error}"
        raise TuneError(experiment.format_error(("stop",), message)) from None
