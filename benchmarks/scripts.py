"""Short trials of an unchanged PyTorch script: tunecli, xargs, Hydra's joblib launcher, bare forks.

Usage: python benchmarks/scripts.py [TRIALS [ROUNDS]]. Needs the dev extra. Exits 1 unless tunecli
is 4 times as fast as xargs and twice as fast as Hydra, or takes at most 1.15 times as long as the
fork loop, which records nothing and is the floor for a fresh process a trial.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

JOBS = 2
EPOCHS = 5
FILES = {
    "train.py": f"""
import argparse, json
import torch

def train(lr):
    torch.manual_seed(0)
    x = torch.randn(512, 16)
    y = (x[:, 0] * x[:, 1] > 0).long()
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
    optimiser = torch.optim.Adam(model.parameters(), lr)
    for epoch in range({EPOCHS}):
        for inputs, labels in zip(x.split(32), y.split(32)):
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        print(json.dumps({{"loss": loss.item()}}), flush=True)

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    train(parser.parse_args().lr)
""",
    "hydra_app.py": """
import argparse, hydra
from train import train

# Hydra 1.3 has a help text that argparse rejects from Python 3.14 on.
argparse.ArgumentParser._check_help = lambda *_: None


@hydra.main(version_base=None)
def main(config):
    train(config.lr)

if __name__ == "__main__":
    main()
""",
    "fork_loop.py": f"""
import gc, os, runpy, sys
import torch, torch._dynamo

gc.freeze()
rates = sys.argv[1:]
for number, rate in enumerate(rates):
    if number >= {JOBS}:
        os.wait()
    if os.fork() == 0:
        sys.argv = ["train.py", "--lr", rate]
        runpy.run_path("train.py", run_name="__main__")
        os._exit(0)
for _ in rates[:{JOBS}]:
    os.wait()
""",
}


def run_command(directory, *command, stdin=""):
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    process = subprocess.run(
        command, cwd=directory, env=env, input=stdin, text=True, capture_output=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_with_tunecli(directory, rates):
    spec = {
        "command": [sys.executable, "train.py", "{args}"],
        "config": {"lr": {"grid_search": list(map(float, rates))}},
    }
    (directory / "spec.json").write_text(json.dumps(spec))
    options = ["-q", f"-j{JOBS}", "--local-dir", "out"]
    run_command(directory, sys.executable, "-m", "tunecli", "run", "spec.json", *options)
    return "".join(path.read_text() for path in directory.glob("out/*/*/result.json"))


def run_with_xargs(directory, rates):
    command = [sys.executable, "train.py", "--lr"]
    return run_command(directory, "xargs", f"-P{JOBS}", "-n1", *command, stdin="\n".join(rates))


def run_with_hydra(directory, rates):
    launcher = ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={JOBS}"]
    return run_command(
        directory, sys.executable, "hydra_app.py", "-m", *launcher, f"+lr={','.join(rates)}"
    )


def run_with_fork_loop(directory, rates):
    return run_command(directory, sys.executable, "fork_loop.py", *rates)


def time_sweep(sweep, rates):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for file, code in FILES.items():
            (directory / file).write_text(code)
        started = time.perf_counter()
        results = sweep(directory, rates).count('"loss"')
        elapsed = time.perf_counter() - started
    assert results == EPOCHS * len(rates), f"{sweep.__name__} gave {results} results"
    return elapsed


def main(trials=40, rounds=3):
    rates = [f"{0.001 * (1 + number):.3f}" for number in range(trials)]
    sweeps = (run_with_tunecli, run_with_xargs, run_with_hydra, run_with_fork_loop)
    timings = [[time_sweep(sweep, rates) for sweep in sweeps] for _ in range(rounds)]
    tunecli_s, xargs_s, hydra_s, floor_s = map(median, zip(*timings, strict=True))
    xargs_ratio = xargs_s / tunecli_s
    hydra_ratio = hydra_s / tunecli_s
    floor_ratio = tunecli_s / floor_s
    print(f"{trials} trials of {EPOCHS} epochs, {JOBS} at a time; median of {rounds}")
    print(f"tunecli         {tunecli_s:7.2f} s")
    print(f"xargs -P{JOBS}       {xargs_s:7.2f} s   {xargs_ratio:5.2f} times as long (aim: 4)")
    print(f"Hydra's joblib  {hydra_s:7.2f} s   {hydra_ratio:5.2f} times as long (aim: 2)")
    print(f"bare fork loop  {floor_s:7.2f} s   tunecli takes {floor_ratio:.2f} times as long")
    return (xargs_ratio < 4 or hydra_ratio < 2) and floor_ratio > 1.15


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
