"""`ExperimentAnalysis`, with Ray's names and signatures."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tunecli.analysis import query_execution
from tunecli.analysis.checkpoint_discovery import find_checkpoints
from tunecli.analysis.comparison import Comparison
from tunecli.analysis.filters import parse_filter
from tunecli.analysis.loader import read_experiments, resolve_location, warn_if_superseded
from tunecli.analysis.query import Aggregate, Query, parse_scope, parse_training_point
from tunecli.analysis.ranking import Ranking, ScoredTrial
from tunecli.analysis.records import ExperimentRecord, ObjectLoader
from tunecli.analysis.results import ITERATION_KEY, ResultRow, read_trial_results
from tunecli.analysis.trial_view import (
    AnalysisError,
    PathLike,
    TrialView,
    make_dataframe,
    reject_storage_filesystem,
    validate_mode,
)
from tunecli.model.errors import TuneError
from tunecli.model.keys import flatten_dict, normalize_key
from tunecli.model.objectives import Mode, Objective, get_number
from tunecli.trainable.checkpoint import Checkpoint

if TYPE_CHECKING:
    from pandas import DataFrame


class ExperimentAnalysis:
    """Gives access to the results that tunecli or Ray Tune wrote. Files are read on first use.

    Trials are ranked as by `tunecli analyze`: a trial that failed or reported NaN is never the
    best, and with `repeats` the best trial belongs to the config with the best mean.

    Args:
        experiment_checkpoint_path: The path or URL of an experiment directory, a trial directory
            or a directory of experiments.
        storage_filesystem: Must be None. Pass a URL instead.
        default_metric: The metric for methods that are given none. Defaults to the spec's.
        default_mode: `"max"` or `"min"`, for `default_metric` only. Defaults to the spec's.
        fetch: Loads the pickled objects in configs. Only tunecli's Python API passes it.
    """

    def __init__(
        self,
        experiment_checkpoint_path: PathLike,
        *,
        storage_filesystem: None = None,
        default_metric: str | None = None,
        default_mode: str | None = None,
        fetch: ObjectLoader = None,
    ) -> None:
        reject_storage_filesystem(storage_filesystem)
        self.experiment_path = resolve_location(experiment_checkpoint_path)
        self._metric = default_metric
        self._mode = validate_mode(default_mode)
        self._load_object = fetch

    @cached_property
    def _experiments(self) -> list[ExperimentRecord]:
        if not self._load_object:  # With a loader, the path came from the run and not the user.
            warn_if_superseded(self.experiment_path)
        return read_experiments([self.experiment_path], load_object=self._load_object)

    @cached_property
    def trials(self) -> list[TrialView]:
        """Every trial, including those that failed."""
        qualify_id = len(self._experiments) > 1
        records = query_execution.list_trials(self._experiments)
        return [TrialView(record, qualify_id) for record in records]

    @property
    def default_metric(self) -> str | None:
        """The constructor's `default_metric`, or else the spec's metric if it has exactly one."""
        return self._metric or query_execution.get_spec_metric(self._experiments)

    @property
    def default_mode(self) -> Mode | None:
        """The constructor's `default_mode`, or else the spec's mode for `default_metric`."""
        return self._resolve_mode(self.default_metric or "", None)

    @property
    def best_trial(self) -> TrialView:
        """The best trial by the default metric. Raises `ValueError` if there is none."""
        trial = self.get_best_trial()
        if trial is None:
            raise self.make_no_best_trial_error(None)
        return trial

    @property
    def best_config(self) -> dict[Any, Any]:
        """The config of `best_trial`."""
        return self.best_trial.config

    @property
    def best_result(self) -> ResultRow:
        """The latest result of `best_trial` that has the default metric."""
        return self.best_trial.find_last_result_with(self.default_metric)

    @property
    def best_logdir(self) -> str:
        """The directory of `best_trial`."""
        return self.best_trial.path

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        """The best checkpoint of `best_trial`, or None if none has a score."""
        return self.get_best_checkpoint(self.best_trial)

    @property
    def best_dataframe(self) -> DataFrame:
        """Every result of `best_trial`."""
        return self.best_trial.build_dataframe()

    @property
    def best_result_df(self) -> DataFrame:
        """The last result of `best_trial`, as one row indexed by trial id."""
        return _build_last_results_dataframe([self.best_trial])

    @property
    def results(self) -> dict[str, ResultRow]:
        """The last result of each trial, by trial id."""
        return {trial.trial_id: trial.last_result for trial in self.trials}

    @property
    def results_df(self) -> DataFrame:
        """The last result of each trial, indexed by trial id."""
        return _build_last_results_dataframe(self.trials)

    @cached_property
    def trial_dataframes(self) -> dict[str, DataFrame]:
        """Every result of each trial, by trial id."""
        return {trial.trial_id: trial.build_dataframe() for trial in self.trials}

    def get_all_configs(self, prefix: bool = False) -> dict[str, dict[Any, Any]]:
        """Return the config of each trial, by trial id.

        Args:
            prefix: Whether to flatten each config and prefix its keys with `config/`.
        """
        if prefix:
            return {trial.trial_id: flatten_dict(trial.config, "config/") for trial in self.trials}
        return {trial.trial_id: trial.config for trial in self.trials}

    def dataframe(self, metric: str | None = None, mode: str | None = None) -> DataFrame:
        """Return one row for each trial that has a result: its last result, or its best.

        Args:
            metric: The metric that selects the best result. Required if `mode` is given.
            mode: `"max"` or `"min"`. If None, each row is the trial's last result.
        """
        objective = None
        if mode:
            if not metric:
                raise AnalysisError(f"dataframe() was given mode={mode!r}, which needs a metric.")
            objective = self._resolve_objective(metric, mode)
        if metric:
            records = query_execution.list_trials(self._experiments)
            query_execution.check_metric_reported(metric, "metric", records)
        rows = []
        for trial in self.trials:
            result = trial.last_result
            if objective:
                result = _find_best_result(trial, objective)
            if result:
                rows.append(flatten_dict({**trial.add_trial_columns(result), "logdir": trial.path}))
        return make_dataframe(rows)

    def get_best_trial(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> TrialView | None:
        """Return the best trial, or None if no trial has a value for the metric.

        Args:
            metric: The result key to rank by. Defaults to `default_metric`.
            mode: `"max"` or `"min"`. Defaults to the default mode of `metric`, if it has one.
            scope: Which value represents a trial: `"last"`; `"all"` or `"best"`; `"avg"` or
                `"mean"`; or `"last-K-avg"` for the mean of the last K values.
            filter_nan_and_inf: Whether to exclude infinite values. NaN is always excluded.
        """
        if len(self.trials) == 1 and not (metric or self.default_metric):
            return self.trials[0]
        objective = self._resolve_objective(metric, mode)
        query = self._build_query(objective.metric, objective.mode, scope, None)
        candidates: dict[ScoredTrial, TrialView] = {}
        for trial in self.trials:
            scored_trial = ScoredTrial(trial.record, query.compute_values(trial.record))
            if filter_nan_and_inf and math.isinf(scored_trial.value or 0):
                continue
            candidates[scored_trial] = trial
        best_trial = Ranking(self._experiments, query, list(candidates)).best_trial
        if best_trial is None:
            return None
        return candidates[best_trial]

    def get_best_config(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> dict[Any, Any] | None:
        """Return the config of `get_best_trial(metric, mode, scope)`, or None."""
        trial = self.get_best_trial(metric, mode, scope)
        if trial is None:
            return None
        return trial.config

    def get_best_logdir(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> str | None:
        """Return the directory of `get_best_trial(metric, mode, scope)`, or None."""
        trial = self.get_best_trial(metric, mode, scope)
        if trial is None:
            return None
        return trial.path

    def get_best_checkpoint(
        self, trial: TrialView | PathLike, metric: str | None = None, mode: str | None = None
    ) -> Checkpoint | None:
        """Return a trial's checkpoint with the best score, or None if none has a score.

        A checkpoint's score is the metric in the result at which the checkpoint was saved.

        Args:
            trial: A trial or its directory.
            metric: Defaults to `default_metric`. Without either, the newest checkpoint is best.
            mode: `"max"` or `"min"`. Defaults to the default mode of `metric`, if it has one.
        """
        view = _to_trial_view(trial)
        score_key = metric or self.default_metric or ITERATION_KEY
        if score_key == ITERATION_KEY and mode != "min":
            return view.checkpoint
        return view.find_best_checkpoint(self._resolve_objective(metric, mode))

    def get_last_checkpoint(
        self,
        trial: TrialView | PathLike | None = None,
        metric: str = ITERATION_KEY,
        mode: str = "max",
    ) -> Checkpoint | None:
        """Return a trial's newest checkpoint, or None if it has none.

        Args:
            trial: A trial or its directory. Defaults to the best trial by `metric` and `mode`.
            metric: The result key that selects the trial if `trial` is None.
            mode: `"max"` or `"min"`.
        """
        if trial is None:
            trial = self.get_best_trial(metric, mode)
        if trial is None:
            return None
        return _to_trial_view(trial).checkpoint

    def get_trial_checkpoints_paths(
        self, trial: TrialView | PathLike, metric: str | None = None
    ) -> list[tuple[str, float | None]]:
        """Return the path and score of each of a trial's checkpoints, oldest first.

        Args:
            trial: A trial or its directory.
            metric: The score's key. Defaults to `default_metric`, then to `training_iteration`.
        """
        key = metric or self.default_metric or ITERATION_KEY
        checkpoints = find_checkpoints(_to_trial_view(trial).record, [key])
        if key == ITERATION_KEY:
            return [(checkpoint.path, checkpoint.iteration) for checkpoint in checkpoints]
        return [(checkpoint.path, get_number(checkpoint.result, key)) for checkpoint in checkpoints]

    def compare(
        self,
        metric: str | None = None,
        mode: str | None = None,
        *,
        scope: str = "last",
        at: float | str | None = None,
        group_by: str | Iterable[str] = (),
        filter: str | None = None,
        aggregate: Aggregate = "mean",
        tasks: str | Iterable[str] | None = None,
        threshold: float | None = None,
        smooth: int = 1,
    ) -> Comparison:
        """Return the tables that `tunecli analyze` prints for the same options, as data frames.

        Args:
            metric: The result key to rank by. Defaults to `default_metric`.
            mode: `"max"` or `"min"`. Defaults to the default mode of `metric`, if it has one.
            scope: As for `get_best_trial`.
            at: An iteration, or a string such as `"timesteps_total=1e7"`, as for `--at`.
            group_by: The key or keys by which to group trials.
            filter: An expression such as `"lr<0.01 and optimizer==adam"`, as for `--filter`.
            aggregate: How repeats and tasks are pooled: `"mean"`, `"median"` or `"iqm"`.
            tasks: The config key or keys that define tasks. Defaults to the spec's.
            threshold: The value of `metric` for which `time_to_threshold` is measured.
            smooth: The number of latest results that each point of a figure's curves averages.
        """
        metric = metric or self.default_metric
        query = self._build_query(metric, self._resolve_mode(metric or "", mode), scope, at)
        query = replace(query, aggregate=aggregate, threshold=threshold, smoothing=smooth)
        if tasks is not None:
            query = replace(query, task_keys=(tasks,) if isinstance(tasks, str) else tuple(tasks))
        if isinstance(group_by, str):
            group_by = [group_by]
        group_by = list(group_by)
        conditions = []
        if filter is not None:
            conditions = parse_filter(filter)
        ranking = query_execution.rank_trials(self._experiments, query, conditions, group_by)
        return Comparison(ranking, conditions, group_by)

    def make_no_best_trial_error(self, metric: str | None) -> AnalysisError:
        """Return the error to raise when no trial has a value for `metric` or the default."""
        return AnalysisError(
            f"There is no best trial in {self.experiment_path}: every trial failed, or has no "
            f"finite value for {metric or self.default_metric!r}."
        )

    def __repr__(self) -> str:
        return f"ExperimentAnalysis({self.experiment_path!r})"

    def _build_query(
        self, metric: str | None, mode: Mode | None, scope: str, at: float | str | None
    ) -> Query:
        try:
            parse_scope(scope)
        except TuneError as error:
            raise AnalysisError(str(error)) from None
        point = None
        if at is not None:
            point = parse_training_point(str(at))
        metrics = [metric] if metric else []
        modes = [mode] if mode else []
        return query_execution.build_query(self._experiments, metrics, modes, scope, point)

    def _resolve_mode(self, metric: str, mode: str | None) -> Mode | None:
        """Return `mode`, or else the default for `metric`. Another metric's mode never applies."""
        is_default_metric = normalize_key(metric) == normalize_key(self.default_metric or metric)
        explicit_mode = validate_mode(mode)
        if explicit_mode:
            return explicit_mode
        if is_default_metric and self._mode:
            return self._mode
        return query_execution.get_spec_mode(self._experiments, metric)

    def _resolve_objective(self, metric: str | None, mode: str | None) -> Objective:
        metric = metric or self.default_metric
        if not metric:
            raise AnalysisError("Pass metric= and mode=: the experiment has no single metric.")
        resolved_mode = self._resolve_mode(metric, mode)
        if not resolved_mode:
            raise AnalysisError(f"Pass mode='max' or mode='min': metric {metric!r} has no default.")
        return Objective(metric, resolved_mode)


def _to_trial_view(trial: TrialView | PathLike) -> TrialView:
    if isinstance(trial, TrialView):
        return trial
    return TrialView.from_path(trial)


def _build_last_results_dataframe(trials: Iterable[TrialView]) -> DataFrame:
    rows = [flatten_dict(trial.add_trial_columns(trial.last_result)) for trial in trials]
    if not rows:
        return make_dataframe([], ["trial_id"]).set_index("trial_id")
    return make_dataframe(rows).set_index("trial_id")


def _find_best_result(trial: TrialView, objective: Objective) -> ResultRow:
    return max(
        read_trial_results(trial.record),
        key=lambda result: objective.rank(objective.value(result)),
        default=trial.last_result,
    )
