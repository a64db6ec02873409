"""How tunecli's time and memory grow, on inputs that are large in one dimension each.

    python benchmarks/scale.py [commands] [resume] [code] [table] [refill] [wide] [many]

Memory is the peak proportional set size of the runner and all its descendants.
"""

import compileall
import json
import os
import pty
import resource
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles

import psutil
from harness import TUNECLI, compile_bytecode, time_command

TRAINABLES = """
import os, sys, time, tunecli

def empty(config):
    for step in range(config.get("results", 1)):
        yield {"score": config.get("x", 0) + step}

def nested(config):
    for step in range(200):
        yield {f"group{g}": {f"m{m}": step / (m + 3) for m in range(20)} for g in range(25)}

def printing(config):
    for _ in range(1_000_000):
        print("x" * 99)
    return 1

def sleeping(config):
    started = time.time()
    time.sleep(config["seconds"])
    return {"started": started, "ended": time.time()}

class Saving(tunecli.Trainable):
    def step(self):
        return {"score": self.iteration}
    def save_checkpoint(self, directory):
        with open(directory + "/state", "wb") as file:
            for _ in range(1024):
                file.write(bytes(self.config["kilobytes"]))
    def load_checkpoint(self, directory):
        pass
"""
RANDOM = {"config": {"x": {"uniform": [0, 1]}}, "metric": "score", "mode": "max"}
RUN = [*TUNECLI, "run", "spec.json", "-j2"]


@contextmanager
def create_project(trainable="empty", **keys):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "t.py").write_text(TRAINABLES)
        (directory / "spec.json").write_text(json.dumps({"run": f"t.py:{trainable}", **keys}))
        yield directory


def measure_time_and_memory(command, directory):
    """Return the seconds and the peak megabytes of `command`, run in `directory`."""
    samples = [0]
    finished = threading.Event()

    def sample_memory():
        while not finished.wait(0.25):
            with suppress(psutil.Error):
                descendants = psutil.Process().children(recursive=True)
                samples.append(sum(map(get_proportional_size, descendants)))

    def get_proportional_size(process):
        with suppress(psutil.Error):
            return process.memory_full_info().pss
        return 0

    threading.Thread(target=sample_memory).start()
    try:
        return time_command(command, directory), max(samples) / 1e6
    finally:
        finished.set()


def measure_commands():
    with create_project(**RANDOM, num_samples=20) as directory:
        time_command(RUN, directory)
        for arguments in ("--help", "validate spec.json", "status", "run spec.json --dry-run"):
            seconds = median(
                time_command([*TUNECLI, *arguments.split()], directory) for _ in range(9)
            )
            print(f"tunecli {arguments}: {seconds:.2f} s")
    for trials, results in [(100, 1000), (1, 1_000_000), (10_000, 1)]:
        keys = {**RANDOM, "config": {"results": results}, "reuse_actors": True}
        with create_project(**keys, num_samples=trials) as directory:
            time_command(RUN, directory)
            seconds = median(time_command([*TUNECLI, "status"], directory) for _ in range(5))
            print(f"tunecli status, {trials:,} x {results:,} results: {seconds:.2f} s")


def measure_resume():
    with create_project(**RANDOM, num_samples=10_000) as directory:
        time_command(RUN, directory)
        delays = []
        for index in range(10_000, 10_003):
            start_time = time.time()
            time_command([*TUNECLI, "resume", "--set", f"num_samples={index + 1}"], directory)
            [log] = directory.glob(f"tune_results/spec/{index}_*/output.log")
            delays.append(log.stat().st_mtime - start_time)
        print(f"resuming 10,000 finished trials: the next starts after {median(delays):.2f} s")


def measure_large_project():
    """Use the standard library's modules as a user's source: they are scanned, but never run."""
    with create_project(**RANDOM, num_samples=4) as directory:
        lines = 0
        with open(directory / "t.py", "a") as trainables:
            for source in sorted(Path(os.__file__).parent.glob("[a-z]*.py")):
                lines += source.read_bytes().count(b"\n")
                (directory / f"user_{source.name}").write_bytes(source.read_bytes())
                trainables.write(f"def unused():\n    import user_{source.stem}\n")
        uncompiled_s = median(time_command(RUN, directory) for _ in range(3))
        compileall.compile_dir(directory, quiet=1)
        compiled_s = median(time_command(RUN, directory) for _ in range(3))
    print(
        f"4 trials in a project of {lines:,} lines: {compiled_s:.2f} s; "
        f"without .pyc {uncompiled_s:.2f} s"
    )


def measure_live_table():
    master_fd, slave_fd = pty.openpty()

    def drain_terminal():
        while os.read(master_fd, 1 << 16):
            pass

    threading.Thread(target=drain_terminal, daemon=True).start()
    with create_project(**RANDOM, num_samples=5000) as directory:
        terminal = {"stdout": slave_fd, "stderr": slave_fd, "env": {"TERM": "xterm"}}
        pairs = [
            (time_command(RUN, directory, **terminal), time_command([*RUN, "-q"], directory))
            for _ in range(7)
        ]
    live, quiet = map(median, zip(*pairs, strict=True))
    print(f"5,000 trials: {live:.2f} s with the live table, {live / quiet:.3f}x of --quiet")


def measure_trial_gap():
    with create_project("sleeping", config={"seconds": 0.06}, num_samples=200) as directory:
        time_command([*RUN, "-j1"], directory)
        paths = sorted(directory.glob("*/*/*/result.json"))
        rows = [json.loads(path.read_text()) for path in paths]
    gaps = [1e3 * (later["started"] - earlier["ended"]) for earlier, later in pairwise(rows)]
    print(
        f"from one trial's last line to the next one's first: median {median(gaps):.1f} ms, "
        f"95th percentile {quantiles(gaps, n=20)[-1]:.1f} ms"
    )


def measure_large_inputs():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    keys = {f"key{number}": number for number in range(5000)} | RANDOM["config"]
    saving = {"checkpoint_freq": 1, "keep_checkpoints_num": 2}
    cases = {
        "10 x 200 results of 500 nested metrics": ("nested", {"num_samples": 10}),
        "100 trials with 5,000 config keys": ("empty", {"config": keys, "num_samples": 100}),
        "2 x 2,000 results, a checkpoint at each": (
            "Saving",
            saving | {"config": {"kilobytes": 1}, "stop": {"score": 1999}, "num_samples": 2},
        ),
        "4 checkpoints of 1 GB": (
            "Saving",
            saving | {"config": {"kilobytes": 1 << 20}, "stop": {"score": 3}},
        ),
        "2 trials that print 100 MB each": ("printing", {"num_samples": 2}),
        "200 trials asleep for 3 s at once": (
            "sleeping",
            {"config": {"seconds": 3}, "num_samples": 200},
        ),
        "100,000 results from one trial": ("empty", {"config": {"results": 100_000}}),
        "1,000,000 results from one trial": ("empty", {"config": {"results": 1_000_000}}),
    }
    for title, (trainable, spec) in cases.items():
        with create_project(trainable, **spec) as directory:
            jobs = ["-j200"] if trainable == "sleeping" else []
            seconds, megabytes = measure_time_and_memory([*RUN, *jobs], directory)
        print(f"{title}: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)


def measure_many_trials():
    asha = {"scheduler": {"type": "asha", "max_t": 4}}
    asha["config"] = {**RANDOM["config"], "results": 4}
    for name, keys in (("fifo", RANDOM), ("asha", RANDOM | asha)):
        per_trial_ms = []
        for trials in (1000, 100_000):
            with create_project(**keys, num_samples=trials) as directory:
                seconds, megabytes = measure_time_and_memory(RUN, directory)
            per_trial_ms.append(1e3 * seconds / trials)
            print(
                f"{trials:,} trials under {name}: {per_trial_ms[-1]:.2f} ms each "
                f"({per_trial_ms[-1] / per_trial_ms[0]:.2f}x), {megabytes:.0f} MB",
                flush=True,
            )


MEASUREMENTS = {
    "commands": measure_commands,
    "resume": measure_resume,
    "code": measure_large_project,
    "table": measure_live_table,
    "refill": measure_trial_gap,
    "wide": measure_large_inputs,
    "many": measure_many_trials,
}

if __name__ == "__main__":
    compile_bytecode()
    for name in sys.argv[1:] or MEASUREMENTS:
        MEASUREMENTS[name]()
