from collections import Counter
from random import Random

import pytest

from tests.support.learning_curves import get_iteration_counts, simulate_scheduler


@pytest.mark.parametrize("workers", [1, 7])
def test_hyperband_cycle_matches_documented_brackets(workers):
    scores = Random(1).sample(range(148), 148)
    iteration_counts = get_iteration_counts(
        simulate_scheduler("hyperband", scores, iterations=None, workers=workers)
    )
    brackets = [(0, 5), (5, 13), (13, 28), (28, 62), (62, 143), (143, 148)]
    assert [Counter(iteration_counts[first:last]) for first, last in brackets] == [
        {81: 5},
        {27: 5, 81: 3},
        {9: 10, 27: 3, 81: 2},
        {3: 22, 9: 8, 27: 2, 81: 2},
        {1: 54, 3: 18, 9: 6, 27: 2, 81: 1},
        {81: 5},
    ]
    for first, last in brackets:
        by_score = [
            iteration_counts[index] for index in sorted(range(first, last), key=scores.__getitem__)
        ]
        assert by_score == sorted(by_score)


def test_hyperband_reaches_max_t_that_is_no_power_of_factor():
    iteration_counts = get_iteration_counts(
        simulate_scheduler({"type": "hyperband", "max_t": 10}, range(8), iterations=None)
    )
    assert iteration_counts == [10, 10, 10, 3, 3, 3, 10, 10]


def test_hyperband_continues_to_stop_rule_without_stop_last_trials():
    scheduler = {"type": "hyperband", "max_t": 9, "stop_last_trials": False}
    assert get_iteration_counts(simulate_scheduler(scheduler, range(8), iterations=12)) == [
        12,
        12,
        12,
        3,
        3,
        3,
        12,
        12,
    ]


def test_hyperband_prunes_incomplete_bracket_after_last_sample():
    simulation = simulate_scheduler("hyperband", range(7))
    assert get_iteration_counts(simulation) == [9, 9, 9, 3, 3, 9, 9]
    assert simulation.state.trials[3].reason == "hyperband: not in the best 2 at 3"


def test_hyperband_keeps_barrier_after_raised_budget():
    simulation = simulate_scheduler("hyperband", range(8), spec={"iteration_budget": 36})
    assert get_iteration_counts(simulation) == [9, 9, 9, 3, 3, 3]
    simulation.spec["iteration_budget"] = 100
    simulation.kill_and_resume()
    assert get_iteration_counts(simulation.run()) == [9, 9, 9, 3, 3, 3, 9, 9]
