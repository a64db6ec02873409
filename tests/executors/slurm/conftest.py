import signal
from contextlib import closing

import pytest

from tests.support.cluster import slurm
from tests.support.cluster.network import attach_project
from tests.support.processes import signal_all, wait_until


@pytest.fixture(scope="module")
def shared_cluster():
    reason = slurm.get_skip_reason()
    if reason:
        pytest.skip(reason)
    with closing(slurm.SlurmCluster(cpu_count=2)) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, project):
    """The module's SLURM cluster, on whose network `project` runs its commands."""
    attach_project(project, shared_cluster)
    shared_cluster.run_options = ("--slurm", "partition=main")
    yield shared_cluster
    # Jobs and processes remain only after a failure.
    shared_cluster.run_command("scancel", "--partition=main")
    signal_all(project.list_processes(), signal.SIGKILL)
    wait_until(lambda: not shared_cluster.list_jobs())
