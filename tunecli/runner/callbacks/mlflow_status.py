"""Sets the final status of the MLflow runs that trials start with `setup_mlflow`.

A process that is killed cannot end its run, and MLflow's exit handler always reports FINISHED.
So a trial records its run in its directory, and the runner sets the status when the attempt ends.
"""

import os
import queue
import threading
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from tunecli.model import events
from tunecli.runner.callbacks.consumer import format_error
from tunecli.runner.observer import Observer, RunContext
from tunecli.store.paths import write_atomically

_RECORD_NAME = ".mlflow_run.json"
_STATUS_BY_EVENT: dict[type[events.Event], str] = {
    events.Failed: "FAILED",
    events.Requeued: "KILLED",
    events.Paused: "FINISHED",
    events.Finished: "FINISHED",
}
_INTERRUPTED_TIMEOUT_S = 10.0


class _RunRecord(msgspec.Struct):
    run_id: str
    #: None if the URI has credentials, which must not be stored with the results.
    tracking_uri: str | None


def write_run_record(trial_directory: str, run_id: str, tracking_uri: str) -> None:
    """Record in `trial_directory` that the current attempt logs to `run_id` at `tracking_uri`."""
    parts = urlsplit(tracking_uri)
    has_credentials = "@" in parts.netloc or bool(parts.netloc and parts.query)
    record = _RunRecord(run_id, None if has_credentials else tracking_uri)
    write_atomically(os.path.join(trial_directory, _RECORD_NAME), msgspec.json.encode(record))


class MLflowStatusObserver(Observer):
    """Sets the status of each MLflow run that a trial of `run` recorded, when its attempt ends.

    It imports MLflow and starts a thread only if a trial has written a run record.
    """

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self._updates: queue.SimpleQueue[tuple[bytes, str, float] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def on_events(self, run: RunContext, batch: Sequence[events.Event]) -> None:
        for event in batch:
            status = _STATUS_BY_EVENT.get(type(event))
            if status is None or not isinstance(event, events.TrialEvent):
                continue
            trial_directory = run.writer.get_trial_directory(run.state.trials[event.trial])
            path = f"{trial_directory}/{_RECORD_NAME}"
            if not os.path.exists(path) or run.writer.guard.is_lost():
                continue
            self._updates.put((Path(path).read_bytes(), status, event.time))
            os.unlink(path)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._apply_updates, name="mlflow-status", daemon=True
                )
                self._thread.start()

    def on_finish(self) -> None:
        if self._thread is not None:
            self._updates.put(None)
            self._thread.join(None if self._run.state.finished else _INTERRUPTED_TIMEOUT_S)

    def _apply_updates(self) -> None:
        for encoded_record, status, end_time_s in iter(self._updates.get, None):
            try:
                record = msgspec.json.decode(encoded_record, type=_RunRecord)
                _set_run_status(record, status, end_time_s)
            except Exception as error:
                reason = format_error(self._run, error)
                self._run.add_note(f"could not set a trial's MLflow run to {status}. {reason}")


def _set_run_status(record: _RunRecord, status: str, end_time_s: float) -> None:
    from tunecli.runner.callbacks.mlflow_store import check_reachable, terminate_run

    tracking_uri = record.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
    if not tracking_uri:
        return  # Only the trial has the credentials; its exit handler sets the status.
    check_reachable(tracking_uri)
    client = import_module("mlflow").MlflowClient(tracking_uri)
    current_status = client.get_run(record.run_id).info.status
    # After a successful attempt, a status that the trainable set itself is kept.
    if current_status == "RUNNING" or status not in ("FINISHED", current_status):
        terminate_run(client, record.run_id, status, end_time_s)
