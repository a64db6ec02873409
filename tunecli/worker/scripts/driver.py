"""Running one attempt at a `command`: the worker starts the script and forwards its results."""

import errno
import os
import shlex
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NoReturn

from tunecli.model.commands import Failure
from tunecli.model.errors import TuneError
from tunecli.model.plan import Script
from tunecli.model.serialization import escape_control_characters
from tunecli.trainable import script_environment
from tunecli.worker.bootstrap import build_python_command
from tunecli.worker.channel import Channel
from tunecli.worker.late_children import get_uptime, make_script_children_check
from tunecli.worker.processes import can_fork, describe_exit
from tunecli.worker.protocol import AttemptResult, LibrariesImported, WorkerConfig
from tunecli.worker.randomness.script_streams import RESUME_VARIABLE
from tunecli.worker.redaction import Redactor
from tunecli.worker.scripts import arguments, command_line, environment, python_main
from tunecli.worker.scripts.adapter_channel import AdapterChannel
from tunecli.worker.scripts.checkpoint_recorder import CheckpointRecorder, restore_start_point
from tunecli.worker.scripts.event_files import EventFileReader
from tunecli.worker.scripts.latest_checkpoint import find_latest_checkpoint
from tunecli.worker.scripts.missing_results import describe_missing_results
from tunecli.worker.scripts.monitor import ScriptMonitor
from tunecli.worker.scripts.ports import reserve_port
from tunecli.worker.scripts.process import ScriptProcess
from tunecli.worker.scripts.program import PYTHON_NAME, CommandResolver, PythonEntry
from tunecli.worker.scripts.result_forwarder import ScriptResultForwarder
from tunecli.worker.scripts.result_sources import ResultSources
from tunecli.worker.scripts.saves import kill_descendants
from tunecli.worker.session import Session, StartPoint

#: In the run's temporary directory, once a trial has had no result on standard output.
_NO_PRINTED_RESULT_FILE = "no_printed_result"
_SPAWN_ERROR_HINTS = {
    errno.ENOEXEC: "A script needs a first line such as #!/bin/sh",
    errno.ENOENT: "Check its #! line, and that its lines do not end in CRLF",
    errno.E2BIG: "Pass large values in {config_file}",
}
_SOURCE_SUFFIXES = (".py", ".sh", ".js", ".R", ".jl", ".pl", ".rb", ".lua")
_MAX_COMMAND_LENGTH = 2000
_MAX_STDERR_LINE_LENGTH = 300


class ScriptDriver:
    """Supervises the script of one attempt. Construction writes the trial's `{config_file}`.

    Args:
        script: The spec's `command` and the keys that belong to it.
        session: The attempt, through which results reach the runner.
        worker_config: What the fork server was prepared for.
        channel: The connection to the runner.
    """

    def __init__(
        self, script: Script, session: Session, worker_config: WorkerConfig, channel: Channel
    ) -> None:
        self._script = script
        self._session = session
        self._worker_config = worker_config
        self._channel = channel
        self._import_watcher = python_main.SharedImportWatcher(worker_config.user_packages)
        self._first_result_at: float | None = None
        self._sent_notes: set[str] = set()
        self._resolver = CommandResolver(session.job)
        assert worker_config.snapshot_directory
        #: Private, on the local disk, and shared by the trials of this command.
        self._temporary_directory = worker_config.snapshot_directory
        self._argv: list[str] = []
        self._is_resuming = False

        self._config = arguments.to_argument_value(session.assignment.load_config())
        self._builtin_values = script_environment.get_placeholders(session.context)
        with open(self._builtin_values["config_file"], "w") as file:
            file.write(arguments.format_config_file(self._config))
        self._checkpoint_dir = self._builtin_values["checkpoint_dir"]
        os.makedirs(self._checkpoint_dir, exist_ok=True)

    def run(self) -> AttemptResult:
        """Run the script until it exits, and return whether the attempt failed."""
        start = None
        if self._script.records_checkpoints:
            start = restore_start_point(self._session, self._checkpoint_dir)
        with ExitStack() as cleanup:
            self._argv = self._build_arguments(start, cleanup)
            recorder = self._create_recorder()
            if recorder:
                cleanup.callback(recorder.remove_temporary_files)
            forwarder = ScriptResultForwarder(self._session, self._is_resuming, recorder)
            if start and self._is_resuming:
                forwarder.begin_at_checkpoint(start)
            if forwarder.is_stopped:
                return AttemptResult(needs_restart=forwarder.needs_restart)
            adapter_channel = AdapterChannel(self._temporary_directory)
            cleanup.callback(adapter_channel.remove_fifos)
            sources = self._create_sources(forwarder)
            event_reader = None
            if self._script.reader == "tensorboard":
                event_reader = EventFileReader(self._session.assignment.trial_dir)
            process = self._start_script(adapter_channel, recorder is not None)
            forwarder.pid = process.pid
            process.on_success = self._make_children_check
            monitor = ScriptMonitor(
                self._session, process, adapter_channel, sources, forwarder, recorder, event_reader
            )
            monitor.read_until_exit(self._session.wait_for_stop_request, self._on_first_result)
            self._finish_attempt(process, sources, forwarder, recorder)
        self._send_imports()
        with suppress(OSError):  # The directory is removed only if it is empty.
            os.rmdir(self._checkpoint_dir)

        if forwarder.is_stopped:
            return AttemptResult(needs_restart=forwarder.needs_restart)
        reason = self._describe_failure(process, sources)
        if reason is None:
            return AttemptResult()
        command = self._session.job.redact_text(shlex.join(self._argv))
        command = escape_control_characters(command[:_MAX_COMMAND_LENGTH])
        failure = Failure(reason, f"{reason}\nThe command: {command}", exit_code=process.exit_code)
        return AttemptResult(failure, has_cause_in_logs=True)

    def _build_arguments(self, start: StartPoint | None, cleanup: ExitStack) -> list[str]:
        """Expand the command, and `resume_args` if they apply.

        `start` is the restored checkpoint, if any. `cleanup` releases `{port}`.
        """
        script = self._script
        values = dict(self._builtin_values)
        placeholders = command_line.find_placeholders(script.words + script.resume_args)
        if "port" in placeholders:
            values["port"] = str(cleanup.enter_context(reserve_port(self._temporary_directory)))
        self._is_resuming = bool(script.resume_args and os.listdir(self._checkpoint_dir))
        if self._is_resuming and "latest_checkpoint" in placeholders:
            entry = find_latest_checkpoint(start.directory if start else self._checkpoint_dir)
            values["latest_checkpoint"] = os.path.join(self._checkpoint_dir, entry or "")
            self._is_resuming = entry is not None
        words = script.words
        if self._is_resuming:
            words += script.resume_args
        return command_line.expand_placeholders(words, self._config, values, script.bool_args)

    def _create_recorder(self) -> CheckpointRecorder | None:
        """Return a recorder if saves become checkpoints, or a limit may stop the script's loop."""
        is_recording = self._script.records_checkpoints
        uses_directory = "checkpoint_dir" in command_line.find_placeholders(self._script.words)
        if is_recording or (uses_directory and self._session.assignment.wait_at):
            return CheckpointRecorder(self._session, self._checkpoint_dir, is_recording)
        return None

    def _create_sources(self, forwarder: ScriptResultForwarder) -> ResultSources:
        program_files = [
            os.path.join(self._resolver.working_directory, word)
            for word in self._argv
            if word == self._argv[0] or word.endswith(_SOURCE_SUFFIXES)
        ]
        return ResultSources(
            self._script,
            forwarder,
            self._session.validator,
            self._send_note_once,
            [*self._worker_config.user_files, *program_files],
            os.path.join(self._temporary_directory, _NO_PRINTED_RESULT_FILE),
        )

    def _finish_attempt(
        self,
        process: ScriptProcess,
        sources: ResultSources,
        forwarder: ScriptResultForwarder,
        recorder: CheckpointRecorder | None,
    ) -> None:
        """Publish what remains once `process` has exited, and undo saves of further training."""
        # After a crash, the last line may be truncated.
        has_succeeded = process.exit_code == 0 and not process.is_signalled
        if has_succeeded:
            sources.finish_sources()
            forwarder.begin_attempt()
        else:
            sources.flush_results()
        if recorder and forwarder.is_stopped:
            kill_descendants()
            recorder.roll_back()
        elif recorder and process.exit_code == 0:
            recorder.on_success(is_interrupted=process.is_signalled)
        if has_succeeded:
            forwarder.send_final_result()
        if recorder and (has_succeeded or forwarder.is_stopped):
            if self._script.limits_checkpoints:
                recorder.remove_superseded_files()
            if self._script.moves_checkpoints:
                recorder.remove_copied_files()

    def _on_first_result(self) -> None:
        self._first_result_at = get_uptime()
        self._send_imports()

    def _make_children_check(self) -> Callable[[], bool]:
        """Return a check for children that may still be saving the exited script's model."""
        has_late_children = make_script_children_check(self._first_result_at or get_uptime())
        is_announced = False

        def check_children() -> bool:
            nonlocal is_announced
            if not has_late_children():
                return False
            if not is_announced:
                is_announced = True
                self._session.announce_finishing()
            return True

        return check_children

    def _start_script(self, adapter_channel: AdapterChannel, waits_at_lines: bool) -> ScriptProcess:
        argv = self._argv
        resolver = self._resolver
        program = resolver.resolve_program(argv[0])
        entry = resolver.resolve_python_entry(argv)
        is_python = bool(PYTHON_NAME.fullmatch(os.path.basename(program)))
        uses_terminal = not is_python
        environment.set_trial_variables(self._session, resolver.working_directory, uses_terminal)
        if entry and self._script.resume_args:
            attempt = self._session.assignment.attempt if self._is_resuming else 0
            os.environ[RESUME_VARIABLE] = str(attempt)
        initial_directory = os.getcwd()
        os.chdir(resolver.working_directory)

        process = ScriptProcess(uses_terminal, Redactor(self._session.job))
        stdout_inode = process.stdout_inode if waits_at_lines else None
        environment.set_adapter_variables(
            self._script, self._session, adapter_channel.path, stdout_inode
        )
        if entry and self._can_fork(entry):
            process.fork_program(
                lambda: self._run_in_fork(entry, initial_directory, adapter_channel)
            )
        elif entry:
            seed = self._session.context.seed
            launcher = build_python_command(python_main.__name__, "main", seed)
            _spawn_program(process, launcher[0], launcher + argv)
        elif is_python:  # Python locates its virtual environment from argv[0].
            _spawn_program(process, program, [program, *argv[1:]])
        else:
            _spawn_program(process, program, argv)
        return process

    def _can_fork(self, entry: PythonEntry) -> bool:
        """Return whether forking is safe, and the fork server was prepared for `entry`."""
        worker_config = self._worker_config
        if worker_config.uses_spawn or entry.path not in worker_config.user_files:
            return False
        return worker_config.job.start_method == "fork" or can_fork()

    def _run_in_fork(
        self, entry: PythonEntry, initial_directory: str, adapter_channel: AdapterChannel
    ) -> NoReturn:
        self._channel.connection.close()
        adapter_channel.close_descriptors()
        python_main.run_as_main(
            entry,
            self._argv,
            self._session.context.seed,
            self._import_watcher,
            self._worker_config.user_packages,
            initial_directory,
            self._worker_config.files_with_setup,
        )

    def _send_imports(self) -> None:
        if not self._worker_config.records_imports:
            return
        names = self._import_watcher.read_new_imports()
        if names:
            self._channel.send(LibrariesImported(names))

    def _send_note_once(self, text: str) -> None:
        if text not in self._sent_notes:
            self._sent_notes.add(text)
            self._session.send_note(text)

    def _describe_failure(self, process: ScriptProcess, sources: ResultSources) -> str | None:
        """Return why the attempt failed, or None. The runner ignores it after an interruption."""
        exit_code = process.exit_code or 0
        stderr_lines = process.stderr_tail.decode(errors="replace").strip().splitlines()
        if exit_code > 0 and stderr_lines:
            last_line = stderr_lines[-1].strip()[:_MAX_STDERR_LINE_LENGTH]
            return f"{describe_exit(exit_code)}: {escape_control_characters(last_line)}"
        if exit_code:
            return describe_exit(exit_code)
        if process.stop_signal is not None:
            signal_name = signal.Signals(process.stop_signal).name
            return f"terminated by {signal_name}, which tunecli did not send"
        if self._session.result_count or not self._session.job.has_objective:
            return None
        job = self._session.job
        return describe_missing_results(
            self._script,
            job.numeric_keys[0],
            process.output_tail,
            sources.logged_keys,
            job.redact_text,
        )


def _spawn_program(process: ScriptProcess, program: str, argv: list[str]) -> None:
    try:
        process.spawn_program(program, argv)
    except OSError as error:
        hint = _SPAWN_ERROR_HINTS.get(error.errno or 0, "")
        raise TuneError(f"{program} cannot be started: {error.strerror}. {hint}".strip()) from None
