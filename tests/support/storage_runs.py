"""A small experiment whose results depend on all earlier ones, and helpers to compare runs."""

import json
import shutil
from pathlib import Path

import tunecli
from tests.support.project import Project

CODE = """
import json, os, time, tunecli

class Chain(tunecli.Trainable):
    state = {"step": 0, "value": 0}
    def step(self):
        step = self.state["step"] + 1
        gate = os.environ.get("GATE")
        while gate and step > 6 and not os.path.exists(gate):
            time.sleep(0.005)
        time.sleep(float(os.environ.get("STEP_S", 0)))
        value = (self.state["value"] * 31 + self.config["x"] + step) % 1009
        self.state = {"step": step, "value": value}
        return dict(self.state)
    def save_checkpoint(self, directory):
        os.makedirs(directory + "/h=[64,64]/empty")
        with open(directory + "/h=[64,64]/state", "w") as file:
            json.dump(self.state, file)
    def load_checkpoint(self, directory):
        assert os.path.isdir(directory + "/h=[64,64]/empty")
        self.state = json.load(open(directory + "/h=[64,64]/state"))
    def cleanup(self):
        with open("model.txt", "w") as file:
            file.write(str(self.state))
"""
SPEC = {
    "run": "t.py:Chain",
    "config": {"x": {"grid_search": [1, 2]}, "y": {"grid_search": ["a+b"]}},
    "seed": 1,
    "stop": {"training_iteration": 12},
    "metric": "value",
    "mode": "max",
    "checkpoint_freq": 2,
    "keep_checkpoints_num": 1,
}


def write_chain_project(project, **keys):
    project.write("t.py", CODE)
    project.write("spec.json", json.dumps(SPEC | keys))
    return project


def make_sitecustomize_env(project, target, value):
    """Return environment variables with which a command starts by setting `target` to `value`.

    `target` is a dotted name. If it does not exist, the command exits with status 99.
    """
    code = f"""
        import os, traceback
        from unittest import mock

        try:
            mock.patch({target!r}, {value!r}).start()
        except Exception:  # `site` would only print it.
            traceback.print_exc()
            os._exit(99)
    """
    site_directory = project.write("site/sitecustomize.py", code).parent
    return {"PYTHONPATH": f"{site_directory}:{Path(tunecli.__file__).parents[1]}"}


def clone_project(project, name="other"):
    """Return a copy of `project` without its results, to simulate another machine."""
    path = project.path.parent / name
    shutil.rmtree(path, ignore_errors=True)
    shutil.copytree(project.path, path, ignore=shutil.ignore_patterns("tune_results"))
    other = Project(path)
    other.env = project.env
    other.marker = project.marker
    return other


def read_trial_outputs(project, name="spec"):
    """Return each trial's directory name, results, checkpoint contents and `model.txt`."""
    outputs = []
    directories = project.list_trial_directories(name)
    for directory, results in zip(directories, project.read_results(name), strict=True):
        history = [(row["training_iteration"], row["value"], row["done"]) for row in results]
        states = {
            path.parts[-3]: path.read_text() for path in directory.glob("checkpoint_*/*/state")
        }
        outputs.append((directory.name, history, states, (directory / "model.txt").read_text()))
    return outputs


def read_directory_files(directory):
    """Return the content of each file under `directory`, by relative path."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def drop_internal_files(files):
    """Return `files` without those that exist only locally or only in the remote copy."""
    fragments = (".journal/", ".lock", ".mirror.json", ".set_aside/", ".tune_empty")
    return {
        name: content
        for name, content in files.items()
        if not any(fragment in name for fragment in fragments)
    }


def assert_copy_of(directory, remote_files):
    """Assert that `remote_files`, contents by relative path, equal the files of `directory`."""
    local_files = drop_internal_files(read_directory_files(directory))
    differences = drop_internal_files(remote_files).items() ^ local_files.items()
    assert not differences, sorted({name for name, _ in differences})


def has_reported_step(project, step, trial_count=2):
    """Return whether the local journal has `step` from at least `trial_count` trials."""
    path = project.path / "tune_results/spec/journal.jsonl"
    return path.exists() and path.read_text().count(f'"step":{step},') >= trial_count
