import math
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.learning_curves import (
    build_spec,
    get_iteration_counts,
    get_pauses,
    simulate_scheduler,
)
from tests.support.simulation import Simulation
from tunecli.schedulers.rung import StoppingRung

PROMOTING_ASHA = {"type": "asha", "reduction_factor": 3, "promotion": True}


def compute_quantile(scores, fraction):
    position = (len(scores) - 1) * fraction
    low = sorted(scores)[math.floor(position)]
    high = sorted(scores)[math.ceil(position)]
    return low + (high - low) * (position % 1)


@given(st.lists(st.integers(-6, 6), max_size=40), st.sampled_from([1.25, 2, 3, 4, 7]))
def test_stopping_rung_passes_scores_at_interpolated_quantile(scores, factor):
    rung = StoppingRung(factor)
    fraction = 1 - 1 / Fraction(factor)
    for index, score in enumerate(scores):
        cutoff = compute_quantile(scores[:index], fraction) if index else -math.inf
        passed = rung.add_score(score, index)
        # A score that lies exactly on an interpolated cutoff may pass or fail by rounding.
        assert passed == (score >= cutoff) or (score == cutoff and score not in scores[:index])


def test_asha_passes_first_trials_and_ties_and_counts_stopped_trials():
    # The cutoffs at 1 are none, 5, 5, 5, 5 and 5.
    simulation = simulate_scheduler("asha", [5, 5, 1, 1, 4.9, 6], iterations=20)
    assert get_iteration_counts(simulation) == [20, 20, 1, 1, 1, 20]
    assert simulation.state.trials[2].reason == "asha: bottom 75% at 1"
    assert get_iteration_counts(
        simulate_scheduler({"type": "asha", "reduction_factor": 2}, [5, 1, 1, 2])
    ) == [9, 1, 1, 2]


@pytest.mark.parametrize(
    ("decline_iteration", "stop_iteration"), [(1, 2), (3, 6), (7, 18), (19, 30)]
)
def test_asha_rungs_grow_from_grace_period(decline_iteration, stop_iteration):
    scheduler = {"type": "asha", "grace_period": 2, "reduction_factor": 3}
    simulation = simulate_scheduler(
        scheduler, [1, lambda step: 2 if step < decline_iteration else 0], iterations=30
    )
    assert get_iteration_counts(simulation) == [30, stop_iteration]


@pytest.mark.parametrize(
    ("options", "stop", "expected"),
    [
        ({}, None, 100),
        ({}, 150, 150),
        ({"max_t": 7}, 150, 7),
        ({"max_t": 7, "stop_last_trials": False}, 20, 20),
        ({"grace_period": 5}, 2, 2),
    ],
)
def test_asha_max_t_defaults_to_stop_rule(options, stop, expected):
    assert get_iteration_counts(
        simulate_scheduler({"type": "asha", **options}, [1], iterations=stop)
    ) == [expected]


@pytest.mark.parametrize("scheduler_type", ["asha", "hyperband"])
def test_halving_max_t_follows_varying_stop_rule(scheduler_type):
    spec = build_spec(scheduler_type, 1, iterations={"grid_search": [3, 120]})
    assert get_iteration_counts(Simulation(spec, lambda *_: {"score": 1}).run()) == [3, 120]


def test_asha_later_brackets_start_later_and_are_e_times_rarer():
    scheduler = {"type": "asha", "brackets": 3, "reduction_factor": 2}
    stop_counts = Counter(
        get_iteration_counts(simulate_scheduler(scheduler, range(0, -600, -1), iterations=5))
    )
    assert stop_counts[5] == 3
    assert [stop_counts[rung] / 600 for rung in (1, 2, 4)] == pytest.approx(
        [0.665, 0.245, 0.09], abs=0.05
    )


def test_asha_ranks_infinite_scores():
    assert get_iteration_counts(
        simulate_scheduler("asha", [-math.inf, 1, -math.inf, math.inf, 5])
    ) == [9, 9, 1, 9, 1]


def test_promotion_resumes_best_trial_once_rung_has_enough_scores():
    simulation = simulate_scheduler(PROMOTING_ASHA, [9, 8, 7, 6, 5, 4, 3, 2, 1])
    assert get_iteration_counts(simulation) == [9, 3, 3, 1, 1, 1, 1, 1, 1]
    assert get_pauses(simulation)[:4] == [(0, 1), (1, 1), (2, 1), (0, 3)]
    assert simulation.state.trials[1].reason == "asha: not promoted at 3"
    assert simulation.computed_result_count == 21


def test_promotion_breaks_ties():
    assert get_iteration_counts(simulate_scheduler(PROMOTING_ASHA, [1] * 9)) == [
        9,
        3,
        3,
        1,
        1,
        1,
        1,
        1,
        1,
    ]


def test_promotion_completes_one_trial_of_small_population():
    assert get_iteration_counts(simulate_scheduler(PROMOTING_ASHA, [1, 2], iterations=81)) == [
        1,
        81,
    ]


def test_promotion_is_unchanged_by_raised_budget():
    scores = [9, 8, 7, 6, 5, 4, 3, 2, 1]
    simulation = simulate_scheduler(PROMOTING_ASHA, scores, spec={"iteration_budget": 10})
    assert simulation.state.closed_event.reason == "iteration_budget"
    simulation.spec["iteration_budget"] = 100
    simulation.kill_and_resume()
    assert get_iteration_counts(simulation.run()) == get_iteration_counts(
        simulate_scheduler(PROMOTING_ASHA, scores)
    )


def test_promotion_resumes_late_leader_of_incomplete_rung():
    scheduler = {"type": "asha", "promotion": True}
    simulation = simulate_scheduler(scheduler, [9, 8, 7, 6, 5, 4, 3, 2, 1, 10], iterations=27)
    assert get_iteration_counts(simulation)[-1] == 27


@given(st.permutations(range(11)), st.sampled_from([2, 3, 4]), st.integers(1, 11))
def test_promotion_completes_best_trial(scores, factor, count):
    scores = scores[:count]
    simulation = simulate_scheduler(
        PROMOTING_ASHA | {"reduction_factor": factor}, scores, iterations=17
    )
    assert get_iteration_counts(simulation)[scores.index(max(scores))] == 17
