"""A sweep of 8 short PPO trials: tunecli, a custom fork pool, and one interpreter per trial.

Usage: python benchmarks/rl_sweep.py [ROUNDS]. Needs the rl extra. Exits 1 unless tunecli takes at
most 1.05 times as long as the pool, and under half as long as the interpreters.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

JOBS = 2
BATCH_SIZE = 1024
STEPS = 2048
LEARNING_RATES = [1e-4 * 1.5**power for power in range(8)]
SPEC = {
    "run": "PPO",
    "env": "CartPole-v1",
    "config": {"lr": {"grid_search": LEARNING_RATES}, "train_batch_size": BATCH_SIZE},
    "stop": {"timesteps_total": STEPS},
}
BASELINE_PROGRAM = f"""
import multiprocessing, sys
from stable_baselines3 import PPO

def train(rate):
    return PPO("MlpPolicy", "CartPole-v1", rate, n_steps={BATCH_SIZE}).learn({STEPS}).num_timesteps

if sys.argv[1] == "pool":
    with multiprocessing.get_context("fork").Pool({JOBS}) as pool:
        print(sum(pool.map(train, {LEARNING_RATES}, chunksize=1)))
else:
    print(train(float(sys.argv[1])))
"""


def run_python(directory, *arguments):
    env = {**os.environ, "OMP_NUM_THREADS": "1", "TMPDIR": str(directory)}
    return subprocess.check_output([sys.executable, *arguments], cwd=directory, env=env, text=True)


def run_with_tunecli(directory):
    run_python(
        directory, "-m", "tunecli", "run", "spec.json", "-q", f"-j{JOBS}", "--local-dir", "out"
    )
    logs = [path.read_text().splitlines() for path in directory.glob("out/*/*/result.json")]
    return sum(json.loads(lines[-1])["timesteps_total"] for lines in logs)


def run_with_fork_pool(directory):
    return int(run_python(directory, "baseline.py", "pool"))


def run_with_interpreters(directory):
    with ThreadPoolExecutor(JOBS) as threads:
        return sum(
            threads.map(
                lambda rate: int(run_python(directory, "baseline.py", str(rate))), LEARNING_RATES
            )
        )


def time_sweep(sweep):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "spec.json").write_text(json.dumps(SPEC))
        (directory / "baseline.py").write_text(BASELINE_PROGRAM)
        started = time.perf_counter()
        steps = sweep(directory)
        elapsed = time.perf_counter() - started
    assert steps == STEPS * len(LEARNING_RATES), f"{sweep.__name__} trained for {steps} steps"
    return elapsed


def main(rounds=3):
    sweeps = (run_with_tunecli, run_with_fork_pool, run_with_interpreters)
    timings = [[time_sweep(sweep) for sweep in sweeps] for _ in range(rounds)]
    tunecli_s, pool_s, spawn_s = map(median, zip(*timings, strict=True))
    pool_ratio = tunecli_s / pool_s
    spawn_ratio = tunecli_s / spawn_s
    print(f"{len(LEARNING_RATES)} trials of {STEPS} steps, {JOBS} at a time; median of {rounds}")
    print(f"tunecli                 {tunecli_s:6.2f} s")
    print(f"fork pool               {pool_s:6.2f} s   ratio {pool_ratio:.2f} (at most 1.05)")
    print(f"an interpreter a trial  {spawn_s:6.2f} s   ratio {spawn_ratio:.2f} (under 0.5)")
    return pool_ratio > 1.05 or spawn_ratio >= 0.5


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
