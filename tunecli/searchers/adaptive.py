"""The base class of the searchers whose points depend on results."""

import math
import random
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, islice, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from tunecli.model.errors import TuneError
from tunecli.model.events import Created, TrialEvent
from tunecli.model.objectives import Objective
from tunecli.model.plan import Plan
from tunecli.model.seeds import derive
from tunecli.model.trial import Point
from tunecli.searchers.base import NoPoint, Searcher, Suggestion
from tunecli.searchers.encoding import (
    CoordinateSampler,
    UnitCoordinates,
    decode_coordinate,
    is_unordered,
)
from tunecli.searchers.evaluated_points import EvaluatedPoint, TrialScores
from tunecli.searchers.initial_points import locate_point
from tunecli.searchers.random_search import RandomSearch
from tunecli.searchers.untried_configs import iterate_all_points, iterate_neighbours
from tunecli.searchers.warm_start import EarlierRun, ObservationGroup, build_observation_groups
from tunecli.spec.domains import Domain
from tunecli.spec.search_space import GridCombination, SearchSpace

if TYPE_CHECKING:
    from tunecli.searchers.priors import WarmStartPrior

MAX_GRID_COMBINATIONS = 10_000
#: With `warm_start`, this fraction of the startup configs come from the earlier runs, and at least
#: this many. The others guard against an earlier run that is misleading.
_WARM_STARTUP_FRACTION = 0.35
_MIN_WARM_STARTUP_COUNT = 3
#: Otherwise, this fraction are neighbours of `points_to_evaluate`, at this step size.
_NEIGHBOUR_STARTUP_FRACTION = 0.3
_NEIGHBOUR_STEP_SIZE = 0.12
#: The number of groups of earlier trials that are modelled. The largest are kept.
_MAX_WARM_START_GROUPS = 8


class TrialRecord(NamedTuple):
    """A trial's point, and the trial's entry in that point's `trial_scores`."""

    evaluated_point: EvaluatedPoint
    trial_scores: TrialScores


class PendingSample(NamedTuple):
    """A grid combination that needs more points, and its next sample index."""

    combination: GridCombination
    sample: int


class AdaptiveSearch(Searcher):
    """Runs `points_to_evaluate`, then calls `propose` for each grid combination in turn.

    In between come a few configs that `warm_start` or `points_to_evaluate` make promising.

    Args:
        points_to_evaluate: Configs to run first. Keys that they omit are sampled at random.
        metric: The metric or metrics, if the spec has none, as in Ray.
        mode: "max" or "min" for each metric, if the spec has none.
    """

    #: How many points of a combination depend on no result, and the option that sets that number.
    startup_samples: tuple[int, str | None] = (0, None)

    def __init__(
        self,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        metric: str | list[str] | None = None,
        mode: str | list[str] | None = None,
    ) -> None:
        self.points_to_evaluate = list(points_to_evaluate or ())
        self.metric = metric
        self.mode = mode

    def begin(self, space: SearchSpace, plan: Plan) -> None:
        self.space = space
        self.plan = plan
        self._validate_objectives(plan.objectives)
        if space.combination_count > MAX_GRID_COMBINATIONS:
            raise TuneError(
                "this search_alg searches each grid combination, and accepts at most "
                f"{MAX_GRID_COMBINATIONS:,} of them, not {space.combination_count:,}. "
                "Use choice instead of grid_search"
            )
        #: By combination key, as are `tried` and `next_sample_indices`.
        self.combinations = {
            combination.key: combination for combination in space.iterate_combinations()
        }
        self.tried: dict[str, list[EvaluatedPoint]] = {key: [] for key in self.combinations}
        self.next_sample_indices = dict.fromkeys(self.combinations, len(self.points_to_evaluate))
        self.records_by_trial: dict[int, TrialRecord] = {}
        #: By name, the domain of each operator that has been sampled.
        self.domains: dict[str, Domain] = {}
        self._points_by_key: dict[str, EvaluatedPoint] = {}
        self._config_identities: set[tuple[str, str]] = set()
        self._initial_point_searcher = RandomSearch(self.points_to_evaluate)
        self._initial_point_searcher.begin(space, replace(plan, num_samples=0))
        self._warm_start_groups: list[ObservationGroup] = []
        #: By index in `_warm_start_groups`. Each is fitted on first use.
        self._warm_start_priors: dict[int, WarmStartPrior] = {}
        #: The keys of the grid combinations in which every config has been tried.
        self._fully_tried_combinations: set[str] = set()

    def learn_from(self, runs: Sequence[EarlierRun]) -> None:
        combinations = list(self.combinations.values())
        for run in runs:
            self._warm_start_groups += build_observation_groups(
                run, self.space, combinations, self.plan, self.domains
            )
        if not self._warm_start_groups:
            raise TuneError(
                "no trial of warm_start has both a score and a config with the searched keys"
            )
        self._warm_start_groups.sort(key=lambda group: len(group.observations), reverse=True)

    def get_sample_count(self) -> int | None:
        """Return the number of points for each grid combination, or None for no limit."""
        return self.plan.num_samples

    def propose(self, cell: GridCombination, sample: int) -> Point | None:
        """Return a grid combination's next point, or None to wait for its running trials.

        Create the point with `point_at`, `build_point` or `copy_point`.

        Args:
            cell: The grid combination. Its earlier points are `self.tried[cell.key]`.
            sample: The new point's sample index within `cell`.
        """
        raise NotImplementedError

    def planned(self) -> int | None:
        sample_count = self.get_sample_count()
        initial_point_count = self._initial_point_searcher.planned()
        if sample_count is None or initial_point_count is None:
            return None
        proposed_count = max(0, sample_count - len(self.points_to_evaluate))
        return initial_point_count + proposed_count * len(self.combinations)

    def get_ignored_option_warnings(self) -> list[str]:
        sample_count = self.get_sample_count()
        startup_count, option_name = self.startup_samples
        if sample_count is None or not 0 < sample_count <= startup_count:
            return []
        warning = (
            f"this search_alg learns from results only after its first {startup_count} configs, "
            f"and gets {sample_count}. Raise num_samples"
        )
        if option_name:
            warning += f", or set a lower {option_name}"
        return [warning]

    def observe(self, event: TrialEvent) -> None:
        if not isinstance(event, Created):
            self.records_by_trial[event.trial].trial_scores.on_event(event, self.plan)
            return
        self._initial_point_searcher.observe(event)
        evaluated_point = self._points_by_key.get(event.point.key)
        if evaluated_point is None:
            evaluated_point = self._register_point(event.point)
        trial_scores = TrialScores([None] * len(self.plan.objectives))
        evaluated_point.trial_scores.append(trial_scores)
        self.records_by_trial[event.trial] = TrialRecord(evaluated_point, trial_scores)

    def suggest(self) -> Suggestion:
        initial_point = self.get_next_initial_point()
        if initial_point:
            return initial_point
        pending_samples = self.get_pending_samples()
        if not pending_samples:
            return NoPoint.EXHAUSTED
        for combination, sample in pending_samples:
            point = self.propose_prior_point(combination, sample)
            if point is None:
                point = self.propose(combination, sample)
            if point:
                return point
        return NoPoint.WAIT

    def get_next_initial_point(self) -> Point | None:
        """Return the next point of `points_to_evaluate`, or None after the last."""
        point = self._initial_point_searcher.suggest()
        if not isinstance(point, Point):
            return None
        combination, coordinates = locate_point(point, self.space, list(self.combinations.values()))
        sample = int(point.key.partition(":")[0])
        return replace(point, memo=build_point_memo(combination.key, sample, coordinates))

    def get_warm_start_priors(self, combination_key: str | None) -> list[WarmStartPrior]:
        """Return the models of the earlier runs for `combination_key`, or with None for any.

        A combination that no earlier run has learns from all of them. With None, the groups of
        this searcher's own combinations are preferred in the same way.
        """
        groups = self._warm_start_groups
        if not groups:
            return []
        from tunecli.searchers.priors import WarmStartPrior

        indices = [
            index
            for index, group in enumerate(groups)
            if group.combination_key is not None
            and combination_key in (None, group.combination_key)
        ]
        priors = []
        for index in (indices or range(len(groups)))[:_MAX_WARM_START_GROUPS]:
            if index not in self._warm_start_priors:
                observations = groups[index].observations
                self._warm_start_priors[index] = WarmStartPrior(observations, self.domains)
            priors.append(self._warm_start_priors[index])
        return priors

    def get_initial_coordinates(self, combination_key: str) -> list[UnitCoordinates]:
        """Return the coordinates of the `points_to_evaluate` in `combination_key` so far."""
        initial_count = len(self.points_to_evaluate)
        points = takewhile(lambda point: point.sample < initial_count, self.tried[combination_key])
        return [point.shares for point in points if point.shares and not point.point.is_added]

    def count_prior_points(self) -> int:
        """Return how many points of each combination come from `propose_prior_point`."""
        startup_count, _ = self.startup_samples
        if self._warm_start_groups:
            return max(_MIN_WARM_STARTUP_COUNT, math.ceil(startup_count * _WARM_STARTUP_FRACTION))
        if self.points_to_evaluate:
            remaining_count = max(0, startup_count - len(self.points_to_evaluate))
            return math.floor(remaining_count * _NEIGHBOUR_STARTUP_FRACTION)
        return 0

    def propose_prior_point(self, combination: GridCombination, sample: int) -> Point | None:
        """Return a new config that the earlier runs or `points_to_evaluate` make promising.

        The result is None unless `sample` is one of the first in `combination`.
        """
        prior_index = sample - len(self.points_to_evaluate)
        if prior_index >= self.count_prior_points():
            return None
        rng = self.rng(combination, sample, "prior")
        candidates: Iterable[UnitCoordinates] = []
        priors = self.get_warm_start_priors(combination.key)
        defaults = self.get_initial_coordinates(combination.key)
        if priors:
            tried = [point.shares for point in self.tried[combination.key] if point.shares]
            candidates = priors[prior_index % len(priors)].generate_candidates(
                tried,
                lambda shares: self.point_at(combination, sample, shares, rng).memo["shares"],
                rng.getrandbits(64),
            )
        elif defaults:
            candidates = [self._perturb_coordinates(defaults[prior_index % len(defaults)], rng)]
        points = (self.point_at(combination, sample, shares, rng) for shares in candidates)
        return next(filter(self.is_new_config, points), None)

    def _perturb_coordinates(
        self, original: UnitCoordinates, rng: random.Random
    ) -> UnitCoordinates:
        coordinates = dict(original)
        for name, coordinate in original.items():
            if not is_unordered(self.domains[name]):
                coordinates[name] = min(max(rng.gauss(coordinate, _NEIGHBOUR_STEP_SIZE), 0), 1)
        return coordinates

    def find_untried_point(
        self, combination: GridCombination, sample: int, near: UnitCoordinates
    ) -> Point | None:
        """Return a new config, similar to `near` if possible, or None if all have been tried.

        The point is sample `sample` of `combination`.
        """
        if combination.key in self._fully_tried_combinations:
            return None
        rng = self.rng(combination, sample, "untried")
        neighbours = (
            self.point_at(combination, sample, coordinates, rng)
            for coordinates in iterate_neighbours(near, rng)
        )
        all_points = iterate_all_points(partial(self.build_point, combination, sample))
        # Several values can give one config, so the scan is bounded by more than the tried count.
        scan_limit = 10 * len(self.tried[combination.key]) + 1000
        candidates = chain(neighbours, islice(all_points, scan_limit))
        point = next(filter(self.is_new_config, candidates), None)
        if point is None:
            self._fully_tried_combinations.add(combination.key)
        return point

    def get_pending_samples(self) -> list[PendingSample]:
        """Return the grid combinations that need more points, lowest sample index first."""
        sample_count = self.get_sample_count()
        pending_samples = [
            PendingSample(self.combinations[key], sample)
            for key, sample in self.next_sample_indices.items()
            if sample_count is None or sample < sample_count
        ]
        return sorted(pending_samples, key=lambda pending: pending.sample)

    def rng(self, cell: GridCombination, sample: int, purpose: str) -> random.Random:
        """Return a random generator that depends only on the experiment's seed and the arguments.

        Args:
            cell: The grid combination.
            sample: The sample index.
            purpose: Any text, which distinguishes several generators for one point.
        """
        return random.Random(derive(self.plan.seed, purpose, cell.key, sample))

    def build_point(
        self, combination: GridCombination, sample: int, sample_coordinate: CoordinateSampler
    ) -> Point:
        """Return point `sample` of `combination`, calling `sample_coordinate` for each operator."""
        coordinates: UnitCoordinates = {}

        def draw_value(name: str, domain: Domain) -> Any:
            self.domains[name] = domain
            coordinates[name] = float(sample_coordinate(name, domain))
            return decode_coordinate(domain, coordinates[name])

        key = f"{sample}:{combination.key}"
        rng = self.rng(combination, sample, "eval")
        point = self.space.resolve_point(combination, key, draw_value, rng)
        return replace(point, memo=build_point_memo(combination.key, sample, coordinates))

    def point_at(
        self, cell: GridCombination, sample: int, shares: UnitCoordinates, rng: random.Random
    ) -> Point:
        """Return the point at the given unit coordinates.

        Args:
            cell: The grid combination.
            sample: The sample index.
            shares: Coordinates from 0 to 1, by operator name.
            rng: The generator for the coordinates that `shares` omits.
        """

        def sample_coordinate(name: str, _: Domain) -> float:
            if name in shares:
                return shares[name]
            return rng.random()

        return self.build_point(cell, sample, sample_coordinate)

    def copy_point(self, original: EvaluatedPoint, sample: int) -> Point:
        """Return a point with the config of `original`, as sample `sample` of its combination."""
        memo = build_point_memo(original.cell, sample, original.shares)
        return replace(original.point, key=f"{sample}:{original.cell}", memo=memo)

    def is_new_config(self, point: Point) -> bool:
        """Return whether no trial of the same grid combination has had the config of `point`."""
        return get_config_identity(point) not in self._config_identities

    def _register_point(self, point: Point) -> EvaluatedPoint:
        combination_key = point.memo["cell"]
        sample = point.memo["sample"]
        coordinates = point.memo["shares"]
        evaluated_point = EvaluatedPoint(
            point, combination_key, sample, coordinates, self.plan.repeats
        )
        evaluated_point.constraint_count = len(self.plan.constraints)
        self._points_by_key[point.key] = evaluated_point
        if point.is_added:  # Its sample index is the lowest so far, and `tried` stays sorted.
            self.tried[combination_key].insert(0, evaluated_point)
        else:
            self.tried[combination_key].append(evaluated_point)
        self._config_identities.add(get_config_identity(point))
        next_sample = self.next_sample_indices[combination_key]
        self.next_sample_indices[combination_key] = max(next_sample, sample + 1)
        if coordinates and not coordinates.keys() <= self.domains.keys():
            # It was sampled before a resume. Resolving it again adds its domains to `domains`.
            self.point_at(self.combinations[combination_key], sample, coordinates, random.Random(0))
        return evaluated_point

    def _validate_objectives(self, objectives: Sequence[Objective]) -> None:
        if not objectives:
            raise TuneError("this search_alg learns from results: give the spec a metric and mode")
        for option_name in ("metric", "mode"):
            option_value = getattr(self, option_name)
            spec_values = [getattr(objective, option_name) for objective in objectives]
            if option_value is not None and spec_values not in (option_value, [option_value]):
                raise TuneError(
                    f"the searcher's {option_name} {option_value!r} is not the spec's "
                    f"({', '.join(spec_values)}). Set it only once"
                )


def build_point_memo(
    combination_key: str, sample: int, coordinates: UnitCoordinates | None
) -> dict[str, Any]:
    """Return the memo from which `AdaptiveSearch.observe` rebuilds an `EvaluatedPoint`."""
    return {"cell": combination_key, "sample": sample, "shares": coordinates}


def get_config_identity(point: Point) -> tuple[str, str]:
    """Return a key that is equal for `point` and any other point with the same config."""
    return point.memo["cell"], repr(point.varied)
