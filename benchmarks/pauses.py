"""The cost of pauses: set-ups, and the time relative to the same training without pauses.

    python benchmarks/pauses.py

A set-up sleeps for 1 s and a step for 50 ms, on 2 workers. PBT has 6 trials of 30 steps and an
interval of 3. `auto` and random search each have a budget of 256 steps.
"""

import json
import os
import tempfile
from pathlib import Path

from harness import TUNECLI, compile_bytecode, time_command

TRAINABLES = """
import json, os, tempfile, time
import tunecli

def set_up():
    with open(os.path.join(tunecli.get_trial_dir(), "setups.txt"), "a") as file:
        file.write("1\\n")
    time.sleep(1)

def train_step(score, rate):
    time.sleep(0.05)
    return score + 0.1 * (1 - abs(rate - 0.3) - score)

class Model(tunecli.Trainable):
    def setup(self, config):
        set_up()
        self.score = 0
    def step(self):
        self.score = train_step(self.score, self.config["rate"])
        return {"score": self.score}
    def save_checkpoint(self, directory):
        return {"score": self.score}
    def load_checkpoint(self, checkpoint):
        self.score = checkpoint["score"]

class ResettableModel(Model):
    def reset_config(self, config):
        return True

def train(config):
    set_up()
    score = 0
    if checkpoint := tunecli.get_checkpoint():
        with open(os.path.join(checkpoint.path, "score.json")) as file:
            score = json.load(file)
    while True:
        score = train_step(score, config["rate"])
        with tempfile.TemporaryDirectory() as directory:
            with open(os.path.join(directory, "score.json"), "w") as file:
                json.dump(score, file)
            tunecli.report({"score": score}, checkpoint=directory)
"""
COMMON_SPEC = {
    "metric": "score",
    "mode": "max",
    "seed": 0,
    "stop": {"training_iteration": 30},
    "config": {"rate": {"uniform": [0, 1]}},
}
PBT = {
    "type": "pbt",
    "time_attr": "training_iteration",
    "perturbation_interval": 3,
    "hyperparam_mutations": {"rate": {"uniform": [0, 1]}},
}
#: The keys of both runs, and those of the run that pauses.
JOBS = {
    "PBT": ({"num_samples": 6}, {"scheduler": PBT}),
    "auto": ({"num_samples": -1, "iteration_budget": 256}, {"search_alg": "auto"}),
}


def measure_run(spec):
    """Return the seconds, the number of set-ups and the number of trials of a run of `spec`."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "work.py").write_text(TRAINABLES)
        (directory / "spec.json").write_text(json.dumps(COMMON_SPEC | spec))
        seconds = time_command([*TUNECLI, "run", "spec.json", "-j2"], directory)
        paths = list(directory.glob("tune_results/*/*/setups.txt"))
        return seconds, sum(len(path.read_text().split()) for path in paths), len(paths)


def main():
    compile_bytecode()
    print("| Job | Trainable | Trials | Set-ups | Seconds | Ratio to no pauses |")
    print("|---|---|---|---|---|---|")
    for job_name, (spec, pausing_keys) in JOBS.items():
        baseline_s, _, _ = measure_run(spec | {"run": "work.py:Model"})
        for name in ("ResettableModel", "Model", "train"):
            pausing_spec = spec | pausing_keys | {"run": f"work.py:{name}"}
            seconds, setup_count, trial_count = measure_run(pausing_spec)
            print(
                f"| {job_name} | {name} | {trial_count} | {setup_count} | {seconds:.1f} "
                f"| {seconds / baseline_s:.2f} |",
                flush=True,
            )
    print(f"Load average: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
