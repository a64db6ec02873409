"""Checks that the files, resources and variables that a valid spec needs exist on this machine.

A problem is an error in a run, and a note in a dry run.
"""

import os
from collections.abc import Iterable, Iterator

from tunecli import registry
from tunecli.engine.resources import ResourceAllocator
from tunecli.executors.base import Executor
from tunecli.model.errors import TuneError
from tunecli.model.file_names import CHECKPOINT_DIRECTORY_PATTERN, CHECKPOINT_METADATA, PARAMS
from tunecli.model.plan import Script
from tunecli.runner.components import get_user_class_reference
from tunecli.runner.jobs import build_job, get_working_directory
from tunecli.spec.diagnostics import KeyPath, SpecError
from tunecli.spec.experiment import Experiment
from tunecli.spec.key_checks import ENV_VARIABLE_PATTERN

_MAX_LISTED_CHECKPOINTS = 3


def find_environment_problems(
    experiment: Experiment, allocator: ResourceAllocator
) -> list[tuple[KeyPath, str]]:
    """Return the spec path and message of each problem that would stop `experiment` here.

    `allocator` gives the available resources. No user code runs.
    """
    return list(dict.fromkeys(_iterate_problems(experiment, allocator)))


def restrict_to_selected_gpus(
    experiment: Experiment, executor: Executor, allocator: ResourceAllocator
) -> ResourceAllocator:
    """Return `allocator`, restricted to the GPUs that the `env_vars` of `experiment` select.

    Raises:
        TuneError: `executor` cannot assign those GPUs.
    """
    if not experiment.get_setting("env_vars"):
        return allocator
    if not any("gpu" in settings.resources for settings in experiment.get_distinct_settings()):
        return allocator
    try:
        indices = executor.select_gpus(build_job(experiment).env_vars)
    except TuneError as error:
        raise SpecError([experiment.format_error(("env_vars",), str(error))]) from None
    if indices is None:
        return allocator
    return allocator.restrict_gpus(indices)


def format_environment_notes(
    experiments: Iterable[Experiment], allocator: ResourceAllocator
) -> list[str]:
    """Return a dry run's notes on the problems that `experiments` would have with `allocator`."""
    notes = []
    for experiment in experiments:
        messages = [message for _, message in find_environment_problems(experiment, allocator)]
        messages += _find_command_problems(experiment)
        notes += [f"{experiment.name}: {message}" for message in messages]
    return notes


def _find_command_problems(experiment: Experiment) -> list[str]:
    """For dry runs only: a run checks the command where it starts, possibly on another machine."""
    script = experiment.get_distinct_settings()[0].run
    if not isinstance(script, Script):
        return []
    from tunecli.worker.scripts.inspection import check_command

    try:
        configs = [point.config for point in experiment.space.get_smoke_points(0)]
        return check_command(script, build_job(experiment), configs)
    except TuneError as error:
        return [str(error)]


def _iterate_problems(
    experiment: Experiment, allocator: ResourceAllocator
) -> Iterator[tuple[KeyPath, str]]:
    for settings in experiment.get_distinct_settings():
        try:
            trainable = registry.resolve_trainable(settings.run)
            if isinstance(trainable, str):
                registry.get_reference_path(trainable, experiment.base_dir)
        except TuneError as error:
            yield ("run",), str(error)
        if not allocator.elastic:
            shortage = allocator.describe_shortage(settings.resources)
            if shortage:
                hint = (
                    "Request less, as with --set 'resources_per_trial={cpu: 1}', or set the "
                    "capacity with --cpus, --gpus or --resource"
                )
                yield ("resources_per_trial",), f"{shortage}. {hint}"
        if settings.restore:
            problem = _find_restore_problem(settings.restore)
            if problem:
                yield ("restore",), problem
    for key in ("scheduler", "search_alg"):
        try:
            reference = get_user_class_reference(experiment, key)
            if reference:
                registry.get_reference_path(reference, experiment.base_dir)
        except TuneError as error:
            yield (key,), str(error)
    working_directory = get_working_directory(experiment)
    if working_directory and not os.path.isdir(working_directory):
        yield ("working_dir",), f"there is no directory {working_directory}"
    for key, value in experiment.get_setting("env_vars").items():
        for name in ENV_VARIABLE_PATTERN.findall(value):
            if name not in os.environ:
                yield ("env_vars", key), f"{key} needs ${{{name}}}, which is not set"


def _find_restore_problem(path: str) -> str | None:
    if "://" in path:
        return (
            "restore takes a local path, not a URL\n"
            "Download it first, as with analysis.best_checkpoint.to_directory(DIRECTORY)"
        )
    if not os.path.exists(path) and not os.path.exists(path + CHECKPOINT_METADATA):
        return f"there is no checkpoint at {path}"
    if os.path.isfile(os.path.join(path, PARAMS)):
        names = sorted(filter(CHECKPOINT_DIRECTORY_PATTERN.fullmatch, os.listdir(path)))
        if names:
            return (
                f"{path} is a trial's directory. Name one of its checkpoints: "
                f"{names[-_MAX_LISTED_CHECKPOINTS:]}"
            )
    return None
