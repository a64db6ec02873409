"""Builds a runner and its executor from the options that the CLI and the Python API share."""

from collections.abc import Mapping

from tunecli.executors.base import Executor
from tunecli.runner.loop import DEFAULT_GRACE_PERIOD_S, Runner
from tunecli.runner.observer import Observer
from tunecli.worker.bootstrap import ForkServerProcess


def build_runner(
    display: Observer,
    *,
    fork_server: ForkServerProcess | None,
    ray_address: str | None,
    slurm: str | Mapping[str, object] | None,
    slurm_jobs: int | None,
    cpus: float | None,
    gpus: int | None,
    custom_resources: dict[str, float] | None,
    jobs: int | None,
    grace_period_s: float | None,
    fail_fast: bool = False,
) -> Runner:
    """Return a runner for SLURM jobs, for the Ray cluster at `ray_address`, or for this machine.

    Args:
        display: Shows progress and notes.
        fork_server: A prestarted process for the local executor, which takes ownership of it.
        ray_address: The Ray cluster to connect to, if any.
        slurm: The `sbatch` options of the jobs that run the trials, if any.
        slurm_jobs: The maximum number of those jobs, or None for 1.
        cpus: This machine's CPU count, or None to detect it.
        gpus: This machine's GPU count, or None to detect it.
        custom_resources: This machine's capacity of other resources.
        jobs: The maximum number of concurrent trials, or None for what the resources allow.
        grace_period_s: How long an interrupted trial gets to checkpoint, or None for the default.
        fail_fast: Whether a trial's final failure stops all experiments.
    """
    executor: Executor
    if slurm is not None:
        from tunecli.executors.slurm import start_executor

        executor = start_executor(slurm, slurm_jobs)
    elif ray_address is None:
        from tunecli.executors.local import LocalExecutor
        from tunecli.executors.machine import Machine

        executor = LocalExecutor(Machine(cpus, gpus, custom_resources, jobs), fork_server)
    else:
        from tunecli.executors.cluster import connect

        executor = connect(ray_address)
    if grace_period_s is None:
        grace_period_s = DEFAULT_GRACE_PERIOD_S
    jobs_raise_cpus = ray_address is None and cpus is None
    return Runner(executor, [display], jobs, grace_period_s, fail_fast, jobs_raise_cpus)
