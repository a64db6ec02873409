"""A trial that reaches its full length runs the code after its loop, and no further training."""

import json
import signal

import pytest

from tests.support.processes import wait_until

TRAINABLES = """
import multiprocessing, os, subprocess, threading, time
from pathlib import Path
import tunecli

def save(step, name="model", text=None):
    with tunecli.checkpoint_dir(step) as directory:
        Path(directory, name).write_text(str(step) if text is None else text)

def log(**metrics):
    tunecli.report(metrics)

def returns(config):
    for epoch in (1, 2, 3):
        tunecli.report(x=epoch)
    Path("final").touch()
    return {"test": 9}

def yields(config):
    for epoch in (1, 2, 3):
        yield {"x": epoch}
    yield {"test": 9}
    Path("final").touch()

def evaluates(config):
    for epoch in (1, 2, 3):
        log(x=epoch)
    log(x=3)
    log(test=9)
    Path("final").touch()

def starts_child(config):
    subprocess.Popen(["sleep", "600"])
    for epoch in (1, 2, 3):
        tunecli.report(x=epoch)
    subprocess.Popen("sleep 0.3; touch final", shell=True)
    return {"test": 9}

def one_epoch_longer(config):
    for epoch in (1, 2, 3, 4):
        save(epoch)
        log(x=epoch)
    Path("final").touch()
    return {"test": 9}

def saves_after_longer(config):
    for epoch in range(1, 99):
        log(x=epoch)
        save(epoch)

def saves_in_finally(config):
    try:
        for epoch in range(1, 99):
            weights = epoch
            tunecli.report(x=epoch)
    finally:
        save(weights)

def breaks_at_top(config):
    epochs = iter((1, 2, 3))
    while True:
        try:
            epoch = next(epochs)
        except StopIteration:
            break
        tunecli.report(x=epoch)
    Path("final").touch()
    return {"test": 9}

def before(config):
    for epoch in range(1, 7):
        if epoch % config["every"] == 0:
            save(epoch)
            save(epoch, "optimizer")
        log(x=epoch)

def after(config):
    checkpoint = tunecli.get_checkpoint()
    first = int(Path(checkpoint.path, "optimizer").read_text()) if checkpoint else 0
    if not checkpoint:
        save(0)
    for epoch in range(first + 1, 7):
        yield {"x": epoch}
        if epoch % config["every"] == 0:
            save(epoch)
            save(epoch, "optimizer")

def inside(config):
    for epoch in range(1, 7):
        with tunecli.checkpoint_dir() as directory:
            Path(directory, "model").write_text(str(epoch))
            tunecli.report(x=epoch)
            Path(directory, "optimizer").write_text(str(epoch))

def dispatches(config):
    for epoch in range(1, 5):
        for callback in (lambda: log(x=epoch), lambda: save(epoch)):
            callback()

def blocks(config):
    for epoch in (1, 2, 3):
        tunecli.report(x=epoch)
    Path("saving").touch()
    while not Path(config["release"]).exists():
        time.sleep(0.01)
    Path("final").touch()

def returns_with_running_child(config):
    tunecli.report(x=1)
    subprocess.Popen(["sleep", "600"])
"""
STOP = {"training_iteration": 3}


def write_spec(project, names, **spec):
    project.write("t.py", TRAINABLES)
    run = {"grid_search": [f"t.py:{name}" for name in names]}
    project.write("spec.json", json.dumps({"run": run, **spec}))


def read_checkpoints(trial_directory):
    """Return each checkpoint's score `x` with the contents of its files."""
    return [
        (
            json.loads((directory / ".tune_metadata").read_text())["result"]["x"],
            {path.name: int(path.read_text()) for path in directory.glob("[a-z]*")},
        )
        for directory in sorted(trial_directory.glob("*checkpoint_*"))
    ]


@pytest.mark.parametrize(
    "spec",
    [
        {"stop": STOP, "reuse_actors": True},
        {"scheduler": {"type": "asha", "max_t": 3}, "metric": "x", "mode": "max"},
    ],
)
def test_function_runs_code_after_loop(project, spec):
    names = ["returns", "yields", "evaluates", "breaks_at_top", "starts_child"]
    write_spec(project, names[: 4 if "stop" in spec else 5], **spec)
    project.run_cli("run", "spec.json")
    for directory, rows in zip(
        project.list_trial_directories(), project.read_results(), strict=True
    ):
        assert (directory / "final").exists()
        assert [row["training_iteration"] for row in rows] == [1, 2, 3, 3]
        assert (rows[-1]["x"], rows[-1]["test"], rows[-1]["done"]) == (3, 9, True)


def test_function_keeps_nothing_from_further_training(project):
    write_spec(project, ["one_epoch_longer", "saves_after_longer", "saves_in_finally"], stop=STOP)
    project.run_cli("run", "spec.json")
    assert [[row["x"] for row in rows] for rows in project.read_results()] == [[1, 2, 3]] * 3
    expected = [(epoch, {"model": epoch}) for epoch in (1, 2, 3)]
    assert list(map(read_checkpoints, project.list_trial_directories())) == [
        expected,
        expected,
        expected[-1:],
    ]
    assert not list(project.path.rglob("final"))


def test_checkpoint_has_score_of_its_weights(project):
    write_spec(project, ["before", "after", "inside"], config={"every": {"grid_search": [1, 2]}})
    project.run_cli("run", "spec.json")
    counts = []
    for directory in project.list_trial_directories():
        checkpoints = read_checkpoints(directory)
        counts.append(len(checkpoints))
        assert all(files == {"model": x, "optimizer": x} for x, files in checkpoints), directory
    assert sorted(counts) == [3, 3, 6, 6, 6, 6]


def test_function_that_saves_after_report_can_be_paused(project):
    scheduler = {"type": "pbt", "perturbation_interval": 2, "hyperparam_mutations": {"lr": [1, 2]}}
    scheduler["time_attr"] = "training_iteration"
    spec = {"scheduler": scheduler, "metric": "x", "mode": "max", "num_samples": 2}
    write_spec(project, ["after"], config={"every": 1, "lr": 1}, **spec)
    project.run_cli("run", "spec.json", "-j", 1)
    assert '"Paused"' in (project.path / "tune_results/spec/journal.jsonl").read_text()
    for directory in project.list_trial_directories():
        assert all(
            files == {"model": x, "optimizer": x} for x, files in read_checkpoints(directory)
        )


def test_retention_keeps_checkpoints_of_unknown_score(project):
    write_spec(project, ["dispatches"], metric="x", mode="min", keep_checkpoints_num=1)
    assert "keep_checkpoints_num" in project.run_cli("run", "spec.json").stderr
    saved = {files["model"] for _, files in read_checkpoints(project.list_trial_directories()[0])}
    assert saved == {1, 2, 3, 4}


def test_finish_timeout_kill_is_reported(project):
    spec = {"stop": STOP, "finish_timeout_s": 0.2, "config": {"release": "never"}}
    write_spec(project, ["blocks", "returns_with_running_child"], **spec)
    summary = project.run_cli("run", "spec.json").stdout
    assert "2 TERMINATED" in summary
    assert "incomplete: trial 00000, 00001" in summary
    assert "incomplete: trial 00000, 00001" in " ".join(project.run_cli("analyze").stderr.split())


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_resume_finishes_trial_killed_while_finishing(project, signal_number):
    release = project.path / "release"
    write_spec(project, ["blocks"], stop=STOP, config={"release": str(release)})
    runner = project.start("run", "spec.json", "--grace-period", 0.1)
    wait_until(lambda: list(project.path.rglob("saving")))
    runner.send_signal(signal_number)
    runner.communicate()
    wait_until(lambda: not project.list_processes())
    assert not list(project.path.rglob("final"))
    release.touch()
    assert "incomplete" not in project.run_cli("resume").stdout
    assert (project.list_trial_directories()[0] / "final").exists()
    assert len(project.read_results()[0]) == 3


def test_resume_reruns_finished_trial_only_if_limit_is_raised(project):
    code = """
        def train(config):
            for x in (1, 2, 3):
                yield {"x": x}
            return {"x": 0}
    """
    project.write("t.py", code)
    project.write("spec.yaml", "run: t.py:train\nstop: {x: 3}")
    project.run_cli("run", "spec.yaml")
    project.run_cli("resume", "--set", "num_samples=2")
    assert not (project.list_trial_directories()[0] / "rewound.jsonl").exists()
    project.run_cli("resume", "--set", "stop.x=9")
    assert [row["training_iteration"] for row in project.read_results()[0]] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("after_loop", "expected_test_score"),
    [
        ("""echo '{"x": 0.5}'; echo '{"test": 9}'; sleep 0.2; touch $0/final""", 9),
        ("""echo '{"x": 0.7}'; (sleep 0.7; touch $0/final) &""", None),
    ],
)
def test_script_runs_code_after_loop(project, after_loop, expected_test_score):
    script = """for i in 1 2 3; do echo '{"x": 0.5}'; done; """ + after_loop
    spec = {"command": ["sh", "-c", script, "{trial_dir}"], "stop": STOP}
    project.write("spec.json", json.dumps(spec))
    project.run_cli("run", "spec.json")
    last_result = project.read_results()[0][-1]
    assert (project.list_trial_directories()[0] / "final").exists()
    assert (last_result["training_iteration"], last_result["x"]) == (3, 0.5)
    assert last_result.get("test") == expected_test_score


def test_script_is_not_stopped_during_a_save(project):
    script = """
        import itertools, json, sys, time
        for epoch in itertools.count(1):
            with open(sys.argv[1] + "/model", "w") as file:
                if epoch == 3:
                    print(json.dumps({"epoch": epoch}))
                    time.sleep(0.3)
                file.write("weights")
            if epoch == 3:
                time.sleep(600)
            print(json.dumps({"epoch": epoch}))
            time.sleep(0.1)
    """
    project.write("t.py", script)
    project.write("spec.yaml", "command: python t.py {checkpoint_dir}\nstop: {epoch: 2}")
    project.run_cli("run", "spec.yaml")
    assert (project.list_trial_directories()[0] / "checkpoint/model").read_text() == "weights"
    assert len(project.read_results()[0]) == 2


def test_script_fails_if_its_save_fails(project):
    spec = {"command": ["sh", "-c", "echo '{\"x\": 1}'; exit 7"], "stop": {"x": 1}}
    project.write("spec.json", json.dumps(spec))
    assert "status 7" in project.run_cli("run", "spec.json", status=1).stderr


def test_class_that_overrides_train_is_rejected(project):
    project.write("t.py", "import tunecli\nclass T(tunecli.Trainable):\n  def train(self): ...")
    project.write("spec.yaml", "run: t.py:T\nstop: {training_iteration: 1}")
    assert "Override step" in project.run_cli("run", "spec.yaml", status=2).stderr
