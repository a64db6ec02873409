"""Kill and resume a run repeatedly, and compare its results with an uninterrupted run's.

python -m tests.support.kill_campaign 1000
"""

import csv
import json
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.processes import wait_until
from tests.support.project import Project

TRIAL_COUNT = 6
ITERATION_COUNT = 24
TRAINABLES = """
import json, os, time, tunecli

def advance_state(config, state):
    step = state["step"] + 1
    with open("computed", "a") as file:
        file.write(f"{step}\\n")
    time.sleep(0.002)
    return {"step": step, "value": (state["value"] * 31 + config["x"] + step) % 1009}

def save_state(state, directory):
    with open(directory + "/state", "w") as file:
        file.write(json.dumps(state)[:5])
        file.flush()
        time.sleep(0.002)
        file.write(json.dumps(state)[5:])

class Class(tunecli.Trainable):
    state = {"step": 0, "value": 0}
    def step(self):
        self.state = advance_state(self.config, self.state)
        due = self.state["step"] % 3 == 0
        return {**self.state, "timesteps_this_iter": 7, "should_checkpoint": due}
    def save_checkpoint(self, directory):
        save_state(self.state, directory)
    def load_checkpoint(self, directory):
        self.state = json.load(open(directory + "/state"))

def function(config, checkpoint_dir=None):
    state = json.load(open(checkpoint_dir + "/state")) if checkpoint_dir else Class.state
    while True:
        state = advance_state(config, state)
        if state["step"] % 3 == 0:
            with tunecli.checkpoint_dir(state["step"]) as directory:
                save_state(state, directory)
        yield {**state, "timesteps_this_iter": 7}
"""
SPEC = {
    "run": {"grid_search": ["t.py:Class", "t.py:function"]},
    "config": {"x": {"randint": [0, 1000]}},
    "num_samples": TRIAL_COUNT // 2,
    "seed": 1,
    "stop": {"training_iteration": ITERATION_COUNT},
    "max_failures": -1,
    "keep_checkpoints_num": 2,
    "checkpoint_score_attr": "value",
}
COMPARED_KEYS = ("training_iteration", "step", "value", "timesteps_total", "done")


def create_project(path):
    path.mkdir()
    project = Project(path)
    project.write("t.py", TRAINABLES)
    project.write("spec.json", json.dumps(SPEC))
    return project


def read_journal(project):
    path = project.path / "tune_results/spec/journal.jsonl"
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def read_final_state(project):
    finishes = Counter(
        event["trial"] for event in read_journal(project) if event["event"] == "Finished"
    )
    assert finishes == dict.fromkeys(range(TRIAL_COUNT), 1)
    state = []
    for directory, rows in zip(
        project.list_trial_directories(), project.read_results(), strict=True
    ):
        history = [[row[key] for key in COMPARED_KEYS] for row in rows]
        with (directory / "progress.csv").open() as file:
            table = [[row[key] for key in COMPARED_KEYS] for row in csv.DictReader(file)]
        assert table == [list(map(str, row)) for row in history]
        saved = {
            path.parent.name: path.read_text() for path in directory.glob("*checkpoint*/state")
        }
        state.append((directory.name, rows[0]["config"], history, saved))
    return state


def assert_nothing_checkpointed_was_redone(project):
    saved = Counter()
    starts = Counter()
    for event in read_journal(project):
        if event["event"] in ("Reported", "Saved") and "checkpoint" in event:
            saved[event["trial"]] = event["checkpoint"]["rows"]
        elif event["event"] == "Restored":
            assert event["rows"] == saved[event["trial"]], event
            starts[event["trial"], event["rows"] + 1] += 1
    for index, directory in enumerate(project.list_trial_directories()):
        steps = list(map(int, (directory / "computed").read_text().split()))
        for previous_step, step in zip([0, *steps], steps, strict=False):
            assert step == previous_step + 1 or starts[index, step], (directory, steps)


def kill_random_process(project, runner, rng):
    """Kill `runner`, its fork server or a trial. Return the kind of process, or None."""
    target = rng.choice(["runner", "runner", "trial", "fork_server"])
    with suppress(psutil.NoSuchProcess, IndexError):
        process = psutil.Process(runner.pid)
        if target != "runner":
            process = rng.choice(process.children())
        if target == "trial":
            process = rng.choice(
                [child for child in process.children() if "tune_results" in child.cwd()]
            )
        if process.status() != psutil.STATUS_ZOMBIE:
            process.kill()
            return target
    return None


def inject_kills(project, rng):
    """Finish the run in `project` despite random kills. Return their counts by process kind."""
    kill_counts = Counter()
    path = project.path / "tune_results/spec/journal.jsonl"

    def get_journal_size():
        return path.stat().st_size if path.exists() else 0

    while True:
        runner = project.start("run", "spec.json", "--resume", "-q", "-j", 2)
        target = None
        if get_journal_size() and rng.random() < 0.25:  # While it replays and repairs.
            time.sleep(rng.uniform(0.1, 0.4))
            target = kill_random_process(project, runner, rng)
            kill_counts[target] += 1
        while target != "runner" and runner.poll() is None:
            kill_size = get_journal_size() + rng.randrange(1, 12_000)
            wait_until(lambda: get_journal_size() >= kill_size or runner.poll() is not None)  # noqa: B023
            target = kill_random_process(project, runner, rng)
            kill_counts[target] += 1
        stderr = runner.communicate()[1]
        assert runner.returncode in (0, -9), stderr
        if runner.returncode == 0:
            del kill_counts[None]
            return kill_counts


def run_kill_campaign(min_kill_count, directory, seed=0):
    """Check runs in `directory` until `min_kill_count` kills. Return the counts by kind."""
    baseline = create_project(directory / "baseline")
    baseline.run_cli("run", "spec.json")
    expected = read_final_state(baseline)
    kill_counts = Counter()
    rng = random.Random(seed)
    while kill_counts.total() < min_kill_count:
        project = create_project(Path(tempfile.mkdtemp(dir=directory)) / "project")
        kill_counts += inject_kills(project, rng)
        assert read_final_state(project) == expected, project.path
        assert_nothing_checkpointed_was_redone(project)
        wait_until(lambda: not project.list_processes(), timeout=3)  # noqa: B023
    return kill_counts


if __name__ == "__main__":
    print(dict(run_kill_campaign(int(sys.argv[1]), Path(tempfile.mkdtemp()), seed=1)))
