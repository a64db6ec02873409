"""Hyperparameter schedules, as functions of the trial's total timesteps across resumes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import Struct

from tunecli.model.errors import TuneError
from tunecli.model.keys import normalize_key
from tunecli.model.stopping import StopRules
from tunecli.registry import load_reference

#: Returns a hyperparameter's value at a timestep.
Schedule = Callable[[int], float]

_TIMESTEP_KEYS = ("timesteps_total", "num_env_steps_sampled_lifetime", "num_env_steps_sampled")


class PiecewiseLinearSchedule(Struct, frozen=True):
    """Interpolates linearly between `(timestep, value)` points, and is constant outside them."""

    points: tuple[tuple[float, float], ...]

    def __call__(self, timestep: int) -> float:
        last_timestep, last_value = self.points[-1]
        if timestep >= last_timestep:
            return last_value
        timesteps, values = zip(*self.points, strict=True)
        return float(np.interp(timestep, timesteps, values))


class ProgressSchedule(Struct, frozen=True):
    """Adapts an SB3 schedule, a `function` of the fraction of `horizon` timesteps that remains."""

    function: Callable[[float], float]
    horizon: float

    def __call__(self, timestep: int) -> float:
        remaining_fraction = max(0.0, 1 - timestep / self.horizon)
        return float(self.function(remaining_fraction))


def build_schedule(value: Any, get_horizon: Callable[[], float], spec_directory: str) -> Schedule:
    """Return the schedule for `value`, a result of `value_parsers.parse_schedule`.

    `get_horizon` returns the run's length in timesteps, and is called only if `value` needs it.
    A reference is resolved against `spec_directory`.
    """
    if isinstance(value, float):
        return PiecewiseLinearSchedule(((0, value),))
    if isinstance(value, tuple):
        return PiecewiseLinearSchedule(value)
    if not isinstance(value, str):
        return ProgressSchedule(value, get_horizon())
    if ":" in value:
        return ProgressSchedule(load_reference(value, spec_directory), get_horizon())
    initial_value = float(value.removeprefix("lin_"))
    return PiecewiseLinearSchedule(((0, initial_value), (get_horizon(), 0.0)))


def compute_horizon(stop_rules: StopRules, steps_per_iteration: int, config_key: str) -> float:
    """Return the latest timestep at which `stop_rules` end a trial with `steps_per_iteration`.

    Raises:
        TuneError: If no rule limits timesteps or iterations. The message names `config_key`.
    """
    limits = []
    for threshold in stop_rules.thresholds:
        if threshold.below:
            continue
        name = normalize_key(threshold.key).split("/")[-1]
        if name == "training_iteration":
            limits.append(threshold.limit * steps_per_iteration)
        elif name in _TIMESTEP_KEYS:
            limits.append(threshold.limit)
    if not limits:
        raise TuneError(
            f"config key {config_key!r} needs the length of the run. Set timesteps_total or "
            "training_iteration under stop, or set config.schedule_max_timesteps."
        )
    return max(1.0, min(limits))
