"""`upload_dir`: schedules the uploads of an experiment directory, and reports their failures."""

import logging
import shlex
import sys
import threading
import time
from collections.abc import Callable, Sequence

from tunecli.engine.resources import ResourceAllocator
from tunecli.model import events
from tunecli.model.errors import RunnerError, TuneError
from tunecli.runner.observer import Observer, RunContext
from tunecli.store.remote import filesystem, local_copies
from tunecli.store.remote.filesystem import (
    PermanentStorageError,
    RemoteDirectory,
    StorageError,
    retry_with_backoff,
)
from tunecli.store.remote.location import SEGMENTS_DIRECTORY, get_remote_url
from tunecli.store.remote.upload import ConcurrentWriterError, ExperimentUploader

logger = logging.getLogger(__name__)

#: The upload interval is this fraction of the elapsed time, clamped to the bounds below.
_UPLOAD_INTERVAL_FRACTION = 0.02
_UPLOAD_INTERVAL_BOUNDS_S = (1.0, 60.0)
#: The minimum time between uploads. Checkpoints saved within it are uploaded together.
_MIN_UPLOAD_DELAY_S = 0.1
_RETRY_BACKOFF_FACTOR = 1.5
_MAX_RETRY_DELAY_S = 10.0


class UploadObserver(Observer):
    """Uploads the directory of `run` on a thread: periodically, at checkpoints and at the end.

    The constructor raises TuneError if the storage rejects access. An outage only delays uploads.
    """

    #: Set by `on_start`.
    _uploader: ExperimentUploader

    def __init__(self, run: RunContext) -> None:
        self._run = run
        upload_dir = run.experiment.get_setting("upload_dir")
        self._sync_on_checkpoint: bool = run.experiment.get_setting("sync_on_checkpoint")
        self._sync_to_driver: bool = run.experiment.get_setting("sync_to_driver")
        self._is_in_outage = False
        #: The exception that ended the upload thread. The runner's thread raises it.
        self._thread_error: Exception | None = None
        #: Not None if the program started the run in an `except` block.
        self._outer_exception = sys.exception()
        self._upload_requested = threading.Event()
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._run_upload_loop, name="upload", daemon=True)
        # Checks the bucket and credentials with a listing that is short whatever the bucket holds.
        self._run_tolerating_outage(
            lambda: RemoteDirectory(upload_dir).list_files(SEGMENTS_DIRECTORY)
        )

    def on_start(self, runs: Sequence[RunContext], allocator: ResourceAllocator) -> None:
        run = self._run
        nodes_upload_checkpoints = allocator.elastic and not self._sync_to_driver
        if not self._sync_to_driver and not allocator.elastic:
            run.add_note("sync_to_driver: false leaves checkpoints here, since trials run here")
            if run.is_resumed:
                local_copies.download_missing_checkpoints(run.writer.path)
        self._uploader = ExperimentUploader(
            run.writer.path, run.add_note, nodes_upload_checkpoints=nodes_upload_checkpoints
        )
        if nodes_upload_checkpoints:  # The nodes need the URL before any trial starts.
            retry_with_backoff(self._acquire_ownership)
        elif not self._is_in_outage:
            self._run_tolerating_outage(self._acquire_ownership)
        self._thread.start()

    def on_events(self, run: RunContext, batch: Sequence[events.Event]) -> None:
        if self._is_in_outage and run.state.closed_event:
            timeout_s = filesystem.RETRY_TIMEOUT_S
            run.add_note(f"waiting up to {timeout_s:g} s for the storage, to upload the rest")
        if self._sync_on_checkpoint and not self._upload_requested.is_set():
            for event in batch:
                if isinstance(event, events.Reported | events.Saved) and event.checkpoint:
                    self._upload_requested.set()

    def on_tick(self, now: float) -> None:
        """Raise the upload thread's error. The thread requests a tick only when it has one."""
        assert self._thread_error
        raise self._thread_error

    def on_finish(self) -> None:
        if self._thread.ident is None:
            return
        self._stop_requested.set()
        self._upload_requested.set()
        self._thread.join()
        if self._run.writer.guard.is_lost():  # The runner reports the lost directory.
            return
        active_exception = sys.exception()
        try:
            if self._thread_error:
                raise self._thread_error
            _retry_final_upload(
                self._run.writer.path, lambda: self._uploader.upload_changes(is_final=True)
            )
        except RunnerError as error:
            if active_exception is self._outer_exception:
                raise
            # The run is already ending with an exception, which this error must not replace.
            if active_exception is not error:
                self._run.add_note(str(error))

    def _acquire_ownership(self) -> None:
        url = self._uploader.acquire_ownership()
        self._run.add_note(f"uploading to {url}")

    def _run_tolerating_outage(self, operation: Callable[[], object]) -> None:
        """A permanent error at start-up is a spec error, but an outage must not delay trials."""
        try:
            operation()
        except PermanentStorageError as error:
            raise TuneError(f"upload_dir cannot be used: {error}") from None
        except StorageError as error:
            self._record_outage(error)

    def _record_outage(self, error: StorageError) -> None:
        if not self._is_in_outage:
            self._run.add_note(f"cannot upload, and will keep trying while trials run: {error}")
        self._is_in_outage = True

    def _run_upload_loop(self) -> None:
        start_time = time.monotonic()
        next_periodic_time = start_time
        delay_s = _MIN_UPLOAD_DELAY_S
        while not self._stop_requested.is_set():
            self._upload_requested.clear()
            is_periodic = time.monotonic() >= next_periodic_time
            try:
                self._uploader.upload_changes(include_running_files=is_periodic)
            except StorageError as error:
                self._record_outage(error)
                delay_s = min(_RETRY_BACKOFF_FACTOR * delay_s, _MAX_RETRY_DELAY_S)
                logger.debug("upload failed with %s; retry in %.1f s", type(error), delay_s)
                self._stop_requested.wait(delay_s)
                continue
            except Exception as error:
                self._thread_error = error
                self.next_tick_time = 0
                self._run.add_note("the upload has stopped")
                return
            if self._is_in_outage:
                self._is_in_outage = False
                url = get_remote_url(self._run.writer.path)
                self._run.add_note(f"the upload to {url} has caught up")
            if is_periodic:
                now = time.monotonic()
                next_periodic_time = now + _compute_upload_interval(now - start_time)
            delay_s = _MIN_UPLOAD_DELAY_S
            if not self._stop_requested.wait(delay_s):
                self._upload_requested.wait(next_periodic_time - time.monotonic())


def complete_upload(experiment_directory: str) -> None:
    """Upload what the remote copy of the finished run in `experiment_directory` still lacks.

    Raises RunnerError if the storage is unavailable until the retry timeout.
    """
    uploader = ExperimentUploader(experiment_directory)

    def upload_if_incomplete() -> None:
        if not uploader.is_complete():
            uploader.upload_changes(is_final=True)

    _retry_final_upload(experiment_directory, upload_if_incomplete)


def _compute_upload_interval(elapsed_s: float) -> float:
    min_interval_s, max_interval_s = _UPLOAD_INTERVAL_BOUNDS_S
    return min(max(elapsed_s * _UPLOAD_INTERVAL_FRACTION, min_interval_s), max_interval_s)


def _retry_final_upload(experiment_directory: str, upload: Callable[[], object]) -> None:
    try:
        retry_with_backoff(upload, permanent_error=ConcurrentWriterError)
    except StorageError as error:
        raise RunnerError(
            f"the last upload failed: {error}\nEverything is safe in {experiment_directory}. "
            f"Upload the rest with: tunecli resume {shlex.quote(experiment_directory)}"
        ) from None
