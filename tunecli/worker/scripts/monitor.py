"""Reading a running script's output and requests, and stopping it when no more is needed."""

import math
import os
import time
from collections.abc import Callable

from tunecli.model.file_names import SCRIPT_CHECKPOINTS
from tunecli.worker.scripts import event_files
from tunecli.worker.scripts.adapter_channel import AdapterChannel, AdapterRequest
from tunecli.worker.scripts.adapters import connection
from tunecli.worker.scripts.checkpoint_recorder import CheckpointRecorder
from tunecli.worker.scripts.process import ScriptProcess
from tunecli.worker.scripts.result_forwarder import ScriptResultForwarder
from tunecli.worker.scripts.result_sources import ResultSources
from tunecli.worker.scripts.save_tracker import POLL_INTERVAL_S
from tunecli.worker.scripts.saves import list_open_files, stop_between_saves
from tunecli.worker.session import Session


class ScriptMonitor:
    """The event loop of one attempt at a script.

    Args:
        session: The attempt.
        process: The running script.
        adapter_channel: Delivers the requests of the script's adapters.
        sources: Receives the output and the requests.
        forwarder: The sink of `sources`.
        recorder: The recorder of `forwarder`.
        event_reader: Is polled until the script creates a TensorBoard writer that has an adapter.
    """

    def __init__(
        self,
        session: Session,
        process: ScriptProcess,
        adapter_channel: AdapterChannel,
        sources: ResultSources,
        forwarder: ScriptResultForwarder,
        recorder: CheckpointRecorder | None,
        event_reader: event_files.EventFileReader | None,
    ) -> None:
        self._session = session
        self._process = process
        self._adapter_channel = adapter_channel
        self._sources = sources
        self._forwarder = forwarder
        self._recorder = recorder
        self._checkpoint_dir = os.path.join(session.assignment.trial_dir, SCRIPT_CHECKPOINTS)
        #: The latest process that waited after a printed line. It does so after every line.
        self._synchronized_pid: int | None = None
        self._is_stopping = False
        self._next_poll_at = 0.0
        self._event_reader = event_reader
        self._next_event_read_at = 0.0
        self._log_paths: set[str] | None = None

    def read_until_exit(
        self, is_stop_requested: Callable[[], bool], on_first_result: Callable[[], None]
    ) -> None:
        """Run until the script has exited.

        `is_stop_requested` is as in `ScriptProcess.iter_output`. `on_first_result` is called once.
        """
        initial_result_count = self._session.result_count
        has_result = False
        request_fd = self._adapter_channel.request_fd
        for output in self._process.iter_output(is_stop_requested, request_fd, self._get_deadline):
            requests = self._adapter_channel.read_requests()
            if not self._is_stopping:
                self._handle_input(output, requests)
            if not has_result and self._session.result_count != initial_result_count:
                has_result = True
                on_first_result()
            must_stop = self._forwarder.is_stopped and not self._is_stopping
            if must_stop and self._can_stop_now():
                self._stop_script()
            for request in requests:
                self._adapter_channel.send_reply(self._choose_reply(request))
            if must_stop and not self._is_stopping:
                stop_between_saves(
                    self._checkpoint_dir, self._log_paths or set(), self._stop_script
                )
        self._read_event_files()

    def _read_event_files(self) -> None:
        if self._event_reader is None:
            return
        events = self._event_reader.read_scalars()
        self._next_event_read_at = time.monotonic() + event_files.POLL_INTERVAL_S
        for step, values in events:
            if values:
                self._sources.read_file_scalars(values, step)

    def _handle_input(self, output: tuple[bytes, bytes], requests: list[AdapterRequest]) -> None:
        for request in requests:
            if request.kind == "synchronize":
                self._synchronized_pid = request.pid
            elif request.kind == "writer":
                self._event_reader = None
        self._forwarder.is_script_waiting = _is_running(self._synchronized_pid)
        previous_result_count = self._session.result_count
        self._sources.read_output(*output)
        if requests:  # What the script printed before its request.
            self._sources.read_output(*self._process.read_output())
            self._forwarder.is_script_waiting = True
        for request in requests:
            self._sources.handle_request(request)
        if time.monotonic() >= self._next_event_read_at:
            self._read_event_files()
        self._sources.check_deadline()
        if self._session.result_count != previous_result_count:
            self._update_log_paths()
        if self._needs_polling() and time.monotonic() >= self._next_poll_at:
            assert self._recorder
            self._recorder.tracker.poll_directory()
            self._next_poll_at = time.monotonic() + POLL_INTERVAL_S

    def _get_deadline(self) -> float:
        if self._is_stopping:
            return math.inf
        deadline = self._sources.deadline
        if self._needs_polling():
            deadline = min(deadline, self._next_poll_at)
        if self._event_reader:
            deadline = min(deadline, self._next_event_read_at)
        return deadline

    def _needs_polling(self) -> bool:
        return self._recorder is not None and self._recorder.needs_polling

    def _choose_reply(self, request: AdapterRequest) -> bytes:
        if request.kind == "query" and self._sources.is_observing_only:
            return connection.OBSERVE_ONLY
        if self._session.is_finishing and not self._sources.is_observing_only:
            return connection.FINISH
        return connection.CONTINUE

    def _can_stop_now(self) -> bool:
        """Return whether a signal cannot truncate the model of a trial at its full length."""
        if not self._session.is_finishing or (self._recorder and self._recorder.can_roll_back):
            return True
        if not self._forwarder.is_script_waiting:
            return False
        return not list_open_files(self._checkpoint_dir) - (self._log_paths or set())

    def _stop_script(self) -> None:
        self._is_stopping = True
        self._process.request_stop()

    def _update_log_paths(self) -> None:
        """Find the files in `{checkpoint_dir}` that were open at every result, as a log file is."""
        if self._log_paths is None:
            self._log_paths = set()
            if any(names for _, _, names in os.walk(self._checkpoint_dir)):
                self._log_paths = list_open_files(self._checkpoint_dir)
        elif self._log_paths:
            self._log_paths &= list_open_files(self._checkpoint_dir)


def _is_running(pid: int | None) -> bool:
    if pid is None:
        return False
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
