"""Builds the JSON that `analyze` and `run` print. docs/analyze.md defines its objects."""

import os
from collections.abc import Callable
from typing import Any

from msgspec.structs import asdict

from tunecli.analysis.checkpoint_discovery import (
    FoundCheckpoint,
    find_checkpoints,
    find_script_checkpoint_directory,
    select_best_checkpoint,
)
from tunecli.analysis.loader import read_experiments
from tunecli.analysis.query import Query
from tunecli.analysis.ranking import Group, Ranking, ScoredTrial
from tunecli.analysis.records import ProgressTracker
from tunecli.analysis.time_to_threshold import build_threshold_json
from tunecli.model.objectives import Mode, get_number

JsonObject = dict[str, Any]


def read_trial_json(
    trial_path: str | os.PathLike[str], metric: str | None, mode: Mode | None
) -> JsonObject:
    """Return the TRIAL object of the directory `trial_path`, scored by `metric` and `mode`."""
    experiment = read_experiments([os.fspath(trial_path)])[0]
    trial = experiment.trials[0]
    if metric and mode:
        query = Query(metrics=(metric,), modes=(mode,))
    elif metric:
        query = Query(metrics=(metric,))
    else:
        query = Query()
    return build_trial_json(ScoredTrial(trial, query.compute_values(trial)), query)


def build_trial_json(scored_trial: ScoredTrial, query: Query) -> JsonObject:
    """Return the TRIAL object of `scored_trial`, whose values were computed by `query`."""
    trial = scored_trial.trial
    checkpoints = find_checkpoints(trial, query.metrics)
    best_checkpoint = None
    if query.objective:
        best_checkpoint = select_best_checkpoint(checkpoints, query.objective)
    trial_json: JsonObject = {
        "id": trial.id,
        "experiment": trial.experiment,
        "path": trial.path,
        "status": trial.status.value,
        "reason": trial.reason,
        "config": trial.config,
        "variant": trial.variant,
        "repeat": trial.repeat,
        "seed": trial.seed,
        "code_version": trial.code_version,
        "iterations": trial.iterations,
        "stopped_early": trial.stopped_early,
        "value": scored_trial.value,
        "last_result": trial.last_result,
        "checkpoints": [_build_checkpoint_json(checkpoint, query) for checkpoint in checkpoints],
        "best_checkpoint": best_checkpoint and best_checkpoint.path,
    }
    if len(query.metrics) > 1:
        trial_json["values"] = dict(zip(query.metrics, scored_trial.values, strict=True))
    script_directory = find_script_checkpoint_directory(trial)
    if script_directory:
        trial_json["checkpoint_dir"] = script_directory
    if len(trial.code_versions) > 1:
        trial_json["code_versions"] = list(trial.code_versions)
    if trial.schedule:
        trial_json["schedule"] = [asdict(phase) for phase in trial.schedule]
    return trial_json


def build_ranking_json(
    ranking: Ranking, max_count: int | None, track_progress: ProgressTracker = iter
) -> JsonObject:
    """Return the output of `analyze --format json` for `ranking`.

    `max_count` limits the lists `trials` and `groups`. `track_progress` wraps the loop over trials.
    """
    query = ranking.query
    listed_trials = {
        scored_trial: build_trial_json(scored_trial, query)
        for scored_trial in track_progress(ranking.trials[:max_count])
    }
    groups = {group: _build_group_json(group, query) for group in ranking.groups}

    def get_trial_json(scored_trial: ScoredTrial) -> JsonObject:
        return listed_trials.get(scored_trial) or build_trial_json(scored_trial, query)

    ranking_json: JsonObject = {
        "metric": _unwrap_single(query.metrics),
        "mode": _unwrap_single(query.modes),
        "scope": query.scope_name,
        "aggregate": query.aggregate,
        "at": query.at and {"key": query.at.key, "value": query.at.limit},
        "best": ranking.best_trial and get_trial_json(ranking.best_trial),
        "best_group": ranking.best_group and groups[ranking.best_group],
        "trials": list(listed_trials.values()),
        "groups": list(groups.values())[:max_count],
        "comparisons": _build_comparisons_json(ranking),
    }
    threshold_times = build_threshold_json(ranking)
    if threshold_times:
        ranking_json["time_to_threshold"] = threshold_times
    if ranking.task_keys:
        ranking_json["tasks"] = [_build_task_json(task, get_trial_json) for task in ranking.tasks]
    if ranking.has_multiple_tasks and query.modes:
        from tunecli.analysis.task_statistics import build_pooled_json

        ranking_json |= build_pooled_json(ranking, max_count)
    if len(query.metrics) > 1:
        ranking_json["pareto"] = [get_trial_json(trial) for trial in ranking.pareto_trials]
        ranking_json["pareto_groups"] = [groups[group] for group in ranking.pareto_groups]
    return ranking_json


def _build_task_json(
    task: Ranking, get_trial_json: Callable[[ScoredTrial], JsonObject]
) -> JsonObject:
    task_json: JsonObject = {
        "key": task.task,
        "best": task.best_trial and get_trial_json(task.best_trial),
        "best_group": task.best_group and _build_group_json(task.best_group, task.query),
    }
    if len(task.query.metrics) > 1:
        task_json["pareto"] = [get_trial_json(trial) for trial in task.pareto_trials]
    return task_json


def _unwrap_single(items: tuple[str, ...]) -> Any:
    """Return None if `items` is empty, its item if it has one, and otherwise a list."""
    if len(items) > 1:
        return list(items)
    return next(iter(items), None)


def _build_checkpoint_json(checkpoint: FoundCheckpoint, query: Query) -> JsonObject:
    value = None
    if query.metric:
        value = get_number(checkpoint.result, query.metric)
    return {"path": checkpoint.path, "iteration": checkpoint.iteration, "value": value}


def _build_group_json(group: Group, query: Query) -> JsonObject:
    from tunecli.analysis.statistics import compute_group_interval, summarize_values

    group_json = {
        "experiment": group.experiment,
        "key": group.key,
        "missing": group.missing_count,
        "failed": group.failed_count,
        **asdict(summarize_values(group.valid_values)),
        "values": group.valid_values,
        "trial_ids": [member.trial.id for member in group.independent_members],
        "missing_trial_ids": [member.trial.id for member in group.missing_members],
    }
    if query.aggregate != "mean":
        group_json[query.aggregate] = group.values[0]
        group_json[f"{query.aggregate}_ci95"] = compute_group_interval(group, query.aggregate)
    if len(query.metrics) > 1:
        group_json["means"] = dict(zip(query.metrics, group.values, strict=True))
    return group_json


def _build_comparisons_json(ranking: Ranking) -> list[JsonObject]:
    if not ranking.groups:
        return []  # This avoids importing SciPy.
    from tunecli.analysis.statistics import compare_groups

    return [
        {
            "a": {"experiment": comparison.first.experiment, "key": comparison.first.key},
            "b": {"experiment": comparison.second.experiment, "key": comparison.second.key},
            "difference": comparison.difference,
            "p": comparison.p,
            "p_adjusted": comparison.p_adjusted,
            "significant": comparison.is_significant,
            "paired": comparison.is_paired,
            "probability_of_improvement": comparison.probability_of_improvement,
        }
        for comparison in compare_groups(ranking)
    ]
