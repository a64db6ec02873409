"""The worker's side of one attempt: sending results and checkpoints, and receiving directives."""

import errno
import os
import select
import time
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tunecli.model import events
from tunecli.model.commands import (
    Finishing,
    Note,
    RestorePoint,
    StopRequest,
    TrialDirective,
    WaitRequest,
)
from tunecli.model.decisions import Action
from tunecli.model.errors import TuneError
from tunecli.model.trial import CheckpointRecord, format_trial_id
from tunecli.store import checkpoint_payloads, checkpoints
from tunecli.store.checkpoints import CheckpointMetadata, DamagedCheckpointError, RandomState
from tunecli.store.directory_guard import DirectoryGuard
from tunecli.trainable.context import TrialContext
from tunecli.trainable.results import to_result_value
from tunecli.worker import suspension
from tunecli.worker.channel import Channel
from tunecli.worker.metric_validation import MetricValidator
from tunecli.worker.protocol import Assignment, Job
from tunecli.worker.randomness.streams import capture_streams

#: A batch system such as SLURM sends SIGTERM to the runner and the trial at once. The trial waits
#: this long for the runner's stop request before it exits.
_STOP_REQUEST_TIMEOUT_S = 1.0
_STOP_REQUEST_POLL_INTERVAL_S = 0.01
#: Writes an uncommitted checkpoint. Returns its directory, and the return value of
#: `Trainable.save_checkpoint` (None for a function).
CheckpointWriter = Callable[[], tuple[str, object]]
#: Automatic fields that the code after the training loop cannot change.
_COUNTER_KEYS = (
    *("training_iteration", "time_total_s", "timesteps_total", "episodes_total"),
    *("date", "timestamp", "trial_id", "pid", "hostname"),
)


class NoUsableCheckpointError(TuneError):
    """Every checkpoint from which the attempt could continue is damaged."""


class RunnerDisconnected(SystemExit):
    """The runner has exited or lost the experiment directory, so the worker must exit."""


class StartPoint(Struct, frozen=True):
    """A verified checkpoint, and the position in the trial's history at which it continues."""

    directory: str
    metadata: CheckpointMetadata
    result_count: int
    result: dict[str, Any]


class Session:
    """The state of one attempt, shared by the class, function and script drivers.

    Args:
        channel: The worker's channel to the runner.
        job: The settings of the experiment.
        assignment: The attempt to run.
        on_first_result: Called once, before the attempt's first result is sent.
    """

    def __init__(
        self,
        channel: Channel,
        job: Job,
        assignment: Assignment,
        on_first_result: Callable[[], None],
    ) -> None:
        self.job = job
        self.assignment = assignment
        self.context = TrialContext(
            trial_dir=assignment.trial_dir,
            trial_id=format_trial_id(assignment.trial),
            trial_name=assignment.name,
            experiment_name=assignment.experiment,
            seed=assignment.seed,
            repeat=assignment.repeat,
            resources=assignment.settings.resources,
            spec_dir=job.spec_dir,
            stop=assignment.settings.stop,
            rl_backend=assignment.settings.rl_backend,
            node_ip=assignment.node_ip,
        )
        #: The length of the trial's history, including the results before the restored checkpoint.
        self.result_count = 0
        self.last_result: dict[str, Any] = {}
        self.is_stop_requested = False
        #: A directive or an exception ended the trainable before it returned.
        self.is_interrupted = False
        #: The trial has reached its full length, and runs the code after its training loop.
        self.is_finishing = False
        #: The path of the checkpoint that this attempt committed last, or "".
        self.last_checkpoint_directory = ""
        self.is_disk_full = False
        #: The runner has recorded the pause, so nothing more may be saved in this attempt.
        self.is_suspended = False
        self._directory_guard = DirectoryGuard(os.path.dirname(assignment.trial_dir))
        optional_keys = assignment.settings.stop.get_keys()
        if assignment.settings.checkpoint_score:
            optional_keys.append(assignment.settings.checkpoint_score.metric)
        self.validator = MetricValidator(job.numeric_keys, optional_keys, job.redact_text)
        self._channel = channel
        self._poller = select.poll()
        self._poller.register(channel.connection, select.POLLIN)
        self._wait_thresholds = assignment.wait_at
        self._damaged_checkpoints: list[str] = []
        self._on_first_result: Callable[[], None] | None = on_first_result

    def send_note(self, text: str) -> None:
        """Have the runner show `text` to the user."""
        self._send_message(Note(text))

    def wait_for_stop_request(self, timeout_s: float = _STOP_REQUEST_TIMEOUT_S) -> bool:
        """Return whether the runner is stopping the trial, or begins to within `timeout_s`.

        It consumes no message, so a signal handler may call it.
        """
        deadline = time.monotonic() + timeout_s
        wait_request = WaitRequest(self.assignment.trial)
        while not (self.is_stop_requested or self._channel.has_message_other_than(wait_request)):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_STOP_REQUEST_POLL_INTERVAL_S)  # An unread `WaitRequest` rules out `poll`.
        return True

    def check_experiment_directory(self) -> None:
        """Raise `RunnerDisconnected` if the experiment directory was deleted, moved or replaced."""
        if self._directory_guard.is_lost():
            raise RunnerDisconnected

    def find_start_point(self) -> StartPoint | None:
        """Return the newest valid checkpoint, else the spec's `restore`, else None.

        Raises:
            NoUsableCheckpointError: All checkpoints are damaged, and the user has not asked for a
                retry.
        """
        problems = []
        for point in self.assignment.restore:
            try:
                start = self.verify_restore_point(point)
            except DamagedCheckpointError as error:
                problems.append(f"{point.checkpoint} is damaged ({error})")
                if point.result is None:  # It is this trial's checkpoint, not an inherited one.
                    self._damaged_checkpoints.append(point.checkpoint)
                continue
            if problems:
                self._report_damage(problems, f"continuing from {point.checkpoint}")
            return start
        if problems:
            if not self.assignment.may_restart_from_scratch:
                raise NoUsableCheckpointError(
                    f"no checkpoint can be restored: {'; '.join(problems)}. "
                    "Run 'tunecli resume --retry-errored'. The trial restarts at iteration 1 "
                    "unless you restore the files first"
                )
            self._report_damage(problems, "starting over")
        restore_path = self.assignment.settings.restore
        if restore_path:
            directory, metadata = checkpoint_payloads.locate_checkpoint(restore_path)
            return StartPoint(directory, metadata, 0, metadata.result)
        return None

    def verify_restore_point(self, point: RestorePoint) -> StartPoint:
        """Return the checkpoint that `point` names, or raise `DamagedCheckpointError`."""
        experiment_directory = os.path.dirname(self.assignment.trial_dir)
        directory = os.path.join(experiment_directory, point.trial_directory_name, point.checkpoint)
        metadata = checkpoints.verify_checkpoint(directory)
        return StartPoint(directory, metadata, point.result_count, point.result or metadata.result)

    def begin_attempt(
        self, result_count: int = 0, last_result: dict[str, Any] | None = None
    ) -> TrialDirective | None:
        """Report that the trial continues after `result_count` results, ending in `last_result`.

        Call it before the first result. Returns the runner's directive, or None on a trial's first
        attempt, which has no history to rewind.
        """
        assignment = self.assignment
        if assignment.attempt == 1:
            return None
        self.is_suspended = False
        self.result_count = result_count
        self.last_result = {}
        if result_count and last_result:
            self.last_result = last_result
        event = events.Restored(
            assignment.trial,
            time.time(),
            assignment.attempt,
            self.result_count,
            self.last_result,
            tuple(self._damaged_checkpoints),
        )
        self._send_message(event)
        return self._wait_for_directive()

    def can_suspend(self, directive: TrialDirective) -> bool:
        """Return whether `directive` is a pause through which this process may be kept."""
        if directive.action is not Action.PAUSE or self.is_stop_requested:
            return False
        return self.assignment.may_suspend and suspension.can_suspend_process()

    def suspend_attempt(self) -> StartPoint | None:
        """End the attempt without exiting, and wait until `assignment` is the trial's next one.

        Returns that attempt's start point, for `begin_attempt`. After None the process must exit,
        and any next attempt runs in a new one.
        """
        self.is_suspended = True
        try:
            assignment = suspension.wait_for_assignment(self._channel)
        except EOFError, ConnectionError:
            raise RunnerDisconnected from None
        if not (assignment and assignment.restore):
            return None
        if assignment.settings != self.assignment.settings:
            return None
        self.assignment = assignment
        self._wait_thresholds = assignment.wait_at
        self._damaged_checkpoints = []
        try:
            return self.verify_restore_point(assignment.restore[0])
        except DamagedCheckpointError:
            return None

    def publish_result(
        self,
        result: dict[str, Any],
        write_checkpoint: CheckpointWriter | None = None,
        is_last: bool = False,
        is_uncertain: bool = False,
    ) -> TrialDirective | None:
        """Send `result` to the runner. Return a directive if the trial had to wait for one.

        Args:
            result: The metrics, with the automatic fields.
            write_checkpoint: Writes the checkpoint that belongs to `result`, if it has one.
            is_last: The trainable has returned, so it does not wait.
            is_uncertain: As `CheckpointRecord.uncertain`.
        """
        result.pop("config", None)
        self._record_result(to_result_value(result))
        if self._on_first_result:
            self._on_first_result()
            self._on_first_result = None
        record = None
        if write_checkpoint:
            try:
                record = self._commit_checkpoint(write_checkpoint, is_uncertain)
            except Exception:
                self._send_latest_result(is_waiting=False, record=None)
                raise
        is_waiting = not is_last and self._needs_directive(self.last_result)
        self._send_latest_result(is_waiting, record)
        if is_waiting:
            return self._wait_for_directive()
        return None

    def publish_final_result(self, metrics: dict[str, Any]) -> None:
        """Send `metrics` from the code after the loop, merged into the last iteration's result."""
        counters = {key: self.last_result[key] for key in _COUNTER_KEYS if key in self.last_result}
        result = self.last_result | metrics | counters | {"done": False}
        for key in ("config", "timesteps_this_iter", "episodes_this_iter"):
            result.pop(key, None)
        self._record_result(result)
        assignment = self.assignment
        event = events.Reported(
            assignment.trial, time.time(), assignment.attempt, self.last_result, final=True
        )
        self._send_message(event)

    def publish_suggestion(self, name: str, value: Any, distribution: str, position: float) -> None:
        """Send a `Suggested` event with the fields `name`, `value`, `distribution`, `position`."""
        trial = self.assignment.trial
        attempt = self.assignment.attempt
        self._send_message(
            events.Suggested(trial, time.time(), attempt, name, value, distribution, position)
        )

    def announce_finishing(self) -> None:
        """Have the runner apply `finish_timeout_s` to the threads and children that remain."""
        self._send_message(Finishing(self.assignment.trial, time.time(), self.assignment.attempt))

    def save_checkpoint(
        self,
        write_checkpoint: CheckpointWriter,
        is_uncertain: bool = False,
        wait: bool = False,
        random_state: RandomState | None = None,
    ) -> TrialDirective | None:
        """Add a checkpoint to the result that was sent last.

        Args:
            write_checkpoint: Writes the checkpoint's files.
            is_uncertain: As `CheckpointRecord.uncertain`.
            wait: Whether to wait for the next directive and return it.
            random_state: Recorded instead of the current state of the generators.
        """
        record = self._commit_checkpoint(write_checkpoint, is_uncertain, random_state)
        assignment = self.assignment
        self._send_message(
            events.Saved(assignment.trial, time.time(), assignment.attempt, record, wait)
        )
        if wait:
            return self._wait_for_directive()
        return None

    def _record_result(self, result: dict[str, Any]) -> None:
        self.validator.validate_result(result)
        self.last_result = self.job.redact_result(result)
        self.result_count += 1

    def _needs_directive(self, result: dict[str, Any]) -> bool:
        # A message that the trial has not waited for is a `StopRequest` or a `WaitRequest`.
        if self.is_stop_requested or result["done"] or self._poller.poll(0):
            return True
        return any(threshold.is_met(result) for threshold in self._wait_thresholds)

    def _commit_checkpoint(
        self,
        write_checkpoint: CheckpointWriter,
        is_uncertain: bool,
        random_state: RandomState | None = None,
    ) -> CheckpointRecord:
        try:
            self.check_experiment_directory()
            directory, payload = write_checkpoint()
            self.check_experiment_directory()
            metadata = checkpoint_payloads.build_metadata(payload, directory, self.last_result)
            metadata = replace(metadata, random_state=random_state or capture_streams())
            name = checkpoints.commit_checkpoint(directory, metadata)
        except OSError as error:
            self.is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise
        self.last_checkpoint_directory = os.path.join(self.assignment.trial_dir, name)
        return CheckpointRecord(name, metadata.iteration, self.result_count, is_uncertain)

    def _send_latest_result(self, is_waiting: bool, record: CheckpointRecord | None) -> None:
        assignment = self.assignment
        event = events.Reported(
            assignment.trial, time.time(), assignment.attempt, self.last_result, is_waiting, record
        )
        self._send_message(event)

    def _wait_for_directive(self) -> TrialDirective:
        try:
            message = self._channel.receive()
            while isinstance(message, StopRequest | WaitRequest):
                self.is_stop_requested |= isinstance(message, StopRequest)
                message = self._channel.receive()
        except EOFError:
            raise RunnerDisconnected from None
        assert isinstance(message, TrialDirective)
        if message.action is Action.CONTINUE:
            self._wait_thresholds = message.wait_at
        elif not message.complete:  # A later iteration might have reported a number.
            self.validator.clear_pending_errors()
        self.is_interrupted = message.action is not Action.CONTINUE or message.exploit is not None
        self.is_finishing = message.action is Action.STOP and message.complete
        return message

    def _report_damage(self, problems: list[str], consequence: str) -> None:
        self.send_note(f"trial {self.context.trial_id}: {'; '.join(problems)}; {consequence}")

    def _send_message(self, message: object) -> None:
        try:
            self._channel.send(message)
        except ConnectionError:
            raise RunnerDisconnected from None
