"""Running trials in SLURM jobs, which join a private Ray cluster as nodes of a `RayExecutor`.

this machine:  RayExecutor - SlurmAutoscaler (sbatch, squeue, scancel);  the head process
each job:      the node process - Ray's node - NodeActor
"""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

from tunecli.model.errors import TuneError, import_extra

if TYPE_CHECKING:
    from tunecli.executors.base import Executor


def start_executor(options: str | Mapping[str, object], max_job_count: int | None) -> Executor:
    """Return an executor that runs up to `max_job_count` jobs, by default 1, with `options`.

    Raises:
        TuneError: `options` are invalid, or `sbatch` is missing or rejects them.
    """
    from tunecli.executors.slurm.commands import SlurmClient
    from tunecli.executors.slurm.options import parse_sbatch_options

    client = SlurmClient(parse_sbatch_options(options), f"tunecli-{os.urandom(4).hex()}")
    client.check_submission()
    if import_extra("ray", "ray", "--slurm").is_initialized():
        raise TuneError("slurm starts a Ray cluster of its own: call ray.shutdown() first")
    from tunecli.executors.cluster.executor import RayExecutor
    from tunecli.executors.slurm.autoscaler import SlurmAutoscaler
    from tunecli.executors.slurm.private_cluster import PrivateCluster

    with ExitStack() as exit_stack:
        cluster = PrivateCluster(client)
        exit_stack.callback(cluster.close)
        autoscaler = SlurmAutoscaler(client, cluster.submit_node_job, max_job_count or 1)
        exit_stack.pop_all()
    return RayExecutor(cluster, autoscaler)
