"""The tasks of search_quality.py: recorded learning curves, and surrogates of them.

A task has a search space (`config`) and a training `length`. `iterate_scores` yields one score for
each iteration, of which higher is better, and `compute_regret` judges a config by its true final
score: 0 for the best of 20,000 random configs and 1 for their median.
"""

import json
import os
import runpy
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

#: The other LCBench tasks are held out for evaluation.
DEVELOPMENT_TASKS = [
    "126025", "146212", "167152", "167181", "167190", "168329",
    "168335", "168910", "189865", "189905", "189909", "7593",
]  # fmt: skip
REFERENCE_CONFIGS = 20_000
#: Most trials end early, so epochs are predicted on demand, this many at a time.
PREDICTION_BATCH_SIZE = 8


class LCBench:
    """YAHPO Gym's surrogate of one LCBench task."""

    family_name = "lcbench"
    length = 52
    #: In the order of the surrogate's inputs.
    config = {  # noqa: RUF012
        "batch_size": {"lograndint": [16, 513]},
        "learning_rate": {"loguniform": [1e-4, 0.1]},
        "momentum": {"uniform": [0.1, 0.99]},
        "weight_decay": {"uniform": [1e-5, 0.1]},
        "num_layers": {"randint": [1, 6]},
        "max_units": {"lograndint": [64, 1025]},
        "max_dropout": {"uniform": [0, 1]},
    }

    def __init__(self, name):
        self.name = name
        codes = json.loads((_get_data_directory("lcbench") / "encoding.json").read_text())
        self._code = codes["OpenML_task_id"][name]
        cached = Path(tempfile.gettempdir(), f"tunecli-lcbench-{os.getuid()}-{name}.json")
        if not cached.exists():
            cached.write_text(json.dumps(self._compute_best_and_median()))
        self._best, self._median = json.loads(cached.read_text())

    def iterate_scores(self, config, seed):
        values = [config[key] for key in self.config]
        for first_epoch in range(1, self.length + 1, PREDICTION_BATCH_SIZE):
            epochs = range(first_epoch, min(first_epoch + PREDICTION_BATCH_SIZE, self.length + 1))
            yield from self._predict_accuracies([[epoch, *values] for epoch in epochs])

    def compute_regret(self, config):
        (accuracy,) = self._predict_accuracies([[self.length, *map(config.get, self.config)]])
        return (self._best - accuracy) / (self._best - self._median)

    def _predict_accuracies(self, rows):
        inputs = {
            "x_cat": np.full((len(rows), 1), self._code, np.int32),
            "x_cont": np.array(rows, np.float32),
        }
        return _load_surrogate().run(None, inputs)[0][:, 1].tolist()

    def _compute_best_and_median(self):
        from tunecli.spec.domains import parse_domain

        rng = np.random.default_rng(0)
        columns = [
            parse_domain(operator).sample(None, REFERENCE_CONFIGS, rng)
            for operator in self.config.values()
        ]
        finals = self._predict_accuracies(
            [[self.length, *row] for row in zip(*columns, strict=True)]
        )
        return max(finals), float(np.median(finals))


class FamilyTask:
    """Task `name` of `family`, which is one of `FAMILIES` in the data's search/families.py."""

    def __init__(self, family_name, family, name):
        self.family_name = family_name
        self.name = name
        self.length = family.max_fidelity
        self._family = family
        parameters = family.get_space(name)
        self.config = {
            parameter.name: _build_operator(parameter, parameters)
            for parameter in parameters
            if parameter.parent is None
        }

    def iterate_scores(self, config, seed):
        return iter(self._family.get_curve(self.name, _flatten_config(config), seed))

    def compute_regret(self, config):
        final_score = self._family.get_final(self.name, _flatten_config(config))
        return self._family.compute_regret(self.name, final_score)


#: By the name on the command line, the name in the data.
FAMILY_NAMES = {
    "lcbench": "lcbench",
    "xgboost": "rbv2_xgboost",
    "imagenet": "opda_imagenet",
    "rl": "arlbench",
}


@cache
def load_tasks(family_name):
    """Return the development tasks of `family_name`, a key of `FAMILY_NAMES`."""
    if family_name == "lcbench":
        return [LCBench(name) for name in DEVELOPMENT_TASKS]
    families = runpy.run_path(_get_data_directory("search") / "families.py")["FAMILIES"]
    family = families[FAMILY_NAMES[family_name]]
    return [FamilyTask(family_name, family, name) for name in family.tasks]


def _build_operator(parameter, parameters):
    children = [child for child in parameters if child.parent == parameter.name]
    if children:
        options = []
        for value in parameter.choices:
            active = [child for child in children if value in child.parent_values]
            operators = {child.name: _build_operator(child, parameters) for child in active}
            options.append({parameter.name: value} | operators)
        return {"choice": options}
    if parameter.choices:
        return {"choice": list(parameter.choices)}
    prefix = "log" if parameter.log else ""
    if parameter.integer:
        return {f"{prefix}randint": [parameter.low, parameter.high + 1]}
    return {f"{prefix}uniform": [parameter.low, parameter.high]}


def _flatten_config(config):
    flat_config = {}
    for key, value in config.items():
        flat_config |= value if isinstance(value, dict) else {key: value}
    return flat_config


def _get_data_directory(name):
    if "TUNECLI_TEST_DATA" not in os.environ:
        print(f"Skipped: TUNECLI_TEST_DATA does not name the directory that holds {name}/")
        raise SystemExit
    return Path(os.environ["TUNECLI_TEST_DATA"], name)


@cache
def _load_surrogate():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(_get_data_directory("lcbench") / "model.onnx", options)
