"""What `warm_start` and `points_to_evaluate` say about a config before it has been trained."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tunecli.searchers.acquisition import Surrogate, limit_blas_threads
from tunecli.searchers.candidates import CandidateSearch, CoordinateResolver
from tunecli.searchers.encoding import UnitCoordinates
from tunecli.searchers.feature_axes import FeatureAxes
from tunecli.searchers.gaussian_process import Array, compute_axis_distances
from tunecli.searchers.observations import Observation
from tunecli.spec.domains import Domain

_HALF_LIFE = 8.0
#: A default's influence decays over this root-mean-square distance in unit coordinates.
_DEFAULT_LENGTH_SCALE = 0.25
#: A warm startup config differs from each earlier config by this much on some axis.
_MIN_STARTUP_DISTANCE = 0.12
#: It maximises the predicted score less this many standard deviations.
_STARTUP_RISK_AVERSION = 0.5
#: The amount by which a candidate that is too near is ranked lower.
_NEAR_CANDIDATE_PENALTY = 100.0


class DefaultsPrior:
    """Prefers configs near any of `defaults`, the coordinates of `points_to_evaluate`."""

    weight = 1.0
    strength = 0.2
    half_life = _HALF_LIFE

    def __init__(self, defaults: Sequence[UnitCoordinates]) -> None:
        self._defaults = defaults

    def evaluate_rows(self, rows: Array, axes: FeatureAxes) -> Array:
        """Return the similarity, up to 1, of each of `rows` on `axes` to the nearest default."""
        default_features = axes.build_features(axes.build_rows(self._defaults))
        distances = compute_axis_distances(
            axes.build_features(rows), default_features, axes.unordered_mask
        )
        return np.asarray(np.exp(-distances.mean(0).min(1) / (2 * _DEFAULT_LENGTH_SCALE**2)))


class WarmStartPrior:
    """The final scores that a model of an earlier run's `observations` predicts.

    They are standardised, so the earlier run's metric may have another scale. The model ignores
    the axes that the earlier run lacks. `domains` has the domain of each coordinate.
    """

    weight = 0.5
    strength = 2.0
    half_life = _HALF_LIFE

    def __init__(self, observations: Sequence[Observation], domains: Mapping[str, Domain]) -> None:
        names = dict.fromkeys(name for item in observations for name in item.coordinates)
        with limit_blas_threads():
            self._forecast = Surrogate().build_forecast(
                observations, {name: domains[name] for name in names}, len(observations)
            )
        self._scale = float(self._forecast.means.std()) or 1.0

    def evaluate_rows(self, rows: Array, axes: FeatureAxes) -> Array:
        """Return the standardised prediction for each of `rows` on `axes`."""
        earlier_names = self._forecast.axes.names
        earlier_rows = np.full((len(rows), len(earlier_names)), np.nan)
        for earlier_index, name in enumerate(earlier_names):
            if name in axes.names:
                earlier_rows[:, earlier_index] = rows[:, axes.names.index(name)]
        return self._forecast.predict_rows(earlier_rows, stage=0).means / self._scale

    def generate_candidates(
        self, tried: Sequence[UnitCoordinates], resolve_coordinates: CoordinateResolver, seed: int
    ) -> Iterator[UnitCoordinates]:
        """Yield the configs with the best predictions first, except those near one of `tried`.

        `resolve_coordinates` and `seed` are as for `CandidateSearch`.
        """
        forecast = self._forecast
        axes = forecast.axes

        def compute_values(rows: Array) -> Array:
            prediction = forecast.predict_rows(rows, stage=0)
            values = prediction.means - _STARTUP_RISK_AVERSION * prediction.deviations
            values += np.log(prediction.feasibilities)
            if tried:
                tried_features = axes.build_features(axes.build_rows(tried))
                distances = compute_axis_distances(
                    axes.build_features(rows), tried_features, axes.unordered_mask
                )
                is_near = distances.max(0).min(1) < _MIN_STARTUP_DISTANCE**2
                values -= _NEAR_CANDIDATE_PENALTY * is_near
            return np.asarray(values)

        search = CandidateSearch(axes, resolve_coordinates, {}, seed)
        with limit_blas_threads():
            candidates = search.find_maxima(compute_values, forecast.get_ranked_rows())
        return (coordinates for coordinates, _ in candidates)
