"""tunecli against its peers, as complete processes with 2 workers and results on disk.

    python benchmarks/overhead.py [--rounds 5] [--only optuna,floor] [--rows 1,2]

The contenders run alternately, and the medians are printed. One that needs over 5 s runs once.
"""

import argparse
import json
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from harness import TUNECLI, compile_bytecode, isolate_network, time_command

PEERS = Path(__file__).with_name("peers")
FINAL_ONLY = {"optuna-final", "rustuna"}
#: Workload, trials, results, and the contenders that would take many minutes or cannot do it.
ROWS = [
    ("empty", 4, 1, FINAL_ONLY),
    ("empty", 1000, 1, {"ray"}),
    ("empty", 100, 100, {"ray", *FINAL_ONLY}),
    ("empty", 2, 20_000, {"ray", "optuna", "hydra", *FINAL_ONLY}),
    ("mlp", 60, 20, {"ray", *FINAL_ONLY}),
]
CONTENDERS = ["tunecli", "tunecli-reuse", "floor", "optuna", "optuna-final", "rustuna", "hydra"]
CONTENDERS += ["ray-reuse", "ray"]
SINGLE_RUN_THRESHOLD_S = 5


def time_contender(contender, workload, trials, results, directory):
    name, _, variant = contender.partition("-")
    if name == "tunecli":
        config = {"x": {"uniform": [0, 1]}, "results": results}
        spec = {"run": f"{PEERS / workload}.py:train", "config": config, "num_samples": trials}
        spec |= {"metric": "score", "mode": "max", "reuse_actors": bool(variant)}
        (directory / "spec.yaml").write_text(json.dumps(spec))
        seconds = time_command([*TUNECLI, "run", "spec.yaml", "-j2"], directory)
        files = directory.glob("tune_results/*/*/result.json")
        assert sum(path.read_bytes().count(b"\n") for path in files) == trials * results
        return seconds
    command = [sys.executable, PEERS / f"with_{name}.py"]
    env = {}
    if name == "hydra":
        command += ["-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
        command += [f"+workload={workload}", f"+trials={trials}", f"+results={results}"]
        command.append(f"+index=range({trials})")
    else:
        command += [workload, str(trials), str(results), *variant.split()]
    if name == "ray":
        command, env = isolate_network(command, directory)
    return time_command(command, directory, {**env, "PYTHONPATH": str(PEERS)})


def measure_row(row, contenders, rounds, scratch):
    *job, excluded = row
    times = {contender: [] for contender in contenders if contender not in excluded}
    for _ in range(rounds):
        for contender, seconds in times.items():
            always_repeats = contender.startswith(("tunecli", "floor", "optuna"))
            if always_repeats or not seconds or seconds[0] < SINGLE_RUN_THRESHOLD_S:
                seconds.append(time_contender(contender, *job, Path(tempfile.mkdtemp(dir=scratch))))
    return {contender: median(seconds) for contender, seconds in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default=",".join(CONTENDERS), help="peers to run")
    parser.add_argument("--rows", default="1,2,3,4,5")
    options = parser.parse_args()
    compile_bytecode()
    contenders = [
        name for name in CONTENDERS if name == "tunecli" or name in options.only.split(",")
    ]
    contenders = [
        name for name in contenders if name == "floor" or find_spec(name.partition("-")[0])
    ]
    print("Seconds, and the ratio to tunecli's.\n")
    print("| Trials x results |", " | ".join(contenders), "|\n|" + "---|" * (len(contenders) + 1))
    with tempfile.TemporaryDirectory() as scratch:
        for row in (ROWS[int(number) - 1] for number in options.rows.split(",")):
            times = measure_row(row, contenders, options.rounds, scratch)
            formatted_times = {
                name: f"{seconds:.2f} ({seconds / times['tunecli']:.2f}x)"
                for name, seconds in times.items()
            }
            columns = [formatted_times.get(name, "") for name in contenders]
            workload, trials, results, _ = row
            print(f"| {trials:,} x {results:,}, {workload} |", " | ".join(columns), "|", flush=True)


if __name__ == "__main__":
    main()
