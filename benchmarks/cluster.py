"""200 short trials on one Ray cluster: tunecli, and Ray Tune with `reuse_actors`.

Usage: python benchmarks/cluster.py [TRIALS [ROUNDS]]. Needs the dev extra. It starts the tests'
isolated cluster, with two nodes of one CPU each, and times complete commands. Exits 1 unless
tunecli is at least 3 times as fast.
"""

import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median

from harness import compile_bytecode, time_command

from tests.support.cluster.sandbox import Cluster, get_skip_reason

RESULT_COUNT = 5
TRAIN = f"""
def train(config):
    for step in range({RESULT_COUNT}):
        tune.report({{"score": config["x"] * step}})
"""
RAY_TUNE = f"""
import os, sys, ray
from ray import tune
{TRAIN}
ray.init(sys.argv[1], log_to_driver=False)
tune.Tuner(
    train,
    param_space={{"x": tune.uniform(0, 1)}},
    tune_config=tune.TuneConfig(num_samples=int(sys.argv[2]), reuse_actors=True),
    run_config=tune.RunConfig(name="sweep", storage_path=os.path.abspath("out"), verbose=0),
).fit()
"""


def prepare_tunecli_sweep(directory, address, trials):
    spec = {"run": "train.py:train", "config": {"x": {"uniform": [0, 1]}}, "num_samples": trials}
    (directory / "train.py").write_text(f"import tunecli as tune\n{TRAIN}")
    (directory / "spec.json").write_text(json.dumps(spec))
    return ["-m", "tunecli", "run", "spec.json", "--local-dir=out", f"--ray-address={address}"]


def prepare_ray_tune_sweep(directory, address, trials):
    (directory / "sweep.py").write_text(RAY_TUNE)
    return ["sweep.py", address, str(trials)]


def time_sweep(sweep, cluster, trials):
    # The nodes can read this path, since Ray Tune needs a shared directory.
    directory = Path(tempfile.mkdtemp(dir=cluster.directory))
    command = [*cluster.command_prefix, sys.executable, *sweep(directory, cluster.address, trials)]
    # Ray Tune would also write TensorBoard files, which tunecli does only when asked.
    (directory / "tensorboardX.py").write_text("raise ImportError")
    elapsed = time_command(command, directory, cluster.env)
    result_count = sum(
        len(path.read_text().splitlines()) for path in directory.glob("out/*/*/result.json")
    )
    assert result_count == trials * RESULT_COUNT, f"{sweep.__name__} wrote {result_count} results"
    return elapsed


def main(trials=200, rounds=3):
    skip_reason = get_skip_reason()
    if skip_reason:
        return skip_reason
    compile_bytecode()
    with closing(Cluster()) as cluster:
        cluster.set_nodes(a={"num_cpus": 1}, b={"num_cpus": 1})
        sweeps = (prepare_tunecli_sweep, prepare_ray_tune_sweep)
        timings = [[time_sweep(sweep, cluster, trials) for sweep in sweeps] for _ in range(rounds)]
    tunecli_s, ray_tune_s = map(median, zip(*timings, strict=True))
    ratio = ray_tune_s / tunecli_s
    print(f"{trials} trials of {RESULT_COUNT} results, on 2 nodes of 1 CPU; median of {rounds}")
    print(f"tunecli                 {tunecli_s:6.2f} s")
    print(f"Ray Tune, reuse_actors  {ray_tune_s:6.2f} s   ratio {ratio:.1f} (at least 3)")
    return ratio < 3


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
