"""`stop`, `add` and `update` against a real runner."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import wait_until
from tunecli.model.errors import TuneError
from tunecli.runner.control_client import request_add, request_stop, request_update
from tunecli.store import locks
from tunecli.store.control_requests import receive_request
from tunecli.store.manifest import is_experiment
from tunecli.store.reader import read_snapshot

TRAINABLE = """
    import time
    import tunecli

    class Counter(tunecli.Trainable):
        def step(self):
            time.sleep(0.01)
            return {"score": self.config["x"]}

        def save_checkpoint(self, directory):
            return {}

        def load_checkpoint(self, state):
            pass
"""
SPEC = """
    run: train.py:Counter
    config: {x: {uniform: [0, 1]}, y: {uniform: [0, 1]}}
    metric: score
    mode: max
    num_samples: 2
    stop: {training_iteration: 1000000}
"""


@pytest.fixture
def directory(project):
    project.write("train.py", TRAINABLE)
    project.write("spec.yaml", SPEC)
    return str(project.path / "tune_results/spec")


def wait_for_results(directory, indices):
    """Wait until the trials `indices` are running and have results, and return the state."""

    def get_state():
        if not is_experiment(directory):
            return None
        state = read_snapshot(directory).state
        running = state.trials_by_status["RUNNING"]
        return all(index in running and running[index].rows for index in indices) and state

    return wait_until(get_state)


def test_requests_take_effect_and_survive_a_kill(project, directory):
    runner = project.start("run", "spec.yaml", "-j", 1, "--set", "search_alg=gp")
    wait_for_results(directory, [0])
    assert "0.5" in project.run_cli("add", "--config", "{x: 0.5}").stdout
    project.run_cli("stop", "--trial", 0)
    state = wait_for_results(directory, [1])
    stopped, added = state.trials
    assert (stopped.status, stopped.reason) == ("TERMINATED", "stopped by user")
    assert stopped.at_checkpoint
    assert added.config["x"] == 0.5

    project.run_cli("update", "-j", 3, "--set", "num_samples=3")
    state = wait_for_results(directory, [1, 2, 3])
    assert state.trials[1].attempt == 1
    assert state.planned_trial_count == 4
    request_add(directory, "{x: 7}")
    runner.kill()
    runner.communicate()

    runner = project.start("resume", "--format", "json")
    wait_until(lambda: read_snapshot(directory).state.trials[3].attempt == 2)
    wait_for_results(directory, [1, 2, 3])
    request_update(directory, ["stop.training_iteration=2"], None)
    stdout, stderr = runner.communicate()
    assert runner.returncode == 0, stderr
    (experiment,) = json.loads(stdout)["experiments"]
    assert experiment["counts"] == {"TERMINATED": 5}
    assert experiment["best"]["config"]["x"] == 7


def test_rejected_requests_change_nothing_and_stop_interrupts(project, directory):
    runner = project.start("run", "spec.yaml", "-j", 2, "--set", "checkpoint_at_end=true")
    wait_for_results(directory, [0, 1])
    assert re.search(r"\d%", project.run_cli("status").stdout)
    for send, expected in [
        (lambda: request_stop(directory, ["0", "9"]), "'9'"),
        (lambda: request_add(directory, "{z: 1}"), "'z'"),
        (lambda: request_add(directory, "x=1"), "x=1"),
        (lambda: request_add(directory, "{x: {uniform: [0, 1]}}"), "operators"),
        (lambda: request_update(directory, ["num_samples=1"], 1), "num_samples"),
        (lambda: request_update(directory, ["config.x=1"], None), "config.x"),
        (lambda: request_update(directory, ["start_method=spawn"], None), "start_method"),
        (lambda: request_update(directory, ["resources_per_trial.cpu=999"], None), "999"),
    ]:
        with pytest.raises(TuneError, match=expected):
            send()
    with ThreadPoolExecutor(4) as senders:
        list(senders.map(lambda x: request_add(directory, f"{{x: {x}}}"), range(4)))
    request_stop(directory, [])
    runner.communicate()
    assert runner.returncode == 128 + signal.SIGINT
    state = read_snapshot(directory).state
    assert (state.closed_event.reason, state.jobs) == ("stopped by user", None)
    assert [trial.at_checkpoint for trial in state.trials] == [True, True]
    assert sorted(point.config["x"] for point in state.queued_points.values()) == [0, 1, 2, 3]
    assert not [name for name in os.listdir(directory) if name.startswith(".request")]
    with pytest.raises(TuneError, match=r"resume.* -j 2"):
        request_update(directory, [], 2)


def test_update_revives_trials_whose_limit_is_raised(project, directory):
    stop = "stop={training_iteration: 2}"
    project.write("train.py", TRAINABLE.replace("0.01", "self.trial_id == '00001' and 600"))
    runner = project.start("run", "spec.yaml", "-j", 2, "--set", stop, "--grace-period", 0)
    wait_until(
        lambda: (
            is_experiment(directory)
            and read_snapshot(directory).state.trials_by_status["TERMINATED"]
        )
    )
    request_update(directory, ["stop.training_iteration=5", "variants.wide.y=9"], None)
    request_stop(directory, ["1"])
    _, stderr = runner.communicate()
    assert runner.returncode == 0, stderr
    trials = read_snapshot(directory).state.trials
    assert [trial.iteration for trial in trials] == [5, 0, 5, 5]
    assert [trial.point.variant for trial in trials] == [None, None, "wide", "wide"]
    assert len((project.list_trial_directories()[0] / "result.json").read_text().splitlines()) == 5


def test_add_to_a_finished_run_is_run_by_resume(project, directory):
    project.run_cli(
        "run",
        "spec.yaml",
        "--set",
        "stop.training_iteration=1",
        "--set",
        "trial_name_creator='{x:.2f}'",
    )
    with pytest.raises(TuneError, match="trial_name_creator"):
        request_add(directory, "{x: text}")
    assert "tunecli resume" in request_add(directory, "{x: 3}")
    assert not locks.is_live(directory)
    (experiment,) = project.run_cli_json("resume")["experiments"]
    assert (experiment["counts"], experiment["best"]["value"]) == ({"TERMINATED": 3}, 3)


def test_request_of_a_killed_sender_is_dropped(tmp_path):
    (tmp_path / ".request").write_text('{"id": 1, "request": {"type": "Stop"}}\n')
    assert receive_request(str(tmp_path)) is None
    assert not os.listdir(tmp_path)
