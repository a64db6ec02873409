"""`tunecli analyze` against Ray's `ExperimentAnalysis`, as complete processes, at two sizes.

    python benchmarks/analyze.py [--runs 5] [--cache DIRECTORY] [--skip-large]

Ray writes one real trial of 200 results. Its directory, and its entry in Ray's state file, are then
copied under other ids and scores, so both programs read the same directory in Ray's format.
tunecli's experiments are written by the real store. The large ones take about 3 GB.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import ENVIRONMENT, TUNECLI, compile_bytecode, isolate_network, time_command

RESULT_COUNT = 200
RAY_WRITER_PROGRAM = f"""
import sys
import ray
from ray import tune

def train(config):
    for step in range({RESULT_COUNT}):
        tune.report({{"score": 0.123456789, "loss": 1 / (1 + step)}})

ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1")
config = {{"arm": tune.grid_search(["ARM"]), "lr": 0.01}}
tune.run(train, name="seed", storage_path=sys.argv[1], config=config, verbose=0)
"""
RAY_READER_PROGRAM = f"""
import sys
from ray.tune import ExperimentAnalysis

analysis = ExperimentAnalysis(sys.argv[1])
assert all(len(frame) == {RESULT_COUNT} for frame in analysis.trial_dataframes.values())
print(analysis.get_best_trial("score", "max").trial_id)
"""


def write_ray_experiment(directory, trials):
    seed = directory.parent / "seed"
    if not seed.exists():
        command, env = isolate_network(
            [sys.executable, "-c", RAY_WRITER_PROGRAM, directory.parent], directory.parent
        )
        time_command(command, directory.parent, env)
    state_file = next(seed.glob("experiment_state-*.json"))
    state = json.loads(state_file.read_text())
    (entry,) = state["trial_data"]
    fields = json.loads(entry[0])
    original = seed / fields["relative_logdir"]
    files = {
        name: (original / name).read_text()
        for name in ("params.json", "result.json", "progress.csv")
    }
    generator = random.Random(0)
    state["trial_data"] = []
    for index in range(trials):
        changes = {
            fields["trial_id"]: f"{fields['trial_id'][:5]}_{index:05d}",
            "0.123456789": f"{generator.random():.9f}",
            "ARM": "ABCD"[index % 4] * 3,
        }
        trial = directory / replace_all(original.name, changes)
        trial.mkdir(parents=True)
        for name, text in files.items():
            (trial / name).write_text(replace_all(text, changes))
        # The directory's name is also inside a pickle in hex, so no change may alter a length.
        changes[original.name.encode().hex()] = trial.name.encode().hex()
        state["trial_data"].append([replace_all(part, changes) for part in entry])
    (directory / state_file.name).write_text(json.dumps(state))


def replace_all(text, changes):
    for old, new in changes.items():
        text = text.replace(old, new)
    return text


def write_tunecli_experiment(directory, trials):
    from tests.support.analysis_builders import ExperimentBuilder

    generator = random.Random(0)
    row = json.loads(next(directory.parent.glob("seed/*/result.json")).read_text().split("\n")[0])
    del row["config"]
    row = {key: value for key, value in row.items() if value is not None}
    with ExperimentBuilder(directory) as run:
        for index in range(trials):
            results = [{**row, "score": generator.random()} for _ in range(RESULT_COUNT)]
            run.start_trial({"arm": "ABCD"[index % 4], "lr": 0.01}, str(index))
            for result in results:
                run.report_result(index, result)
            run.finish_trial(index)


def get_cached_experiment(cache, write, trials):
    """Return the directory in `cache` that `write` fills with `trials` trials, written once."""
    directory = cache / f"{write.__name__}_{trials}"
    if not directory.exists():
        # In another process: a child's peak memory starts at its parent's.
        child_pid = os.fork()
        if child_pid == 0:
            write(directory.with_suffix(".partial"), trials)
            directory.with_suffix(".partial").rename(directory)
            os._exit(0)
        if os.waitpid(child_pid, 0)[1]:
            sys.exit(f"could not write {directory}")
    return directory


def measure_command(label, command, runs, env=None, describe_median=None):
    """Run `command` `runs` times, and print its median time and peak memory after `label`.

    `describe_median` formats a ratio of the median. Returns the median and the last output.
    """
    seconds = []
    cpu_seconds = []
    peak_mb = 0
    env = ENVIRONMENT | (env or {})
    for _ in range(runs):
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.PIPE, env=env, text=True)
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{label} failed")
        seconds.append(time.perf_counter() - start)
        cpu_seconds.append(usage.ru_utime + usage.ru_stime)
        peak_mb = max(peak_mb, usage.ru_maxrss / 1024)
    median = statistics.median(seconds)
    ratio = f"  {describe_median(median)}" if describe_median else ""
    median_cpu_s = statistics.median(cpu_seconds)
    print(f"{label:<44}{median:6.2f} s {median_cpu_s:6.2f} CPU s {peak_mb:5.0f} MB{ratio}")
    return median, output


def build_analyze_command(directory, *options):
    rank = ["--metric", "score", "--mode", "max"]
    return [*TUNECLI, "analyze", str(directory), *rank, *options]


def format_ratio(ray_s, small_experiment_s, tunecli_s):
    if small_experiment_s:
        return f"{tunecli_s / small_experiment_s:.1f}x the time"
    return f"{ray_s / tunecli_s:.1f}x faster"


def compare_with_ray(cache, runs, include_large):
    trial_counts = (1000, 10_000) if include_large else (1000,)
    queries = {
        "best trial": [],
        "--scope best": ["--scope", "best"],
        "--at 200 --group-by": ["--at", "200", "--group-by", "arm"],
        "--format json": ["--format", "json"],
    }
    ray_directory = get_cached_experiment(cache, write_ray_experiment, 1000)
    command, env = isolate_network([sys.executable, "-c", RAY_READER_PROGRAM, ray_directory], cache)
    ray_s, ray_best_trial = measure_command("Ray, its directory, 1,000 x 200", command, runs, env)
    for format_name, write in (
        ("Ray's", write_ray_experiment),
        ("tunecli's", write_tunecli_experiment),
    ):
        previous_medians = {}
        for trials in trial_counts:
            directory = get_cached_experiment(cache, write, trials)
            print(f"\ntunecli, {format_name} directory, {trials:,} x {RESULT_COUNT}")
            for name, options in queries.items():
                ratio = partial(format_ratio, ray_s, previous_medians.get(name))
                median, output = measure_command(
                    f"  {name}", build_analyze_command(directory, *options), runs, None, ratio
                )
                if not previous_medians and write is write_ray_experiment:
                    assert f"Best trial: {ray_best_trial.strip()}" in output, (
                        "tunecli and Ray chose different trials"
                    )
                previous_medians[name] = median
            measure_command(
                "  one trial", build_analyze_command(next(directory.glob("*00500*"))), runs
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--cache", type=Path, help="keep the generated directories here")
    parser.add_argument("--skip-large", action="store_true", help="skip 10,000 trials")
    arguments = parser.parse_args()
    compile_bytecode()
    with tempfile.TemporaryDirectory() as scratch:
        cache = (arguments.cache or Path(scratch)).resolve()
        cache.mkdir(parents=True, exist_ok=True)
        compare_with_ray(cache, arguments.runs, not arguments.skip_large)


if __name__ == "__main__":
    main()
