"""Reads trial directories that have no journal: Ray's, and tunecli's after they were copied."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tunecli.analysis.ray_state import RayTrial, read_ray_state
from tunecli.analysis.records import (
    ExperimentRecord,
    TrialRecord,
    emit_warning,
    find_differing_keys,
)
from tunecli.analysis.results import ResultRow, read_last_result
from tunecli.model import file_names
from tunecli.model.keys import flatten_dict
from tunecli.model.trial import Status

_ANSI_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_FAILURE_TIME = re.compile(r"^Failure # ?\d+ \(?(?:occurred )?at ([\d _:-]+)", re.MULTILINE)
_TUNECLI_TRIAL_ID = re.compile(r"\d{5,7}")
#: Ray stores an object as its `repr`, whose address differs between processes.
_OBJECT_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")
_MAX_ERROR_BYTES = 64 * 1024


def read_trials_without_journal(parent: Path, names: Iterable[str]) -> ExperimentRecord:
    """Return the trial directories `names` in `parent` as an experiment, sorted by trial id.

    Statuses come from Ray's state file if there is one, and are otherwise inferred.
    """
    state = read_ray_state(parent)
    trials = [_read_trial(parent / name, state.trials.get(name, RayTrial())) for name in names]
    # Ids collide if `parent` holds copies of a trial, or trials of several runs.
    if len({trial.id for trial in trials}) < len(trials):
        for trial in trials:
            trial.id = trial.directory.name
    trials.sort(key=lambda trial: trial.id)
    _infer_varied_settings(trials)
    experiment = ExperimentRecord(name=parent.name, path=str(parent), trials=trials)
    if state.metric:
        experiment.metrics = (state.metric,)
    return experiment


def read_error_text(trial_directory: Path) -> str:
    """Return the end of error.txt in `trial_directory` without colour codes, or "" if missing."""
    try:
        with (trial_directory / file_names.ERROR).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _MAX_ERROR_BYTES))
            text = file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""
    return strip_colour_codes(text).strip()


def strip_colour_codes(text: str) -> str:
    """Return `text` without its ANSI colour escape sequences."""
    return _ANSI_COLOUR.sub("", text)


def _read_trial(directory: Path, ray_trial: RayTrial) -> TrialRecord:
    last_result = read_last_result(directory)
    result_config = last_result.pop("config", None)
    if not isinstance(result_config, dict):
        result_config = {}
    config = _read_params(directory)
    if config is None:
        config = result_config

    error_text = read_error_text(directory)
    status = ray_trial.status
    if status is None or (status is Status.RUNNING and last_result.get("done") is True):
        status = _infer_status(last_result, error_text)
    reason = ""
    if status is Status.ERROR:
        reason = error_text.rpartition("\n")[2].strip()

    # Before Ray had trial ids, each trial had a UUID in `experiment_id`.
    legacy_id = str(last_result.get("experiment_id", ""))[:8]
    return TrialRecord(
        id=str(last_result.get("trial_id") or ray_trial.id or legacy_id or directory.name),
        directory=directory,
        status=status,
        reason=reason,
        config=config,
        point_key=json.dumps(_remove_addresses(config), sort_keys=True, default=str),
        last_result=last_result,
        ray_run_state=ray_trial.run_state,
    )


def _read_params(trial_directory: Path) -> dict[str, Any] | None:
    path = trial_directory / file_names.PARAMS
    try:
        params = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        emit_warning(f"{path} is not JSON ({error}); the config comes from the results")
        return None
    if not isinstance(params, dict):
        return None
    return params


def _infer_status(last_result: ResultRow, error_text: str) -> Status:
    done = last_result.get("done")
    # error.txt remains after a successful retry, so it counts only if no result followed it.
    if error_text and done is not True and not _is_after_last_failure(last_result, error_text):
        return Status.ERROR
    # tunecli always sets `done` in a trial's last result, but Ray does not. Only tunecli's trial
    # ids are reliably numeric.
    if done is False and _TUNECLI_TRIAL_ID.fullmatch(str(last_result.get("trial_id"))):
        return Status.INTERRUPTED
    if last_result:
        return Status.TERMINATED
    return Status.PENDING


def _is_after_last_failure(result: ResultRow, error_text: str) -> bool:
    failure_times = _FAILURE_TIME.findall(error_text)
    if not failure_times:
        return False
    return _extract_digits(result.get("date", "")) > _extract_digits(failure_times[-1])


def _extract_digits(timestamp: object) -> str:
    """Return the digits of `timestamp`, which compare chronologically whatever its separators."""
    return re.sub(r"\D", "", str(timestamp))


def _remove_addresses(value: Any) -> Any:
    if isinstance(value, str):
        return _OBJECT_ADDRESS.sub("", value)
    if isinstance(value, list):
        return [_remove_addresses(item) for item in value]
    if isinstance(value, dict):
        return {key: _remove_addresses(item) for key, item in value.items()}
    return value


def _infer_varied_settings(trials: list[TrialRecord]) -> None:
    configs = [flatten_dict(_remove_addresses(trial.config)) for trial in trials]
    varied_keys = find_differing_keys(configs)
    for trial, config in zip(trials, configs, strict=True):
        trial.varied = {key: config[key] for key in varied_keys if key in config}
