"""The runner's side of one attempt: it sends the trial's files, and receives what it produces."""

import math
import os
import time
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tunecli.executors.base import JobMessage
from tunecli.executors.cluster import checkpoint_upload, transfer
from tunecli.executors.cluster.arguments import CheckpointDownload, StartRequest
from tunecli.executors.cluster.code_package import (
    RESTORE_DIRECTORY,
    CodePackage,
    CodePackager,
    to_runner_paths,
)
from tunecli.executors.cluster.message_queue import MessageQueue
from tunecli.executors.cluster.node import Node
from tunecli.executors.cluster.node_connection import (
    OUT_OF_MEMORY,
    DisconnectedError,
    FileBatch,
    NodeConnection,
)
from tunecli.executors.cluster.reservations import Reservation
from tunecli.executors.cluster.serial_executor import SerialExecutor
from tunecli.executors.cluster.transfer import CommitEntries, FileMessage
from tunecli.executors.gpus import selects_gpus
from tunecli.executors.local import build_assignment
from tunecli.executors.pickling import pickle_for_trial
from tunecli.model import file_names
from tunecli.model.commands import (
    AttemptCommand,
    Exited,
    Failure,
    Kill,
    Launch,
    Note,
    RestorePoint,
    TrialDirective,
)
from tunecli.model.errors import TuneError
from tunecli.model.events import Reported, Saved
from tunecli.model.plan import TrainableCapabilities
from tunecli.store import checkpoint_payloads, checkpoints
from tunecli.store.directory_guard import DirectoryGuard
from tunecli.trainable import failures
from tunecli.worker.protocol import Job

#: If another job holds the resources for this long, the attempt is lost and is placed again.
_RESERVATION_TIMEOUT_S = 3.0
#: After this many losses there is no such timeout, so a busy cluster never makes a trial fail.
_MAX_RESERVATION_LOSSES = 3
#: After this many losses, a node's full disk stops the run, before the losses become a failure.
_MAX_DISK_FULL_LOSSES = 3


class AttemptContext(Struct, frozen=True):
    """What all attempts of one trainable in one experiment share."""

    job: Job
    packager: CodePackager
    package: CodePackage
    capabilities: TrainableCapabilities
    experiment_directory: str
    guard: DirectoryGuard
    message_queue: MessageQueue


class RemoteAttempt:
    """Runs `launch` through `connection` on `node`, and is the `Listener` for `attempt_id`."""

    def __init__(
        self,
        attempt_id: int,
        context: AttemptContext,
        launch: Launch,
        node: Node,
        connection: NodeConnection,
    ) -> None:
        self.node = node
        self._attempt_id = attempt_id
        self._context = context
        self._connection = connection
        self._settings = launch.settings
        self._directory_name = launch.trial.directory_name
        self._trial_directory = os.path.join(context.experiment_directory, self._directory_name)
        #: Built now, because the runner's thread changes the trial. `_launch` sets the directory.
        self._assignment = build_assignment(launch, "")
        self._upload_url = checkpoint_upload.get_upload_url(
            context.job, context.experiment_directory
        )
        self._loss_count = launch.trial.losses
        self._serial_executor = SerialExecutor(self._handle_error)
        self._file_batch = FileBatch(connection)
        self._reservation: Reservation | None = None
        self._scratch_directory = ""
        self._is_started = False
        self._is_killed = False
        self._has_ended = False

    def start(self) -> None:
        """Reserve resources, send files and start the attempt, without blocking."""
        self._connection.add_listener(self._attempt_id, self)
        self._serial_executor.submit(self._launch)

    def send_command(self, command: AttemptCommand) -> None:
        """Send `command` without blocking. Only a `Kill` overtakes a transfer."""
        send = partial(self._connection.submit_call, "send_command", self._attempt_id, command)
        if isinstance(command, TrialDirective) and command.exploit:
            config, point = command.exploit
            directive = replace(command, exploit=(pickle_for_trial(config), point))
            self._serial_executor.submit(partial(self._send_exploit, directive, point))
        elif isinstance(command, Kill) and self._is_started:
            send()
        else:
            if isinstance(command, Kill):
                self._is_killed = True
            self._serial_executor.run_or_submit(send)

    def handle_message(self, message: Any) -> list[JobMessage]:
        if self._context.guard.is_lost():  # The runner is about to stop.
            return []
        if isinstance(message, FileMessage):
            transfer.apply_message(self._trial_directory, message)
            return []
        if isinstance(message, Exited):
            self._connection.remove_listener(self._attempt_id)
            return self._end_attempt(message)
        if isinstance(message, Reported | Saved) and message.checkpoint:
            commit = CommitEntries([message.checkpoint.name], [])
            transfer.apply_message(self._trial_directory, commit)
        if not isinstance(message, Note):  # Budgets use event times, and a node's clock may differ.
            message = replace(message, time=time.time())
        return [(self._context.job.name, message)]

    def handle_node_loss(self, reason: str) -> list[JobMessage]:
        memory_user = self._connection.memory_user
        if reason == OUT_OF_MEMORY and memory_user.attempt_id == self._attempt_id:
            return self._end_with_failure(memory_user.build_failure(), is_lost=False)
        if self._loss_count >= _MAX_DISK_FULL_LOSSES and failures.mentions_full_disk(reason):
            summary = f"the disk of node {self.node.name} is full"
            failure = Failure(summary, f"{summary}: {reason}", disk_full=True)
            return self._end_with_failure(failure, is_lost=False)
        summary = f"node {self.node.name} was lost"
        if reason == OUT_OF_MEMORY:
            summary = f"node {self.node.name} ran out of memory"
        return self._end_with_failure(Failure(summary, f"{summary}: {reason}"), is_lost=True)

    def _launch(self) -> None:
        context = self._context
        self._reserve_resources()
        if not self._reservation:
            reason = f"another job took its resources on node {self.node.name}"
            self._abort_launch(Failure(reason, reason), is_lost=True)
            return
        node_info = self._connection.wait_until_ready()
        self._scratch_directory = node_info.scratch_directory
        self._connection.send_code(context.packager.archives)
        checkpoint_names = self._list_checkpoint_names()
        self._send_user_files(checkpoint_names)
        downloads = self._send_checkpoints(self._assignment.restore)
        settings = replace(self._assignment.settings, restore=self._send_initial_checkpoint())
        visible_devices = None
        if "gpu" in self.node.capacity and not selects_gpus(context.job.env_vars):
            visible_devices = self._reservation.visible_devices
        node_trial_path = self._get_node_path(self._directory_name)
        assignment = replace(
            self._assignment,
            trial_dir=os.path.join(self._scratch_directory, node_trial_path),
            settings=settings,
            visible_devices=visible_devices,
            node_ip=self.node.address,
        )
        request = StartRequest(
            job=context.package.get_node_job(node_info),
            settings=context.package.get_node_settings(node_info, settings),
            assignment=assignment,
            capabilities=context.capabilities,
            used_checkpoint_names=checkpoint_names,
            upload_url=self._upload_url,
            downloads=downloads,
            copied_working_directory=context.package.get_node_working_directory(node_info),
        )
        self._raise_if_cancelled()
        files = self._file_batch.messages
        self._file_batch = FileBatch(self._connection)
        self._connection.submit_call("start_attempt", self._attempt_id, request, files)
        self._is_started = True

    def _reserve_resources(self) -> None:
        deadline = math.inf
        if self._loss_count < _MAX_RESERVATION_LOSSES:
            deadline = time.monotonic() + _RESERVATION_TIMEOUT_S
        self._reservation = self.node.reservations.acquire(
            self._settings.resources, lambda: self._is_killed or time.monotonic() > deadline
        )
        self._raise_if_cancelled()

    def _get_node_path(self, *names: str) -> str:
        """Return the path from the scratch directory of `names` in the experiment directory."""
        return os.path.join(str(self._attempt_id), *names)

    def _send_exploit(self, directive: TrialDirective, point: RestorePoint) -> None:
        downloads = []
        if self._context.capabilities.kind == "class":  # A function is restarted instead.
            downloads = self._send_checkpoints((point,))
            self._file_batch.flush()
        self._connection.submit_call("send_exploit", self._attempt_id, directive, downloads)
        if self._has_ended:
            self._connection.submit_call("discard_files", self._attempt_id)

    def _list_checkpoint_names(self) -> set[str]:
        directory = self._trial_directory
        names = {name for name in os.listdir(directory) if transfer.is_checkpoint(directory, name)}
        for point in self._assignment.restore:
            if point.trial_directory_name == self._directory_name:
                names.add(point.checkpoint)
        return names

    def _send_user_files(self, checkpoint_names: set[str]) -> None:
        """Send the trial directory without `checkpoint_names`, logs and the runner's files."""
        excluded_names = {*transfer.RUNNER_FILES, *self._context.job.log_files, *checkpoint_names}
        excluded_names.add(file_names.QUARANTINE_DIRECTORY)
        excluded_names.remove(file_names.PARAMS)
        if self._context.capabilities.kind == "script":
            excluded_names.remove(file_names.RESULTS)
        transfer.remove_path(os.path.join(self._trial_directory, transfer.STAGING_DIRECTORY))

        def is_excluded(path: str) -> bool:
            return path in excluded_names or path.startswith(file_names.PARTIAL_PREFIX)

        target_path = self._get_node_path(self._directory_name)
        transfer.send_tree(
            self._trial_directory, target_path, self._send_file, is_excluded, self_contained=False
        )

    def _send_checkpoints(self, points: tuple[RestorePoint, ...]) -> list[CheckpointDownload]:
        """Send `points` up to the first undamaged one. Return those to try in object storage.

        Damaged ones are sent too, so that the trial reports what is wrong with them.
        """
        downloads = []
        for point in points:
            names = (point.trial_directory_name, point.checkpoint)
            directory = os.path.join(self._context.experiment_directory, *names)
            node_path = self._get_node_path(*names)
            if os.path.isdir(directory):
                transfer.send_tree(directory, node_path, self._send_file)
            try:
                checkpoints.verify_checkpoint(directory)
                break
            except checkpoints.DamagedCheckpointError:
                if self._upload_url:
                    target_directory = os.path.join(self._scratch_directory, node_path)
                    downloads.append(CheckpointDownload(self._upload_url, point, target_directory))
        return downloads

    def _send_initial_checkpoint(self) -> str | None:
        """Send the spec's `restore` once to each actor, and return its path on the node."""
        path = self._settings.restore
        if path is None:
            return None

        def send_files() -> None:
            directory, metadata = checkpoint_payloads.locate_checkpoint(path)
            # A bare file may be among unrelated ones. Its companions start with its name.
            prefix = ""
            if not (metadata.files or metadata.iteration or os.path.isdir(path)):
                prefix = os.path.basename(path)
            batch = FileBatch(self._connection)
            target_path = f"{RESTORE_DIRECTORY}{directory}"
            transfer.send_tree(
                directory, target_path, batch.add_message, lambda name: not name.startswith(prefix)
            )
            batch.flush()

        self._connection.send_once(path, send_files)
        return f"{self._scratch_directory}/{RESTORE_DIRECTORY}{path}"

    def _send_file(self, message: FileMessage) -> None:
        self._raise_if_cancelled()
        self._file_batch.add_message(message)

    def _raise_if_cancelled(self) -> None:
        if self._has_ended or (self._is_killed and not self._is_started):
            raise DisconnectedError

    def _handle_error(self, error: Exception) -> None:
        if isinstance(error, DisconnectedError):
            if self._is_killed and not self._is_started:
                self._abort_launch(Failure("killed", "killed before it started"))
            else:
                self._connection.submit_call("discard_files", self._attempt_id)
        elif isinstance(error, TuneError):
            self._abort_launch(Failure(str(error), str(error)))
        elif isinstance(error, OSError) or self._reservation:
            self._context.message_queue.set_error(error)
        else:  # Ray raised it for the reservation.
            reason = f"its resources on node {self.node.name} could not be reserved"
            self._abort_launch(Failure(reason, f"{reason}: {error}"), is_lost=True)

    def _abort_launch(self, failure: Failure, is_lost: bool = False) -> None:
        self._connection.submit_call("discard_files", self._attempt_id)
        if self._connection.remove_listener(self._attempt_id):
            self._context.message_queue.put_messages(self._end_with_failure(failure, is_lost))

    def _end_with_failure(self, failure: Failure, is_lost: bool) -> list[JobMessage]:
        assignment = self._assignment
        return self._end_attempt(Exited(assignment.trial, 0, assignment.attempt, failure, is_lost))

    def _end_attempt(self, exited: Exited) -> list[JobMessage]:
        self._has_ended = True
        if self._reservation:
            self.node.reservations.release(self._reservation)
        if not self._context.guard.is_lost():
            transfer.remove_path(os.path.join(self._trial_directory, transfer.STAGING_DIRECTORY))
        failure = exited.failure
        if failure and self._scratch_directory:
            failure = replace(
                failure,
                reason=self._translate_paths(failure.reason),
                details=self._translate_paths(failure.details),
            )
        return [(self._context.job.name, replace(exited, time=time.time(), failure=failure))]

    def _translate_paths(self, text: str) -> str:
        attempt_directory = f"{self._scratch_directory}/{self._attempt_id}/"
        text = text.replace(attempt_directory, f"{self._context.experiment_directory}/")
        return to_runner_paths(self._scratch_directory, text)
