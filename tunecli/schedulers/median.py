"""The median stopping rule (Golovin and others, 2017)."""

import math
from array import array
from bisect import bisect_right
from collections import deque

from tunecli import plugins
from tunecli.model import events
from tunecli.model.decisions import CONTINUE, Action, Decision
from tunecli.model.objectives import Mode
from tunecli.model.plan import Plan
from tunecli.model.stopping import Threshold
from tunecli.model.trial import Status, Trial
from tunecli.schedulers.base import Population
from tunecli.schedulers.ranking_scheduler import (
    RankingScheduler,
    format_time,
    has_ended,
    has_waiting_trials,
)

#: A trial is compared with at most this many of the latest trials, which bounds time and memory.
MAX_PEERS = 200
#: The memo of a decision on a trial that is worse than the median.
BELOW_MEDIAN_MEMO = "poor"
#: The memo of a pause at the end of a time slice.
TIME_SLICE_MEMO = "yields"


class _RunningAverages:
    """A trial's average score since the grace period, at the time of each of its results."""

    def __init__(self, trial_index: int) -> None:
        self.trial_index = trial_index
        self.times = array("d")
        self.averages = array("d")
        #: Of the latest result, even if that was not added to the averages.
        self.latest_time = -math.inf
        self.latest_score = 0.0
        self._score_sum = 0.0

    def add_score(self, time: float, score: float) -> None:
        """Append the average that includes `score`, at `time`."""
        self._score_sum += score
        self.times.append(time)
        if self.averages and self.averages[-1] == score:
            # A constant score must equal its average exactly, or a tie would count as worse.
            self.averages.append(score)
        else:
            self.averages.append(self._score_sum / len(self.times))


class MedianStoppingRule(RankingScheduler):
    """Stops a trial whose best score is worse than the median of the other trials' averages.

    Args:
        time_attr: The result key that measures progress.
        metric: The result key to rank by. The default is the spec's.
        mode: "max" or "min". The default is the spec's.
        grace_period: The time before which no trial is compared.
        min_samples_required: The number of other trials that a comparison needs.
        min_time_slice: If above 0, a trial with too few others to compare with pauses each time
            it has run this long while other trials wait.
        hard_stop: If false, a trial below the median pauses once instead of stopping.
        reward_attr: The same as `metric` with mode "max".
    """

    label = "median"

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: Mode | None = None,
        grace_period: float = 60.0,
        min_samples_required: int = 3,
        min_time_slice: float = 0,
        hard_stop: bool = True,
        *,
        reward_attr: str | None = None,
    ) -> None:
        super().__init__(time_attr, metric, mode, reward_attr)
        self.grace_period = plugins.validate_number("grace_period", grace_period, minimum=0)
        self.min_samples_required = plugins.validate_integer(
            "min_samples_required", min_samples_required
        )
        self._min_trial_count = self.min_samples_required + 1
        self.min_time_slice = plugins.validate_number("min_time_slice", min_time_slice, minimum=0)
        self.hard_stop = plugins.validate_boolean("hard_stop", hard_stop)
        self.stops_early = hard_stop
        self.needs_checkpoints = not hard_stop or self.min_time_slice > 0

    def begin(self, plan: Plan) -> None:
        super().begin(plan)
        self._best_scores: dict[int, float] = {}
        #: Of the trials that have not ended. An ended trial's curve is kept only by `_peers`.
        self._curves: dict[int, _RunningAverages] = {}
        #: For each time bucket, the latest curves that reached it.
        self._peers: dict[int, deque[_RunningAverages]] = {}
        #: The memo of each PAUSE that has been decided and has not taken effect yet.
        self._pause_memos: dict[int, str] = {}
        #: The trials that have paused for being below the median. They are not compared again.
        self._deferred_trials: set[int] = set()
        self._time_slice_starts: dict[int, float] = {}
        #: The trials that are paused at the end of a time slice, as an ordered set.
        self._trials_awaiting_peers: dict[int, None] = {}

    def _get_first_comparison(self) -> tuple[float, str]:
        return self.grace_period, "grace_period"

    def observe(self, event: events.TrialEvent, trial: Trial) -> None:
        index = trial.index
        if isinstance(event, events.Reported):
            time_and_score = self._get_time_and_score(event.result)
            if time_and_score:
                self._record_score(index, *time_and_score)
        elif isinstance(event, events.Decided) and event.decision.action is Action.PAUSE:
            self._pause_memos[index] = event.decision.memo
        elif isinstance(event, events.Paused):
            if self._pause_memos.pop(index, None) == BELOW_MEDIAN_MEMO:
                self._deferred_trials.add(index)
            elif index in self._curves:
                self._time_slice_starts[index] = self._curves[index].latest_time
                self._trials_awaiting_peers[index] = None
        elif has_ended(event):
            self._curves.pop(index, None)
        if trial.status is not Status.PAUSED:
            self._trials_awaiting_peers.pop(index, None)

    def _record_score(self, trial_index: int, time: float, score: float) -> None:
        if score > self._best_scores.setdefault(trial_index, -math.inf):
            self._best_scores[trial_index] = score
        if time < self.grace_period:
            return
        if trial_index not in self._curves:
            self._curves[trial_index] = _RunningAverages(trial_index)
        curve = self._curves[trial_index]
        curve.latest_time = time
        curve.latest_score = score
        if math.isnan(score) or (curve.times and time < curve.times[-1]):
            return
        last_bucket = _get_time_bucket(time)
        first_bucket = last_bucket
        if curve.times:
            first_bucket = _get_time_bucket(curve.times[-1]) + 1
        capacity = max(MAX_PEERS, 4 * self.min_samples_required) + 1
        for bucket in range(first_bucket, last_bucket + 1):
            self._peers.setdefault(bucket, deque(maxlen=capacity)).append(curve)
        curve.add_score(time, score)

    def _get_peer_averages(self, trial_index: int, time: float) -> list[float]:
        """Return the average up to `time` of each other trial that has reached `time`."""
        averages = []
        for peer in self._peers.get(_get_time_bucket(time), ()):
            if peer.times[0] <= time <= peer.times[-1] and peer.trial_index != trial_index:
                average = peer.averages[bisect_right(peer.times, time) - 1]
                if not math.isnan(average):
                    averages.append(average)
        return averages

    def milestone(self, trial: Trial) -> Threshold | None:
        if trial.index in self._deferred_trials:
            return None
        return Threshold(self.time_attr, self.grace_period)

    def decide(self, trial: Trial, population: Population) -> Decision:
        curve = self._curves.get(trial.index)
        if curve is None or trial.index in self._deferred_trials:
            return CONTINUE
        decision = self._compare_with_median(curve)
        if decision is not None:
            return decision
        slice_length = curve.latest_time - self._time_slice_starts.get(trial.index, -math.inf)
        if 0 < self.min_time_slice < slice_length and has_waiting_trials(population):
            reason = f"median: waits for others to reach {format_time(curve.latest_time)}"
            return Decision(Action.PAUSE, reason, memo=TIME_SLICE_MEMO)
        return CONTINUE

    def _compare_with_median(self, curve: _RunningAverages) -> Decision | None:
        """Return the rule's decision, or None if too few other trials have trained as far."""
        time = curve.latest_time
        if math.isnan(curve.latest_score):
            reason = self._format_nan_reason(time)
        else:
            averages = sorted(self._get_peer_averages(curve.trial_index, time))
            if len(averages) < self.min_samples_required:
                return None
            middle = len(averages) // 2
            median = (averages[middle] + averages[-1 - middle]) / 2
            # Not `>=`: the median of opposite infinities is NaN, which must not stop the trial.
            if not self._best_scores[curve.trial_index] < median:
                return CONTINUE
            reason = f"median: worse than the median at {format_time(time)}"
        action = Action.STOP if self.hard_stop else Action.PAUSE
        return Decision(action, reason, memo=BELOW_MEDIAN_MEMO)

    def review(self, population: Population) -> tuple[Trial, Decision] | None:
        index = next(iter(self._trials_awaiting_peers or population.paused))
        decision = None
        if index in self._trials_awaiting_peers:
            decision = self._compare_with_median(self._curves[index])
        if decision is None and population.can_add_trials:
            return None
        if decision is None or not self.hard_stop:
            decision = CONTINUE
        return population.trials[index], decision


def _get_time_bucket(time: float) -> int:
    """Return the binary exponent of `time`. All times below 0.001 are in one bucket."""
    _, exponent = math.frexp(max(time, 1e-3))
    return exponent
