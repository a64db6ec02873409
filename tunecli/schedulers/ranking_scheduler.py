"""The base class and helpers of the schedulers that compare trials by one objective."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from tunecli import plugins
from tunecli.model import events
from tunecli.model.episode_statistics import is_placeholder
from tunecli.model.errors import TuneError
from tunecli.model.keys import normalize_key
from tunecli.model.objectives import Mode, Objective, get_number
from tunecli.model.plan import Plan
from tunecli.model.trial import Trial
from tunecli.schedulers.base import Population, Scheduler


class RankingScheduler(Scheduler, ABC):
    """Compares trials by `metric` and `mode` at equal values of the result key `time_attr`."""

    #: The prefix of its decision reasons and error messages.
    label: str
    #: The number of trials that it needs for a comparison.
    _min_trial_count = 2

    def __init__(
        self, time_attr: str, metric: str | None, mode: Mode | None, reward_attr: str | None
    ) -> None:
        metric, mode = plugins.resolve_objective(metric, mode, reward_attr)
        if mode not in (None, "max", "min"):
            raise TuneError(f"the scheduler's mode must be 'max' or 'min', not {mode!r}")
        self.time_attr = plugins.validate_result_key("time_attr", time_attr)
        if metric is not None:
            plugins.validate_result_key("metric", metric)
        self.metric = metric
        self.mode = mode
        self.result_keys = (self.time_attr,)

    def begin(self, plan: Plan) -> None:
        self._objective = self._select_objective(plan.objectives)
        self._seed = plan.seed

    @abstractmethod
    def _get_first_comparison(self) -> tuple[float, str]:
        """Return the earliest time at which trials are compared, and the option that sets it."""

    def get_final_warnings(self, trials: Sequence[Trial]) -> list[str]:
        times = (get_number(trial.last_result, self.time_attr) for trial in trials)
        max_time = max((time for time in times if time is not None), default=None)
        if max_time is None:  # Every trial failed, or the missing key has had its own warning.
            return []
        if len(trials) < self._min_trial_count:
            return [
                f"{self.label} had no effect: it needs at least {self._min_trial_count} trials, "
                f"and got {len(trials)}. Raise num_samples"
            ]
        first_time, option_name = self._get_first_comparison()
        if max_time > first_time:
            return []
        advice = f"Set a lower {option_name}"
        if all(trial.rows < 2 for trial in trials):
            advice = "Have trials report as they train, not only at their end"
        elif self.time_attr == "time_total_s":
            advice += ". With time_attr: training_iteration it counts results, not seconds"
        return [
            f"{self.label} had no effect: it first compares trials at {self.time_attr} "
            f"{format_time(first_time)}, and none trained beyond {format_time(max_time)}. {advice}"
        ]

    def _select_objective(self, objectives: tuple[Objective, ...]) -> Objective:
        if not objectives:
            if self.metric is None or self.mode is None:
                raise TuneError(f"{self.label} ranks trials, so the spec needs 'metric' and 'mode'")
            return Objective(self.metric, self.mode)
        matching = [objective for objective in objectives if self._matches_options(objective)]
        if not matching:
            scheduler_text = " ".join(filter(None, (self.mode, self.metric)))
            spec_text = ", ".join(
                f"{objective.mode} {objective.metric}" for objective in objectives
            )
            raise TuneError(
                f"the scheduler's metric and mode ({scheduler_text}) contradict the spec's "
                f"({spec_text}). Set them only once."
            )
        if len(objectives) > 1 and self.metric is None:
            raise TuneError(
                f"{self.label} ranks by one objective and the spec has {len(objectives)}. Select "
                f"one, as in scheduler: {{type: {self.label}, metric: {objectives[0].metric}}}"
            )
        return matching[0]

    def _matches_options(self, objective: Objective) -> bool:
        if self.metric and normalize_key(self.metric) != normalize_key(objective.metric):
            return False
        return self.mode in (None, objective.mode)

    def _get_time_and_score(self, result: dict[str, Any]) -> tuple[float, float] | None:
        """Return None if `result` lacks either. A greater score is better, and it may be NaN."""
        time = get_number(result, self.time_attr)
        value = self._objective.value(result)
        if time is None or value is None or not math.isfinite(time):
            return None
        if math.isnan(value) and is_placeholder(result, self._objective.metric):
            return None
        if self._objective.mode == "max":
            return time, value
        return time, -value

    def _format_nan_reason(self, time: float) -> str:
        return f"{self.label}: {self._objective.metric} is NaN at {format_time(time)}"


def format_time(time: float) -> str:
    """Return `time`, a value of `time_attr`, as short text for a message."""
    if time >= 1000:
        return f"{time:.0f}"
    return f"{time:.4g}"


def has_ended(event: events.TrialEvent) -> bool:
    """Return whether `event` ends its trial: it finished, or failed and will not be retried."""
    return isinstance(event, events.Finished) or (isinstance(event, events.Failed) and event.final)


def has_waiting_trials(population: Population) -> bool:
    """Return whether another trial of `population` could use the resources that a pause frees."""
    return bool(population.paused or population.pending or population.can_add_trials)


def are_all_paused(population: Population) -> bool:
    """Return whether `population` can only progress if a paused trial is resumed or stopped."""
    return not (population.running or population.pending or population.can_add_trials)
