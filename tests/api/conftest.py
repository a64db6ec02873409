import subprocess
import sys

import pytest


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TUNE_RESULT_DIR", raising=False)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setattr("tunecli.registry.trainables", {})
    monkeypatch.setattr("tunecli.registry.environments", {})


@pytest.fixture
def program(project):
    """Return a function that starts a Python program in the project."""

    def start_program(text, name="main.py"):
        project.write(name, text)
        return subprocess.Popen(
            [sys.executable, name],
            cwd=project.path,
            env=project.env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    return start_program
