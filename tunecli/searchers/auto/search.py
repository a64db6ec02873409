"""`auto`: short initial evaluations, promotions by expected improvement, then a final phase."""

import math
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tunecli.model import events
from tunecli.model.decisions import Action, Decision
from tunecli.model.errors import TuneError
from tunecli.model.plan import Plan
from tunecli.model.trial import Point
from tunecli.plugins import validate_number, validate_result_key
from tunecli.schedulers.base import Scheduler
from tunecli.searchers.adaptive import get_config_identity
from tunecli.searchers.auto.budget import Budget
from tunecli.searchers.auto.fidelity import FidelitySchedule
from tunecli.searchers.auto.learning_curves import (
    ITERATION_KEY,
    LearningCurve,
    select_time_attr,
)
from tunecli.searchers.auto.margins import project_margins
from tunecli.searchers.auto.milestone_scheduler import (
    Milestone,
    MilestoneScheduler,
    encode_milestones,
)
from tunecli.searchers.auto.promotion_policy import Promotion, PromotionPolicy
from tunecli.searchers.auto.reliability import estimate_roughness
from tunecli.searchers.base import NoPoint, Revisit, Suggestion
from tunecli.searchers.encoding import UnitCoordinates, encode_option
from tunecli.searchers.gp import GPSearch
from tunecli.searchers.observations import Observation, compute_stage, subsample_observations
from tunecli.spec.domains import Choice
from tunecli.spec.search_space import SearchSpace

if TYPE_CHECKING:
    from tunecli.searchers.acquisition import Forecast, Surrogate

_STARTUP_TRIALS = 8
#: An initial evaluation is cheaper than a full training, so more exploration is worthwhile.
_EXPLORATION_FACTOR = 3.0
#: A promotion's expected improvement is multiplied by this, since the final phase follows anyway.
_PROMOTION_DISCOUNT = 0.5
#: A config this near to a trial's on every axis is a near-duplicate. With many trials the distance
#: is half their mean spacing on one axis, so that a continuous space is never exhausted.
_NEAR_DUPLICATE_DISTANCE = 0.03
#: Each paused trial keeps a checkpoint. Beyond this many, the worst are stopped.
_MAX_PAUSED_TRIALS = 60
#: The name of the extra coordinate that identifies a trial's grid combination.
_COMBINATION_AXIS = "@cell"


class AutoSearch(GPSearch):
    """Chooses configs and how long each trains, with one model of all learning curves.

    If it may not end trials early (`repeats`, several metrics, `fifo`), it works as `GPSearch`.

    Args:
        time_attr: The result key that measures training. The default comes from the stop rules.
        grace_period: The minimum training length before a trial is paused or stopped.
        **common: The options of `AdaptiveSearch`.
    """

    pools_grid_combinations = True
    _startup_width = 0.78  # The best config is seldom near the bounds that the user chose.

    def __init__(
        self, *, time_attr: str | None = None, grace_period: float = 0, **common: Any
    ) -> None:
        super().__init__(n_startup_trials=_STARTUP_TRIALS, **common)
        self.startup_samples = (_STARTUP_TRIALS, None)
        if time_attr is not None:
            validate_result_key("time_attr", time_attr)
        self._user_time_attr = time_attr
        self._grace_period = validate_number("grace_period", grace_period, minimum=0)

    def begin(self, space: SearchSpace, plan: Plan) -> None:
        super().begin(space, plan)
        self._may_stop_early = plan.objective is not None and plan.repeats == 1
        if (self._user_time_attr or self._grace_period) and not self._may_stop_early:
            raise TuneError(
                "with repeats or several metrics, auto trains every trial to the end. "
                "Remove time_attr and grace_period"
            )
        self._resolved_time_attr, self._time_limit = select_time_attr(
            plan.get_settings({}).stop, plan.objectives[0], self._user_time_attr
        )
        #: None unless `scheduler` has returned a scheduler.
        self._can_pause: bool | None = None
        #: By trial index.
        self._curves: list[LearningCurve] = []
        self._budget = Budget(plan, self._resolved_time_attr)
        self._surrogate: Surrogate | None = None
        self._combination_indices = {key: index for index, key in enumerate(self.combinations)}
        self._combination_domain = Choice(tuple(self.combinations))

    def get_sample_count(self) -> int | None:
        plan = self.plan
        has_budget = plan.iteration_budget is not None or plan.time_budget_s is not None
        if has_budget and not plan.has_explicit_num_samples:
            return None
        return plan.num_samples

    def scheduler(self, can_pause: bool) -> Scheduler | None:
        if not self._may_stop_early:
            return None
        self._can_pause = can_pause
        return MilestoneScheduler(
            self._resolved_time_attr, self.plan.objectives[0], self.plan.constraints
        )

    def get_ignored_option_warnings(self) -> list[str]:
        warnings = super().get_ignored_option_warnings()
        options = {"time_attr": self._user_time_attr, "grace_period": self._grace_period}
        for name, value in options.items():
            if value and self._can_pause is None:
                warnings.append(
                    f"auto: {name} has no effect, "
                    "since 'scheduler: fifo' trains every trial to the end"
                )
        return warnings

    def on_opened(self, event: events.Opened) -> None:
        self._budget.on_opened(event.time)

    def observe(self, event: events.TrialEvent) -> None:
        super().observe(event)
        if isinstance(event, events.Created):
            evaluated_point, trial_scores = self.records_by_trial[event.trial]
            self._curves.append(LearningCurve(event.trial, evaluated_point, trial_scores))
        curve = self._curves[event.trial]
        curve.on_event(event, self._resolved_time_attr, self.plan.objectives[0])
        self._budget.on_event(event, curve)

    def get_combination_coordinates(self, combination_key: str) -> UnitCoordinates:
        if len(self.combinations) == 1:
            return {}
        index = self._combination_indices[combination_key]
        return {_COMBINATION_AXIS: encode_option(self._combination_domain, index)}

    def suggest(self) -> Suggestion:
        schedule = self._build_schedule()
        if schedule is None:
            return super().suggest()
        paused_curves = [curve for curve in self._curves if curve.is_paused]
        if len(paused_curves) > _MAX_PAUSED_TRIALS:
            worst_curve = min(paused_curves, key=_get_ranking_score)
            return Revisit(worst_curve.trial_index, Decision(Action.STOP, "auto: not promoted"))
        initial_point = self.get_next_initial_point()
        if initial_point is not None:
            if initial_point.memo["shares"] is None:
                # The model has no forecast for a config outside the space, so it trains to the end.
                return _attach_milestones(initial_point, [])
            return _attach_milestones(initial_point, schedule.build_initial_milestones())
        curves = [curve for curve in self._curves if _can_be_modelled(curve)]
        scored_count = sum(curve.latest_score is not None for curve in curves)
        has_few_trials = len(curves) < _STARTUP_TRIALS or scored_count < 2
        if scored_count == 0 or (has_few_trials and schedule.is_exploring):
            startup_point = self._suggest_startup_point(schedule)
            if startup_point is not None:
                return startup_point
            if scored_count == 0:
                return NoPoint.WAIT
        return self._suggest_from_model(curves, schedule)

    def _build_schedule(self) -> FidelitySchedule | None:
        """Return None if trials may not stop early, or while the full length is unknown."""
        max_time = max((curve.time for curve in self._curves), default=0)
        full_length = self._time_limit
        has_complete_trial = any(curve.is_complete for curve in self._curves)
        if has_complete_trial and max_time < (full_length or math.inf):
            full_length = max_time  # The trainable or another rule ends trials before the limit.
        if self._can_pause is None or not full_length:
            return None
        return FidelitySchedule(
            self._curves,
            self._budget,
            full_length,
            has_integer_time=self._resolved_time_attr == ITERATION_KEY,
            can_pause=self._can_pause,
            grace_period=self._grace_period,
            dimension_count=self._count_dimensions(),
            sample_count=self.planned(),
        )

    def _count_dimensions(self) -> int:
        """Return the greatest number of searched values in one of the startup configs."""
        startup_curves = self._curves[:_STARTUP_TRIALS]
        counts = [len(curve.evaluated_point.shares or {}) for curve in startup_curves]
        if any(counts):
            return max(counts)
        first_combination = next(iter(self.combinations.values()))
        centre_point = self.build_point(first_combination, 0, lambda *_: 0.5)
        return len(centre_point.memo["shares"])

    def _suggest_startup_point(self, schedule: FidelitySchedule) -> Point | None:
        can_afford_full_training = schedule.get_remaining_units() >= schedule.full_length
        if not (schedule.is_exploring or can_afford_full_training) and self._is_any_training():
            return None
        for combination, sample in self.get_pending_samples():
            point = self.propose_prior_point(combination, sample)
            if point is None:
                point = self.propose_startup_point(combination, sample)
            if point is None:
                continue
            if schedule.is_exploring:
                return _attach_milestones(point, schedule.build_initial_milestones())
            return _attach_milestones(point, [])
        return None

    def _suggest_from_model(
        self, curves: list[LearningCurve], schedule: FidelitySchedule
    ) -> Suggestion:
        from tunecli.searchers.acquisition import limit_blas_threads

        with limit_blas_threads():
            curves = subsample_observations(curves, _get_subsampling_priority)
            forecast = self._build_forecast(curves, schedule)
            policy = PromotionPolicy(curves, forecast, schedule)
            suggestion = self._suggest_exploration_step(forecast, policy, schedule)
            if suggestion is None:
                suggestion = self._suggest_final_phase_step(forecast, policy, schedule)
        return suggestion

    def _build_forecast(self, curves: list[LearningCurve], schedule: FidelitySchedule) -> Forecast:
        from tunecli.searchers.acquisition import Surrogate

        observations = [self._build_observation(curve, schedule) for curve in curves]
        projected_margins = project_margins(curves, schedule.full_length)
        for observation, margins in zip(observations, projected_margins, strict=True):
            observation.margins = margins
        domains = dict(self.domains)
        if len(self.combinations) > 1:
            domains[_COMBINATION_AXIS] = self._combination_domain
        if self._surrogate is None:
            self._surrogate = Surrogate()
        # A trial that is not modelled counts as one score, so that refits continue at the limit.
        score_count = sum(len(observation.scores) for observation in observations)
        score_count += len(self._curves) - len(curves)
        return self._surrogate.build_forecast(
            observations, domains, score_count, self.build_priors(None), estimate_roughness(curves)
        )

    def _build_observation(self, curve: LearningCurve, schedule: FidelitySchedule) -> Observation:
        point = curve.evaluated_point
        full_length = schedule.full_length
        coordinates = (point.shares or {}) | self.get_combination_coordinates(point.cell)
        observation = Observation(coordinates, [])
        if curve.latest_score is not None:
            observation.scores = curve.summarise_scores(full_length)
        elif not curve.is_training:  # Modelled as a failure, both early and at the end.
            initial_stage = compute_stage(schedule.initial_length, full_length)
            observation.scores = [(initial_stage, None), (0, None)]
        if curve.is_training:
            committed_time = curve.get_committed_time(full_length)
            observation.pending_stage = compute_stage(committed_time, full_length)
        return observation

    def _suggest_exploration_step(
        self, forecast: Forecast, policy: PromotionPolicy, schedule: FidelitySchedule
    ) -> Suggestion | None:
        """Return a new point or a promotion, whichever has the higher improvement rate.

        The result is None once the final phase has begun.
        """
        if not schedule.is_exploring or self._has_only_rerun_samples(schedule):
            return None
        promotion = policy.select_most_informative()
        if promotion and schedule.needs_promotion and self.get_pending_samples():
            return self._build_promotion_suggestion(promotion, schedule)
        point, improvement = self._propose_new_point(forecast, schedule)
        if point is None:
            return None
        improvement_rate = improvement / schedule.compute_cost(schedule.initial_length)
        if promotion and _PROMOTION_DISCOUNT * promotion.improvement_rate > improvement_rate:
            return self._build_promotion_suggestion(promotion, schedule)
        return point

    def _suggest_final_phase_step(
        self, forecast: Forecast, policy: PromotionPolicy, schedule: FidelitySchedule
    ) -> Suggestion:
        """Return a step towards training the best trials to the end with the remaining budget."""
        is_evaluating = any(curve.is_training and curve.milestones for curve in self._curves)
        if is_evaluating and not schedule.uses_pauses and self.plan.time_budget_s is None:
            # A rerun is expensive, and a running initial evaluation may have the best config.
            return NoPoint.WAIT
        ranking = policy.rank_unfinished_trials(only_promising=not self.get_pending_samples())
        candidates = self._filter_completable(ranking, schedule)
        finalists = [
            curve
            for curve in candidates
            if schedule.get_units_to_finish(curve) <= schedule.get_remaining_units(curve)
        ]
        reserved_units = 0.0
        if finalists:
            promotion = policy.select_final_promotion(finalists)
            if promotion is not None:
                return self._build_promotion_suggestion(promotion, schedule)
            reserved_units = schedule.get_units_to_finish(finalists[0])

        # No further trial can be finished. The spare budget goes to partial training.
        spare_units = schedule.get_remaining_units(reserved_units=reserved_units)
        if not self._is_any_training():
            spare_units = math.inf  # Waiting would end the search with budget unused.
        for curve in candidates:
            target_time = schedule.get_next_milestone_time(curve)
            if curve.is_paused and target_time - curve.time <= spare_units:
                return self._build_promotion_suggestion(Promotion(curve, target_time), schedule)
        if schedule.initial_length <= spare_units:
            point, _ = self._propose_new_point(forecast, schedule)
            if point is not None:
                return point
        return NoPoint.WAIT

    def _propose_new_point(
        self, forecast: Forecast, schedule: FidelitySchedule
    ) -> tuple[Point | None, float]:
        """Return the best new point of the next grid combination, and its expected improvement."""
        exploration_factor = 1.0
        if schedule.initial_length < schedule.full_length:
            exploration_factor = _EXPLORATION_FACTOR
        stage = compute_stage(schedule.initial_length, schedule.full_length)
        min_distance = min(_NEAR_DUPLICATE_DISTANCE, 0.5 / len(self._curves))
        for combination, sample in self.get_pending_samples():
            point, improvement = self.propose_best_point(
                combination, sample, forecast, stage, exploration_factor, min_distance
            )
            if point is not None:
                return _attach_milestones(point, schedule.build_initial_milestones()), improvement
        return None, 0.0

    def _build_promotion_suggestion(
        self, promotion: Promotion, schedule: FidelitySchedule
    ) -> Suggestion:
        """Return a `Revisit` for a paused trial, or a rerun of a stopped trial's config."""
        curve = promotion.curve
        if not curve.is_paused:
            point = curve.evaluated_point
            return self.copy_point(point, self.next_sample_indices[point.cell])
        milestones = schedule.build_pause_milestones(promotion.target_time)
        reason = "auto: promoted to the end"
        if milestones:
            reason = f"auto: promoted to {self._resolved_time_attr} {promotion.target_time:.4g}"
        decision = Decision(Action.CONTINUE, reason, memo=encode_milestones(milestones))
        return Revisit(curve.trial_index, decision)

    def _filter_completable(
        self, curves: list[LearningCurve], schedule: FidelitySchedule
    ) -> list[LearningCurve]:
        """Return the `curves` whose config can train to the end, by continuing or by a rerun."""
        sample_count = self.get_sample_count()
        full_length_configs = {
            get_config_identity(curve.evaluated_point.point)
            for curve in self._curves
            if curve.first_milestone is None
        }

        def is_completable(curve: LearningCurve) -> bool:
            if curve.is_active:
                return schedule.uses_pauses or not curve.milestones
            point = curve.evaluated_point
            if sample_count is not None and self.next_sample_indices[point.cell] >= sample_count:
                return False
            return get_config_identity(point.point) not in full_length_configs

        return list(filter(is_completable, curves))

    def _has_only_rerun_samples(self, schedule: FidelitySchedule) -> bool:
        """Return whether each combination has only its last sample, which is reserved for a rerun.

        None is reserved if trials can pause or the budget is ample.
        """
        if schedule.uses_pauses or schedule.has_ample_budget:
            return False
        last_sample = (self.get_sample_count() or 0) - 1
        return all(pending.sample == last_sample for pending in self.get_pending_samples())

    def _is_any_training(self) -> bool:
        return any(curve.is_training for curve in self._curves)


def _attach_milestones(point: Point, milestones: list[Milestone]) -> Point:
    return replace(point, memo=point.memo | encode_milestones(milestones))


def _can_be_modelled(curve: LearningCurve) -> bool:
    if curve.evaluated_point.shares is None:
        return False
    return curve.time > 0 or not curve.is_paused


def _get_ranking_score(curve: LearningCurve) -> float:
    if curve.latest_score is None:
        return -math.inf
    return curve.latest_score


def _get_subsampling_priority(curve: LearningCurve) -> float:
    if curve.is_active:
        return math.inf
    return _get_ranking_score(curve)
