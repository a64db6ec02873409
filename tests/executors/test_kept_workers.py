"""Paused trials continue in their processes, with the results that new processes would give."""

import json
import signal

import psutil
import pytest

from tests.support.processes import has_ended, wait_until
from tunecli.executors import kept_workers, machine

TRAINABLES = """
import fcntl, json, os, random, tempfile, time
import tunecli

def log_call(name):
    with open(os.path.join(tunecli.get_trial_dir(), "calls.txt"), "a") as file:
        print(name, file=file)

class Model(tunecli.Trainable):
    def setup(self, config):
        log_call("setup")
        self.offset = random.random()
        self.rate = config["rate"]
        self.score = 0
    def step(self):
        self.score += self.rate * (random.random() + self.offset)
        return {"score": self.score}
    def save_checkpoint(self, directory):
        return {"score": self.score}
    def load_checkpoint(self, checkpoint):
        self.score = checkpoint["score"]
    def cleanup(self):
        log_call("cleanup")

class Resettable(Model):
    def reset_config(self, config):
        self.rate = config["rate"]
        return True

class Unsaved(Model):
    def setup(self, config):
        super().setup(config)
        self.optimizer = {"momentum": [0]}
    def step(self):
        self.optimizer["momentum"][0] += 1
        self.score += self.optimizer["momentum"][0]
        return super().step()

class Locking(Model):
    def setup(self, config):
        super().setup(config)
        self.lock_file = open("../../../lock", "w")
        fcntl.flock(self.lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)

class Blocking(Model):
    def step(self):
        while self.trial_id == "00001" and not os.path.exists("../../../continue"):
            time.sleep(0.01)
        return super().step()

class Overwriting(Model):
    def cleanup(self):
        with open("result.json", "w") as file:
            file.write("summary")

def train_torch(config):
    import torch

    log_call("setup")
    model = torch.nn.Linear(4, 1)
    saved = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)}
    optimizer = saved["optimizer"]
    if not config["saves_optimizer"]:
        del saved["optimizer"]
    loader = torch.utils.data.DataLoader(torch.randn(16, 4), 4, shuffle=True)
    if checkpoint := tunecli.get_checkpoint():
        for name, item in saved.items():
            item.load_state_dict(torch.load(os.path.join(checkpoint.path, name)))
    try:
        for _ in range(100):
            for batch in loader:
                optimizer.zero_grad()
                loss = model(batch).square().mean()
                loss.backward()
                optimizer.step()
            with tempfile.TemporaryDirectory() as directory:
                for name, item in saved.items():
                    torch.save(item.state_dict(), os.path.join(directory, name))
                tunecli.report({"score": -loss.item()}, checkpoint=directory)
    finally:
        log_call("cleanup")

def load_score():
    log_call("setup")
    checkpoint = tunecli.get_checkpoint()
    if checkpoint is None:
        return 0
    with open(os.path.join(checkpoint.path, "score.json")) as file:
        return json.load(file)

def save_score(directory, score):
    with open(os.path.join(directory, "score.json"), "w") as file:
        json.dump(score, file)

def train(config):
    score = load_score()
    try:
        while True:
            score += config["rate"] * random.random()
            with tempfile.TemporaryDirectory() as directory:
                save_score(directory, score)
                tunecli.report({"score": score}, checkpoint=directory)
            random.random()  # A new process skips this draw.
    finally:
        log_call("cleanup")

def train_with_blocks(config):
    score = load_score()
    try:
        for step in range(100):
            score += config["rate"] * random.random()
            yield {"score": score}
            with tunecli.checkpoint_dir(step) as directory:
                save_score(directory, score)
            random.random()
    finally:
        log_call("cleanup")
"""
SCHEDULERS = {
    "pbt": {
        "type": "pbt",
        "time_attr": "training_iteration",
        "perturbation_interval": 2,
        "hyperparam_mutations": {"rate": {"uniform": [0, 1]}},
    },
    "asha": {"type": "asha", "promotion": True, "max_t": 8, "reduction_factor": 2},
}


def write_spec(project, name, trainable, scheduler, **keys):
    project.write("work.py", TRAINABLES)
    spec = {
        "run": f"work.py:{trainable}",
        "metric": "score",
        "mode": "max",
        "seed": 1,
        "num_samples": 4,
        "stop": {"training_iteration": 8},
        "config": {"rate": {"uniform": [0, 1]}},
        "scheduler": SCHEDULERS[scheduler],
    }
    project.write(f"{name}.json", json.dumps(spec | keys))


def count_calls(project, name, call):
    directories = project.list_trial_directories(name)
    return sum((path / "calls.txt").read_text().split().count(call) for path in directories)


def read_curves(project, name):
    keys = ("score", "training_iteration", "iterations_since_restore", "config")
    return [[[row[key] for key in keys] for row in rows] for rows in project.read_results(name)]


def run_both_ways(project, trainable, scheduler, **keys):
    """Compare runs with and without kept processes, and return their set-up counts."""
    write_spec(project, "kept", trainable, scheduler, **keys)
    keys["resources_per_trial"] = {"memory": 1000}
    write_spec(project, "restarted", trainable, scheduler, **keys)
    setup_counts = []
    for name in ("kept", "restarted"):
        project.run_cli("run", f"{name}.json", "-j1")
        setup_counts.append(count_calls(project, name, "setup"))
        assert count_calls(project, name, "cleanup") == setup_counts[-1]
    assert read_curves(project, "kept") == read_curves(project, "restarted")
    return setup_counts


def slow_case(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("trainable", "scheduler"),
    [
        ("Resettable", "pbt"),
        ("train", "asha"),
        slow_case("Model", "asha"),
        slow_case("train_with_blocks", "asha"),
    ],
)
def test_kept_worker_sets_up_once_with_equal_results(project, trainable, scheduler):
    kept_count, restarted_count = run_both_ways(project, trainable, scheduler)
    assert kept_count == 4 < restarted_count


@pytest.mark.slow
@pytest.mark.parametrize("trainable", ["Model", "train", "train_with_blocks"])
def test_kept_worker_restarts_for_exploit_without_reset_config(project, trainable):
    kept_count, restarted_count = run_both_ways(project, trainable, "pbt")
    assert 4 < kept_count < restarted_count


@pytest.mark.slow
@pytest.mark.parametrize("trainable", ["Unsaved", "Locking"])
def test_worker_with_unsaved_state_or_file_lock_restarts(project, trainable):
    kept_count, restarted_count = run_both_ways(project, trainable, "pbt")
    assert kept_count == restarted_count


@pytest.mark.slow
@pytest.mark.parametrize("saves_optimizer", [True, False])
def test_torch_function_is_kept_only_with_saved_optimizer(project, saves_optimizer):
    config = {"saves_optimizer": saves_optimizer}
    kept_count, restarted_count = run_both_ways(project, "train_torch", "asha", config=config)
    assert restarted_count > 4
    assert kept_count == (4 if saves_optimizer else restarted_count)


@pytest.mark.slow
def test_kept_worker_cleanup_cannot_overwrite_results(project):
    write_spec(project, "spec", "Overwriting", "asha")
    project.run_cli("run", "spec.json", "-j1")
    assert all(rows[-1]["done"] for rows in project.read_results())
    for directory in project.list_trial_directories():
        assert (directory / "result.own.json").read_text() == "summary"


def start_with_kept_worker(project):
    """Return a runner whose trial 1 blocks, and the stopped worker of trial 0."""
    write_spec(project, "spec", "Blocking", "pbt", num_samples=2)
    runner = project.start("run", "spec.json", "-j1")

    def list_stopped_processes():
        processes = project.list_processes()
        return [item for item in processes if not has_ended(item) and item.status() == "stopped"]

    wait_until(list_stopped_processes)
    return runner, list_stopped_processes()[0]


def test_kept_worker_death_is_no_failure(project):
    runner, worker = start_with_kept_worker(project)
    worker.kill()
    project.write("continue", "")
    runner.communicate()
    assert runner.returncode == 0
    assert [len(rows) for rows in project.read_results()] == [8, 8]
    assert not list(project.path.glob("tune_results/*/*/error.txt"))


@pytest.mark.slow
def test_kept_worker_exits_when_runner_is_killed(project):
    runner, worker = start_with_kept_worker(project)
    runner.kill()
    runner.communicate()
    wait_until(lambda: has_ended(worker))


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["interrupt", "stop", "update"])
def test_kept_worker_cleans_up_when_released(project, cause):
    runner, worker = start_with_kept_worker(project)
    if cause == "interrupt":
        runner.send_signal(signal.SIGINT)
    elif cause == "stop":
        project.run_cli("stop", "tune_results/spec", "--trial", "0")
        wait_until(lambda: has_ended(worker))
    else:
        project.run_cli("update", "tune_results/spec", "--set", "stop.training_iteration=10")
        wait_until(lambda: has_ended(worker))
    project.write("continue", "")
    runner.communicate()
    calls_path = project.list_trial_directories()[0] / "calls.txt"
    assert calls_path.read_text().split()[:2] == ["setup", "cleanup"]
    assert not psutil.pid_exists(worker.pid)


@pytest.mark.parametrize(
    ("capacity", "available", "trial_limit", "expected_indices"),
    [
        (1000, 1000, None, []),
        (1000, 150, None, [0]),
        (1000, 0, None, [0, 1]),
        (300, 1000, None, [0, 1]),
        (1000, 1000, 1, [0, 1, 2]),
    ],
)
def test_kept_workers_evict_oldest_at_limit(
    monkeypatch, capacity, available, trial_limit, expected_indices
):
    monkeypatch.setattr(kept_workers.processes, "signal_group", lambda *_: None)
    monkeypatch.setattr(kept_workers, "get_available_memory", lambda: 1000)
    registry = kept_workers.KeptWorkers(capacity, lambda: trial_limit)
    workers = [kept_workers.KeptWorker(index, 100, lambda: None) for index in range(3)]
    for index, worker in enumerate(workers):
        registry.add_worker(("job", index), worker)
    monkeypatch.setattr(kept_workers, "get_available_memory", lambda: available)
    registry.enforce_limits()
    assert [worker.pid for worker in workers if worker.is_released] == expected_indices


def test_available_memory_respects_cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_iter_cgroup_directories", lambda *_: [tmp_path])
    (tmp_path / "memory.max").write_text("1000\n")
    (tmp_path / "memory.current").write_text("900\n")
    (tmp_path / "memory.stat").write_text("anon 850\ninactive_file 50\n")
    assert machine.get_available_memory() == 150
