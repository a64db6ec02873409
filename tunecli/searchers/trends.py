"""The part of a score that is a weighted sum of known functions of the config."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tunecli.searchers.feature_axes import FeatureAxes
from tunecli.searchers.gaussian_process import Array, TrainingData


class Prior(Protocol):
    """A belief about which configs are good, which the scores can confirm or refute."""

    #: The assumed gain in standardised score for each unit of `evaluate_rows`.
    weight: float
    #: The ridge term: the sum of squares of `evaluate_rows` at which the scores count equally.
    strength: float
    #: The number of trials after which the fitted weight is halved. A prior that is only roughly
    #: right fits the scores well, and would keep the search away from the true optimum.
    half_life: float

    def evaluate_rows(self, rows: Array, axes: FeatureAxes) -> Array:
        """Return a number for each of `rows` on `axes`, which is greater for a better config."""


class InteriorPrior:
    """Prefers configs away from the bounds of their ranges, with the assumed `weight`.

    A Gaussian process is most uncertain in the corners, and would sample them all. If the ranges
    are too wide, this term learns from the first few corners that the others are bad too.
    """

    strength = 1.0
    half_life = math.inf

    def __init__(self, weight: float) -> None:
        self.weight = weight

    def evaluate_rows(self, rows: Array, axes: FeatureAxes) -> Array:
        """Return the negated boundary proximity of `rows` on `axes`."""
        return -axes.compute_boundary_proximity(rows)


class Trend:
    """The weighted sum of `priors` that best fits the latest score of each trial in `data`.

    It is a ridge regression towards the assumed weights, which are never negative. `rows` are the
    trials' coordinates on `axes`.
    """

    def __init__(
        self, priors: Sequence[Prior], axes: FeatureAxes, rows: Array, data: TrainingData
    ) -> None:
        self._priors = priors
        self._axes = axes
        values = np.column_stack([prior.evaluate_rows(rows, axes) for prior in priors])
        latest_indices = np.flatnonzero(np.r_[np.diff(data.trial_indices), 1])
        centred = values[data.trial_indices[latest_indices]]
        self._offsets = centred.mean(0)
        centred -= self._offsets
        strengths = np.array([prior.strength for prior in priors])
        assumed_weights = np.array([prior.weight for prior in priors])
        weights = np.linalg.solve(
            centred.T @ centred + np.diag(strengths),
            centred.T @ data.scores[latest_indices] + strengths * assumed_weights,
        )
        half_lives = np.array([prior.half_life for prior in priors])
        self._weights = np.maximum(weights, 0) * 0.5 ** (len(centred) / half_lives)
        #: The trend at each of `rows`.
        self.trial_values: Array = (values - self._offsets) @ self._weights

    def evaluate_rows(self, rows: Array) -> Array:
        """Return the trend at each of `rows`."""
        total = np.zeros(len(rows))
        for prior, weight, offset in zip(self._priors, self._weights, self._offsets, strict=True):
            if weight:
                total += weight * (prior.evaluate_rows(rows, self._axes) - offset)
        return total
