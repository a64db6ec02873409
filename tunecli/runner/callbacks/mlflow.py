"""Logs each trial as an MLflow run. Tags identify the trial, so a resume finds its run again."""

import atexit
import os
import re
import time
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from zlib import crc32

from msgspec import Struct

from tunecli.model import events
from tunecli.model.errors import TuneError, import_extra
from tunecli.model.keys import flatten_dict
from tunecli.model.serialization import to_json_value
from tunecli.model.trial import Status, Trial
from tunecli.runner.callbacks import mlflow_store
from tunecli.runner.callbacks.consumer import EventConsumer
from tunecli.runner.callbacks.mlflow_status import write_run_record
from tunecli.runner.callbacks.tracker import StepSequence, Tracker, escape_surrogates, get_scalars
from tunecli.runner.observer import RunContext
from tunecli.store.manifest import read_manifest
from tunecli.store.paths import write_atomically
from tunecli.trainable import context as trial_context
from tunecli.trainable.calls import get_context
from tunecli.trainable.script_environment import get_inherited_context

_EXPERIMENT_TAG = "tunecli.experiment"
_TRIAL_TAG = "tunecli.trial"
#: The run is known to have this many of the trial's results.
_RESULT_COUNT_TAG = "tunecli.results"
_FINAL_STATUSES = {Status.TERMINATED: "FINISHED", Status.ERROR: "FAILED"}
#: MLflow treats a key as a relative path, and restricts its characters.
_FORBIDDEN_KEY_PATTERN = re.compile(r"[^/\w.\- :]|^/|/$|(?<=/)/|^\.+|(?<=/)\.+(?=/|$)|^$")
_MAX_KEY_LENGTH = 240
_MAX_PARAMETER_LENGTH = 6000
#: Holds the directory in which the callback first ran, relative to the experiment directory.
_BASE_DIRECTORY_FILE = ".callbacks/mlflow_directory"


class MLflowLoggerCallback(Tracker):
    """Logs each trial's config and results as one MLflow run.

    Args:
        tracking_uri: The tracking store. A relative URI refers to the directory in which the run
            first started. Default: MLflow's configuration.
        registry_uri: The model registry. Default: MLflow's configuration.
        experiment_name: The MLflow experiment, created if missing. Default: the experiment's name.
        tags: Tags for every MLflow run.
        tracking_token: Must be None, since options are stored. Set `MLFLOW_TRACKING_TOKEN`.
        save_artifact: Whether to upload each trial's directory when the trial ends.
        log_params_on_trial_end: Whether to log a trial's last config instead of its first.

    Raises:
        TuneError: If `tracking_token` is set or a URI contains a password.
    """

    name = "mlflow"

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        registry_uri: str | None = None,
        experiment_name: str | None = None,
        tags: dict[str, Any] | None = None,
        tracking_token: None = None,
        save_artifact: bool = False,
        log_params_on_trial_end: bool = False,
    ) -> None:
        if tracking_token is not None:
            raise TuneError(
                "tracking_token is not supported, since it would be stored with the results. "
                "Set MLFLOW_TRACKING_TOKEN instead"
            )
        for option, uri in (("tracking_uri", tracking_uri), ("registry_uri", registry_uri)):
            if isinstance(uri, str) and urlsplit(uri).password:
                raise TuneError(
                    f"{option} must not contain a password, since it would be stored with the "
                    f"results. Remove the option and set MLFLOW_{option.upper()} instead"
                )
        self.tracking_uri = tracking_uri
        self.registry_uri = registry_uri
        self.experiment_name = experiment_name
        self.tags = {str(key): str(value) for key, value in dict(tags or {}).items()}
        self.save_artifact = save_artifact
        self.log_params_on_trial_end = log_params_on_trial_end

    def create_consumer(self, run: RunContext) -> EventConsumer:
        return _MLflowConsumer(run, self)

    def is_transient_error(self, error: Exception) -> bool:
        return mlflow_store.is_transient_error(error)


def setup_mlflow(
    config: dict[Any, Any] | None = None,
    tracking_uri: str | None = None,
    *,
    experiment_name: str | None = None,
    run_name: str | None = None,
    tags: dict[str, Any] | None = None,
) -> Any:
    """Start an MLflow run with `config` as its parameters, and return the `mlflow` module.

    Call it from the trainable. The MLflow run ends as FAILED if the attempt fails.

    Args:
        config: The trial's config. Nested keys are logged as `a/b`.
        tracking_uri: The tracking store. A relative or default URI is resolved against
            `working_dir`, or else the spec's directory, so that all trials share one store.
        experiment_name: The MLflow experiment, created if missing. Default: the experiment's name.
        run_name: The name of the MLflow run. Default: the trial's name.
        tags: Tags for the MLflow run.
    """
    mlflow = import_extra("mlflow", "mlflow", "setup_mlflow")
    context = get_context()
    base_directory = os.getcwd()
    if Path(base_directory).is_relative_to(os.path.realpath(context.trial_dir)):
        base_directory = context.spec_dir
    tracking_uri = mlflow_store.resolve_tracking_uri(tracking_uri, base_directory)
    name = experiment_name or context.experiment_name
    _, experiment_id = mlflow_store.open_experiment(tracking_uri, name, base_directory)
    if mlflow.active_run():  # The previous trial's run, with `reuse_actors`.
        mlflow.end_run()
    mlflow.set_tracking_uri(tracking_uri)
    active_run = mlflow.start_run(
        experiment_id=experiment_id, run_name=run_name or context.trial_name, tags=tags
    )
    if trial_context.current or get_inherited_context():
        write_run_record(context.trial_dir, active_run.info.run_id, tracking_uri)
        # Exit handlers run in reverse order, so this one precedes MLflow's.
        atexit.unregister(_end_failed_run)
        atexit.register(_end_failed_run, os.getpid())
    mlflow.log_params(_format_parameters(flatten_dict(config or {})))
    return mlflow


def _end_failed_run(trial_pid: int) -> None:
    """Set FAILED from the trial's process, which may reach a store that the runner cannot."""
    if trial_context.has_failed and os.getpid() == trial_pid:
        import_module("mlflow").end_run("FAILED")


def _get_base_directory(experiment_directory: str, tracking_uri: str | None) -> str:
    """Return the directory that a relative `tracking_uri` refers to, the same on each resume."""
    record_path = Path(experiment_directory, _BASE_DIRECTORY_FILE)
    if record_path.exists():
        recorded = Path(experiment_directory, os.fsdecode(record_path.read_bytes())).resolve()
        uri = mlflow_store.resolve_tracking_uri(tracking_uri, str(recorded))
        store_path = mlflow_store.get_local_path(uri)
        if recorded.is_dir() and store_path and os.path.exists(store_path):
            return str(recorded)
    relative_path = os.path.relpath(os.getcwd(), os.path.realpath(experiment_directory))
    write_atomically(str(record_path), os.fsencode(relative_path))
    return os.getcwd()


class _MLflowRun(Struct):
    """What MLflow has stored for one trial."""

    run_id: str
    #: Empty for a run that was just created.
    status: str
    #: The value of the run's result count tag, which is set when the trial ends.
    result_count: int = 0
    #: The metrics of a run from an earlier runner, which may have points beyond `result_count`.
    inherited_keys: tuple[str, ...] = ()
    #: The key, step and timestamp of each point of those metrics, loaded when first needed.
    inherited_points: frozenset[tuple[str, int, int]] = frozenset()


class _PendingUpdate(Struct):
    """The changes to one trial in the current batch."""

    #: The time of the trial's latest event.
    wall_time: float
    #: Each new result, with its step.
    results: list[tuple[int, events.Reported]] = []


class _MLflowConsumer(EventConsumer):
    """MLflow cannot delete a point, so a step that is repeated keeps its first value."""

    batch_delay_s = 1.0

    def __init__(self, run: RunContext, options: MLflowLoggerCallback) -> None:
        super().__init__(run)
        self._options = options
        self._entities = import_module("mlflow.entities")
        base_directory = _get_base_directory(run.writer.path, options.tracking_uri)
        tracking_uri = mlflow_store.resolve_tracking_uri(options.tracking_uri, base_directory)
        mlflow_store.check_reachable(tracking_uri)
        name = str(options.experiment_name or run.plan.name)
        self._client, self._experiment_id = mlflow_store.open_experiment(
            tracking_uri, name, base_directory, options.registry_uri
        )
        self._steps = StepSequence()
        self._experiment_tag = f"{read_manifest(run.writer.path).created:.6f}-{run.plan.seed}"
        #: By trial index, as are the pending updates.
        self._mlflow_runs = self._find_existing_runs()
        self._pending_updates: dict[int, _PendingUpdate] = {}
        self._iteration_count = 0

    def handle_event(self, event: events.Event, offset: int) -> None:
        if not isinstance(event, events.TrialEvent) or isinstance(event, events.Sealed):
            return
        trial = self.state.trials[event.trial]
        update = self._pending_updates.get(trial.index) or _PendingUpdate(event.time)
        is_new_iteration = self.state.iteration_count > self._iteration_count
        self._iteration_count = self.state.iteration_count
        if isinstance(event, events.Reported):
            step = self._steps.assign_step(trial)
            mlflow_run = self._mlflow_runs.get(trial.index)
            if not is_new_iteration or (mlflow_run and trial.rows <= mlflow_run.result_count):
                return
            update.results.append((step, event))
        update.wall_time = event.time
        self._pending_updates[trial.index] = update

    def flush(self) -> None:
        updates = self._pending_updates
        self._pending_updates = {}
        for trial_index, update in updates.items():
            trial = self.state.trials[trial_index]
            if trial_index not in self._mlflow_runs:
                self._mlflow_runs[trial_index] = self._create_run(trial, update.wall_time)
            mlflow_run = self._mlflow_runs[trial_index]
            if trial.max_result_count < mlflow_run.result_count:
                continue  # These events are a replay, and MLflow already has later ones.
            self._log_results(mlflow_run, update.results)
            status = _FINAL_STATUSES.get(trial.status, "RUNNING")
            self._set_status(trial, mlflow_run, status, update.wall_time)

    def close(self) -> None:
        for trial_index, mlflow_run in self._mlflow_runs.items():
            if mlflow_run.status == "RUNNING" and trial_index < len(self.state.trials):
                self._set_status(self.state.trials[trial_index], mlflow_run, "KILLED", time.time())

    def _find_existing_runs(self) -> dict[int, _MLflowRun]:
        query = f"tags.`{_EXPERIMENT_TAG}` = '{self._experiment_tag}'"
        mlflow_runs = {}
        page_token = None
        while True:
            page = self._client.search_runs([self._experiment_id], query, page_token=page_token)
            for entity in page:
                tags = entity.data.tags
                mlflow_runs[int(tags[_TRIAL_TAG])] = _MLflowRun(
                    run_id=entity.info.run_id,
                    status=entity.info.status,
                    result_count=int(tags.get(_RESULT_COUNT_TAG, 0)),
                    inherited_keys=tuple(entity.data.metrics),
                )
            page_token = page.token
            if not page_token:
                return mlflow_runs

    def _create_run(self, trial: Trial, wall_time: float) -> _MLflowRun:
        name = escape_surrogates(trial.name)
        tags = {_EXPERIMENT_TAG: self._experiment_tag, _TRIAL_TAG: trial.id, "trial_name": name}
        entity = self._client.create_run(
            self._experiment_id,
            start_time=_to_milliseconds(trial.started_at or wall_time),
            tags=self._options.tags | tags,
            run_name=name,
        )
        return _MLflowRun(entity.info.run_id, status="")

    def _log_results(
        self, mlflow_run: _MLflowRun, results: list[tuple[int, events.Reported]]
    ) -> None:
        if results and mlflow_run.inherited_keys:
            self._load_inherited_points(mlflow_run)
        metrics = []
        for step, event in results:
            timestamp = _to_milliseconds(event.time)
            for key, value in _sanitise_keys(get_scalars(event.result)).items():
                if (key, step, timestamp) not in mlflow_run.inherited_points:
                    metrics.append(self._entities.Metric(key, value, timestamp, step))
        if metrics:
            self._client.log_batch(mlflow_run.run_id, metrics, synchronous=True)

    def _load_inherited_points(self, mlflow_run: _MLflowRun) -> None:
        points = set()
        for key in mlflow_run.inherited_keys:
            for point in self._client.get_metric_history(mlflow_run.run_id, key):
                points.add((key, point.step, point.timestamp))
        mlflow_run.inherited_points = frozenset(points)
        mlflow_run.inherited_keys = ()

    def _set_status(
        self, trial: Trial, mlflow_run: _MLflowRun, status: str, wall_time: float
    ) -> None:
        """The status is written last, so a run that has it also has its parameters and files."""
        has_all_results = trial.max_result_count == mlflow_run.result_count
        if status == mlflow_run.status and (status == "RUNNING" or has_all_results):
            return
        if not mlflow_run.result_count:
            self._log_parameters(trial, mlflow_run)
        if status == "RUNNING":
            if mlflow_run.status:
                self._client.update_run(mlflow_run.run_id, status)
        else:
            if trial.ended:
                self._log_trial_end(trial, mlflow_run)
            mlflow_store.terminate_run(self._client, mlflow_run.run_id, status, wall_time)
        mlflow_run.status = status

    def _log_parameters(self, trial: Trial, mlflow_run: _MLflowRun) -> None:
        config = trial.point.config
        if self._options.log_params_on_trial_end:
            if not trial.ended:
                return
            config = trial.config
        values = trial.point.varied | flatten_dict(config)
        if trial.point.variant is not None:
            values["variant"] = trial.point.variant
        parameters = []
        for key, text in _format_parameters(values).items():
            parameters.append(self._entities.Param(key, text))
        if parameters:
            self._client.log_batch(mlflow_run.run_id, params=parameters, synchronous=True)

    def _log_trial_end(self, trial: Trial, mlflow_run: _MLflowRun) -> None:
        run_id = mlflow_run.run_id
        if self._options.save_artifact:
            self._client.log_artifacts(run_id, self.run.writer.get_trial_directory(trial))
        self._client.set_tag(run_id, _RESULT_COUNT_TAG, trial.max_result_count, synchronous=True)
        mlflow_run.result_count = trial.max_result_count
        mlflow_run.inherited_points = frozenset()


def _to_milliseconds(seconds: float) -> int:
    return int(seconds * 1000)


def _format_parameters(values: dict[str, Any]) -> dict[str, str]:
    texts = {}
    for key, value in to_json_value(values).items():
        texts[key] = escape_surrogates(str(value))[:_MAX_PARAMETER_LENGTH]
    return _sanitise_keys(texts)


def _sanitise_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Replace what MLflow forbids in the keys of `values`. A checksum resolves collisions."""
    sanitised: dict[str, Any] = {}
    for key, value in values.items():
        valid_key = _FORBIDDEN_KEY_PATTERN.sub("_", key)[:_MAX_KEY_LENGTH]
        if valid_key != key and (valid_key in values or valid_key in sanitised):
            valid_key += f"_{crc32(escape_surrogates(key).encode()):08x}"
        sanitised[valid_key] = value
    return sanitised
