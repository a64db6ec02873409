"""Estimates each parameter's effect on the metric, as permutation importance."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tunecli.model.errors import import_extra

MIN_TRIAL_COUNT = 8
#: Larger experiments are subsampled, because more trials barely change the estimate.
_MAX_TRIAL_COUNT = 2000
#: A forest can explain up to this fraction of the variance by chance.
_MIN_EXPLAINED_VARIANCE = 0.1
_TREE_COUNT = 40
#: Held-out trials are repeated until each parameter is permuted in at least this many rows.
_MIN_TEST_ROW_COUNT = 200


def compute_importances(
    columns: Mapping[str, Sequence[float]], values: Sequence[float]
) -> dict[str, float]:
    """Return each parameter's fraction of the total permutation importance in a random forest.

    The forest is scored on held-out trials, so noise gets no importance. It is fitted to the ranks
    of `values`, so a single diverged trial cannot dominate.

    Args:
        columns: For each parameter, its value in each trial.
        values: The metric of each trial.

    Returns:
        Fractions that sum to 1, or an empty dict if the parameters do not predict `values`.
    """
    ensemble: Any = import_extra("sklearn.ensemble", "report", "Parameter importance")
    from scipy.stats import rankdata

    generator = np.random.default_rng(0)
    trial_indices = generator.permutation(len(values))[:_MAX_TRIAL_COUNT]
    trial_count = len(trial_indices)
    features = np.column_stack([rankdata(column) for column in columns.values()])[trial_indices]
    targets = rankdata(values)[trial_indices]
    fold_count = 4 if trial_count < 400 else 2
    repeat_count = math.ceil(_MIN_TEST_ROW_COUNT / trial_count)

    baseline_error = 0.0
    permuted_errors = np.zeros(len(columns))
    for fold in range(fold_count):
        is_held_out = np.arange(trial_count) % fold_count == fold
        forest = ensemble.RandomForestRegressor(_TREE_COUNT, random_state=0)
        forest.fit(features[~is_held_out], targets[~is_held_out])
        test_features = np.tile(features[is_held_out], (repeat_count, 1))
        test_targets = np.tile(targets[is_held_out], repeat_count)
        baseline_error += _compute_error(forest, test_features, test_targets) / fold_count
        for index in range(len(columns)):
            permuted = test_features.copy()
            permuted[:, index] = generator.choice(features[:, index], len(permuted))
            permuted_errors[index] += _compute_error(forest, permuted, test_targets) / fold_count

    increases = np.maximum(permuted_errors - baseline_error, 0)
    if baseline_error >= (1 - _MIN_EXPLAINED_VARIANCE) * targets.var() or not increases.any():
        return {}
    fractions = increases / increases.sum()
    return dict(zip(columns, fractions.tolist(), strict=True))


def _compute_error(forest: Any, features: np.ndarray, targets: np.ndarray) -> float:
    """Return the mean squared error of the predictions of `forest`."""
    return float(np.mean((forest.predict(features) - targets) ** 2))
