"""The scheduler that enforces `auto`'s milestones. It uses no model, so it never blocks a trial.

The searcher runs on another thread, and passes milestones in the memos of points and decisions.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from tunecli.model import events
from tunecli.model.decisions import CONTINUE, Action, Decision
from tunecli.model.episode_statistics import is_placeholder
from tunecli.model.objectives import Objective, get_number
from tunecli.model.stopping import Threshold
from tunecli.model.trial import Trial
from tunecli.schedulers.base import Population, Scheduler
from tunecli.searchers.evaluated_points import compute_score


class Milestone(Struct, frozen=True):
    """A value of `time_attr` at which a trial continues only with a score above `min_score`."""

    time: float
    #: With None, the trial never continues.
    min_score: float | None = None
    #: Whether a trial that does not continue pauses instead of stopping.
    should_pause: bool = False


def encode_milestones(milestones: list[Milestone]) -> dict[str, Any]:
    """Return the memo that stores `milestones`."""
    rows = [
        [milestone.time, milestone.min_score, milestone.should_pause] for milestone in milestones
    ]
    return {"gates": rows}


def decode_milestones(event: events.TrialEvent) -> list[Milestone] | None:
    """Return the milestones that `event` sets for its trial, or None if it does not set them."""
    if isinstance(event, events.Created):
        memo = event.point.memo
    elif isinstance(event, events.Decided):
        memo = event.decision.memo
    else:
        return None
    if not isinstance(memo, dict) or memo.get("gates") is None:
        return None
    return [Milestone(*row) for row in memo["gates"]]


class MilestoneScheduler(Scheduler):
    """Compares a trial's `objective` with each milestone when `time_attr` reaches it.

    A trial also stops there if it violates one of `constraints` with a value that has not changed.
    """

    stops_early = True
    prefers_full_length = True

    def __init__(
        self, time_attr: str, objective: Objective, constraints: Sequence[Threshold]
    ) -> None:
        self.result_keys = (time_attr,)
        self._time_attr = time_attr
        self._objective = objective
        self._constraints = constraints
        #: By trial index and key, the first value of a constrained key.
        self._first_values: dict[tuple[int, str], float] = {}
        self._milestones_by_trial: dict[int, list[Milestone]] = {}

    def observe(self, event: events.TrialEvent, trial: Trial) -> None:
        milestones = decode_milestones(event)
        if milestones is not None:
            self._milestones_by_trial[trial.index] = milestones
        if isinstance(event, events.Reported):
            for constraint in self._constraints:
                value = get_number(event.result, constraint.key)
                if value is not None:
                    self._first_values.setdefault((trial.index, constraint.key), value)

    def milestone(self, trial: Trial) -> Threshold | None:
        milestones = self._milestones_by_trial.get(trial.index)
        if not milestones:
            return None
        return Threshold(self._time_attr, milestones[0].time)

    def decide(self, trial: Trial, population: Population) -> Decision:
        threshold = self.milestone(trial)
        if threshold is None or not threshold.is_met(trial.last_result):
            return CONTINUE
        if trial.rows < 2:  # One result shows no trend, and often precedes any training.
            return CONTINUE
        value = self._objective.value(trial.last_result)
        if value is None or is_placeholder(trial.last_result, self._objective.metric):
            return CONTINUE
        score = compute_score(self._objective, value)
        if score is None:
            return Decision(Action.STOP, f"auto: {self._objective.metric} is {value}")
        for constraint in self._constraints:
            bounded_value = get_number(trial.last_result, constraint.key)
            first_value = self._first_values.get((trial.index, constraint.key))
            is_constant = bounded_value is not None and bounded_value == first_value
            if is_constant and not constraint.is_met_by(bounded_value):
                return Decision(Action.STOP, f"auto: does not meet {constraint}")
        milestone, *later_milestones = self._milestones_by_trial[trial.index]
        if milestone.min_score is not None and score > milestone.min_score:
            return Decision(Action.CONTINUE, memo=encode_milestones(later_milestones))
        time_text = f"{self._time_attr} {milestone.time:.4g}"
        if milestone.should_pause:
            return Decision(Action.PAUSE, f"auto: compared at {time_text}")
        return Decision(Action.STOP, f"auto: stopped at {time_text}")
