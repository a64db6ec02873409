"""The workers of paused trials, which are kept so that a trial's next attempt needs no set-up."""

import math
import signal
import time
from collections.abc import Callable

from msgspec import Struct

from tunecli.executors.machine import get_available_memory
from tunecli.worker import processes

#: How long a released worker gets for the trial's clean-up, before SIGKILL.
EXIT_TIMEOUT_S = 30.0
#: Promoting ASHA leaves most trials paused until the end of the run.
_MAX_KEPT_COUNT = 64
#: This fraction of the memory stays available, plus the peak of the largest kept worker.
_RESERVED_MEMORY_FRACTION = 0.1
#: The peaks of all kept workers add up to at most this fraction of the memory.
_MAX_MEMORY_FRACTION = 0.5
#: The free descriptors must suffice for this many further trials.
_RESERVED_TRIAL_COUNT = 32
_CHECK_INTERVAL_S = 0.1

#: A job name and a trial index.
type TrialKey = tuple[str, int]


class KeptWorker(Struct):
    """A worker whose process group is stopped, or which has been released and is exiting."""

    pid: int
    peak_memory_bytes: int
    request_exit: Callable[[], None]
    is_released: bool = False
    kill_deadline: float = math.inf


class KeptWorkers:
    """Stops, continues and evicts the kept workers of all pools of one executor.

    Args:
        memory_bytes: The machine's memory capacity.
        get_trial_limit: Returns how many further trials the free descriptors allow, or None.
    """

    def __init__(self, memory_bytes: float, get_trial_limit: Callable[[], int | None]) -> None:
        self._memory_bytes = memory_bytes
        self._get_trial_limit = get_trial_limit
        #: In the order in which they were paused.
        self._workers: dict[TrialKey, KeptWorker] = {}
        self._next_check_time = 0.0

    def __len__(self) -> int:
        return len(self._workers)

    def add_worker(self, key: TrialKey, worker: KeptWorker) -> None:
        """Keep `worker` for the trial `key`, and stop its threads and descendants."""
        processes.signal_group(worker.pid, signal.SIGSTOP)
        self._workers[key] = worker
        self._evict_workers()

    def take_worker(self, key: TrialKey) -> KeptWorker | None:
        """Return the worker of the trial `key`, if it has one, for the trial's next attempt.

        A released worker is returned too, since that attempt must wait for its exit.
        """
        worker = self._workers.get(key)
        if worker and not worker.is_released:
            del self._workers[key]
            processes.signal_group(worker.pid, signal.SIGCONT)
        return worker

    def remove_worker(self, pid: int) -> None:
        """Forget the worker `pid`, which has exited."""
        self._workers = {key: item for key, item in self._workers.items() if item.pid != pid}

    def release_workers(self, job_name: str | None = None, trial_index: int | None = None) -> None:
        """Have the workers of `job_name` and `trial_index` clean up and exit. None matches all."""
        for (name, index), worker in self._workers.items():
            if job_name in (None, name) and trial_index in (None, index):
                _release_worker(worker)

    def enforce_limits(self) -> None:
        """Evict workers if memory or descriptors are short, and kill those that do not exit."""
        now = time.monotonic()
        if not self._workers or now < self._next_check_time:
            return
        self._next_check_time = now + _CHECK_INTERVAL_S
        for worker in self._workers.values():
            if now >= worker.kill_deadline:
                processes.signal_group(worker.pid)
        self._evict_workers()

    def _evict_workers(self) -> None:
        """Release the oldest workers until the others are within every limit."""
        workers = [worker for worker in self._workers.values() if not worker.is_released]
        if not workers:
            return
        excess_count = len(workers) - _MAX_KEPT_COUNT
        trial_limit = self._get_trial_limit()
        if trial_limit is not None:
            excess_count = max(excess_count, _RESERVED_TRIAL_COUNT - trial_limit)
        peaks = [worker.peak_memory_bytes for worker in workers]
        reserved_bytes = _RESERVED_MEMORY_FRACTION * self._memory_bytes + max(peaks)
        excess_bytes = max(
            reserved_bytes - get_available_memory(),
            sum(peaks) - _MAX_MEMORY_FRACTION * self._memory_bytes,
        )
        for worker in workers:
            if excess_count <= 0 and excess_bytes <= 0:
                break
            _release_worker(worker)
            excess_count -= 1
            excess_bytes -= worker.peak_memory_bytes


def _release_worker(worker: KeptWorker) -> None:
    if not worker.is_released:
        worker.is_released = True
        worker.kill_deadline = time.monotonic() + EXIT_TIMEOUT_S
        worker.request_exit()
        processes.signal_group(worker.pid, signal.SIGCONT)
