"""Each trial's learning curve. A "time" is a value of `time_attr`, which measures training."""

import math
import re
from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import Any

from tunecli.model import events
from tunecli.model.decisions import Action
from tunecli.model.objectives import Objective, get_number
from tunecli.model.stopping import StopRules
from tunecli.model.trial import Cause
from tunecli.searchers.auto.milestone_scheduler import Milestone, decode_milestones
from tunecli.searchers.evaluated_points import EvaluatedPoint, TrialScores, compute_score
from tunecli.searchers.observations import compute_stage

ITERATION_KEY = "training_iteration"
#: Matches the result keys that count training progress.
_COUNTER_PATTERN = re.compile(
    r"(^|[^a-z])(epochs?|(time)?steps?|iter(ation)?s?|episodes|rounds?|batches|samples|tokens|"
    r"updates|time_total_s)($|[^a-z])"
)
#: Earlier scores than this fraction of a full training are too uninformative to be modelled.
_MIN_MODELLED_FRACTION = 1 / 32
#: To reduce noise, a score is averaged over this last fraction of the training up to it.
_SMOOTHING_FRACTION = 0.1
#: A curve's rise and fall are summed over at most this many evenly spaced scores.
_MAX_VARIATION_SCORES = 20


def select_time_attr(
    stop_rules: StopRules, objective: Objective, user_time_attr: str | None
) -> tuple[str, float | None]:
    """Return the result key that measures training, and its limit in `stop_rules` if it has one.

    The key is `user_time_attr`, else a counter in `stop_rules` other than the `objective`'s metric.
    """
    limits = {
        threshold.key: threshold.limit
        for threshold in stop_rules.thresholds
        if not threshold.below and threshold.limit > 0
    }
    counter_keys = [
        key for key in limits if key != objective.metric and _COUNTER_PATTERN.search(key.lower())
    ]
    if user_time_attr:
        time_attr = user_time_attr
    elif ITERATION_KEY in limits or not counter_keys:
        time_attr = ITERATION_KEY
    else:
        time_attr = counter_keys[0]
    return time_attr, limits.get(time_attr)


class LearningCurve:
    """The scores, milestones and state of trial `trial_index`, which runs `evaluated_point`.

    The searcher keeps `trial_scores` up to date.
    """

    def __init__(
        self, trial_index: int, evaluated_point: EvaluatedPoint, trial_scores: TrialScores
    ) -> None:
        self.trial_index = trial_index
        self.evaluated_point = evaluated_point
        self._trial_scores = trial_scores
        #: The time and the score of each result with a finite score.
        self.times: list[float] = []
        self.scores: list[float] = []
        #: The greatest time that it has reported.
        self.time = 0.0
        #: The milestones that its latest memo set.
        self.milestones: list[Milestone] = []
        #: The milestone of its initial evaluation, and the time at which it first paused or ended.
        self.first_milestone: Milestone | None = None
        self.first_stop_time: float | None = None
        self.is_paused = False
        #: The time and the constraint margin of each result, from the first that has a margin.
        self.margins: list[tuple[float, float]] = []
        #: Whether it trained until the trainable returned or a stop rule was met.
        self.is_complete = False

    @property
    def is_training(self) -> bool:
        """Whether it has neither paused nor ended."""
        return not (self.is_paused or self._trial_scores.ended)

    @property
    def is_active(self) -> bool:
        """Whether it is training or paused, and so can continue without a restart."""
        return self.is_paused or self.is_training

    @property
    def latest_score(self) -> float | None:
        """None if it has no score, has failed, or last reported NaN or an infinity."""
        if self._trial_scores.failed:
            return None
        return self._trial_scores.scores[0]

    def get_committed_time(self, full_length: float) -> float:
        """Return the time that it reaches without a further decision, in a `full_length` run."""
        if not self.is_training:
            return self.time
        if self.milestones:
            return max(self.time, self.milestones[0].time)
        return max(self.time, full_length)

    def on_event(self, event: events.TrialEvent, time_attr: str, objective: Objective) -> None:
        """Apply this trial's `event`, reading `time_attr` and `objective` from a result."""
        milestones = decode_milestones(event)
        if milestones is not None:
            self.milestones = milestones
            if milestones and self.first_milestone is None:
                self.first_milestone = milestones[0]
        if isinstance(event, events.Reported):
            self._record_result(event.result, time_attr, objective)
            if self._trial_scores.margin is not None:
                self.margins.append((self.time, self._trial_scores.margin))
        elif isinstance(event, events.Decided):
            if event.decision.action is Action.CONTINUE:
                self.is_paused = False
        elif isinstance(event, events.Paused | events.Finished | events.Requeued):
            self.is_paused = isinstance(event, events.Paused)
            cause = event.cause if isinstance(event, events.Finished) else None
            self.is_complete = cause in (Cause.DONE, Cause.RULE)
            has_stopped = self.is_paused or cause not in (None, Cause.BUDGET)
            if has_stopped and self.first_stop_time is None:
                self.first_stop_time = self.time

    def _record_result(self, result: dict[str, Any], time_attr: str, objective: Objective) -> None:
        time = get_number(result, time_attr)
        if time is not None and self.time < time < math.inf:
            self.time = time
        value = objective.value(result)
        if value is None:
            return
        score = compute_score(objective, value)
        if score is not None:
            self.times.append(self.time)
            self.scores.append(score)

    def get_score_at(self, time: float) -> float | None:
        """Return the first score at or after `time`, or None if there is none."""
        index = bisect_left(self.times, time)
        if index == len(self.scores):
            return None
        return self.scores[index]

    def summarise_scores(self, full_length: float) -> list[tuple[float, float | None]]:
        """Return up to three (stage, smoothed score) pairs, with stages relative to `full_length`.

        They are at a quarter, a half and all of the training so far. The curve must have a score.
        """
        last_index = len(self.times) - 1
        earlier_indices = {
            bisect_right(self.times, self.time * fraction) - 1 for fraction in (0.25, 0.5)
        }
        summary: list[tuple[float, float | None]] = []
        for index in sorted(earlier_indices):
            if 0 < index < last_index and self.times[index] >= full_length * _MIN_MODELLED_FRACTION:
                stage = compute_stage(self.times[index], full_length)
                summary.append((stage, self._compute_smoothed_score(index)))
        last_stage = 0 if self.is_complete else compute_stage(self.times[last_index], full_length)
        summary.append((last_stage, self._compute_smoothed_score(last_index)))
        return summary

    def compute_rise_and_fall(self) -> tuple[float, float]:
        """Return the sum of the increases of its score, and the sum of the decreases."""
        stride = 1 + len(self.scores) // (_MAX_VARIATION_SCORES + 1)
        rise = 0.0
        fall = 0.0
        for earlier_score, score in pairwise(self.scores[::stride]):
            if score > earlier_score:
                rise += score - earlier_score
            else:
                fall += earlier_score - score
        return rise, fall

    def _compute_smoothed_score(self, index: int) -> float:
        window_start_time = self.times[index] * (1 - _SMOOTHING_FRACTION)
        start = min(bisect_right(self.times, window_start_time), index)
        window = self.scores[start : index + 1]
        return math.fsum(score / len(window) for score in window)
