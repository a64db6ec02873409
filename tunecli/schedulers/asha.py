"""Asynchronous successive halving (Li and others, 2020), by stopping or by promotion."""

import math
from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

from tunecli import plugins
from tunecli.model import events
from tunecli.model.decisions import Action, Decision
from tunecli.model.errors import TuneError
from tunecli.model.objectives import Mode
from tunecli.model.plan import Plan
from tunecli.model.seeds import derive
from tunecli.model.trial import Cause, Status, Trial
from tunecli.schedulers.base import Population
from tunecli.schedulers.halving import MAX_RUNGS, HalvingScheduler, RungDecision
from tunecli.schedulers.ranking_scheduler import are_all_paused, format_time, has_ended
from tunecli.schedulers.rung import PromotionRung, StoppingRung


class _PauseRecord(NamedTuple):
    """The rung at which a trial pauses, and the trial's score there."""

    rung: PromotionRung
    score: float


class ASHAScheduler(HalvingScheduler):
    """Continues a trial at a rung only if it is among the best 1 / `reduction_factor` so far.

    Args:
        time_attr: The result key that measures progress.
        metric: The result key to rank by. The default is the spec's.
        mode: "max" or "min". The default is the spec's.
        max_t: The maximum training length. The default is the stop rule on `time_attr`, else 100.
        grace_period: The time of the first rung.
        reduction_factor: The ratio between the times of consecutive rungs.
        brackets: The number of brackets. Each starts one rung later than the previous one.
        stop_last_trials: Whether to stop the trials that reach `max_t`.
        promotion: Whether the other trials pause instead of stopping. A paused trial is promoted
            once later results put it among the best.
        reward_attr: The same as `metric` with mode "max".
    """

    label = "asha"
    default_max_t = 100

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: Mode | None = None,
        max_t: float | None = None,
        grace_period: float = 1,
        reduction_factor: float = 4,
        brackets: int = 1,
        stop_last_trials: bool = True,
        *,
        promotion: bool = False,
        reward_attr: str | None = None,
    ) -> None:
        super().__init__(
            time_attr,
            metric,
            mode,
            max_t,
            reduction_factor,
            stop_last_trials,
            reward_attr=reward_attr,
        )
        self.grace_period = plugins.validate_number("grace_period", grace_period, greater_than=0)
        self.brackets = plugins.validate_integer("brackets", brackets, maximum=MAX_RUNGS)
        self.promotion = plugins.validate_boolean("promotion", promotion)
        self.needs_checkpoints = self.promotion

    def begin(self, plan: Plan) -> None:
        super().begin(plan)
        if self.grace_period > self._stop_time:
            raise TuneError(
                f"asha: grace_period {format_time(self.grace_period)} is greater than max_t "
                f"{format_time(self._stop_time)}, so no trial would be compared. "
                "Lower grace_period or raise max_t."
            )
        levels = range(math.floor(self._count_rungs_above(self.grace_period) + 1e-9) + 1)
        # Rounded, so that a result at 0.3 reaches the rung at 0.1 * 3.
        self._rung_times = [
            float(f"{self.grace_period * self.reduction_factor**level:.12g}") for level in levels
        ]
        weights = [math.exp(len(levels[bracket:])) for bracket in range(self.brackets)]
        #: The cumulative probabilities with which a trial is assigned to each bracket.
        self._bracket_bounds = [bound / sum(weights) for bound in accumulate(weights[:-1])]
        #: By (level, bracket). Bracket s has the levels from s up.
        self._rungs: dict[tuple[int, int], StoppingRung | PromotionRung] = {}
        #: By trial index, a bit mask of the levels at which the trial has not been compared yet.
        self._pending_level_masks: list[int] = []
        #: By trial index, for the trials that are paused or about to pause.
        self._pause_records: dict[int, _PauseRecord] = {}
        #: The indices of the trials that have trained to the end.
        self._completed_trials: set[int] = set()

    def _get_first_comparison(self) -> tuple[float, str]:
        return self.grace_period, "grace_period"

    def _get_bracket(self, trial: Trial) -> int:
        if self.brackets == 1:
            return 0
        return bisect_right(self._bracket_bounds, derive(self._seed, "asha", trial.index) / 2**64)

    def _get_next_rung_time(self, trial: Trial) -> float:
        mask = self._pending_level_masks[trial.index]
        if not mask:
            return math.inf
        lowest_bit = mask & -mask
        return self._rung_times[lowest_bit.bit_length() - 1]

    def observe(self, event: events.TrialEvent, trial: Trial) -> None:
        if isinstance(event, events.Reported):
            time_and_score = self._get_time_and_score(event.result)
            if time_and_score and trial.index not in self._pending_decisions:
                self._record_score(trial, *time_and_score)
        elif isinstance(event, events.Created):
            self._add_trial(trial)
        elif isinstance(event, events.Paused) and trial.index in self._pause_records:
            rung, score = self._pause_records[trial.index]
            rung.add_paused_trial(score, trial.index)
        elif isinstance(event, events.Decided) and trial.status is Status.PENDING:
            self._clear_pending_decision(trial)
        elif isinstance(event, events.Requeued):  # A resume may requeue a trial that had ended.
            self._completed_trials.discard(trial.index)
        elif has_ended(event):
            self._on_trial_ended(trial)

    def _add_trial(self, trial: Trial) -> None:
        # A user's scheduler that wraps this one may forward the events of only some trials.
        missing_count = trial.index + 1 - len(self._pending_level_masks)
        self._pending_level_masks += [0] * missing_count
        all_levels = 2 ** len(self._rung_times) - 1
        skipped_levels = 2 ** self._get_bracket(trial) - 1
        self._pending_level_masks[trial.index] = all_levels & ~skipped_levels

    def _on_trial_ended(self, trial: Trial) -> None:
        if trial.cause is Cause.SCHEDULER:
            self._clear_pending_decision(trial)
        elif trial.index in self._pause_records:
            # Its pending decision is kept, and applies if a resume requeues the trial.
            self._pause_records[trial.index].rung.remove_paused_trial(trial.index)
        if trial.cause in (Cause.DONE, Cause.RULE) or self._has_reached_stop_time(trial):
            self._completed_trials.add(trial.index)

    def _record_score(self, trial: Trial, time: float, score: float) -> None:
        """Add `score` to the highest pending rung that `time` has reached, if there is one."""
        pending_mask = self._pending_level_masks[trial.index]
        reached_mask = pending_mask & (2 ** bisect_right(self._rung_times, time) - 1)
        if not reached_mask:
            return
        level = reached_mask.bit_length() - 1
        # If one result passes several rungs, promotion skips the lower ones. Stopping compares the
        # trial at those on its next results.
        if self.promotion:
            self._pending_level_masks[trial.index] = pending_mask ^ reached_mask
        else:
            self._pending_level_masks[trial.index] = pending_mask ^ 2**level
        rung = self._get_or_create_rung(level, self._get_bracket(trial))
        if rung.add_score(score, trial.index):
            return
        rung_time = self._rung_times[level]
        if math.isnan(score):
            decision = Decision(Action.STOP, self._format_nan_reason(time))
        elif isinstance(rung, PromotionRung):
            decision = Decision(Action.PAUSE, f"asha: awaits promotion at {format_time(rung_time)}")
            self._pause_records[trial.index] = _PauseRecord(rung, score)
        else:
            pruned_fraction = 1 - 1 / self.reduction_factor
            reason = f"asha: bottom {pruned_fraction:.0%} at {format_time(rung_time)}"
            decision = Decision(Action.STOP, reason)
        self._pending_decisions[trial.index] = RungDecision(rung_time, decision)

    def _get_or_create_rung(self, level: int, bracket: int) -> StoppingRung | PromotionRung:
        if (level, bracket) not in self._rungs:
            rung_class = PromotionRung if self.promotion else StoppingRung
            self._rungs[level, bracket] = rung_class(self.reduction_factor)
        return self._rungs[level, bracket]

    def _clear_pending_decision(self, trial: Trial) -> None:
        self._pending_decisions.pop(trial.index, None)
        pause_record = self._pause_records.pop(trial.index, None)
        if pause_record is not None:
            pause_record.rung.remove_paused_trial(trial.index)

    def review(self, population: Population) -> tuple[Trial, Decision] | None:
        descending_rungs = [
            rung
            for _, rung in sorted(self._rungs.items(), reverse=True)
            if isinstance(rung, PromotionRung)
        ]
        for rung in descending_rungs:
            index = rung.get_promotable_trial()
            if index is not None:
                return self._decide_promotion(population.trials[index], is_promoted=True)
        if not are_all_paused(population):
            return None
        for rung in descending_rungs:
            # The rung gets no more scores, and this trial beats all that were promoted from it.
            index = rung.get_paused_leader()
            if index is not None:
                return self._decide_promotion(population.trials[index], is_promoted=True)
        for rung in descending_rungs:
            index = rung.get_best_paused_trial()
            if index is not None:
                # Even with too few trials to fill the top rungs, one model must be fully trained.
                is_promoted = not self._completed_trials
                return self._decide_promotion(population.trials[index], is_promoted)
        return None

    def _decide_promotion(self, trial: Trial, is_promoted: bool) -> tuple[Trial, Decision]:
        time_text = format_time(self._pending_decisions[trial.index].rung_time)
        if is_promoted:
            return trial, Decision(Action.CONTINUE, f"asha: promoted at {time_text}")
        return trial, Decision(Action.STOP, f"asha: not promoted at {time_text}")
