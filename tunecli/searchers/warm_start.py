"""The trials of earlier runs, as the observations of a model over the current search space."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from tunecli.model.objectives import Objective, find_pareto_front
from tunecli.model.plan import Plan
from tunecli.searchers.evaluated_points import TrialScores
from tunecli.searchers.initial_points import locate_earlier_config
from tunecli.searchers.observations import Observation, compute_stage, subsample_observations
from tunecli.spec.domains import Domain
from tunecli.spec.search_space import GridCombination, SearchSpace

#: With several objectives, trials beyond this many Pareto fronts are all equally bad.
_MAX_FRONT_COUNT = 10


class EarlierTrial(Struct, frozen=True):
    """One trial of a run in `warm_start`."""

    config: dict[Any, Any]
    #: The values that its search varied, by path. They include those outside the config.
    varied: dict[str, Any]
    variant: str | None
    #: Some of its results, oldest first, each after the fraction of a full training that it took.
    results: list[tuple[float, dict[str, Any]]]
    failed: bool = False


#: The trials of one earlier run. Scores are comparable only within a run.
EarlierRun = Sequence[EarlierTrial]


class ObservationGroup(Struct):
    """The trials of one earlier run that share the values of the current space's grids."""

    #: The key of their grid combination, or None if the current space does not have it.
    combination_key: str | None
    observations: list[Observation]


def build_observation_groups(
    run: EarlierRun,
    space: SearchSpace,
    combinations: list[GridCombination],
    plan: Plan,
    domains: dict[str, Domain],
) -> list[ObservationGroup]:
    """Return the trials of `run` that can be located in `space`, in groups that have a score.

    Scores follow the objectives and constraints of `plan`. The domain of every coordinate is added
    to `domains`.
    """
    trials_by_group: dict[tuple[str | None, str], list[tuple[Observation, EarlierTrial]]]
    trials_by_group = defaultdict(list)
    for trial in run:
        location = locate_earlier_config(
            trial.config, trial.varied, trial.variant, space, combinations, domains
        )
        if location.coordinates:
            group_key = (location.combination_key, location.grid_values)
            trials_by_group[group_key].append((Observation(location.coordinates, []), trial))
    groups = []
    for (combination_key, _), pairs in trials_by_group.items():
        observations = _score_trials(pairs, plan)
        if any(observation.latest_score is not None for observation in observations):
            observations = subsample_observations(observations, lambda item: item.latest_score)
            groups.append(ObservationGroup(combination_key, observations))
    return groups


def _score_trials(pairs: list[tuple[Observation, EarlierTrial]], plan: Plan) -> list[Observation]:
    """Fill in the scores of the observations in `pairs`, and return those that have any."""
    observations = []
    final_scores = []
    for observation, trial in pairs:
        trial_scores = TrialScores([None] * len(plan.objectives))
        for fraction, result in trial.results:
            trial_scores.add_result(result, plan)
            if trial_scores.scores[0] is not None:
                observation.scores.append((compute_stage(fraction, 1), trial_scores.scores[0]))
        has_diverged = bool(observation.scores) and trial_scores.scores[0] is None
        if trial.failed or has_diverged:
            observation.scores = [(0, None)]
        if trial_scores.margin is not None:
            observation.margins = [(0, trial_scores.margin)]
        if observation.scores:
            observations.append(observation)
            final_scores.append(trial_scores.scores)
    if len(plan.objectives) > 1:
        _score_by_pareto_front(observations, final_scores, plan)
    return observations


def _score_by_pareto_front(
    observations: list[Observation], rows: list[list[float | None]], plan: Plan
) -> None:
    """Score each of `observations` by the depth of its front. `rows` has their signed scores."""
    objectives = [Objective(objective.metric, "max") for objective in plan.objectives]
    remaining = {
        index: row for index, row in enumerate(rows) if observations[index].latest_score is not None
    }
    for index in remaining:
        observations[index].scores = [(0, -_MAX_FRONT_COUNT)]
    for depth in range(_MAX_FRONT_COUNT):
        indices = list(remaining)
        for position in find_pareto_front(list(remaining.values()), objectives):
            observations[indices[position]].scores = [(0, -depth)]
            del remaining[indices[position]]
