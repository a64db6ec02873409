"""Runs fsync and checkpoint deletion on a thread, so that a slow disk never blocks the trials."""

import logging
import os
import threading

from tunecli.store import checkpoints, file_tree
from tunecli.store.directory_guard import DirectoryGuard
from tunecli.store.paths import sync_descriptor

_logger = logging.getLogger(__name__)

#: A power cut loses at most this many seconds of the journal. A killed process loses nothing.
SYNC_INTERVAL_S = 1.0


class CheckpointSyncThread:
    """Deletes a checkpoint only after the journal and the newer checkpoints are synced to disk.

    `journal_fd` is the open journal. Nothing is deleted once `guard` finds the directory lost.
    """

    def __init__(self, journal_fd: int, guard: DirectoryGuard) -> None:
        self._guard = guard
        self._journal_fd = journal_fd
        #: Protects `_pending_syncs` and `_pending_deletions`.
        self._queue_lock = threading.Lock()
        #: Held for the duration of `_sync_and_delete`.
        self._work_lock = threading.Lock()
        self._wakeup = threading.Event()
        self._is_closing = False
        self._pending_syncs: dict[str, None] = {}
        self._pending_deletions: list[str] = []
        self._synced_journal_size = 0
        self._error: OSError | None = None
        self._thread = threading.Thread(target=self._run_loop, name="checkpoint-sync", daemon=True)
        self._thread.start()

    def schedule_sync(self, checkpoint_path: str) -> None:
        """Sync `checkpoint_path` to disk before any deletion that is scheduled later."""
        with self._queue_lock:
            self._pending_syncs[checkpoint_path] = None

    def schedule_deletion(self, checkpoint_path: str) -> None:
        """Delete `checkpoint_path` after the next sync, which starts immediately."""
        with self._queue_lock:
            self._pending_syncs.pop(checkpoint_path, None)
            self._pending_deletions.append(checkpoint_path)
        self._wakeup.set()

    def wait_for_deletions(self) -> None:
        """Block until every scheduled deletion is complete."""
        with self._work_lock:
            if self._pending_deletions:
                self._sync_and_delete()

    def raise_if_failed(self) -> None:
        """Raise the `OSError` that ended the thread, if there was one."""
        if self._error:
            raise self._error

    def close(self) -> None:
        """Stop the thread, and complete the scheduled work."""
        self._is_closing = True
        self._wakeup.set()
        self._thread.join()
        self.raise_if_failed()
        self._sync_and_delete()

    def _run_loop(self) -> None:
        try:
            while not self._is_closing:
                self._wakeup.wait(SYNC_INTERVAL_S)
                self._wakeup.clear()
                with self._work_lock:
                    self._sync_and_delete()
        except OSError as error:
            _logger.debug("the checkpoint sync thread failed: %s", error)
            self._error = error

    def _sync_and_delete(self) -> None:
        with self._queue_lock:
            paths_to_delete = self._pending_deletions
            self._pending_deletions = []
            paths_to_sync = list(self._pending_syncs)
            self._pending_syncs.clear()
        if not paths_to_delete:
            # A trial's older checkpoints are only fallbacks, and the kernel syncs them soon.
            newest_by_trial = {os.path.dirname(path): path for path in paths_to_sync}
            paths_to_sync = list(newest_by_trial.values())
        for path in paths_to_sync:
            checkpoints.sync_checkpoint(path)
        journal_size = os.fstat(self._journal_fd).st_size
        if journal_size != self._synced_journal_size:
            sync_descriptor(self._journal_fd)
            self._synced_journal_size = journal_size
        for path in paths_to_delete:
            if not self._guard.is_lost():  # Otherwise the path may be another run's checkpoint.
                file_tree.remove_tree(path)
