"""Attributing a node's memory use to trials.

Ray's memory monitor knows only Ray workers, so it would kill the actor, and with it every trial on
the node. This monitor kills the responsible trial first. In case Ray is faster, it also keeps the
runner informed of which trial to charge.
"""

import glob
import math
import re
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from tunecli.executors.cluster import ray_internals
from tunecli.model.commands import Failure

CHECK_INTERVAL_S = 0.05
#: Trials are measured at least this often, and whenever the node's use has changed much.
_MEASUREMENT_INTERVAL_S = 1.0
_SIGNIFICANT_CHANGE_FRACTION = 0.02
#: The distance kept from Ray's threshold is the smaller of these two fractions.
_MARGIN_OF_THRESHOLD = 0.03
_MARGIN_OF_HEADROOM = 0.25
#: Trials that together use less of the headroom are not the cause: another program is.
_MIN_RESPONSIBLE_FRACTION = 0.25


class MemoryUser(Struct, frozen=True):
    """The attempt that would be responsible if the node ran out of memory now, if any."""

    attempt_id: int | None = None
    used_bytes: int = 0

    def build_failure(self) -> Failure:
        """Return the failure with which to charge the attempt."""
        reason = f"out of memory: it used {self.used_bytes / (1 << 30):.1f} GiB"
        details = (
            f"{reason}, and its node reached the threshold of Ray's memory monitor. "
            "To run fewer trials on a node, set 'memory' in resources_per_trial"
        )
        return Failure(reason, details)


class MemoryMonitor:
    """Compares this node's memory use with `threshold_bytes`, at which Ray kills workers.

    Args:
        threshold_bytes: As above.
        list_workers: Returns each running attempt's pid and requested bytes, by attempt id.
    """

    def __init__(
        self, threshold_bytes: int, list_workers: Callable[[], dict[int, tuple[int, float]]]
    ) -> None:
        self._threshold_bytes = threshold_bytes
        self._list_workers = list_workers
        #: The minimum use so far, which is taken to be that of other programs.
        self._baseline_bytes = ray_internals.get_used_memory()
        self._measured_node_bytes = 0
        self._measurement_time = -math.inf
        self.largest_user = MemoryUser()

    def check_memory(self) -> bool:
        """Update `largest_user`. Return whether that attempt must be killed now."""
        used_bytes = ray_internals.get_used_memory()
        self._baseline_bytes = min(self._baseline_bytes, used_bytes)
        headroom_bytes = max(self._threshold_bytes - self._baseline_bytes, 0)
        margin_bytes = min(
            self._threshold_bytes * _MARGIN_OF_THRESHOLD, headroom_bytes * _MARGIN_OF_HEADROOM
        )
        is_critical = used_bytes >= self._threshold_bytes - margin_bytes
        min_responsible_bytes = max(headroom_bytes * _MIN_RESPONSIBLE_FRACTION, margin_bytes)
        if not headroom_bytes or used_bytes - self._baseline_bytes < min_responsible_bytes:
            self.largest_user = MemoryUser()
            return False
        change_bytes = abs(used_bytes - self._measured_node_bytes)
        has_changed = change_bytes > headroom_bytes * _SIGNIFICANT_CHANGE_FRACTION
        now = time.monotonic()
        if is_critical or has_changed or now >= self._measurement_time + _MEASUREMENT_INTERVAL_S:
            self._measurement_time = now
            self._measured_node_bytes = used_bytes
            self.largest_user = self._find_largest_user(min_responsible_bytes)
        return is_critical and self.largest_user.attempt_id is not None

    def _find_largest_user(self, min_total_bytes: float) -> MemoryUser:
        """Return the attempt that exceeds its requested memory by the most."""
        used_bytes = {}
        excess_bytes = {}
        for attempt_id, (pid, requested_bytes) in self._list_workers().items():
            used_bytes[attempt_id] = _measure_process_tree(pid)
            excess_bytes[attempt_id] = used_bytes[attempt_id] - requested_bytes
        if not used_bytes or sum(used_bytes.values()) < min_total_bytes:
            return MemoryUser()
        attempt_id = max(excess_bytes, key=excess_bytes.__getitem__)
        if excess_bytes[attempt_id] <= 0:
            return MemoryUser()
        return MemoryUser(attempt_id, used_bytes[attempt_id])


def _measure_process_tree(pid: int) -> int:
    """Return the resident bytes of `pid` and its descendants, without mapped files."""
    total_bytes = 0
    with suppress(OSError):  # The process has exited.
        with open(f"/proc/{pid}/status", "rb") as file:
            for kibibytes in re.findall(rb"^Rss(?:Anon|Shmem):\s+(\d+)", file.read(), re.MULTILINE):
                total_bytes += int(kibibytes) << 10
        for path in glob.glob(f"/proc/{pid}/task/*/children"):
            with open(path) as children_file:
                child_pids = children_file.read().split()
            for child_pid in child_pids:
                total_bytes += _measure_process_tree(int(child_pid))
    return total_bytes
