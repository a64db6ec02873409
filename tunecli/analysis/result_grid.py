"""`ResultGrid` and `Result`, with Ray's names and signatures."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tunecli.analysis.checkpoint_discovery import find_checkpoints
from tunecli.analysis.experiment_analysis import ExperimentAnalysis
from tunecli.analysis.ray_reader import read_error_text
from tunecli.analysis.results import ResultRow, list_metric_names
from tunecli.analysis.trial_view import (
    AnalysisError,
    PathLike,
    TrialView,
    reject_storage_filesystem,
    to_checkpoint,
    validate_mode,
)
from tunecli.model.errors import TuneError
from tunecli.model.objectives import Objective, get_number
from tunecli.model.trial import Status
from tunecli.trainable.checkpoint import Checkpoint

if TYPE_CHECKING:
    from pandas import DataFrame


class TrialError(TuneError):
    """Represents the exception that a trial raised. The message is the original traceback."""


class Result:
    """Gives access to the config, results, checkpoints and error of one trial.

    Args:
        trial: The trial.
        metric: If given, `metrics` is the latest result that has this metric.
    """

    def __init__(self, trial: TrialView, metric: str | None = None) -> None:
        self._trial = trial
        self._metric = metric
        self.path = trial.path
        self.config: dict[Any, Any] = trial.config

    @classmethod
    def from_path(cls, path: PathLike, storage_filesystem: None = None) -> Result:
        """Read the result of one trial.

        Args:
            path: The path or URL of the trial directory.
            storage_filesystem: Must be None. Pass a URL instead.
        """
        reject_storage_filesystem(storage_filesystem)
        return cls(TrialView.from_path(path))

    @property
    def metrics(self) -> ResultRow:
        """The last result. From `get_best_result`, the latest one that has the ranked metric."""
        return self._trial.find_last_result_with(self._metric)

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The newest checkpoint, or None if the trial has none."""
        return self._trial.checkpoint

    @cached_property
    def error(self) -> TrialError | None:
        """The trial's failure, or None unless its status is `ERROR`."""
        record = self._trial.record
        if record.status is not Status.ERROR:
            return None
        return TrialError(read_error_text(record.directory) or record.reason)

    @cached_property
    def metrics_dataframe(self) -> DataFrame:
        """Every result of the trial."""
        return self._trial.build_dataframe()

    @property
    def best_checkpoints(self) -> list[tuple[Checkpoint, ResultRow]]:
        """The retained checkpoints, oldest first, each with the result at which it was saved."""
        return [
            (to_checkpoint(checkpoint), self._trial.add_trial_columns(checkpoint.result))
            for checkpoint in find_checkpoints(self._trial.record)
        ]

    def get_best_checkpoint(self, metric: str, mode: str) -> Checkpoint | None:
        """Return the checkpoint with the best score, or None if none has a score.

        Args:
            metric: The result key that is the score.
            mode: `"max"` or `"min"`.
        """
        validated_mode = validate_mode(mode)
        if validated_mode is None:
            raise AnalysisError("mode is None, but must be 'max' or 'min'.")
        return self._trial.find_best_checkpoint(Objective(metric, validated_mode))

    def __repr__(self) -> str:
        metrics = {name: self.metrics[name] for name in list_metric_names([self.metrics])}
        return f"Result(status={self._trial.status!r}, metrics={metrics}, path={self.path!r})"


class ResultGrid:
    """Presents an experiment as a sequence with one `Result` for each trial.

    Args:
        experiment_analysis: The experiment.
    """

    def __init__(self, experiment_analysis: ExperimentAnalysis) -> None:
        self._experiment_analysis = experiment_analysis
        self.experiment_path = experiment_analysis.experiment_path

    @cached_property
    def _results(self) -> list[Result]:
        return [Result(trial) for trial in self._experiment_analysis.trials]

    @property
    def errors(self) -> list[TrialError]:
        """The error of each failed trial."""
        return [result.error for result in self if result.error is not None]

    @property
    def num_errors(self) -> int:
        """The number of trials whose status is `ERROR`."""
        return self._count_trials(Status.ERROR)

    @property
    def num_terminated(self) -> int:
        """The number of trials whose status is `TERMINATED`."""
        return self._count_trials(Status.TERMINATED)

    def get_best_result(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Result:
        """Return the result of the best trial.

        Args:
            metric: The result key to rank by. Defaults to the experiment's metric.
            mode: `"max"` or `"min"`. Defaults to the experiment's mode, for its metric only.
            scope: As for `ExperimentAnalysis.get_best_trial`.
            filter_nan_and_inf: Whether to exclude infinite values. NaN is always excluded.

        Raises:
            ValueError: If no trial has a value for the metric.
        """
        analysis = self._experiment_analysis
        best_trial = analysis.get_best_trial(metric, mode, scope, filter_nan_and_inf)
        if best_trial is None:
            raise analysis.make_no_best_trial_error(metric)
        ranked_metric = metric or analysis.default_metric
        if ranked_metric and get_number(best_trial.last_result, ranked_metric) is None:
            return Result(best_trial, ranked_metric)
        return self._results[analysis.trials.index(best_trial)]

    def get_dataframe(
        self, filter_metric: str | None = None, filter_mode: str | None = None
    ) -> DataFrame:
        """Return one row for each trial that has a result: its last result, or its best.

        Args:
            filter_metric: The metric that selects the best result. Required with `filter_mode`.
            filter_mode: `"max"` or `"min"`. If None, each row is the trial's last result.
        """
        return self._experiment_analysis.dataframe(filter_metric, filter_mode)

    def __len__(self) -> int:
        return len(self._results)

    def __getitem__(self, index: int) -> Result:
        return self._results[index]

    def __iter__(self) -> Iterator[Result]:
        return iter(self._results)

    def __repr__(self) -> str:
        return f"ResultGrid({self.experiment_path!r})"

    def _count_trials(self, status: Status) -> int:
        return sum(trial.status == status for trial in self._experiment_analysis.trials)
