"""Reads a tunecli experiment: statuses from the journal, and results from the trials' files."""

import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from tunecli.analysis.records import (
    ExperimentRecord,
    ObjectLoader,
    ProgressTracker,
    SchedulePhase,
    TrialRecord,
    emit_warning,
    join_truncated,
)
from tunecli.analysis.results import ResultRow, get_file_size, read_last_result
from tunecli.analysis.rl_settings import get_rl_backend, is_ignored_setting
from tunecli.analysis.schedules import read_schedules
from tunecli.model import events
from tunecli.model.errors import TuneError
from tunecli.model.file_names import RESULTS
from tunecli.model.keys import flatten_dict, get_nested
from tunecli.model.objectives import Objective, find_truncated_repeats
from tunecli.model.serialization import to_json_value
from tunecli.model.state import ExperimentState
from tunecli.model.stopping import Threshold
from tunecli.model.trial import Cause, Trial, describe_killed_trials
from tunecli.store import journal, journal_filters, locks
from tunecli.store.damage import describe_damage
from tunecli.store.manifest import Manifest

_MAX_LISTED_TRIAL_COUNT = 5
_THRESHOLD_REASON = re.compile(r"(?P<key>.+) (?P<operator>[<>]=) (?P<limit>-?\d[\d.]*(e[+-]\d+)?)")


class _JournalSummary:
    """Accumulates what the analysis needs from a replay of the journal."""

    def __init__(self) -> None:
        self.state = ExperimentState()
        #: Whether any trial continued from another trial's checkpoint.
        self.has_exploits = False
        #: By trial index, the size in bytes of result.json when the trial ended.
        self.final_result_sizes: dict[int, int] = {}
        #: An error for each damaged result that the replay skipped.
        self.errors: list[TuneError] = []

    def apply_event(self, event: events.Event) -> None:
        if isinstance(event, events.Sealed):
            self.final_result_sizes[event.trial] = event.sizes[0]
        elif isinstance(event, events.Requeued):
            self.final_result_sizes.pop(event.trial, None)
        elif isinstance(event, events.Decided) and event.decision.exploit:
            self.has_exploits = True
        self.state.apply_event(event)


def read_journaled_experiment(
    directory: Path,
    manifest: Manifest,
    trial_names: Collection[str] | None,
    track_progress: ProgressTracker,
    load_object: ObjectLoader,
) -> ExperimentRecord:
    """Read an experiment from its journal, and warn about any damage that can be tolerated.

    Args:
        directory: The experiment directory.
        manifest: The manifest in `directory`.
        trial_names: The directory names of the trials to read, or None for all trials.
        track_progress: Wraps the loop over the trials.
        load_object: Loads the pickled objects in configs. If None, nothing is unpickled.

    Raises:
        TuneError: If the journal cannot be replayed.
    """
    path = str(directory)
    is_live = locks.is_live(path)
    summary = _JournalSummary()
    journal.replay_journal(
        path, summary.apply_event, load_object=load_object, errors=summary.errors
    )
    state = summary.state
    for message in describe_damage(path, manifest, state, summary.errors, is_live):
        emit_warning(" ".join(message.splitlines()))

    trials = state.trials
    if trial_names is not None:
        trials = [trial for trial in trials if trial.directory_name in trial_names]
    for message in describe_killed_trials(trials):
        emit_warning(message)
    recovered_results = _recover_results(directory, trials, summary.final_result_sizes, is_live)
    schedules = {}
    if summary.has_exploits:
        schedules = read_schedules(path)
    truncated_indices: set[int] = set()
    for repeats in state.trials_by_point.values():
        truncated_indices.update(find_truncated_repeats(repeats))

    rl_backend = get_rl_backend(manifest)
    records = []
    for trial in track_progress(trials):
        schedule = schedules.get(trial.index, ())
        journaled_results = recovered_results.get(trial.index, [])
        record = _build_trial_record(trial, directory, is_live, schedule, journaled_results)
        if rl_backend:
            record.varied = {
                key: value
                for key, value in record.varied.items()
                if not is_ignored_setting(key, rl_backend)
            }
        record.is_truncated = trial.index in truncated_indices
        record.eligibility = state.get_eligibility(state.trials_by_point[trial.point.key])
        records.append(record)

    objectives = manifest.objectives
    if not objectives and trial_names is not None and len(trial_names) == 1:
        objectives = _get_checkpoint_objectives(manifest.spec)
    created_repeat_count = max((trial.repeat + 1 for trial in state.trials), default=0)
    return ExperimentRecord(
        name=manifest.name,
        path=path,
        trials=records,
        objectives=objectives,
        metrics=tuple(objective.metric for objective in objectives),
        repeats=max(manifest.repeats, created_repeat_count),
        task_keys=manifest.task_keys,
        rl_backend=rl_backend,
        recorded_name=manifest.name,
        created=manifest.created,
    )


def _get_checkpoint_objectives(spec: dict[str, Any]) -> tuple[Objective, ...]:
    """Return the objective in `checkpoint_score_attr`, which a spec without a metric can have."""
    score_attribute = spec.get("checkpoint_score_attr")
    if not isinstance(score_attribute, str):
        return ()
    return (Objective.from_score_attr(score_attribute),)


def _recover_results(
    directory: Path, trials: list[Trial], final_sizes: dict[int, int], is_live: bool
) -> dict[int, list[ResultRow]]:
    """Return the journal's results for each trial whose result.json was deleted or modified."""
    results_by_index: dict[int, list[ResultRow]] = {}
    for trial in trials:
        if _is_result_file_damaged(directory, trial, final_sizes.get(trial.index), is_live):
            results_by_index[trial.index] = []
    if not results_by_index:
        return {}

    def collect_result(event: events.Event) -> None:
        if isinstance(event, events.Reported):
            results_by_index[event.trial].append(event.result)
        elif isinstance(event, events.Restored):
            del results_by_index[event.trial][event.rows :]
        elif isinstance(event, events.Finished) and results_by_index[event.trial]:
            results_by_index[event.trial][-1]["done"] = True

    line_filter = partial(journal_filters.select_trials, results_by_index)
    # The errors are discarded because the first replay has reported them.
    journal.replay_journal(str(directory), collect_result, line_filter=line_filter, errors=[])
    recovered_ids = [trial.id for trial in trials if results_by_index.get(trial.index)]
    if recovered_ids:
        ids_text = join_truncated(recovered_ids, _MAX_LISTED_TRIAL_COUNT)
        emit_warning(
            f"{directory}: {RESULTS} is missing or was changed for trial {ids_text}, "
            "so the results come from the journal"
        )
    return results_by_index


def _is_result_file_damaged(
    experiment_directory: Path, trial: Trial, final_size: int | None, is_live: bool
) -> bool:
    size = get_file_size(f"{experiment_directory}/{trial.directory_name}/{RESULTS}")
    if final_size is None:
        return not is_live and size == 0 and trial.attempt > 0
    if is_live:
        # The runner may have requeued the trial and appended results since the journal was read.
        return size < final_size
    return size != final_size


def _build_trial_record(
    trial: Trial,
    experiment_directory: Path,
    is_live: bool,
    schedule: tuple[SchedulePhase, ...],
    journaled_results: list[ResultRow],
) -> TrialRecord:
    directory = experiment_directory / trial.directory_name
    last_result = dict(journaled_results[-1]) if journaled_results else read_last_result(directory)
    last_result.pop("config", None)
    varied = trial.point.varied
    if schedule:
        varied = _get_varied_after_mutation(trial)
    return TrialRecord(
        id=trial.id,
        directory=directory,
        status=trial.get_displayed_status(is_live),
        reason=trial.reason,
        stopped_early=trial.is_stopped_early(is_live),
        config=trial.config,
        point_key=trial.point.key,
        config_key=trial.point.config_key,
        stop_threshold=_parse_stop_threshold(trial),
        has_plateaued=trial.cause is Cause.RULE and trial.reason.endswith(" plateaued"),
        varied=varied,
        variant=trial.point.variant,
        repeat=trial.repeat,
        seed=trial.seed,
        code_versions=trial.code_versions,
        last_result=last_result,
        journaled_results=journaled_results,
        schedule=schedule,
    )


def _parse_stop_threshold(trial: Trial) -> Threshold | None:
    """The journal records the rule that ended `trial` only as the text of the `Threshold`."""
    if trial.cause is not Cause.RULE:
        return None
    match = _THRESHOLD_REASON.fullmatch(trial.reason)
    if match is None:
        return None
    return Threshold(match["key"], float(match["limit"]), below=match["operator"] == "<=")


def _get_varied_after_mutation(trial: Trial) -> dict[str, Any]:
    """Return the current value of each config key that the search varied or PBT mutated."""
    varied = {}
    for key, initial_value in trial.point.varied.items():
        varied[key] = get_nested(trial.config, key, initial_value)
    initial_config = flatten_dict(trial.point.config)
    for key, value in flatten_dict(trial.config).items():
        if to_json_value(value) != to_json_value(initial_config.get(key)):
            varied[key] = value
    return varied
