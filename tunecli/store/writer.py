"""The runner's write access to an experiment directory: the journal, and the files it implies."""

import logging
import os
import time
from collections.abc import Callable, Sequence

from tunecli.model import events, file_names
from tunecli.model.trial import Cause, Trial
from tunecli.store import file_tree, journal, locks, paths
from tunecli.store.checkpoint_sync import CheckpointSyncThread
from tunecli.store.derived_files import DerivedFiles
from tunecli.store.directory_guard import DirectoryGuard
from tunecli.store.pickles import PickleStore

_logger = logging.getLogger(__name__)


class _WriteFailureLatch:
    """Rejects every write after one has failed: a record after a partial line would be damaged."""

    _failure: OSError | None = None

    def __enter__(self) -> None:
        if self._failure:
            raise self._failure

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            self._failure = error


class ExperimentWriter:
    """Locks the experiment directory `path` until `close`, and records events in it.

    Call `recover_state` before `record_events`, for a new experiment too.
    """

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self.pickle_store = PickleStore(self.path)
        self._journal_fd = locks.lock_journal(self.path)
        self.guard = DirectoryGuard(self.path)
        #: The descriptor of a lock that the parent processes of trials hold too.
        self.trials_lock = locks.lock_trials(self.path)
        self._sync_thread = CheckpointSyncThread(self._journal_fd, self.guard)
        self._trials: Sequence[Trial] = ()
        self._is_closed = False
        self._failure_latch = _WriteFailureLatch()
        self._derived_files = DerivedFiles(self.path, self._trials, self.pickle_store.load_object)
        self._journal_length = 0
        #: Warnings that the runner has not shown to the user yet.
        self.notes: list[str] = []

    @property
    def flush_deadline(self) -> float | None:
        """The time by which `flush` must be called, or None if nothing is buffered."""
        return self._derived_files.flush_deadline

    def get_trial_directory(self, trial: Trial) -> str:
        """Return the absolute path of the directory of `trial`."""
        return f"{self.path}/{trial.directory_name}"

    def recover_state(
        self, apply_event: Callable[[events.Event], None], trials: Sequence[Trial]
    ) -> None:
        """Replay the journal into `apply_event`, then repair the files that disagree with it.

        `trials` is the list that `apply_event` fills. The writer keeps a reference to it.
        """
        self._trials = trials
        self._derived_files = DerivedFiles(self.path, trials, self.pickle_store.load_object)
        expected_sizes: dict[int, tuple[int, ...]] = {}
        discarded_names: dict[int, set[str]] = {}

        def replay_event(event: events.Event) -> None:
            if type(event) is events.Sealed:
                expected_sizes[event.trial] = event.sizes
            elif type(event) is events.Discarded:
                discarded_names.setdefault(event.trial, set()).add(event.checkpoint)
            elif type(event) is events.Requeued:
                expected_sizes.pop(event.trial, None)
            apply_event(event)

        self._journal_length = journal.replay_journal(
            self.path, replay_event, load_object=self.pickle_store.load_object
        )
        if self._journal_length < os.fstat(self._journal_fd).st_size:
            _logger.debug("truncating an incomplete record at byte %d", self._journal_length)
            os.ftruncate(self._journal_fd, self._journal_length)
        self._quarantine_unknown_trials()
        self._delete_discarded_checkpoints(discarded_names)
        self._rebuild_incomplete_trials(expected_sizes)

    def replace_trials(self, trials: Sequence[Trial]) -> None:
        """Use the live list `trials` of a state into which the journal was replayed again."""
        self._trials = trials
        self._derived_files.replace_trials(trials)

    def record_events(self, batch: Sequence[events.Event]) -> None:
        """Append `batch` to the journal, and prepare the directory for the commands it causes."""
        self.guard.raise_if_lost()
        with self._failure_latch:
            offset = self._journal_length
            self._append_to_journal(batch)
            trial_events = [event for event in batch if isinstance(event, events.TrialEvent)]
            self.notes += self._derived_files.apply_events(trial_events, offset)
            self._update_checkpoints(trial_events)

    def flush(self) -> None:
        """Write the buffered results to the trials' files."""
        self.guard.raise_if_lost()
        self._sync_thread.raise_if_failed()
        with self._failure_latch:
            self._append_to_journal(self._derived_files.flush(time.time()))

    def close(self) -> None:
        """Flush and sync everything, and release the locks. A second call does nothing."""
        if self._is_closed:
            return
        self._is_closed = True
        try:
            try:
                self.flush()
                self.notes += self._derived_files.close()
            finally:
                self._sync_thread.close()
        finally:
            if not self.guard.is_lost():
                locks.release_host(self.path)
            os.close(self.trials_lock)
            os.close(self._journal_fd)

    def _get_checkpoint_path(self, index: int, name: str) -> str:
        return f"{self.get_trial_directory(self._trials[index])}/{name}"

    def _append_to_journal(self, batch: Sequence[events.Event]) -> None:
        data = journal.encode_events(batch, self.pickle_store.put_object)
        self._journal_length += len(data)
        paths.write_all(self._journal_fd, data)

    def _update_checkpoints(self, batch: Sequence[events.TrialEvent]) -> None:
        """Sync, delete and quarantine checkpoints as `batch` requires."""
        discarded_paths: list[str] = []
        # By trial that may have unjournaled checkpoints: the names of its damaged ones.
        trials_to_clean: dict[int, Sequence[str]] = {}
        for event in batch:
            if type(event) is events.Reported or type(event) is events.Saved:
                if event.checkpoint:
                    path = self._get_checkpoint_path(event.trial, event.checkpoint.name)
                    self._sync_thread.schedule_sync(path)
            elif type(event) is events.Discarded:
                discarded_paths.append(self._get_checkpoint_path(event.trial, event.checkpoint))
            elif type(event) is events.Restored:
                trials_to_clean[event.trial] = event.damaged
            elif type(event) in (events.Failed, events.Requeued) or (
                type(event) is events.Finished and event.cause in (Cause.BUDGET, Cause.USER)
            ):
                trials_to_clean.setdefault(event.trial, ())
        # Deletions come last, so that the sync of every newer checkpoint is already scheduled.
        for path in discarded_paths:
            self._sync_thread.schedule_deletion(path)
        for index, damaged_names in trials_to_clean.items():
            self._remove_unknown_checkpoints(self._trials[index], damaged_names)

    def _quarantine_unknown_trials(self) -> None:
        """Quarantine trial directories whose `Created` record was lost, as in a power cut."""
        known_names = {trial.directory_name for trial in self._trials}
        for name in set(os.listdir(self.path)) - known_names:
            if os.path.exists(f"{self.path}/{name}/{file_names.PARAMS}"):
                _logger.debug("quarantining %s: the journal has no such trial", name)
                paths.quarantine_entry(self.path, name)

    def _delete_discarded_checkpoints(self, discarded_names: dict[int, set[str]]) -> None:
        """Complete the deletions of an earlier runner. `discarded_names` is by trial index."""
        for index, names in discarded_names.items():
            for name in names - self._trials[index].checkpoints.keys():
                path = self._get_checkpoint_path(index, name)
                if os.path.exists(path):
                    self._sync_thread.schedule_deletion(path)

    def _rebuild_incomplete_trials(self, expected_sizes: dict[int, tuple[int, ...]]) -> None:
        """Rebuild the files of each trial that lacks, or does not match, its `expected_sizes`."""
        indices = set()
        for trial in self._trials:
            sizes = expected_sizes.get(trial.index)
            if sizes is None or not self._derived_files.has_expected_sizes(trial, sizes):
                indices.add(trial.index)
        if indices:
            self._derived_files.rebuild_trials(indices)
            for index in indices:
                self._remove_unknown_checkpoints(self._trials[index])
            self.flush()

    def _remove_unknown_checkpoints(self, trial: Trial, damaged_names: Sequence[str] = ()) -> None:
        """Delete the partial checkpoints of `trial`; quarantine damaged and unjournaled ones."""
        directory = self.get_trial_directory(trial)
        if not _find_unknown_checkpoints(directory, trial):
            return
        self._sync_thread.wait_for_deletions()
        for name in _find_unknown_checkpoints(directory, trial):
            path = f"{directory}/{name}"
            if name.startswith(file_names.PARTIAL_PREFIX):
                file_tree.remove_tree(path)
            elif name in damaged_names or os.path.exists(
                f"{path}/{file_names.CHECKPOINT_METADATA}"
            ):
                _logger.debug("quarantining the damaged or unjournaled checkpoint %s", path)
                paths.quarantine_entry(directory, name)


def _find_unknown_checkpoints(directory: str, trial: Trial) -> list[str]:
    """Return the checkpoint-like names in `directory` that are not checkpoints of `trial`."""
    if not os.path.isdir(directory):
        return []
    names = []
    for name in os.listdir(directory):
        if name in trial.checkpoints:
            continue
        is_partial = name.startswith(f"{file_names.PARTIAL_PREFIX}checkpoint")
        if is_partial or file_names.CHECKPOINT_DIRECTORY_PATTERN.fullmatch(name):
            names.append(name)
    return names
