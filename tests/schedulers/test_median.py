import gc
import statistics

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.learning_curves import (
    ITERATION_TIME_ATTR,
    get_events,
    get_iteration_counts,
    get_pauses,
    simulate_scheduler,
)
from tunecli.model import events
from tunecli.schedulers import median

MEDIAN_RULE = {"type": "median", "grace_period": 2, **ITERATION_TIME_ATTR}


def apply_reference_median_rule(curves, grace_period, min_samples):
    finished = []
    for curve in curves:
        for time in range(grace_period, len(curve) + 1):
            peers = [
                statistics.mean(peer[grace_period - 1 : time])
                for peer in finished
                if len(peer) >= time
            ]
            if len(peers) >= min_samples and max(curve[:time]) < statistics.median(peers):
                break
        finished.append(curve[:time])
    return [len(curve) for curve in finished]


@settings(max_examples=50)
@given(
    st.lists(st.lists(st.integers(0, 9), min_size=6, max_size=6), min_size=4, max_size=10),
    st.integers(1, 3),
    st.integers(1, 3),
)
def test_median_rule_matches_reference_implementation(curves, grace_period, min_samples):
    curves = [[score * 60 for score in curve] for curve in curves]  # Every average is exact.
    scheduler = MEDIAN_RULE | {"grace_period": grace_period, "min_samples_required": min_samples}
    simulation = simulate_scheduler(
        scheduler, [lambda step, curve=curve: curve[step - 1] for curve in curves], iterations=6
    )
    assert get_iteration_counts(simulation) == apply_reference_median_rule(
        curves, grace_period, min_samples
    )


def test_median_rule_keeps_equal_scores():
    assert (
        get_iteration_counts(simulate_scheduler(MEDIAN_RULE, [0.1] * 6, iterations=30)) == [30] * 6
    )


def test_median_rule_defaults_to_seconds():
    assert get_iteration_counts(simulate_scheduler("median", [3, 3, 3, 1], iterations=70)) == [
        70,
        70,
        70,
        60,
    ]


def test_median_rule_defers_trial_without_hard_stop():
    simulation = simulate_scheduler(MEDIAN_RULE | {"hard_stop": False}, [3, 3, 3, 1, 5])
    assert get_pauses(simulation) == [(3, 2)]
    assert [event.trial for event in get_events(simulation, events.Finished)] == [0, 1, 2, 4, 3]


def test_median_rule_compares_first_trial_with_time_slices():
    assert get_iteration_counts(simulate_scheduler(MEDIAN_RULE, [1, 3, 3, 3]))[0] == 9
    assert (
        get_iteration_counts(simulate_scheduler(MEDIAN_RULE | {"min_time_slice": 2}, [1, 3, 3, 3]))[
            0
        ]
        == 2
    )


def test_median_rule_bounds_stored_curves(monkeypatch):
    monkeypatch.setattr(median, "MAX_PEERS", 15)
    simulation = simulate_scheduler(MEDIAN_RULE, range(100), iterations=3)
    gc.collect()
    assert sum(isinstance(item, median._RunningAverages) for item in gc.get_objects()) == 16
    assert get_iteration_counts(simulation) == [3] * 100
