"""The runner's side of one fork server and its workers."""

import errno
import logging
import os
import selectors
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from tunecli.executors.kept_workers import KeptWorker, KeptWorkers
from tunecli.executors.redaction import RedactedLogs
from tunecli.model.commands import Failure
from tunecli.model.errors import RunnerError
from tunecli.model.events import Restored
from tunecli.model.plan import Script
from tunecli.worker import processes
from tunecli.worker.bootstrap import ForkServerProcess
from tunecli.worker.channel import MAX_DESCRIPTORS, Channel
from tunecli.worker.config_transfer import send_worker_config
from tunecli.worker.processes import describe_exit
from tunecli.worker.protocol import (
    Assignment,
    AttemptResult,
    HoldLock,
    LibrariesImported,
    Probe,
    StartWorkers,
    Suspended,
    WorkerConfig,
    WorkersReaped,
)

logger = logging.getLogger(__name__)

#: Idle workers to keep, so that a new trial never waits for a fork.
_SPARE_WORKER_COUNT = 2
#: While a worker is needed more often than this, the batches of forks grow, which is cheaper.
_BATCH_FORK_INTERVAL_S = 0.025
_MAX_FAILED_STARTS = 5


class PoolTask:
    """An assignment or a probe, from its submission until its worker has finished it.

    Args:
        payload: What the worker receives.
        on_message: Called with each message from the worker, except the final `AttemptResult`.
        on_end: Called once, with the result and whether the task was lost with its fork server.
    """

    def __init__(
        self,
        payload: Assignment | Probe,
        on_message: Callable[[Any], None],
        on_end: Callable[[AttemptResult, bool], None],
    ) -> None:
        self.payload = payload
        self.on_message = on_message
        self.on_end = on_end
        self.worker: _WorkerHandle | None = None
        self.result: AttemptResult | None = None
        #: Messages for the worker that were sent while the task was queued.
        self.pending_messages: list[object] = []
        #: The trial's kept worker, until it accepts the task. If it exits, the task is queued.
        self.kept_worker: _WorkerHandle | None = None


class _WorkerHandle:
    def __init__(self, pid: int, connection: socket.socket) -> None:
        self.pid = pid
        self.channel = Channel(connection)
        self.task: PoolTask | None = None
        #: The task whose `kept_worker` this is.
        self.offered_task: PoolTask | None = None
        self.is_connected = True
        self.is_discarded = False
        #: Set once the worker has completed an assignment and waits for reuse.
        self.previous_assignment: Assignment | None = None
        self.logs: RedactedLogs | None = None

    def send_message(self, message: object, descriptors: Sequence[int] = ()) -> None:
        with suppress(OSError):  # The worker has died, which the fork server will report.
            self.channel.send(message, descriptors)

    def request_exit(self) -> None:
        self.send_message(None)

    def discard(self) -> None:
        """Kill this spare worker, which lacks libraries that the fork server has since imported."""
        self.is_discarded = True
        processes.signal_group(self.pid)

    def can_run(self, payload: Assignment | Probe) -> bool:
        """Return False for a reused worker unless `payload` has its GPUs, which cannot change."""
        previous = self.previous_assignment
        if previous is None:
            return True
        if not isinstance(payload, Assignment):
            return False
        return payload.visible_devices == previous.visible_devices

    def end_task(self, task: PoolTask, result: AttemptResult, is_lost: bool = False) -> None:
        if self.logs:
            self.logs.drain_pipes()
        task.on_end(result, is_lost)


class WorkerPool:
    """Runs tasks on the workers of one fork server, and restarts that server if it dies.

    Args:
        config: The configuration of the fork server.
        selector: Gets the pool's sockets, each with the callback for its owner to call as its data.
        prestarted_server: An unconfigured fork server to use, or None to start one.
        kept_workers: Gets the workers of paused trials.
    """

    def __init__(
        self,
        config: WorkerConfig,
        selector: selectors.BaseSelector,
        prestarted_server: ForkServerProcess | None,
        kept_workers: KeptWorkers,
    ) -> None:
        self._kept_workers = kept_workers
        self.config = config
        self._selector = selector
        self._lock_descriptors: list[int] = []
        self._queue: deque[PoolTask] = deque()
        self._workers: dict[int, _WorkerHandle] = {}
        self._idle_workers: deque[_WorkerHandle] = deque()
        #: The libraries that workers have reported, as an ordered set.
        self._reported_libraries: dict[str, None] = {}
        self._failed_start_count = 0
        self._last_request_time = 0.0
        self._last_request_count = 0
        #: Workers that were requested and have not arrived yet.
        self._pending_worker_count = 0
        #: Those of them that were requested before the latest libraries were reported.
        self._outdated_worker_count = 0
        self._start_server(prestarted_server)

    def add_lock(self, descriptor: int) -> None:
        """Have the fork server keep the lock `descriptor` open until its workers have exited."""
        self._lock_descriptors.append(descriptor)
        self._send_to_server(HoldLock(), descriptor)

    def submit_task(self, task: PoolTask) -> None:
        """Run `task` on its trial's kept worker, or else on the next idle worker."""
        payload = task.payload
        if isinstance(payload, Assignment):
            kept = self._kept_workers.take_worker((payload.experiment, payload.trial))
            if kept:
                task.kept_worker = self._workers[kept.pid]
                task.kept_worker.offered_task = task
                if not kept.is_released:
                    task.kept_worker.send_message(payload)
                return
        self._queue.append(task)
        self._dispatch_tasks()

    def send_message(self, task: PoolTask, message: object) -> None:
        """Send `message` to the worker of `task`, as soon as it has one."""
        if task.worker:
            task.worker.send_message(message)
        else:
            task.pending_messages.append(message)

    def signal_task(self, task: PoolTask, signal_number: int) -> None:
        """Send `signal_number` to the process group of `task`. A queued task fails at once."""
        if task.kept_worker:
            self._assign_task(task.kept_worker, task)
        if task.worker:
            logger.debug("sending signal %d to worker %d", signal_number, task.worker.pid)
            processes.signal_group(task.worker.pid, signal_number)
        else:
            self._queue.remove(task)
            reason = describe_exit(-signal_number)
            task.on_end(AttemptResult(Failure(reason, reason)), False)

    def request_workers(self) -> None:
        """Request workers for the queued tasks, and spare ones. Call it before each `select`."""
        spare_count = _SPARE_WORKER_COUNT
        if self.config.job.reuse_actors:
            spare_count = 0
        available_count = len(self._idle_workers) + self._pending_worker_count
        count = len(self._queue) + spare_count - available_count
        if count <= 0 or self._pending_worker_count >= MAX_DESCRIPTORS:
            return
        now = time.monotonic()
        elapsed_s = now - self._last_request_time
        is_frequent = elapsed_s < _BATCH_FORK_INTERVAL_S * self._last_request_count
        if spare_count and is_frequent and not self.config.uses_spawn:
            count += self._last_request_count
        count = min(count, MAX_DESCRIPTORS)
        self._last_request_time = now
        self._last_request_count = count
        self._pending_worker_count += count
        self._send_to_server(StartWorkers(count))

    def stop_reused_workers(self) -> None:
        """Ask idle reused workers to clean up and exit, as a single trial's worker does."""
        for worker in self._idle_workers.copy():
            if worker.previous_assignment:
                self._idle_workers.remove(worker)
                worker.request_exit()

    def has_reused_workers(self) -> bool:
        """Return whether a reused worker without a task has yet to exit."""
        workers = self._workers.values()
        return any(worker.previous_assignment and not worker.task for worker in workers)

    def close(self) -> None:
        """Stop the fork server, and return once it has killed all workers."""
        # The connection is closed already if the server died and no replacement could be started.
        if self._server.connection.fileno() >= 0:
            self._stop_server()
        for worker in self._workers.values():
            worker.channel.connection.close()
            if worker.logs:
                worker.logs.close()

    def _start_server(self, prestarted_server: ForkServerProcess | None = None) -> None:
        # A script's interpreter options are those in its command, not the runner's.
        is_script = isinstance(self.config.source.run, Script)
        self._server = prestarted_server or ForkServerProcess(
            self.config.job.env_vars, inherit_options=not is_script
        )
        self._server_channel = Channel(self._server.connection)
        self._pending_worker_count = 0
        self._outdated_worker_count = 0
        self._selector.register(
            self._server.connection, selectors.EVENT_READ, self._read_server_message
        )
        libraries = (*self.config.libraries, *self._reported_libraries)
        logger.debug("fork server %d started, and preloads %s", self._server.pid, libraries)
        with suppress(ConnectionError):
            send_worker_config(self._server_channel, replace(self.config, libraries=libraries))
        for descriptor in self._lock_descriptors:
            self._send_to_server(HoldLock(), descriptor)

    def _stop_server(self) -> int:
        """Return the fork server's exit code, once it and all its descendants have exited."""
        self._selector.unregister(self._server.connection)
        exit_code = self._server.close()
        logger.debug("fork server %d %s", self._server.pid, describe_exit(exit_code))
        if exit_code:  # It died without killing its workers.
            for pid in self._workers:
                processes.signal_group(pid)
            processes.kill_tagged_processes(self._server.process_tag)
        return exit_code

    def _restart_server(self) -> None:
        exit_code = self._stop_server()
        self._failed_start_count += 1
        if self._failed_start_count > 1 and exit_code != -signal.SIGKILL:
            # A library crashes on import. In a trial, that crash has a traceback and a log.
            logger.debug("preloading is disabled, because the fork server crashed repeatedly")
            self.config = replace(self.config, libraries=(), records_imports=False)
            self._reported_libraries = {}
        # Before the workers' last messages are read: one may be forwarded to the fork server.
        self._start_server()
        self._idle_workers.clear()
        description = describe_exit(exit_code)
        failure = Failure(f"its fork server died: {description}", "")
        for worker in list(self._workers.values()):
            self._handle_worker_exit(worker, failure, is_lost=True)
        if self._failed_start_count > _MAX_FAILED_STARTS:
            raise RunnerError(f"the fork server cannot start: {description}")

    def _send_to_server(self, message: object, *descriptors: int) -> None:
        with suppress(ConnectionError):  # `_read_server_message` will detect the server's death.
            self._server_channel.send(message, descriptors)

    def _read_server_message(self) -> None:
        try:
            message, descriptors = self._server_channel.receive_with_descriptors()
        except EOFError:
            self._restart_server()
            return
        if isinstance(message, WorkersReaped):
            for pid, exit_code in message.exit_codes.items():
                failure = Failure(describe_exit(exit_code), "", exit_code=exit_code)
                if self._workers[pid].is_discarded:
                    logger.debug("worker %d was an outdated spare, and was discarded", pid)
                else:
                    logger.debug("worker %d %s", pid, failure.reason)
                self._handle_worker_exit(self._workers[pid], failure)
            return
        if len(descriptors) < len(message.pids):
            raise RunnerError("too many open files for this many trials at once: raise 'ulimit -n'")
        self._failed_start_count = 0
        for pid, descriptor in zip(message.pids, descriptors, strict=True):
            self._register_worker(pid, descriptor)
        self._dispatch_tasks()

    def _register_worker(self, pid: int, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        connection = socket.socket(fileno=descriptor)
        worker = _WorkerHandle(pid, connection)
        self._workers[pid] = worker
        on_readable = partial(self._read_worker_messages, worker)
        self._selector.register(connection, selectors.EVENT_READ, on_readable)
        self._pending_worker_count -= 1
        if self._outdated_worker_count:
            self._outdated_worker_count -= 1
            worker.discard()
        else:
            self._idle_workers.append(worker)

    def _dispatch_tasks(self) -> None:
        while self._queue and self._idle_workers:
            worker = self._idle_workers.popleft()
            if not worker.can_run(self._queue[0].payload):
                worker.request_exit()
                continue
            task = self._queue.popleft()
            try:
                self._send_payload(worker, task.payload)
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    raise  # Not a failure of the trial: the run stops, and can be resumed.
                self._idle_workers.appendleft(worker)
                failure = Failure(f"its log cannot be opened: {error}", "")
                task.on_end(AttemptResult(failure, has_cause_in_logs=True), False)
                continue
            self._assign_task(worker, task)

    def _assign_task(self, worker: _WorkerHandle, task: PoolTask) -> None:
        worker.task = task
        worker.offered_task = None
        task.worker = worker
        task.kept_worker = None
        for message in task.pending_messages:
            worker.send_message(message)

    def _keep_worker(self, worker: _WorkerHandle, task: PoolTask, message: Suspended) -> None:
        assert isinstance(task.payload, Assignment)
        logger.debug("worker %d is kept for trial %d", worker.pid, task.payload.trial)
        worker.task = None
        kept = KeptWorker(worker.pid, message.peak_memory_bytes, worker.request_exit)
        self._kept_workers.add_worker((task.payload.experiment, task.payload.trial), kept)
        worker.end_task(task, AttemptResult())

    def _send_payload(self, worker: _WorkerHandle, payload: Assignment | Probe) -> None:
        if isinstance(payload, Probe):
            logger.debug("worker %d inspects the trainable", worker.pid)
            worker.send_message(payload)
            return
        logger.debug(
            "worker %d runs trial %d, attempt %d", worker.pid, payload.trial, payload.attempt
        )
        if self.config.job.secrets:
            if worker.logs is None:
                worker.logs = RedactedLogs(self.config.job, self._selector)
            with worker.logs.open_pipes(payload.trial_dir) as pipes:
                worker.send_message(payload, pipes)
        else:
            worker.send_message(payload)

    def _read_worker_messages(self, worker: _WorkerHandle) -> None:
        if not worker.is_connected:  # An earlier callback of the same `select` handled its exit.
            return
        messages = worker.channel.receive_available()
        if messages is None:
            self._disconnect_worker(worker)
            return
        for message in messages:
            if worker.offered_task and type(message) is Restored:
                self._assign_task(worker, worker.offered_task)
            task = worker.task
            if type(message) is LibrariesImported:
                self._preload_libraries(message.modules)
            elif task and type(message) is Suspended:
                self._keep_worker(worker, task, message)
            elif task and type(message) is AttemptResult:
                # Unless the worker is reused, the task ends only when the worker is reaped.
                task.result = message
                if message.is_reusable and isinstance(task.payload, Assignment):
                    worker.task = None
                    worker.previous_assignment = task.payload
                    self._idle_workers.appendleft(worker)
                    worker.end_task(task, message)
            elif task:
                task.on_message(message)
        if self._queue:
            self._dispatch_tasks()

    def _disconnect_worker(self, worker: _WorkerHandle) -> None:
        if worker.is_connected:
            worker.is_connected = False
            self._selector.unregister(worker.channel.connection)
            worker.channel.connection.close()
        if worker in self._idle_workers:
            self._idle_workers.remove(worker)

    def _preload_libraries(self, modules: tuple[str, ...]) -> None:
        """Have the fork server import the new `modules`, and kill spare workers that lack them."""
        new_modules = tuple(name for name in modules if name not in self._reported_libraries)
        if not new_modules:
            return
        logger.debug("fork server %d preloads %d more modules", self._server.pid, len(new_modules))
        self._reported_libraries |= dict.fromkeys(new_modules)
        self._send_to_server(LibrariesImported(new_modules))
        if not (self.config.uses_spawn or self.config.job.reuse_actors):
            self._outdated_worker_count = self._pending_worker_count
            while self._idle_workers:
                self._idle_workers.pop().discard()

    def _handle_worker_exit(
        self, worker: _WorkerHandle, failure: Failure, is_lost: bool = False
    ) -> None:
        """End the task of `worker` with the result that it sent, or without one with `failure`."""
        while worker.is_connected and worker.channel.is_readable():
            self._read_worker_messages(worker)
        self._disconnect_worker(worker)
        del self._workers[worker.pid]
        self._kept_workers.remove_worker(worker.pid)
        if worker.offered_task:
            worker.offered_task.kept_worker = None
            self._queue.appendleft(worker.offered_task)
            self._dispatch_tasks()
        task = worker.task
        if task and task.result:
            worker.end_task(task, task.result)
        elif task:
            worker.end_task(task, AttemptResult(failure, has_cause_in_logs=True), is_lost)
        if worker.logs:
            worker.logs.close()
