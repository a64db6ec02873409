"""The logs of trials that have secrets: the runner reads their output from pipes and redacts it."""

import os
import selectors
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tunecli.store.logs import open_logs
from tunecli.store.paths import write_all
from tunecli.worker.protocol import Job
from tunecli.worker.redaction import Redactor

#: More than a pipe's capacity, so that one read empties it.
_CHUNK_BYTES = 1 << 20


class _LogPipe:
    """Copies what is written to `write_fd` to the file `log_fd`, redacted."""

    def __init__(self, job: Job, log_fd: int, selector: selectors.BaseSelector) -> None:
        self._redactor = Redactor(job)
        self._log_fd = log_fd
        self._selector = selector
        self._read_fd, self.write_fd = os.pipe()
        self.is_open = True
        os.set_blocking(self._read_fd, False)
        selector.register(self._read_fd, selectors.EVENT_READ, self.copy_output)

    def copy_output(self) -> None:
        """Copy the available output to the log, and close the pipe at its end."""
        if not self.is_open:
            return
        try:
            chunk = os.read(self._read_fd, _CHUNK_BYTES)
            if chunk:
                write_all(self._log_fd, self._redactor.redact_chunk(chunk))
                return
        except BlockingIOError:
            return
        except OSError:  # The log cannot be written. Closing the pipe fails the trial's next write.
            pass
        self.close()

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        self._selector.unregister(self._read_fd)
        with suppress(OSError):
            write_all(self._log_fd, self._redactor.redact_chunk(b"", is_last=True))
        os.close(self._read_fd)
        os.close(self._log_fd)


class RedactedLogs:
    """The log pipes of one worker of `job`, which `selector` serves.

    A reused worker may still write to the pipes of its previous trial.
    """

    def __init__(self, job: Job, selector: selectors.BaseSelector) -> None:
        self._job = job
        self._selector = selector
        self._pipes: list[_LogPipe] = []

    @contextmanager
    def open_pipes(self, trial_directory: str) -> Iterator[list[int]]:
        """Yield the write end of a pipe to each log in `trial_directory`, and then close them."""
        log_fds = open_logs(trial_directory, self._job.log_files)
        new_pipes = [_LogPipe(self._job, log_fd, self._selector) for log_fd in log_fds]
        self._pipes = [pipe for pipe in self._pipes if pipe.is_open] + new_pipes
        yield [pipe.write_fd for pipe in new_pipes]
        for pipe in new_pipes:
            os.close(pipe.write_fd)

    def drain_pipes(self) -> None:
        """Copy the output that has been written so far to the logs."""
        for pipe in self._pipes:
            pipe.copy_output()

    def close(self) -> None:
        """Copy the remaining output, and close the pipes and the logs."""
        for pipe in self._pipes:
            pipe.copy_output()
            pipe.close()
