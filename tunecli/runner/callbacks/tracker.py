"""The base class and helpers of the TensorBoard and MLflow callbacks."""

import sys
from abc import ABC, abstractmethod
from array import array
from typing import Any, ClassVar

from tunecli.model.keys import flatten_dict
from tunecli.model.objectives import get_number
from tunecli.model.trial import Trial
from tunecli.runner.callbacks.consumer import EventConsumer
from tunecli.runner.observer import RunContext

_UNPLOTTED_KEYS = frozenset(
    {
        "done",
        "should_checkpoint",
        "pid",
        "timestamp",
        "time_since_restore",
        "iterations_since_restore",
        "timesteps_since_restore",
    }
)
#: Steps are 64-bit integers in both tools. This bound allows increments without overflow.
_MAX_STEP = 2**62


class Tracker(ABC):
    """A callback that copies results to an external tool.

    An instance holds only options, so one can serve many runs.
    """

    #: The name in a spec's `callbacks`. The library and the extra that installs it have it too.
    name: ClassVar[str]

    @abstractmethod
    def create_consumer(self, run: RunContext) -> EventConsumer:
        """Return a consumer that sends the tool the results of `run` that it does not have yet."""

    def is_transient_error(self, error: Exception) -> bool:
        """Return whether a retry may succeed after the consumer raised `error`."""
        return isinstance(error, OSError)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({options})"


def get_scalars(result: dict[str, Any]) -> dict[str, float]:
    """Return the numbers in `result` that a tracker plots, with nested keys as `a/b`."""
    scalars = {}
    for key, value in flatten_dict(result).items():
        if key in _UNPLOTTED_KEYS:
            continue
        if type(value) is float or (isinstance(value, int) and abs(value) < sys.float_info.max):
            scalars[key] = float(value)
    return scalars


class StepSequence:
    """Assigns strictly increasing x-axis steps to each trial's results.

    TensorBoard treats a step that does not increase as a restart, and discards earlier points.
    """

    def __init__(self) -> None:
        self._steps_by_trial: dict[int, array[int]] = {}

    def assign_step(self, trial: Trial) -> int:
        """Return the step of `trial.last_result`. Call it once for each `Reported` event.

        The step is `timesteps_total`, or else `training_iteration`, but at least the previous
        result's step plus 1.
        """
        steps = self._steps_by_trial.setdefault(trial.index, array("q"))
        del steps[trial.rows - 1 :]  # A restore discarded these results.
        position = get_number(trial.last_result, "timesteps_total")
        if not position or not 0 < position < _MAX_STEP:
            position = min(trial.iteration, _MAX_STEP)
        step = max(int(position), steps[-1] + 1 if steps else 0)
        steps.append(step)
        return step


def escape_surrogates(text: str) -> str:
    """Escape the lone surrogates of undecodable file names in `text`: no tool can store them."""
    return text.encode(errors="backslashreplace").decode()
