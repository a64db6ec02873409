"""Derives from the local journal which trials and checkpoints still have to be uploaded."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from tunecli.model import events, file_names
from tunecli.model.state import ExperimentState
from tunecli.model.trial import Trial
from tunecli.store import file_tree, journal, journal_filters
from tunecli.store.remote.stored_checkpoints import has_all_files


class PendingUploads:
    """Follows the journal in `directory`. A checkpoint's key is its path `trial/checkpoint`."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self.state = ExperimentState()
        #: The number of bytes of the journal that were read.
        self.journal_length = 0
        #: The indices of the trials that had an event since `clear`.
        self.changed_trials: set[int] = set()
        #: The keys of the checkpoints that were recorded since `clear`, retained or not.
        self.recorded_checkpoints: set[str] = set()
        self.trials_by_directory: dict[str, Trial] = {}
        #: By trial directory: the name of every checkpoint that the journal ever recorded.
        self._all_checkpoint_names: defaultdict[str, set[str]] = defaultdict(set)
        #: By checkpoint key: its staged directory, or None if its files were incomplete.
        self._staged_paths: dict[str, str | None] = {}

    def read_new_events(self) -> None:
        """Apply the events that were journaled since the previous call."""
        self.journal_length = journal.replay_journal(
            self._directory,
            self._apply_event,
            line_filter=journal_filters.skip_results,
            start_offset=self.journal_length,
        )

    def restart_at(self, offset: int) -> None:
        """Make exactly the events after byte `offset` of the journal pending."""
        self.read_new_events()
        self.clear()
        journal.replay_journal(
            self._directory,
            self._mark_pending,
            line_filter=journal_filters.skip_results,
            start_offset=offset,
        )

    def clear(self) -> None:
        """Mark every event that was read as uploaded."""
        self.changed_trials.clear()
        self.recorded_checkpoints.clear()

    def find_trial_end_offsets(self, start_offset: int) -> Iterator[tuple[int, int]]:
        """Return (offset, trial index) for each record from `start_offset` that may end a trial."""
        return journal.find_trial_end_offsets(self._directory, start_offset, self.journal_length)

    def is_retained(self, checkpoint_key: str) -> bool:
        """Return whether the journal has recorded `checkpoint_key`, and not discarded it."""
        directory_name, _, name = checkpoint_key.partition("/")
        trial = self.trials_by_directory.get(directory_name)
        return trial is not None and name in trial.checkpoints

    def was_recorded(self, checkpoint_key: str) -> bool:
        """Return whether the journal has ever recorded `checkpoint_key`."""
        directory_name, _, name = checkpoint_key.partition("/")
        return name in self._all_checkpoint_names.get(directory_name, ())

    def is_checkpoint(self, trial: Trial, name: str) -> bool:
        """Return whether the entry `name` of `trial` is a checkpoint, even a partly deleted one."""
        if not file_names.CHECKPOINT_DIRECTORY_PATTERN.fullmatch(name):
            return False
        key = f"{trial.directory_name}/{name}"
        metadata_path = f"{self._directory}/{key}/{file_names.CHECKPOINT_METADATA}"
        return self.was_recorded(key) or os.path.exists(metadata_path)

    def stage_checkpoints(self, staging_directory: str) -> dict[str, str]:
        """Read the new events, and return the directory to upload for each pending checkpoint key.

        Those are hard-linked copies in `staging_directory`, which retention cannot delete. An
        incomplete checkpoint is omitted. Either it was just discarded, so the journal is read again
        for its successor, or only its metadata is local, which must not replace the stored files.
        """
        self._staged_paths = {}
        while True:
            self.read_new_events()
            pending_keys = set(filter(self.is_retained, self.recorded_checkpoints))
            new_paths = {
                key: self._stage_checkpoint(key, staging_directory)
                for key in pending_keys - self._staged_paths.keys()
            }
            self._staged_paths |= new_paths
            if all(new_paths.values()):
                return {
                    key: path
                    for key, path in self._staged_paths.items()
                    if path and key in pending_keys
                }

    def _stage_checkpoint(self, checkpoint_key: str, staging_directory: str) -> str | None:
        path = f"{self._directory}/{checkpoint_key}"
        # Without hard links the upload races with retention, and may have to be retried.
        with suppress(OSError):
            path = _create_hard_linked_copy(path, tempfile.mkdtemp(dir=staging_directory))
        return path if has_all_files(path) else None

    def _apply_event(self, event: events.Event) -> None:
        self.state.apply_event(event)
        if isinstance(event, events.Created):
            self.trials_by_directory[event.folder] = self.state.trials[event.trial]
        self._mark_pending(event)

    def _mark_pending(self, event: events.Event) -> None:
        if not isinstance(event, events.TrialEvent) or event.trial >= len(self.state.trials):
            return
        self.changed_trials.add(event.trial)
        if isinstance(event, events.Reported | events.Saved) and event.checkpoint:
            directory_name = self.state.trials[event.trial].directory_name
            key = f"{directory_name}/{event.checkpoint.name}"
            self._all_checkpoint_names[directory_name].add(event.checkpoint.name)
            self.recorded_checkpoints.add(key)
            self._staged_paths.pop(key, None)  # A checkpoint's name can be reused.


def _create_hard_linked_copy(source: str, destination: str) -> str:
    """Fill `destination` and return it; return `source` if a link works only from there."""
    for entry in file_tree.walk_self_contained(source):
        source_path = os.path.join(source, entry.relative_path)
        path = os.path.join(destination, entry.relative_path)
        if entry.kind == "directory":
            os.mkdir(path)
        elif entry.kind == "file":
            os.link(os.path.realpath(source_path), path)
        elif file_tree.is_within(os.path.realpath(source_path), os.path.realpath(source)):
            os.symlink(entry.link_target, path)
        else:
            return source
    return destination
