"""Waiting for the processes that outlive a trainable, which may be saving its model."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress

from tunecli.worker import processes

_POLL_INTERVAL_S = 0.02
#: A script's output is read after it is written, so a child that started up to this long before
#: the first result was read may have started after it.
_OUTPUT_LATENCY_S = 0.25
#: How long such a child is waited for: it may as well be a server that never exits.
_AMBIGUOUS_CHILD_TIMEOUT_S = 10.0


def list_children() -> set[int]:
    """Return the pids of this process's running children, adopted orphans included."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
    return set(processes.get_child_start_times())


def wait_for_children(ignored_pids: set[int]) -> None:
    """Return once every child but `ignored_pids` has exited. The runner enforces the timeout."""
    while list_children() - ignored_pids:
        time.sleep(_POLL_INTERVAL_S)


def get_uptime() -> float:
    """Return the time on the clock of `processes.get_child_start_times`."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def make_script_children_check(first_result_at: float) -> Callable[[], bool]:
    """Return a function that checks whether an exited script has children to wait for.

    Children that started before `first_result_at`, an uptime, are services such as TensorBoard.
    """
    ambiguous_until = time.monotonic() + _AMBIGUOUS_CHILD_TIMEOUT_S

    def has_late_children() -> bool:
        earliest = first_result_at
        if time.monotonic() < ambiguous_until:
            earliest -= _OUTPUT_LATENCY_S
        latest_start = -math.inf
        with suppress(ValueError):
            latest_start = max(processes.get_child_start_times().values())
        return latest_start > earliest

    return has_late_children
