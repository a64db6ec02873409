"""Builds the `Job`: the process environment that all trials of an experiment share."""

import os
from collections.abc import Sequence

from tunecli.runner.secret_encodings import list_encodings
from tunecli.spec.experiment import Experiment
from tunecli.spec.key_checks import ENV_VARIABLE_PATTERN
from tunecli.spec.trees import as_list
from tunecli.store.logs import get_log_names
from tunecli.worker.child_processes import get_chosen_start_method
from tunecli.worker.protocol import Job, SharedParameters


def build_job(experiment: Experiment, python_path: Sequence[str] = ()) -> Job:
    """Return the job of `experiment`, with `${NAME}` in `env_vars` expanded from this process.

    `python_path` is the import path for trials, if the Python API started the run.
    """
    metrics = as_list(experiment.get_setting("metric") or [])
    pass_criteria = experiment.get_setting("pass_criteria") or {}
    env_vars = experiment.get_setting("env_vars")
    modes = as_list(experiment.get_setting("mode") or [])
    if len(modes) == 1:
        modes = modes * len(metrics)
    loaders = experiment.get_setting("with_parameters")
    return Job(
        name=experiment.name,
        spec_dir=experiment.base_dir,
        working_dir=get_working_directory(experiment),
        log_files=get_log_names(experiment.get_setting("log_to_file")),
        env_vars={name: _expand_variables(value) for name, value in env_vars.items()},
        secrets=_collect_secrets(env_vars),
        start_method=experiment.get_setting("start_method"),
        reuse_actors=experiment.get_setting("reuse_actors"),
        has_objective="metric" in experiment.spec,
        numeric_keys=(*metrics, *pass_criteria, *experiment.spec.get("constraints", ())),
        modes=tuple(modes),
        has_scheduler="scheduler" in experiment.spec,
        shared_parameters=SharedParameters(loaders) if loaders else None,
        python_path=tuple(python_path),
        multiprocessing_start_method=get_chosen_start_method(),
        sync_to_driver=experiment.get_setting("sync_to_driver"),
        upload_dir=experiment.get_setting("upload_dir"),
    )


def get_working_directory(experiment: Experiment) -> str | None:
    """Return the absolute path of the `working_dir` of `experiment`, or None if it is not set."""
    directory = experiment.spec.get("working_dir")
    if directory is None:
        return None
    return os.path.normpath(os.path.join(experiment.base_dir, os.path.expanduser(directory)))


def _expand_variables(value: str) -> str:
    return ENV_VARIABLE_PATTERN.sub(lambda match: os.environ.get(match[1], ""), value)


def _collect_secrets(env_vars: dict[str, str]) -> dict[str, str]:
    """Map each encoding of a referenced variable's value to its name, longest encoding first."""
    name_by_encoding = {}
    for value in env_vars.values():
        for name in ENV_VARIABLE_PATTERN.findall(value):
            for encoding in list_encodings(os.environ.get(name, "")):
                name_by_encoding[encoding] = name
    sorted_encodings = sorted(name_by_encoding, key=len, reverse=True)
    return {encoding: name_by_encoding[encoding] for encoding in sorted_encodings}
