import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.support.processes import signal_all, wait_until

ERROR_BY_FAILURE_MODE = {
    "raises": "ValueError: the cause",
    "exits": "SystemExit: 3",
    "exits_hard": "exited with status 0",
    "segfaults": "SIGSEGV",
    "is_killed": "SIGKILL",
    "reports_a_lock": "'a/lock' is a lock",
    "setup": "in setup",
    "save_checkpoint": "in save_checkpoint",
    "cleanup": "in cleanup",
    "hangs": "trial_timeout_s",
}


def test_runner_confines_every_failure_mode_to_its_trial(project):
    project.write(
        "t.py",
        """
        import ctypes, os, signal, sys, threading, tunecli
        class T(tunecli.Trainable):
            def fail_if(self, mode):
                if self.config["mode"] == mode:
                    raise ValueError("the cause")
            def setup(self, config):
                self.fail_if("setup")
            def step(self):
                self.fail_if("raises")
                match self.config["mode"]:
                    case "exits": sys.exit(3)
                    case "exits_hard": os._exit(0)
                    case "segfaults": ctypes.string_at(0)
                    case "is_killed": os.kill(os.getpid(), signal.SIGKILL)
                    case "reports_a_lock": return {"a": {"lock": threading.Lock()}}
                    case "hangs":
                        signal.signal(signal.SIGTERM, signal.SIG_IGN)
                        threading.Event().wait()
                return {"done": True}
            def save_checkpoint(self, directory):
                self.fail_if("save_checkpoint")
            def cleanup(self):
                self.fail_if("cleanup")
        """,
    )
    variants = {mode: {"mode": mode} for mode in [*ERROR_BY_FAILURE_MODE, "fine"]}
    timeout = {"eval": "0.2 if spec.config.mode == 'hangs' else 100"}
    spec = {"run": "t.py:T", "checkpoint_freq": 1, "variants": variants, "trial_timeout_s": timeout}
    project.write("spec.json", json.dumps(spec))
    [experiment] = project.run_cli_json("run", "spec.json", status=1)["experiments"]
    assert experiment["counts"] == {"ERROR": len(ERROR_BY_FAILURE_MODE), "TERMINATED": 1}
    for directory, expected in zip(
        project.list_trial_directories(), ERROR_BY_FAILURE_MODE.values(), strict=False
    ):
        error = (directory / "error.txt").read_text()
        assert expected in error and ("Traceback" not in error or "tunecli/" not in error)
    assert [path.name for path in project.list_trial_directories()[7].glob("*checkpoint*/")] == []
    assert (project.list_trial_directories()[7] / "result.json").read_text().count("\n") == 1


def test_max_failures_counts_retries(project):
    project.write("t.py", "def train(config):\n    yield {}\n    1 / 0")
    project.write("spec.yaml", "run: t.py:train\nmax_failures: 2")
    project.run_cli("run", "spec.yaml", status=1)
    assert (project.list_trial_directories()[0] / "error.txt").read_text().count("Failure #") == 3
    assert len(project.read_results()[0]) == 1


#: Starts a child in its own group and a daemon in another session, and then waits for a file.
TRAINABLE_WITH_CHILDREN = """
import os, signal, subprocess, time, tunecli
PROJECT_DIRECTORY = os.path.dirname(__file__)
def train(config):
    path = PROJECT_DIRECTORY + "/pids"
    for pid in open(path).read().split() if os.path.exists(path) else []:
        assert not os.path.exists(f"/proc/{pid}/cwd"), "an earlier trial's child is alive"
    child = subprocess.Popen(["sleep", "600"]).pid
    daemon = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)
    open(PROJECT_DIRECTORY + "/pids.new", "w").write(f"{os.getpid()} {child} {daemon.decode()}")
    os.rename(PROJECT_DIRECTORY + "/pids.new", PROJECT_DIRECTORY + "/pids")
    while not os.path.exists(PROJECT_DIRECTORY + "/release"):
        time.sleep(0.005)
    return 1
"""


def start_run_with_children(project):
    project.write("t.py", TRAINABLE_WITH_CHILDREN)
    project.write("spec.yaml", "run: t.py:train\nnum_samples: 3")
    runner = project.start("run", "spec.yaml", "-j", 1)
    wait_until((project.path / "pids").exists)
    return runner, psutil.Process(int((project.path / "pids").read_text().split()[0]))


def test_resume_waits_for_processes_of_killed_runner(project):
    runner, trial = start_run_with_children(project)
    assert "in use by another runner" in project.run_cli("resume", status=3).stderr
    fork_server = trial.parent()
    fork_server.suspend()
    runner.kill()
    runner.wait()
    assert project.run_cli_json("status")["experiments"][0]["counts"] == {
        "INTERRUPTED": 1,
        "PENDING": 2,
    }
    project.write("release", "")
    second_runner = project.start("resume", "-j", 1)
    lock = str(project.path / "tune_results/spec/.lock")
    wait_until(
        lambda: lock in [file.path for file in psutil.Process(second_runner.pid).open_files()]
    )
    fork_server.resume()
    assert "3 TERMINATED" in second_runner.communicate()[0]
    runner.communicate()


def test_fork_server_exit_fails_no_trial(project):
    runner, trial = start_run_with_children(project)
    trial.parent().kill()
    wait_until(lambda: (project.path / "pids").read_text().split()[0] != str(trial.pid))
    project.write("release", "")
    assert "3 TERMINATED" in runner.communicate()[0]
    assert not list(project.path.rglob("error.txt"))


BLOCKING_TRAINABLE = """
import os, signal, time, tunecli
PROJECT_DIRECTORY = os.path.dirname(__file__)
class T(tunecli.Trainable):
    def step(self):
        with open("computed", "a") as file:
            file.write(f"{self.iteration + 1} ")
        if self.iteration == 2:
            open(PROJECT_DIRECTORY + "/waiting", "w").close()
            while not os.path.exists(PROJECT_DIRECTORY + "/release"):
                time.sleep(0.005)
        return {}
    def save_checkpoint(self, directory):
        return {}
    def load_checkpoint(self, state):
        pass
"""


def start_blocked_run(project, *options):
    project.write("t.py", BLOCKING_TRAINABLE)
    project.write("spec.yaml", "run: t.py:T\nstop: {training_iteration: 5}")
    runner = project.start("run", "spec.yaml", *options)
    wait_until((project.path / "waiting").exists)
    return runner


def read_until(stream, text):
    assert any(text in line for line in stream)


@pytest.mark.parametrize(
    ("signal_number", "signal_trials_too"),
    [(signal.SIGINT, False), (signal.SIGTERM, False), (signal.SIGTERM, True)],
)
def test_interrupt_saves_checkpoint_and_repeats_no_step(project, signal_number, signal_trials_too):
    runner = start_blocked_run(project)
    if signal_trials_too:
        signal_all(project.list_processes(), signal.SIGTERM)
    else:
        runner.send_signal(signal_number)
    read_until(runner.stderr, "stopping")
    journal = project.path / "tune_results/spec/journal.jsonl"
    project.write("release", "")
    assert "tunecli resume tune_results/spec" in runner.communicate()[0]
    assert runner.returncode == 128 + signal_number
    assert '"Failed"' not in journal.read_text()
    project.run_cli("resume")
    assert (project.list_trial_directories()[0] / "computed").read_text() == "1 2 3 4 5 "


def test_signal_on_other_thread_wakes_runner(project):
    """The kernel may choose any thread for a signal that is sent to a stopped process."""
    runner = start_blocked_run(project, "-q", "--grace-period", 0)
    results = project.list_trial_directories()[0] / "result.json"
    process = psutil.Process(runner.pid)
    wait_until(lambda: results.exists() and results.read_text().count("\n") == 2)
    wait_until(lambda: process.status() == psutil.STATUS_SLEEPING)
    os.kill(process.threads()[-1].id, signal.SIGTERM)
    runner.communicate(timeout=40)  # A runner that missed the signal would block for longer.
    assert runner.returncode == 143


def test_second_interrupt_kills_trials(project):
    runner = start_blocked_run(project, "--grace-period", 1000)
    runner.send_signal(signal.SIGINT)
    read_until(runner.stderr, "stopping")
    wait_until(lambda: runner.send_signal(signal.SIGINT) or runner.poll() is not None)
    runner.communicate()
    assert runner.returncode in (130, -signal.SIGINT)
    assert project.run_cli_json("status")["experiments"][0]["counts"] == {"PENDING": 1}


@pytest.fixture
def enlarge_disk(project):
    """Mount a 1 MB filesystem for the results, and yield a function that enlarges it."""
    disk = project.path / "tune_results"
    disk.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]
    if os.geteuid() or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a small filesystem needs root")
    yield lambda: subprocess.run(["mount", "-o", "remount,size=64m", disk], check=True)
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("large_item", ["checkpoint", "result"])
def test_full_disk_stops_run_without_data_loss(project, enlarge_disk, large_item):
    project.write(
        "t.py",
        f"""
        import tunecli
        class T(tunecli.Trainable):
            def step(self):
                return {{"pad": "x" * {40_000 * (large_item == "result")}}}
            def save_checkpoint(self, directory):
                pad = "x" * {200_000 * (large_item == "checkpoint")}
                return {{"pad": pad, "at": self.iteration}}
            def load_checkpoint(self, state):
                assert state["at"] == self.iteration
        """,
    )
    project.write(
        "spec.yaml",
        "run: t.py:T\nstop: {training_iteration: 12}\ncheckpoint_freq: 2\nnum_samples: 2",
    )
    stderr = project.run_cli("run", "spec.yaml", status=3).stderr
    assert "tunecli resume" in stderr and "Traceback" not in stderr
    project.run_cli("resume", status=3)
    enlarge_disk()
    assert "damaged" not in project.run_cli("resume").stderr
    for rows in project.read_results():
        assert [row["training_iteration"] for row in rows] == list(range(1, 13))
    assert not list(project.path.rglob("error.txt"))
