"""Submitting SLURM jobs for waiting trials, and cancelling those that are not needed."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from tunecli.executors.cluster.autoscaler import Autoscaler
from tunecli.executors.cluster.message_queue import MessageQueue
from tunecli.executors.cluster.node import Node
from tunecli.executors.slurm.commands import SlurmClient, SlurmError
from tunecli.executors.slurm.options import get_requested_resources, sets_cpu_count
from tunecli.executors.slurm.ray_processes import NODE_NAME_PREFIX
from tunecli.model.commands import Note
from tunecli.model.errors import RunnerError, TuneError
from tunecli.model.plan import Resources
from tunecli.store.logs import read_last_lines
from tunecli.store.slurm_jobs import SLURM_DIRECTORY, SlurmJob, write_slurm_jobs

#: `squeue` loads a controller that all users share. The interval doubles from the first value to
#: the second while nothing changes.
_MIN_QUERY_INTERVAL_S = 1.0
_MAX_QUERY_INTERVAL_S = 30.0
#: From a job's start to its node's first actor. Python can start slowly on a network file system.
_JOIN_TIMEOUT_S = 600.0
#: The run stops after this many consecutive jobs that end without having joined.
_MAX_FAILED_JOB_COUNT = 3
#: The run stops after this many consecutive rejections while it has no job.
_MAX_REJECTION_COUNT = 5
_SUBMIT_RETRY_DELAY_S = 30.0
#: A queued job keeps its position in the queue until it has been unneeded for this long.
_SURPLUS_TIMEOUT_S = 5.0
#: After a job has joined, the demand includes the trials that start on it for up to this long.
_DEMAND_DELAY_S = 1.5
_ACTIVE_STATES = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED")


class SlurmAutoscaler(Autoscaler):
    """Keeps enough jobs in the queue for the demand, on a thread of its own.

    Args:
        client: Queries and cancels the jobs.
        submit_job: Submits one job for the given experiment directories, and returns its id.
        max_job_count: The maximum number of queued and running jobs.
    """

    idle_timeout_s = 5.0
    owns_nodes = True

    def __init__(
        self, client: SlurmClient, submit_job: Callable[[list[str]], str], max_job_count: int
    ) -> None:
        self._client = client
        self._submit_job = submit_job
        self._max_job_count = max_job_count
        self._sets_default_cpu_count = not sets_cpu_count(client.options)
        self._message_queue: MessageQueue | None = None
        self._directories: list[str] = []
        self._demand: list[Resources] = []
        self._nodes: list[Node] = []
        self._update_event = threading.Event()
        self._is_closed = False
        #: The jobs whose actors are sending their last files, so they must not be cancelled yet.
        self._draining_job_ids: set[str] = set()
        # Only the thread uses the rest.
        #: The queued and running jobs, by id, oldest first.
        self._jobs: dict[str, SlurmJob] = {}
        self._published_jobs: list[SlurmJob] = []
        self._joined_job_ids: set[str] = set()
        self._join_deadlines: dict[str, float] = {}
        #: The resources of the latest job that joined.
        self._job_capacity: Resources | None = None
        self._query_interval_s = _MIN_QUERY_INTERVAL_S
        self._next_query_time = 0.0
        self._next_submit_time = 0.0
        self._surplus_deadline = math.inf
        self._failed_job_count = 0
        self._rejection_count = 0
        self._has_submitted = False
        self._thread = threading.Thread(target=self._run_thread, daemon=True)
        self._thread.start()

    def check_resources(self, resources: Resources) -> None:
        options = self._client.options
        if self._sets_default_cpu_count:
            cpu_count = max(resources.get("cpu", 0), int(options.get("cpus-per-task") or 1))
            options["cpus-per-task"] = str(math.ceil(cpu_count))
        job_resources = get_requested_resources(options)
        for name, amount in resources.items():
            if name not in ("cpu", "gpu", "memory"):
                raise TuneError(f"SLURM jobs have no custom resources, but a trial needs {name!r}")
            if amount > job_resources.get(name, math.inf):
                raise TuneError(_describe_shortage(name, amount, job_resources[name]))

    def open_directory(self, directory: str, message_queue: MessageQueue) -> None:
        os.makedirs(os.path.join(directory, SLURM_DIRECTORY), exist_ok=True)
        write_slurm_jobs(directory, [])
        self._message_queue = message_queue
        self._directories = [*self._directories, os.path.abspath(directory)]

    def update_demand(self, demand: list[Resources], nodes: list[Node]) -> None:
        self._demand = demand
        self._nodes = nodes
        self._update_event.set()

    def drain_node(self, node: Node) -> None:
        self._draining_job_ids.add(_get_job_id(node))

    def release_node(self, node: Node) -> None:
        self._draining_job_ids.discard(_get_job_id(node))

    def close(self) -> None:
        """Submit no more jobs. The head's process cancels the remaining ones."""
        self._is_closed = True
        self._update_event.set()
        self._thread.join()

    def _run_thread(self) -> None:
        try:
            while self._update_event.wait() and not self._is_closed:
                self._update_event.clear()
                if self._directories:
                    self._update_jobs(time.monotonic())
                    self._publish_jobs()
        except Exception as error:
            assert self._message_queue
            self._message_queue.set_error(error)

    def _update_jobs(self, now: float) -> None:
        ready_nodes = {_get_job_id(node): node for node in self._nodes if node.name}
        for job_id in (ready_nodes.keys() & self._jobs.keys()) - self._joined_job_ids:
            self._joined_job_ids.add(job_id)
            self._job_capacity = ready_nodes[job_id].capacity
            self._failed_job_count = 0
            self._schedule_query(now, delay_s=0)
            self._next_submit_time = max(self._next_submit_time, now + _DEMAND_DELAY_S)
        # A job whose node was released or lost is of no further use, even if it still runs.
        self._cancel_jobs(self._joined_job_ids - ready_nodes.keys() - self._draining_job_ids)
        if self._jobs and now >= self._next_query_time:
            self._query_jobs(now)
        starting_job_ids = [job_id for job_id in self._jobs if job_id not in self._joined_job_ids]
        missing_count = self._count_required_jobs() - len(starting_job_ids)
        if missing_count >= 0:
            self._surplus_deadline = math.inf
            self._submit_jobs(min(missing_count, self._max_job_count - len(self._jobs)), now)
        else:
            self._surplus_deadline = min(self._surplus_deadline, now + _SURPLUS_TIMEOUT_S)
            if now >= self._surplus_deadline:
                self._cancel_jobs(set(starting_job_ids[missing_count:]))

    def _count_required_jobs(self) -> int:
        """Return how many new jobs would fit the demand. Raises RunnerError if none can."""
        capacity = self._job_capacity or get_requested_resources(self._client.options)
        job_count = 0.0
        for resources in self._demand:
            slot_count = math.inf
            for name, amount in resources.items():
                if self._job_capacity and amount > capacity.get(name, 0):
                    raise RunnerError(_describe_shortage(name, amount, capacity.get(name, 0)))
                if amount and name in capacity:
                    slot_count = min(slot_count, math.floor(capacity[name] / amount + 1e-6))
            if slot_count in (0, math.inf):  # The size of a job is not known yet.
                slot_count = 1
            job_count += 1 / slot_count
        return math.ceil(job_count - 1e-6)

    def _submit_jobs(self, count: int, now: float) -> None:
        for _ in range(count):
            if self._is_closed or now < self._next_submit_time:
                return
            try:
                job_id = self._submit_job(self._directories)
            except SlurmError as error:
                self._handle_rejection(error, now)
                return
            self._jobs[job_id] = SlurmJob(job_id, "PENDING")
            self._rejection_count = 0
            self._schedule_query(now, _MIN_QUERY_INTERVAL_S)
            if not self._has_submitted:
                self._has_submitted = True
                self._add_note(f"trials wait for SLURM jobs named {self._client.job_name}")

    def _handle_rejection(self, error: SlurmError, now: float) -> None:
        """Retry later, since a limit on a user's jobs or an outage ends, unless none ever ran."""
        if not self._jobs:
            self._rejection_count += 1
        if not self._has_submitted or self._rejection_count >= _MAX_REJECTION_COUNT:
            raise RunnerError(str(error))
        self._next_submit_time = now + _SUBMIT_RETRY_DELAY_S
        self._add_note(f"{error}; retrying every {_SUBMIT_RETRY_DELAY_S:g} s")

    def _schedule_query(self, now: float, delay_s: float) -> None:
        self._query_interval_s = _MIN_QUERY_INTERVAL_S
        self._next_query_time = now + delay_s

    def _query_jobs(self, now: float) -> None:
        self._query_interval_s = min(2 * self._query_interval_s, _MAX_QUERY_INTERVAL_S)
        self._next_query_time = now + self._query_interval_s
        try:
            queued_jobs = self._client.list_jobs()
        except SlurmError as error:
            self._add_note(f"cannot list the SLURM jobs: {error}")
            return
        for job_id in list(self._jobs):
            job = queued_jobs.get(job_id)
            if not job or job.state not in _ACTIVE_STATES:
                has_joined = job_id in self._joined_job_ids
                self._forget_job(job_id)
                if not has_joined:
                    self._handle_failed_job(job_id, "ended")
                continue
            self._jobs[job_id] = job
            if job.state == "RUNNING" and job_id not in self._joined_job_ids:
                deadline = self._join_deadlines.setdefault(job_id, now + _JOIN_TIMEOUT_S)
                if now >= deadline:
                    self._cancel_jobs({job_id})
                    self._handle_failed_job(job_id, f"ran for {_JOIN_TIMEOUT_S:g} s")

    def _handle_failed_job(self, job_id: str, outcome: str) -> None:
        log_path = os.path.join(self._directories[0], SLURM_DIRECTORY, f"{job_id}.log")
        message = f"SLURM job {job_id} {outcome} before it could run trials"
        log_text = read_last_lines(log_path, line_count=1).strip()
        if log_text:
            message += f": {log_text} (from {log_path})"
        self._failed_job_count += 1
        # One `scancel` can end all queued jobs at once, so that alone does not stop the run.
        if self._failed_job_count >= _MAX_FAILED_JOB_COUNT + self._max_job_count - 1:
            if not self._joined_job_ids:
                raise RunnerError(f"{message}. The {self._failed_job_count - 1} before it did too")
            self._next_submit_time = time.monotonic() + _SUBMIT_RETRY_DELAY_S
        self._add_note(message)

    def _cancel_jobs(self, job_ids: set[str]) -> None:
        if job_ids:
            with suppress(SlurmError):  # The next update tries again.
                self._client.cancel_jobs(sorted(job_ids))
                for job_id in job_ids:
                    self._forget_job(job_id)

    def _forget_job(self, job_id: str) -> None:
        del self._jobs[job_id]
        self._joined_job_ids.discard(job_id)
        self._join_deadlines.pop(job_id, None)

    def _publish_jobs(self) -> None:
        jobs = list(self._jobs.values())
        if jobs != self._published_jobs:
            self._published_jobs = jobs
            for directory in self._directories:
                with suppress(OSError):  # The runner reports a lost directory or a full disk.
                    write_slurm_jobs(directory, jobs)

    def _add_note(self, text: str) -> None:
        assert self._message_queue
        self._message_queue.put_messages([("", Note(text))])


def _get_job_id(node: Node) -> str:
    return node.label.removeprefix(NODE_NAME_PREFIX)


def _describe_shortage(name: str, amount: float, job_amount: float) -> str:
    option = {"cpu": "cpus-per-task", "gpu": "gres=gpu:N", "memory": "mem"}.get(name, name)
    return (
        f"a trial needs {name}: {amount:.12g}, but a SLURM job has {name}: {job_amount:.12g}. "
        f"Request more with {option} in --slurm"
    )
