"""The Ray actor that runs a local pool on one node."""

import os
import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

import ray
from msgspec.structs import replace

from tunecli.executors.base import PreparedJob
from tunecli.executors.cluster import code_package, memory_monitor, ray_internals, transfer
from tunecli.executors.cluster.arguments import (
    CheckpointDownload,
    NodeInfo,
    SourceFile,
    StartRequest,
)
from tunecli.executors.cluster.changes import DirectoryChangeTracker
from tunecli.executors.cluster.cleanup import start_cleanup_process
from tunecli.executors.cluster.connection import KILL_CHILDREN_VARIABLE, PRIVATE_NAMES_VARIABLE
from tunecli.executors.cluster.hosted_attempt import HostedAttempt
from tunecli.executors.cluster.memory_monitor import MemoryMonitor, MemoryUser
from tunecli.executors.cluster.outbox import NODE_LISTENER_ID, MessageBatch, Outbox
from tunecli.executors.cluster.transfer import FileMessage
from tunecli.executors.file_selection import is_cache_directory
from tunecli.executors.local import LocalExecutor
from tunecli.executors.machine import Machine
from tunecli.model.commands import AttemptCommand, Exited, Note, TrialDirective, TrialMessage
from tunecli.model.errors import TuneError
from tunecli.model.plan import TrialSettings
from tunecli.trainable.base import SpecReview
from tunecli.worker.bootstrap import ForkServerProcess
from tunecli.worker.protocol import Job, TrainableSource

#: Methods that block have threads of their own. Ray runs the others in the order of the calls.
CONCURRENCY_GROUPS = {"messages": 1, "blocking": 8}


class NodeActor:
    """Runs attempts on its node. After an error of its own, `get_messages` raises that error.

    The actor never imports the user's code, so configs pass through it as pickles.
    """

    def __init__(self) -> None:
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it to 1 for an actor without CPUs.
        for name in (KILL_CHILDREN_VARIABLE, *os.environ.pop(PRIVATE_NAMES_VARIABLE, "").split()):
            os.environ.pop(name, None)
        self.outbox = Outbox()
        self._scratch_directory = os.path.realpath(tempfile.mkdtemp(prefix="tunecli_node_"))
        cleanup_descriptor = start_cleanup_process(self._scratch_directory)
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._attempts_by_id: dict[int, HostedAttempt] = {}
        self._attempts_by_trial: dict[tuple[str, int], HostedAttempt] = {}
        self._working_directory_trackers: dict[str, DirectoryChangeTracker] = {}
        self._is_stopped = False
        #: The attempt that was killed for its memory, until it has exited.
        self._memory_victim_id: int | None = None
        self._reported_memory_user = MemoryUser()
        # Child processes inherit the signal mask of their thread, and Ray blocks some signals.
        previous_mask = signal.pthread_sigmask(signal.SIG_SETMASK, [])
        self.pool = LocalExecutor(Machine(gpus=0), ForkServerProcess())
        self.pool.hold_descriptor(cleanup_descriptor)
        self._memory_monitor: MemoryMonitor | None = None
        threshold_bytes = ray_internals.get_memory_kill_threshold()
        if threshold_bytes is not None:
            self._memory_monitor = MemoryMonitor(threshold_bytes, self._list_workers)
        threading.Thread(target=self._run_pool_thread, daemon=True).start()
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def get_info(self) -> NodeInfo:
        """Return the paths that the runner needs for its requests."""
        return NodeInfo(self._scratch_directory, os.environ.get("PYTHONPATH", ""))

    @ray.method(concurrency_group="messages")  # type: ignore[untyped-decorator]
    def get_messages(self) -> MessageBatch:
        """Wait for messages and return them. The result is empty once `stop` has completed."""
        return self.outbox.take_batch()

    @ray.method(concurrency_group="blocking")  # type: ignore[untyped-decorator]
    def write_files(self, messages: list[FileMessage]) -> None:
        """Apply `messages` to the scratch directory."""
        self._apply_file_messages(messages)

    @ray.method(concurrency_group="blocking")  # type: ignore[untyped-decorator]
    def extract_code(self, archive_name: str) -> None:
        """Extract and delete the archive that was written as `archive_name`."""
        path = os.path.join(self._scratch_directory, archive_name)
        with open(path, "rb") as archive:
            code_package.extract_archive(archive, self._scratch_directory)
        os.unlink(path)

    @ray.method(concurrency_group="blocking")  # type: ignore[untyped-decorator]
    def prepare_job(self, job: Job, review: SpecReview) -> PreparedJob | str:
        """Return `Executor.prepare_job` or its error message. `review.configs` is pickled."""
        review = replace(
            review, configs=_PickledValue(review.configs), settings=_load_source(review.settings)
        )
        future: Future[PreparedJob | str] = Future()

        def prepare_in_pool() -> None:
            try:
                future.set_result(self.pool.prepare_job(job, review))
            except TuneError as error:
                future.set_result(str(error))

        self.run_on_pool_thread(prepare_in_pool)
        return future.result()

    def start_attempt(
        self, attempt_id: int, request: StartRequest, files: list[FileMessage]
    ) -> None:
        """Write the last of the attempt's `files`, and start `request`."""
        self._apply_file_messages(files)
        self.run_on_pool_thread(partial(self._start_attempt, attempt_id, request))

    def send_command(self, attempt_id: int, command: AttemptCommand) -> None:
        """Pass `command` to the attempt, unless that has exited."""
        self._call_attempt(attempt_id, lambda attempt: attempt.handle_command(command))

    def send_exploit(
        self, attempt_id: int, directive: TrialDirective, downloads: list[CheckpointDownload]
    ) -> None:
        """Run `downloads`, and pass the attempt a `directive` whose new config is pickled."""
        assert directive.exploit
        pickled_config, point = directive.exploit
        directive = replace(directive, exploit=(_PickledValue(pickled_config), point))
        self._call_attempt(attempt_id, lambda attempt: attempt.handle_exploit(directive, downloads))

    def discard_files(self, attempt_id: int) -> None:
        """Delete the files of an attempt that never started, or has exited."""
        transfer.remove_path(os.path.join(self._scratch_directory, str(attempt_id)))

    def stop(self, working_directories: dict[int, str]) -> None:
        """Kill all trials, and send the changes in `working_directories`, by listener id."""
        self.run_on_pool_thread(partial(self._stop_pool, working_directories))

    def run_on_pool_thread(self, task: Callable[[], object]) -> None:
        """Queue `task` for the only thread that may use `pool`."""
        self._tasks.put(task)
        self.pool.wake_up()

    def handle_trial_message(self, job_name: str, message: TrialMessage) -> None:
        """Route `message` to its attempt."""
        attempt = self._attempts_by_trial[job_name, message.trial]
        if isinstance(message, Exited):
            del self._attempts_by_trial[job_name, message.trial]
            del self._attempts_by_id[attempt.attempt_id]
        attempt.handle_trial_message(message)

    def _apply_file_messages(self, messages: list[FileMessage]) -> None:
        for message in messages:
            transfer.apply_message(self._scratch_directory, message)

    def _call_attempt(self, attempt_id: int, function: Callable[[HostedAttempt], None]) -> None:
        def call_if_running() -> None:
            if attempt_id in self._attempts_by_id:
                function(self._attempts_by_id[attempt_id])

        self.run_on_pool_thread(call_if_running)

    def _run_pool_thread(self) -> None:
        next_check_time = 0.0
        try:
            while not self._is_stopped:
                self._dispatch_pool_messages()
                now = time.monotonic()
                if now >= next_check_time:
                    next_check_time = now + memory_monitor.CHECK_INTERVAL_S
                    self._check_memory()
                    for attempt in self._attempts_by_id.values():
                        attempt.sync_if_due(now)
                while not self._tasks.empty() and not self._is_stopped:
                    self._tasks.get()()
        except Exception as error:
            self.outbox.close(error)

    def _dispatch_pool_messages(self) -> None:
        timeout_s = None
        if self._attempts_by_id:
            timeout_s = memory_monitor.CHECK_INTERVAL_S
        message: Any
        for job_name, message in self.pool.wait_for_messages(timeout_s):
            if isinstance(message, Note):
                self.outbox.put_message(NODE_LISTENER_ID, (job_name, message))
            else:
                self.handle_trial_message(job_name, message)

    def _start_attempt(self, attempt_id: int, request: StartRequest) -> None:
        directory = request.copied_working_directory
        if directory and directory not in self._working_directory_trackers:
            tracker = DirectoryChangeTracker(directory, is_cache_directory)
            tracker.mark_as_sent()
            self._working_directory_trackers[directory] = tracker
        request = replace(request, settings=_load_source(request.settings))
        attempt = HostedAttempt(attempt_id, request, self)
        self._attempts_by_id[attempt_id] = attempt
        self._attempts_by_trial[request.job.name, request.assignment.trial] = attempt
        attempt.start()

    def _list_workers(self) -> dict[int, tuple[int, float]]:
        workers = {}
        for (job_name, trial_index), attempt in self._attempts_by_trial.items():
            pid = self.pool.get_worker_pid(job_name, trial_index)
            if pid is not None:
                requested_bytes = attempt.request.settings.resources.get("memory", 0)
                workers[attempt.attempt_id] = (pid, requested_bytes)
        return workers

    def _check_memory(self) -> None:
        # A killed trial's memory is free only when it has exited. No other is charged until then.
        if not self._memory_monitor or self._memory_victim_id in self._attempts_by_id:
            return
        must_kill = self._memory_monitor.check_memory()
        user = self._memory_monitor.largest_user
        if user != self._reported_memory_user:
            self._reported_memory_user = user
            self.outbox.put_message(NODE_LISTENER_ID, user)
        if must_kill:
            assert user.attempt_id is not None
            self._memory_victim_id = user.attempt_id
            self._attempts_by_id[user.attempt_id].kill_with_failure(user.build_failure())

    def _stop_pool(self, working_directories: dict[int, str]) -> None:
        self._is_stopped = True
        self.pool.close()
        for listener_id, directory in working_directories.items():
            tracker = self._working_directory_trackers.get(directory)
            if tracker:
                send = partial(self.outbox.put_message, listener_id)
                tracker.send_changes(send)
                tracker.commit_changes(send)
        transfer.remove_path(self._scratch_directory)
        self.outbox.close()


class _PickledValue:
    """Becomes the value in `pickled` in the process that unpickles it, which is a worker."""

    def __init__(self, pickled: Any) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


def _load_source(settings: TrialSettings) -> TrialSettings:
    if isinstance(settings.run, SourceFile):
        return replace(settings, run=_read_source_file(settings.run))
    return settings


@cache
def _read_source_file(source_file: SourceFile) -> TrainableSource:
    with open(source_file.path, "rb") as file:
        source: TrainableSource = pickle.load(file)
    return replace(source, run=source_file.reference)
