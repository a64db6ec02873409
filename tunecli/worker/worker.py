"""The worker: a trial's process, from waiting for its assignment until its exit."""

import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn

from msgspec.structs import replace

from tunecli.model.commands import Failure, StopRequest, WaitRequest
from tunecli.model.plan import Script
from tunecli.store.logs import open_logs
from tunecli.trainable import context, failures
from tunecli.worker import debugging, loading, ranks
from tunecli.worker.channel import Channel
from tunecli.worker.class_driver import ClassDriver
from tunecli.worker.function_driver import FunctionDriver
from tunecli.worker.import_order import ImportOrderChecker
from tunecli.worker.imports import ImportWatcher
from tunecli.worker.late_children import list_children, wait_for_children
from tunecli.worker.libraries import get_loaded_libraries
from tunecli.worker.main_module import reset_main_module
from tunecli.worker.processes import become_subreaper, set_parent_death_signal
from tunecli.worker.protocol import (
    Assignment,
    AttemptResult,
    LibrariesImported,
    Probe,
    WorkerConfig,
)
from tunecli.worker.session import (
    NoUsableCheckpointError,
    RunnerDisconnected,
    Session,
)
from tunecli.worker.shutdown import exit_process

#: The fork server blocks these. A batch system sends them to every process of a job, and the runner
#: needs its fork server while it shuts down.
RUNNER_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

#: The end of the range that `os.closerange` closes. The real limit can be a billion, and an old
#: kernel closes descriptors one at a time.
_MAX_CLOSED_DESCRIPTOR = 1024


class Worker:
    """Runs the tasks that the runner sends. The fork server creates it before it forks."""

    def __init__(self, config: WorkerConfig) -> None:
        self._channel: Channel
        self._config = config
        self._import_watcher = ImportWatcher(config.job.multiprocessing_start_method)
        self._reported_import_count = 0
        self._session: Session | None = None
        self._trainable: Any = None
        self._class_driver: ClassDriver | None = None
        #: The children that the trial had at its first result, such as a server or data loaders.
        self._service_pids: set[int] = set()
        #: The trial has reached its full length, so its other children may be saving its model.
        self._waits_for_children = False
        self._pid = os.getpid()

    @contextmanager
    def enter_user_environment(self) -> Iterator[None]:
        """Set up the import system and SIGTERM for the user's code. Call `serve_tasks` inside."""
        original_path = sys.path.copy()
        # A library may have imported a module with the same name as one of the user's.
        shadowed_modules = {}
        for name in self._config.user_packages:
            if name in sys.modules:
                shadowed_modules[name] = sys.modules.pop(name)
        sys.path[:0] = self._config.search_path
        sys.meta_path.insert(0, self._import_watcher)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        gc.freeze()  # `exit_process` then finds only the objects that the trial has created.
        try:
            yield
        finally:
            sys.meta_path.remove(self._import_watcher)
            sys.path[:] = original_path
            sys.modules.update(shadowed_modules)

    def serve_tasks(self, channel: Channel) -> NoReturn:
        """Run one task from `channel`, or several with `reuse_actors`, and then exit."""
        self._channel = channel
        self._pid = os.getpid()
        if self._config.source.pickled:
            reset_main_module()
        become_subreaper()
        set_parent_death_signal()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, RUNNER_SIGNALS)
        try:
            while self._handle_next_message():
                pass
            if self._class_driver:
                self._class_driver.close()
        except EOFError, ConnectionError:
            os._exit(1)
        self._exit_process()

    def _handle_next_message(self) -> bool:
        """Wait for a message and handle it. Return whether another may follow."""
        log_pipes: list[int] = []
        if self._config.job.secrets:
            message, log_pipes = self._channel.receive_with_descriptors()
        else:
            message = self._channel.receive()
        if message is None:  # The runner has no further task.
            return False
        if isinstance(message, StopRequest | WaitRequest):  # For a trial that has ended.
            return True
        return self._run_task(message, log_pipes).is_reusable

    def _run_task(self, task: Assignment | Probe, log_pipes: list[int]) -> AttemptResult:
        try:
            if isinstance(task, Probe):
                result = self._run_probe(task)
            else:
                result = self._run_attempt(task, log_pipes)
        except RunnerDisconnected:
            os._exit(1)
        except BaseException as error:
            result = self._handle_failure(error)
        if os.getpid() != self._pid:  # The trainable called `os.fork`, and its child has returned.
            self._exit_process(status=int(result.failure is not None))
        if self._session and not (result.failure or result.needs_restart):
            reason = self._session.validator.get_pending_error()
            if reason:  # Fatal: a retry from the last checkpoint would succeed with an older value.
                result = AttemptResult(Failure(reason, reason, fatal=True))
        self._report_imports()
        self._channel.send(result)
        return result

    def _run_probe(self, probe: Probe) -> AttemptResult:
        job = self._config.job
        source = self._config.source
        if isinstance(source.run, Script):
            from tunecli.worker.scripts.inspection import inspect_script

            self._channel.send(inspect_script(source.run, job, probe))
            return AttemptResult()
        os.chdir(job.working_dir or probe.scratch_dir)
        debugging.configure_breakpoints(None)
        loading.check_extras_installed(source)
        self._start_recording_imports()
        trainable = loading.load_trainable(source, job.spec_dir)
        self._channel.send(loading.inspect_trainable(trainable, probe, self._config))
        return AttemptResult()

    def _run_attempt(self, assignment: Assignment, log_pipes: list[int]) -> AttemptResult:
        """Run `assignment`. Its output goes to `log_pipes`, or without any to its log files."""
        job = self._config.job
        source = self._config.source
        session = Session(self._channel, job, assignment, self._on_first_result)
        self._session = session
        if self._trainable:  # The process is reused: buffered output is the previous trial's.
            sys.stdout.flush()
        _redirect_output(log_pipes or open_logs(assignment.trial_dir, job.log_files))
        debugging.configure_breakpoints(assignment.trial)
        os.environ.update(assignment.gpu_variables)
        if isinstance(source.run, Script):
            from tunecli.worker.scripts.driver import ScriptDriver

            return ScriptDriver(source.run, session, self._config, self._channel).run()
        os.chdir(job.working_dir or assignment.trial_dir)
        context.current = session.context
        self._import_watcher.seed_libraries(assignment.seed)
        if self._trainable is None:
            self._start_recording_imports()
            self._trainable = loading.load_trainable(source, job.spec_dir)
        trial_config = assignment.load_config()
        if loading.is_trainable_class(self._trainable):
            if self._class_driver is None:
                self._class_driver = ClassDriver(self._trainable)
            needs_restart = self._class_driver.run(session, trial_config)
        else:
            driver = FunctionDriver(session, self._trainable, self._abort_attempt)
            checkpoint = driver.peek_checkpoint()
            ranks.current_task = ranks.RankTask(
                self._config, assignment, session.context, checkpoint
            )
            needs_restart = driver.run(trial_config)
        is_reusable = (
            job.reuse_actors and not session.is_stop_requested and not ranks.has_started_ranks
        )
        is_complete = session.is_finishing or not session.is_interrupted
        if session.result_count and is_complete and os.getpid() == self._pid:
            self._waits_for_children = bool(list_children() - self._service_pids)
            if self._waits_for_children:
                is_reusable = False  # A reused process would let them run without a timeout.
            if not (is_reusable or session.is_finishing) and _has_threads_or_children():
                session.announce_finishing()
        return AttemptResult(needs_restart=needs_restart, is_reusable=is_reusable)

    def _on_first_result(self) -> None:
        self._service_pids = list_children()
        self._report_imports()

    def _handle_failure(self, error: BaseException) -> AttemptResult:
        """Write `error` to the trial's log, and return the result that reports it."""
        context.has_failed = True
        job = self._config.job
        failure = failures.build_failure(error, job.spec_dir, job.redact_text)
        session = self._session
        if session:
            session.is_interrupted = True
            trial_directory = session.assignment.trial_dir
            failure = replace(
                failure,
                fatal=isinstance(error, NoUsableCheckpointError),
                disk_full=session.is_disk_full or failures.is_disk_full(trial_directory),
            )
            with suppress(OSError, ValueError):
                print(failure.details, file=sys.stderr)
        debugging.debug_exception(error, is_probe=session is None)
        return AttemptResult(failure)

    def _abort_attempt(self, needs_restart: bool) -> NoReturn:
        """Exit without unwinding a function that keeps catching `TrialStopped`."""
        self._channel.send(AttemptResult(needs_restart=needs_restart))
        self._exit_process()

    def _exit_process(self, status: int = 0) -> NoReturn:
        self._trainable = None
        self._class_driver = None
        is_interrupted = self._session is None or self._session.is_interrupted
        user_modules = self._import_watcher.get_requested_modules(self._config.user_packages)
        user_modules = ["__main__", "__mp_main__", *user_modules]
        if self._waits_for_children:
            exit_process(
                user_modules, status, is_interrupted, self._wait_for_children, self._service_pids
            )
        exit_process(user_modules, status, is_interrupted)

    def _wait_for_children(self) -> None:
        # Helpers such as multiprocessing's resource tracker exit when their pipe closes.
        os.closerange(3, _MAX_CLOSED_DESCRIPTOR)
        wait_for_children(self._service_pids)

    def _start_recording_imports(self) -> None:
        config = self._config
        if config.records_imports:
            checker = ImportOrderChecker(config.user_packages, config.files_with_setup)
            self._import_watcher.start_recording(checker)

    def _report_imports(self) -> None:
        """Send the preloadable libraries that were imported since the last call."""
        names = self._import_watcher.preloadable_modules[self._reported_import_count :]
        self._reported_import_count += len(names)
        libraries = get_loaded_libraries(names, self._config.user_packages)
        if libraries:
            self._channel.send(LibrariesImported(libraries))

    def _on_sigterm(self, signal_number: int, frame: FrameType | None) -> None:
        if not self._should_ignore_sigterm():
            signal.signal(signal_number, signal.SIG_DFL)
            os.kill(os.getpid(), signal_number)

    def _should_ignore_sigterm(self) -> bool:
        """Return whether the run is stopping and the trial may still save something."""
        session = self._session
        if session is None or os.getpid() != self._pid:
            return False
        if not session.wait_for_stop_request():
            return False
        # A class can still be asked for a checkpoint, and a function may be about to save one.
        may_save = self._class_driver is not None or self._config.mentions_checkpoints
        return may_save or session.is_finishing


def _has_threads_or_children() -> bool:
    """Return whether the exit has another non-daemon thread or a child process to wait for."""
    threading = sys.modules.get("threading")
    if threading and sum(not thread.daemon for thread in threading.enumerate()) > 1:
        return True
    return bool(list_children())


def _redirect_output(descriptors: list[int]) -> None:
    """Move the first of `descriptors` to standard output, and the last to standard error."""
    os.dup2(descriptors[0], 1)
    os.dup2(descriptors[-1], 2)
    for descriptor in descriptors:
        os.close(descriptor)
