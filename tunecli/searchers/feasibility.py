"""The probability that a config meets the constraints at the end of its training."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr

from tunecli.searchers.gaussian_process import Array, KernelFitter, Posterior, TrainingData
from tunecli.searchers.observations import Observation

#: A predicted probability is at least this, since 0 means that a violation was observed.
_MIN_PROBABILITY = 1e-30


class FeasibilityModel:
    """A Gaussian process of the trials' constraint margins.

    Args:
        observations: The trials, of which at least one must have a margin.
        features: The features of `observations`.
        unordered_mask: Which columns of `features` are categorical.
        fitter: Keeps this model's kernel from one forecast to the next.
    """

    def __init__(
        self,
        observations: Sequence[Observation],
        features: Array,
        unordered_mask: Array,
        fitter: KernelFitter,
    ) -> None:
        table = [
            (trial_index, stage, margin)
            for trial_index, observation in enumerate(observations)
            for stage, margin in observation.margins
        ]
        trial_indices, stages, margins = np.array(table).T
        trial_indices = trial_indices.astype(int)
        # This keeps the sign, and compresses the margins that are far from the bound.
        compressed = np.arcsinh(margins / (np.median(np.abs(margins)) or 1.0))
        scale = max(compressed.std(), 0.5)
        self._bound = -compressed.mean() / scale
        data = TrainingData(
            features, unordered_mask, trial_indices, stages, compressed / scale + self._bound
        )
        self._posterior = Posterior(fitter.get_kernel(data, len(margins)), data)
        #: For each of `observations`. It is 0 or 1 if the final margin is known.
        self.trial_probabilities = self._to_probabilities(*self._posterior.predict_final_scores())
        is_final = stages == 0
        self.trial_probabilities[trial_indices[is_final]] = margins[is_final] >= 0

    def predict_probabilities(self, distances: Array) -> Array:
        """Return the probability for new configs, given their `distances` to the trials."""
        return self._to_probabilities(*self._posterior.predict_new_configs(distances, stage=0))

    def _to_probabilities(self, means: Array, deviations: Array) -> Array:
        probabilities = ndtr((means - self._bound) / np.maximum(deviations, 1e-9))
        return np.asarray(np.maximum(probabilities, _MIN_PROBABILITY))
