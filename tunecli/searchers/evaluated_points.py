"""An adaptive searcher's record of its points and their trials' scores."""

import math
from typing import Any

from msgspec import Struct

from tunecli.model import events
from tunecli.model.objectives import Objective, aggregate_repeats, compute_mean, get_number
from tunecli.model.plan import Plan
from tunecli.model.stopping import Threshold
from tunecli.model.trial import Point
from tunecli.searchers.encoding import UnitCoordinates

#: An infeasible point scores this times 1 plus its violation, which is below any real score.
_INFEASIBLE_SCORE = -1e30
#: Margins are clipped to this many times the limit. NaN has the lowest margin.
_MAX_MARGIN = 1e6


class TrialScores(Struct):
    """One trial's scores and end state."""

    #: The latest `compute_score` of each objective, or None before the first.
    scores: list[float | None]
    #: The first objective's best score so far.
    best_score: float | None = None
    ended: bool = False
    failed: bool = False
    #: By constraint, how far the latest value is within its limit, relative to that limit.
    margins: dict[Threshold, float] = {}

    def add_result(self, result: dict[str, Any], plan: Plan) -> None:
        """Update the scores and margins from `result`, by the objectives and bounds of `plan`."""
        for index, objective in enumerate(plan.objectives):
            value = objective.value(result)
            if value is not None:
                self.scores[index] = compute_score(objective, value)
        score = self.scores[0]
        if score is not None and (self.best_score is None or score > self.best_score):
            self.best_score = score
        for constraint in plan.constraints:
            value = get_number(result, constraint.key)
            if value is not None:
                self.margins[constraint] = _compute_margin(constraint, value)

    @property
    def margin(self) -> float | None:
        """The smallest of `margins`, or None if the trial has reported no constrained key."""
        return min(self.margins.values(), default=None)

    def on_event(self, event: events.TrialEvent, plan: Plan) -> None:
        """Apply this trial's `event`. `plan` has the objectives and constraints."""
        if isinstance(event, events.Reported):
            self.add_result(event.result, plan)
        elif isinstance(event, events.Finished | events.Requeued):
            self.ended = isinstance(event, events.Finished)
            self.failed = False
        elif isinstance(event, events.Failed):
            self.ended = event.final
            self.failed = event.final


class EvaluatedPoint(Struct, eq=False):
    """A point, with the scores of each of its repeats so far."""

    point: Point
    #: The key of its grid combination.
    cell: str
    #: Its sample index within that combination.
    sample: int
    #: Its unit coordinates. None for one of `points_to_evaluate` that is outside the space.
    shares: UnitCoordinates | None
    repeats: int
    trial_scores: list[TrialScores] = []
    constraint_count: int = 0

    @property
    def ended(self) -> bool:
        """Whether every repeat has been created and has ended."""
        if len(self.trial_scores) < self.repeats:
            return False
        return all(trial.ended for trial in self.trial_scores)

    @property
    def margin(self) -> float | None:
        """The smallest margin of a repeat, or None if none has reported a constrained key."""
        margins = [trial.margin for trial in self.trial_scores]
        return min((margin for margin in margins if margin is not None), default=None)

    def scores(self) -> list[float] | None:
        """Return each objective's mean score over the repeats that did not fail.

        Greater is better. The result is None if any objective has no score. A point that does not
        meet the constraints scores below all that do, and lower the further it is from them.
        """
        scores = self.get_unconstrained_scores()
        penalty_score = self._get_penalty_score()
        if scores is None or penalty_score is None:
            return scores
        return [penalty_score] * len(scores)

    @property
    def is_feasible(self) -> bool:
        """Whether every repeat with a score has reported all constrained keys within bounds."""
        return self._get_penalty_score() is None

    def get_unconstrained_scores(self) -> list[float] | None:
        """Return the scores as `scores` does, but whether or not the point is feasible."""
        rows = [trial.scores for trial in self.trial_scores if not trial.failed]
        means = []
        for mean in aggregate_repeats(rows):
            if mean is None:
                return None
            means.append(mean)
        return means or None

    def get_best_score(self) -> float | None:
        """Return the mean `best_score` of the repeats that neither failed nor ended on NaN.

        A point that does not meet the constraints has the same penalty as in `scores`.
        """
        best_score = compute_mean(
            trial.best_score
            for trial in self.trial_scores
            if not trial.failed and trial.scores[0] is not None
        )
        if best_score is None:
            return None
        return self._get_penalty_score() or best_score

    def _get_penalty_score(self) -> float | None:
        if not self.constraint_count:
            return None
        margin = self.margin
        if margin is not None and margin < 0:
            return compute_infeasible_score(margin)
        for trial in self.trial_scores:
            has_score = not trial.failed and trial.scores[0] is not None
            if has_score and len(trial.margins) < self.constraint_count:
                return compute_infeasible_score(-_MAX_MARGIN)
        return None


def compute_infeasible_score(margin: float) -> float:
    """Return a score below any real one, which is lower for a more negative constraint `margin`."""
    return _INFEASIBLE_SCORE * (1 - margin)


def _compute_margin(constraint: Threshold, value: float) -> float:
    if math.isnan(value):
        return -_MAX_MARGIN
    margin = (value - constraint.limit) / (abs(constraint.limit) or 1)
    if constraint.below:
        margin = -margin
    return min(max(margin, -_MAX_MARGIN), _MAX_MARGIN)


def compute_score(objective: Objective, value: float) -> float | None:
    """Return `value`, signed so that greater is better for `objective`, or None if not finite."""
    if not math.isfinite(value):
        return None
    _, score = objective.rank(value)
    return float(score)
