"""Giving each Hydra trial its own output directory, and reading the task function's value."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from . import connection


def install_hooks(hydra_module: Any) -> None:
    """Hook `run_job` in `hydra_module`, which calls the task function of `@hydra.main`."""
    connection.wrap_attribute(hydra_module, "run_job", _run_job)


def _run_job(run_job: Any, *arguments: Any, **keywords: Any) -> Any:
    if keywords.get("job_dir_key") == "hydra.run.dir":
        _separate_output_directory(keywords["config"])
    job = run_job(*arguments, **keywords)
    if connection.is_reader_enabled("hydra") and job.status.name == "COMPLETED":
        connection.send_metrics("result", "hydra", _name_values(job.return_value))
    return job


def _separate_output_directory(config: Any) -> None:
    """Add a level to `hydra.run.dir`. Its default, the current second, is shared by trials."""
    from omegaconf import OmegaConf

    run_settings: Any = OmegaConf.to_container(config.hydra.run, resolve=False)
    is_overridden = any(text.startswith("hydra.run.dir=") for text in config.hydra.overrides.hydra)
    if not (is_overridden or "TUNE_" in str(run_settings["dir"])):
        name = "${oc.env:TUNE_EXPERIMENT_NAME}_${oc.env:TUNE_TRIAL_ID}"
        config.hydra.run.dir = os.path.join(run_settings["dir"], name)


def _name_values(returned: Any) -> Mapping[str, Any]:
    """Name a number, or a sequence of them, after the spec's metrics, as Hydra's sweepers do."""
    if isinstance(returned, Mapping):
        return returned
    if not isinstance(returned, Sequence):
        returned = [returned]
    return dict(zip(connection.load_settings()["metrics"] or ["_metric"], returned))  # noqa: B905
