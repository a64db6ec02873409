"""The runner's limit on open file descriptors, and how many trials fit within it."""

import os
import resource
from collections.abc import Sequence
from contextlib import suppress

from tunecli.worker.channel import MAX_DESCRIPTORS
from tunecli.worker.protocol import Job

#: Child processes inherit the soft limit, and some close every descriptor below it one by one.
_MAX_SOFT_LIMIT = 65_536
#: For the files and connections that the store, uploads and callbacks open briefly.
_RESERVED_COUNT = 32
#: The sockets of one pool's spare workers.
_RESERVED_COUNT_PER_POOL = MAX_DESCRIPTORS + 2


def raise_descriptor_limit() -> None:
    """Raise this process's soft limit on open files towards its hard limit. Never lower it."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_limit = _MAX_SOFT_LIMIT
    if hard_limit != resource.RLIM_INFINITY:
        new_limit = min(new_limit, hard_limit)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < new_limit:
        with suppress(ValueError, OSError):  # A sandbox may forbid it.
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


def compute_trial_limit(pool_jobs: Sequence[Job]) -> int | None:
    """Return how many concurrent trials the free descriptors allow: at least 1, None if unlimited.

    `pool_jobs` has the job of each process pool.
    """
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY or not pool_jobs:
        return None
    reserved_count = _RESERVED_COUNT + _RESERVED_COUNT_PER_POOL * len(pool_jobs)
    free_count = soft_limit - len(os.listdir("/dev/fd")) - reserved_count
    return max(1, free_count // max(map(_count_trial_descriptors, pool_jobs)))


def _count_trial_descriptors(job: Job) -> int:
    """Count the worker's socket and, if `job` has secrets, a pipe and a file for each log."""
    if not job.secrets:
        return 1
    log_count = len(set(job.log_files))
    if job.reuse_actors:  # The previous trial's logs stay open until the next one has started.
        log_count *= 2
    return 1 + 2 * log_count
