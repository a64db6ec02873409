"""Committing a script's saves as the trial's checkpoints, and returning to one of them."""

import os
from contextlib import suppress

from tunecli.model.commands import TrialDirective
from tunecli.store import file_tree
from tunecli.worker.scripts.checkpoint_files import (
    is_log_file,
    list_files,
    remove_file,
    restore_files,
)
from tunecli.worker.scripts.save_tracker import SaveTracker
from tunecli.worker.session import CheckpointWriter, Session, StartPoint


def restore_start_point(session: Session, directory: str) -> StartPoint | None:
    """Put the checkpoint that the attempt of `session` continues from into `directory`."""
    start = session.find_start_point()
    if start is None:
        return None
    if os.path.dirname(start.directory) != session.assignment.trial_dir:
        file_tree.remove_tree(directory)  # Another trial's model replaces this one.
        os.makedirs(directory)
    restore_files(start.directory, directory)
    return start


class CheckpointRecorder:
    """Handles the saves of one attempt.

    Args:
        session: The attempt.
        directory: The script's `{checkpoint_dir}`.
        is_recording: Whether saves become checkpoints. If not, only the save at the trial's full
            length is copied, in case the script trains further.
    """

    def __init__(self, session: Session, directory: str, is_recording: bool) -> None:
        self.tracker = SaveTracker(directory)
        self._session = session
        self._directory = directory
        self._is_recording = is_recording
        #: An uncommitted checkpoint of the result that is not yet published.
        self._open_checkpoint: str | None = None
        #: The checkpoint of the latest published result, committed or not.
        self._last_checkpoint: str | None = None
        self._has_observed_overrun = False
        if is_recording:
            self.tracker.start_copying()

    @property
    def can_roll_back(self) -> bool:
        """Whether `roll_back` can restore the files of the latest published result."""
        return self._last_checkpoint is not None

    @property
    def needs_polling(self) -> bool:
        """Whether `tracker.poll_directory` must be called."""
        return self.tracker.needs_polling and not self._has_observed_overrun

    def open_result(
        self, is_waiting: bool, is_saved: bool | None, wait: bool
    ) -> TrialDirective | None:
        """Commit the previous result's checkpoint, and prepare that of the next result.

        `is_waiting` and `is_saved` are as in `SaveTracker.observe_result`. With `wait`, a commit
        waits for a directive, which is returned.
        """
        self._discard_open_checkpoint()
        previous_checkpoint, self._open_checkpoint = self.tracker.observe_result(
            is_waiting, is_saved
        )
        return self._commit_checkpoint(previous_checkpoint, wait)

    def take_checkpoint_writer(self) -> CheckpointWriter | None:
        """Return the writer of the open result's checkpoint, if it has one."""
        checkpoint = self._open_checkpoint
        self._open_checkpoint = None
        self._last_checkpoint = None
        if checkpoint is None:
            return None
        return lambda: (checkpoint, None)

    def on_result_published(self, has_checkpoint: bool) -> None:
        """Note that a result was published, and prepare a rollback if it was the last."""
        if has_checkpoint:
            self._last_checkpoint = self._session.last_checkpoint_directory
        if self._session.is_finishing:
            self.tracker.start_copying()
        self.tracker.on_script_released()

    def restart_tracking(self) -> None:
        """Forget the results so far, which were not iterations."""
        self._discard_open_checkpoint()
        self.tracker.remove_copies()
        self.tracker = SaveTracker(self._directory)
        if self._is_recording:
            self.tracker.start_copying()

    def on_overrun(self, is_waiting: bool, is_saved: bool | None) -> None:
        """Keep the last result's files, since the script may be training past its full length."""
        if self._has_observed_overrun:
            return
        self._has_observed_overrun = True
        if self._last_checkpoint is None:
            self.open_result(is_waiting, None if is_saved else is_saved, wait=False)

    def on_success(self, is_interrupted: bool) -> None:
        """Commit what the script saved after its last result. It has exited with status 0."""
        if self._is_recording and not self._has_observed_overrun:
            # A save on SIGTERM may be from the middle of the next iteration.
            self._commit_checkpoint(self.tracker.observe_exit(), False, is_interrupted)

    def roll_back(self) -> None:
        """Undo what the exited script saved after the latest published result, if that is known."""
        if self._last_checkpoint:
            restore_files(self._last_checkpoint, self._directory)

    def remove_superseded_files(self) -> None:
        """Delete the script's older saves, which retention governs as checkpoints."""
        for name in self.tracker.superseded_names:
            with suppress(FileNotFoundError):
                remove_file(self._directory, name)

    def remove_copied_files(self) -> None:
        """Delete the script's files that the last checkpoint has, so that retention frees them."""
        if not self._last_checkpoint:
            return
        copied_files = list_files(self._last_checkpoint)
        for name, state in list_files(self._directory).items():
            if copied_files.get(name) == state and not is_log_file(name):
                remove_file(self._directory, name)

    def remove_temporary_files(self) -> None:
        """Delete the copies that were not committed."""
        self._discard_open_checkpoint()
        if self._last_checkpoint and not self._is_recording:
            file_tree.remove_tree(self._last_checkpoint)
        self.tracker.remove_copies()

    def _commit_checkpoint(
        self, checkpoint: str | None, wait: bool, is_uncertain: bool = False
    ) -> TrialDirective | None:
        if checkpoint is None:
            return None
        if not self._is_recording:
            self._last_checkpoint = checkpoint
            return None
        if not self._session.result_count:
            file_tree.remove_tree(checkpoint)
            return None
        directive = self._session.save_checkpoint(lambda: (checkpoint, None), is_uncertain, wait)
        self._last_checkpoint = self._session.last_checkpoint_directory
        return directive

    def _discard_open_checkpoint(self) -> None:
        if self._open_checkpoint:
            file_tree.remove_tree(self._open_checkpoint)
            self._open_checkpoint = None
