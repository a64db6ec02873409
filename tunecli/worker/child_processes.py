"""The default start method of `multiprocessing` in a trial.

Python's default, `forkserver`, starts children that import everything from disk. They would import
torch again, and miss the trial's seed and the definitions that arrived pickled by value.
"""

import os
import sys
from typing import Any

#: `st_nlink` of /proc/self/task is 2 plus the thread count.
_SINGLE_THREAD_LINK_COUNT = 3
_PYTHON_DEFAULT = "forkserver" if sys.platform == "linux" else "spawn"

_parent_had_threads = False


def get_chosen_start_method() -> str | None:
    """Return the start method that this process has set, unless it is Python's default."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None:
        return None
    method: str | None = multiprocessing.get_start_method(allow_none=True)
    # Any use of multiprocessing sets the default, so that one does not show a choice.
    if method == _PYTHON_DEFAULT:
        return None
    return method


def set_default_start_method(multiprocessing: Any, method: str | None) -> None:
    """Make `method`, or `fork` on Linux, the default. `set_start_method` can still be called."""
    if method is None and sys.platform != "linux":
        return
    default_context = multiprocessing.context._default_context
    default_context._default_context = multiprocessing.get_context(method or "fork")
    if sys.platform == "linux":
        os.register_at_fork(before=_count_threads, after_in_child=_limit_openmp_threads)


def _count_threads() -> None:
    global _parent_had_threads
    _parent_had_threads = os.stat("/proc/self/task").st_nlink > _SINGLE_THREAD_LINK_COUNT


def _limit_openmp_threads() -> None:
    """Use one thread, since a parallel region in a fork would wait for the parent's threads."""
    if not _parent_had_threads:
        return
    torch = sys.modules.get("torch")
    if torch and hasattr(torch, "set_num_threads") and torch.get_num_threads() > 1:
        torch.set_num_threads(1)
    if os.environ.get("OMP_NUM_THREADS") != "1":
        from threadpoolctl import threadpool_limits

        threadpool_limits(1, user_api="openmp")
