"""The statistical test of `--baseline`: whether a config is worse beyond tolerance and noise."""

import math
import warnings
from collections.abc import Sequence
from enum import StrEnum

import numpy as np
from msgspec import Struct
from scipy import stats

from tunecli.analysis.statistics import (
    SIGNIFICANCE_LEVEL,
    apply_holm_correction,
    compute_paired_differences,
)
from tunecli.analysis.tolerance import Tolerance
from tunecli.model.objectives import Mode, compute_mean

#: Values that differ by less than this fraction differ only by rounding.
_ROUNDING_TOLERANCE = 1e-12


class ChangeStatus(StrEnum):
    """Names the outcome for one config and metric. The values are shown to the user."""

    REGRESSION = "regression"
    MORE_FAILURES = "regression: more runs failed"
    NOT_WORSE = "not worse"
    WITHIN_TOLERANCE = "within tolerance"
    NOISE = "could be noise"
    UNTESTABLE = "one run each: noise unknown"
    NO_VALUE = "no value to compare"


class Sample(Struct, frozen=True):
    """Holds one config's runs in one experiment."""

    #: By seed, the value of each run that has one.
    values: dict[str, float]
    failed_count: int = 0


class Change(Struct):
    """Holds the comparison of one config's runs with the baseline's."""

    status: ChangeStatus
    #: The means. In a paired test, they are over the seeds that both have.
    baseline: float | None
    value: float | None
    #: The 95% interval of `value` minus `baseline`.
    ci95: tuple[float, float] | None = None
    #: The two-sided p-value, after Holm's correction for all the tested configs and metrics.
    p: float | None = None
    is_paired: bool = False

    @property
    def difference(self) -> float | None:
        """`value` minus `baseline`, or None if either is missing."""
        if self.value is None or self.baseline is None:
            return None
        return self.value - self.baseline

    @property
    def is_regression(self) -> bool:
        """Whether the change fails the gate."""
        return self.status in (ChangeStatus.REGRESSION, ChangeStatus.MORE_FAILURES)


def judge_changes(
    cases: Sequence[tuple[Sample, Sample, Mode]], tolerance: Tolerance | None
) -> list[Change]:
    """Return a change for each of `cases`: the baseline's sample, the new sample and the mode.

    A `tolerance` of None is zero, except that single runs with different seeds are not judged.
    """
    changes = [_measure_change(baseline, current) for baseline, current, _ in cases]
    tested = [change for change in changes if change.p is not None]
    p_values = np.array([change.p for change in tested], dtype=float)
    for change, p in zip(tested, apply_holm_correction(p_values, len(tested)), strict=True):
        change.p = float(p)
    for change, (baseline, current, mode) in zip(changes, cases, strict=True):
        change.status = _judge_values(change, mode, tolerance)
        is_reproducible = baseline.values.keys() == current.values.keys()
        if change.status is ChangeStatus.UNTESTABLE and (tolerance is not None or is_reproducible):
            change.status = ChangeStatus.REGRESSION
        if not change.is_regression and _has_more_failures(baseline, current):
            change.status = ChangeStatus.MORE_FAILURES
    return changes


def _measure_change(baseline: Sample, current: Sample) -> Change:
    old_values = list(baseline.values.values())
    new_values = list(current.values.values())
    differences = compute_paired_differences(current.values, baseline.values)
    if differences is not None:
        seeds = [seed for seed in current.values if seed in baseline.values]
        old_values = [baseline.values[seed] for seed in seeds]
        new_values = [current.values[seed] for seed in seeds]
    change = Change(ChangeStatus.NO_VALUE, compute_mean(old_values), compute_mean(new_values))
    if change.difference is None or len(old_values) + len(new_values) < 3:
        return change
    if not math.isfinite(change.difference):
        return change
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        if differences is not None:
            change.is_paired = True
            result = stats.ttest_1samp(differences, 0)
        else:
            # A single run has no variance of its own, so it takes that of the other sample.
            has_single_run = min(len(old_values), len(new_values)) == 1
            result = stats.ttest_ind(new_values, old_values, equal_var=has_single_run)
        low, high = map(float, result.confidence_interval())
    change.p = float(np.nan_to_num(result.pvalue, nan=1.0))
    change.ci95 = (low, high)
    if math.isnan(low):  # Both samples are constant.
        change.ci95 = (change.difference, change.difference)
    return change


def _judge_values(change: Change, mode: Mode, tolerance: Tolerance | None) -> ChangeStatus:
    if change.value is None or change.baseline is None:
        return ChangeStatus.NO_VALUE
    loss = change.value - change.baseline
    if mode == "max":
        loss = -loss
    if not loss > 0 or math.isclose(change.value, change.baseline, rel_tol=_ROUNDING_TOLERANCE):
        return ChangeStatus.NOT_WORSE
    if math.isinf(loss):
        return ChangeStatus.REGRESSION
    if tolerance is not None and tolerance.allows_loss(loss, change.baseline):
        return ChangeStatus.WITHIN_TOLERANCE
    if change.p is None:
        return ChangeStatus.UNTESTABLE
    if change.p < SIGNIFICANCE_LEVEL:
        return ChangeStatus.REGRESSION
    return ChangeStatus.NOISE


def _has_more_failures(baseline: Sample, current: Sample) -> bool:
    """The mean of the surviving runs says nothing about those that failed."""
    if not current.failed_count or not baseline.values:
        return False
    if not baseline.failed_count or not current.values:
        return True
    counts = [
        [current.failed_count, len(current.values)],
        [baseline.failed_count, len(baseline.values)],
    ]
    return bool(stats.fisher_exact(counts, alternative="greater").pvalue < SIGNIFICANCE_LEVEL)
