"""The remaining iteration and time budgets, in units of `auto`'s `time_attr`."""

import math
from collections import defaultdict

from msgspec import Struct

from tunecli.model import events
from tunecli.model.plan import Plan
from tunecli.searchers.auto.learning_curves import ITERATION_KEY, LearningCurve

#: Training speed varies, so estimated durations are multiplied by this factor.
_TIME_SAFETY_FACTOR = 1.15
#: Time reserved for the last few decisions, which matters if a full training is very short.
_DECISION_RESERVE_S = 1.0


class _Throughput(Struct):
    """Totals over some results: the time that they took, and the units that they trained."""

    seconds: float = 0.0
    units: float = 0.0
    result_count: int = 0

    def add_result(self, seconds: float, units: float) -> None:
        self.seconds += seconds
        self.units += units
        self.result_count += 1


class Budget:
    """Converts the budgets of `plan` to units of `time_attr`, by the measured training speed."""

    def __init__(self, plan: Plan, time_attr: str) -> None:
        self._unit_is_result = time_attr == ITERATION_KEY
        self._iteration_budget = plan.iteration_budget
        self._time_budget_s = plan.time_budget_s
        self._result_count = 0
        self._trained_units = 0.0
        self._elapsed_s = 0.0
        self._last_event_time = 0.0
        #: The greatest number of trials that have run at once.
        self._worker_count = 1
        #: By running trial, the time of its latest start or result, and whether that was a start.
        self._running_trials: dict[int, tuple[float, bool]] = {}
        self._units_by_trial: dict[int, float] = defaultdict(float)
        #: Of the first result after each start, which includes the trial's startup time.
        self._startup_throughput = _Throughput()
        #: Of all other results.
        self._throughput = _Throughput()
        self._throughput_by_trial: dict[int, _Throughput] = defaultdict(_Throughput)

    def on_opened(self, now: float) -> None:
        """Handle a start or resume at `now`. The time since the previous event is not charged."""
        self._last_event_time = now
        self._running_trials.clear()

    def on_event(self, event: events.TrialEvent, curve: LearningCurve) -> None:
        """Charge the time and training of `event`, which has already been applied to `curve`."""
        if event.time > self._last_event_time:
            self._elapsed_s = self._elapsed_s + event.time - self._last_event_time
            self._last_event_time = event.time
        if isinstance(event, events.Started):
            self._running_trials[curve.trial_index] = (event.time, True)
            self._worker_count = max(self._worker_count, len(self._running_trials))
        elif isinstance(event, events.Reported):
            self._record_result(curve, event.time)
        elif isinstance(event, events.Paused | events.Finished | events.Failed | events.Requeued):
            self._running_trials.pop(curve.trial_index, None)

    def get_remaining_units(
        self, committed_units: float, curve: LearningCurve | None = None
    ) -> float:
        """Return how many more units the trial of `curve`, or an average new trial, can train.

        `committed_units` is the part of the iteration budget that other trials will use.
        """
        remaining_units = math.inf
        units_per_result = self._get_units_per_result()
        if self._iteration_budget is not None and units_per_result:
            remaining_results = self._iteration_budget - self._result_count
            remaining_units = remaining_results * units_per_result - committed_units
        seconds_per_unit = self._get_seconds_per_unit(curve)
        if self._time_budget_s is not None and seconds_per_unit:
            remaining_s = self._time_budget_s - self._elapsed_s - 2 * self._get_startup_s()
            remaining_s -= min(_DECISION_RESERVE_S, self._time_budget_s / 20)
            affordable_units = remaining_s / (seconds_per_unit * _TIME_SAFETY_FACTOR)
            remaining_units = min(remaining_units, affordable_units)
        return remaining_units

    def count_full_trainings(self, full_length: float, all_workers: bool) -> float | None:
        """Return the total budget in trainings of `full_length`, or None until it is measured.

        It is infinite without a budget. Time counts once for each worker if `all_workers`.
        """
        if self._iteration_budget is None and self._time_budget_s is None:
            return math.inf
        counts = []
        units_per_result = self._get_units_per_result()
        if self._iteration_budget is not None and units_per_result:
            counts.append(self._iteration_budget * units_per_result / full_length)
        seconds_per_unit = self._get_seconds_per_unit()
        if self._time_budget_s is not None and seconds_per_unit:
            total_s = self._time_budget_s
            if all_workers:
                total_s *= self._worker_count
            counts.append(total_s / (seconds_per_unit * full_length + self._get_startup_s()))
        return min(counts, default=None)

    def get_startup_units(self) -> float:
        """Return the units that take as long as a trial's startup, or 0 without a time budget."""
        seconds_per_unit = self._get_seconds_per_unit()
        if self._time_budget_s is None or not seconds_per_unit:
            return 0.0
        return self._get_startup_s() / seconds_per_unit

    def round_up_units(self, units: float) -> float:
        """Return how far a trial trains to reach `units`, since it stops only at a result."""
        units_per_result = self._get_units_per_result()
        if not units_per_result:
            return units
        return math.ceil(units / units_per_result - 1e-9) * units_per_result

    def compute_cost(self, units: float, curve: LearningCurve | None = None) -> float:
        """Return the cost of starting the trial of `curve`, or a new one, and training `units`.

        Under a time budget, it is the units that an average trial trains in the same time.
        """
        mean_seconds_per_unit = self._get_seconds_per_unit()
        if self._time_budget_s is None or not mean_seconds_per_unit:
            return units
        relative_duration = self._get_seconds_per_unit(curve) / mean_seconds_per_unit
        return units * (relative_duration or 1) + self.get_startup_units()

    def _record_result(self, curve: LearningCurve, now: float) -> None:
        index = curve.trial_index
        units = curve.time - self._units_by_trial[index]
        self._units_by_trial[index] = curve.time
        self._result_count += 1
        self._trained_units += units
        previous_time, is_first_result = self._running_trials.get(index, (now, True))
        self._running_trials[index] = (now, False)
        if is_first_result:
            self._startup_throughput.add_result(now - previous_time, units)
        else:
            self._throughput.add_result(now - previous_time, units)
            self._throughput_by_trial[index].add_result(now - previous_time, units)

    def _get_units_per_result(self) -> float:
        """Return the mean, or 0 while it is unknown."""
        if self._trained_units:
            return self._trained_units / self._result_count
        return float(self._unit_is_result)

    def _get_seconds_per_unit(self, curve: LearningCurve | None = None) -> float:
        """Return the mean for `curve` if measured, else for all trials, or 0 while unknown."""
        throughput = self._throughput
        if curve is not None:
            trial_throughput = self._throughput_by_trial.get(curve.trial_index)
            if trial_throughput is not None and trial_throughput.units:
                throughput = trial_throughput
        if not throughput.units:
            return 0.0
        return max(throughput.seconds, 0) / throughput.units

    def _get_startup_s(self) -> float:
        """Return the mean time from a start to the first result, less the training in it."""
        startup = self._startup_throughput
        if not startup.result_count:
            return 0.0
        overhead_s = startup.seconds - startup.units * self._get_seconds_per_unit()
        return max(overhead_s, 0) / startup.result_count
