"""Recognises the runs that a trainable or a stop function ended because they reached a goal.

Only a stop rule's threshold is recorded. For the other runs, a goal shows in the results: the runs
that reached it ended early, on values that are better than any from which a run continued.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from tunecli.analysis.curves import read_curve
from tunecli.analysis.groups import ScoredTrial
from tunecli.analysis.query import Query
from tunecli.analysis.records import TrialRecord
from tunecli.model.stopping import Threshold
from tunecli.model.tasks import get_task_id
from tunecli.model.trial import Status


def restore_goal_values(
    scored_trials: Sequence[ScoredTrial], query: Query, task_keys: Sequence[str]
) -> None:
    """Give its last values to each of `scored_trials` that is missing at `query.at` due to a goal.

    Each experiment, and each of its tasks as defined by `task_keys`, may have another goal.
    """
    if query.at is None or not query.modes:
        return
    trials_by_task: dict[tuple[str, str], list[ScoredTrial]] = {}
    for scored_trial in scored_trials:
        trial = scored_trial.trial
        task = (trial.experiment, get_task_id(trial.config, task_keys))
        trials_by_task.setdefault(task, []).append(scored_trial)
    for members in trials_by_task.values():
        if any(member.value is None and _has_ended_itself(member.trial) for member in members):
            _restore_task(members, query)


def _has_ended_itself(trial: TrialRecord) -> bool:
    has_known_cause = trial.stopped_early or trial.stop_threshold is not None
    return trial.status is Status.TERMINATED and not has_known_cause


def _restore_task(members: list[ScoredTrial], query: Query) -> None:
    objective = query.objectives[0]
    curves = {
        member: read_curve(member.trial, objective.metric, query.progress_key) for member in members
    }
    continued_ranks = [objective.rank(value) for curve in curves.values() for value in curve.y[:-1]]
    if not continued_ranks:
        return
    best_continued_rank = max(continued_ranks)
    winners = {
        member: curve
        for member, curve in curves.items()
        if curve.y
        and _has_ended_itself(member.trial)
        and objective.rank(curve.y[-1]) > best_continued_rank
    }
    max_length = max(curve.x[-1] for curve in curves.values() if curve.x)
    if all(curve.x[-1] == max_length for curve in winners.values()):
        return  # They ended at the full length.
    limit = min((curve.y[-1] for curve in winners.values()), key=objective.rank)
    goal = Threshold(objective.metric, limit, below=objective.mode == "min")
    for member in winners:
        member.trial = replace(member.trial, stop_threshold=goal)
        member.values = query.compute_values(member.trial)
