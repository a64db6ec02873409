import os
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from pathlib import Path
from zlib import crc32

import cloudpickle
import psutil
import pytest

import tunecli as tune
from tunecli.store.bytecode import VERSION_TRAILER
from tunecli.store.pickles import PickleStore


def count_steps(config, factor=1):
    for step in range(1, 4):
        tune.report(score=config.get("x", 1) * step * factor)


class Accumulator(tune.Trainable):
    def setup(self, config, start=0):
        self.total = start

    def step(self):
        self.total += self.config.get("x", 1)
        return {"score": self.total, "cpu": self.context.resources["cpu"]}

    def save_checkpoint(self, directory):
        return {"total": self.total}

    def load_checkpoint(self, state):
        self.total = state["total"]


@dataclass
class ScaledScore:
    factor: int

    def __call__(self, config):
        return {"score": self.factor * config["x"]}


def test_package_loads_public_names_lazily(program):
    assert all(getattr(tune, name) is not None for name in tune.__all__)
    assert {"run", "Tuner", "Callback", "Stopper", "schedulers"} <= set(dir(tune))
    assert not hasattr(tune, "runs")
    code = "import sys, tunecli; print([m for m in sys.modules if m.startswith('tunecli')])"
    assert program(code).communicate()[0] == "['tunecli']\n"


def test_run_experiments_accepts_every_callable_kind():
    tune.register_trainable("named", count_steps)
    runs = {
        "function": count_steps,
        "class": Accumulator,
        "lambda": lambda config: {"score": 3 * config["x"]},
        "partial": partial(count_steps, factor=1),
        "instance": ScaledScore(3),
        "name": "named",
    }
    specs = {name: {"run": run, "config": {"x": 2}} for name, run in runs.items()}
    trials = tune.run_experiments(specs, stop={"training_iteration": 3})
    assert [trial.last_result["score"] for trial in trials] == [6] * 6
    assert [Path(trial.path).parent.name for trial in trials] == list(runs)


def test_run_restores_process_state(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/rule_of_this_test.py").write_text("stop = lambda id, r: r['score'] > 2")
    process = psutil.Process()

    def get_process_state():
        handlers = [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
        by_value = cloudpickle.list_registry_pickle_by_value()
        return handlers, os.getcwd(), list(sys.path), dict(os.environ), by_value, process.children()

    before, descriptors = get_process_state(), process.num_fds()
    config = {"x": tune.grid_search([1, 2]), "activation": count_steps}
    stop = "code/rule_of_this_test.py:stop"
    analysis = tune.run(count_steps, config=config, metric="score", mode="max", stop=stop)
    with pytest.raises(tune.TuneError, match="must be a function"):
        tune.run(None)
    assert (get_process_state(), process.num_fds()) == (before, descriptors)
    assert analysis.best_config == {"x": 2, "activation": count_steps}
    assert analysis.best_result["training_iteration"] == 2
    assert Path(analysis.experiment_path).name.startswith("count_steps_2")


def test_run_works_on_concurrent_threads():
    def run_and_get_best(x):
        analysis = tune.run(lambda config: x, mode="max", verbose=0)
        return pickle.loads(pickle.dumps(analysis)).best_result["_metric"]

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run_and_get_best, [0, 5])) == [0, 5]


def test_tuner_accepts_config_classes_and_restore_extends_run():
    def build_tuner(**keys):
        return tune.Tuner(
            tune.with_parameters(tune.with_resources(Accumulator, {"CPU": 0.5}), start=100),
            param_space={"x": tune.grid_search([1, 3])},
            tune_config=tune.TuneConfig(metric="score", mode="min"),
            run_config=tune.RunConfig(
                name="climb",
                storage_path=Path("out"),
                stop=tune.MaximumIterationStopper(3),
                checkpoint_config=tune.CheckpointConfig(num_to_keep=1, checkpoint_frequency=1),
                failure_config=tune.FailureConfig(max_failures=1),
            ),
            **keys,
        )

    best = build_tuner(seed=1).fit().get_best_result()
    assert (best.metrics["score"], best.metrics["cpu"]) == (103, 0.5)
    assert [result["score"] for _, result in best.best_checkpoints] == [101, 103]
    assert tune.Tuner.can_restore("out/climb") and not tune.Tuner.can_restore("out")
    assert len(tune.Tuner.restore("out/climb").get_results()) == 2
    longer = tune.Tuner.restore("out/climb", stop=tune.MaximumIterationStopper(5)).fit()
    assert [result.metrics["score"] for result in longer] == [105, 115]
    assert longer[0].metrics["iterations_since_restore"] == 2
    with pytest.raises(tune.TuneError, match=r"config\.x"):
        tune.Tuner.restore("out/climb", param_space={"x": 7}).fit()
    with pytest.raises(tune.TuneError, match="stop twice"):
        build_tuner(stop={})


def test_with_resources_accepts_function_of_config():
    trainable = tune.with_resources(
        lambda config: tune.get_context().get_trial_resources(),
        lambda config: {"cpu": config["n"], "licence": 1},
    )
    config = {"n": tune.grid_search([1, 3])}
    analysis = tune.run(trainable, config=config, cpus=3, custom_resources={"licence": 1})
    reserved = [
        (trial.last_result["cpu"], trial.last_result["licence"]) for trial in analysis.trials
    ]
    assert reserved == [(1, 1), (3, 1)]
    # A resume compares this name with the one that the first release recorded.
    manifest_text = Path(analysis.experiment_path, "experiment.json").read_text()
    assert '"trainable_keys.<locals>.for_config"' in manifest_text


def test_run_raises_on_failure_and_resume_retries(tmp_path):
    def train(config):
        return {"text": (tmp_path / "needed").read_text()}

    with pytest.raises(tune.TuneError, match=r"1 of 1 failed(.|\n)*FileNotFoundError"):
        tune.run(train, name="job", resume="AUTO")
    restored = tune.Tuner.restore("tune_results/job", train)
    assert restored.fit().num_errors == 1
    (tmp_path / "needed").write_text("here")
    (trial,) = tune.run(train, name="job", resume="AUTO+RESTART_ERRORED").trials
    assert trial.last_result["text"] == "here"
    assert os.listdir("tune_results") == ["job"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"progress_reporter": object()}, "progress_reporter is not supported"),
        ({"sync_config": {}}, "sync_config is not supported"),
        ({"num_sample": 2}, "Did you mean 'num_samples'"),
        ({"loggers": [object]}, "callbacks"),
        ({"resume": True}, "has no run named 'count_steps'"),
        ({"resume": "PROMPT"}, "resume='PROMPT' is not supported"),
        ({"verbose": 7}, "verbose"),
        ({"jobs": 0}, "jobs .* not 0"),
        ({"cpus": "2"}, "cpus .* not '2'"),
        ({"callbacks": [object()]}, "not a subclass of tunecli.Callback"),
        ({"config": {"a": [threading.Lock()]}}, "'config' cannot be pickled(.|\n)*key 'a'"),
    ],
)
def test_run_rejects_invalid_argument_before_writing(keys, message):
    with pytest.raises(tune.TuneError, match=message):
        tune.run(count_steps, **keys)
    assert os.listdir() == []


def test_with_parameters_stores_data_once_and_isolates_trials():
    import numpy

    def train(config, data):
        data += 1
        return {"total": int(data.sum())}

    data = numpy.zeros(1 << 20, dtype="uint8")
    analysis = tune.run(tune.with_parameters(train, data=data), num_samples=4)
    assert [trial.last_result["total"] for trial in analysis.trials] == [data.size] * 4
    paths = [path for path in Path("tune_results").rglob("*") if "code" not in path.parts]
    stored = sum(path.stat().st_size for path in paths)
    assert data.size < stored < 1.2 * data.size
    with pytest.raises(tune.TuneError, match="'dat'"):
        tune.with_parameters(train, dat=data)


@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=pytest.mark.slow)])
def test_with_parameters_does_not_copy_large_array(library):
    def train(config, data):
        data[0] += 1
        return {"first": int(data[0]), "private": psutil.Process().memory_full_info().uss}

    module = pytest.importorskip(library)
    size = 32 << 20
    trainable = tune.with_parameters(train, data=module.ones(size, dtype=module.uint8))
    for trial in tune.run(trainable, num_samples=2, jobs=1).trials:
        assert trial.last_result["first"] == 2 and trial.last_result["private"] < size


def make_arrays_of_every_layout():
    import numpy

    read_only = numpy.arange(5.0)
    read_only.flags.writeable = False
    large = numpy.arange(300_000.0).reshape(500, -1)
    return [numpy.arange(3, dtype="int8"), numpy.zeros((0, 2)), read_only, large.T, large[::2]]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_with_parameters_preserves_array_layout_and_alignment(method):
    def describe_arrays(arrays):
        return [repr((a.shape, a.dtype, a.flags.writeable, crc32(a.tobytes()))) for a in arrays]

    def train(config, arrays):
        return {"seen": describe_arrays(arrays), "aligned": all(a.flags.aligned for a in arrays)}

    arrays = make_arrays_of_every_layout()
    [trial] = tune.run(tune.with_parameters(train, arrays=arrays), start_method=method).trials
    assert trial.last_result["seen"] == describe_arrays(arrays) and trial.last_result["aligned"]


@pytest.mark.parametrize("size", [3, (2 << 20) + 3])
def test_with_parameters_keeps_pickle_buffers_separate(size):
    class Blob:
        def __reduce_ex__(self, protocol):
            return lambda view: len(memoryview(view).obj), (pickle.PickleBuffer(bytearray(size)),)

    trainable = tune.with_parameters(lambda config, a, b: {"sizes": [a, b]}, a=Blob(), b=Blob())
    assert tune.run(trainable).trials[0].last_result["sizes"] == [size, size]


def test_pickle_store_names_object_by_pickle_digest(tmp_path):
    value = [*make_arrays_of_every_layout(), b"x" * 100_000, "é" * 100_000]
    name = PickleStore(str(tmp_path)).put_object(value)
    expected = cloudpickle.dumps(value) + VERSION_TRAILER
    assert (tmp_path / "objects" / f"{name}.pkl").read_bytes() == expected
    assert name == blake2b(expected, digest_size=12).hexdigest()


def test_opening_superseded_run_warns(recwarn):
    first, second = (tune.run(lambda config: {"a": 1}, name="again", verbose=0) for _ in range(2))
    assert first.trials and tune.ExperimentAnalysis(second.experiment_path).trials
    assert not [warning for warning in recwarn if "earlier run" in str(warning.message)]
    for reopen in (tune.Tuner.restore, lambda path: tune.ExperimentAnalysis(path).trials):
        with pytest.warns(UserWarning, match=f"The newest is {second.experiment_path}"):
            reopen(first.experiment_path)


@pytest.mark.parametrize("name", ["my run [1]", "group/run"])
def test_restore_finds_run_by_unsanitised_name(name, tmp_path):
    path = tune.run(count_steps, name=name, storage_path=tmp_path, verbose=0).experiment_path
    assert tune.Tuner.can_restore(tmp_path / name)
    assert tune.Tuner.restore(tmp_path / name, verbose=0).fit().experiment_path == path
    assert tune.ExperimentAnalysis(tmp_path / name).trials[0].last_result["score"] == 3
    assert not tune.Tuner.can_restore(tmp_path / f"{name}?")


def test_run_keywords_override_experiment_keys():
    experiment = tune.Experiment(
        "e", count_steps, env="E", config={"x": 1}, metric="score", mode="max"
    )
    analysis = tune.run(experiment, param_space={"x": 2}, mode="min", verbose=0)
    assert (analysis.default_metric, analysis.default_mode) == ("score", "min")
    assert analysis.best_config == {"x": 2, "env": "E"}
    with pytest.raises(tune.TuneError, match="one setting"):
        tune.run(experiment, config={"x": 3}, param_space={"x": 2})


def test_restore_keywords_extend_run():
    keys = {"env": "E", "max_failures": 1, "metric": "score", "mode": "max", "verbose": 0}
    path = (
        tune.Tuner(count_steps, param_space={"x": tune.grid_search([1])}, **keys)
        .fit()
        .experiment_path
    )
    with pytest.raises(tune.TuneError, match="keeps its name"):
        tune.Tuner.restore(path, name="other", config={"x": tune.grid_search([1])}).fit()
    retries = tune.RunConfig(failure_config=tune.FailureConfig(max_failures=2), verbose=0)
    space = {"x": tune.grid_search([1, 2])}
    results = tune.Tuner.restore(path, param_space=space, run_config=retries, mode="max").fit()
    assert [result.config for result in results] == [{"x": 1, "env": "E"}, {"x": 2, "env": "E"}]
