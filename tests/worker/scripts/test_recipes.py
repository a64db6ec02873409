"""Tests that run the code blocks of docs/recipes.md unchanged."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest
import yaml

from tests.support.processes import signal_all, wait_until
from tests.support.project import REPOSITORY_ROOT
from tests.support.script_sources import SAVES_ON_SIGTERM


def read_code_block(language):
    return re.search(
        rf"```{language}\n(.*?)```", (REPOSITORY_ROOT / "docs/recipes.md").read_text(), re.S
    )[1]


def start_bash(project, script, **variables):
    env = project.env | {"PATH": f"{project.path}{os.pathsep}{project.env['PATH']}"} | variables
    return subprocess.Popen(["bash", "-c", script], cwd=project.path, env=env)


@pytest.mark.slow
@pytest.mark.parametrize(("lr", "status"), [("0.1", 0), ("0.0001", 1)])
def test_github_workflow_gates_on_metric(project, lr, status):
    for checkout, rate in (("base", "0.1"), ("change", lr)):
        spec = read_code_block("yaml").replace("lr: 0.1", f"lr: {rate}")
        directory = project.write(f"{checkout}/gate.yaml", spec).parent
        shutil.copy(REPOSITORY_ROOT / "experiments/script/train.py", directory)
    steps = yaml.safe_load(read_code_block("text"))["jobs"]["gate"]["steps"]
    commands = [step["run"] for step in steps if step.get("run", "").startswith("tunecli")]
    statuses = [
        start_bash(project, command, GITHUB_STEP_SUMMARY="summary").wait() for command in commands
    ]
    assert statuses == [0, 0, status]
    assert "| accuracy" in (project.path / "summary").read_text()
    assert ("<failure" in (project.path / "gate.xml").read_text()) == bool(status)


@pytest.mark.slow
@pytest.mark.parametrize("event", ["time limit", "pre-emption"])
def test_slurm_job_resumes_after_requeue(project, read_column, event):
    project.write("t.py", SAVES_ON_SIGTERM)
    project.write("spec.yaml", json.dumps({"command": "python t.py", "resume_args": "--resume"}))
    project.write("scontrol", '#!/bin/sh\necho "$@" >> scontrol_log').chmod(0o755)
    scontrol_log = project.write("scontrol_log", "")
    job = start_bash(project, read_code_block("bash"), SLURM_JOB_ID="42")
    wait_until(
        lambda: any(path.stat().st_size for path in project.path.glob("*/spec/*/result.json"))
    )
    if event == "time limit":
        job.send_signal(signal.SIGUSR1)
    else:
        signal_all(project.list_processes(), signal.SIGTERM)
    assert job.wait() == 143
    assert start_bash(project, read_code_block("bash"), SLURM_JOB_ID="42").wait() == 0
    assert read_column("training_iteration") == [1, 2, 3]
    assert scontrol_log.read_text() == ("requeue 42\n" if event == "time limit" else "")
