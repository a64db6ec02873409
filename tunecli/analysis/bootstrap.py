"""Estimates over several tasks, with stratified bootstrap intervals.

The definitions are those of Agarwal and others, "Deep Reinforcement Learning at the Edge of the
Statistical Precipice" (2021). Every function takes one list of scores for each task. The lists may
differ in length, and each is resampled separately.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct
from scipy import stats

from tunecli.analysis.query import AGGREGATES, Aggregate

type ScoresByTask = Sequence[Sequence[float]]
#: Maps one array for each task, with runs on the last axis, to statistics on the first axis.
type _Statistic = Callable[[Sequence[np.ndarray]], np.ndarray]

_RESAMPLE_COUNT = 4000
#: The number of resampled scores that are in memory at once.
_MAX_BATCH_SCORES = 200_000


class Estimate(Struct, frozen=True):
    """Holds a statistic and its 95% percentile interval. The field names are JSON keys."""

    value: float
    #: None if some task has only one run, which shows nothing about its variance.
    ci95: tuple[float, float] | None = None


def estimate_aggregates(
    scores: ScoresByTask, has_intervals: bool = True
) -> dict[Aggregate, Estimate]:
    """Return the mean and median of the tasks' means, and the interquartile mean of all `scores`.

    The bootstrap is skipped unless `has_intervals`.
    """

    def compute_aggregates(samples: Sequence[np.ndarray]) -> np.ndarray:
        task_means = np.stack([sample.mean(axis=-1) for sample in samples])
        iqm = stats.trim_mean(np.concatenate(samples, axis=-1), 0.25, axis=-1)
        return np.stack([task_means.mean(axis=0), np.median(task_means, axis=0), iqm])

    return dict(zip(AGGREGATES, _estimate(scores, compute_aggregates, has_intervals), strict=True))


def estimate_sample(values: Sequence[float], aggregate: Aggregate) -> Estimate:
    """Return the `aggregate` of one task's `values`. Its median is that of the runs."""
    if aggregate != "median":
        return estimate_aggregates([values])[aggregate]
    return _estimate([values], lambda samples: np.median(samples, axis=-1), has_intervals=True)[0]


def estimate_improvement(
    first: ScoresByTask, second: ScoresByTask, has_interval: bool = True
) -> Estimate:
    """Return the probability that a run of `first` beats a run of `second` on a random task.

    Both have the same tasks in the same order. A tie counts as half. The bootstrap is skipped
    unless `has_interval`.
    """

    def compute_probability(samples: Sequence[np.ndarray]) -> np.ndarray:
        probabilities = []
        for x, y in zip(samples[: len(first)], samples[len(first) :], strict=True):
            # This is the Mann-Whitney U statistic, without the cost of its p-value.
            x_count = x.shape[-1]
            ranks = stats.rankdata(np.concatenate([x, y], axis=-1), axis=-1)
            win_count = ranks[..., :x_count].sum(axis=-1) - x_count * (x_count + 1) / 2
            probabilities.append(win_count / (x_count * y.shape[-1]))
        return np.stack([np.mean(probabilities, axis=0)])

    return _estimate([*first, *second], compute_probability, has_interval)[0]


def estimate_profile(scores: ScoresByTask, thresholds: Sequence[float]) -> list[Estimate]:
    """Return the mean over tasks of the fraction of `scores` above each of `thresholds`."""

    def compute_fractions(samples: Sequence[np.ndarray]) -> np.ndarray:
        fractions = [np.less.outer(thresholds, sample).mean(axis=-1) for sample in samples]
        return np.asarray(np.mean(fractions, axis=0))

    return _estimate(scores, compute_fractions, has_intervals=True)


def _estimate(scores: ScoresByTask, statistic: _Statistic, has_intervals: bool) -> list[Estimate]:
    samples = [np.array(task_scores, dtype=float) for task_scores in scores]
    # NumPy warns of infinite values, and SciPy of constant samples.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        values = statistic(samples).tolist()
        if not has_intervals or min(map(len, samples)) < 2:
            return [Estimate(value) for value in values]
        interval = stats.bootstrap(
            samples,
            lambda *resamples, axis: statistic(resamples),
            n_resamples=_RESAMPLE_COUNT,
            batch=max(1, _MAX_BATCH_SCORES // sum(map(len, samples))),
            vectorized=True,
            method="percentile",
            rng=np.random.default_rng(0),
        ).confidence_interval
    bounds = zip(interval.low.tolist(), interval.high.tolist(), strict=True)
    return [Estimate(value, ci95) for value, ci95 in zip(values, bounds, strict=True)]
