"""The node's side of one attempt: it sends the trial's events and files to the runner, in order."""

import errno
import os
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from tunecli.executors.cluster import checkpoint_upload, transfer
from tunecli.executors.cluster.arguments import CheckpointDownload, StartRequest
from tunecli.executors.cluster.changes import DirectoryChangeTracker
from tunecli.executors.cluster.outbox import Outbox
from tunecli.executors.cluster.serial_executor import SerialExecutor
from tunecli.executors.local import LocalExecutor
from tunecli.model import file_names
from tunecli.model.commands import (
    AttemptCommand,
    Exited,
    Failure,
    Kill,
    Note,
    StopRequest,
    TrialDirective,
    TrialMessage,
    WaitRequest,
)
from tunecli.model.decisions import Action
from tunecli.model.events import Reported, Saved
from tunecli.model.stopping import Threshold
from tunecli.schedulers.base import EVERY_RESULT
from tunecli.store import file_tree, paths

_SYNC_INTERVAL_S = 1.0
#: However large a trial's files are, syncing them takes about this fraction of the time at most.
_MAX_SYNC_TIME_FRACTION = 0.1
#: A machine that shuts down kills trials just before the actor. An exit by one of these signals is
#: reported after this delay, so that the runner then sees a lost node and not a failed trial.
_SHUTDOWN_DELAY_S = 2.0
_SHUTDOWN_EXIT_CODES = (-signal.SIGTERM, -signal.SIGKILL)


class AttemptHost(Protocol):
    """What an attempt uses of its `NodeActor`."""

    pool: LocalExecutor
    outbox: Outbox

    def run_on_pool_thread(self, task: Callable[[], object]) -> None:
        """Queue `task` for the only thread that may use `pool`."""

    def handle_trial_message(self, job_name: str, message: TrialMessage) -> None:
        """Route `message` to its attempt."""


class HostedAttempt:
    """Runs `request` in the pool of `host`. Call its methods on the pool's thread.

    Its messages reach the runner's listener `attempt_id`.
    """

    def __init__(self, attempt_id: int, request: StartRequest, host: AttemptHost) -> None:
        self.attempt_id = attempt_id
        self.request = request
        self._host = host
        self._send_message = partial(host.outbox.put_message, attempt_id)
        self._trial_index = request.assignment.trial
        self._trial_directory = request.assignment.trial_dir
        self._attempt_directory = os.path.dirname(self._trial_directory)
        self._serial_executor = SerialExecutor(host.outbox.close)
        self._change_tracker = DirectoryChangeTracker(
            self._trial_directory, self._is_excluded, request.job.log_files, transfer.RUNNER_FILES
        )
        self._next_sync_time = time.monotonic() + _SYNC_INTERVAL_S
        #: The directory of the checkpoint that the trial last inherited.
        self._source_checkpoint: str | None = None
        #: Replaces the failure of the attempt's exit.
        self._imposed_failure: Failure | None = None
        self._is_launched = False
        self._has_exited = False
        self._is_killed = False
        self._is_stop_requested = False
        self._is_wait_requested = False
        self._is_final_sync = False
        # A trial that checkpoints faster than the network transfers would fill the node's disk. So
        # it waits after each result, and continues when at most one checkpoint is unsent.
        capabilities = request.capabilities
        self._is_throttled = capabilities.can_checkpoint and capabilities.kind != "script"
        self._runner_thresholds = request.assignment.wait_at
        self._unsent_checkpoint_count = 0
        self._is_waiting_for_transfer = False

    def start(self) -> None:
        """Launch the trial, after downloading its checkpoint if necessary."""
        self._change_tracker.mark_as_sent()
        self._download_then_call(self.request.downloads, self._launch_trial)

    def handle_command(self, command: AttemptCommand) -> None:
        """Pass the runner's `command` to the trial."""
        if isinstance(command, TrialDirective):
            self._runner_thresholds = command.wait_at
            self._is_wait_requested = False
            command = replace(command, wait_at=self._get_trial_thresholds())
        elif isinstance(command, StopRequest):
            self._is_stop_requested = True
        elif isinstance(command, WaitRequest):
            self._is_wait_requested = True
        elif isinstance(command, Kill):
            self._is_killed = True
        if self._has_exited:
            return
        if self._is_launched:
            self._host.pool.send_command(self.request.job, command)
        elif isinstance(command, Kill):
            failure = Failure("killed", "killed before it started")
            attempt_number = self.request.assignment.attempt
            exited = Exited(self._trial_index, time.time(), attempt_number, failure)
            self._host.handle_trial_message(self.request.job.name, exited)

    def handle_exploit(
        self, directive: TrialDirective, downloads: list[CheckpointDownload]
    ) -> None:
        """Pass on `directive` once its source checkpoint is here, and delete the previous one."""
        assert directive.exploit
        _, point = directive.exploit
        path = os.path.join(self._attempt_directory, point.trial_directory_name, point.checkpoint)
        if self._source_checkpoint not in (None, path):
            transfer.remove_path(self._source_checkpoint)
        self._source_checkpoint = path
        self._download_then_call(downloads, partial(self.handle_command, directive))

    def kill_with_failure(self, failure: Failure) -> None:
        """Kill the trial, and report `failure` as the cause."""
        self._imposed_failure = failure
        self.handle_command(Kill(self._trial_index, force=True))

    def handle_trial_message(self, message: TrialMessage) -> None:
        """Send the trial's `message` to the runner, after the files that it depends on."""
        if isinstance(message, Exited):
            self._has_exited = True
            self._serial_executor.submit(partial(self._send_exit, message))
            return
        if isinstance(message, Reported | Saved) and message.checkpoint:
            self._unsent_checkpoint_count += 1
        if isinstance(message, Reported) and message.waiting and not self._needs_runner(message):
            message = replace(message, waiting=False)
            self._is_waiting_for_transfer = True
            self._continue_if_possible()
        if isinstance(message, Reported | Saved) and message.checkpoint:
            self._serial_executor.submit(partial(self._send_checkpoint, message))
        else:
            self._serial_executor.run_or_submit(partial(self._send_message, message))

    def sync_if_due(self, now: float) -> None:
        """Start sending the trial's changed files, if that is due at the monotonic time `now`."""
        if now >= self._next_sync_time and self._is_launched and not self._has_exited:
            self._next_sync_time = float("inf")
            self._serial_executor.submit(self._sync_files)

    def _launch_trial(self) -> None:
        if self._is_killed:
            return
        request = self.request
        self._is_launched = True
        assignment = replace(request.assignment, wait_at=self._get_trial_thresholds())
        self._host.pool.submit_assignment(request.job, request.settings, assignment)
        if self._is_stop_requested:
            self._host.pool.send_command(request.job, StopRequest(self._trial_index))
        elif self._is_wait_requested:
            self._host.pool.send_command(request.job, WaitRequest(self._trial_index))

    def _download_then_call(
        self, downloads: list[CheckpointDownload], callback: Callable[[], None]
    ) -> None:
        def download_checkpoints() -> None:
            checkpoint_upload.download_first_valid(
                self.request.job, downloads, self._send_note, lambda: self._is_killed
            )
            self._host.run_on_pool_thread(callback)

        if downloads:
            self._serial_executor.submit(download_checkpoints)
        else:
            callback()

    def _get_trial_thresholds(self) -> tuple[Threshold, ...]:
        if self._is_throttled:
            return (EVERY_RESULT,)
        return self._runner_thresholds

    def _needs_runner(self, message: Reported) -> bool:
        """Return whether the runner, and not the throttle, must reply to the waiting `message`."""
        if not self._is_throttled or self._is_stop_requested or message.result["done"]:
            return True
        if self._is_wait_requested:
            return True
        return any(threshold.is_met(message.result) for threshold in self._runner_thresholds)

    def _continue_if_possible(self) -> None:
        if self._has_exited or self._unsent_checkpoint_count > 1:
            return
        if self._is_waiting_for_transfer:
            self._is_waiting_for_transfer = False
            directive = TrialDirective(self._trial_index, Action.CONTINUE, (EVERY_RESULT,))
            self._host.pool.send_command(self.request.job, directive)

    def _on_checkpoint_sent(self) -> None:
        self._unsent_checkpoint_count -= 1
        self._continue_if_possible()

    def _send_checkpoint(self, message: Reported | Saved) -> None:
        assert message.checkpoint
        request = self.request
        used_names = set(os.listdir(self._trial_directory)) - {message.checkpoint.name}
        used_names |= request.used_checkpoint_names
        name = paths.find_unused_checkpoint_name(
            paths.format_checkpoint_name(message.checkpoint.iteration), used_names.__contains__
        )
        path = os.path.join(self._attempt_directory, file_names.PARTIAL_PREFIX, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        file_tree.rename_tree(os.path.join(self._trial_directory, message.checkpoint.name), path)
        stored_name = None
        if request.upload_url:
            trial_directory_name = os.path.basename(self._trial_directory)
            stored_name = checkpoint_upload.upload_checkpoint(
                request.job, request.upload_url, trial_directory_name, path, self._send_note
            )
        name = stored_name or name
        request.used_checkpoint_names.add(name)

        def is_excluded(relative_path: str) -> bool:
            return bool(stored_name) and relative_path != file_names.CHECKPOINT_METADATA

        staging_path = os.path.join(transfer.STAGING_DIRECTORY, name)
        transfer.send_tree(path, staging_path, self._send_message, is_excluded)
        self._send_message(replace(message, checkpoint=replace(message.checkpoint, name=name)))
        transfer.remove_path(path)
        self._host.run_on_pool_thread(self._on_checkpoint_sent)

    def _sync_files(self) -> None:
        start_time = time.monotonic()
        self._change_tracker.send_changes(self._send_message)
        # Queued behind the results that arrived meanwhile, so that a script's checkpoint on the
        # runner is never ahead of its results.
        commit_changes = partial(self._change_tracker.commit_changes, self._send_message)
        self._serial_executor.submit(commit_changes)
        duration_s = time.monotonic() - start_time
        interval_s = max(_SYNC_INTERVAL_S, duration_s / _MAX_SYNC_TIME_FRACTION)
        self._next_sync_time = start_time + interval_s

    def _send_exit(self, exited: Exited) -> None:
        failure = exited.failure
        if failure and failure.disk_full:
            # This ends the actor: the run can continue elsewhere, but every trial here would fail.
            transfer.remove_path(self._attempt_directory)
            raise OSError(errno.ENOSPC, "its disk is full")
        self._is_final_sync = True
        self._change_tracker.send_changes(self._send_message)
        self._change_tracker.commit_changes(self._send_message)
        transfer.remove_path(self._attempt_directory)
        if failure and self._imposed_failure:
            exited = replace(exited, failure=self._imposed_failure)
        elif failure and failure.exit_code in _SHUTDOWN_EXIT_CODES and not self._is_killed:
            time.sleep(_SHUTDOWN_DELAY_S)
        self._send_message(exited)

    def _is_excluded(self, path: str) -> bool:
        if path.startswith(file_names.PARTIAL_PREFIX):
            return True
        if path in self.request.used_checkpoint_names:
            return True
        # Until the trial has exited, a checkpoint's event may still arrive, which will send it.
        return not self._is_final_sync and transfer.is_checkpoint(self._trial_directory, path)

    def _send_note(self, text: str) -> None:
        self._send_message(Note(text))
