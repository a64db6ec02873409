"""Detects that an experiment directory was deleted, moved or replaced during a run."""

import errno
import os

from tunecli.model import file_names
from tunecli.model.errors import RunnerError

_MISSING_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


class DirectoryLostError(RunnerError):
    """The path of an experiment directory no longer leads to the journal of this run."""

    #: The path of that directory.
    directory = ""


class DirectoryGuard:
    """Compares the journal in `directory` with the one that was there at construction.

    The runner keeps its journal open, so no other file can reuse that inode during the run.
    """

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._journal_path = os.path.join(directory, file_names.JOURNAL)
        self._journal_id = self._read_journal_id()
        self._is_lost = False

    def is_lost(self) -> bool:
        """Return whether the journal has changed identity. A True result is permanent."""
        if not self._is_lost and self._read_journal_id() != self._journal_id:
            self._is_lost = True
        return self._is_lost

    def raise_if_lost(self) -> None:
        """Raise `DirectoryLostError` if nothing more may be written to the directory."""
        if self.is_lost():
            error = DirectoryLostError(
                f"the experiment directory {self._directory}, or its {file_names.JOURNAL}, was "
                "deleted, moved or replaced during the run. The trials were stopped, and nothing "
                "more is written to that path.\n"
                "If it was moved, continue with: tunecli resume NEW_PATH"
            )
            error.directory = self._directory
            raise error

    def _read_journal_id(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self._journal_path)
        except OSError as error:
            if error.errno in _MISSING_ERRNOS:
                return None
            raise
        return status.st_dev, status.st_ino
