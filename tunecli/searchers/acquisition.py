"""Forecasts of the trials' final scores, and the expected improvement of each possible step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr
from threadpoolctl import ThreadpoolController

from tunecli.searchers.candidates import Candidate, CandidateSearch
from tunecli.searchers.feasibility import FeasibilityModel
from tunecli.searchers.feature_axes import FeatureAxes
from tunecli.searchers.gaussian_process import (
    Array,
    KernelFitter,
    Posterior,
    TrainingData,
    compute_axis_distances,
)
from tunecli.searchers.observations import Observation
from tunecli.searchers.trends import InteriorPrior, Prior, Trend
from tunecli.spec.domains import Domain

#: A score is warped to -log(offset + gap), with its gap to the best score in median gaps. That
#: enlarges the differences among the best, which under noise are luck. So the offset is
#: exp(this * roughness), and the warp of rough curves is almost linear.
_WARP_OFFSET_GROWTH = 5.0
#: Gaps are clipped to this many median gaps, so that a diverged trial does not dominate the fit.
_MAX_GAP = 8.0
#: The assumed weight of `InteriorPrior` is this * roughness: noisy scores reveal bad bounds slowly.
_INTERIOR_WEIGHT = 3.0

_thread_pool_controller = ThreadpoolController()


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Return a context in which BLAS uses one thread.

    The trials occupy the cores, and threads that compete for them make small matrices far slower.
    """
    context: AbstractContextManager[Any] = _thread_pool_controller.limit(limits=1)
    return context


class Prediction(NamedTuple):
    """What a forecast predicts for some untried configs."""

    #: Of the final score.
    means: Array
    #: At the requested stage.
    deviations: Array
    #: The probabilities that the constraints are met.
    feasibilities: Array
    #: To the nearest trial, measured on the axis where the two differ most.
    nearest_distances: Array


class Surrogate:
    """Builds forecasts, and keeps the fitted kernels from one to the next."""

    def __init__(self) -> None:
        self._axes: FeatureAxes | None = None
        self._score_fitter = KernelFitter(0, 0)
        self._margin_fitter = KernelFitter(0, 0)

    def build_forecast(
        self,
        observations: Sequence[Observation],
        domains: Mapping[str, Domain],
        score_count: int,
        priors: Sequence[Prior] = (),
        roughness: float = 0.0,
    ) -> Forecast:
        """Return the forecast for `observations`, of which at least one must have a score.

        Args:
            observations: The trials to model.
            domains: The domain of each coordinate, by name.
            score_count: The number of scores before subsampling, whose growth triggers a refit.
            priors: Beliefs about which configs are good.
            roughness: How noisy the learning curves are, from 0 to 1.
        """
        axes = self._axes
        if axes is None or list(domains) != axes.names:
            axes = FeatureAxes(domains)
            self._axes = axes
            active_axis_count = fmean(len(item.coordinates) for item in observations)
            self._score_fitter = KernelFitter(len(axes.names), active_axis_count)
            self._margin_fitter = KernelFitter(len(axes.names), active_axis_count)
        rows = axes.build_rows(observation.coordinates for observation in observations)
        features = axes.build_features(rows)
        data = _build_training_data(observations, features, axes.unordered_mask, roughness)
        trend = Trend([InteriorPrior(_INTERIOR_WEIGHT * roughness), *priors], axes, rows, data)
        data.scores -= trend.trial_values[data.trial_indices]
        posterior = Posterior(self._score_fitter.get_kernel(data, score_count), data)
        feasibility = None
        if any(observation.margins for observation in observations):
            feasibility = FeasibilityModel(
                observations, features, axes.unordered_mask, self._margin_fitter
            )
        pending_posterior = _add_pending_scores(posterior, observations)
        return Forecast(posterior, pending_posterior, axes, rows, trend, feasibility)


class Forecast:
    """Predictions on the warped score scale. A trial's index is that of its observation.

    Every expected improvement is multiplied by the probability that the constraints are met.

    Args:
        posterior: The model of the observed scores, less `trend`.
        pending_posterior: The same, with the predicted scores of the running trials added.
        axes: The axes of `rows`.
        rows: Each trial's coordinates.
        trend: The part of the scores that the priors explain.
        feasibility: The model of the constraints, or None if no trial has reported their keys.
    """

    def __init__(
        self,
        posterior: Posterior,
        pending_posterior: Posterior,
        axes: FeatureAxes,
        rows: Array,
        trend: Trend,
        feasibility: FeasibilityModel | None,
    ) -> None:
        self._pending_posterior = pending_posterior
        self.axes = axes
        self._rows = rows
        self._features = axes.build_features(rows)
        self._trend = trend
        self._feasibility = feasibility
        #: Of each trial's final score.
        self.means, self.standard_deviations = posterior.predict_final_scores()
        self.means += trend.trial_values
        #: The probability that each trial meets the constraints.
        self.feasibilities = np.ones(len(rows))
        if feasibility:
            self.feasibilities = feasibility.trial_probabilities
        #: As `means`, but the lowest of them for a trial that is probably infeasible.
        self.feasible_means = np.where(self.feasibilities >= 0.5, self.means, self.means.min())
        self.best_mean = float(self.feasible_means.max())

    def compute_improvements_over(self, baseline: float) -> list[float]:
        """Return the expected improvement of each trial's final score over `baseline`."""
        differences = self.means - baseline
        improvements = _compute_expected_improvement(differences, self.standard_deviations)
        return list(improvements * self.feasibilities)

    def compute_training_improvements(
        self, trial_indices: list[int], stages: list[float]
    ) -> list[float]:
        """Return the best mean's expected improvement from training `trial_indices` to `stages`."""
        shifts = self._pending_posterior.compute_mean_shifts(
            np.array(trial_indices, int), np.array(stages)
        )
        differences = self.means[trial_indices] - self.best_mean
        improvements = _compute_expected_improvement(differences, shifts)
        return list(improvements * self.feasibilities[trial_indices])

    def get_ranked_rows(self) -> Array:
        """Return the trials' coordinates, best first."""
        return self._rows[np.argsort(-self.feasible_means)]

    def predict_rows(self, rows: Array, stage: float) -> Prediction:
        """Return the prediction for the untried configs `rows`, with deviations at `stage`."""
        axes = self.axes
        distances = compute_axis_distances(
            axes.build_features(rows), self._features, axes.unordered_mask
        )
        means, deviations = self._pending_posterior.predict_new_configs(distances, stage)
        means += self._trend.evaluate_rows(rows)
        feasibilities = np.ones(len(rows))
        if self._feasibility:
            feasibilities = self._feasibility.predict_probabilities(distances)
        nearest_distances = np.sqrt(distances.max(0, initial=0).min(1))
        return Prediction(means, deviations, feasibilities, nearest_distances)

    def generate_candidates(
        self, search: CandidateSearch, stage: float, exploration_factor: float, min_distance: float
    ) -> Iterator[Candidate]:
        """Return configs, best first, each with its expected improvement over the best mean.

        Args:
            search: Finds the configs. It must have this forecast's `axes`.
            stage: How far a new trial trains. Expected improvement uses the standard deviation at
                this stage. The one at the end of training stays high after a short evaluation, and
                would attract one after another to the same region.
            exploration_factor: The factor by which that standard deviation is scaled.
            min_distance: A config that is nearer than this to a trial on every axis is a
                near-duplicate. Those come last, with a negative improvement.
        """

        def compute_improvements(rows: Array) -> Array:
            prediction = self.predict_rows(rows, stage)
            improvements = prediction.feasibilities * _compute_expected_improvement(
                prediction.means - self.best_mean, exploration_factor * prediction.deviations
            )
            slack = prediction.nearest_distances - min_distance
            return np.where(slack < 0, slack, improvements)

        return search.find_maxima(compute_improvements, self.get_ranked_rows())


def _build_training_data(
    observations: Sequence[Observation], features: Array, unordered_mask: Array, roughness: float
) -> TrainingData:
    table = []
    latest_scores = []
    for trial_index, observation in enumerate(observations):
        table += [(trial_index, stage, score) for stage, score in observation.scores]
        if observation.scores:
            latest_scores.append(observation.latest_score)
    trial_indices, stages, scores = np.array(table, float).T  # None becomes NaN.
    warped_scores = _warp_scores(scores, np.array(latest_scores, float), roughness)
    return TrainingData(features, unordered_mask, trial_indices.astype(int), stages, warped_scores)


def _add_pending_scores(posterior: Posterior, observations: Sequence[Observation]) -> Posterior:
    trial_indices = []
    stages = []
    for trial_index, observation in enumerate(observations):
        if observation.pending_stage is not None:
            trial_indices.append(trial_index)
            stages.append(observation.pending_stage)
    if not trial_indices:
        return posterior
    return posterior.add_pending_scores(np.array(trial_indices), np.array(stages))


def _warp_scores(scores: Array, latest_scores: Array, roughness: float) -> Array:
    """Return standardised `scores`, with differences among the best enlarged and NaN the worst."""
    scale = np.nanmax(np.abs(scores)) or 1.0  # Dividing by it prevents overflow in differences.
    best_score = np.nanmax(scores) / scale
    gaps = best_score - scores / scale
    median_gap = (best_score - np.nanmedian(latest_scores / scale)) or np.nanmean(gaps) or 1.0
    gaps = np.minimum(gaps, _MAX_GAP * median_gap) / median_gap
    failure_gap = 2 * max(np.nanmax(gaps), 1)
    offset = math.exp(_WARP_OFFSET_GROWTH * roughness)
    warped = -np.log(offset + np.nan_to_num(gaps, nan=failure_gap))
    return np.asarray((warped - warped.mean()) / (warped.std() or 1.0))


def _compute_expected_improvement(mean_differences: Array, deviations: Array) -> Array:
    deviations = np.maximum(deviations, 1e-9)
    z = mean_differences / deviations
    density = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return np.asarray(deviations * (z * ndtr(z) + density))
