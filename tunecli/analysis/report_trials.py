"""Reads what the HTML report shows of each trial: curves, config, checkpoints, logs and error."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from tunecli.analysis import tables
from tunecli.analysis.checkpoint_discovery import (
    find_checkpoints,
    find_script_checkpoint_directory,
    select_best_checkpoint,
)
from tunecli.analysis.query import Query
from tunecli.analysis.ranking import Ranking, ScoredTrial
from tunecli.analysis.ray_reader import read_error_text, strip_colour_codes
from tunecli.analysis.records import ProgressTracker, TrialRecord
from tunecli.analysis.report_columns import JsonObject, encode_cell, encode_table
from tunecli.analysis.report_series import History, encode_history, join_lineage, read_history
from tunecli.analysis.results import get_file_size
from tunecli.model.errors import TuneError
from tunecli.model.file_names import PROGRESS, RESULTS
from tunecli.model.keys import flatten_dict
from tunecli.model.objectives import get_number
from tunecli.model.serialization import escape_control_characters, to_json_value
from tunecli.model.trial import Status
from tunecli.spec.schema import get_setting
from tunecli.store.logs import get_log_names, read_last_lines
from tunecli.store.manifest import is_experiment, read_manifest

#: The approximate number of curve points in a report. Each takes 11 to 16 bytes.
_TOTAL_POINT_BUDGET = 2**20
#: This many of the first trials are drawn in colour, so each gets a larger point budget.
_LEADING_TRIAL_COUNT = 10
_LEADING_TRIAL_POINT_BUDGET = 2**15
_LOG_LINE_COUNT = 40
#: The approximate number of characters of all log tails in a report.
_TOTAL_LOG_LENGTH = 4_000_000
_MAX_TRACEBACK_LENGTH = 12_000
_STACK_FRAME = re.compile(r'File "(?:.*/)?(.*)", line (\d+)')


class TrialDetailReader:
    """Reads the details of trials. Between calls, it caches the curves of unchanged trials."""

    def __init__(self) -> None:
        self._curve_cache: dict[tuple[Any, ...], JsonObject] = {}

    def read_details(self, ranking: Ranking, track_progress: ProgressTracker) -> list[JsonObject]:
        """Return the details of each trial of `ranking`. `track_progress` wraps the loop."""
        trial_count = max(1, len(ranking.trials))
        # A power of two, so that a new trial seldom changes the budget and invalidates the cache.
        default_budget = _TOTAL_POINT_BUDGET >> (trial_count.bit_length() - 1)
        list_log_names = cache(_list_log_names)
        lineage_reader = _LineageReader(ranking)
        used_curves = {}
        details = []
        for index, scored_trial in enumerate(track_progress(ranking.trials)):
            trial = scored_trial.trial
            point_budget = default_budget
            if index < _LEADING_TRIAL_COUNT:
                point_budget = max(point_budget, _LEADING_TRIAL_POINT_BUDGET)
            cache_key = (*_get_results_version(trial), ranking.query, point_budget)
            curves = self._curve_cache.get(cache_key)
            if curves is None:
                curves = _read_curves(scored_trial, ranking.query, point_budget)
            used_curves[cache_key] = curves
            log_names = list_log_names(trial.directory.parent)
            details.append(
                {
                    **curves,
                    **_describe_trial(trial),
                    "name": ranking.format_trial_name(trial),
                    "legend": ranking.format_trial_legend(trial),
                    "lineage": lineage_reader.read_lineage(trial, point_budget),
                    "checkpoints": _list_checkpoints(trial, ranking.query),
                    "logs": _read_logs(trial, log_names, _TOTAL_LOG_LENGTH // trial_count),
                }
            )
        self._curve_cache = used_curves
        return details


class _LineageReader:
    """Builds the curves of PBT models, and reads the history of each source trial only once."""

    def __init__(self, ranking: Ranking) -> None:
        # A source trial may have been removed from `ranking.trials` by a filter.
        self._trials = {
            (trial.experiment, trial.id): trial
            for experiment in ranking.experiments
            for trial in experiment.trials
        }
        self._read_history = cache(partial(read_history, query=ranking.query))

    def read_lineage(self, trial: TrialRecord, point_budget: int) -> JsonObject | None:
        """Return None if `trial` copied no checkpoint, or if a source trial was not loaded."""
        if len(trial.schedule) < 2 and all(phase.trial == trial.id for phase in trial.schedule):
            return None
        histories: dict[str, History] = {}
        for phase in trial.schedule:
            source_trial = self._trials.get((trial.experiment, phase.trial))
            if source_trial is None:
                return None
            histories[phase.trial] = self._read_history(source_trial)
        return encode_history(join_lineage(trial.schedule, histories), point_budget, {})


def _get_results_version(trial: TrialRecord) -> tuple[Any, ...]:
    """Return a value that changes whenever the results of `trial` do."""
    sizes = [get_file_size(trial.directory / name) for name in (RESULTS, PROGRESS)]
    return (trial.directory, trial.status, repr(trial.last_result), *sizes)


def _read_curves(scored_trial: ScoredTrial, query: Query, point_budget: int) -> JsonObject:
    history = read_history(scored_trial.trial, query)
    reported_values = dict(zip(query.metrics, scored_trial.values, strict=True))
    return {
        "history": encode_history(history, point_budget, reported_values),
        "latest": [[key, encode_cell(value)] for key, value in history.latest_values.items()],
    }


def _describe_trial(trial: TrialRecord) -> JsonObject:
    config = flatten_dict(to_json_value(trial.config))
    description: JsonObject = {
        "status": trial.status_label,
        "stoppedEarly": trial.stopped_early,
        "reason": escape_control_characters(trial.reason),
        "path": escape_control_characters(trial.path),
        "seed": encode_cell(trial.seed),
        "config": [[key, _format_exact_value(value)] for key, value in config.items()],
        "schedule": None,
        "error": read_error_text(trial.directory)[-_MAX_TRACEBACK_LENGTH:],
        "failureKey": None,
    }
    if trial.schedule:
        description["schedule"] = encode_table(tables.build_schedule_table(trial))
    if trial.status is Status.ERROR:
        description["failureKey"] = _get_failure_key(trial.reason, description["error"])
    return description


def _format_exact_value(value: Any) -> str:
    if isinstance(value, str):
        return escape_control_characters(value)
    return json.dumps(value, ensure_ascii=False)


def _get_failure_key(reason: str, error_text: str) -> str:
    """Return a key that is equal for failures with the same `reason` and the same stack frames."""
    frames = dict.fromkeys(_STACK_FRAME.findall(error_text))
    if frames:
        return repr([reason, *frames])
    # The error is not a Python traceback. Its digits include the time of the failure.
    return repr([reason, re.sub(r"\d+", "", error_text)])


def _list_checkpoints(trial: TrialRecord, query: Query) -> list[JsonObject]:
    checkpoints = find_checkpoints(trial, query.metrics)
    best_checkpoint = None
    if query.objective:
        best_checkpoint = select_best_checkpoint(checkpoints, query.objective)
    entries = []
    for checkpoint in checkpoints:
        name = checkpoint.path.removeprefix(f"{trial.path}/")
        values = [name, checkpoint.iteration, get_number(checkpoint.result, query.metrics[0])]
        is_best = checkpoint is best_checkpoint
        entries.append({"cells": list(map(encode_cell, values)), "isBest": is_best})
    script_directory = find_script_checkpoint_directory(trial)
    if script_directory:
        entries.append({"cells": [os.path.basename(script_directory), "", ""], "isBest": False})
    return entries


def _list_log_names(experiment_directory: Path) -> list[str]:
    """Return the default log names of tunecli and Ray, and those in the spec's `log_to_file`."""
    names = [*get_log_names(False), *get_log_names(True)]
    if is_experiment(str(experiment_directory)):
        with suppress(TuneError):  # The trials of a damaged experiment are still reported.
            spec = read_manifest(str(experiment_directory)).spec
            names += get_log_names(get_setting(spec, "log_to_file"))
    return list(dict.fromkeys(names))


def _read_logs(trial: TrialRecord, names: Sequence[str], max_length: int) -> list[list[str]]:
    logs = []
    for name in names:
        path = trial.directory / name
        # A report gets shared, so a symlink or `..` must not add a file from outside the trial.
        if path.is_file() and path.resolve().is_relative_to(trial.directory.resolve()):
            text = strip_colour_codes(read_last_lines(str(path), _LOG_LINE_COUNT))
            if text:
                logs.append([name, text[-max_length:]])
    return logs
