"""How long trials train between decisions, as a function of the budget and the trials so far."""

import math
from collections.abc import Sequence

from tunecli.searchers.auto.budget import Budget
from tunecli.searchers.auto.learning_curves import LearningCurve
from tunecli.searchers.auto.milestone_scheduler import Milestone
from tunecli.searchers.auto.reliability import estimate_unreliability

#: An initial evaluation is sqrt(trainings / (this * dimensions)) of a full training, within bounds.
_INITIAL_FRACTION_DIVISOR = 130
_MIN_INITIAL_FRACTION = 1 / 16
_MAX_INITIAL_FRACTION = 0.22
#: It is then lengthened by this times the unreliability, as a fraction of itself.
_UNRELIABLE_LENGTH_FACTOR = 2.2
#: A promotion doubles a trial's training, but adds at most this fraction of the full length, so
#: that a late divergence is seen while another finalist is still affordable.
_MAX_STEP_FRACTION = 0.3
#: Promotions get at least this times the unreliability of all training.
_UNRELIABLE_PROMOTION_FRACTION = 0.3
#: A milestone from this fraction of the full length is moved to the end.
_MAX_MILESTONE_FRACTION = 0.8
#: The final phase gets this * sqrt(trainings) full trainings, and at least one.
_RESERVE_FACTOR = 0.5
#: If trials can pause, this times the unreliability is added to `_RESERVE_FACTOR`.
_UNRELIABLE_RESERVE_FACTOR = 0.7
#: With this fraction of a full training for each sample, the budget does not limit the search.
_AMPLE_BUDGET_FRACTION = 1 / 3
#: A trial that cannot pause continues if it beats this quantile of the scores at its milestone.
_CONTINUATION_QUANTILE = 0.8
#: None continues while more than this fraction of all training came after initial evaluations.
_MAX_CONTINUATION_FRACTION = 0.25


class FidelitySchedule:
    """The training lengths for one suggestion, in units of `time_attr`.

    Args:
        curves: Every trial's learning curve.
        budget: The experiment's budget.
        full_length: The length of a full training.
        has_integer_time: Whether `time_attr` counts results.
        can_pause: Whether the trainable saves checkpoints.
        grace_period: The minimum length of an initial evaluation.
        dimension_count: The number of searched values in a config.
        sample_count: The planned number of points, or None for no limit.
    """

    def __init__(
        self,
        curves: Sequence[LearningCurve],
        budget: Budget,
        full_length: float,
        *,
        has_integer_time: bool,
        can_pause: bool,
        grace_period: float,
        dimension_count: int,
        sample_count: int | None,
    ) -> None:
        self.full_length = full_length
        self._has_integer_time = has_integer_time
        self._curves = curves
        self._budget = budget
        self.uses_pauses = can_pause and not _checkpoints_only_at_end(curves)
        #: The training that running trials will do before their next milestones.
        self._committed_units = sum(
            curve.get_committed_time(full_length) - curve.time for curve in curves
        )
        self._later_sample_count = max(0, (sample_count or 0) - len(curves) - 1)

        training_count = budget.count_full_trainings(full_length, all_workers=True) or 0
        trainings_per_sample = training_count / sample_count if sample_count else 0
        #: Whether the samples will be exhausted before the budget is.
        self.has_ample_budget = trainings_per_sample >= _AMPLE_BUDGET_FRACTION

        initial_fraction = max(
            math.sqrt(training_count / (_INITIAL_FRACTION_DIVISOR * max(dimension_count, 1))),
            trainings_per_sample / 2,
            budget.get_startup_units() / full_length,
            _MIN_INITIAL_FRACTION,
        )
        initial_fraction = min(initial_fraction, _MAX_INITIAL_FRACTION)
        min_time = self._round_time(max(full_length * initial_fraction, grace_period))
        half_time = min_time // 2 if has_integer_time else min_time / 2
        #: From 0 to 1: how little the first half of an initial evaluation says about its end.
        self._unreliability = estimate_unreliability(curves, half_time, min_time)
        lengthened_time = min_time * (1 + _UNRELIABLE_LENGTH_FACTOR * self._unreliability)
        lengthened_time = min(lengthened_time, full_length * _MAX_INITIAL_FRACTION)
        self._first_milestone_time = max(min_time, self._round_time(lengthened_time))
        #: The expected length of an initial evaluation. Trials that report or checkpoint rarely
        #: overshoot their first milestone.
        self.initial_length = max(self._first_milestone_time, self._get_earliest_stop_time())
        self._final_phase_units = self._compute_final_phase_units()

    @property
    def is_exploring(self) -> bool:
        """Whether the budget covers another initial evaluation as well as the final phase."""
        required_units = self._budget.round_up_units(self.initial_length) + self._final_phase_units
        return self.get_remaining_units() >= required_units

    @property
    def needs_promotion(self) -> bool:
        """Whether too little has been trained beyond initial evaluations, for their reliability."""
        total_units = 0.0
        promoted_units = 0.0
        for curve in self._curves:
            committed_time = curve.get_committed_time(self.full_length)
            total_units += committed_time
            promoted_units += committed_time - (curve.first_stop_time or committed_time)
        return promoted_units < _UNRELIABLE_PROMOTION_FRACTION * self._unreliability * total_units

    def compute_cost(self, units: float, curve: LearningCurve | None = None) -> float:
        """Return the budget that the trial of `curve`, or a new one, needs to train `units`."""
        return self._budget.compute_cost(units, curve)

    def get_remaining_units(
        self, curve: LearningCurve | None = None, reserved_units: float = 0
    ) -> float:
        """Return how far the trial of `curve`, or a new one, can train beside `reserved_units`."""
        return self._budget.get_remaining_units(self._committed_units + reserved_units, curve)

    def get_units_to_finish(self, curve: LearningCurve) -> float:
        """Return the uncommitted training that `curve` needs. A stopped trial has to restart."""
        if curve.is_active:
            return self.full_length - curve.get_committed_time(self.full_length)
        return self.full_length

    def get_next_milestone_time(self, curve: LearningCurve) -> float:
        """Return the time to which a promotion trains `curve`: up to twice its current time."""
        step = min(curve.time, _MAX_STEP_FRACTION * self.full_length)
        if self._has_integer_time:
            step = max(step, 1)
        return self._round_time(max(curve.time + step, self.initial_length))

    def build_pause_milestones(self, time: float) -> list[Milestone]:
        """Return the milestones that pause a trial at `time`: none if that is the end."""
        if time >= self.full_length:
            return []
        return [Milestone(time, should_pause=True)]

    def build_initial_milestones(self) -> list[Milestone]:
        """Return a new trial's milestones.

        A trial that cannot pause gets all of them now, each with the score that it must exceed.
        """
        if self.uses_pauses:
            return self.build_pause_milestones(self._first_milestone_time)
        affordable_length = self._compute_affordable_length()
        milestones = []
        time = self._first_milestone_time
        while time < self.full_length:
            next_time = self._round_time(2 * time)
            min_score = self._compute_min_score(time)
            if min_score is not None and (self.has_ample_budget or next_time <= affordable_length):
                milestones.append(Milestone(time, min_score))
            elif not self.has_ample_budget:
                milestones.append(Milestone(time))  # The trial always stops here.
                break
            time = next_time
        return milestones

    def _get_earliest_stop_time(self) -> float:
        """Return the earliest time at which a trial ended an initial evaluation, or 0 if none."""
        stop_times = [
            curve.first_stop_time
            for curve in self._curves
            if curve.first_stop_time
            and curve.first_milestone
            and curve.first_milestone.should_pause == self.uses_pauses
        ]
        return min(stop_times, default=0)

    def _compute_final_phase_units(self) -> float:
        serial_count = self._budget.count_full_trainings(self.full_length, all_workers=False) or 0
        factor = _RESERVE_FACTOR
        if self.uses_pauses:
            factor += _UNRELIABLE_RESERVE_FACTOR * self._unreliability
        training_count = max(1, factor * math.sqrt(min(serial_count, len(self._curves))))
        if not self.uses_pauses:
            training_count = math.floor(training_count)
        return self._budget.round_up_units(self.full_length) * training_count

    def _compute_affordable_length(self) -> float:
        """Return how far a new trial that cannot pause may train."""
        total_units = sum(curve.time for curve in self._curves)
        continued_units = sum(max(0, curve.time - self.initial_length) for curve in self._curves)
        if continued_units > _MAX_CONTINUATION_FRACTION * total_units:
            return 0
        spare_units = self.get_remaining_units() - self._final_phase_units
        spare_units -= self._later_sample_count * self.initial_length
        return spare_units / (1 + sum(curve.is_training for curve in self._curves))

    def _compute_min_score(self, time: float) -> float | None:
        """Return the score to exceed at `time`, or None if no trial has trained that far."""
        feasible_curves = [
            curve for curve in self._curves if (curve.evaluated_point.margin or 0) >= 0
        ]
        optional_scores = (curve.get_score_at(time) for curve in feasible_curves)
        scores = sorted(score for score in optional_scores if score is not None)
        if not scores:
            return None
        return scores[int(len(scores) * _CONTINUATION_QUANTILE)]

    def _round_time(self, time: float) -> float:
        if self._has_integer_time:
            time = max(2, round(time))
        if time >= self.full_length * _MAX_MILESTONE_FRACTION:
            return self.full_length
        return time


def _checkpoints_only_at_end(curves: Sequence[LearningCurve]) -> bool:
    """Return whether some trials should have paused, and all of them ran to completion instead."""
    has_missed_pause = False
    for curve in curves:
        should_have_paused = curve.first_milestone and curve.first_milestone.should_pause
        if not (should_have_paused and curve.first_stop_time):
            continue
        if not (curve.is_complete and curve.milestones):
            return False
        if not curve.first_stop_time == curve.time > curve.milestones[0].time:
            return False
        has_missed_pause = True
    return has_missed_pause
