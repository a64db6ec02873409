"""Stopping a script that trains past its full length without truncating the model it saves."""

import glob
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

_POLL_INTERVAL_S = 0.02
#: A directory that changed this recently may be between two files of one save.
_QUIET_PERIOD_S = 0.1
#: A script with shorter iterations never has a quiet period.
_QUIET_TIMEOUT_S = 1.0
_OPEN_FILE_TIMEOUT_S = 60.0


def list_open_files(directory: str) -> set[str]:
    """Return the paths under `directory` that descendants of this process have open."""
    prefix = os.path.join(os.path.realpath(directory), "")
    paths = set()
    for pid in _list_descendants(os.getpid()):
        for link in glob.glob(f"/proc/{pid}/fd/*"):
            with suppress(OSError):
                paths.add(os.readlink(link))
    return {path for path in paths if path.startswith(prefix)}


def stop_between_saves(directory: str, log_paths: set[str], stop: Callable[[], None]) -> None:
    """Call `stop` once no descendant is writing in `directory`, other than to `log_paths`.

    Descendants are suspended during each check, so that no save starts between it and `stop`.
    """
    started_at = time.monotonic()
    while True:
        pids = _list_descendants(os.getpid())
        _signal_processes(pids, signal.SIGSTOP)
        try:
            time.sleep(_POLL_INTERVAL_S)  # A system call in progress completes first.
            waited_s = time.monotonic() - started_at
            is_saving = waited_s < _OPEN_FILE_TIMEOUT_S and list_open_files(directory) - log_paths
            if not is_saving and (waited_s > _QUIET_TIMEOUT_S or _is_quiet(directory)):
                stop()
                return
        finally:
            _signal_processes(pids, signal.SIGCONT)
        time.sleep(_QUIET_PERIOD_S)


def kill_descendants() -> None:
    """Send SIGKILL to what remains of an exited script, so that nothing writes any more."""
    _signal_processes(_list_descendants(os.getpid()), signal.SIGKILL)


def _is_quiet(directory: str) -> bool:
    changed_after = time.time() - _QUIET_PERIOD_S
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(OSError):
                if os.lstat(os.path.join(parent, name)).st_mtime > changed_after:
                    return False
    return True


def _list_descendants(pid: int) -> list[int]:
    pids = []
    for path in glob.glob(f"/proc/{pid}/task/*/children"):
        with suppress(OSError), open(path) as file:
            for child in map(int, file.read().split()):
                pids += [child, *_list_descendants(child)]
    return pids


def _signal_processes(pids: list[int], signal_number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal_number)
