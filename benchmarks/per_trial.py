"""The marginal cost of an empty trial, by the form of its trainable and the library it imports.

    python benchmarks/per_trial.py [TRIALS] [ROUNDS]

The cost is the time of a long run minus that of a two-trial run, divided by the added trials.
The floor is a bare fork loop, measured in the same way.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from harness import TUNECLI, compile_bytecode, time_command

FLOOR = Path(__file__).with_name("peers") / "with_floor.py"
YIELDS = "def train(config):\n    yield {'score': 1.0}\n"
REPORTS = "import tunecli\ndef train(config):\n    tunecli.report({'score': 1.0})\n"
STEPS = "import tunecli\nclass train(tunecli.Trainable):\n    def step(self): return {'score': 1}\n"
#: The import and the trainable. The floor runs the one that yields.
CASES = {
    "a function that yields": ("", YIELDS),
    "a function that calls `report`": ("", REPORTS),
    "a class, stopped by a rule": ("", STEPS),
    "`report`, with numpy": ("import numpy.random\n", REPORTS),
    "`report`, with scikit-learn": ("import sklearn.linear_model\n", REPORTS),
    "`report`, with PyTorch": ("import torch\n", REPORTS),
}


def time_tunecli(imports, code, trials, directory):
    (directory / "work.py").write_text(imports + code)
    spec = {"run": "work.py:train", "num_samples": trials}
    if code is STEPS:
        spec["stop"] = {"training_iteration": 1}
    (directory / "spec.json").write_text(json.dumps(spec))
    seconds = time_command([*TUNECLI, "run", "spec.json", "-j2"], directory)
    assert len(list(directory.glob("tune_results/*/*/result.json"))) == trials
    return seconds


def time_floor(imports, _, trials, directory):
    (directory / "work.py").write_text(imports + YIELDS)
    return time_command(
        [sys.executable, FLOOR, "work", str(trials), "1"], directory, {"PYTHONPATH": "."}
    )


def main(trials=1000, rounds=3):
    compile_bytecode()
    print("Milliseconds a trial.\n\n| Trainable | tunecli | Floor |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in CASES.items():
            costs = {time_tunecli: [], time_floor: []}
            for _ in range(rounds):
                for contender, costs_ms in costs.items():
                    short_s, long_s = (
                        contender(*case, count, Path(tempfile.mkdtemp(dir=scratch)))
                        for count in (2, trials + 2)
                    )
                    costs_ms.append((long_s - short_s) / trials * 1000)
            columns = " | ".join(f"{median(costs_ms):.1f}" for costs_ms in costs.values())
            print(f"| {name} | {columns} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
