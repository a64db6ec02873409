"""Keeps an experiment's copy in object storage up to date, and resumable after every write.

Each round uploads the data that the journal's new records depend on, then those records, and only
then deletes what they discard. After a failure, the next round starts by listing the storage.
"""

import logging
import os
import shlex
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain

from tunecli.model import file_names
from tunecli.model.errors import RunnerError
from tunecli.model.trial import Status, Trial
from tunecli.store import file_tree
from tunecli.store.directory_guard import DirectoryGuard
from tunecli.store.logs import get_log_names
from tunecli.store.manifest import read_manifest
from tunecli.store.remote import stored_checkpoints
from tunecli.store.remote.changed_files import FileUpload, FileUploadTracker
from tunecli.store.remote.filesystem import RemoteDirectory, StorageError, run_in_parallel
from tunecli.store.remote.journal import RemoteJournal
from tunecli.store.remote.layout import find_remote_directory
from tunecli.store.remote.location import LOCATION_FILE, RemoteLocation, write_remote_location
from tunecli.store.remote.pending_uploads import PendingUploads

_logger = logging.getLogger(__name__)

_STAGING_PREFIX = f"{file_names.PARTIAL_PREFIX}upload_"
_MAX_OWNERSHIP_ATTEMPTS = 20
#: Top-level entries that have a step of their own in a round, or are never uploaded.
_SPECIAL_NAMES = (
    file_names.CODE,
    file_names.MANIFEST,
    file_names.OBJECTS,
    file_names.JOURNAL,
    file_names.TRIALS_LOCK,
    file_names.HOST_LOCK,
    LOCATION_FILE,
)


class ConcurrentWriterError(RunnerError):
    """Another runner owns the remote copy, or has advanced it beyond the local journal."""


class ExperimentUploader:
    """Uploads the experiment in `directory` to the `upload_dir` of its manifest.

    It reads only `directory`, so it can run on any thread. `warn` receives messages for the user.
    With `nodes_upload_checkpoints`, cluster nodes store checkpoints before those are journaled.
    """

    def __init__(
        self,
        directory: str,
        warn: Callable[[str], None] = lambda message: None,
        nodes_upload_checkpoints: bool = False,
    ) -> None:
        self._directory = directory
        self._guard = DirectoryGuard(directory)
        self._nodes_upload_checkpoints = nodes_upload_checkpoints
        manifest = read_manifest(directory)
        self._upload_dir: str = manifest.spec["upload_dir"]
        self._has_resume_args = bool(manifest.spec.get("resume_args"))
        self._created = manifest.created
        self._runner_id = os.urandom(8).hex()
        self._pending = PendingUploads(directory)
        log_names = get_log_names(manifest.spec.get("log_to_file"))
        self._file_tracker = FileUploadTracker(directory, log_names, warn)
        self._remote: RemoteDirectory
        #: None before ownership is acquired and after a failed round.
        self._journal: RemoteJournal | None = None
        #: The number of the last segment that this runner wrote.
        self._last_written_segment: int | None = None
        #: The number of the last segment that it failed to write, and may have left truncated.
        self._last_failed_segment = -1
        #: By trial directory: the keys of the checkpoints that may be in the storage.
        self._stored_checkpoints: defaultdict[str, set[str]] = defaultdict(set)
        #: The trial directories in which some of those checkpoints may have to be deleted.
        self._directories_to_prune: set[str] = set()
        #: The indices of the unfinished trials whose files may have changed.
        self._active_trials: set[int] = set()
        for name in os.listdir(directory):
            if name.startswith(_STAGING_PREFIX):
                file_tree.remove_tree(f"{directory}/{name}")

    def acquire_ownership(self) -> str:
        """Become the only runner that may write to the remote copy, and return its URL.

        Raises `ConcurrentWriterError` if another runner has taken over or advanced the copy.
        """
        self._journal = None
        for _ in range(_MAX_OWNERSHIP_ATTEMPTS):
            journal = self._open_remote_journal()
            with suppress(FileExistsError):  # Another runner won the race, so list the copy again.
                self._write_segment(journal, journal.last_header.end)
                break
        else:
            raise StorageError(f"{self._remote.url}: another process keeps writing there")
        _logger.debug("acquired %s at segment %d", self._remote.url, journal.last_segment_number)
        self._guard.raise_if_lost()
        write_remote_location(self._directory, RemoteLocation(self._upload_dir, self._remote.url))
        self._reconcile_remote_state(journal)
        self._journal = journal
        return self._remote.url

    def is_complete(self) -> bool:
        """Return whether an earlier runner completed its final round."""
        uploaded_length = self._open_remote_journal().last_header.end
        local_length = os.path.getsize(f"{self._directory}/{file_names.JOURNAL}")
        if uploaded_length != local_length:
            return False
        return self._remote.list_files().get(file_names.JOURNAL) == local_length

    def upload_changes(self, include_running_files: bool = True, is_final: bool = False) -> None:
        """Run one round, acquiring ownership first if necessary.

        With `include_running_files`, the files of unfinished trials are uploaded too. `is_final`
        means that no trial is running. After a `StorageError`, the call can be repeated.
        """
        self._guard.raise_if_lost()
        if not (self._journal and self._journal.is_unchanged()):
            self.acquire_ownership()
        journal = self._journal
        assert journal
        self._journal = None
        self._guard.raise_if_lost()
        try:
            with tempfile.TemporaryDirectory(
                prefix=_STAGING_PREFIX, dir=self._directory
            ) as staging_directory:
                self._run_round(journal, staging_directory, include_running_files, is_final)
            if is_final:
                self._upload_remaining_files()
                journal.upload_full_copy(self._directory)
        except FileExistsError:
            self.acquire_ownership()  # Raises a more precise error if another runner is the cause.
            raise StorageError(f"{self._remote.url} changed during an upload") from None
        except OSError as error:
            self._guard.raise_if_lost()
            raise StorageError(f"{self._remote.url}: {error}") from None
        self._journal = journal

    def _open_remote_journal(self) -> RemoteJournal:
        """Set `_remote` and return its journal, or raise `ConcurrentWriterError`."""
        self._remote, journal = find_remote_directory(
            self._directory, self._upload_dir, self._created
        )
        self._guard.raise_if_lost()
        if self._has_lost_ownership(journal):
            raise self._build_conflict_error("another runner has taken over")
        if not journal.is_prefix_of_local(self._directory):
            raise self._build_conflict_error("another runner has continued")
        return journal

    def _has_lost_ownership(self, journal: RemoteJournal) -> bool:
        """Return whether another runner wrote a segment after the last one of this runner."""
        last_number = journal.last_segment_number
        if self._last_written_segment is None or last_number <= self._last_written_segment:
            return False
        if journal.last_header.runner != self._runner_id:
            return True
        return journal.has_incomplete_last_segment and last_number > self._last_failed_segment

    def _build_conflict_error(self, cause: str) -> ConcurrentWriterError:
        url = self._remote.url
        return ConcurrentWriterError(
            f"{cause} {url}, so {self._directory} is no longer uploaded there.\n"
            f"Resume from that copy with: tunecli resume {shlex.quote(url)}\n"
            f"Or from this one with: tunecli resume {shlex.quote(self._directory)} "
            "--set upload_dir=ANOTHER_URL"
        )

    def _reconcile_remote_state(self, journal: RemoteJournal) -> None:
        """List the storage, and make everything that it lacks pending."""
        pending = self._pending
        stored_sizes = self._remote.list_files()
        pending.restart_at(journal.last_header.end)
        self._file_tracker.forget_missing_files(stored_sizes)
        stored_keys = stored_checkpoints.find_checkpoints(stored_sizes)
        if self._nodes_upload_checkpoints:
            # A node's checkpoint may still be journaled, so an unknown one must not be pruned yet.
            stored_keys = set(filter(pending.was_recorded, stored_keys))
        self._mark_stored(stored_keys)
        for trial in pending.state.trials:
            for name in trial.checkpoints:
                key = f"{trial.directory_name}/{name}"
                if f"{key}/{file_names.CHECKPOINT_METADATA}" not in stored_sizes:
                    pending.recorded_checkpoints.add(key)
            if not trial.ended or f"{trial.directory_name}/{file_names.PARAMS}" not in stored_sizes:
                pending.changed_trials.add(trial.index)

    def _mark_stored(self, checkpoint_keys: Iterable[str]) -> None:
        for key in checkpoint_keys:
            directory_name = key.partition("/")[0]
            self._stored_checkpoints[directory_name].add(key)
            self._directories_to_prune.add(directory_name)

    def _run_round(
        self,
        journal: RemoteJournal,
        staging_directory: str,
        include_running_files: bool,
        is_final: bool,
    ) -> None:
        pending = self._pending
        # Running trials' files are copied before the journal is read, and uploaded after it, so
        # that a script's saved state is never ahead of its results.
        running_files: list[FileUpload] = []
        incomplete_groups: set[str] = set()
        if include_running_files:
            running_files = self._find_running_files()
            if not is_final:
                running_files, incomplete_groups = self._stage_files(
                    running_files, staging_directory
                )
        staged_checkpoints = pending.stage_checkpoints(staging_directory)
        self._guard.raise_if_lost()
        changed_trials = [pending.state.trials[index] for index in pending.changed_trials]
        self._active_trials |= pending.changed_trials
        ended_trials = [trial for trial in changed_trials if trial.ended]
        ended_files = {trial.index: self._find_trial_files(trial) for trial in ended_trials}

        # The data that the new records depend on.
        self._upload_experiment_files()
        self._upload_ended_trials(journal, ended_files)
        run_in_parallel(partial(self._upload_checkpoint, journal), staged_checkpoints.items())
        if self._nodes_upload_checkpoints:
            self._mark_stored(pending.recorded_checkpoints)
        else:
            self._mark_stored(staged_checkpoints)

        # The records, which commit the round.
        self._upload_journal(journal, pending.journal_length)
        pending.clear()

        ended_groups = {trial.directory_name for trial in ended_trials}
        running_files = [upload for upload in running_files if upload.group not in ended_groups]
        self._guard.raise_if_lost()
        self._upload_files(running_files)

        # A trial's removed file is deleted only after every file that may replace it is uploaded.
        uploaded_groups = {upload.group for upload in chain(running_files, *ended_files.values())}
        delete_removed_files = partial(self._file_tracker.delete_removed_files, self._remote)
        run_in_parallel(delete_removed_files, uploaded_groups - incomplete_groups)
        changed_directories = {trial.directory_name for trial in changed_trials}
        self._delete_discarded_checkpoints(self._directories_to_prune | changed_directories)

    def _upload_files(self, uploads: Iterable[FileUpload]) -> None:
        run_in_parallel(partial(self._file_tracker.upload_file, self._remote), uploads)

    def _upload_experiment_files(self) -> None:
        """Upload the pickles and source snapshots, and then the manifest that refers to them."""
        find_changed_files = self._file_tracker.find_changed_files
        self._upload_files(
            find_changed_files(file_names.OBJECTS) + find_changed_files(file_names.CODE)
        )
        self._upload_files(find_changed_files("", skip=lambda name: name != file_names.MANIFEST))

    def _upload_ended_trials(
        self, journal: RemoteJournal, files_by_trial: dict[int, list[FileUpload]]
    ) -> None:
        """Upload `files_by_trial`, which holds the changed files of ended trials by index."""
        needs_upload = self._file_tracker.needs_upload
        uploads = list(chain.from_iterable(files_by_trial.values()))
        # By `params.json`, a download recognises the directory of a trial that its journal lacks.
        self._upload_files(
            upload for upload in uploads if upload.name == f"{upload.group}/{file_names.PARAMS}"
        )
        if self._has_resume_args:
            # A script's last saved state must follow its results, and precede its trial's end.
            for offset, index in self._pending.find_trial_end_offsets(journal.last_header.end):
                self._upload_journal(journal, offset)
                self._upload_files(filter(needs_upload, files_by_trial.get(index, ())))
        self._upload_files(filter(needs_upload, uploads))

    def _upload_checkpoint(self, journal: RemoteJournal, key_and_path: tuple[str, str]) -> None:
        key, path = key_and_path
        # During a long round another runner may take over, and its checkpoints must stay intact.
        if journal.has_newer_segment():
            raise FileExistsError
        may_exist = key in self._stored_checkpoints.get(key.partition("/")[0], ())
        stored_checkpoints.upload_checkpoint(path, self._remote / key, may_exist)

    def _upload_journal(self, journal: RemoteJournal, end_offset: int) -> None:
        """Upload the records before `end_offset` that `journal` lacks."""
        if end_offset <= journal.last_header.end:
            return
        # If the last segment was deleted, the data of this round may have been deleted too.
        if not journal.is_unchanged():
            raise FileExistsError
        self._write_segment(journal, end_offset)

    def _write_segment(self, journal: RemoteJournal, end_offset: int) -> None:
        self._guard.raise_if_lost()
        try:
            journal.append_segment(self._directory, end_offset, self._created, self._runner_id)
        except StorageError:
            self._last_failed_segment = journal.last_segment_number + 1
            raise
        self._last_written_segment = journal.last_segment_number

    def _upload_remaining_files(self) -> None:
        """Upload files that changed after their trial ended, and delete orphaned checkpoints."""
        stored_sizes = self._remote.list_files()
        uploads = []
        for trial in self._pending.state.trials:
            for upload in self._find_trial_files(trial):
                has_stored_size = stored_sizes.get(upload.name) == upload.version.size
                if self._file_tracker.was_uploaded(upload) or not has_stored_size:
                    uploads.append(upload)
        self._upload_files(uploads)
        self._mark_stored(stored_checkpoints.find_checkpoints(stored_sizes))
        self._delete_discarded_checkpoints(self._directories_to_prune)

    def _find_running_files(self) -> list[FileUpload]:
        """Return the changed files of unfinished trials, and those that belong to no trial."""
        self._pending.read_new_events()
        indices = self._active_trials | self._pending.changed_trials
        trials = [self._pending.state.trials[index] for index in indices]
        uploads = []
        for trial in trials:
            if not trial.ended:
                uploads += self._find_trial_files(trial)
        uploads += self._file_tracker.find_changed_files("", skip=self._is_uploaded_separately)
        changed_groups = {upload.group for upload in uploads}
        self._active_trials = {
            trial.index
            for trial in trials
            if trial.status is Status.RUNNING or trial.directory_name in changed_groups
        }
        return uploads

    def _stage_files(
        self, uploads: list[FileUpload], staging_directory: str
    ) -> tuple[list[FileUpload], set[str]]:
        """Copy those of `uploads` that are due into `staging_directory`.

        Returns the uploads of the copies, and the groups that have a file which is being written.
        """
        staged_uploads = []
        incomplete_groups = set()
        for number, upload in enumerate(filter(self._file_tracker.is_due, uploads)):
            staged_upload = self._file_tracker.stage_copy(upload, f"{staging_directory}/{number}")
            if staged_upload:
                staged_uploads.append(staged_upload)
            else:
                incomplete_groups.add(upload.group)
        return staged_uploads, incomplete_groups

    def _find_trial_files(self, trial: Trial) -> list[FileUpload]:
        """Return the changed files of `trial`, other than its checkpoints."""
        is_checkpoint = partial(self._pending.is_checkpoint, trial)
        return self._file_tracker.find_changed_files(trial.directory_name, skip=is_checkpoint)

    def _is_uploaded_separately(self, name: str) -> bool:
        """Return whether the top-level entry `name` is a trial directory or a special name."""
        return (
            name in self._pending.trials_by_directory
            or name in _SPECIAL_NAMES
            or os.path.exists(f"{self._directory}/{name}/{file_names.PARAMS}")
        )

    def _delete_discarded_checkpoints(self, directory_names: set[str]) -> None:
        """Delete the stored checkpoints in `directory_names` that the journal does not retain."""
        discarded_keys = set()
        for name in directory_names:
            for key in self._stored_checkpoints[name]:
                if not self._pending.is_retained(key):
                    discarded_keys.add(key)
        run_in_parallel(partial(stored_checkpoints.delete_checkpoint, self._remote), discarded_keys)
        for name in directory_names:
            self._stored_checkpoints[name] -= discarded_keys
        self._directories_to_prune.clear()
