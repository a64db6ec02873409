"""Finding the best points and checking `pass_criteria`, from the experiment state alone."""

import math
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from tunecli.model.eligibility import Eligibility, describe_basis
from tunecli.model.objectives import (
    Objective,
    aggregate_repeats,
    find_best_indices,
    find_truncated_repeats,
    is_number,
)
from tunecli.model.state import ExperimentState
from tunecli.model.stopping import Threshold
from tunecli.model.tasks import ScoreScale, format_task_label, get_config_id, get_task_values
from tunecli.model.trial import Point, Status, Trial


class LeaderboardEntry(Struct, frozen=True):
    """Holds the repeats of one point, and their mean for each objective."""

    trials: list[Trial]
    means: list[float | None]
    #: How many repeats have a number for the first objective.
    scored_repeat_count: int
    #: For a leader across several tasks: its mean normalised score for each objective, and the
    #: number of tasks that it has no value for. `trials` are then its repeats on one task.
    pooled_scores: list[float | None] = []
    missing_task_count: int = 0


def get_repeat_values(repeats: list[Trial], key_index: int = 0) -> list[float | None]:
    """Return the value of `state.tracked_keys[key_index]` for each trial in `repeats`.

    The value is None for a trial that failed or that `find_truncated_repeats` returns.
    """
    truncated_indices = find_truncated_repeats(repeats)
    values: list[float | None] = []
    for trial in repeats:
        if trial.status is Status.ERROR or trial.index in truncated_indices:
            values.append(None)
        else:
            values.append(trial.tracked_values[key_index])
    return values


def compute_failure_fraction(trials: list[Trial]) -> float:
    """Return the fraction of `trials` that failed, or finished without a number for the metric."""
    failed_count = 0
    for trial in trials:
        has_finished = trial.status is Status.TERMINATED and trial.reached_full_length
        if trial.status is Status.ERROR or (
            has_finished and not is_number(trial.tracked_values[0])
        ):
            failed_count += 1
    return failed_count / len(trials)


def group_points_by_task(state: ExperimentState) -> dict[str, list[list[Trial]]]:
    """Return the repeats of each point in `state`, by `Trial.task`."""
    points_by_task: dict[str, list[list[Trial]]] = {}
    for repeats in state.trials_by_point.values():
        points_by_task.setdefault(repeats[0].task, []).append(repeats)
    return points_by_task


def format_trial_task(state: ExperimentState, trial: Trial) -> str:
    """Return the task of `trial`, which is in `state`, as `env=CartPole-v1`."""
    return format_task_label(get_task_values(trial.point.config, state.task_keys))


def find_leaders(state: ExperimentState) -> list[LeaderboardEntry]:
    """Return the best point in `state` or, with several objectives, the Pareto front.

    With several tasks, configs are ranked by their mean normalised score over the tasks.
    """
    points_by_task = group_points_by_task(state)
    if len(points_by_task) > 1 and state.objectives:
        return _find_overall_leaders(state, points_by_task)
    return find_task_leaders(state, list(state.trials_by_point.values()))


def find_task_leaders(state: ExperimentState, points: list[list[Trial]]) -> list[LeaderboardEntry]:
    """Return the best or the Pareto front of `points`, which belong to one task of `state`."""
    if not state.objectives:
        return []
    means = [_compute_objective_means(state, repeats) for repeats in points]
    penalties = None
    if state.repeats_per_point > 1:
        penalties = [(0, compute_failure_fraction(repeats)) for repeats in points]
    eligibilities = list(map(state.get_eligibility, points))
    best_indices = find_best_indices(means, state.objectives, penalties, eligibilities)
    return [build_entry(state, points[index]) for index in best_indices]


def list_eligibilities(state: ExperimentState) -> list[Eligibility]:
    """Return the eligibility of each trial in `state` that has a number for the first objective."""
    eligibilities = []
    for repeats in state.trials_by_point.values():
        scored_count = sum(map(is_number, get_repeat_values(repeats)))
        eligibilities += [state.get_eligibility(repeats)] * scored_count
    return eligibilities


def describe_leader_basis(state: ExperimentState) -> list[str]:
    """Return `describe_basis` for the leaders of `state`, which must have some."""
    return describe_basis(list_eligibilities(state), state.repeats_per_point > 1)


def describe_infeasibility(state: ExperimentState) -> str | None:
    """Return why `state`, which has objectives, has no leader, if its constraints are the cause."""
    if Eligibility.INFEASIBLE not in list_eligibilities(state):
        return None
    return f"none reported {' and '.join(map(str, state.constraints))}, as the constraints require"


def build_entry(state: ExperimentState, repeats: list[Trial]) -> LeaderboardEntry:
    """Return the entry for `repeats`, the trials of one point in `state`, which has objectives."""
    scored_count = sum(map(is_number, get_repeat_values(repeats)))
    return LeaderboardEntry(repeats, _compute_objective_means(state, repeats), scored_count)


def list_config_points(state: ExperimentState, trial: Trial) -> list[Point]:
    """Return the points in `state` that run the config of `trial`, one for each task it ran on."""
    config_id = _get_config_id(state, trial.point)
    points_by_task = {}
    for repeats in state.trials_by_point.values():
        if _get_config_id(state, repeats[0].point) == config_id:
            points_by_task[repeats[0].task] = repeats[0].point
    return list(points_by_task.values())


def find_best_trial(state: ExperimentState, repeats: list[Trial]) -> Trial:
    """Return the trial in `repeats` that ranks highest by the first objective of `state`."""
    ranks = [state.objectives[0].rank(value) for value in get_repeat_values(repeats)]
    return repeats[ranks.index(max(ranks))]


def describe_missed_criteria(state: ExperimentState, criteria: tuple[Threshold, ...]) -> list[str]:
    """Return a message for each of `criteria` that the experiment does not meet.

    In each task, the best point must meet them, or any one point of a Pareto front. Without an
    objective, every point must.
    """
    if not criteria:
        return []
    points_by_task = group_points_by_task(state)
    if len(points_by_task) <= 1:
        return _check_task(state, list(state.trials_by_point.values()), criteria)
    messages = []
    for points in points_by_task.values():
        label = format_trial_task(state, points[0][0])
        messages += [f"{label}: {message}" for message in _check_task(state, points, criteria)]
    return messages


def _check_task(
    state: ExperimentState, points: list[list[Trial]], criteria: tuple[Threshold, ...]
) -> list[str]:
    if state.objectives:
        points = [entry.trials for entry in find_task_leaders(state, points)]
    if not points:
        return [f"{criterion}: no trial has a result to judge" for criterion in criteria]
    messages = []
    for repeats in points:
        point_messages = _check_point(state, repeats, criteria)
        if state.objectives and not point_messages:
            return []
        messages += point_messages
    return messages


def _get_config_id(state: ExperimentState, point: Point) -> str:
    return get_config_id(point.config_key, point.variant, point.varied, state.task_keys)


def _find_overall_leaders(
    state: ExperimentState, points_by_task: dict[str, list[list[Trial]]]
) -> list[LeaderboardEntry]:
    points_by_config: dict[str, list[list[Trial]]] = {}
    #: By config, the mean normalised scores on each task that it has a value for.
    scores_by_config: dict[str, list[list[float | None]]] = {}
    for points in points_by_task.values():
        rows_by_config: dict[str, list[tuple[float | None, ...]]] = {}
        for repeats, rows in zip(points, _normalise_task(state, points), strict=True):
            config_id = _get_config_id(state, repeats[0].point)
            points_by_config.setdefault(config_id, []).append(repeats)
            rows_by_config.setdefault(config_id, []).extend(rows)
        for config_id, rows in rows_by_config.items():
            scores = aggregate_repeats(rows)
            if scores[0] is not None:
                scores_by_config.setdefault(config_id, []).append(scores)

    config_ids = list(scores_by_config)
    pooled_scores = [aggregate_repeats(scores_by_config[config_id]) for config_id in config_ids]
    penalties = []
    eligibilities = []
    for config_id in config_ids:
        trials = list(chain.from_iterable(points_by_config[config_id]))
        missing_count = len(points_by_task) - len(scores_by_config[config_id])
        penalties.append((missing_count, compute_failure_fraction(trials)))
        eligibilities.append(state.get_eligibility(trials))
    objectives = [Objective(objective.metric, "max") for objective in state.objectives]
    leaders = []
    for index in find_best_indices(pooled_scores, objectives, penalties, eligibilities):
        entries = [build_entry(state, repeats) for repeats in points_by_config[config_ids[index]]]
        # A rerun of the leader takes its length from this entry, so a complete one is preferred.
        entry = min(
            (entry for entry in entries if entry.scored_repeat_count),
            key=lambda entry: entry.trials[0].is_stopped_early(live=False),
        )
        missing_count, _ = penalties[index]
        leaders.append(
            replace(entry, pooled_scores=pooled_scores[index], missing_task_count=missing_count)
        )
    return leaders


def _normalise_task(
    state: ExperimentState, points: list[list[Trial]]
) -> list[list[tuple[float | None, ...]]]:
    """Return, for each of one task's `points`, each repeat's normalised score by objective."""
    columns_by_point: list[list[list[float | None]]] = [[] for _ in points]
    for index, objective in enumerate(state.objectives):
        values_by_point = [get_repeat_values(repeats, index) for repeats in points]
        scale = ScoreScale.from_values(chain.from_iterable(values_by_point), objective)
        for columns, values in zip(columns_by_point, values_by_point, strict=True):
            columns.append([scale.normalise_value(value) for value in values])
    return [list(zip(*columns, strict=True)) for columns in columns_by_point]


def _compute_objective_means(state: ExperimentState, repeats: list[Trial]) -> list[float | None]:
    columns = [get_repeat_values(repeats, index) for index in range(len(state.objectives))]
    return aggregate_repeats(zip(*columns, strict=True))


def _check_point(
    state: ExperimentState, repeats: list[Trial], criteria: tuple[Threshold, ...]
) -> list[str]:
    """Return a message for each of `criteria` that the mean of `repeats` does not meet."""
    representative = repeats[0]
    if state.objectives:
        representative = find_best_trial(state, repeats)
    subject = f"trial {representative.id}"
    if state.repeats_per_point != 1:
        subject = f"the mean of {representative.id}'s repeats"
    messages = []
    for criterion in criteria:
        values = get_repeat_values(repeats, state.tracked_keys.index(criterion.key))
        numbers = [value for value in values if value is not None]
        # Unlike in a ranking, a repeat that is missing or NaN fails the criterion.
        mean = None
        if len(numbers) >= state.repeats_per_point:
            mean = sum(numbers) / len(values)
        if not criterion.is_met_by(mean):
            messages.append(f"{criterion}: for {subject} it is {_format_mean(mean)}")
    return messages


def _format_mean(mean: float | None) -> str:
    if mean is None:
        return "missing"
    if math.isnan(mean):
        return "NaN"
    return str(mean)
