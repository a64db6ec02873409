"""`genetic`: each generation is bred from the best configs of the previous one."""

import math
import random
from bisect import bisect_left
from operator import attrgetter
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.model.plan import Plan
from tunecli.model.trial import Point
from tunecli.plugins import validate_integer, validate_number
from tunecli.searchers.adaptive import AdaptiveSearch
from tunecli.searchers.encoding import UnitCoordinates
from tunecli.searchers.evaluated_points import EvaluatedPoint
from tunecli.spec.search_space import GridCombination, SearchSpace

_DEFAULT_GENERATION_COUNT = 2
_MIN_GENERATION_SIZE = 3
_MIN_PARENT_COUNT = 2
#: A child that duplicates an earlier config is bred again, with at most this many attempts.
_MAX_BREEDING_ATTEMPTS = 10


class GeneticSearch(AdaptiveSearch):
    """Treats each searched value as a gene, and a config's best reported value as its fitness.

    Args:
        max_generation: The number of generations. The default is 2, or as many as an explicit
            `num_samples` allows.
        population_size: The size of the first generation.
        population_decay: Each generation's size as a fraction of the previous one, down to 3.
        keep_top_ratio: The fraction of configs, at least 2, that run again and are the parents.
        selection_bound: The probability that a child is one parent with one gene of the other.
        crossover_bound: The probability of a one-point crossover. Other children are mutations.
        reward_attr: The same as `metric` with mode "max".
        **common: The options of `AdaptiveSearch`.
    """

    def __init__(
        self,
        *,
        max_generation: int | None = None,
        population_size: int = 10,
        population_decay: float = 0.95,
        keep_top_ratio: float = 0.2,
        selection_bound: float = 0.4,
        crossover_bound: float = 0.4,
        reward_attr: str | None = None,
        **common: Any,
    ) -> None:
        common.setdefault("metric", reward_attr)
        super().__init__(**common)
        self.reward_attr = reward_attr
        if max_generation is not None:
            max_generation = validate_integer("max_generation", max_generation)
        self._max_generation = max_generation
        self._population_size = validate_integer("population_size", population_size, minimum=2)
        self.startup_samples = (self._population_size, "population_size")
        self._population_decay = validate_number(
            "population_decay", population_decay, greater_than=0, maximum=1
        )
        self._keep_top_ratio = validate_number(
            "keep_top_ratio", keep_top_ratio, minimum=0, maximum=1
        )
        self._selection_bound = validate_number(
            "selection_bound", selection_bound, minimum=0, maximum=1
        )
        self._crossover_bound = validate_number(
            "crossover_bound", crossover_bound, minimum=0, maximum=1
        )
        if self._selection_bound + self._crossover_bound > 1 + 1e-9:
            raise TuneError(
                "selection_bound and crossover_bound are probabilities that may add up to 1 at "
                f"most, not {self._selection_bound:g} + {self._crossover_bound:g}"
            )

    def begin(self, space: SearchSpace, plan: Plan) -> None:
        super().begin(space, plan)
        if len(plan.objectives) > 1:
            raise TuneError("genetic supports one metric. For several, use nsga2, tpe or gp")
        limits = []
        if plan.has_explicit_num_samples and plan.num_samples is not None:
            limits.append(plan.num_samples)
        if self._max_generation or not plan.has_explicit_num_samples:
            limits.append(self._count_samples(self._max_generation or _DEFAULT_GENERATION_COUNT))
        self._sample_count = min(limits, default=None)

    def get_ignored_option_warnings(self) -> list[str]:
        warnings = super().get_ignored_option_warnings()
        [objective] = self.plan.objectives
        if self.reward_attr and (objective.metric, objective.mode) != (self.reward_attr, "max"):
            warnings.append(
                "reward_attr has no effect: "
                f"the objective is the {objective.mode} of {objective.metric!r}"
            )
        return warnings

    def get_sample_count(self) -> int | None:
        return self._sample_count

    def propose(self, cell: GridCombination, sample: int) -> Point | None:
        previous_samples, current_samples = self._get_generation_ranges(sample)
        points = self.tried[cell.key]  # Sorted by sample index.
        start = bisect_left(points, previous_samples.start, key=attrgetter("sample"))
        stop = bisect_left(points, previous_samples.stop, key=attrgetter("sample"))
        previous_generation = points[start:stop]
        if not all(point.ended for point in previous_generation):
            return None
        parents = self._select_parents(previous_generation, len(current_samples))
        index_in_generation = sample - current_samples.start
        if index_in_generation < len(parents):
            return self.copy_point(parents[index_in_generation], sample)
        rng = self.rng(cell, sample, "genetic")
        for _ in range(_MAX_BREEDING_ATTEMPTS):
            child = self.point_at(cell, sample, self._breed_child(parents, rng), rng)
            if self.is_new_config(child):
                break
        return child

    def _select_parents(
        self, candidates: list[EvaluatedPoint], generation_size: int
    ) -> list[EvaluatedPoint]:
        """Return the fittest of `candidates`, best first, for a generation of `generation_size`."""
        fitness = {}
        for point in candidates:
            best_score = point.get_best_score()
            if best_score is not None:
                fitness[point] = best_score
        kept_count = math.floor(generation_size * self._keep_top_ratio + 1e-9)
        ranking = sorted(fitness, key=fitness.__getitem__, reverse=True)
        return ranking[: max(_MIN_PARENT_COUNT, kept_count)]

    def _breed_child(self, parents: list[EvaluatedPoint], rng: random.Random) -> UnitCoordinates:
        """Return the genes that a child inherits. The caller resamples the omitted ones."""
        if not parents:
            return {}
        first, second = (parent.shares or {} for parent in rng.choices(parents, k=2))
        genes = sorted(first | second)
        random_value = rng.random()
        if not genes:
            return {}
        if random_value < self._selection_bound:
            second_genes = [rng.choice(genes)]
        elif random_value < self._selection_bound + self._crossover_bound:
            crossover_index = int(len(genes) * rng.uniform(0.3, 0.7)) + 1
            second_genes = genes[crossover_index:]
        else:
            mutation_count = min(len(first), max(1, len(first) // 10))
            mutated_genes = rng.sample(sorted(first), mutation_count)
            return {gene: first[gene] for gene in first if gene not in mutated_genes}
        # Genes that only `second` has are kept, since a choice inherited from it needs the values
        # on its branch.
        return second | first | {gene: second[gene] for gene in second_genes if gene in second}

    def _get_next_size(self, size: int) -> int:
        return max(_MIN_GENERATION_SIZE, math.floor(size * self._population_decay + 1e-9))

    def _count_samples(self, generation_count: int) -> int:
        sample_count = 0
        size = self._population_size
        while generation_count and self._get_next_size(size) != size:
            sample_count += size
            size = self._get_next_size(size)
            generation_count -= 1
        return sample_count + size * generation_count

    def _get_generation_ranges(self, sample: int) -> tuple[range, range]:
        """Return the sample indices of the previous generation and of the one with `sample`."""
        previous = range(0)
        current = range(self._population_size)
        while sample not in current:
            size = len(current)
            if len(previous) == size:  # The size is constant from here on.
                start = sample - (sample - current.start) % size
                return range(start - size, start), range(start, start + size)
            previous = current
            current = range(previous.stop, previous.stop + self._get_next_size(size))
        return previous, current
