"""The fork server: it imports libraries once, forks workers, and kills their orphaned descendants.

It never runs the user's code. When its channel closes, the runner has exited, and the fork server
kills every worker before it releases the experiment's lock.
"""

import faulthandler
import gc
import os
import select
import signal
import socket
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple, NoReturn

from tunecli.worker import loading, processes
from tunecli.worker.bootstrap import build_python_command, get_interpreter_options, spawn_process
from tunecli.worker.channel import Channel
from tunecli.worker.config_transfer import receive_buffers, send_worker_config
from tunecli.worker.entry_points import cache_entry_points
from tunecli.worker.imports import register_library_generators
from tunecli.worker.libraries import may_preload
from tunecli.worker.protocol import (
    HoldLock,
    LibrariesImported,
    StartWorkers,
    TrainableSource,
    WorkerConfig,
    WorkersForked,
    WorkersReaped,
)
from tunecli.worker.shutdown import skip_torch_teardown
from tunecli.worker.snapshot_directory import remove_snapshot_directory
from tunecli.worker.snapshot_loader import install_snapshot
from tunecli.worker.streams import prepare_streams_for_pipes
from tunecli.worker.worker import RUNNER_SIGNALS, Worker


class _SocketPair(NamedTuple):
    runner_socket: socket.socket
    worker_socket: socket.socket


class ForkServer:
    """Handles the commands that the runner sends on `channel`. The first is a `WorkerConfig`."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._config: WorkerConfig
        self._worker: Worker
        self._libraries: list[str] = []
        self._snapshot_directory: str | None = None
        self._uses_spawn = False
        self._worker_pids: set[int] = set()
        #: SIGCHLD makes the read end readable.
        self._sigchld_read_fd, self._sigchld_write_fd = os.pipe()
        self._lock_descriptors: list[int] = []

    def serve_commands(self) -> NoReturn:
        """Handle commands and reap workers until the runner disconnects, and then exit."""
        processes.become_subreaper()
        signal.pthread_sigmask(signal.SIG_BLOCK, RUNNER_SIGNALS)
        # A shell's background job ignores SIGINT, and trials would inherit that disposition.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.set_blocking(self._sigchld_write_fd, False)
        self._enable_sigchld_wakeup()
        poller = select.poll()
        poller.register(self._sigchld_read_fd, select.POLLIN)
        poller.register(self._channel.connection, select.POLLIN)
        try:
            while True:
                for descriptor, _ in poller.poll():
                    if descriptor == self._sigchld_read_fd:
                        os.read(self._sigchld_read_fd, 4096)
                        self._reap_workers()
                    else:
                        self._handle_command()
        except EOFError, ConnectionError:
            self._shut_down()

    def find_spec(self, *_: object) -> None:
        """Exit if the runner has disconnected. As an import hook, this interrupts a long import."""
        poller = select.poll()
        poller.register(self._channel.connection, select.POLLHUP)
        if poller.poll(0):
            self._shut_down()

    def _handle_command(self) -> None:
        command, descriptors = self._channel.receive_with_descriptors()
        if isinstance(command, StartWorkers):
            self._start_workers(command.count)
        elif isinstance(command, HoldLock):
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
                self._lock_descriptors.append(descriptor)
        elif isinstance(command, WorkerConfig):
            self._config = receive_buffers(self._channel, command)
            self._uses_spawn = self._config.uses_spawn
            self._snapshot_directory = self._config.snapshot_directory
            _configure_process(self._config)
            self._add_libraries(self._config.libraries)
            self._worker = Worker(self._config)
        elif isinstance(command, LibrariesImported):
            self._add_libraries(command.modules)

    def _add_libraries(self, libraries: Iterable[str]) -> None:
        self._libraries += libraries
        if self._uses_spawn:
            return
        sys.meta_path.insert(0, self)
        _preload_libraries(libraries, self._config.source)
        sys.meta_path.remove(self)
        cache_entry_points()
        self._uses_spawn = self._config.job.start_method == "auto" and not processes.can_fork()

    def _start_workers(self, count: int) -> None:
        pairs = [_SocketPair(*socket.socketpair()) for _ in range(count)]
        if self._uses_spawn:
            pids = [self._spawn_worker(pair) for pair in pairs]
        else:
            _disable_sigchld_wakeup()  # Otherwise the workers would inherit the handler.
            pids = self._fork_workers(pairs)
            self._enable_sigchld_wakeup()
        self._worker_pids.update(pids)
        self._channel.send(WorkersForked(pids), [pair.runner_socket.fileno() for pair in pairs])
        for pair in pairs:
            pair.runner_socket.close()
            pair.worker_socket.close()
        self._reap_workers()  # One may have exited while the wakeup was disabled.

    def _fork_workers(self, pairs: list[_SocketPair]) -> list[int]:
        pids = []
        with self._worker.enter_user_environment():
            for pair in pairs:
                pid = os.fork()
                if pid == 0:
                    self._run_forked_worker(pair.worker_socket, pairs)
                pids.append(pid)
        # In the parent, so that the process group exists before the runner can signal it.
        for pid in pids:
            os.setpgid(pid, pid)
        return pids

    def _run_forked_worker(self, connection: socket.socket, pairs: list[_SocketPair]) -> NoReturn:
        """Close every inherited descriptor of the fork server except `connection`, and serve it."""
        try:
            self._channel.connection.close()
            for pair in pairs:
                pair.runner_socket.close()
                if pair.worker_socket is not connection:
                    pair.worker_socket.close()
            os.close(self._sigchld_read_fd)
            os.close(self._sigchld_write_fd)
            for descriptor in self._lock_descriptors:
                os.close(descriptor)
            self._worker.serve_tasks(Channel(connection))
        finally:
            os._exit(1)  # An exception must not return a worker to the fork server's loop.

    def _spawn_worker(self, pair: _SocketPair) -> int:
        descriptor = pair.worker_socket.fileno()
        command = build_python_command(
            __name__, run_spawned_worker.__name__, descriptor, get_interpreter_options()
        )
        pid = spawn_process(command, pass_fds=[descriptor], process_group=0)
        pair.worker_socket.close()
        channel = Channel(pair.runner_socket)
        with suppress(ConnectionError):  # The worker has died, which `_reap_workers` reports.
            send_worker_config(channel, self._config)
            channel.send(self._libraries)
        return pid

    def _enable_sigchld_wakeup(self) -> None:
        signal.set_wakeup_fd(self._sigchld_write_fd, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def _reap_workers(self) -> None:
        """Reap exited children, kill the descendants of exited workers, and notify the runner."""
        exit_codes = {}
        with suppress(ChildProcessError):
            while True:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    break
                if pid in self._worker_pids:
                    self._worker_pids.remove(pid)
                    processes.signal_group(pid)
                    exit_codes[pid] = os.waitstatus_to_exitcode(wait_status)
        if exit_codes:
            processes.kill_children(excluded_pids=self._worker_pids)
            self._channel.send(WorkersReaped(exit_codes))

    def _shut_down(self) -> NoReturn:
        for pid in self._worker_pids:
            processes.signal_group(pid)
        processes.kill_children()
        if self._snapshot_directory:  # A runner that was killed cannot remove it.
            remove_snapshot_directory(self._snapshot_directory)
        os._exit(0)


def _disable_sigchld_wakeup() -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _configure_process(config: WorkerConfig) -> None:
    """Set the environment, `sys.path`, source snapshot and standard streams that `config` needs."""
    os.environ.update(config.environment)
    sys.path += [directory for directory in config.job.python_path if directory not in sys.path]
    if config.snapshot_directory:
        install_snapshot(config.snapshot_directory).compile_files(config.user_files)
    # Standard error is discarded only now, so that the user sees the compiler's warnings.
    with open(os.devnull, "wb") as null_file:
        os.dup2(null_file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if config.job.secrets:
        prepare_streams_for_pipes()
    # A C stack would push the cause of a crash out of the log's last lines.
    faulthandler.enable(c_stack=False)


def _preload_libraries(libraries: Iterable[str], source: TrainableSource) -> None:
    """Import `libraries`, load the shared data of `source`, and freeze the resulting objects."""
    gc.disable()
    with register_library_generators():
        for name in filter(may_preload, libraries):
            parent_name, _, attribute = name.rpartition(".")
            if attribute not in getattr(sys.modules.get(parent_name), "__dict__", ()):
                # A trial that imports the module will get the same error.
                with suppress(Exception, SystemExit):
                    import_module(name)
        if "numpy" in sys.modules:  # numpy imports it lazily, which would happen in every trial.
            with suppress(ImportError):
                import_module("numpy.random")
        with suppress(Exception):
            loading.preload_shared_data(source)
    skip_torch_teardown()
    sys.stdout.flush()
    gc.freeze()
    gc.enable()


def _open_inherited_channel(descriptor: int) -> Channel:
    os.set_inheritable(descriptor, False)
    return Channel(socket.socket(fileno=descriptor))


def main(descriptor: int) -> NoReturn:
    """Run a fork server whose socket to the runner is `descriptor`."""
    ForkServer(_open_inherited_channel(descriptor)).serve_commands()


def run_spawned_worker(descriptor: int) -> NoReturn:
    """Run a worker in a new interpreter. Its configuration arrives on the socket `descriptor`."""
    channel = _open_inherited_channel(descriptor)
    config = receive_buffers(channel, channel.receive())
    libraries = channel.receive()
    _configure_process(config)
    if config.assigns_gpus:
        # A library that opens the GPU on import must first see the trial's CUDA_VISIBLE_DEVICES.
        libraries = ()
    _preload_libraries(libraries, config.source)
    worker = Worker(config)
    with worker.enter_user_environment():
        worker.serve_tasks(channel)
