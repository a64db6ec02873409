import json
import signal
import sys

import pytest

from tests.support.processes import signal_all, wait_until
from tests.support.script_sources import SAVES_ON_SIGTERM

CRASHES_ONCE = """
    import json, os, sys
    saved = os.path.join(sys.argv[1], "epoch")
    resumed, first = "--resume" in sys.argv, not os.path.exists(saved)
    if "--preamble" in sys.argv:
        print(json.dumps({"argv": sys.argv}))
    for epoch in range(int(open(saved).read()) + 1 if resumed else 1, 7):
        print(json.dumps({"training_iteration": epoch, "first": first, "timesteps_this_iter": 10}))
        if epoch == 2:
            open(saved, "w").write("2")
        if epoch == 4 and first:
            sys.exit(3)
"""


def start_script(project, command, **spec):
    project.write("spec.yaml", json.dumps({"command": command, **spec}))
    runner = project.start("run", "spec.yaml")
    wait_until(
        lambda: any(path.stat().st_size for path in project.path.glob("*/spec/*/result.json"))
    )
    return runner


def test_retry_restarts_script_without_resume_args(project, run_script, read_column):
    project.write("t.py", CRASHES_ONCE)
    run_script("python t.py {checkpoint_dir}", max_failures=1)
    assert read_column("training_iteration") == [1, 2, 3, 4, 5, 6]
    assert not any(read_column("first"))


@pytest.mark.parametrize("preamble", ["", "--preamble"])
def test_resumed_script_replaces_repeated_results(project, run_script, preamble):
    project.write("t.py", CRASHES_ONCE)
    run_script(f"python t.py {{checkpoint_dir}} {preamble}", max_failures=1, resume_args="--resume")
    rows = [row for row in project.read_results()[0] if "first" in row]
    assert [row["training_iteration"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert [row["first"] for row in rows] == [True, True, False, False, False, False]
    assert rows[-1]["timesteps_total"] == 60


def test_resumed_script_without_output_keeps_results(project, run_script, read_column):
    project.write("t.sh", '[ "$2" ] && exit\necho \'{"x": 1}\'\ntouch "$1/done"\nexit 1')
    spec = {"max_failures": 1, "resume_args": "--resume", "metric": "x", "mode": "max"}
    run_script("sh t.sh {checkpoint_dir}", **spec)
    assert read_column("x") == [1]


@pytest.mark.parametrize("command", ["python t.py", "sh wrapper.sh", "python new_group.py"])
def test_interrupted_script_reports_results_until_exit(project, read_column, command):
    project.write("t.py", SAVES_ON_SIGTERM)
    project.write("new_group.py", "import os\nos.setpgrp()\nimport t")
    project.write("wrapper.sh", f"'{sys.executable}' t.py --wrapped \"$@\"\nexit $?")
    runner = start_script(project, command, resume_args="--resume")
    runner.send_signal(signal.SIGINT)
    runner.communicate()
    assert runner.returncode == 130
    assert read_column("training_iteration") == [1, 2]
    project.run_cli("resume")
    assert read_column("training_iteration") == [1, 2, 3]


@pytest.mark.parametrize("command", ["python t.py", "sh t.sh"])
def test_sigterm_to_all_processes_requeues_trial(project, command):
    project.write("t.py", SAVES_ON_SIGTERM)
    project.write("t.sh", "echo '{\"x\": 1}'\nexec sleep 600")
    runner = start_script(project, command)
    processes = project.list_processes()
    script_pid = project.read_results()[0][0]["pid"]
    signal_all(
        sorted(
            processes, key=lambda process: (process.pid == runner.pid, process.pid == script_pid)
        ),
        signal.SIGTERM,
    )
    runner.communicate()
    assert runner.returncode == 143
    assert not (project.list_trial_directories()[0] / "error.txt").exists()
    assert project.run_cli_json("status")["experiments"][0]["counts"] == {"PENDING": 1}


def test_script_descendants_exit_when_runner_is_killed(project):
    project.write("t.sh", "setsid sleep 600 &\necho '{\"x\": 1}'\nsleep 600")
    runner = start_script(project, "sh t.sh")
    runner.kill()
    runner.communicate()
    assert wait_until(lambda: not project.list_processes())
