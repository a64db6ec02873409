"""Operating-system process control: exit statuses, fork safety, and killing descendants."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Container
from contextlib import suppress

from tunecli.worker.bootstrap import PROCESS_TAG_VARIABLE

libc = ctypes.CDLL(None)

_IS_LINUX = sys.platform == "linux"
_HAS_CHILDREN_FILE = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
GPU_DEVICE_PREFIXES = ("/dev/nvidia", "/dev/kfd")
_EXEC_TIMEOUT_MS = 1000
# Indices in the result of `_read_stat`. Each is 3 less than the field's number in proc(5).
_STAT_STATE = 0
_STAT_PARENT_PID = 1
_STAT_START_TIME = 19
_STAT_VIRTUAL_SIZE = 20
_STAT_CODE_START = 23
_STAT_ENVIRONMENT_START = 47
_STAT_ENVIRONMENT_END = 48


def can_fork() -> bool:
    """Return False if a library has started a Python thread or opened a GPU in this process."""
    threading = sys.modules.get("threading")
    if threading and threading.active_count() > 1:
        return False
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith(GPU_DEVICE_PREFIXES):
                return False
    return True


def describe_exit(exit_code: int) -> str:
    """Return `exit_code`, negative for a signal, as text. Code compares `Failure.exit_code`."""
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    if -exit_code == signal.SIGKILL:
        return "killed by SIGKILL, perhaps for lack of memory"
    try:
        return f"killed by {signal.Signals(-exit_code).name}"
    except ValueError:
        return f"killed by signal {-exit_code}"


def become_subreaper() -> None:
    """Make orphaned descendants children of this process instead of init. Linux only."""
    if _IS_LINUX:
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def set_parent_death_signal() -> None:
    """Have the kernel send SIGKILL to this process when its parent exits. Linux only."""
    if _IS_LINUX:
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def signal_group(leader_pid: int, signal_number: int = signal.SIGKILL) -> None:
    """Send `signal_number` to the process group of `leader_pid`, if that group still exists."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader_pid, signal_number)


def kill_children(excluded_pids: Container[int] = ()) -> None:
    """Kill and reap all children except `excluded_pids`, and then the orphans of those children."""
    while True:
        pids = [pid for pid in _list_child_pids() if pid not in excluded_pids]
        if not pids:
            return
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for pid in pids:
            os.waitpid(pid, 0)


def kill_tagged_processes(process_tag: str) -> None:
    """Kill every process that has a fork server's `process_tag` in its environment.

    This finds the descendants of a fork server that has died, and so no longer adopts them.
    """
    entry = f"{PROCESS_TAG_VARIABLE}={process_tag}".encode()
    while True:
        pids = [pid for pid in _list_all_pids() if entry in _read_environment(pid)]
        if not pids:
            return
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def get_child_start_times() -> dict[int, float]:
    """Return the system uptime at which each running child of any thread started, by pid."""
    if _HAS_CHILDREN_FILE:
        pids = []
        for thread_id in os.listdir("/proc/self/task"):
            pids += _read_children_file(int(thread_id))
    else:
        pids = _list_child_pids()
    start_times = {}
    for pid in pids:
        stat = _read_stat(pid)
        if stat and stat[_STAT_STATE] != b"Z":
            start_times[pid] = int(stat[_STAT_START_TIME]) / os.sysconf("SC_CLK_TCK")
    return start_times


def _list_child_pids() -> list[int]:
    parent_pid = os.getpid()
    if _HAS_CHILDREN_FILE:
        return _read_children_file(parent_pid)
    child_pids = []
    for pid in _list_all_pids():
        stat = _read_stat(pid)
        if stat and int(stat[_STAT_PARENT_PID]) == parent_pid:
            child_pids.append(pid)
    return child_pids


def _read_children_file(thread_id: int) -> list[int]:
    return [int(pid) for pid in _read_proc_file(f"/proc/self/task/{thread_id}/children").split()]


def _read_environment(pid: int) -> bytes:
    """Return the environment of `pid`. It reads as empty during an `exec`, so retry until after."""
    for _ in range(_EXEC_TIMEOUT_MS):
        environment = _read_proc_file(f"/proc/{pid}/environ")
        if environment or _has_no_environment(pid):
            break
        time.sleep(0.001)
    return environment


def _has_no_environment(pid: int) -> bool:
    """Return whether `pid` has exited, is a kernel thread, or runs with an empty environment."""
    stat = _read_stat(pid)
    if not stat or int(stat[_STAT_VIRTUAL_SIZE]) == 0:
        return True
    is_exec_complete = int(stat[_STAT_CODE_START]) != 0
    return is_exec_complete and stat[_STAT_ENVIRONMENT_START] == stat[_STAT_ENVIRONMENT_END]


def _read_stat(pid: int) -> list[bytes]:
    """Return the fields of /proc/`pid`/stat that follow the command name."""
    return _read_proc_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _list_all_pids() -> list[int]:
    if not _IS_LINUX:
        return []
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _read_proc_file(path: str) -> bytes:
    """Return the content of `path`, or nothing if its process has exited or is inaccessible."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""
