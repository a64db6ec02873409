"""Each searcher against Optuna's, as in overhead.py, on empty trials with six searched values.

python benchmarks/search_speed.py [ROUNDS]
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from harness import TUNECLI, compile_bytecode, time_command
from overhead import PEERS

NAMES = "xabcde"
#: tunecli's searcher, Optuna's sampler, and the numbers of trials.
ROWS = [
    ("tpe", "TPESampler", (20, 200, 1000, 3000)),
    ("cmaes", "CmaEsSampler", (20, 1000)),
    ("nsga2", "NSGAIISampler", (20, 1000)),
    ("qmc", "QMCSampler", (20, 1000)),
    ("gp", "GPSampler", (20, 200)),
]


def time_both(search_alg, sampler, trials):
    config = {name: {"uniform": [0, 1]} for name in NAMES} | {"results": 1}
    spec = {"run": f"{PEERS}/empty.py:train", "config": config, "num_samples": trials}
    spec |= {"metric": "score", "mode": "min", "search_alg": search_alg}
    peer = [sys.executable, PEERS / "with_optuna.py", "empty", str(trials), "1", sampler, NAMES]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "spec.json").write_text(json.dumps(spec))
        tunecli_s = time_command([*TUNECLI, "run", "spec.json", "-j2"], directory)
        assert len(list(Path(directory).glob("tune_results/*/*/result.json"))) == trials
        return tunecli_s, time_command(peer, directory)


def main(rounds=3):
    compile_bytecode()
    print("| Searcher | Trials | tunecli | Optuna |\n|---|---|---|---|")
    for search_alg, sampler, sizes in ROWS:
        for trials in sizes:
            times = [time_both(search_alg, sampler, trials) for _ in range(rounds)]
            tunecli_s, optuna_s = map(median, zip(*times, strict=True))
            columns = f"{tunecli_s:.2f} | {optuna_s:.2f} ({optuna_s / tunecli_s:.2f}x)"
            print(f"| {search_alg} | {trials:,} | {columns} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
