"""Unusual behaviour of real training code must neither lose a result nor cause a hang."""

import json
import time

import pytest


def run_trainable(project, code, status=0, jobs=1, **keys):
    project.write("t.py", code)
    project.write("spec.json", json.dumps({"run": "t.py:train", **keys}))
    return project.run_cli("run", "spec.json", "-j", jobs, status=status)


@pytest.mark.parametrize("name", ["result.json", "progress.csv", "params.json"])
def test_trial_file_with_reserved_name_is_renamed(project, name):
    code = f"""
        import os, time
        def train(config):
            yield {{"x": 1}}
            while not (os.path.exists("progress.csv") and os.path.getsize("progress.csv")):
                time.sleep(0.005)
            open("{name}", "w").write("from trial")
            yield {{"x": 2}}
    """
    assert name.replace(".", ".own.") in run_trainable(project, code, config={"a": 1}).stderr
    [directory] = project.list_trial_directories()
    assert (directory / name.replace(".", ".own.")).read_text() == "from trial"
    assert [row["x"] for row in project.read_results()[0]] == [1, 2]
    assert len((directory / "progress.csv").read_text().splitlines()) == 3
    assert json.loads((directory / "params.json").read_text()) == {"a": 1}


def test_results_survive_deleted_trial_directory(project):
    code = """
        import shutil, tunecli
        def train(config):
            yield {"x": 1}
            shutil.rmtree(tunecli.get_trial_dir(), ignore_errors=True)
            yield {"x": 2}
            raise ValueError("the cause")
    """
    run_trainable(project, code, status=1, num_samples=2)
    assert [[row["x"] for row in rows] for rows in project.read_results()] == [[1, 2], [1, 2]]
    assert "the cause" in (project.list_trial_directories()[0] / "error.txt").read_text()


def test_checkpoint_in_finally_block_is_committed(project):
    code = """
        import tunecli
        def train(config):
            try:
                while True:
                    tunecli.report(x=1)
            finally:
                with tunecli.checkpoint_dir() as directory:
                    open(directory + "/model", "w").close()
    """
    run_trainable(project, code, stop={"training_iteration": 3})
    assert (project.list_trial_directories()[0] / "checkpoint_000003/model").exists()


@pytest.mark.parametrize(
    "body",
    [
        "multiprocessing.Process(target=threading.Event().wait).start(); report()",
        "threading.Thread(target=report).start(); threading.Event().wait()",
    ],
)
def test_stop_kills_children_and_works_from_any_thread(project, body):
    code = f"""
        import multiprocessing, threading, tunecli
        def report():
            while True:
                tunecli.report(x=1)
        def train(config):
            {body}
    """
    assert "1 TERMINATED" in run_trainable(project, code, stop={"training_iteration": 3}).stdout


def test_checkpoint_freq_handles_skipped_iterations(project):
    code = """
        import tunecli
        class train(tunecli.Trainable):
            def step(self):
                return {"training_iteration": self.iteration + (3 if self.iteration else 1)}
            def save_checkpoint(self, directory): return {}
    """
    run_trainable(project, code, checkpoint_freq=6, stop={"training_iteration": 13})
    assert sorted(
        path.name[-2:] for path in project.list_trial_directories()[0].glob("check*")
    ) == ["07", "13"]


def test_unusual_values_are_converted_or_rejected(project):
    code = """
        def train(config):
            yield {"acc": "0.9", "date": "2019-03-01"}
            yield {"big": 10**5000}
    """
    stderr = run_trainable(project, code, status=1, metric="acc", mode="max").stderr
    assert "too large" in stderr
    assert project.read_results()[0][0]["acc"] == 0.9
    assert project.read_results()[0][0]["reported_date"] == "2019-03-01"


def test_pass_criteria_use_latest_value_per_key(project):
    code = "def train(config):\n    yield {'acc': 1}\n    yield {'test_acc': 1}"
    run_trainable(project, code, pass_criteria={"acc": 1, "test_acc": 1})
    project.run_cli("resume")


def test_config_with_missing_repeats_fails_pass_criteria(project):
    keys = {"metric": "x", "mode": "max", "repeats": 3, "iteration_budget": 4}
    config = {"x": {"grid_search": [1, 2]}}
    code = "def train(config): return config"
    process = run_trainable(project, code, 1, config=config, pass_criteria={"x": 2}, **keys)
    assert "only 1 of 3 repeats" in process.stdout


def test_unbounded_search_stops_after_consecutive_failures(project):
    process = run_trainable(
        project, "def train(config): 1 / 0", 1, num_samples=-1, iteration_budget=5
    )
    assert "50 trials" in process.stdout


def test_retention_ranks_configs_by_mean_of_repeats(project):
    code = """
        import tunecli
        class train(tunecli.Trainable):
            def step(self): return {"acc": [0.95, 0.1, 0.8, 0.82][int(self.trial_id)], "done": True}
            def save_checkpoint(self, directory): return {}
    """
    keys = {"metric": "acc", "mode": "max", "checkpoint_at_end": True, "repeats": 2}
    run_trainable(project, code, num_samples=2, keep_checkpoints_of_best=1, **keys)
    assert [
        len(list(directory.glob("check*"))) for directory in project.list_trial_directories()
    ] == [
        0,
        0,
        1,
        1,
    ]


def test_large_trials_are_not_starved_by_small_trials(project):
    project.write("t.py", "import time\ndef train(config): return time.time()")
    small = {"run": "t.py:train", "num_samples": 40}
    large = {"run": "t.py:train", "num_samples": 2, "resources_per_trial": {"cpu": 4}}
    project.write("spec.json", json.dumps({"small": small, "large": large}))
    project.run_cli("run", "spec.json", "--cpus", 4)
    times = {
        name: [rows[0]["_metric"] for rows in project.read_results(name)]
        for name in ("small", "large")
    }
    assert max(times["large"]) < sorted(times["small"])[20]


def test_result_date_uses_trial_time_zone(project):
    code = """
        import os, time
        def train(config):
            for zone in ("UTC0", "EAST-9"):
                os.environ["TZ"] = zone
                time.tzset()
                yield {}
    """
    project.write("t.py", code)
    project.write("spec.yaml", "run: t.py:train")
    project.run_cli("run", "spec.yaml")
    for row, hours in zip(project.read_results()[0], (0, 9), strict=True):
        local_time = time.gmtime(row["timestamp"] + hours * 3600)
        assert row["date"] == time.strftime("%Y-%m-%d_%H-%M-%S", local_time)
