"""`gp`: Bayesian optimisation with a Gaussian process, on the trials' final results."""

import logging
import math
import random
from bisect import bisect_left
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any

from tunecli.model.plan import Plan
from tunecli.model.seeds import derive
from tunecli.model.trial import Point
from tunecli.plugins import validate_integer
from tunecli.searchers.adaptive import AdaptiveSearch, PendingSample
from tunecli.searchers.encoding import UnitCoordinates
from tunecli.searchers.evaluated_points import EvaluatedPoint
from tunecli.searchers.observations import Observation, subsample_observations
from tunecli.spec.domains import Choice
from tunecli.spec.search_space import GridCombination, SearchSpace

if TYPE_CHECKING:
    from tunecli.searchers.acquisition import Forecast, Surrogate
    from tunecli.searchers.trends import Prior

_logger = logging.getLogger(__name__)

#: This many of the model's candidates are checked for a new config.
_MAX_CANDIDATES = 300
#: In the augmented Chebyshev scalarisation, the weight of the sum relative to the maximum.
_CHEBYSHEV_SUM_WEIGHT = 0.05

#: A config's coordinates and its expected improvement.
_Candidate = tuple[UnitCoordinates, float]


class GPSearch(AdaptiveSearch):
    """Fits one model for each grid combination, and proposes by expected improvement.

    Several objectives are scalarised, with new random weights for each point.

    Args:
        n_startup_trials: The number of Latin hypercube configs before the model is used.
        **common: The options of `AdaptiveSearch`.
    """

    #: The startup configs span this central fraction of each range.
    _startup_width = 1.0

    def __init__(self, *, n_startup_trials: int = 5, **common: Any) -> None:
        super().__init__(**common)
        self.n_startup_trials = validate_integer("n_startup_trials", n_startup_trials)
        self.startup_samples = (self.n_startup_trials, "n_startup_trials")

    def begin(self, space: SearchSpace, plan: Plan) -> None:
        super().begin(space, plan)
        self._surrogates: dict[str, Surrogate] = {}
        #: The keys of the grid combinations in which no new config could be found.
        self._exhausted_combinations: set[str] = set()

    def get_pending_samples(self) -> list[PendingSample]:
        return [
            pending
            for pending in super().get_pending_samples()
            if pending.combination.key not in self._exhausted_combinations
        ]

    def propose(self, cell: GridCombination, sample: int) -> Point | None:
        points = [point for point in self.tried[cell.key] if point.shares is not None]
        scores = _scalarise_scores(points, self.rng(cell, sample, "weights"))
        if sample < self.n_startup_trials or len(scores) < min(2, self.n_startup_trials):
            return self.propose_startup_point(cell, sample)
        from tunecli.searchers.acquisition import Surrogate, limit_blas_threads

        observations = _build_observations(points, scores)
        if not any(map(_has_score, observations)):
            return self.propose_startup_point(cell, sample)
        domains = {name: self.domains[name] for point in points for name in point.shares or ()}
        surrogate = self._surrogates.setdefault(cell.key, Surrogate())
        with limit_blas_threads():
            priors = self.build_priors(cell.key)
            forecast = surrogate.build_forecast(observations, domains, len(scores), priors)
            best_point, _ = self.propose_best_point(
                cell, sample, forecast, stage=0, exploration_factor=1
            )
        return best_point

    def build_priors(self, combination_key: str | None) -> list[Prior]:
        """Return the priors for a model of `combination_key` or, with None, of all combinations."""
        from tunecli.searchers.priors import DefaultsPrior

        priors: list[Prior] = list(self.get_warm_start_priors(combination_key))
        keys = self.combinations if combination_key is None else [combination_key]
        defaults = [
            coordinates | self.get_combination_coordinates(key)
            for key in keys
            for coordinates in self.get_initial_coordinates(key)
        ]
        if defaults:
            priors.append(DefaultsPrior(defaults))
        return priors

    def propose_startup_point(self, combination: GridCombination, sample: int) -> Point | None:
        """Return point `sample` of a Latin hypercube in `combination`, or None if exhausted."""
        rng = self.rng(combination, sample, "opening")
        size = self.n_startup_trials

        def sample_coordinate(name: str, domain: object) -> float:
            permutation_seed = derive(self.plan.seed, combination.key, name, sample // size)
            permutation = random.Random(permutation_seed).sample(range(size), size)
            coordinate = (permutation[sample % size] + rng.random()) / size
            if isinstance(domain, Choice):
                return coordinate
            return (1 - self._startup_width) / 2 + self._startup_width * coordinate

        coordinates = self.build_point(combination, sample, sample_coordinate).memo["shares"]
        point, _ = self._select_new_point(combination, sample, [(coordinates, 0.0)])
        return point

    def propose_best_point(
        self,
        combination: GridCombination,
        sample: int,
        forecast: Forecast,
        stage: float,
        exploration_factor: float,
        min_distance: float = 0.0,
    ) -> tuple[Point | None, float]:
        """Return the new config with the highest expected improvement, and that improvement.

        The point is sample `sample` of `combination`, or None if that is exhausted. `stage`,
        `exploration_factor` and `min_distance` are passed to `forecast.generate_candidates`.
        """
        from tunecli.searchers.candidates import CandidateSearch

        rng = self.rng(combination, sample, "candidates")

        def resolve_coordinates(coordinates: UnitCoordinates) -> UnitCoordinates:
            point = self.point_at(combination, sample, coordinates, rng)
            resolved: UnitCoordinates = point.memo["shares"]
            return resolved

        fixed_coordinates = self.get_combination_coordinates(combination.key)
        search = CandidateSearch(
            forecast.axes, resolve_coordinates, fixed_coordinates, seed=rng.getrandbits(64)
        )
        candidates = forecast.generate_candidates(search, stage, exploration_factor, min_distance)
        return self._select_new_point(combination, sample, islice(candidates, _MAX_CANDIDATES))

    def get_combination_coordinates(self, combination_key: str) -> UnitCoordinates:
        """Return the coordinates that identify `combination_key` in a model of all combinations."""
        return {}

    def _select_new_point(
        self, combination: GridCombination, sample: int, candidates: Iterable[_Candidate]
    ) -> tuple[Point | None, float]:
        """Return the first of `candidates`, or else any point, whose config is new.

        If there is none, an explicit `num_samples` is met by repeating the first candidate.
        """
        rng = self.rng(combination, sample, "new")
        first_point = None
        for coordinates, improvement in candidates:
            point = self.point_at(combination, sample, coordinates, rng)
            if self.is_new_config(point):
                return point, improvement
            if first_point is None:
                first_point = point
        assert first_point is not None
        untried_point = self.find_untried_point(combination, sample, first_point.memo["shares"])
        if untried_point is not None:
            return untried_point, 0.0
        if self.plan.has_explicit_num_samples:
            return first_point, 0.0
        _logger.debug("grid combination %r has no new config", combination.key)
        self._exhausted_combinations.add(combination.key)
        return None, 0.0


def _build_observations(
    points: list[EvaluatedPoint], scores: dict[EvaluatedPoint, float]
) -> list[Observation]:
    def get_priority(point: EvaluatedPoint) -> float | None:
        if not point.ended:
            return math.inf
        return scores.get(point)

    observations = []
    for point in subsample_observations(points, get_priority):
        if point.ended:
            observation = Observation(point.shares or {}, [(0, scores.get(point))])
            if point.margin is not None:
                observation.margins = [(0, point.margin)]
            observations.append(observation)
        else:
            observations.append(Observation(point.shares or {}, [], pending_stage=0))
    return observations


def _has_score(observation: Observation) -> bool:
    return any(score is not None for _, score in observation.scores)


def _scalarise_scores(
    points: list[EvaluatedPoint], rng: random.Random
) -> dict[EvaluatedPoint, float]:
    """Return one score for each of `points` that has ended with a score for every objective."""
    rows = {}
    for point in points:
        if point.ended:
            scores = point.get_unconstrained_scores()
            if scores:
                rows[point] = scores
    sorted_columns = [sorted(column) for column in zip(*rows.values(), strict=True)]
    if len(sorted_columns) <= 1:
        return {point: row[0] for point, row in rows.items()}
    weights = [rng.expovariate(1) for _ in sorted_columns]

    def scalarise_chebyshev(row: list[float]) -> float:
        # Ranks are used, so that the result depends neither on units nor on outliers.
        gaps = [
            weight * (1 - bisect_left(column, score) / len(column))
            for weight, column, score in zip(weights, sorted_columns, row, strict=True)
        ]
        return -max(gaps) - _CHEBYSHEV_SUM_WEIGHT * sum(gaps)

    return {point: scalarise_chebyshev(row) for point, row in rows.items()}
