"""Builds the JSON data of the HTML report. `assets/model.js` reads it."""

import json
from collections.abc import Sequence

import numpy as np

from tunecli.analysis import tables
from tunecli.analysis.curves import is_drawable
from tunecli.analysis.query import has_final_value
from tunecli.analysis.query_execution import make_missing_metric_error
from tunecli.analysis.ranking import Group, Ranking
from tunecli.analysis.records import ProgressTracker
from tunecli.analysis.report_columns import (
    JsonObject,
    build_importance,
    build_parameter_axis,
    build_trial_columns,
    encode_cell,
    encode_table,
)
from tunecli.analysis.report_tasks import build_tasks, compute_normalised_scores
from tunecli.analysis.report_trials import TrialDetailReader
from tunecli.analysis.statistics import compute_confidence_margin
from tunecli.analysis.time_to_threshold import build_threshold_table
from tunecli.model.serialization import escape_control_characters, format_value
from tunecli.model.tasks import remove_task_keys


def build_report_data(
    ranking: Ranking,
    filters: Sequence[str] = (),
    track_progress: ProgressTracker = iter,
    detail_reader: TrialDetailReader | None = None,
) -> JsonObject:
    """Return the report's data.

    Args:
        ranking: The trials to report. `TuneError` is raised if its query has no metric.
        filters: The `--filter` expressions that selected the trials, for the page's header.
        track_progress: Wraps the loop that reads the trials' files.
        detail_reader: The reader of an earlier call, whose cache is to be reused.
    """
    query = ranking.query
    if not query.metrics:
        raise make_missing_metric_error([scored_trial.trial for scored_trial in ranking.trials])
    columns, parameter_names = build_trial_columns(ranking)
    axes = [build_parameter_axis(name, columns[name]) for name in parameter_names]
    varying_axes = [axis for axis in axes if axis is not None]
    trials = (detail_reader or TrialDetailReader()).read_details(ranking, track_progress)
    group_labels = _label_groups(ranking)
    _add_ranking_fields(trials, ranking, list(group_labels))
    scores_by_trial = compute_normalised_scores(ranking)
    scores = None
    if scores_by_trial:
        scores = _encode_values([scores_by_trial[trial] for trial in ranking.trials])
    for index, trial in enumerate(trials):
        trial["cells"] = [encode_cell(values[index]) for values in columns.values()]
    names = ", ".join(experiment.name for experiment in ranking.experiments)
    return {
        "title": escape_control_characters(names),
        "filters": list(filters),
        "unfilteredCount": sum(len(experiment.trials) for experiment in ranking.experiments),
        "metrics": query.metrics,
        "modes": query.modes,
        "measures": [query.describe_metric(metric) for metric in query.metrics],
        "aggregate": query.aggregate,
        "smoothing": query.smoothing,
        "progressKey": query.progress_key,
        "atLimit": query.at and query.at.limit,
        "headers": list(columns),
        "trials": trials,
        "best": _build_best_summary(ranking),
        "parameters": varying_axes,
        "importance": _build_importance(ranking, varying_axes, scores),
        "normalisedScores": scores,
        "tasks": build_tasks(ranking),
        "groups": _build_groups(ranking, list(group_labels.values())),
        "thresholds": encode_table(build_threshold_table(ranking)),
        "pareto": _build_pareto_front(ranking),
    }


def serialize_report_data(data: JsonObject) -> str:
    """Return `data` as ASCII JSON without "<", so that no string can close a script element."""
    return json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def _add_ranking_fields(
    trials: Sequence[JsonObject], ranking: Ranking, groups: Sequence[Group]
) -> None:
    """Add to the details of each trial its values, its task, and its index in `groups`."""
    group_indices = {
        member: index for index, group in enumerate(groups) for member in group.members
    }
    independent_members = {member for group in groups for member in group.independent_members}
    creation_numbers = {
        trial: number
        for experiment in ranking.experiments
        for number, trial in enumerate(experiment.trials, 1)
    }
    tasks = {member: task for task in ranking.split_by_task() for member in task.trials}
    for details, scored_trial in zip(trials, ranking.trials, strict=True):
        trial = scored_trial.trial
        task = tasks[scored_trial]
        details["values"] = _encode_values(scored_trial.values)
        details["task"] = escape_control_characters(task.task_label)
        details["isBest"] = scored_trial in (ranking.best_trial, task.best_trial)
        details["groupIndex"] = group_indices.get(scored_trial)
        details["isAveraged"] = scored_trial in independent_members
        details["hasFinalValue"] = has_final_value(trial, ranking.query)
        details["experiment"] = format_value(trial.experiment)
        details["creationNumber"] = creation_numbers[trial]


def _label_groups(ranking: Ranking) -> dict[Group, str]:
    """Return each group's label within its task, in the order in which groups get colours."""
    labels = {
        group: task.format_group_label_with_missing(group)
        for task in ranking.split_by_task()
        for group in task.groups
    }
    if not ranking.has_multiple_tasks:
        return labels
    # With the order of the pooled configs, a config has the same colour in every task.
    config_ranks = {
        group.members[0]: rank
        for rank, config in enumerate(ranking.configs)
        for group in config.groups.values()
    }
    return dict(sorted(labels.items(), key=lambda item: config_ranks.get(item[0].members[0], 0)))


def _build_importance(
    ranking: Ranking, axes: Sequence[JsonObject], scores: Sequence[float | None] | None
) -> JsonObject:
    """Explain the normalised `scores` if there are any. A task key is not a parameter to tune."""
    if scores is None:
        return build_importance(axes, [trial.value for trial in ranking.trials])
    tuned_axes = remove_task_keys({axis["name"]: axis for axis in axes}, ranking.task_keys)
    return build_importance(list(tuned_axes.values()), scores)


def _encode_values(values: Sequence[float | None]) -> list[float | None]:
    return [value if is_drawable(value) else None for value in values]


def _build_best_summary(ranking: Ranking) -> JsonObject | None:
    if ranking.best_trial is None:
        return None
    summary: JsonObject = {
        "index": ranking.trials.index(ranking.best_trial),
        "title": "Best trial of that group" if ranking.has_repeats else "Best trial",
        "value": format_value(ranking.best_trial.value),
        "group": None,
    }
    if ranking.has_multiple_tasks:
        summary["title"] = "A trial of that config"
    elif ranking.best_group:
        summary["group"] = {
            "label": ranking.format_group_label_with_missing(ranking.best_group),
            "value": format_value(ranking.best_group.values[0]),
        }
    return summary


def _build_groups(ranking: Ranking, labels: Sequence[str]) -> JsonObject | None:
    if not ranking.groups:
        return None
    counts = np.arange(max(len(group.members) for group in ranking.groups) + 1)
    with np.errstate(all="ignore"):
        margin_factors = np.nan_to_num(compute_confidence_margin(np.ones(len(counts)), counts))
    return {
        "labels": labels,
        # By sample size, the margin of a mean's 95% interval per unit of standard deviation.
        "marginFactors": margin_factors.tolist(),
        "table": encode_table(tables.build_groups_table(ranking, ranking.groups)),
        "differences": encode_table(tables.build_differences_table(ranking)),
    }


def _build_pareto_front(ranking: Ranking) -> JsonObject | None:
    """Return the front's table, and a point for each group or trial with its trials' indices."""
    if len(ranking.query.modes) < 2:
        return None
    trial_indices = {scored_trial: index for index, scored_trial in enumerate(ranking.trials)}
    if ranking.has_repeats:
        front = {*ranking.pareto_groups}
        points = [
            {
                "label": ranking.format_group_label(group),
                "values": _encode_values(group.values),
                "isOnFront": group in front,
                "trialIndices": [trial_indices[member] for member in group.members],
            }
            for group in ranking.groups
        ]
        table = tables.build_groups_table(ranking, ranking.pareto_groups)
    else:
        front_trials = set(ranking.pareto_trials)
        points = [
            {
                "label": ranking.format_trial_name(scored_trial.trial),
                "values": _encode_values(scored_trial.values),
                "isOnFront": scored_trial in front_trials,
                "trialIndices": [index],
            }
            for scored_trial, index in trial_indices.items()
        ]
        table = tables.build_trials_table(ranking, ranking.pareto_trials, labels_early_stops=True)
    return {"points": points, "table": encode_table(table)}
