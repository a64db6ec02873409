"""The expected numbers are rliable 1.2.0's output for `X` and `Y`, transposed to runs by tasks.

They come from `get_interval_estimates` (20,000 resamples; 2,000 for the probability) and
`create_performance_profile` (5,000). Intervals agree only up to the resampling error.
"""

import pytest

from tunecli.analysis import bootstrap

X = [
    [0.7, 0.44, 0.84, 0.4, 1.0, 0.37],
    [0.92, 0.9, 0.57, 0.56, 0.83, 0.33],
    [0.82, 0.2, 0.44, 0.6, 0.7, 0.69],
    [0.38, 0.86, 0.42, 0.64, 0.99, 0.24],
]
Y = [
    [0.03, 0.57, 0.01, 0.33, 0.24, 0.58],
    [0.46, 0.46, 0.17, 0.0, 0.79, 0.67],
    [0.42, 0.45, 0.62, 0.75, 0.46, 0.08],
    [0.83, 0.22, 0.18, 0.14, 0.76, 0.49],
]


@pytest.mark.parametrize(
    ("name", "value", "interval"),
    [
        ("mean", 0.61833333, (0.52625, 0.71166667)),
        ("median", 0.60666667, (0.5125, 0.72333333)),
        ("iqm", 0.6175, (0.49083333, 0.74916667)),
    ],
)
def test_aggregates_match_rliable(name, value, interval):
    estimate = bootstrap.estimate_aggregates(X)[name]
    assert estimate.value == pytest.approx(value)
    assert estimate.ci95 == pytest.approx(interval, abs=0.008)


def test_improvement_matches_rliable():
    estimate = bootstrap.estimate_improvement(X, Y)
    assert estimate.value == pytest.approx(0.7361111111111112)
    assert estimate.ci95 == pytest.approx((0.58333333, 0.875), abs=0.015)


def test_profile_matches_rliable():
    estimates = bootstrap.estimate_profile(X, [0.25, 0.5, 0.8])
    assert [item.value for item in estimates] == pytest.approx([0.91666667, 0.625, 0.33333333])
    expected = [(0.79166667, 1.0), (0.41666667, 0.79166667), (0.16666667, 0.5)]
    for estimate, interval in zip(estimates, expected, strict=True):
        assert estimate.ci95 == pytest.approx(interval, abs=1.001 / 24)  # One run of the 24.


def test_bootstrap_resamples_within_tasks():
    estimate = bootstrap.estimate_aggregates([[0, 0], [1, 1, 1]])["mean"]
    assert (estimate.value, estimate.ci95) == (0.5, (0.5, 0.5))
    assert bootstrap.estimate_aggregates([[0], [1, 2]])["mean"].ci95 is None


def test_improvement_counts_ties_as_half():
    assert bootstrap.estimate_improvement([[1, 2]], [[1, 3]]).value == 1.5 / 4
