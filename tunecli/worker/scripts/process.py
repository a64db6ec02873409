"""A script's child process, from the worker's side: its output, signals and exit code."""

import math
import os
import select
import signal
import termios
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NoReturn

from tunecli.store.paths import write_all
from tunecli.worker import processes
from tunecli.worker.bootstrap import spawn_process
from tunecli.worker.redaction import Redactor

#: The time from SIGTERM to SIGKILL, for a script that is stopped early.
_STOP_TIMEOUT_S = 5.0
#: How long the output may stay open after the script has exited, for a `tee` that it started.
_OUTPUT_GRACE_S = 0.5
_CHUNK_BYTES = 1 << 16
_STDERR_TAIL_BYTES = 2000
_OUTPUT_TAIL_BYTES = 1 << 15
#: More reads than are needed to drain a pipe or a pseudo-terminal.
_MAX_DRAIN_READS = 64
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
#: The exit codes of a process that a stop signal killed, and of a shell that reports such a death.
_STOP_EXIT_CODES = {code for number in _STOP_SIGNALS for code in (-number, 128 + number)}


class ScriptProcess:
    """A script in the worker's process group, whose output is copied to descriptors 1 and 2.

    Args:
        uses_terminal: Whether the script's standard output is a pseudo-terminal, or a pipe.
        redactor: Removes secrets from `stderr_tail`.
    """

    def __init__(self, uses_terminal: bool, redactor: Redactor) -> None:
        self.pid = 0
        self._output_tail = b""
        self.exit_code: int | None = None
        #: The latest stop signal that the process group, and so the script, has received.
        self.stop_signal: int | None = None
        #: The end of the script's standard error, redacted before it was truncated.
        self.stderr_tail = b""
        #: Called when the script has exited with status 0. The function that it returns checks
        #: whether the script has children that must be waited for.
        self.on_success: Callable[[], Callable[[], bool]] | None = None
        self._has_late_children: Callable[[], bool] | None = None
        self._redactor = redactor
        self._stdout_fd, child_stdout_fd = _open_terminal() if uses_terminal else os.pipe()
        self._stderr_fd, child_stderr_fd = os.pipe()
        self._child_fds = (child_stdout_fd, child_stderr_fd)
        self.stdout_inode = os.fstat(child_stdout_fd).st_ino
        #: The read ends that have not reached end of file.
        self._open_fds = [self._stdout_fd, self._stderr_fd]
        self._deadline = math.inf

    @property
    def is_signalled(self) -> bool:
        """Whether the script has been sent SIGTERM, SIGINT or SIGHUP, by any process."""
        return self.stop_signal is not None

    @property
    def output_tail(self) -> bytes:
        """The last lines of both output streams. None is truncated, so each can be redacted."""
        if len(self._output_tail) < _OUTPUT_TAIL_BYTES:
            return self._output_tail
        return self._output_tail.partition(b"\n")[2]

    def spawn_program(self, program: str, argv: list[str]) -> None:
        """Start the executable file `program` with the arguments `argv`."""
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        stdout_fd, stderr_fd = self._child_fds
        self.pid = spawn_process(
            argv,
            executable=program,
            stdout=stdout_fd,
            stderr=stderr_fd,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()),
        )
        self._start_monitoring()

    def fork_program(self, main: Callable[[], NoReturn]) -> None:
        """Fork, and call `main` in the child."""
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        self.pid = os.fork()
        if self.pid == 0:
            try:
                for standard_fd, child_fd in enumerate(self._child_fds, 1):
                    os.dup2(child_fd, standard_fd)
                for descriptor in (*self._child_fds, *self._open_fds):
                    os.close(descriptor)
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
                main()
            finally:
                os._exit(1)
        self._start_monitoring()

    def iter_output(
        self,
        is_stop_requested: Callable[[], bool],
        request_fd: int,
        get_deadline: Callable[[], float],
    ) -> Iterator[tuple[bytes, bytes]]:
        """Yield chunks of standard output and standard error until the script has exited.

        Args:
            is_stop_requested: Returns whether the runner is interrupting the trial. If it is,
                output from the script's descendants is read until the runner kills them.
            request_fd: Chunks, which may be empty, are also yielded when this is readable.
            get_deadline: Returns the `time.monotonic` at which to yield at the latest.
        """
        while self._open_fds or self.exit_code is None or self._has_late_children:
            if self._has_late_children and (self.is_signalled or not self._has_late_children()):
                self._has_late_children = None
                self._deadline = time.monotonic() + _OUTPUT_GRACE_S
                continue
            remaining_s = self._deadline - time.monotonic()
            if self._has_late_children:
                remaining_s = _OUTPUT_GRACE_S
            if remaining_s <= 0:
                break
            remaining_s = max(0, min(remaining_s, get_deadline() - time.monotonic()))
            timeout_s = None if remaining_s == math.inf else remaining_s
            readable_fds, _, _ = select.select(
                [*self._open_fds, self._wakeup_fd, request_fd], [], [], timeout_s
            )
            if self._wakeup_fd in readable_fds:
                os.read(self._wakeup_fd, 4096)
                self._reap_children(is_stop_requested)
            yield self.read_output()
        if self.exit_code is None:
            os.kill(self.pid, signal.SIGKILL)
        if self._open_fds:
            for _ in range(_MAX_DRAIN_READS):
                yield self.read_output()
        self.stderr_tail += self._redactor.redact_chunk(b"", is_last=True)

    def request_stop(self) -> None:
        """Send SIGTERM to the process group. `iter_output` sends SIGKILL after a timeout."""
        if not self.is_signalled:
            self.stop_signal = signal.SIGTERM
            processes.signal_group(os.getpid(), signal.SIGTERM)
        self._deadline = min(self._deadline, time.monotonic() + _STOP_TIMEOUT_S)

    def _start_monitoring(self) -> None:
        """Make signals wake `iter_output`, and unblock the stop signals."""
        for descriptor in self._child_fds:
            os.close(descriptor)
        self._wakeup_fd, wakeup_write_fd = os.pipe()
        for descriptor in (*self._open_fds, wakeup_write_fd):
            os.set_blocking(descriptor, False)
        signal.set_wakeup_fd(wakeup_write_fd, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # The script may have exited before the SIGCHLD handler was installed.
        os.write(wakeup_write_fd, b"!")
        for number in _STOP_SIGNALS:
            signal.signal(number, self._on_stop_signal)
        # A pending SIGTERM may have been sent to the group before the script existed.
        if signal.SIGTERM in signal.sigpending():
            os.kill(self.pid, signal.SIGTERM)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def _on_stop_signal(self, number: int, _: object) -> None:
        self.stop_signal = number
        # The script may have created a separate process group, as `timeout` does.
        processes.signal_group(self.pid, number)

    def _reap_children(self, is_stop_requested: Callable[[], bool]) -> None:
        """Reap exited children, which include orphaned descendants of the script."""
        was_running = self.exit_code is None
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    break
                if pid == self.pid:
                    self.exit_code = os.waitstatus_to_exitcode(status)
        if not was_running or self.exit_code is None:
            return
        if self.exit_code == 0 and self.on_success and not self.is_signalled:
            self._has_late_children = self.on_success()
        elif self._deadline == math.inf:
            # A wrapper script dies of SIGTERM at once, while its child is still saving a
            # checkpoint. During a stop request, the runner enforces the grace period.
            was_interrupted = self.is_signalled or self.exit_code in _STOP_EXIT_CODES
            if not (was_interrupted and is_stop_requested()):
                self._deadline = time.monotonic() + _OUTPUT_GRACE_S

    def read_output(self) -> tuple[bytes, bytes]:
        """Copy the available standard output and standard error to the log, and return them."""
        # Standard error is read first and written last, so that a traceback follows the output
        # that was printed before it.
        stderr = self._read_available(self._stderr_fd)
        stdout = self._read_available(self._stdout_fd)
        write_all(1, stdout)
        write_all(2, stderr)
        if stderr:
            self.stderr_tail += self._redactor.redact_chunk(stderr)
            self.stderr_tail = self.stderr_tail[-_STDERR_TAIL_BYTES:]
        if stdout or stderr:
            self._output_tail = (self._output_tail + stdout + stderr)[-_OUTPUT_TAIL_BYTES:]
        return stdout, stderr

    def _read_available(self, descriptor: int) -> bytes:
        data = b""
        while descriptor in self._open_fds and len(data) < _CHUNK_BYTES:
            try:
                chunk = os.read(descriptor, _CHUNK_BYTES)
            except BlockingIOError:
                break
            except OSError:  # A pseudo-terminal reports end of file as EIO.
                chunk = b""
            if not chunk:
                self._open_fds.remove(descriptor)
            data += chunk
        return data


def _open_terminal() -> tuple[int, int]:
    """Return the read and write ends of a pseudo-terminal that does not translate newlines.

    C, Perl, awk and most other runtimes buffer their output unless it goes to a terminal.
    """
    try:
        parent_fd, child_fd = os.openpty()
    except OSError:  # A container may lack /dev/pts.
        return os.pipe()
    attributes = termios.tcgetattr(child_fd)
    attributes[1] &= ~termios.OPOST
    termios.tcsetattr(child_fd, termios.TCSANOW, attributes)
    return parent_fd, child_fd
