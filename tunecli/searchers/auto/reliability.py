"""How far a run's early scores can be trusted, estimated from its learning curves."""

import statistics
from collections.abc import Sequence

from tunecli.searchers.auto.learning_curves import LearningCurve

#: With fewer curves than this, early scores are assumed to be reliable.
_MIN_CURVE_COUNT = 8
#: A score is clipped to this many times the median's gap below the best, so that one diverged
#: trial does not determine a correlation.
_MAX_GAP = 8
#: For the same reason, a curve's total variation counts as at most this times the upper quartile.
_MAX_VARIATION_RATIO = 3


def estimate_unreliability(
    curves: Sequence[LearningCurve], earlier_time: float, time: float
) -> float:
    """Return the fraction of the scores' variance at `time` that `earlier_time` does not explain.

    It is near 0 where `curves` keep their order, and near 1 under noise or during a warm-up.
    """
    earlier_scores = []
    scores = []
    for curve in curves:
        earlier_score = curve.get_score_at(earlier_time)
        score = curve.get_score_at(time)
        if earlier_score is not None and score is not None:
            earlier_scores.append(earlier_score)
            scores.append(score)
    if len(scores) < _MIN_CURVE_COUNT:
        return 0.0
    try:
        correlation = statistics.correlation(_compute_gaps(earlier_scores), _compute_gaps(scores))
    except statistics.StatisticsError:  # All trials have the same score, which tells nothing.
        return 1.0
    return 1 - min(max(correlation, 0), 1) ** 2


def estimate_roughness(curves: Sequence[LearningCurve]) -> float:
    """Return the total fall of `curves` over their total rise: 0 if monotonic, 1 for pure noise."""
    movements = [curve.compute_rise_and_fall() for curve in curves]
    variations = sorted(rise + fall for rise, fall in movements if rise + fall)
    if not variations:
        return 0.0
    max_variation = _MAX_VARIATION_RATIO * variations[len(variations) * 3 // 4]
    total_rise = 0.0
    total_fall = 0.0
    for rise, fall in movements:
        weight = max_variation / max(rise + fall, max_variation)
        total_rise += weight * rise
        total_fall += weight * fall
    if not total_fall < total_rise:  # Also if a sum has overflowed to NaN.
        return 1.0
    return total_fall / total_rise


def _compute_gaps(scores: list[float]) -> list[float]:
    """Return the gaps of `scores` below their best, in median gaps and clipped."""
    magnitude = max(map(abs, scores)) or 1.0  # Dividing by it prevents overflow in differences.
    best_score = max(scores) / magnitude
    gaps = [best_score - score / magnitude for score in scores]
    median_gap = statistics.median(gaps) or 1.0
    return [min(gap / median_gap, _MAX_GAP) for gap in gaps]
