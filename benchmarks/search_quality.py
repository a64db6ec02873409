"""The winner regret of each searcher for a given amount of training. Lower is better.

    python benchmarks/search_quality.py imagenet --trainings 5 10 20 --runs 100
    python benchmarks/search_quality.py lcbench --methods auto auto-warm-related --trainings 5
    python benchmarks/search_quality.py decision-time

It needs $TUNECLI_TEST_DATA. Runs with the same number have the same task and seed in every method.
"""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from search_methods import METHODS, create_simulation
from search_tasks import FAMILY_NAMES, load_tasks

TIMED_TRIALS = range(180, 221)


def measure_regret(method, tasks, trainings, seeds, workers):
    """Return the mean regret and its standard error, or None if `method` rejects `workers`.

    Each of `seeds` is one run, on each of `tasks` in turn. The error is that for these tasks.
    """
    regrets_by_task = defaultdict(list)
    for seed in seeds:
        task = tasks[seed % len(tasks)]
        config = method(task, trainings * task.length, seed, workers)
        if config is None:
            return None
        regrets_by_task[task].append(task.compute_regret(config))
    samples = regrets_by_task.values()
    variance = statistics.fmean(map(statistics.variance, samples)) / len(seeds)
    return statistics.fmean(map(statistics.fmean, samples)), variance**0.5


def print_table(tasks, options):
    seeds = range(options.first_seed, options.first_seed + options.runs)
    print("| Method |", " | ".join(f"{count} trainings" for count in options.trainings), "|")
    print("|---" * (len(options.trainings) + 1) + "|")
    for name in options.methods:
        row = [
            measure_regret(METHODS[name], tasks, count, seeds, options.workers)
            for count in options.trainings
        ]
        if all(row):
            cells = " | ".join(f"{mean:.3f} ± {error:.3f}" for mean, error in row)
            print(f"| {name} | {cells} |", flush=True)


def print_decision_time():
    task = load_tasks("lcbench")[0]
    run = create_simulation(
        task, {"search_alg": "auto", "iteration_budget": 80 * task.length}, seed=0
    )
    searcher = run.engine.history.searcher
    seconds = []
    suggest = searcher.suggest

    def suggest_with_timing():
        start = time.process_time()
        suggestion = suggest()
        if len(run.state.trials) in TIMED_TRIALS:
            seconds.append(time.process_time() - start)
        return suggestion

    searcher.suggest = suggest_with_timing
    while len(run.state.trials) < TIMED_TRIALS.stop and run.run_step():
        pass
    print(
        f"{len(seconds)} decisions of auto at about 200 trials, in CPU seconds: "
        f"median {statistics.median(seconds):.3f}, max {max(seconds):.3f}"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=[*FAMILY_NAMES, "decision-time"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["auto", "random"])
    parser.add_argument("--trainings", nargs="+", type=int, default=[5, 10, 20])
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--runs", type=int, default=60, help="at least 2 for each task")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    if options.benchmark == "decision-time":
        print_decision_time()
    else:
        print_table(load_tasks(options.benchmark), options)


if __name__ == "__main__":
    main()
