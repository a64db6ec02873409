"""Ray's `BasicVariantGenerator`, with its option `constant_grid_search`."""

import random
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import count, islice
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.model.seeds import derive
from tunecli.model.trial import Point
from tunecli.plugins import validate_boolean
from tunecli.searchers.encoding import decode_coordinate
from tunecli.searchers.random_search import RandomSearch
from tunecli.spec.domains import Domain


class BasicVariantGenerator:
    """Creates a `RandomSearch` from the arguments of Ray's class.

    Args:
        points_to_evaluate: As in `RandomSearch`.
        max_concurrent: Not supported: set `max_concurrent_trials`.
        constant_grid_search: Whether all grid combinations of a sample share its random values.
        random_state: Not supported: set `seed`.
    """

    def __new__(
        cls,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        max_concurrent: int = 0,
        constant_grid_search: bool = False,
        random_state: Any = None,
    ) -> Any:
        if max_concurrent:
            raise TuneError(f"replace max_concurrent by max_concurrent_trials={max_concurrent}")
        if random_state is not None:
            raise TuneError("replace random_state by seed=N, an argument of run and Tuner")
        # A resume compares the searcher's class, which was `RandomSearch` in released runs.
        if validate_boolean("constant_grid_search", constant_grid_search):
            return ConstantGridSearch(points_to_evaluate)
        return RandomSearch(points_to_evaluate)


class ConstantGridSearch(RandomSearch):
    """A random search whose sampled values depend on the sample index but not on the grid."""

    def generate_points(self) -> Iterator[Point]:
        for sample in islice(count(), self._get_sample_count()):
            space = self._space
            if sample < len(self._initial_spaces):
                space = self._initial_spaces[sample]
            seed = derive(self._plan.seed, "constant_grid", sample)
            for combination in space.iterate_combinations():
                key = f"{sample}:{combination.key}"
                yield space.resolve_point(
                    combination, key, partial(_draw_value, seed), random.Random(seed)
                )

    def _get_sample_count(self) -> int | None:
        if self._plan.num_samples is None:
            return None
        return max(self._plan.num_samples, len(self._initial_spaces))


def _draw_value(seed: int, name: str, domain: Domain) -> Any:
    return decode_coordinate(domain, random.Random(derive(seed, name)).random())
