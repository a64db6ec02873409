import csv
import json
import math

import pytest

TRAINABLE_STYLES = """
import tunecli as tune

def yields(config):
    for i in range(3):
        yield {"x": i}

def keywords(config):
    for i in range(3):
        tune.report(x=i)

def dicts(config):
    for i in range(3):
        tune.report({"x": i})

def with_reporter(config, reporter):
    for i in range(3):
        reporter(x=i)

def then_returns(config, checkpoint_dir=None):
    yield {"x": 0}
    tune.report(x=1)
    return {"x": 2}

class New(tune.Trainable):
    def step(self):
        return {"x": self.iteration, "done": self.iteration == 2}
    def _save(self):
        raise AssertionError("a helper of the user's, not Ray's old hook")

class Old(tune.Trainable):
    def _setup(self, config):
        self.x = -1
    def _train(self):
        self.x += 1
        return {"x": self.x, "done": self.x == 2}

def zero(config):
    return 0
"""


def get_column(rows, key):
    return [row.get(key) for row in rows]


def test_trainable_styles_produce_the_same_results(project):
    project.write("t.py", TRAINABLE_STYLES)
    names = ["yields", "keywords", "dicts", "with_reporter", "then_returns", "New", "Old", "zero"]
    project.write("spec.json", json.dumps({"run": {"grid_search": [f"t.py:{n}" for n in names]}}))
    project.run_cli("run", "spec.json")
    *results_by_trial, bare_number_results = project.read_results()
    assert len(results_by_trial) == 7
    for rows in results_by_trial:
        assert get_column(rows, "x") == [0, 1, 2]
        assert get_column(rows, "training_iteration") == [1, 2, 3]
        assert get_column(rows, "done") == [False, False, True]
    assert get_column(bare_number_results, "_metric") == [0]


def test_results_keep_values_and_gain_automatic_fields(project):
    project.write(
        "t.py",
        """
        import numpy as np, tunecli
        def train(config):
            open(tunecli.get_trial_dir() + "/user_file.txt", "w").write("kept")
            yield {"timesteps_this_iter": np.int64(10), "episodes_this_iter": 2, "text": "=1+1"}
            yield {"a": {"b": np.float32(0.5), "c": np.arange(2)}, "nan": float("nan")}
            yield {"timesteps_this_iter": 5, "inf": -np.inf, "flag": np.bool_(True)}
        """,
    )
    project.write("spec.yaml", "run: t.py:train\nenv: E\nconfig: {lr: 1e-4, 3: three}")
    project.run_cli("run", "spec.yaml")
    [rows] = project.read_results()
    [directory] = project.list_trial_directories()
    assert get_column(rows, "timesteps_total") == [10, 10, 15]
    assert get_column(rows, "episodes_total") == [2, 2, 2]
    assert rows[1]["a"] == {"b": 0.5, "c": [0, 1]}
    assert math.isnan(rows[1]["nan"]) and rows[2]["inf"] == -math.inf and rows[2]["flag"] is True
    assert rows[2]["time_total_s"] == pytest.approx(sum(get_column(rows, "time_this_iter_s")))
    config = {"lr": 1e-4, "3": "three", "env": "E"}
    assert rows[0]["config"] == json.loads((directory / "params.json").read_text()) == config
    table = list(csv.DictReader((directory / "progress.csv").open()))
    assert get_column(table, "a/b") == ["", "0.5", ""]
    assert get_column(table, "text") == ["'=1+1", "", ""]
    assert get_column(table, "done") == ["False", "False", "True"]
    assert (directory / "user_file.txt").read_text() == "kept"


def test_stop_rules_of_every_form_end_the_trial(project):
    project.write(
        "t.py",
        """
        import itertools
        def train(config):
            for i in itertools.count(1):
                open("steps", "w").write(str(i))
                yield {"up": i, "a": {"b": i}, "loss": max(10 - i, 3)}
        def is_limit_reached(trial_id, result):
            return result["up"] == result["config"]["limit"]
        class All:
            def __call__(self, trial_id, result):
                self.should_stop_all = result["up"] == 2
            def stop_all(self):
                return self.should_stop_all
        """,
    )
    stops = {
        "any": ({"up": 4, "training_iteration": 9}, 4),
        "nested": ({"a/b": 3}, 3),
        "dotted": ({"a.b": {"above": 2}}, 2),
        "below": ({"loss": {"below": 5}}, 5),
        "plateau": ({"loss": {"plateau": {"std": 0.01, "num_results": 3}}}, 9),
        "function": ("t.py:is_limit_reached", 6),
        "stopper": ("t.py:All", 2),
    }
    common = {"run": "t.py:train", "config": {"limit": 6}}
    specs = {name: {**common, "stop": stop} for name, (stop, _) in stops.items()}
    project.write("spec.json", json.dumps(specs))
    project.run_cli("run", "spec.json")
    for name, (_, expected) in stops.items():
        [rows] = project.read_results(name)
        [directory] = project.list_trial_directories(name)
        assert get_column(rows, "done") == [False] * (expected - 1) + [True], name
        assert (directory / "steps").read_text() == str(expected), "it trained past its stop"


def test_misspelled_stop_key_warns_and_fails_the_trial(project):
    project.write(
        "t.py",
        """
        import tunecli
        class T(tunecli.Trainable):
            def step(self):
                return {"accuracy": 1}
        """,
    )
    project.write("spec.yaml", "run: t.py:T\nstop: {acuracy: 0.5}\nmax_failures: 3")
    stderr = project.run_cli("run", "spec.yaml", status=1).stderr
    assert "'acuracy'" in stderr and ": accuracy" in stderr
    assert len(project.read_results()[0]) == 1000


def test_function_that_catches_system_exit_is_terminated(project):
    project.write(
        "t.py",
        """
        import tunecli
        def train(config):
            while True:
                try:
                    tunecli.report(x=1)
                except BaseException:
                    pass
        """,
    )
    project.write("spec.yaml", "run: t.py:train\nstop: {training_iteration: 2}")
    project.run_cli("run", "spec.yaml")
    assert len(project.read_results()[0]) == 2


def test_time_budget_checkpoints_exports_and_starts_no_more_trials(project):
    project.write(
        "t.py",
        """
        import signal, time, tunecli
        class T(tunecli.Trainable):
            def step(self):
                time.sleep(0.01)
                return {}
            def save_checkpoint(self, directory):
                return {}
            def _export_model(self, formats, directory):
                open(f"{directory}/{formats[0]}", "w").close()
        def never_report(config):
            signal.pause()
        """,
    )
    project.write(
        "spec.yaml",
        """
        a: {run: "t.py:T", num_samples: 5, time_budget_s: 1, max_concurrent_trials: 1,
            checkpoint_at_end: true, export_formats: [model]}
        b: {run: "t.py:never_report", time_budget_s: 0.5}
        """,
    )
    first, second = project.run_cli_json("run", "spec.yaml", "-j", 2)["experiments"]
    assert first["counts"] == {"TERMINATED": 1, "PENDING": 4}
    assert second["counts"] == {"TERMINATED": 1}
    [rows] = project.read_results("a")
    [directory] = project.list_trial_directories("a")
    assert (directory / f"checkpoint_{len(rows):06d}").is_dir()
    assert (directory / "export/model").exists()


def test_iteration_budget_is_met_exactly(project):
    project.write("t.py", "def train(config):\n    while True: yield {}")
    project.write(
        "spec.yaml",
        "run: t.py:train\nnum_samples: -1\niteration_budget: 23\nstop: {training_iteration: 5}",
    )
    project.run_cli("run", "spec.yaml", "-j", 3)
    lines = [path.read_text().count("\n") for path in project.path.glob("*/*/*/result.json")]
    assert sum(lines) == 23


def test_seed_fixes_configs_and_generators_at_any_worker_count(project):
    project.write(
        "t.py",
        """
        import tunecli
        def train(config):
            import random, numpy
            seed = tunecli.get_context().get_seed()
            assert random.random() == random.Random(seed).random()
            return {"draws": [config["x"], seed, random.random(), numpy.random.rand()]}
        """,
    )
    spec = {"run": "t.py:train", "config": {"x": {"uniform": [0, 1]}}, "num_samples": 3}
    for name, jobs in (("a", 1), ("b", 3)):
        project.write(f"{name}.json", json.dumps({**spec, "seed": 7, "repeats": 2}))
        project.run_cli("run", f"{name}.json", "-j", jobs)
    draws = [[rows[0]["draws"] for rows in project.read_results(name)] for name in "ab"]
    assert draws[0] == draws[1]
    assert [len(set(values)) for values in zip(*draws[0], strict=True)] == [3, 6, 6, 6]


def test_reuse_actors_keeps_the_process_and_the_instance(project):
    project.write(
        "t.py",
        """
        import tunecli
        class T(tunecli.Trainable):
            def setup(self, config):
                self.resets = 0
            def reset_config(self, config):
                self.resets += 1
                return True
            def step(self):
                print("in", self.trial_id)
                return {"resets": self.resets, "x": self.config["x"]}
            def cleanup(self):
                open("cleaned", "w").close()
        """,
    )
    project.write(
        "spec.yaml",
        """
        run: t.py:T
        config: {x: {grid_search: [5, 6, 7]}}
        stop: {training_iteration: 1}
        reuse_actors: true
        """,
    )
    project.run_cli("run", "spec.yaml", "-j", 1)
    rows = [row for rows in project.read_results() for row in rows]
    assert [(row["x"], row["resets"], row["training_iteration"]) for row in rows] == [
        (5, 0, 1),
        (6, 1, 1),
        (7, 2, 1),
    ]
    assert (project.list_trial_directories()[1] / "output.log").read_text() == "in 00001\n"
    assert (project.list_trial_directories()[2] / "cleaned").exists()


def test_trial_gets_log_files_names_and_environment(project):
    project.write(
        "t.py",
        """
        import os, sys, tunecli
        def train(config):
            print("out")
            print("err", file=sys.stderr)
            secret = os.environ["TOKEN"] == "x-hunter2"
            return {"name": tunecli.get_trial_name(), "secret": secret, "data": open("data").read()}
        def name_directory(trial):
            return "../con[1]"
        """,
    )
    project.write("data", "beside the spec")
    project.write(
        "spec.yaml",
        """
        run: t.py:train
        config: {opt: {lr: {grid_search: [1e-5, 0.5]}}}
        log_to_file: [a.txt, b.txt]
        trial_name_creator: "{id}_lr={opt.lr}"
        trial_dirname_creator: t.py:name_directory
        working_dir: .
        env_vars: {TOKEN: "x-${SOURCE}"}
        """,
    )
    project.run_cli("run", "spec.yaml", env={"SOURCE": "hunter2"})
    assert [directory.name for directory in project.list_trial_directories()] == [
        "_con_1",
        "_con_1_00001",
    ]
    [row] = project.read_results()[0]
    directory = project.list_trial_directories()[0]
    assert (row["name"], row["secret"], row["data"]) == ("00000_lr=1e-05", True, "beside the spec")
    assert [(directory / name).read_text() for name in ("a.txt", "b.txt")] == ["out\n", "err\n"]
    written = [path for path in (project.path / "tune_results").rglob("*") if path.is_file()]
    assert not any(b"hunter2" in path.read_bytes() for path in written)


def test_missing_file_error_suggests_working_dir(project):
    project.write("t.py", "import numpy\ndef train(config):\n    numpy.loadtxt('data.csv')")
    project.write("data.csv", "1")
    project.write("spec.yaml", "run: t.py:train")
    assert "working_dir" in project.run_cli("run", "spec.yaml", status=1).stderr
