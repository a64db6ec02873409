"""Estimating how much of a run is complete, and rendering that as a bar."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from msgspec import Struct
from rich.text import Text

from tunecli.display.columns import COLUMN_GAP
from tunecli.display.status_table import format_duration
from tunecli.model.objectives import get_number
from tunecli.model.plan import Plan
from tunecli.model.state import ExperimentState
from tunecli.model.stopping import Threshold
from tunecli.model.trial import Status, Trial

#: Only counters measure a trial's progress: a metric such as a reward may never reach its limit.
_COUNTER_SUFFIXES = ("_total", "_total_s", "_iteration")


class RunLimits(Struct, frozen=True):
    """Holds the limits, besides the number of trials, that end a run and its trials."""

    time_budget_s: float | None
    iteration_budget: float | None
    get_thresholds: Callable[[Trial], Iterable[Threshold]]

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        """Return the limits of `plan`."""
        return cls(
            plan.time_budget_s,
            plan.iteration_budget,
            lambda trial: plan.get_settings(trial.point.overrides).stop.thresholds,
        )

    @classmethod
    def from_recorded_spec(cls, spec: Mapping[str, Any]) -> Self:
        """Return the limits in a manifest's `spec`. Building a plan would load the user's code."""

        def get_thresholds(trial: Trial) -> list[Threshold]:
            rules: dict[str, Any] = {}
            for stop in (spec.get("stop"), trial.point.overrides.get("stop")):
                if isinstance(stop, dict):
                    rules |= stop
            thresholds = []
            for key, rule in rules.items():
                limit = rule.get("above") if isinstance(rule, dict) else rule
                if isinstance(limit, int | float):
                    thresholds.append(Threshold(key, limit))
            return thresholds

        time_budget_s = get_number(dict(spec), "time_budget_s")
        return cls(time_budget_s, get_number(dict(spec), "iteration_budget"), get_thresholds)


def estimate_progress(state: ExperimentState, limits: RunLimits) -> float | None:
    """Return the largest fraction of its trials or of `limits` that `state` has used, or None."""
    fractions = []
    if state.planned_trial_count:
        fractions.append(_count_completed_trials(state, limits) / state.planned_trial_count)
    if limits.time_budget_s:
        fractions.append(state.get_elapsed_s(time.time()) / limits.time_budget_s)
    if limits.iteration_budget:
        fractions.append(state.iteration_count / limits.iteration_budget)
    if not fractions or not all(map(math.isfinite, fractions)):
        return None
    return max(0.0, min(1.0, max(fractions)))


def render_progress_bar(
    progress: float, rate: float, details: Sequence[str], width: int, ascii_only: bool
) -> Text:
    """Return a line with the bar for `progress`, the time left, and `details`.

    `rate` is the progress per second, or 0 if it is unknown. `width` is that of the terminal.
    """
    if rate > 0 and progress < 1:
        details = [f"{format_duration((1 - progress) / rate)} left", *details]
    bar_width = max(5, min(30, width // 3))
    filled_width = int(bar_width * progress)
    filled_character, empty_character = "#-" if ascii_only else "━╌"
    bar = Text.assemble(
        (filled_character * filled_width, "green"),
        (empty_character * (bar_width - filled_width), "dim"),
    )
    return bar + f" {int(100 * progress)}%{COLUMN_GAP}{COLUMN_GAP.join(details)}"


def _count_completed_trials(state: ExperimentState, limits: RunLimits) -> float:
    """Count the ended trials, plus each running trial's fraction of its nearest stop rule."""
    trials_by_status = state.trials_by_status
    count = float(len(trials_by_status[Status.TERMINATED]) + len(trials_by_status[Status.ERROR]))
    for trial in trials_by_status[Status.RUNNING].values():
        fractions = [
            (get_number(trial.last_result, rule.key) or 0) / rule.limit
            for rule in limits.get_thresholds(trial)
            if rule.key.endswith(_COUNTER_SUFFIXES) and rule.limit > 0
        ]
        count += min(1.0, max(fractions, default=0.0))
    return count
