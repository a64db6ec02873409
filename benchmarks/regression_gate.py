"""Measures how often `--baseline` fails a run, with and without a real drop, by simulation.

python benchmarks/regression_gate.py [SIMULATION_COUNT]

Each simulated run has four configs, of which one drops. Drops are in standard deviations of a
single run, and the tolerance is zero.
"""

import math
import sys

import numpy as np

from tunecli.analysis.regressions import Sample, judge_changes

CONFIG_COUNT = 4
REPEAT_COUNTS = (3, 5, 10)
DROPS = (0, 1, 3)
#: The correlation between the two runs' values for one seed, where the seeds are shared.
SEED_CORRELATION = 0.9
#: In the bimodal case, the fraction of runs that do not learn.
FAILURE_PROBABILITY = 0.2


def draw_shared_seeds(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    old, noise = rng.normal(size=(2, count))
    return old, SEED_CORRELATION * old + math.sqrt(1 - SEED_CORRELATION**2) * noise


def draw_normal(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    return rng.normal(size=count), rng.normal(size=count)


def draw_bimodal(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    has_learned = rng.random((2, count)) > FAILURE_PROBABILITY
    std = math.sqrt(FAILURE_PROBABILITY * (1 - FAILURE_PROBABILITY) + 0.05**2)
    old, new = (has_learned + rng.normal(0, 0.05, (2, count))) / std
    return old, new


#: By name: how the values are drawn, and whether the two runs have the same seeds.
SCENARIOS = {
    "same seeds, correlation 0.9": (draw_shared_seeds, True),
    "same seeds, uncorrelated": (draw_normal, True),
    "other seeds": (draw_normal, False),
    "other seeds, 20% of runs do not learn": (draw_bimodal, False),
}


def measure_failure_rate(scenario: str, repeats: int, drop: float, simulation_count: int) -> float:
    """Return the fraction of `simulation_count` simulated runs that the gate fails."""
    draw_values, has_same_seeds = SCENARIOS[scenario]
    rng = np.random.default_rng([repeats, list(SCENARIOS).index(scenario)])
    old_seeds = [f"old {index}" for index in range(repeats)]
    new_seeds = old_seeds if has_same_seeds else [f"new {index}" for index in range(repeats)]
    failure_count = 0
    for _ in range(simulation_count):
        cases = []
        for config_index in range(CONFIG_COUNT):
            old, new = draw_values(rng, repeats)
            if config_index == 0:
                new = new - drop
            old_sample = Sample(dict(zip(old_seeds, old.tolist(), strict=True)))
            new_sample = Sample(dict(zip(new_seeds, new.tolist(), strict=True)))
            cases.append((old_sample, new_sample, "max"))
        failure_count += any(change.is_regression for change in judge_changes(cases, None))
    return failure_count / simulation_count


def main() -> None:
    simulation_count = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    print("| Runs | `repeats` | " + " | ".join(f"drop {drop}" for drop in DROPS) + " |")
    for scenario in SCENARIOS:
        for repeats in REPEAT_COUNTS:
            rates = [
                measure_failure_rate(scenario, repeats, drop, simulation_count) for drop in DROPS
            ]
            fields = [scenario, str(repeats), *(f"{rate:.1%}" for rate in rates)]
            print(f"| {' | '.join(fields)} |", flush=True)


if __name__ == "__main__":
    main()
