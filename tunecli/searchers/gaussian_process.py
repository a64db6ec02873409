"""A Gaussian process over a config and its stage of training.

A stage is the base-16 logarithm of the fraction of a full training: a sixteenth is -1 and the end
is 0. The covariance of two scores is the product of a config kernel and a stage kernel. The
config kernel is a Matérn 5/2 kernel of all axes plus a sum of one kernel for each axis, which
learns the effect of a dominant parameter from few trials.
"""

import math
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from scipy.linalg import lapack
from scipy.optimize import minimize

Array = NDArray[Any]

#: Log-normal priors, as (median, sigma), for scores of unit variance. `Kernel` appends a prior for
#: each axis's length scale.
_PRIORS = np.array(
    [
        (1.1, 0.4),  # The length scale over stages.
        (0.7, 1.0),  # The variance of the component of a curve that is constant over stages.
        (0.7, 1.0),  # The variance that the axes of the config explain jointly.
        (0.25, 0.7),  # The variance that they explain one at a time.
        (0.03, 1.5),  # The variance between two trials of one config.
        (0.002, 2.0),  # The noise variance of a single score.
    ]
)
#: A length scale's prior median is this times the square root of the number of active axes.
_LENGTH_SCALE_FACTOR = 0.38
_LENGTH_SCALE_SIGMA = 0.7
#: The bound on each standardised hyperparameter.
_MAX_SIGMAS = 4.5
_JITTER = 1e-6
#: In the additive term, the correlation on one axis is 1 / (1 + this * squared distance).
_ADDITIVE_DECAY = 8.0

#: The hyperparameters are fitted to about this many scores at most.
_MAX_FITTED_SCORES = 200
#: They are fitted again whenever the number of scores has grown by this factor.
_REFIT_GROWTH_FACTOR = 1.2
_FIT_STEPS = 7


class TrainingData(Struct):
    """The scores to which a Gaussian process is fitted."""

    #: One row for each trial.
    features: Array
    #: For each axis, whether it is categorical.
    unordered_mask: Array
    #: For each score, its trial's row in `features`.
    trial_indices: Array
    #: For each score, its stage.
    stages: Array
    scores: Array

    def select_trials(self, selected_indices: Array) -> TrainingData:
        """Return the data of the trials in `selected_indices`, which must be sorted."""
        mask = np.isin(self.trial_indices, selected_indices)
        return TrainingData(
            self.features[selected_indices],
            self.unordered_mask,
            np.searchsorted(selected_indices, self.trial_indices[mask]),
            self.stages[mask],
            self.scores[mask],
        )


class Kernel:
    """The covariance function.

    Args:
        hyperparameters: Standardised: each is the distance of its logarithm from the prior's
            median, in sigmas. Those of `_PRIORS` come first, then the axes' length scales.
        active_axis_count: The mean number of axes on which a config has a value.
    """

    def __init__(self, hyperparameters: Array, active_axis_count: float) -> None:
        self.hyperparameters = hyperparameters
        self.active_axis_count = active_axis_count
        median_length_scale = _LENGTH_SCALE_FACTOR * np.sqrt(max(active_axis_count, 1))
        axis_count = len(hyperparameters) - len(_PRIORS)
        axis_priors = np.tile((median_length_scale, _LENGTH_SCALE_SIGMA), (axis_count, 1))
        medians, self._sigmas = np.vstack([_PRIORS, axis_priors]).T
        values = medians * np.exp(hyperparameters * self._sigmas)
        self.stage_length_scale = values[0]
        self.constant_variance = values[1]
        self.signal_variance = values[2]
        self.additive_variance = values[3]
        self.trial_variance = values[4]
        self.noise_variance = values[5]
        #: The inverse square of each axis's length scale.
        self._relevances = values[len(_PRIORS) :] ** -2
        self._additive_weights = self._relevances / self._relevances.sum()
        #: The prior variance of a config, without that of a trial.
        self.config_variance = 1 + self.signal_variance + self.additive_variance

    @classmethod
    def from_prior(cls, axis_count: int, active_axis_count: float) -> Kernel:
        """Return the kernel for `axis_count` axes with every hyperparameter at its prior median."""
        return cls(np.zeros(len(_PRIORS) + axis_count), active_axis_count)

    def compute_config_covariance(self, distances: Array) -> Array:
        """Return the covariance matrix for `distances`, a result of `compute_axis_distances`."""
        correlation, _ = _compute_matern52(_sum_axes(self._relevances, distances))
        additive = _sum_axes(self._additive_weights, _compute_axis_correlations(distances))
        # The constant term models the curve that all configs have in common.
        return np.asarray(
            1 + self.signal_variance * correlation + self.additive_variance * additive
        )

    def compute_stage_covariance(self, left: Array | float, right: Array | float) -> Array:
        """Return a constant plus the Matérn 3/2 kernel of the stages `left` and `right`."""
        distance = np.sqrt(3) * np.abs(left - right) / self.stage_length_scale
        return np.asarray(self.constant_variance + (1 + distance) * np.exp(-distance))

    def fit_hyperparameters(self, data: TrainingData, max_steps: int) -> Kernel:
        """Return the most probable kernel for `data` within `max_steps` of L-BFGS from this one."""

        distances = compute_axis_distances(data.features, data.features, data.unordered_mask)

        def compute_loss(hyperparameters: Array) -> tuple[float, Array]:
            kernel = Kernel(hyperparameters, self.active_axis_count)
            return kernel.compute_negative_log_posterior(data, distances)

        result = minimize(
            compute_loss,
            self.hyperparameters,
            jac=True,
            method="L-BFGS-B",
            bounds=[(-_MAX_SIGMAS, _MAX_SIGMAS)] * len(self.hyperparameters),
            options={"maxfun": max_steps, "maxiter": max_steps, "ftol": 1e-4},
        )
        return Kernel(result.x, self.active_axis_count)

    def compute_negative_log_posterior(
        self, data: TrainingData, distances: Array
    ) -> tuple[float, Array]:
        """Return the hyperparameters' loss on `data`, up to a constant, and its gradient.

        `distances` are those between the trials of `data`, from `compute_axis_distances`.
        """
        identity = np.eye(len(data.features))
        correlation, correlation_slope = _compute_matern52(_sum_axes(self._relevances, distances))
        axis_correlations = _compute_axis_correlations(distances)
        additive = _sum_axes(self._additive_weights, axis_correlations)
        trial_covariance = 1 + self.signal_variance * correlation + self.trial_variance * identity
        trial_covariance += self.additive_variance * additive
        trial_covariance = trial_covariance[data.trial_indices][:, data.trial_indices]
        distance = np.sqrt(3) * np.abs(data.stages[:, None] - data.stages) / self.stage_length_scale
        decay = np.exp(-distance)
        stage_covariance = self.constant_variance + (1 + distance) * decay
        inverse, half_log_determinant = _invert_covariance(
            trial_covariance * stage_covariance, self.noise_variance
        )
        weights = inverse @ data.scores

        # Each derivative is half the sum of `gradient_weights` times the covariance's derivative.
        gradient_weights = inverse - np.outer(weights, weights)
        membership = identity[data.trial_indices]
        trial_weights = membership.T @ (gradient_weights * stage_covariance) @ membership
        stage_weights = gradient_weights * trial_covariance
        pair_weights = self.signal_variance * trial_weights * correlation_slope
        axis_derivatives = self._relevances * np.tensordot(distances, pair_weights)
        additive_total = np.vdot(trial_weights, additive)
        additive_gains = np.tensordot(axis_correlations, trial_weights) - additive_total
        axis_derivatives -= 2 * self.additive_variance * self._additive_weights * additive_gains
        derivatives = np.r_[
            np.vdot(stage_weights, distance**2 * decay),
            self.constant_variance * stage_weights.sum(),
            self.signal_variance * np.vdot(trial_weights, correlation),
            self.additive_variance * additive_total,
            self.trial_variance * trial_weights.trace(),
            self.noise_variance * gradient_weights.trace(),
            axis_derivatives,
        ]
        prior_term = self.hyperparameters @ self.hyperparameters
        loss = half_log_determinant + (data.scores @ weights + prior_term) / 2
        return float(loss), derivatives * self._sigmas / 2 + self.hyperparameters


class KernelFitter:
    """Keeps a fitted kernel for `axis_count` axes, of which a config has `active_axis_count`."""

    def __init__(self, axis_count: int, active_axis_count: float) -> None:
        self._kernel = Kernel.from_prior(axis_count, active_axis_count)
        #: `score_count` at the latest fit, or 0 before the first.
        self._fitted_score_count = 0

    def get_kernel(self, data: TrainingData, score_count: int) -> Kernel:
        """Return the kernel, fitted to `data` if `score_count` has grown since the last fit."""
        if score_count >= self._fitted_score_count * _REFIT_GROWTH_FACTOR:
            max_steps = _FIT_STEPS if self._fitted_score_count else 2 * _FIT_STEPS
            self._kernel = self._kernel.fit_hyperparameters(_subsample_trials(data), max_steps)
            self._fitted_score_count = score_count
        return self._kernel


class Posterior:
    """The Gaussian process with `kernel`, conditioned on `data`."""

    def __init__(self, kernel: Kernel, data: TrainingData) -> None:
        self._kernel = kernel
        self._data = data
        distances = compute_axis_distances(data.features, data.features, data.unordered_mask)
        self._trial_covariance = kernel.compute_config_covariance(distances)
        self._trial_covariance += kernel.trial_variance * np.eye(len(data.features))
        covariance = self._compute_cross_covariance(data.trial_indices, data.stages)
        self._inverse, _ = _invert_covariance(covariance, kernel.noise_variance)
        self._weights = self._inverse @ data.scores
        self._projections_by_stage: dict[float, tuple[Array, Array]] = {}

    def add_pending_scores(self, trial_indices: Array, stages: Array) -> Posterior:
        """Return the posterior as if `trial_indices` had their predicted scores at `stages`.

        The means do not change. The variance falls, so that no running evaluation is duplicated.
        """
        data = self._data
        predicted_scores = self._compute_cross_covariance(trial_indices, stages) @ self._weights
        extended_data = TrainingData(
            data.features,
            data.unordered_mask,
            np.r_[data.trial_indices, trial_indices],
            np.r_[data.stages, stages],
            np.r_[data.scores, predicted_scores],
        )
        return Posterior(self._kernel, extended_data)

    def predict_final_scores(self) -> tuple[Array, Array]:
        """Return the mean and standard deviation of each trial's score at the end of training."""
        return self._predict_scores(self._trial_covariance, self._trial_covariance[0, 0], 0.0)

    def compute_mean_shifts(self, trial_indices: Array, stages: Array) -> Array:
        """Return how far a score at each of `stages` would move its trial's predicted final score.

        Each result is the standard deviation of that change, for the trial in `trial_indices`.
        """
        kernel = self._kernel
        trial_variance = self._trial_covariance[0, 0]
        stage_cross = self._compute_cross_covariance(trial_indices, stages)
        final_cross = self._compute_cross_covariance(trial_indices, np.zeros(len(trial_indices)))
        projection = stage_cross @ self._inverse
        prior_covariance = trial_variance * kernel.compute_stage_covariance(stages, 0.0)
        covariance = prior_covariance - (projection * final_cross).sum(1)
        prior_variance = trial_variance * kernel.compute_stage_covariance(0.0, 0.0)
        variance = np.maximum(prior_variance - (projection * stage_cross).sum(1), 0)
        return np.asarray(np.abs(covariance) / np.sqrt(variance + kernel.noise_variance + _JITTER))

    def predict_new_configs(self, distances: Array, stage: float) -> tuple[Array, Array]:
        """Return the final mean, and the standard deviation at `stage`, of untried configs.

        `distances` are from those configs to the trials, from `compute_axis_distances`.
        """
        covariance = self._kernel.compute_config_covariance(distances)
        final_weights, _ = self._project_onto_trials(0.0)
        _, deviations = self._predict_scores(covariance, self._kernel.config_variance, stage)
        return covariance @ final_weights, deviations

    def _predict_scores(
        self, config_covariance: Array, config_variance: float, stage: float
    ) -> tuple[Array, Array]:
        weights, inverse = self._project_onto_trials(stage)
        prior_variance = config_variance * self._kernel.compute_stage_covariance(0.0, 0.0)
        explained_variance = ((config_covariance @ inverse) * config_covariance).sum(1)
        variance = np.maximum(prior_variance - explained_variance, 0)
        return config_covariance @ weights, np.sqrt(variance)

    def _project_onto_trials(self, stage: float) -> tuple[Array, Array]:
        """Return the weights and inverse for `stage` by trial, which is cheaper than by score."""
        if stage not in self._projections_by_stage:
            projection = np.eye(len(self._data.features))[self._data.trial_indices]
            projection *= self._kernel.compute_stage_covariance(self._data.stages, stage)[:, None]
            weights = projection.T @ self._weights
            inverse = projection.T @ self._inverse @ projection
            self._projections_by_stage[stage] = (weights, inverse)
        return self._projections_by_stage[stage]

    def _compute_cross_covariance(self, trial_indices: Array, stages: Array) -> Array:
        """Return the covariance of the scores of `trial_indices` at `stages` with the data's."""
        stage_covariance = self._kernel.compute_stage_covariance(stages[:, None], self._data.stages)
        trial_covariance = self._trial_covariance[trial_indices][:, self._data.trial_indices]
        return np.asarray(trial_covariance * stage_covariance)


def compute_axis_distances(left: Array, right: Array, unordered_mask: Array) -> Array:
    """Return the squared distances between the feature rows `left` and `right`, indexed by axis.

    Two options on an axis in `unordered_mask` are as far apart as the bounds of a range.
    """
    distances = np.ascontiguousarray(left.T)[:, :, None] - np.ascontiguousarray(right.T)[:, None, :]
    distances *= distances
    distances[unordered_mask] = distances[unordered_mask] > 0
    return np.asarray(distances)


def _sum_axes(weights: Array, matrices: Array) -> Array:
    _, row_count, column_count = matrices.shape
    flat_matrices = matrices.reshape(len(weights), row_count * column_count)
    return np.asarray(weights @ flat_matrices).reshape(row_count, column_count)


def _compute_axis_correlations(distances: Array) -> Array:
    correlations = distances + 1 / _ADDITIVE_DECAY
    return np.divide(1 / _ADDITIVE_DECAY, correlations, out=correlations)


def _subsample_trials(data: TrainingData) -> TrainingData:
    scored_trials = np.unique(data.trial_indices)
    kept_count = math.ceil(len(scored_trials) * min(1, _MAX_FITTED_SCORES / len(data.scores)))
    kept_indices = np.linspace(0, len(scored_trials) - 1, kept_count).round().astype(int)
    return data.select_trials(scored_trials[kept_indices])


def _compute_matern52(squared_distance: Array) -> tuple[Array, Array]:
    """Return the correlation, and -2 times its derivative with respect to `squared_distance`."""
    distance = np.sqrt(5 * squared_distance)
    decay = np.exp(-distance)
    return (1 + distance + distance**2 / 3) * decay, 5 / 3 * (1 + distance) * decay


def _invert_covariance(covariance: Array, noise_variance: float) -> tuple[Array, float]:
    """Add noise to the diagonal of `covariance`; return its inverse and half log-determinant."""
    covariance.flat[:: len(covariance) + 1] += noise_variance + _JITTER
    cholesky_factor, _ = lapack.dpotrf(covariance, lower=True)
    lower_triangle, _ = lapack.dpotri(cholesky_factor, lower=True)
    inverse = lower_triangle + lower_triangle.T
    inverse.flat[:: len(inverse) + 1] /= 2
    return inverse, float(np.log(cholesky_factor.diagonal()).sum())
