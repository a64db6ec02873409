"""Summarises the experiments in a directory, for `tunecli ls`."""

import os
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any

from tunecli.model import events, leaderboard
from tunecli.model.errors import TuneError
from tunecli.model.objectives import Objective, get_number
from tunecli.model.state import ExperimentState
from tunecli.store import discovery, journal, journal_filters, locks, paths
from tunecli.store.disk_usage import measure_directory
from tunecli.store.manifest import Manifest, is_experiment, read_manifest
from tunecli.store.reader import create_state, read_snapshot


def summarize_experiments(local_dir: str | None) -> list[dict[str, Any]]:
    """Return a JSON summary of each experiment in `local_dir`, oldest first.

    None selects the default directory. An unreadable experiment has the state `damaged`, and an
    `error`. Raises TuneError if `local_dir` is given and is not a directory.
    """
    if local_dir is None:
        local_dir = paths.get_default_local_dir()
    elif not os.path.isdir(os.path.expanduser(local_dir)):
        raise TuneError(f"{local_dir} is not a local directory")
    local_dir = os.path.expanduser(local_dir)
    directories = [local_dir] if is_experiment(local_dir) else discovery.list_experiments(local_dir)
    return [_summarize_experiment(os.path.abspath(directory)) for directory in directories]


def _summarize_experiment(directory: str) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "name": os.path.basename(directory),
        "path": directory,
        "state": "damaged",
        "counts": {},
        "metric": None,
        "best_value": None,
        "started": None,
        "size_bytes": measure_directory(directory),
    }
    try:
        manifest = read_manifest(directory)
        started = datetime.fromtimestamp(manifest.created).astimezone()
        summary |= {"name": manifest.name, "started": started.isoformat(timespec="seconds")}
        is_live = locks.is_live(directory)
        state = _read_final_values(directory, manifest)
    except (TuneError, OSError) as error:
        return summary | {"error": str(error)}
    summary |= {"state": _describe_state(state, is_live), "counts": state.count_by_status(is_live)}
    if len(state.objectives) == 1:
        summary["metric"] = state.objectives[0].metric
        leaders = leaderboard.find_leaders(state)
        if len(leaders) == 1:
            summary["best_value"] = leaders[0].means[0]
    return summary


def _read_final_values(directory: str, manifest: Manifest) -> ExperimentState:
    """Return a state with valid statuses and values, decoding few of the journal's results."""
    state = create_state(manifest)
    needs_all_results = False

    def apply_event(event: events.Event) -> None:
        nonlocal needs_all_results
        if type(event) is events.Restored and event.rows:
            # The trial's value is then that of an earlier result, which may have been skipped.
            needs_all_results |= not _has_values(manifest.objectives, event.result)
        state.apply_event(event)

    has_objectives = partial(_has_objectives, manifest.objectives)
    line_filter = partial(journal_filters.skip_superseded_results, has_objectives)
    journal.replay_journal(directory, apply_event, line_filter=line_filter)
    if needs_all_results:
        return read_snapshot(directory).state
    return state


def _has_objectives(objectives: Sequence[Objective], line: bytes) -> bool:
    try:
        result = getattr(journal.decode_event(line), "result", {})
    except ValueError, TypeError, RecursionError:  # The replay reports the damage.
        return False
    return _has_values(objectives, result)


def _has_values(objectives: Sequence[Objective], result: dict[str, Any]) -> bool:
    return all(get_number(result, objective.metric) is not None for objective in objectives)


def _describe_state(state: ExperimentState, is_live: bool) -> str:
    if is_live:
        return "running"
    if state.finished:
        return "finished"
    return "interrupted"
