"""200 short trials on one SLURM cluster: `tunecli --slurm`, and submitit with a job for each.

Usage: python benchmarks/slurm.py [TRIALS [ROUNDS]]. Needs the dev extra, root and SLURM's daemons.
It starts the tests' isolated cluster with this machine's CPU count, and times complete commands.
SLURM schedules without delay there, which favours submitit. Exits 1 unless tunecli is at least 5
times as fast.
"""

import json
import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median

from harness import compile_bytecode, time_command

from tests.support.cluster.slurm import SlurmCluster, get_skip_reason

CPU_COUNT = os.process_cpu_count()
RESULT_COUNT = 5
MIN_RATIO = 5
TUNECLI_TRAINABLE = f"""
import tunecli

def train(config):
    for step in range({RESULT_COUNT}):
        tunecli.report({{"score": config["x"] * step}})
"""
SUBMITIT_SWEEP = f"""
import json, os, random, sys
import submitit

def train(index, x):
    os.makedirs(f"out/sweep/{{index}}")
    with open(f"out/sweep/{{index}}/result.json", "w") as file:
        for step in range({RESULT_COUNT}):
            print(json.dumps({{"score": x * step}}), file=file)

indices = range(int(sys.argv[1]))
executor = submitit.SlurmExecutor("logs")
executor.update_parameters(partition="main", time=10, cpus_per_task=1)
for job in executor.map_array(train, indices, [random.random() for _ in indices]):
    job.result()
"""


def prepare_tunecli_sweep(directory, trials):
    spec = {"run": "train.py:train", "config": {"x": {"uniform": [0, 1]}}, "num_samples": trials}
    (directory / "train.py").write_text(TUNECLI_TRAINABLE)
    (directory / "spec.json").write_text(json.dumps(spec))
    options = f"--slurm=partition=main,time=10,cpus-per-task={CPU_COUNT}"
    return ["-m", "tunecli", "run", "spec.json", "--local-dir=out", options]


def prepare_submitit_sweep(directory, trials):
    (directory / "sweep.py").write_text(SUBMITIT_SWEEP)
    return ["sweep.py", str(trials)]


def time_sweep(prepare_sweep, cluster, trials):
    directory = Path(tempfile.mkdtemp(dir=cluster.directory))
    command = [*cluster.command_prefix, sys.executable, *prepare_sweep(directory, trials)]
    elapsed_s = time_command(command, directory, cluster.env)
    paths = directory.glob("out/*/*/result.json")
    result_count = sum(len(path.read_text().splitlines()) for path in paths)
    assert result_count == trials * RESULT_COUNT, (
        f"{prepare_sweep.__name__}: {result_count} results"
    )
    return elapsed_s


def main(trials=200, rounds=1):
    skip_reason = get_skip_reason()
    if skip_reason:
        return skip_reason
    compile_bytecode()
    with closing(SlurmCluster(CPU_COUNT)) as cluster:
        sweeps = (prepare_tunecli_sweep, prepare_submitit_sweep)
        timings = [[time_sweep(sweep, cluster, trials) for sweep in sweeps] for _ in range(rounds)]
    tunecli_s, submitit_s = map(median, zip(*timings, strict=True))
    ratio = submitit_s / tunecli_s
    print(f"{trials} trials of {RESULT_COUNT} results, on {CPU_COUNT} CPUs; median of {rounds}")
    print(f"tunecli --slurm          {tunecli_s:6.2f} s")
    print(
        f"submitit, a job for each {submitit_s:6.2f} s   ratio {ratio:.1f} (at least {MIN_RATIO})"
    )
    return ratio < MIN_RATIO


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
