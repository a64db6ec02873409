"""`qmc`: quasi-Monte Carlo points, which cover the space more evenly than random ones."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.model.seeds import derive
from tunecli.model.trial import Point
from tunecli.plugins import validate_boolean
from tunecli.searchers.encoding import decode_coordinate
from tunecli.searchers.random_search import RandomSearch
from tunecli.spec.domains import Domain

#: Operators beyond this many are drawn at random, since a sequence has no advantage there.
_MAX_DIMENSIONS = 100


class QMCSearch(RandomSearch):
    """Samples every grid combination with the same low-discrepancy sequence.

    Args:
        points_to_evaluate: As for `RandomSearch`.
        qmc_type: "sobol" or "halton".
        scramble: Whether to randomise the sequence with the experiment's seed.
    """

    def __init__(
        self,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        qmc_type: str = "sobol",
        scramble: bool = True,
    ) -> None:
        super().__init__(points_to_evaluate)
        if qmc_type not in ("sobol", "halton"):
            raise TuneError(f"qmc_type must be sobol or halton, not {qmc_type!r}")
        self._qmc_type = qmc_type
        self._scramble = validate_boolean("scramble", scramble)

    def generate_points(self) -> Iterator[Point]:
        from scipy.stats import qmc

        seed = self._plan.seed
        for sample, initial_space in enumerate(self._initial_spaces):
            yield from initial_space.iterate_points(seed, sample)
        engine_class = qmc.Sobol if self._qmc_type == "sobol" else qmc.Halton
        sequence = engine_class(_MAX_DIMENSIONS, scramble=self._scramble, seed=derive(seed, "qmc"))
        dimensions_by_combination: dict[str, dict[str, int]] = {}
        samples: Iterable[int] = count(len(self._initial_spaces))
        if self._plan.num_samples is not None:
            samples = range(len(self._initial_spaces), self._plan.num_samples)
        for sample in samples:
            coordinates = sequence.random(1)[0].tolist()
            for combination in self._space.iterate_combinations():
                rng = random.Random(derive(seed, "qmc", sample, combination.task_free_key))
                dimensions = dimensions_by_combination.setdefault(combination.key, {})
                draw_value = partial(_draw_value, coordinates, dimensions, rng)
                key = f"{sample}:{combination.key}"
                point = self._space.resolve_point(combination, key, draw_value, rng)
                yield self._space.add_config_key(point, combination, sample)


def _draw_value(
    coordinates: list[float],
    dimensions: dict[str, int],
    rng: random.Random,
    name: str,
    domain: Domain,
) -> Any:
    """Return the value of operator `name`, which gets the next free dimension on first use."""
    dimension = dimensions.setdefault(name, len(dimensions))
    if dimension < len(coordinates):
        return decode_coordinate(domain, coordinates[dimension])
    return decode_coordinate(domain, rng.random())
