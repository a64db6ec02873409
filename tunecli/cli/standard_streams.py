"""Standard output and error for a command whose terminal or pipe can close at any time."""

import errno
import io
import signal
import sys
from collections.abc import Buffer
from typing import Any

from tunecli.worker.streams import open_missing_streams


class _OutputFile(io.FileIO):
    """A standard stream's descriptor, which discards output once its reader has disconnected."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        #: Whether to raise SystemExit at the first write that finds the reader disconnected.
        self.exits_on_disconnect = descriptor == 1
        self._is_disconnected = False
        self._exit_signals = dict.fromkeys(
            (errno.EPIPE, errno.ECONNRESET, errno.EBADF), signal.SIGPIPE
        )
        if self.isatty():  # On a regular file, EIO is a real failure.
            self._exit_signals[errno.EIO] = signal.SIGHUP

    def write(self, data: Buffer, /) -> int:
        try:
            if not self._is_disconnected:
                return super().write(data)
        except OSError as error:
            if error.errno in self._exit_signals:
                self._is_disconnected = True
                if self.exits_on_disconnect:
                    sys.exit(128 + self._exit_signals[error.errno])
            elif self.fileno() == 1:  # A failure of standard error cannot be reported anywhere.
                raise
        return memoryview(data).nbytes


def install_streams() -> None:
    """Replace `sys.stdout` and `sys.stderr` with streams that tolerate a closed reader.

    Writing to standard error never raises. Writing to a disconnected standard output exits with
    the status of SIGPIPE or SIGHUP, unless `ignore_stdout_disconnect` was called.
    """
    open_missing_streams()
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        original = getattr(sys, name)
        file = _OutputFile(descriptor)
        file.name = f"<{name}>"
        stream: Any = io.TextIOWrapper(
            io.BufferedWriter(file),
            original.encoding,
            "backslashreplace",
            line_buffering=original.line_buffering or original.write_through,
        )
        stream.mode = "w"
        setattr(sys, name, stream)


def ignore_stdout_disconnect() -> None:
    """Keep the command running, with its own exit status, if standard output loses its reader."""
    file = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    if isinstance(file, _OutputFile):
        file.exits_on_disconnect = False
