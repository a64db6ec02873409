"""Builds the HTML report's data on tasks: each task's best, and the configs' pooled statistics."""

from typing import Any

from tunecli.analysis import task_statistics
from tunecli.analysis.pooling import PooledConfig
from tunecli.analysis.ranking import Ranking, ScoredTrial
from tunecli.analysis.report_columns import JsonObject, encode_table
from tunecli.model.serialization import format_value

_MAX_PROFILE_COUNT = 10


def build_tasks(ranking: Ranking) -> JsonObject | None:
    """Return the tables and performance profiles of `ranking`, or None unless it has several tasks.

    `bestIndices` has, for each row of `table`, the index of the task's best trial, or None.
    """
    if not ranking.has_multiple_tasks:
        return None
    best_config = None
    if ranking.best_config:
        best_config = {
            "label": ranking.format_group_label_with_missing(ranking.best_config),
            "score": format_value(ranking.best_config.values[0]),
        }
    return {
        "bestConfig": best_config,
        "table": encode_table(
            (
                ["task", "trials", "best", ranking.query.metrics[0]],
                [_build_task_row(task) for task in ranking.tasks],
            )
        ),
        "bestIndices": [
            task.best_trial and ranking.trials.index(task.best_trial) for task in ranking.tasks
        ],
        "configs": encode_table(task_statistics.build_configs_table(ranking, ranking.configs)),
        "improvements": encode_table(task_statistics.build_improvements_table(ranking)),
        "profiles": [
            _build_profile(ranking, config)
            for config in ranking.configs[:_MAX_PROFILE_COUNT]
            if config.scores
        ],
    }


def compute_normalised_scores(ranking: Ranking) -> dict[ScoredTrial, float | None]:
    """Return each trial's first metric on its task's scale. Empty without tasks or a mode."""
    if not ranking.has_multiple_tasks or not ranking.query.modes:
        return {}
    return {
        scored_trial: task.scales[0].normalise_value(scored_trial.value)
        for task in ranking.tasks
        for scored_trial in task.trials
    }


def _build_task_row(task: Ranking) -> list[Any]:
    label = None
    value = None
    if task.best_group:
        label = task.format_group_label_with_missing(task.best_group)
        value = task.best_group.values[0]
    elif task.best_trial:
        label = task.format_trial_legend(task.best_trial.trial)
        value = task.best_trial.value
    return [task.task_label, len(task.trials), label, value]


def _build_profile(ranking: Ranking, config: PooledConfig) -> JsonObject:
    estimates = task_statistics.estimate_config_profile(config)
    intervals = [estimate.ci95 or (estimate.value, estimate.value) for estimate in estimates]
    return {
        "label": ranking.format_group_label_with_missing(config),
        "x": task_statistics.PROFILE_THRESHOLDS,
        "y": [estimate.value for estimate in estimates],
        "low": [low for low, _ in intervals],
        "high": [high for _, high in intervals],
    }
