"""Deletes the checkpoints of all but an experiment's best trials, for `tunecli clean`."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from operator import itemgetter

from msgspec import Struct

from tunecli.model import events, file_names, leaderboard
from tunecli.model.errors import RunnerError, TuneError
from tunecli.model.state import ExperimentState
from tunecli.model.trial import Trial
from tunecli.store import file_tree, locks
from tunecli.store.disk_usage import measure_directory
from tunecli.store.manifest import read_manifest
from tunecli.store.reader import create_state, read_snapshot
from tunecli.store.remote.location import SEGMENTS_DIRECTORY
from tunecli.store.writer import ExperimentWriter


class Deletion(Struct, frozen=True):
    """Identifies one checkpoint directory to delete."""

    trial: int
    path: str
    size_bytes: int


class CleaningPlan(Struct, frozen=True):
    """Specifies what `clean_experiment` deletes and keeps. Trials are given by index."""

    deletions: list[Deletion]
    best_trials: list[int]
    #: The other trials that have checkpoints, and have not ended or have a repeat that has not.
    unfinished_trials: list[int]

    @property
    def size_bytes(self) -> int:
        """The total size of `deletions`."""
        return sum(deletion.size_bytes for deletion in self.deletions)


def clean_experiment(
    directory: str, keep_count: int, is_dry_run: bool, on_plan: Callable[[CleaningPlan], None]
) -> CleaningPlan:
    """Delete the checkpoints in `directory`, except those of its best `keep_count` configs.

    `on_plan` is called before anything is deleted. With `is_dry_run`, nothing is. Raises
    RunnerError if the experiment is running, and TuneError if its trials cannot be ranked.
    """
    if os.path.isdir(os.path.join(directory, SEGMENTS_DIRECTORY)):
        raise TuneError(f"{directory} is an uploaded copy, which only its runner may change")
    if locks.is_live(directory):
        raise RunnerError(
            f"{directory} is running, so its checkpoints are in use. To limit them now, use: "
            f"tunecli update --set keep_checkpoints_of_best={max(keep_count, 1)}"
        )
    if is_dry_run:
        plan = _build_plan(directory, read_snapshot(directory).state, keep_count)
        on_plan(plan)
        return plan
    # The writer's lock keeps a resume from starting during the deletions.
    with closing(ExperimentWriter(directory)) as writer:
        state = create_state(read_manifest(directory))
        writer.recover_state(state.apply_event, state.trials)
        plan = _build_plan(directory, state, keep_count)
        on_plan(plan)
        discarded_events = []
        for deletion in plan.deletions:
            name = os.path.basename(deletion.path)
            if name in state.trials[deletion.trial].checkpoints:
                discarded_events.append(events.Discarded(deletion.trial, time.time(), name))
            else:  # A script's checkpoint directory is not in the journal.
                file_tree.remove_tree(deletion.path)
        writer.record_events(discarded_events)
    for deletion in plan.deletions:
        if os.path.lexists(deletion.path):
            raise RunnerError(f"{deletion.path} could not be deleted. Check its permissions")
    return plan


def _build_plan(directory: str, state: ExperimentState, keep_count: int) -> CleaningPlan:
    best_trials = _find_best_trials(state, keep_count)
    if keep_count and not best_trials:
        raise TuneError(
            f"no trial in {directory} has a value of the spec's metric, so none is best. "
            "Nothing was deleted; --keep-best 0 deletes every ended trial's checkpoints"
        )
    best_indices = {trial.index for trial in best_trials}
    inherited_checkpoints = set()
    for trial in state.trials:
        inherited = trial.inherited_checkpoint
        if inherited and (trial.index in best_indices or not trial.ended):
            inherited_checkpoints.add((inherited.source_trial, inherited.checkpoint))
    deletions = []
    unfinished_indices = []
    for trial in state.trials:
        if trial.index in best_indices:
            continue
        paths = _list_checkpoint_paths(directory, trial)
        if paths and not _has_ended(state, state.trials_by_point[trial.point.key]):
            unfinished_indices.append(trial.index)
            continue
        for path in paths:
            if (trial.index, os.path.basename(path)) not in inherited_checkpoints:
                deletions.append(Deletion(trial.index, path, measure_directory(path)))
    return CleaningPlan(deletions, [trial.index for trial in best_trials], unfinished_indices)


def _find_best_trials(state: ExperimentState, count: int) -> list[Trial]:
    """Return the trials of each task's best `count` points, and of the best point overall."""
    if not count or not state.objectives:
        return []
    best_points = []
    for task_points in leaderboard.group_points_by_task(state).values():
        # An unfinished point may yet become worse, so it must not displace a finished one.
        points = [repeats for repeats in task_points if _has_ended(state, repeats)]
        if len(state.objectives) == 1:
            best_points += _sort_ranked_points(state, points)[:count]
        else:
            best_points += _collect_pareto_fronts(state, points, count)
    best_points += [leader.trials for leader in leaderboard.find_leaders(state)]
    return list(dict.fromkeys(trial for repeats in best_points for trial in repeats))


def _has_ended(state: ExperimentState, repeats: list[Trial]) -> bool:
    has_all_repeats = state.finished or len(repeats) >= state.repeats_per_point
    return has_all_repeats and all(trial.ended for trial in repeats)


def _sort_ranked_points(state: ExperimentState, points: list[list[Trial]]) -> list[list[Trial]]:
    """Return those of `points` that have a value, best first."""
    ranked_points = []
    for repeats in points:
        has_value, score = state.objectives[0].rank(
            leaderboard.build_entry(state, repeats).means[0]
        )
        if has_value:
            ranked_points.append(((leaderboard.compute_failure_fraction(repeats), -score), repeats))
    return [repeats for _, repeats in sorted(ranked_points, key=itemgetter(0))]


def _collect_pareto_fronts(
    state: ExperimentState, points: list[list[Trial]], count: int
) -> list[list[Trial]]:
    """Return successive Pareto fronts of `points`, each complete, until there are `count`."""
    best_points: list[list[Trial]] = []
    while len(best_points) < count:
        front = [leader.trials for leader in leaderboard.find_task_leaders(state, points)]
        if not front:
            break
        best_points += front
        front_indices = {repeats[0].index for repeats in front}
        points = [repeats for repeats in points if repeats[0].index not in front_indices]
    return best_points


def _list_checkpoint_paths(directory: str, trial: Trial) -> list[str]:
    names = [*trial.checkpoints, file_names.SCRIPT_CHECKPOINTS]
    paths = [os.path.join(directory, trial.directory_name, name) for name in names]
    return [path for path in paths if os.path.isdir(path)]
