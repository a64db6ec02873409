"""Computes summary statistics of groups, and tests the differences between their means."""

import math
import warnings
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from msgspec import Struct
from scipy.special import stdtrit

from tunecli.analysis.query import Aggregate
from tunecli.analysis.ranking import Group, Ranking

SIGNIFICANCE_LEVEL = 0.05
#: With more groups than this, only the best group is compared with each of the others.
MAX_GROUPS_FOR_ALL_PAIRS = 20
_MIN_BIN_COUNT = 3


class Summary(Struct, frozen=True):
    """Holds a sample's statistics, each None if the sample is too small.

    The field names are keys of the JSON output.
    """

    n: int
    mean: float | None = None
    std: float | None = None
    median: float | None = None
    min: float | None = None
    max: float | None = None
    ci95: tuple[float, float] | None = None


class Difference(Struct, frozen=True):
    """Holds the result of a two-sided t-test of two groups."""

    first: Group
    second: Group
    #: The mean of `first` minus the mean of `second`.
    difference: float
    p: float
    #: `p` after Holm's correction for all pairs of testable groups.
    p_adjusted: float
    #: False if both groups have zero variance, in which case the test has no meaning.
    has_variance: bool
    #: Whether the test is on the differences of runs with equal seeds. If not, it is Welch's.
    is_paired: bool
    #: The probability that a run of `first` beats one of `second`. Without a mode, higher wins.
    probability_of_improvement: float

    @property
    def is_significant(self) -> bool:
        """Whether the test is meaningful and `p_adjusted` is below `SIGNIFICANCE_LEVEL`."""
        return self.has_variance and self.p_adjusted < SIGNIFICANCE_LEVEL


def summarize_values(values: Sequence[float]) -> Summary:
    """Return the statistics of `values`. With an infinite value, some are infinite or NaN."""
    count = len(values)
    if count == 0:
        return Summary(0)
    sample = np.array(values, dtype=float)
    minimum = float(sample.min())
    maximum = float(sample.max())
    with np.errstate(all="ignore"):
        mean = float(sample.mean())
        if minimum == maximum:
            # A rounding error in the mean would give a non-zero variance and a false difference.
            mean = minimum
        median = float(np.median(sample))
        if count == 1:
            return Summary(count, mean, None, median, minimum, maximum)
        std = float(np.sqrt(np.square(sample - mean).sum() / (count - 1)))
    margin = float(compute_confidence_margin(std, count))
    return Summary(count, mean, std, median, minimum, maximum, (mean - margin, mean + margin))


def compute_group_interval(group: Group, aggregate: Aggregate) -> tuple[float, float] | None:
    """Return the 95% interval of the `aggregate` of `group`, or None with fewer than two runs.

    It is Student's interval for the mean, and a bootstrap interval otherwise.
    """
    values = group.valid_values
    if aggregate == "mean" or len(values) < 2:
        return summarize_values(values).ci95
    from tunecli.analysis.bootstrap import estimate_sample

    return estimate_sample(values, aggregate).ci95


def compute_confidence_margin(std: float | np.ndarray, count: int | np.ndarray) -> np.ndarray:
    """Return half the width of Student's 95% interval for the mean of `count` values with `std`."""
    return np.asarray(stdtrit(count - 1, 0.975) * std / np.sqrt(count))


def compute_bin_edges(values: Sequence[float], max_bin_count: int) -> list[float]:
    """Return the edges of up to `max_bin_count` equal bins, and at least 3, that cover `values`."""
    minimum = min(values, default=0.0)
    maximum = max(values, default=0.0)
    if math.isclose(minimum, maximum, abs_tol=1e-300):
        padding = max(0.5, abs(minimum) / 100)
        minimum -= padding
        maximum += padding
    preferred_count = 2 * math.ceil(math.sqrt(len(values)))
    bin_count = max(_MIN_BIN_COUNT, min(max_bin_count, preferred_count))
    lower_edges = [minimum + (maximum - minimum) * index / bin_count for index in range(bin_count)]
    return [*lower_edges, maximum]


def compute_paired_differences(
    first: dict[str, float], second: dict[str, float]
) -> list[float] | None:
    """Return `first` minus `second` for each seed in both, or None if too few seeds are shared.

    Both map seeds to values. Pairing discards the other runs, so it needs at least two seeds, and
    more than half of the smaller sample.
    """
    differences = [value - second[seed] for seed, value in first.items() if seed in second]
    if len(differences) < 2 or 2 * len(differences) <= min(len(first), len(second)):
        return None
    return differences


def compare_groups(ranking: Ranking) -> list[Difference]:
    """Test the pairs of groups in `ranking`, starting with the pairs of the best group.

    A group is tested only if it has at least two values and a finite standard deviation.
    Groups of different tasks are never compared.
    """
    return [
        difference for task in ranking.split_by_task() for difference in _compare_within_task(task)
    ]


def _compare_within_task(ranking: Ranking) -> list[Difference]:
    groups = []
    statistics = []
    for group in sorted(ranking.groups, key=lambda group: group is not ranking.best_group):
        summary = summarize_values(group.valid_values)
        if summary.std is not None and math.isfinite(summary.std):
            groups.append(group)
            statistics.append((summary.mean, summary.std, summary.n))
    if len(groups) < 2:
        return []
    from scipy.stats import ttest_1samp, ttest_ind_from_stats

    from tunecli.analysis.bootstrap import estimate_improvement

    if len(groups) <= MAX_GROUPS_FOR_ALL_PAIRS:
        pairs = list(combinations(range(len(groups)), 2))
    else:
        pairs = [(0, index) for index in range(1, len(groups))]
    means, stds, counts = np.array(statistics, dtype=float).T
    first_indices, second_indices = np.array(pairs).T
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        test_result = ttest_ind_from_stats(
            means[first_indices],
            stds[first_indices],
            counts[first_indices],
            means[second_indices],
            stds[second_indices],
            counts[second_indices],
            equal_var=False,
        )
        p_values = test_result.pvalue
        mean_differences = means[first_indices] - means[second_indices]
        samples = [group.get_values_by_seed() for group in groups]
        paired_indices = set()
        for pair_index, (first, second) in enumerate(pairs):
            differences = compute_paired_differences(samples[first], samples[second])
            if differences is not None:
                paired_indices.add(pair_index)
                p_values[pair_index] = ttest_1samp(differences, 0).pvalue
                mean_differences[pair_index] = np.mean(differences)
    # The p-value is NaN if both groups are constant and equal, or all paired runs are equal.
    p_values = np.nan_to_num(p_values, nan=1.0)
    adjusted_p_values = apply_holm_correction(p_values, math.comb(len(groups), 2))
    sign = -1 if ranking.query.modes[:1] == ("min",) else 1
    scores = [[sign * value for value in sample.values()] for sample in samples]
    return [
        Difference(
            first=groups[first],
            second=groups[second],
            difference=float(mean_differences[pair_index]),
            p=float(p_values[pair_index]),
            p_adjusted=float(adjusted_p_values[pair_index]),
            has_variance=bool(stds[first] + stds[second] > 0),
            is_paired=pair_index in paired_indices,
            probability_of_improvement=estimate_improvement(
                [scores[first]], [scores[second]], has_interval=False
            ).value,
        )
        for pair_index, (first, second) in enumerate(pairs)
    ]


def apply_holm_correction(p_values: np.ndarray, test_count: int) -> np.ndarray:
    """Return `p_values` adjusted for a family of `test_count` tests, which may include others."""
    sorted_indices = np.argsort(p_values)
    multipliers = test_count - np.arange(len(p_values))
    adjusted = np.empty_like(p_values)
    adjusted[sorted_indices] = np.maximum.accumulate(p_values[sorted_indices] * multipliers)
    return adjusted.clip(max=1)
