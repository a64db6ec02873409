import pytest

from tests.support.project import Project
from tests.support.storage_runs import (
    make_sitecustomize_env,
    read_trial_outputs,
    write_chain_project,
)

pytest.importorskip("fsspec")


@pytest.fixture(scope="session")
def baseline_outputs(tmp_path_factory):
    """The trial outputs of a run without uploads or faults."""
    project = write_chain_project(Project(tmp_path_factory.mktemp("baseline_outputs")))
    project.run_cli("run", "spec.json", "-q")
    return read_trial_outputs(project)


@pytest.fixture
def bucket(tmp_path):
    """A directory for file:// URLs."""
    return tmp_path / "bucket"


@pytest.fixture
def zero_retry_timeout_env(project):
    """Environment variables with which a command does not retry a failed storage operation."""
    return make_sitecustomize_env(project, "tunecli.store.remote.filesystem.RETRY_TIMEOUT_S", 0)
