"""Keeping a paused trial's process: the worker's side. See `executors/kept_workers.py`."""

import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tunecli.model.commands import StopRequest, WaitRequest
from tunecli.worker import processes, ranks
from tunecli.worker.channel import Channel
from tunecli.worker.protocol import Assignment, Suspended

_OOM_SCORE_PATH = Path("/proc/self/oom_score_adj")


def can_suspend_process() -> bool:
    """Return whether SIGSTOP to this process group would stop the trial and block nobody else."""
    if sys.platform != "linux" or ranks.has_started_ranks or _has_tracker_run():
        return False
    try:
        for pid in _list_process_tree(os.getpid()):
            if os.getpgid(pid) != os.getpid() or _holds_exclusive_resource(pid):
                return False
    except OSError:  # A descendant has just exited, or /proc is restricted.
        return False
    return True


def wait_for_assignment(channel: Channel) -> Assignment | None:
    """End the attempt, and wait on `channel` for the trial's next one. None means exit."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    processes.libc.fflush(None)
    peak_memory_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    with _raise_oom_score():
        channel.send(Suspended(peak_memory_bytes))
        message: Assignment | StopRequest | WaitRequest | None = channel.receive()
        while isinstance(message, StopRequest | WaitRequest):  # For the attempt that has ended.
            message = channel.receive()
    return message


@contextmanager
def _raise_oom_score() -> Iterator[None]:
    """Have the kernel kill this process, rather than a running trial, if memory runs out."""
    original_score = None
    with suppress(OSError):
        original_score = _OOM_SCORE_PATH.read_text()
        _OOM_SCORE_PATH.write_text("1000")
    yield
    if original_score:
        with suppress(OSError):
            _OOM_SCORE_PATH.write_text(original_score)


def _has_tracker_run() -> bool:
    """Return whether a W&B or MLflow run is active. Each attempt must open and close its own."""
    if getattr(sys.modules.get("wandb"), "run", None):
        return True
    get_active_run = getattr(sys.modules.get("mlflow"), "active_run", None)
    return bool(get_active_run and get_active_run())


def _list_process_tree(pid: int) -> list[int]:
    pids = [pid]
    for thread_directory in Path(f"/proc/{pid}/task").iterdir():
        for child_pid in (thread_directory / "children").read_text().split():
            pids += _list_process_tree(int(child_pid))
    return pids


def _holds_exclusive_resource(pid: int) -> bool:
    """Return whether `pid` has a GPU, a network socket or a file lock."""
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        path = f"/proc/{pid}/fd/{descriptor}"
        with suppress(FileNotFoundError):  # It was closed, as that of `listdir` is.
            target = os.readlink(path)
            if target.startswith(processes.GPU_DEVICE_PREFIXES):
                return True
            if target.startswith("socket:"):
                if not os.getxattr(path, "system.sockprotoname").startswith(b"UNIX"):
                    return True
            elif "\nlock:" in Path(f"/proc/{pid}/fdinfo/{descriptor}").read_text():
                return True
    return False
