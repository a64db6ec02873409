import signal

import pytest

from tests.support.cluster.network import attach_project
from tests.support.cluster.sandbox import start_cluster
from tests.support.processes import signal_all, wait_until


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with start_cluster(tmp_path_factory) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, project):
    """The module's cluster, on whose network `project` runs its commands."""
    attach_project(project, shared_cluster)
    yield shared_cluster
    signal_all(project.list_processes(), signal.SIGKILL)  # There are some only after a failure.
    wait_until(lambda: not shared_cluster.list_remaining_resources())
