import json

import pytest

TRAINABLES = """
import os, pathlib, tempfile, tunecli as tune

SCORES = [5, 1, float("nan"), 9, 3, 2]

def fail_once(step):
    if step == 4 and not os.path.exists("failed"):
        open("failed", "w").close()
        for directory in os.environ.get("DAMAGE", "").split():
            pathlib.Path(directory, "state").write_text("7")
        raise RuntimeError("once")

def compute_result(step):
    fail_once(step)
    with open("computed", "a") as file:
        file.write(f"{step} ")
    return {"step": step, "eval": {"score": SCORES[step - 1]}, "timesteps_this_iter": 10}

class Class(tune.Trainable):
    def setup(self, config):
        self.count = 0
    def step(self):
        self.count += 1
        is_due = self.count in self.config.get("at", [])
        return {**compute_result(self.count), "should_checkpoint": is_due}
    def save_checkpoint(self, directory):
        pathlib.Path(directory, "state").write_text(str(self.count))
        returns = {"dict": {"n": self.count}, "directory": directory, "file": directory + "/state"}
        return returns.get(self.config.get("returns"))
    def load_checkpoint(self, saved):
        if self.config.get("returns") == "dict":
            self.count = saved["n"]
        else:
            path = saved if self.config.get("returns") == "file" else saved + "/state"
            self.count = int(open(path).read())

def with_checkpoint_dir(config, checkpoint_dir=None):
    start = int(open(checkpoint_dir + "/state").read()) if checkpoint_dir else 0
    for step in range(start + 1, 7):
        metrics = compute_result(step)
        if step % 2 == 0:
            with tune.checkpoint_dir(step=step) as directory:
                pathlib.Path(directory, "state").write_text(str(step))
        tune.report(**metrics)

def with_checkpoint_object(config):
    saved = None if config.get("ignores_checkpoint") else tune.get_checkpoint()
    for step in range((int(pathlib.Path(saved.path, "state").read_text()) if saved else 0) + 1, 7):
        with tempfile.TemporaryDirectory() as directory:
            pathlib.Path(directory, "state").write_text(str(step))
            checkpoint = tune.Checkpoint.from_directory(directory) if step % 2 == 0 else None
            tune.report(compute_result(step), checkpoint=checkpoint)
"""


@pytest.fixture
def run_spec(project):
    def run_spec(trainable="Class", status=0, env=None, name="spec", **keys):
        project.write("t.py", TRAINABLES)
        spec = {"run": f"t.py:{trainable}", "stop": {"step": 6}, "max_failures": 1, **keys}
        project.write(f"{name}.json", json.dumps(spec))
        return project.run_cli("run", f"{name}.json", status=status, env=env)

    return run_spec


def list_checkpoint_iterations(directory):
    return sorted(int(path.name.split("_")[1]) for path in directory.glob("checkpoint_*"))


def assert_history(project, computed_steps):
    for results, directory in zip(
        project.read_results(), project.list_trial_directories(), strict=True
    ):
        assert [
            (row["step"], row["training_iteration"], row["timesteps_total"]) for row in results
        ] == [(step, step, 10 * step) for step in range(1, 7)]
        assert (directory / "computed").read_text().split() == list(computed_steps)
        assert len((directory / "progress.csv").read_text().splitlines()) == 7


def test_retry_restores_every_class_checkpoint_format(project, run_spec):
    run_spec(
        checkpoint_freq=2, config={"returns": {"grid_search": ["dict", "directory", "file", None]}}
    )
    assert len(project.list_trial_directories()) == 4
    assert_history(project, "1233456")
    assert (
        json.loads((project.list_trial_directories()[0] / "rewound.jsonl").read_text())["step"] == 3
    )
    assert "RuntimeError: once" in (project.list_trial_directories()[0] / "error.txt").read_text()


@pytest.mark.parametrize("function_name", ["with_checkpoint_dir", "with_checkpoint_object"])
def test_retry_restores_function_checkpoint(project, run_spec, function_name):
    run_spec(function_name)
    assert_history(project, "1233456")
    assert list_checkpoint_iterations(project.list_trial_directories()[0]) == [2, 4, 6]


def test_retry_warns_when_function_ignores_checkpoint(project, run_spec):
    assert (
        "starts again from iteration 1"
        in run_spec("with_checkpoint_object", config={"ignores_checkpoint": True}).stderr
    )
    assert_history(project, "123123456")
    assert list_checkpoint_iterations(project.list_trial_directories()[0]) == [2, 4, 6]


def test_retry_falls_back_from_damaged_checkpoint(project, run_spec):
    stderr = run_spec(checkpoint_freq=1, env={"DAMAGE": "checkpoint_000003"}).stderr
    assert "checkpoint_000003 is damaged" in stderr and "from checkpoint_000002" in stderr
    assert_history(project, "1233456")
    assert list_checkpoint_iterations(project.list_trial_directories()[0]) == [1, 2, 3, 4, 5, 6]


def test_retry_without_valid_checkpoint_requires_retry_errored(project, run_spec):
    damage = {"DAMAGE": "checkpoint_000002"}
    assert (
        "no checkpoint can be"
        in run_spec(checkpoint_freq=2, max_failures=-1, env=damage, status=1).stderr
    )
    assert len(project.read_results()[0]) == 3
    assert "starting over" in project.run_cli("resume", "--retry-errored").stderr
    assert_history(project, "123123456")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"keep_checkpoints_num": 2}, [5, 6]),
        ({"keep_checkpoints_num": 2, "checkpoint_score_attr": "eval/score"}, [1, 4, 6]),
        ({"keep_checkpoints_num": 1, "checkpoint_score_attr": "min-eval.score"}, [2, 6]),
        ({"keep_checkpoints_num": 1, "metric": "eval/score", "mode": "max"}, [4, 6]),
        ({"keep_checkpoints_num": 1, "checkpoint_score_attr": "mistyped"}, [1, 2, 3, 4, 5, 6]),
        ({"checkpoint_freq": 4, "checkpoint_at_end": True, "config": {"at": [1]}}, [1, 4, 6]),
    ],
)
def test_retention_keeps_expected_checkpoints(project, run_spec, keys, expected):
    run_spec(**{"checkpoint_freq": 1, **keys})
    assert list_checkpoint_iterations(project.list_trial_directories()[0]) == expected


def test_retention_keeps_checkpoints_of_best_trials_only(project, run_spec):
    stop = {"step": {"grid_search": [1, 2, 3, 4, 5]}}
    run_spec(
        checkpoint_at_end=True,
        stop=stop,
        metric="eval/score",
        mode="max",
        keep_checkpoints_of_best=2,
    )
    assert [
        list_checkpoint_iterations(directory) for directory in project.list_trial_directories()
    ] == [[1], [], [], [4], []]


def test_restore_key_loads_checkpoint_of_another_run(project, run_spec):
    run_spec(checkpoint_freq=4, config={"returns": "file"})
    state = project.list_trial_directories()[0] / "checkpoint_000004/state"
    run_spec(name="second", restore=str(state), config={"returns": "file"})
    [results] = project.read_results("second")
    assert [(row["training_iteration"], row["timesteps_total"]) for row in results] == [
        (5, 50),
        (6, 60),
    ]


@pytest.mark.parametrize("key", ["checkpoint_freq", "checkpoint_at_end"])
def test_run_rejects_class_checkpoint_keys_for_function(project, run_spec, key):
    assert (
        key
        in run_spec(
            "with_checkpoint_object", status=2, **{key: 1 if key == "checkpoint_freq" else True}
        ).stderr
    )
    assert not (project.path / "tune_results").exists()


def test_restore_key_rejects_url(project):
    project.write("t.py", "def train(config, checkpoint_dir=None): return 1")
    project.write("spec.yaml", "run: t.py:train\nrestore: s3://bucket/checkpoint_000001")
    assert "a local path, not a URL" in project.run_cli("run", "spec.yaml", status=2).stderr
