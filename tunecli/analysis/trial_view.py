"""The trial object of the Python API, and the argument checks that the API's classes share."""

import os
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from tunecli.analysis import query_execution
from tunecli.analysis.checkpoint_discovery import (
    FoundCheckpoint,
    find_checkpoints,
    select_best_checkpoint,
)
from tunecli.analysis.loader import read_experiments
from tunecli.analysis.ranking import format_settings
from tunecli.analysis.records import TrialRecord
from tunecli.analysis.results import ResultRow, read_trial_results
from tunecli.analysis.stored_checkpoint import StoredCheckpoint
from tunecli.model.errors import TuneError
from tunecli.model.keys import flatten_dict
from tunecli.model.objectives import Mode, Objective, get_number
from tunecli.model.trial import Status
from tunecli.trainable.checkpoint import Checkpoint

if TYPE_CHECKING:
    from pandas import DataFrame

PathLike = str | os.PathLike[str]


class AnalysisError(TuneError, ValueError):
    """Reports an invalid analysis request. Code written for Ray catches it as `ValueError`."""


class TrialView:
    """Exposes the attributes of Ray's `Trial` that apply to a trial read from disk.

    Args:
        record: The trial.
        qualify_id: Whether to prefix `trial_id` with the experiment name, to make it unique.
    """

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    TERMINATED = "TERMINATED"
    ERROR = "ERROR"

    def __init__(self, record: TrialRecord, qualify_id: bool = False) -> None:
        self.record = record
        self.trial_id = record.id
        if qualify_id:
            self.trial_id = f"{record.experiment}/{record.id}"
        self.config = record.config
        self.evaluated_params = record.varied
        self.status = record.status.value
        self.path = record.path
        # These are the names of `path` in other versions of Ray.
        self.local_path = record.path
        self.logdir = record.path

    @classmethod
    def from_path(cls, path: PathLike) -> TrialView:
        """Read the trial directory `path`. Raise `AnalysisError` for an experiment directory."""
        experiment = read_experiments([os.fspath(path)])[0]
        if not experiment.is_single_trial:
            raise AnalysisError(f"{path} contains an experiment. Pass one trial directory.")
        return cls(experiment.trials[0])

    @cached_property
    def last_result(self) -> ResultRow:
        """The last result and the config. As in Ray, nested values also have keys such as `a/b`."""
        return self._add_flat_keys(self.record.last_result)

    @cached_property
    def metric_analysis(self) -> dict[str, dict[str, float]]:
        """For each numeric result key: `max`, `min`, `avg`, `last`, `last-5-avg`, `last-10-avg`."""
        histories: dict[str, list[float]] = {}
        for result in read_trial_results(self.record):
            for key, value in flatten_dict(result).items():
                if isinstance(value, int | float) and not key.startswith("config/"):
                    histories.setdefault(key, []).append(value)
        analysis = {}
        for key, history in histories.items():
            numbers = [value for value in history if value == value] or history  # Without NaN.
            analysis[key] = {"max": max(numbers), "min": min(numbers), "last": history[-1]}
            for name, count in (("avg", len(history)), ("last-5-avg", 5), ("last-10-avg", 10)):
                analysis[key][name] = sum(history[-count:]) / len(history[-count:])
        return analysis

    @property
    def experiment_tag(self) -> str:
        """The trial id followed by the varied settings, such as `00003_lr=0.1`."""
        settings = ",".join(format_settings(self.record.varied))
        return f"{self.record.id}_{settings}".rstrip("_")

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The newest checkpoint, or None if the trial has none."""
        checkpoints = find_checkpoints(self.record, keys=())
        if not checkpoints:
            return None
        return to_checkpoint(checkpoints[-1])

    def is_finished(self) -> bool:
        """Return whether the status is `TERMINATED` or `ERROR`."""
        return self.record.status in (Status.TERMINATED, Status.ERROR)

    def find_last_result_with(self, metric: str | None) -> ResultRow:
        """Return the latest result that has a number for `metric`, or else `last_result`."""
        if metric is not None and get_number(self.last_result, metric) is None:
            for result in reversed(read_trial_results(self.record)):
                if get_number(result, metric) is not None:
                    return self._add_flat_keys(result)
        return self.last_result

    def find_best_checkpoint(self, objective: Objective) -> Checkpoint | None:
        """Return the best checkpoint by `objective`, or None if none has a score."""
        query_execution.check_metric_reported(objective.metric, "metric", [self.record])
        checkpoints = find_checkpoints(self.record, [objective.metric])
        best_checkpoint = select_best_checkpoint(checkpoints, objective)
        if best_checkpoint is None:
            return None
        return to_checkpoint(best_checkpoint)

    def add_trial_columns(self, result: ResultRow) -> ResultRow:
        """Return a copy of `result` with the trial's `config`, `trial_id` and `variant`."""
        row = {"config": self.config, **result, "trial_id": self.trial_id}
        if self.record.variant is not None:
            row["variant"] = self.record.variant
        return row

    def build_dataframe(self) -> DataFrame:
        """Return a data frame with one flattened row for each result."""
        results = read_trial_results(self.record)
        return make_dataframe(flatten_dict(self.add_trial_columns(result)) for result in results)

    def __str__(self) -> str:
        return self.trial_id

    def __repr__(self) -> str:
        return f"<Trial {self.trial_id} {self.status}>"

    def _add_flat_keys(self, result: ResultRow) -> ResultRow:
        if not result:
            return {}
        return {**flatten_dict(result), **result, "config": self.config}


def to_checkpoint(checkpoint: FoundCheckpoint) -> Checkpoint:
    """Return the public `Checkpoint` for `checkpoint`, whose path may be a URL."""
    if "://" in checkpoint.path:
        return StoredCheckpoint(checkpoint.path)
    return Checkpoint(checkpoint.path)


def make_dataframe(rows: Iterable[Any], columns: list[str] | None = None) -> DataFrame:
    """Return a data frame of `rows` and `columns`. pandas is imported on the first call."""
    import pandas

    return pandas.DataFrame(list(rows), columns=columns)


def validate_mode(mode: str | None) -> Mode | None:
    """Return `mode` if it is `"max"`, `"min"` or None, and otherwise raise `AnalysisError`."""
    if mode not in (None, "max", "min"):
        raise AnalysisError(f"mode is {mode!r}, but must be 'max' or 'min'.")
    return cast(Mode | None, mode)


def reject_storage_filesystem(storage_filesystem: object) -> None:
    """Raise `AnalysisError` unless Ray's argument `storage_filesystem` is None."""
    if storage_filesystem is not None:
        raise AnalysisError("storage_filesystem is not supported: pass a path or a URL.")
