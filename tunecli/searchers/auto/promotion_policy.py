"""Selecting the trial that gets more training, by the model's forecast."""

from typing import TYPE_CHECKING

from msgspec import Struct

from tunecli.searchers.auto.fidelity import FidelitySchedule
from tunecli.searchers.auto.learning_curves import LearningCurve
from tunecli.searchers.observations import compute_stage

if TYPE_CHECKING:
    from tunecli.searchers.acquisition import Forecast

#: A trial is promising while its mean plus this many standard deviations reaches the best mean.
_UCB_STD_MULTIPLIER = 1.5


class Promotion(Struct):
    """A proposal to train the trial of `curve` until `target_time`."""

    curve: LearningCurve
    target_time: float
    #: The expected improvement for each unit of training.
    improvement_rate: float = 0.0


class PromotionPolicy:
    """Selects promotions within `schedule`. `curves` are the trials of `forecast`, in its order."""

    def __init__(
        self, curves: list[LearningCurve], forecast: Forecast, schedule: FidelitySchedule
    ) -> None:
        self._forecast = forecast
        self._schedule = schedule
        self._forecast_indices = {curve: index for index, curve in enumerate(curves)}
        scored = [curve for curve in curves if curve.latest_score is not None]
        self._unfinished_curves = [
            curve
            for curve in scored
            if not curve.is_complete and forecast.feasibilities[self._forecast_indices[curve]] > 0
        ]
        complete_indices = [self._forecast_indices[curve] for curve in scored if curve.is_complete]
        #: The best feasible mean of a complete trial or, if there is none, of any trial.
        self._baseline = forecast.best_mean
        if complete_indices:
            self._baseline = max(forecast.feasible_means[complete_indices])

    def select_most_informative(
        self, candidates: list[LearningCurve] | None = None
    ) -> Promotion | None:
        """Return the promotion of a paused trial with the highest `improvement_rate`, if any.

        `candidates` defaults to all unfinished trials.
        """
        schedule = self._schedule
        if candidates is None:
            candidates = self._unfinished_curves
        curves = [curve for curve in candidates if curve.is_paused]
        target_times = [schedule.get_next_milestone_time(curve) for curve in curves]
        improvements = self._forecast.compute_training_improvements(
            [self._forecast_indices[curve] for curve in curves],
            [compute_stage(time, schedule.full_length) for time in target_times],
        )
        promotions = []
        for curve, target_time, improvement in zip(curves, target_times, improvements, strict=True):
            units = max(target_time - curve.time, schedule.initial_length / 2)
            cost = schedule.compute_cost(units, curve)
            promotions.append(Promotion(curve, target_time, improvement / cost))
        return max(promotions, key=lambda promotion: promotion.improvement_rate, default=None)

    def rank_unfinished_trials(self, only_promising: bool) -> list[LearningCurve]:
        """Return the unfinished trials, by descending expected improvement of their final score.

        With `only_promising`, omit those whose upper confidence bound is below the baseline.
        """
        forecast = self._forecast
        indices = self._forecast_indices
        curves = self._unfinished_curves
        if only_promising:
            upper_bounds = forecast.means + _UCB_STD_MULTIPLIER * forecast.standard_deviations
            curves = [curve for curve in curves if upper_bounds[indices[curve]] >= self._baseline]
        improvements = forecast.compute_improvements_over(self._baseline)
        return sorted(curves, key=lambda curve: improvements[indices[curve]], reverse=True)

    def select_final_promotion(self, finalists: list[LearningCurve]) -> Promotion | None:
        """Return the next promotion of the final phase, or None if none is affordable.

        `finalists` is sorted best first. The budget that the first needs to finish stays reserved.
        """
        schedule = self._schedule
        leader = finalists[0]
        leader_units = schedule.get_units_to_finish(leader)
        spare_units = schedule.get_remaining_units(leader) - leader_units
        if not leader.is_active or (leader.is_paused and spare_units < schedule.initial_length):
            return Promotion(leader, schedule.full_length)

        def is_affordable(curve: LearningCurve) -> bool:
            if curve is leader:
                return True
            cost = schedule.get_next_milestone_time(curve) - curve.time
            if leader.is_paused:
                return cost <= spare_units
            return cost <= schedule.get_remaining_units(curve, reserved_units=leader_units)

        promotion = self.select_most_informative(list(filter(is_affordable, finalists)))
        if promotion is not None:
            return promotion
        for curve in finalists:
            if curve.is_active:
                continue
            if schedule.full_length <= schedule.get_remaining_units(curve, leader_units):
                return Promotion(curve, schedule.full_length)
        return None
