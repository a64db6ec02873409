import numpy as np
import pytest
from scipy.optimize import approx_fprime

from tunecli.searchers.gaussian_process import (
    Kernel,
    Posterior,
    TrainingData,
    compute_axis_distances,
)


def make_training_data(rng, count=12):
    features = rng.random((count, 3))
    stages = np.tile([-1.0, -0.5, 0.0], count)
    trials = np.arange(count).repeat(3)
    scores = np.sin(3 * features[trials, 0]) + stages
    return TrainingData(features, np.zeros(3, bool), trials, stages, scores)


def test_kernel_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    data = make_training_data(rng)
    distances = compute_axis_distances(data.features, data.features, data.unordered_mask)
    hyperparameters = rng.normal(size=9) / 2
    numeric_gradient = approx_fprime(
        hyperparameters,
        lambda hyperparameters: Kernel(hyperparameters, 2).compute_negative_log_posterior(
            data, distances
        )[0],
        1e-6,
    )
    assert Kernel(hyperparameters, 2).compute_negative_log_posterior(data, distances)[
        1
    ] == pytest.approx(numeric_gradient, rel=1e-3, abs=1e-3)


def test_posterior_extrapolates_truncated_curve():
    complete = make_training_data(np.random.default_rng(0))
    truncated = TrainingData(
        complete.features,
        complete.unordered_mask,
        complete.trial_indices[:-2],
        complete.stages[:-2],
        complete.scores[:-2],
    )
    posterior = Posterior(Kernel.from_prior(3, 3).fit_hyperparameters(truncated, 30), truncated)
    means, deviations = posterior.predict_final_scores()
    assert means == pytest.approx(complete.scores[2::3], abs=0.1)
    assert deviations.argmax() == 11

    pending_means, pending_deviations = posterior.add_pending_scores(
        np.array([11]), np.array([0.0])
    ).predict_final_scores()
    assert pending_means == pytest.approx(means, abs=1e-6)
    assert pending_deviations[11] < deviations[11] / 2
