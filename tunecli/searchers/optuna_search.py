"""`tpe`, `cmaes`, `nsga2` and users' Optuna samplers."""

import logging
import warnings
from collections import deque
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from typing import Any

from msgspec.structs import replace

from tunecli.model.errors import TuneError, import_extra
from tunecli.model.events import Created, Failed, Finished, TrialEvent
from tunecli.model.plan import Plan
from tunecli.model.seeds import derive
from tunecli.model.trial import Point
from tunecli.plugins import validate_boolean, validate_integer, validate_number
from tunecli.searchers.adaptive import AdaptiveSearch, build_point_memo
from tunecli.searchers.base import NoPoint, Suggestion
from tunecli.searchers.encoding import UnitCoordinates
from tunecli.searchers.evaluated_points import EvaluatedPoint
from tunecli.searchers.observations import MAX_OBSERVATIONS, subsample_observations
from tunecli.searchers.optuna_parameters import to_unit_coordinate
from tunecli.searchers.optuna_study import Study, UserSamplerStudy
from tunecli.spec.domains import Domain
from tunecli.spec.search_space import GridCombination, SearchSpace

_logger = logging.getLogger(__name__)

_STORAGE_HINT = "the experiment directory stores the history, and a resume continues from it"
#: The options of Ray's `OptunaSearch` that are rejected, each with a hint.
_UNSUPPORTED_RAY_OPTIONS = {
    "space": "put the space in param_space, with conditional values in a choice of mappings",
    "storage": _STORAGE_HINT,
    "study_name": _STORAGE_HINT,
    "evaluated_rewards": "points_to_evaluate are run, and the sampler receives their results",
}
_TPE_STARTUP_TRIALS = 10
#: TPE puts at most this many trials in its group of good ones.
_TPE_MAX_GOOD_TRIALS = 25
#: `tpe` subsamples a study that has more ended points than this.
_MAX_STUDY_SIZE = 400
#: CMA-ES's default generation size in one dimension.
_MIN_DEFAULT_POPSIZE = 4

_validate_probability = partial(validate_number, minimum=0, maximum=1)
_OPTION_VALIDATORS: dict[str, Callable[[str, Any], object]] = {
    "n_startup_trials": partial(validate_integer, minimum=0),
    "n_ei_candidates": validate_integer,
    "multivariate": validate_boolean,
    "popsize": partial(validate_integer, minimum=2),
    "sigma0": partial(validate_number, greater_than=0),
    "population_size": partial(validate_integer, minimum=2),
    "mutation_prob": _validate_probability,
    "crossover_prob": _validate_probability,
    "swapping_prob": _validate_probability,
}


class OptunaSearch(AdaptiveSearch):
    """Runs one Optuna study for each grid combination.

    Args:
        sampler: An Optuna sampler, which is copied for each study and sees the real ranges and
            options. The default is TPE, which like the subclasses' samplers sees unit coordinates.
        seed: The seed of the default sampler, instead of the experiment's.
        **common: The options of `AdaptiveSearch`.
    """

    _required_libraries: tuple[str, ...] = ("optuna",)
    #: Whether a config that has been tried is replaced with a similar one that has not.
    _avoids_repeats = True

    def __init__(self, *, sampler: Any = None, seed: int | None = None, **common: Any) -> None:
        for option_name, hint in _UNSUPPORTED_RAY_OPTIONS.items():
            if common.pop(option_name, None) is not None:
                raise TuneError(f"OptunaSearch does not take {option_name}: {hint}")
        super().__init__(**common)
        self._user_sampler = sampler
        self._seed = seed
        self._sampler_options: dict[str, Any] = {}
        if sampler is None:
            self.startup_samples = (_TPE_STARTUP_TRIALS, None)

    def begin(self, space: SearchSpace, plan: Plan) -> None:
        for library in self._required_libraries:
            if find_spec(library) is None:
                import_extra(library, "search", "this search_alg")
        super().begin(space, plan)
        #: By combination key.
        self._studies: dict[str, Study] = {}
        #: By combination key, the points to pass to `Study.sync_point`: once for each start or end.
        self._sync_queues: dict[str, deque[EvaluatedPoint]] = {
            key: deque() for key in self.combinations
        }

    def get_ignored_option_warnings(self) -> list[str]:
        messages = super().get_ignored_option_warnings()
        if self._user_sampler is not None and self._seed is not None:
            messages.append(
                "OptunaSearch: seed has no effect if sampler is set. Pass it to the sampler"
            )
        return messages

    def observe(self, event: TrialEvent) -> None:
        super().observe(event)
        point = self.records_by_trial[event.trial].evaluated_point
        is_new_point = isinstance(event, Created) and len(point.trial_scores) == 1
        if is_new_point or (isinstance(event, Finished | Failed) and point.ended):
            self._sync_queues[point.cell].append(point)

    def suggest(self) -> Suggestion:
        suggestion = super().suggest()
        if suggestion is NoPoint.WAIT:
            # `propose` returns None only for a combination whose sampler has stopped its study.
            return NoPoint.EXHAUSTED
        return suggestion

    def propose(self, cell: GridCombination, sample: int) -> Point | None:
        if cell.key not in self._studies:
            self._studies[cell.key] = self._create_study(cell)
        study = self._studies[cell.key]
        sync_queue = self._sync_queues[cell.key]
        while sync_queue:
            study.sync_point(sync_queue.popleft(), self.domains)
        if isinstance(study, UserSamplerStudy):
            return self._propose_real_values(study, cell, sample)
        # Seeded for each point, so that it depends on the history and not on when a resume was.
        root_seed = self.plan.seed if self._seed is None else self._seed
        study.seed_sampler(derive(root_seed, cell.key, sample))
        trial = study.create_trial(sample)
        point = self.build_point(cell, sample, partial(study.suggest_coordinate, trial))
        if self._avoids_repeats and not self.is_new_config(point):
            untried_point = self.find_untried_point(cell, sample, point.memo["shares"])
            if untried_point is not None:
                study.discard_trial(sample)
                return untried_point
        return point

    def _create_study(self, combination: GridCombination) -> Study:
        optuna = _import_optuna()
        objective_count = len(self.plan.objectives)
        if self._user_sampler is not None:
            sampler = deepcopy(self._user_sampler)
            initial_count = len(self.points_to_evaluate) + self.count_prior_points()
            return UserSamplerStudy(optuna, sampler, objective_count, initial_count)
        sampler = self._create_sampler(optuna.samplers, seed=0)
        return Study(optuna, sampler, objective_count, self._get_centre(combination))

    def _get_centre(self, combination: GridCombination) -> UnitCoordinates:
        """Return the coordinates that the sampler sees as the centre of `combination`."""
        return {}

    def _propose_real_values(
        self, study: UserSamplerStudy, combination: GridCombination, sample: int
    ) -> Point | None:
        if study.is_stopped:
            return None
        trial = study.create_trial(sample)
        values: dict[str, Any] = {}

        def draw_value(name: str, domain: Domain) -> Any:
            self.domains[name] = domain
            values[name] = study.mapper.suggest_value(trial, name, domain)
            return values[name]

        key = f"{sample}:{combination.key}"
        rng = self.rng(combination, sample, "eval")
        point = self.space.resolve_point(combination, key, draw_value, rng)
        coordinates = {
            name: to_unit_coordinate(self.domains[name], value) for name, value in values.items()
        }
        memo = build_point_memo(combination.key, sample, coordinates)
        return replace(point, memo=memo | {"values": values})

    def _create_sampler(self, samplers: Any, seed: int) -> Any:
        """Return the built-in sampler. `samplers` is the module `optuna.samplers`."""
        return samplers.TPESampler(seed=seed, constant_liar=True, **self._sampler_options)

    def _set_sampler_options(self, **options: Any) -> None:
        """Validate and store `options`. None selects Optuna's default."""
        for name, value in options.items():
            if value is not None:
                self._sampler_options[name] = _OPTION_VALIDATORS[name](name, value)


class TPESearch(OptunaSearch):
    """Searches with Optuna's tree-structured Parzen estimator, and subsamples a long history.

    Args:
        n_startup_trials: The number of random configs before the model is used.
        n_ei_candidates: The number of candidates that are compared for each suggestion.
        multivariate: Whether to model the parameters jointly. The default is Optuna's.
        **common: `seed`, and the options of `AdaptiveSearch`.
    """

    def __init__(
        self,
        *,
        n_startup_trials: int = _TPE_STARTUP_TRIALS,
        n_ei_candidates: int = 24,
        multivariate: bool | None = None,
        **common: Any,
    ) -> None:
        super().__init__(sampler=None, **common)
        self._set_sampler_options(
            n_startup_trials=n_startup_trials,
            n_ei_candidates=n_ei_candidates,
            multivariate=multivariate,
        )
        self.startup_samples = (n_startup_trials, "n_startup_trials")

    def observe(self, event: TrialEvent) -> None:
        super().observe(event)
        startup_count, _ = self.startup_samples
        # With several objectives, subsampling gives a worse Pareto front.
        may_subsample = len(self.plan.objectives) == 1 and startup_count <= MAX_OBSERVATIONS
        # Here and not in `propose`, so that the replay of a resume discards the same points.
        if may_subsample and isinstance(event, Finished | Failed):
            self._limit_study_size(self.records_by_trial[event.trial].evaluated_point.cell)

    def _limit_study_size(self, combination_key: str) -> None:
        """Replace a long study with a subsample, since TPE reads all of it for each point."""
        points: dict[EvaluatedPoint, None] = {}  # An ordered set.
        if combination_key in self._studies:
            points = dict.fromkeys(self._studies[combination_key].known_points.values())
        points |= dict.fromkeys(self._sync_queues[combination_key])
        if len(points) <= _MAX_STUDY_SIZE:
            return
        ended_points = [point for point in points if point.ended and point.shares is not None]
        if len(ended_points) <= _MAX_STUDY_SIZE:
            return
        kept = set(subsample_observations(ended_points, _get_first_score, _TPE_MAX_GOOD_TRIALS))
        _logger.debug("tpe keeps %d of %d ended points", len(kept), len(ended_points))
        self._studies.pop(combination_key, None)
        sync_queue = self._sync_queues[combination_key]
        sync_queue.clear()
        for point in points:
            if point in kept or not point.ended:
                sync_queue.extend([point, point])  # For its start and for its end.


class CmaEsSearch(OptunaSearch):
    """Searches with Optuna's CMA-ES. Unordered choices and conditional values are sampled by TPE.

    Args:
        n_startup_trials: The number of random configs before the first generation.
        popsize: The size of a generation. The default is 4 + 3 ln(parameter count).
        sigma0: The initial step size, as a fraction of each range. The default is 1/6.
        **common: `seed`, and the options of `AdaptiveSearch`.
    """

    _required_libraries = ("optuna", "cmaes")
    _avoids_repeats = False  # A generation needs the results of the points that it sampled.

    def __init__(
        self,
        *,
        n_startup_trials: int = 1,
        popsize: int | None = None,
        sigma0: float | None = None,
        **common: Any,
    ) -> None:
        super().__init__(sampler=None, **common)
        self._set_sampler_options(n_startup_trials=n_startup_trials, popsize=popsize, sigma0=sigma0)
        self.startup_samples = (n_startup_trials + (popsize or _MIN_DEFAULT_POPSIZE), "popsize")

    def begin(self, space: SearchSpace, plan: Plan) -> None:
        if len(plan.objectives) > 1:
            raise TuneError("cmaes supports one metric. For several, use nsga2, tpe or gp")
        super().begin(space, plan)

    def count_prior_points(self) -> int:
        # CMA-ES learns only from its own samples. One point is enough to place its initial mean.
        return int(bool(self.plan.warm_start))

    def _get_centre(self, combination: GridCombination) -> UnitCoordinates:
        """CMA-ES starts at the centre, so that is moved to the first config that the user gave."""
        if self.points_to_evaluate or self.count_prior_points():
            for point in self.tried[combination.key]:
                if point.sample == 0:
                    return point.shares or {}
        return {}

    def _create_sampler(self, samplers: Any, seed: int) -> Any:
        return samplers.CmaEsSampler(
            seed=seed,
            independent_sampler=samplers.TPESampler(seed=seed, constant_liar=True),
            warn_independent_sampling=False,
            **self._sampler_options,
        )


class NSGA2Search(OptunaSearch):
    """Searches with Optuna's NSGA-II, a genetic algorithm for several objectives.

    Args:
        population_size: The size of a generation.
        mutation_prob: The probability that a value is resampled. The default is 1 / parameters.
        crossover_prob: The probability that a child has two parents.
        swapping_prob: The probability that a value comes from the second parent.
        **common: `seed`, and the options of `AdaptiveSearch`.
    """

    _avoids_repeats = False  # A generation needs the results of the points that it sampled.

    def __init__(
        self,
        *,
        population_size: int = 50,
        mutation_prob: float | None = None,
        crossover_prob: float = 0.9,
        swapping_prob: float = 0.5,
        **common: Any,
    ) -> None:
        super().__init__(sampler=None, **common)
        self._set_sampler_options(
            population_size=population_size,
            mutation_prob=mutation_prob,
            crossover_prob=crossover_prob,
            swapping_prob=swapping_prob,
        )
        self.startup_samples = (population_size, "population_size")

    def _create_sampler(self, samplers: Any, seed: int) -> Any:
        return samplers.NSGAIISampler(seed=seed, **self._sampler_options)


def _get_first_score(point: EvaluatedPoint) -> float | None:
    scores = point.scores()
    if scores is None:
        return None
    return scores[0]


def _import_optuna() -> Any:
    optuna = import_extra("optuna", "search", "this search_alg")
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
    return optuna
