"""The view of a trial that callback hooks receive."""

import os
from typing import Any

from tunecli.model import file_names
from tunecli.model.keys import flatten_dict
from tunecli.model.plan import Plan
from tunecli.model.trial import Status, Trial
from tunecli.runner.naming import format_experiment_tag, get_trainable_name
from tunecli.trainable.checkpoint import Checkpoint


class TrialInfo:
    """A trial's state at the event being delivered, with the attribute names of Ray's `Trial`."""

    PENDING = Status.PENDING
    RUNNING = Status.RUNNING
    PAUSED = Status.PAUSED
    TERMINATED = Status.TERMINATED
    ERROR = Status.ERROR

    def __init__(self, trial: Trial, experiment_path: str, plan: Plan) -> None:
        self._trial = trial
        self._plan = plan
        self.trial_id = trial.id
        self.path = os.path.join(experiment_path, trial.directory_name)
        self.local_path = self.path
        self.logdir = self.path
        self.experiment_name = plan.name
        self.evaluated_params = trial.point.varied
        self.variant = trial.point.variant
        self.repeat = trial.repeat
        self.seed = trial.seed

    @property
    def config(self) -> dict[Any, Any]:
        return self._trial.config

    @property
    def status(self) -> str:
        return self._trial.status.value

    @property
    def last_result(self) -> dict[str, Any]:
        """A copy of the latest result with its `config`. Nested values also have `a/b` keys."""
        result = self._trial.last_result
        if not result:
            return {}
        return {**flatten_dict(result), **result, "config": self.config}

    @property
    def trainable_name(self) -> str:
        return get_trainable_name(self._plan.get_settings(self._trial.point.overrides).run)

    @property
    def experiment_tag(self) -> str:
        return format_experiment_tag(self._trial)

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The trial's newest checkpoint, if it has one."""
        newest = self._trial.newest_checkpoint
        return Checkpoint(os.path.join(self.path, newest.name)) if newest else None

    @property
    def num_failures(self) -> int:
        return self._trial.failures

    @property
    def error_file(self) -> str | None:
        """The path of `error.txt`, if an attempt has failed."""
        return os.path.join(self.path, file_names.ERROR) if self._trial.failures else None

    def is_finished(self) -> bool:
        """Return whether the status is TERMINATED or ERROR."""
        return self._trial.ended

    def __repr__(self) -> str:
        return self._trial.name
