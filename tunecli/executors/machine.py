"""Detecting the CPUs, memory and GPUs that this process may use."""

import os
from collections.abc import Iterator

from tunecli.executors.gpus import find_gpus
from tunecli.model.plan import Resources

_CGROUP_ROOT = "/sys/fs/cgroup"
#: For cgroup v2 and v1: the files of the limit and the usage, and the reclaimable cache's field.
_CGROUP_MEMORY_NAMES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


class Machine:
    """The resources of the local machine.

    Args:
        cpus: The CPU count, or None to detect it.
        gpus: The GPU count, or None to detect it.
        custom: The capacity of other resources. It may override the detected "memory".
        jobs: The requested concurrency. A detected CPU count is raised to it.
    """

    def __init__(
        self,
        cpus: float | None = None,
        gpus: int | None = None,
        custom: Resources | None = None,
        jobs: int | None = None,
    ) -> None:
        if cpus is None:
            cpus = max(count_usable_cpus(), jobs or 0)
        self.gpus = find_gpus(gpus)
        self.capacity: Resources = {"cpu": cpus}
        if self.gpus.devices:
            self.capacity["gpu"] = len(self.gpus.devices)
        self.capacity["memory"] = get_usable_memory()
        self.capacity.update(custom or {})


def count_usable_cpus(cgroup_root: str = _CGROUP_ROOT) -> int:
    """Return the minimum of the CPU affinity, the quotas under `cgroup_root` and SLURM's limit."""
    limits = [os.process_cpu_count() or 1]
    slurm_limit = _get_limit("SLURM_CPUS_PER_TASK") or _get_limit("SLURM_CPUS_ON_NODE")
    if slurm_limit:
        limits.append(slurm_limit)
    for directory in _iter_cgroup_directories(cgroup_root, "cpu"):
        words = _read_words(directory, "cpu.max")
        if not words:  # cgroup v1.
            words = _read_words(directory, "cpu.cfs_quota_us")
            words += _read_words(directory, "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            quota, period = map(int, words)
            limits.append(quota // period)
    return max(1, min(limits))


def get_usable_memory(cgroup_root: str = _CGROUP_ROOT) -> int:
    """Return the minimum, in bytes, of the RAM, the limits under `cgroup_root` and SLURM's."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    slurm_megabytes = _get_limit("SLURM_MEM_PER_NODE")
    if not slurm_megabytes:
        slurm_megabytes = _get_limit("SLURM_MEM_PER_CPU") * _get_limit("SLURM_CPUS_ON_NODE")
    if slurm_megabytes:
        limits.append(slurm_megabytes << 20)
    for directory in _iter_cgroup_directories(cgroup_root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += [int(word) for word in _read_words(directory, name) if word.isdigit()]
    return min(limits)


def get_available_memory(cgroup_root: str = _CGROUP_ROOT) -> int:
    """Return the bytes that can be allocated without swapping, in the cgroups of `cgroup_root`."""
    amounts = [_read_field("/proc", "meminfo", "MemAvailable:") * 1024]
    for directory in _iter_cgroup_directories(cgroup_root, "memory"):
        for limit_name, usage_name, cache_field in _CGROUP_MEMORY_NAMES:
            words = _read_words(directory, limit_name) + _read_words(directory, usage_name)
            if len(words) == 2 and words[0].isdigit():
                cache_bytes = _read_field(directory, "memory.stat", cache_field)
                amounts.append(int(words[0]) - int(words[1]) + cache_bytes)
    return min(amounts)


def get_thread_variables(resources: Resources, environment: dict[str, str]) -> dict[str, str]:
    """Return the thread-count variables for a trial's `resources` that `environment` lacks."""
    if "OMP_NUM_THREADS" in environment:  # The other libraries default to this variable.
        return {}
    thread_count = str(max(1, int(resources.get("cpu", 0))))
    return {name: thread_count for name in _THREAD_VARIABLES if name not in environment}


def _get_limit(variable: str) -> int:
    """Return the integer in the environment `variable`, or 0 if it has none."""
    value = os.environ.get(variable, "")
    if value.isdigit():
        return int(value)
    return 0


def _iter_cgroup_directories(root: str, controller: str) -> Iterator[str]:
    """Yield this process's cgroup for `controller` and its ancestors, in the v1 and v2 layouts."""
    for line in _read_words("/proc/self", "cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        directory = root
        for component in [controllers, *filter(None, path.split("/"))]:
            directory = os.path.join(directory, component)
            yield directory


def _read_field(directory: str, name: str, field: str) -> int:
    """Return the integer that follows the word `field` in a file, or 0 if it has none."""
    words = _read_words(directory, name)
    if field not in words:
        return 0
    return int(words[words.index(field) + 1])


def _read_words(directory: str, name: str) -> list[str]:
    try:
        with open(os.path.join(directory, name)) as file:
            return file.read().split()
    except OSError:
        return []
