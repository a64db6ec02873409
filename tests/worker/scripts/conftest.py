import json
import os
import sys

import pytest


@pytest.fixture
def project(project):
    """Put the tests' interpreter first on the PATH, whether or not its environment is active."""
    project.env["PATH"] = os.path.dirname(sys.executable) + os.pathsep + project.env["PATH"]
    return project


@pytest.fixture
def run_script(project):
    """Return a function that writes spec.yaml for a `command`, and runs it."""

    def write_and_run(command, *options, status=0, env=None, **spec):
        project.write("spec.yaml", json.dumps({"command": command, **spec}))
        return project.run_cli("run", "spec.yaml", *options, status=status, env=env)

    return write_and_run


@pytest.fixture
def read_column(project):
    """Return a function that lists one key's value in each result of the only trial."""

    def read_values(key):
        [results] = project.read_results()
        return [result.get(key) for result in results]

    return read_values
