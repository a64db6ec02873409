"""Optuna studies that are driven by ask and tell, and rebuilt from a searcher's points."""

import logging
import math
from typing import Any

from tunecli.model.seeds import derive
from tunecli.searchers.encoding import (
    UnitCoordinates,
    decode_coordinate,
    encode_option,
    is_unordered,
)
from tunecli.searchers.evaluated_points import EvaluatedPoint
from tunecli.searchers.optuna_parameters import ParameterMapper
from tunecli.spec.domains import Choice, Domain

_logger = logging.getLogger(__name__)

#: The centre keeps this distance from the bounds, so that both of its sides have some width.
_MIN_CENTRE_MARGIN = 0.05


class Study:
    """A study in unit coordinates that maximises `objective_count` scores with `sampler`.

    `optuna` is the imported module. The sampler sees the coordinates `centre` at 0.5.
    """

    def __init__(
        self, optuna: Any, sampler: Any, objective_count: int, centre: UnitCoordinates
    ) -> None:
        self._centre = {
            name: min(max(coordinate, _MIN_CENTRE_MARGIN), 1 - _MIN_CENTRE_MARGIN)
            for name, coordinate in centre.items()
        }
        self._failed_state = optuna.trial.TrialState.FAIL
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # Optuna logs each new study.
        directions = ["maximize"] * objective_count
        self._study = optuna.create_study(sampler=sampler, directions=directions)
        optuna.logging.set_verbosity(verbosity)
        self._worst_scores = [-math.inf] * objective_count
        self._may_have_generations = not isinstance(
            sampler, optuna.samplers.TPESampler | optuna.samplers.GPSampler
        )
        #: The Optuna trials that have no result yet, by point key or, until `sync_point` is called
        #: for the point, by sample index.
        self._running_trials: dict[str | int, Any] = {}
        #: The points that have been passed to `sync_point`, by key.
        self.known_points: dict[str, EvaluatedPoint] = {}
        self._generators = _find_generators(sampler)

    def seed_sampler(self, seed: int) -> None:
        """Seed each of the sampler's generators from `seed`."""
        for index, generator in enumerate(self._generators):
            generator.seed(derive(seed, index) % 2**32)

    def create_trial(self, sample: int) -> Any:
        """Return a new Optuna trial for the point that will have the sample index `sample`."""
        self._running_trials[sample] = self._study.ask()
        return self._running_trials[sample]

    def discard_trial(self, sample: int) -> None:
        """Make the sampler ignore the trial that `create_trial` returned for `sample`."""
        self._study.tell(self._running_trials.pop(sample), state=self._failed_state)

    def suggest_coordinate(self, trial: Any, name: str, domain: Domain) -> float:
        """Return the unit coordinate that the Optuna `trial` gives operator `name` in `domain`."""
        if isinstance(domain, Choice) and is_unordered(domain):
            option_index = trial.suggest_categorical(name, range(len(domain.options)))
            return encode_option(domain, option_index)
        return _move_midpoint(trial.suggest_float(name, 0, 1), 0.5, self._centre.get(name, 0.5))

    def _to_parameter(self, name: str, domain: Domain, coordinate: float) -> float:
        """Return the Optuna parameter value for which `suggest_coordinate` returns `coordinate`."""
        if isinstance(domain, Choice) and is_unordered(domain):
            return domain.get_option_index(coordinate)
        return _move_midpoint(coordinate, self._centre.get(name, 0.5), 0.5)

    def sync_point(self, point: EvaluatedPoint, domains: dict[str, Domain]) -> None:
        """Register `point` on the first call. On a later call, report its scores if it has ended.

        `domains` has the domain of each of the point's coordinates.
        """
        key = point.point.key
        if point.shares is None:
            return
        if key not in self.known_points:
            self.known_points[key] = point
            trial = self._running_trials.pop(point.sample, None)
            if trial is None:
                trial = self._recreate_trial(point, domains)
            self._running_trials[key] = trial
        elif point.ended and key in self._running_trials:
            # A sampler ignores a trial in the FAIL state, and would sample that region again.
            self._study.tell(self._running_trials.pop(key), self._get_scores(point))

    def _get_scores(self, point: EvaluatedPoint) -> list[float]:
        return point.scores() or self._worst_scores

    def _recreate_trial(self, point: EvaluatedPoint, domains: dict[str, Domain]) -> Any:
        """Return a trial for one of `points_to_evaluate`, or for a point from before a resume."""
        coordinates = point.shares or {}
        parameters = {
            name: self._to_parameter(name, domains[name], coordinate)
            for name, coordinate in coordinates.items()
        }
        trial = self._create_fixed_trial(parameters)
        for name in coordinates:
            self.suggest_coordinate(trial, name, domains[name])
        return trial

    def _create_fixed_trial(self, parameters: dict[str, Any]) -> Any:
        self._study.enqueue_trial(parameters)
        trial = self._study.ask()
        if self._may_have_generations:
            _ = trial.relative_params  # Only sampling advances a sampler to its next generation.
        return trial


class UserSamplerStudy(Study):
    """A study in real values. Its sampler keeps its seed, and proposes as in plain Optuna.

    `initial_point_count` is the number of first points that the sampler does not propose.
    """

    def __init__(
        self, optuna: Any, sampler: Any, objective_count: int, initial_point_count: int
    ) -> None:
        super().__init__(optuna, sampler, objective_count, centre={})
        self._initial_point_count = initial_point_count
        self.mapper = ParameterMapper()
        #: Whether the sampler has no more points, as `GridSampler` after its last one.
        self.is_stopped = False
        self._study.stop = self._mark_stopped  # Optuna's raises outside of `Study.optimize`.
        # A replay would fit one Gaussian process for each earlier point.
        self._may_replay = not isinstance(sampler, optuna.samplers.GPSampler)
        self._is_reseeded = False

    def _get_scores(self, point: EvaluatedPoint) -> list[float]:
        if not point.is_feasible:  # A penalty would distort a sampler that models the values.
            return self._worst_scores
        return super()._get_scores(point)

    def _mark_stopped(self) -> None:
        self.is_stopped = True

    def _recreate_trial(self, point: EvaluatedPoint, domains: dict[str, Domain]) -> Any:
        values = point.point.memo.get("values")
        if values is None:  # One of `points_to_evaluate`, or from a version without "values".
            values = {
                name: decode_coordinate(domains[name], coordinate)
                for name, coordinate in (point.shares or {}).items()
            }
        else:
            trial = self._replay_proposal(values, domains)
            if trial is not None:
                return trial
        if point.sample >= self._initial_point_count and not self._is_reseeded:
            _logger.debug("reseeding the sampler: sample %d was not replayed", point.sample)
            self._study.sampler.reseed_rng()  # Its original seed would repeat the first points.
            self._is_reseeded = True
        trial = self._create_fixed_trial(self.mapper.build_parameters(values, domains))
        for name in values:
            self.mapper.suggest_value(trial, name, domains[name])
        return trial

    def _replay_proposal(self, values: dict[str, Any], domains: dict[str, Domain]) -> Any:
        """Return a new trial if the sampler proposes `values` again, which restores its state."""
        if not self._may_replay:
            return None
        trial = self._study.ask()
        replayed = {name: self.mapper.suggest_value(trial, name, domains[name]) for name in values}
        if replayed == values:
            return trial
        self._may_replay = False  # It has no seed, or results arrived in another order.
        self._study.tell(trial, state=self._failed_state)
        return None


def _move_midpoint(coordinate: float, old_midpoint: float, new_midpoint: float) -> float:
    """Map [0, 1] to itself in two linear pieces, so that `old_midpoint` becomes `new_midpoint`."""
    if old_midpoint == new_midpoint:
        return coordinate
    if coordinate <= old_midpoint:
        return new_midpoint * coordinate / old_midpoint
    return 1 - (1 - new_midpoint) * (1 - coordinate) / (1 - old_midpoint)


def _find_generators(component: Any) -> list[Any]:
    """Return the `RandomState` objects in a seeded sampler; Optuna has no call that seeds them."""
    from numpy.random import RandomState

    if isinstance(component, RandomState):
        return [component]
    generators = []
    if type(component).__module__.startswith("optuna.samplers."):
        for attribute in getattr(component, "__dict__", {}).values():
            generators += _find_generators(attribute)
    return generators
