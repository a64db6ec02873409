"""Waiting for conditions, and inspecting and signalling processes."""

import time
from contextlib import suppress

import psutil


def wait_until(condition, timeout=120):
    """Return the first truthy value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def has_ended(process):
    """An orphan may stay a zombie for long: not every container's first process reaps."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def signal_all(processes, number):
    """Tolerate exited processes: the first to receive the signal may terminate the others."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
