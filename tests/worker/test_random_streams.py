"""Random streams continue after a restore, and differ between trials."""

import json

import pytest

COMMON = """
import json, os, random, sys, tempfile
import numpy as np
import tunecli
import dice

def draw():
    return [random.random(), np.random.random(), dice.unseeded.random()]

def fail_once(config, epoch):
    flag_path = os.path.join(tunecli.get_trial_dir(), f"failed_{epoch}")
    if epoch in config["failures"] and not os.path.exists(flag_path):
        open(flag_path, "w").close()
        raise RuntimeError("injected")

def write_epoch(directory, epoch):
    with open(os.path.join(directory, "epoch"), "w") as file:
        file.write(str(epoch))

def read_epoch(directory):
    with open(os.path.join(directory, "epoch")) as file:
        return int(file.read())
"""

TRAINABLES = """
from common import *

def function(config):
    random.seed(7)
    before_load = draw()
    checkpoint = tunecli.get_checkpoint()
    first = read_epoch(checkpoint.path) if checkpoint else 0
    split = []
    for _ in range(2):
        try:
            split += before_load + draw()
        except OSError:
            continue
    rng = np.random.default_rng(tunecli.get_context().get_seed())
    for epoch in range(first, 4):
        fail_once(config, epoch)
        with tempfile.TemporaryDirectory() as directory:
            write_epoch(directory, epoch + 1)
            draws = [*draw(), rng.random(), dice.seeded.random()]
            result = {"split": split, "draws": draws, "score": config["lr"]}
            tunecli.report(result, checkpoint=directory)

def generator(config, checkpoint_dir=None):
    split = draw()
    epoch = read_epoch(checkpoint_dir) if checkpoint_dir else 0
    while epoch < 4:
        fail_once(config, epoch)
        draws = draw()
        epoch += 1
        with tunecli.checkpoint_dir(epoch) as directory:
            write_epoch(directory, epoch)
        yield {"split": split, "draws": draws}

class Class(tunecli.Trainable):
    def setup(self, config):
        self.split = draw()
        self.rng = random.Random(self.context.get_seed() + 1)

    def step(self):
        fail_once(self.config, self.iteration)
        draws = [*draw(), self.rng.random()]
        return {"split": self.split, "draws": draws, "score": self.config["lr"]}

    def save_checkpoint(self, directory):
        return {}

    def load_checkpoint(self, state):
        draw()

    def reset_config(self, config):
        return True
"""

SCRIPT = """
from common import *
import pickle

def save_progress(directory, epoch):
    write_epoch(directory, epoch)
    with open(os.path.join(directory, "state"), "wb") as file:
        pickle.dump(random.getstate(), file)

directory = os.environ["TUNE_CHECKPOINT_DIR"]
first = read_epoch(directory) if "--resume" in sys.argv else 0
split = []
for _ in range(2):
    split += draw()
if first:
    with open(os.path.join(directory, "state"), "rb") as file:
        random.setstate(pickle.load(file))
for epoch in range(first, 4):
    fail_once({"failures": json.loads(sys.argv[1])}, epoch)
    print(json.dumps({"training_iteration": epoch + 1, "split": split, "draws": draw()}))
    save_progress(directory, epoch + 1)
"""

LIBRARY = """
import random, time
import numpy as np

class Holder:
    legacy = np.random.RandomState()

_unseeded = [random.Random().random, np.random.default_rng().random, Holder.legacy.rand]
_unseeded += [child.random for child in np.random.default_rng().spawn(2)]
_unseeded.append(random.Random(time.time()).random)
_seeded_later = random.Random()
_seeded_later.seed(3)
_seeded = [_seeded_later.random, np.random.default_rng(2**100).random]
_seeded += [random.Random(3).random, np.random.RandomState(3).rand]

def draw():
    return {"unseeded": [f() for f in _unseeded], "seeded": [f() for f in _seeded]}
"""


def run_experiments(project, experiments, **options):
    dice = "import numpy.random as r\nunseeded = r.default_rng()\nseeded = r.default_rng(1)"
    project.env["PYTHONPATH"] = str(project.write("site-packages/dice.py", dice).parent)
    project.write("common.py", COMMON)
    project.write("train.py", TRAINABLES)
    project.write("spec.yaml", json.dumps(experiments))
    project.run_cli("run", "spec.yaml", "-j1", **options)


def make_spec(name, failures, **keys):
    spec = {"run": f"train.py:{name}", "seed": 0, "config": {"failures": failures, "lr": 0.5}}
    if name == "Class":
        spec |= {"checkpoint_freq": 1, "stop": {"training_iteration": 4}}
    return spec | keys


def get_column(rows, key):
    return [row[key] for row in rows]


def assert_no_repeated_draw(rows):
    draws = [value for row in rows for value in row["draws"]]
    assert len(rows) >= 4
    assert len(set(draws)) == len(draws)


@pytest.mark.parametrize("name", ["function", "generator", "Class"])
def test_restore_draws_same_numbers_as_uninterrupted_trial(project, name):
    specs = {"baseline": make_spec(name, []), "restored": make_spec(name, [1, 3], max_failures=2)}
    run_experiments(project, specs)
    (baseline,), (restored,) = project.read_results("baseline"), project.read_results("restored")
    assert get_column(restored, "iterations_since_restore") == [1, 1, 2, 1]
    assert get_column(restored, "draws") == get_column(baseline, "draws")
    assert get_column(restored, "split") == get_column(baseline, "split")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["function", "Class"])
def test_restore_without_recorded_state_starts_a_new_stream_after_setup(project, name):
    run_experiments(project, {"spec": make_spec(name, [2])}, status=1)
    for path in project.list_trial_directories()[0].glob("checkpoint_*/.tune_metadata"):
        metadata = json.loads(path.read_text())
        del metadata["random_state"]
        path.write_text(json.dumps(metadata))
    project.run_cli("resume", "tune_results/spec", "--retry-errored")
    (rows,) = project.read_results()
    assert_no_repeated_draw([{"draws": row["draws"][:3]} for row in rows])
    assert get_column(rows, "split") == [rows[0]["split"]] * 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["function", "Class"])
def test_pbt_copy_has_separate_reproducible_stream(project, name):
    project.write(
        "unseeded.py",
        TRAINABLES.replace("random.seed(7)", "").replace(", dice.seeded.random()", ""),
    )
    scheduler = {"type": "pbt", "time_attr": "training_iteration", "perturbation_interval": 1}
    scheduler["hyperparam_mutations"] = {"lr": {"uniform": [0, 1]}}
    spec = make_spec(name, [], scheduler=scheduler, metric="score", mode="max", num_samples=3)
    spec["run"] = f"unseeded.py:{name}"
    spec["config"]["lr"] = {"uniform": [0, 1]}
    draws = []
    for experiment in ("first", "second"):
        run_experiments(project, {experiment: spec})
        trials = project.read_results(experiment)
        assert any(len(set(get_column(rows, "score"))) > 1 for rows in trials)
        assert_no_repeated_draw([row for rows in trials for row in rows])
        draws.append([get_column(rows, "draws") for rows in trials])
    assert draws[0] == draws[1]


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_resumed_script_gets_new_streams_unless_it_restores_them(project, start_method):
    project.write("script.py", SCRIPT)
    spec = {"resume_args": "--resume", "seed": 0, "max_failures": 2, "start_method": start_method}
    specs = {
        "baseline": spec | {"command": "python script.py []"},
        "restored": spec | {"command": "python script.py [1,3]"},
    }
    run_experiments(project, specs)
    (baseline,), (restored,) = project.read_results("baseline"), project.read_results("restored")
    assert len(set(get_column(restored, "pid"))) == 3
    assert_no_repeated_draw(restored)
    assert get_column(restored, "split") == get_column(baseline, "split")
    assert [row["draws"][0] for row in restored] == [row["draws"][0] for row in baseline]


@pytest.mark.slow
def test_library_generators_differ_between_trials_unless_seeded(project):
    project.write("site-packages/noise.py", LIBRARY)
    function = "import noise\ndef train(config):\n    return noise.draw()\n"
    project.write("preloaded.py", function)
    project.write("late.py", "import os\nos.environ['SETUP'] = '1'\n" + function)
    specs = {
        name: {"run": f"{name}.py:train", "repeats": 3, "seed": 0} for name in ("preloaded", "late")
    }
    run_experiments(project, specs)
    preloaded = [rows[0] for rows in project.read_results("preloaded")]
    late = [rows[0] for rows in project.read_results("late")]
    assert len({value for row in preloaded for value in row["unseeded"]}) == 3 * 6
    assert get_column(late, "unseeded") == get_column(preloaded, "unseeded")
    namespace = {}
    exec(LIBRARY, namespace)
    assert get_column(preloaded, "seeded") == [namespace["draw"]()["seeded"]] * 3
