"""Time in which the runner did not run, and clock steps, do not count against trials."""

import signal
import time

import pytest

from tests.support.processes import wait_until

TRAINABLE = """
    import os, time
    def train(config):
        yield {"x": 1}
        while not os.path.exists("../../../release"):
            time.sleep(0.01)
        yield {"x": 2}
"""
STEPPING_CLOCK = """
    import os, time
    real_time = time.time
    flag_path = os.environ["CLOCK_FLAG_PATH"]
    time.time = lambda: real_time() + int(os.environ["CLOCK_STEP"]) * os.path.exists(flag_path)
"""


@pytest.mark.parametrize("step_s", [7200, -7200])
def test_clock_step_costs_no_timeout_or_budget(project, step_s):
    project.write("t.py", TRAINABLE)
    project.write("clock/sitecustomize.py", STEPPING_CLOCK)
    project.write("spec.yaml", "run: t.py:train\ntrial_timeout_s: 600\ntime_budget_s: 600")
    flag_path = project.path / "stepped"
    env = {"PYTHONPATH": str(project.path / "clock"), "CLOCK_FLAG_PATH": str(flag_path)}
    runner = project.start("run", "spec.yaml", env=env | {"CLOCK_STEP": str(step_s)})
    journal = project.path / "tune_results/spec/journal.jsonl"
    wait_until(lambda: journal.exists() and "Reported" in journal.read_text())
    flag_path.touch()
    wait_until(lambda: "ClockStepped" in journal.read_text())
    project.write("release", "")
    runner.communicate()
    assert runner.returncode == 0
    assert [row["x"] for row in project.read_results()[0]] == [1, 2]
    project.run_cli("resume", "--set", "num_samples=2")
    assert len(project.list_trial_directories()) == 2


@pytest.mark.slow
def test_suspended_runner_costs_no_timeout(project):
    project.write("t.py", TRAINABLE)
    project.write("spec.yaml", "run: t.py:train\ntrial_timeout_s: 4")
    runner = project.start("run", "spec.yaml")
    wait_until(lambda: list(project.path.rglob("result.json")))
    runner.send_signal(signal.SIGSTOP)
    time.sleep(5)  # The suspension itself.
    runner.send_signal(signal.SIGCONT)
    project.write("release", "")
    stdout, stderr = runner.communicate()
    assert runner.returncode == 0, stdout + stderr
