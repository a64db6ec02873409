"""`--smoke`: runs just enough of an experiment to show that its spec and trainable work."""

from typing import Any

from tunecli.model.decisions import CONTINUE, Action, Decision
from tunecli.model.stopping import Threshold
from tunecli.model.trial import Trial
from tunecli.schedulers.base import EVERY_RESULT, Population, Scheduler
from tunecli.spec.experiment import Experiment

_SMOKE_ITERATIONS = 2

#: Keys that would end the test early, hide a failure, or send its results to a real destination.
_OMITTED_KEYS = (
    "repeats",
    "time_budget_s",
    "iteration_budget",
    "max_failures",
    "pass_criteria",
    "constraints",
    "callbacks",
    "upload_dir",
    "sync_to_driver",
    "sync_on_checkpoint",
)


def reduce_for_smoke_test(experiment: Experiment) -> Experiment:
    """Return `experiment` without the keys that do not apply to a smoke test."""
    spec = {key: value for key, value in experiment.spec.items() if key not in _OMITTED_KEYS}
    return experiment.with_spec(spec)


class SmokeScheduler(Scheduler):
    """Runs each trial for one iteration, pauses and restores it, and runs one more iteration.

    `spec_scheduler` supplies initial configs. `can_pause` is whether the trainable has checkpoints.
    """

    def __init__(self, spec_scheduler: Scheduler, can_pause: bool) -> None:
        self._spec_scheduler = spec_scheduler
        self._can_pause = can_pause

    def initial_config(self, config: dict[Any, Any], trial_index: int) -> dict[Any, Any]:
        return self._spec_scheduler.initial_config(config, trial_index)

    def milestone(self, trial: Trial) -> Threshold:
        return EVERY_RESULT

    def decide(self, trial: Trial, population: Population) -> Decision:
        is_first_attempt = trial.attempt == 1
        if trial.rows >= _SMOKE_ITERATIONS:
            reason = "smoke test passed"
            if self._can_pause and is_first_attempt:
                reason += ", but it took no checkpoint to restore"
            return Decision(Action.STOP, reason)
        if is_first_attempt:
            return Decision(Action.PAUSE, "smoke test: restoring")
        return CONTINUE

    def review(self, population: Population) -> tuple[Trial, Decision] | None:
        for trial in population.paused.values():
            return trial, CONTINUE
        return None
