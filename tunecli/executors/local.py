"""The executor that runs trials in processes on this machine."""

import os
import selectors
import signal
import time
from collections import defaultdict
from functools import partial
from typing import Any

from msgspec.structs import replace

from tunecli.executors.base import Executor, JobMessage, PreparedJob
from tunecli.executors.descriptors import compute_trial_limit, raise_descriptor_limit
from tunecli.executors.gpus import get_sharing_variables, selects_gpus
from tunecli.executors.kept_workers import KeptWorkers
from tunecli.executors.machine import Machine
from tunecli.executors.pickling import pickle_for_trial
from tunecli.executors.pool import PoolTask, WorkerPool
from tunecli.executors.source_collector import SourceCollector
from tunecli.executors.wakeup_pipe import WakeupPipe
from tunecli.executors.worker_config import ImportScanResult, scan_trainable
from tunecli.model.commands import Command, Exited, Failure, Kill, Launch
from tunecli.model.errors import TuneError
from tunecli.model.plan import Resources, Script, TrialSettings
from tunecli.model.serialization import is_flat
from tunecli.store.logs import get_log_sizes, read_last_lines
from tunecli.trainable import failures
from tunecli.trainable.base import SpecReview
from tunecli.worker.bootstrap import ForkServerProcess, get_interpreter_options
from tunecli.worker.protocol import Assignment, AttemptResult, Inspection, Job, Probe
from tunecli.worker.snapshot_directory import (
    create_snapshot_directory,
    remove_snapshot_directory,
)

NO_GPU_NOTE = "trials see no GPU. To give them one: resources_per_trial: {gpu: 1}"

#: How long reused workers get to run `cleanup` and exit when the executor closes.
_SHUTDOWN_TIMEOUT_S = 30.0
#: The timeout of a wait that has none.
_MAX_WAIT_S = 86_400.0


class LocalExecutor(Executor):
    """Has one `WorkerPool` for each combination of job settings, trainable and resources.

    Args:
        machine: The available resources.
        prestarted_server: A fork server that was started while the spec was read. The first
            compatible pool uses it.
    """

    def __init__(
        self, machine: Machine, prestarted_server: ForkServerProcess | None = None
    ) -> None:
        raise_descriptor_limit()
        self._machine = machine
        self._prestarted_server = prestarted_server
        self._selector = selectors.DefaultSelector()
        self.wakeup_pipe = WakeupPipe()
        self._selector.register(self.wakeup_pipe, selectors.EVENT_READ, self.wakeup_pipe.clear)
        self._pools: dict[tuple[Any, ...], WorkerPool] = {}
        self._scan_results: dict[WorkerPool, ImportScanResult] = {}
        self._snapshot_directories: list[str] = []
        self._lock_descriptors: list[int] = []
        # These three are keyed by job name.
        self._sources: defaultdict[str, SourceCollector] = defaultdict(SourceCollector)
        self._job_keys: dict[str, str] = {}
        self._experiment_directories: dict[str, str] = {}
        #: The running attempts, by job name and trial index.
        self._tasks: dict[tuple[str, int], tuple[WorkerPool, PoolTask]] = {}
        self._messages: list[JobMessage] = []
        self._kept_workers = KeptWorkers(machine.capacity["memory"], self.get_trial_limit)

    def get_nodes(self) -> dict[str, Resources]:
        return {"": self._machine.capacity}

    def select_gpus(self, env_vars: dict[str, str]) -> frozenset[int] | None:
        return self._machine.gpus.select_indices(env_vars)

    def get_trial_limit(self) -> int | None:
        return compute_trial_limit([pool.config.job for pool in self._pools.values()])

    def prepare_job(self, job: Job, review: SpecReview) -> PreparedJob:
        import tempfile

        pool = self._get_or_create_pool(job, review.settings)
        scan_result = self._scan_results[pool]
        self.get_source(job).add_trainable(scan_result)  # Another job may have created the pool.
        review = replace(review, settings=_remove_callables(review.settings))
        with tempfile.TemporaryDirectory(prefix="tunecli_") as scratch_directory:
            probe = Probe(pickle_for_trial(review), scratch_directory)
            inspection = None
            while inspection is None:
                inspection = self._run_probe(job, pool, probe)
        notes = inspection.notes
        if self._machine.gpus.devices and "gpu" not in review.settings.resources:
            notes += (NO_GPU_NOTE,)
        return PreparedJob(inspection.capabilities, notes, scan_result.file_digests)

    def get_source(self, job: Job) -> SourceCollector:
        return self._sources[job.name]

    def open_job(self, job: Job, directory: str, lock: int) -> None:
        self._experiment_directories[job.name] = directory
        self.hold_descriptor(lock)

    def hold_descriptor(self, descriptor: int) -> None:
        """Have each fork server keep a duplicate of `descriptor` until its workers have exited."""
        self._lock_descriptors.append(descriptor)
        for pool in self._pools.values():
            pool.add_lock(descriptor)

    def get_worker_pid(self, job_name: str, trial_index: int) -> int | None:
        """Return the pid of the worker that runs the trial, or None if it has none."""
        if (job_name, trial_index) not in self._tasks:
            return None
        _, task = self._tasks[job_name, trial_index]
        return task.worker.pid if task.worker else None

    def send_command(self, job: Job, command: Command) -> None:
        if isinstance(command, Launch):
            if command.settings.resources.get("memory"):  # Kept workers may occupy that memory.
                self._kept_workers.release_workers()
            self.submit_assignment(job, command.settings, self._build_assignment(job, command))
            return
        if (job.name, command.trial) not in self._tasks:
            return
        pool, task = self._tasks[job.name, command.trial]
        if not isinstance(command, Kill):
            pool.send_message(task, command)
        elif command.force:
            pool.signal_task(task, signal.SIGKILL)
        else:
            pool.signal_task(task, signal.SIGTERM)

    def release_paused_trials(self, job: Job, trial_index: int | None = None) -> None:
        self._kept_workers.release_workers(job.name, trial_index)

    def submit_assignment(self, job: Job, settings: TrialSettings, assignment: Assignment) -> None:
        """Run `assignment` in the pool for `job` and `settings`."""
        pool = self._get_or_create_pool(job, settings)
        gpu_variables = {}
        if assignment.visible_devices is not None:
            gpu_variables = self._machine.gpus.build_variables(assignment.visible_devices)
            gpu_amount = settings.resources.get("gpu", 0)
            gpu_variables |= get_sharing_variables(gpu_amount, {**os.environ, **job.env_vars})
        log_offsets = {}
        if assignment.attempt > 1:
            log_offsets = get_log_sizes(assignment.trial_dir, job.log_files)
        task = PoolTask(
            replace(assignment, experiment=job.name, gpu_variables=gpu_variables),
            on_message=lambda message: self._messages.append((job.name, message)),
            on_end=partial(self._on_attempt_end, job, assignment, log_offsets),
        )
        self._tasks[job.name, assignment.trial] = (pool, task)
        pool.submit_task(task)

    def wait_for_messages(self, timeout_s: float | None) -> list[JobMessage]:
        if self._messages:
            timeout_s = 0
        elif timeout_s is None:
            timeout_s = _MAX_WAIT_S
        deadline = time.monotonic() + timeout_s
        # Most events are internal to a pool, and need no iteration of the runner's loop.
        while self._poll_pools(deadline - time.monotonic()) and not self._messages:
            pass
        messages = self._messages
        self._messages = []
        return messages

    def close(self) -> None:
        pools = list(self._pools.values())
        try:
            deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_S
            for pool in pools:
                pool.stop_reused_workers()
            self._kept_workers.release_workers()
            while self._has_exiting_workers() and time.monotonic() < deadline:
                self._poll_pools(deadline - time.monotonic())
                self._kept_workers.release_workers()  # A running trial may have just paused.
        finally:
            for pool in pools:
                pool.close()
            if self._prestarted_server:
                self._prestarted_server.close()
            for directory in self._snapshot_directories:
                remove_snapshot_directory(directory)
            self._selector.close()
            self.wakeup_pipe.close()

    def _has_exiting_workers(self) -> bool:
        if self._kept_workers:
            return True
        return any(pool.has_reused_workers() for pool in self._pools.values())

    def _poll_pools(self, timeout_s: float | None) -> bool:
        """Handle one batch of events. Return False after `timeout_s` or a call of `wake_up`."""
        self._kept_workers.enforce_limits()
        for pool in self._pools.values():
            pool.request_workers()
        ready = self._selector.select(timeout_s)
        for key, _ in ready:
            key.data()
        return bool(ready) and all(key.fileobj is not self.wakeup_pipe for key, _ in ready)

    def _run_probe(self, job: Job, pool: WorkerPool, probe: Probe) -> Inspection | None:
        """Return the reply to `probe`, or None if it was lost with the fork server of `pool`."""
        inspections: list[Inspection] = []
        endings: list[tuple[AttemptResult, bool]] = []
        pool.submit_task(PoolTask(probe, inspections.append, lambda *end: endings.append(end)))
        while not endings:
            self._poll_pools(None)
        result, is_lost = endings[0]
        if result.failure and not is_lost:
            details = job.redact_text(result.failure.details).strip()
            raise TuneError(details or f"loading the trainable failed: {result.failure.reason}")
        return next(iter(inspections), None)

    def _get_or_create_pool(self, job: Job, settings: TrialSettings) -> WorkerPool:
        if job.name not in self._job_keys:
            # Jobs that differ only in name use the same pools, unless their workers are reused.
            compared_job = job
            if not job.reuse_actors:
                compared_job = replace(job, name="")
            self._job_keys[job.name] = repr(compared_job)
        thread_count = max(1, int(settings.resources.get("cpu", 0)))
        key = (self._job_keys[job.name], settings.run, thread_count, "gpu" in settings.resources)
        if key not in self._pools:
            self._pools[key] = self._create_pool(job, settings)
            for descriptor in self._lock_descriptors:
                self._pools[key].add_lock(descriptor)
        return self._pools[key]

    def _create_pool(self, job: Job, settings: TrialSettings) -> WorkerPool:
        scan_result = scan_trainable(job, settings)
        source = self.get_source(job)
        source.add_trainable(scan_result)
        snapshot_directory = create_snapshot_directory(source.files)
        self._snapshot_directories.append(snapshot_directory)
        config = replace(scan_result.worker_config, snapshot_directory=snapshot_directory)
        server = None
        # An interpreter reads its options, and some environment variables, only when it starts.
        has_wrong_options = isinstance(settings.run, Script) and get_interpreter_options()
        if not job.env_vars and not has_wrong_options:
            server = self._prestarted_server
            self._prestarted_server = None
        pool = WorkerPool(config, self._selector, server, self._kept_workers)
        self._scan_results[pool] = scan_result
        return pool

    def _build_assignment(self, job: Job, launch: Launch) -> Assignment:
        devices = self._machine.gpus.devices
        visible_devices = None
        # A trial that requests no GPU keeps those that the spec selects for it.
        if devices is not None and (launch.placement.gpus or not selects_gpus(job.env_vars)):
            visible_devices = ",".join(devices[index] for index in launch.placement.gpus)
        experiment_directory = self._experiment_directories[job.name]
        trial_directory = os.path.join(experiment_directory, launch.trial.directory_name)
        assignment = build_assignment(launch, trial_directory, visible_devices)
        # A stopped process frees its CPUs, and no other resource. A reused one serves other trials.
        resource_names = {name for name, amount in launch.settings.resources.items() if amount}
        may_suspend = job.keeps_paused_processes and resource_names <= {"cpu"}
        return replace(assignment, may_suspend=may_suspend and not job.reuse_actors)

    def _on_attempt_end(
        self,
        job: Job,
        assignment: Assignment,
        log_offsets: dict[str, int],
        result: AttemptResult,
        is_lost: bool,
    ) -> None:
        del self._tasks[job.name, assignment.trial]
        failure = result.failure
        if failure:
            if result.has_cause_in_logs:
                failure = _append_log_tails(failure, assignment.trial_dir, job.log_files)
            if _reports_full_disk(result, assignment.trial_dir, job, log_offsets):
                failure = replace(failure, disk_full=True)
            failure = replace(
                failure,
                reason=job.redact_text(failure.reason),
                details=job.redact_text(failure.details),
            )
        exited = Exited(
            assignment.trial,
            time.time(),
            assignment.attempt,
            failure,
            is_lost,
            result.needs_restart,
        )
        self._messages.append((job.name, exited))


def build_assignment(
    launch: Launch, trial_directory: str, visible_devices: str | None = None
) -> Assignment:
    """Return the assignment that runs `launch` in `trial_directory`, on `visible_devices`."""
    trial = launch.trial
    config: bytes | dict[str, Any] = trial.config
    if not is_flat(trial.config):
        config = pickle_for_trial(trial.config)
    memo = trial.point.memo
    return Assignment(
        trial=trial.index,
        attempt=trial.attempt,
        name=trial.name,
        seed=trial.seed,
        repeat=trial.repeat,
        trial_dir=trial_directory,
        config=config,
        proposals=memo.get("proposals") if isinstance(memo, dict) else None,
        settings=_remove_callables(launch.settings),
        wait_at=launch.wait_at,
        restore=launch.restore,
        may_restart_from_scratch=trial.retried,
        visible_devices=visible_devices,
    )


def _remove_callables(settings: TrialSettings) -> TrialSettings:
    """Return `settings` without the trainable and the stop functions, for sending to a worker."""
    return replace(settings, run=None, stop=replace(settings.stop, functions=()))


def _reports_full_disk(
    result: AttemptResult, trial_directory: str, job: Job, log_offsets: dict[str, int]
) -> bool:
    """Return whether the failure in `result`, or the output of a dead process, names a full disk.

    `log_offsets` has the start of this attempt's output: an earlier error may have been fixed.
    """
    assert result.failure
    texts = [result.failure.reason, result.failure.details]
    if result.has_cause_in_logs or "CalledProcessError" in result.failure.details:
        for name in set(job.log_files):
            path = os.path.join(trial_directory, name)
            start_offset = log_offsets.get(name, 0)
            texts.append(read_last_lines(path, line_count=60, start_offset=start_offset))
    return any(map(failures.mentions_full_disk, texts))


def _append_log_tails(
    failure: Failure, trial_directory: str, log_names: tuple[str, str]
) -> Failure:
    details = failure.details or failure.reason
    for name in dict.fromkeys(log_names):
        output = read_last_lines(os.path.join(trial_directory, name))
        if output:
            details += f"\nThe end of {name}:\n{output}"
    return replace(failure, details=details, disk_full=failures.is_disk_full(trial_directory))
