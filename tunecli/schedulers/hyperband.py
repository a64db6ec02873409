"""HyperBand (Li and others, 2018): brackets of successive halving, with a barrier at each rung."""

import math
from itertools import cycle

from tunecli.model import events
from tunecli.model.decisions import Action, Decision
from tunecli.model.plan import Plan
from tunecli.model.trial import Status, Trial
from tunecli.schedulers.base import Population
from tunecli.schedulers.halving import HalvingScheduler, RungDecision
from tunecli.schedulers.ranking_scheduler import format_time, has_ended

#: The memo of the first decision at a barrier. Observing it prunes the bracket.
PRUNE_MEMO = "cut"


class _Bracket:
    """A group of trials, by index, that are compared only with each other."""

    def __init__(self, capacity: int, rung_times: list[float], reduction_factor: float) -> None:
        self.free_slot_count = capacity
        #: The nominal number of trials at the current rung.
        self._size = capacity
        #: The current rung and the later ones.
        self._rung_times = rung_times
        self._reduction_factor = reduction_factor
        #: The trials that have neither been pruned nor ended.
        self.members: set[int] = set()
        #: The scores at the current rung. They are kept if a trial ends, since it may be requeued.
        self.scores: dict[int, float] = {}
        #: The members that are paused at the current rung.
        self.paused_members: set[int] = set()

    @property
    def rung_time(self) -> float:
        """The time of the current rung, or infinity after the last."""
        if not self._rung_times:
            return math.inf
        return self._rung_times[0]

    @property
    def is_ready(self) -> bool:
        """Whether it has members, and all of them are paused at the current rung."""
        return len(self.paused_members) == len(self.members) > 0

    def build_decisions(self) -> dict[int, Decision]:
        """Return CONTINUE or STOP for each paused member, from the best score to the worst."""
        kept_count = self._count_kept_trials()
        condition = f"in the best {kept_count} at {format_time(self.rung_time)}"
        ranking = sorted(self.paused_members, key=lambda index: (-self.scores[index], index))
        decisions = {}
        for trial_index in ranking[:kept_count]:
            decisions[trial_index] = Decision(Action.CONTINUE, f"hyperband: {condition}")
        for trial_index in ranking[kept_count:]:
            decisions[trial_index] = Decision(Action.STOP, f"hyperband: not {condition}")
        return decisions

    def _count_kept_trials(self) -> int:
        return math.ceil(self._size / self._reduction_factor)

    def advance_rung(self) -> None:
        """Move to the next rung. The bracket accepts no more trials."""
        self._size = self._count_kept_trials()
        self._rung_times = self._rung_times[1:]
        self.free_slot_count = 0
        self.scores.clear()
        self.paused_members.clear()

    def remove_member(self, trial_index: int) -> None:
        """Stop waiting for trial `trial_index` at the barriers."""
        self.members.discard(trial_index)
        self.paused_members.discard(trial_index)


class HyperBandScheduler(HalvingScheduler):
    """Fills brackets in a cycle, from one that never prunes to the one that prunes earliest.

    A bracket's trials pause at each rung until all have reached it, and the best continue.

    Args:
        time_attr: The result key that measures progress.
        metric: The result key to rank by. The default is the spec's.
        mode: "max" or "min". The default is the spec's.
        max_t: The maximum training length. The default is the stop rule on `time_attr`, else 81.
        reduction_factor: The factor by which each rung divides the number of trials.
        stop_last_trials: Whether to stop the trials that reach `max_t`.
        reward_attr: The same as `metric` with mode "max".
    """

    label = "hyperband"
    default_max_t = 81
    needs_checkpoints = True

    def begin(self, plan: Plan) -> None:
        super().begin(plan)
        layouts = self._compute_bracket_layouts()
        self._bracket_layouts = cycle(layouts)
        first_capacity, _ = layouts[0]
        self._min_trial_count = first_capacity + 1  # The first bracket has no rungs.
        self._earliest_rung_time = self._max_time
        #: The bracket to which new trials are added.
        self._open_bracket = _Bracket(0, [], self.reduction_factor)
        self._brackets_by_trial: dict[int, _Bracket] = {}
        #: The brackets for which `is_ready` is true, as an ordered set.
        self._ready_brackets: dict[_Bracket, None] = {}
        #: By trial index, the decisions that `review` has yet to return, the next one last.
        self._queued_decisions: dict[int, Decision] = {}

    def _compute_bracket_layouts(self) -> list[tuple[int, list[float]]]:
        """Return the capacity and the rung times of each bracket in one cycle."""
        factor = self.reduction_factor
        bracket_count = max(0, round(self._count_rungs_above(1))) + 1
        layouts = []
        for rung_count in range(bracket_count):
            first_time = math.floor(self._max_time / factor**rung_count)
            if first_time == 0 and rung_count > 0:
                continue
            capacity = math.ceil(bracket_count * factor**rung_count / (rung_count + 1))
            times = [float(math.floor(first_time * factor**level)) for level in range(rung_count)]
            layouts.append((capacity, times))
        return layouts

    def _get_first_comparison(self) -> tuple[float, str]:
        return self._earliest_rung_time, "max_t"

    def _get_next_rung_time(self, trial: Trial) -> float:
        return self._brackets_by_trial[trial.index].rung_time

    def observe(self, event: events.TrialEvent, trial: Trial) -> None:
        index = trial.index
        if isinstance(event, events.Created):
            self._add_trial(index)
        bracket = self._brackets_by_trial[index]
        if isinstance(event, events.Reported):
            time_and_score = self._get_time_and_score(event.result)
            if time_and_score and index not in self._pending_decisions:
                self._record_score(bracket, index, *time_and_score)
        elif isinstance(event, events.Paused):
            if index in bracket.scores:
                bracket.paused_members.add(index)
            else:
                # The bracket was pruned while the trial had ended, or a raised stop rule moved
                # the rung.
                self._pending_decisions.pop(index, None)
                self._queued_decisions[index] = Decision(Action.CONTINUE)
        elif isinstance(event, events.Decided) and trial.status is not Status.RUNNING:
            if event.decision.memo == PRUNE_MEMO and bracket.is_ready:
                self._prune_bracket(bracket)
            self._queued_decisions.pop(index, None)
            bracket.paused_members.discard(index)
        elif isinstance(event, events.Requeued):  # A resume may requeue a trial that had ended.
            bracket.members.add(index)
        elif has_ended(event):
            bracket.remove_member(index)
            self._queued_decisions.pop(index, None)
        if bracket.is_ready:
            self._ready_brackets[bracket] = None
        else:
            self._ready_brackets.pop(bracket, None)

    def _add_trial(self, trial_index: int) -> None:
        if not self._open_bracket.free_slot_count:
            capacity, rung_times = next(self._bracket_layouts)
            self._open_bracket = _Bracket(capacity, rung_times, self.reduction_factor)
            self._earliest_rung_time = min(self._earliest_rung_time, self._open_bracket.rung_time)
        self._open_bracket.free_slot_count -= 1
        self._open_bracket.members.add(trial_index)
        self._brackets_by_trial[trial_index] = self._open_bracket

    def _record_score(self, bracket: _Bracket, trial_index: int, time: float, score: float) -> None:
        if time < bracket.rung_time:
            return
        if math.isnan(score):
            decision = Decision(Action.STOP, self._format_nan_reason(time))
        else:
            bracket.scores[trial_index] = score
            reason = f"hyperband: waits for its bracket at {format_time(bracket.rung_time)}"
            decision = Decision(Action.PAUSE, reason)
        self._pending_decisions[trial_index] = RungDecision(bracket.rung_time, decision)

    def _prune_bracket(self, bracket: _Bracket) -> None:
        for trial_index, decision in bracket.build_decisions().items():
            self._queued_decisions[trial_index] = decision
            del self._pending_decisions[trial_index]
            if decision.action is Action.STOP:
                bracket.remove_member(trial_index)
        bracket.advance_rung()

    def review(self, population: Population) -> tuple[Trial, Decision] | None:
        if self._queued_decisions:
            trial_index = next(reversed(self._queued_decisions))
            return population.trials[trial_index], self._queued_decisions[trial_index]
        for bracket in self._ready_brackets:
            if bracket.free_slot_count and population.can_add_trials:
                continue
            worst_index, decision = bracket.build_decisions().popitem()
            first_decision = Decision(decision.action, decision.reason, memo=PRUNE_MEMO)
            return population.trials[worst_index], first_decision
        return None
