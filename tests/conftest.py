import os
import signal
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings

from tests.support.processes import signal_all, wait_until
from tests.support.project import Project

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    project = Project(tmp_path / "project")
    yield project
    _, leaked = psutil.wait_procs(project.list_processes(), timeout=0)
    try:
        wait_until(lambda: not leaked or not project.list_processes(), timeout=10)
    finally:
        signal_all(project.list_processes() if leaked else (), signal.SIGKILL)


@pytest.fixture
def test_data():
    if not os.environ.get("TUNECLI_TEST_DATA"):
        pytest.skip("TUNECLI_TEST_DATA does not name the directory of outside data")
    return Path(os.environ["TUNECLI_TEST_DATA"])
