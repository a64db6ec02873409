"""Constraint margins of unfinished trials, projected to the end of training."""

from bisect import bisect_left
from collections.abc import Sequence
from statistics import fmean

from tunecli.searchers.auto.learning_curves import LearningCurve
from tunecli.searchers.observations import compute_stage

#: A margin that has changed by less than this fraction of itself is taken to be final.
_SETTLED_CHANGE = 0.02
#: The drift of the margins is averaged over this many of the latest complete trials.
_MAX_REFERENCE_CURVES = 10


def project_margins(
    curves: Sequence[LearningCurve], full_length: float
) -> list[list[tuple[float, float]]]:
    """Return the `Observation.margins` of each of `curves`, in a training of `full_length`.

    A latency or a size is final from the first result. A margin that moves, such as that of an
    accuracy, is shifted by as much as those of the complete trials moved from then to their end.
    While no trial is complete, it is used only if its distance from the bound is growing.
    """
    references = [curve for curve in curves if curve.is_complete and curve.margins]
    references = references[-_MAX_REFERENCE_CURVES:]
    projections: list[list[tuple[float, float]]] = []
    for curve in curves:
        if not curve.margins:
            projections.append([])
            continue
        _, first_margin = curve.margins[0]
        time, margin = curve.margins[-1]
        is_settled = abs(margin - first_margin) <= _SETTLED_CHANGE * abs(margin)
        if curve.is_complete or is_settled:
            projections.append([(0, margin)])
        elif references:
            drift = fmean(_compute_drift(reference, time) for reference in references)
            projections.append([(compute_stage(time, full_length), margin + drift)])
        elif (margin - first_margin) * margin > 0:
            projections.append([(compute_stage(time, full_length), margin)])
        else:
            projections.append([])
    return projections


def _compute_drift(curve: LearningCurve, time: float) -> float:
    """Return the change in the margin of the complete `curve` from `time` to its end."""
    index = min(bisect_left(curve.margins, (time,)), len(curve.margins) - 1)
    return curve.margins[-1][1] - curve.margins[index][1]
