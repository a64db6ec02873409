"""The Python API against the command, and what callbacks and a large parameter add to a run.

Usage: python benchmarks/python_api.py [ROUNDS [TRIALS]]. Exits 1 if the API takes over 1.25 times
as long as the command.
"""

import json
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

MAX_RATIO = 1.25
JOBS = 2
MEGABYTES = 200
RECORDS = 200_000
TRAINABLE = """
def train(config, data=None):
    for step in range(config["steps"]):
        yield {"loss": config["x"] / (step + 1), "last": 0 if data is None else int(data[-1])}
"""
PROGRAM = """
import tunecli as tune
{trainable}
{preamble}
tune.run(
    train, config={{"x": tune.uniform(0, 1), "steps": {steps}}}, num_samples={trials},
    metric="loss", mode="min", jobs={jobs}, verbose=0, {keys}
)
"""


def time_run(trials, steps, command=False, preamble="", keys=""):
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        config = {"x": {"uniform": [0, 1]}, "steps": steps}
        spec = {"run": "train.py:train", "config": config, "num_samples": trials}
        (directory / "spec.json").write_text(json.dumps(spec | {"metric": "loss", "mode": "min"}))
        (directory / "train.py").write_text(TRAINABLE)
        sizes = {"steps": steps, "trials": trials, "jobs": JOBS}
        program = PROGRAM.format(trainable=TRAINABLE, preamble=preamble, keys=keys, **sizes)
        (directory / "main.py").write_text(program)
        arguments = ["main.py"]
        if command:
            arguments = ["-m", "tunecli", "run", "spec.json", "-q", f"-j{JOBS}"]
        started = time.perf_counter()
        subprocess.check_output([sys.executable, *arguments], cwd=directory)
        elapsed = time.perf_counter() - started
        files = directory.glob("tune_results/*/*/result.json")
        assert sum(file.read_text().count("\n") for file in files) == trials * steps
    return elapsed


def compare_variants(rounds, title, trials, steps, base, others):
    """Print the median of `base` and each of `others`; return the last one's ratio to `base`."""
    variants = dict([base, *others.items()])
    times = [
        [time_run(trials, steps, **options) for options in variants.values()] for _ in range(rounds)
    ]
    medians = [median(column) for column in zip(*times, strict=True)]
    print(f"{title}: {trials:,} trials of {steps:,} results")
    for name, value in zip(variants, medians, strict=True):
        print(f"  {name:28} {value:6.2f} s  {value / medians[0]:5.2f}x")
    return medians[-1] / medians[0]


def make_array_variant(size):
    data = f"numpy.ones({size}, 'uint8')"
    return {"preamble": f"import numpy\ntrain = tune.with_parameters(train, data={data})"}


def make_records_variant(count):
    data = (
        f"[dict(text=f'document {{i}} ' * 9, tokens=[*range(i % 7, 20)]) for i in range({count})]"
    )
    return {"preamble": f"train = tune.with_parameters(train, data=[*{data}, 0])"}


def main(rounds=5, large=1000):
    command = ("tunecli run", {"command": True})
    medium = max(1, large // 10)
    sizes = [("small", 4, 1), ("large", large, 1), ("many results", medium, 100)]
    ratios = [
        compare_variants(rounds, title, trials, steps, command, {"tunecli.run": {}})
        for title, trials, steps in sizes
    ]
    callbacks = {"a Callback": {"keys": "callbacks=[tune.Callback()]"}}
    if find_spec("tensorboard"):
        callbacks["tensorboard"] = {"keys": "callbacks=['tensorboard']"}
    compare_variants(rounds, "callbacks", medium, 100, ("none", {}), callbacks)
    data = {
        f"{MEGABYTES} MB": make_array_variant(MEGABYTES << 20),
        f"{RECORDS:,} records": make_records_variant(RECORDS),
    }
    for trials in (2, medium):
        compare_variants(
            rounds, "with_parameters", trials, 1, ("1 byte", make_array_variant(1)), data
        )
    return max(ratios) > MAX_RATIO


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
