"""Points that the user adds to an experiment with `tunecli add`."""

import random
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from tunecli.model.seeds import derive
from tunecli.model.trial import ADDED_KEY_PREFIX, Point, Trial
from tunecli.searchers.base import Searcher
from tunecli.searchers.define_by_run import DefineByRunSearch, list_drawn_parameters
from tunecli.searchers.per_task import PerTaskSearcher
from tunecli.searchers.random_search import RandomSearch
from tunecli.spec.search_space import SearchSpace


def build_added_point(
    space: SearchSpace,
    values: Mapping[Any, Any],
    seed: int,
    index: int,
    trials: Iterable[Trial] = (),
) -> Point:
    """Return the experiment's added point number `index`, whose config has `values`.

    The other keys are sampled from `space` with `seed`. Raises TuneError for a key that is
    neither in `space` nor a parameter that an Optuna objective has drawn in one of `trials`.
    """
    rng = random.Random(derive(seed, "added", index))
    parameter_names = list_drawn_parameters(trials)
    drawn_values = {}
    config_values = {}
    for key, value in values.items():
        if key in parameter_names and not space.has_config_key(key):
            drawn_values[key] = value
        else:
            config_values[key] = value
    point = space.sample_point_with_values(config_values, f"{ADDED_KEY_PREFIX}{index}", rng)
    return replace(point, config=point.config | drawn_values, varied=point.varied | drawn_values)


def attach_search_memo(searcher: Searcher, point: Point) -> Point:
    """Return the added `point` with the memo that lets `searcher` learn from its trials.

    A user's direct subclass of `Searcher` may depend on its own memos, so it gets no memo and does
    not observe the point. An `AdaptiveSearch` gets a negative sample index, so the point does not
    count towards `num_samples`. This reads only what `begin` has set, so it is safe on any thread.
    """
    from tunecli.searchers.adaptive import AdaptiveSearch, build_point_memo
    from tunecli.searchers.initial_points import locate_point

    while isinstance(getattr(searcher, "searcher", None), Searcher):
        searcher = searcher.searcher  # type: ignore[attr-defined]
    if isinstance(searcher, PerTaskSearcher):
        task_searcher = searcher.get_task_searcher(point)
        return attach_search_memo(task_searcher, point) if task_searcher else point
    if isinstance(searcher, DefineByRunSearch):
        return replace(point, memo=searcher.build_added_memo(point))
    if isinstance(searcher, RandomSearch):  # It learns nothing, but `metric_target` must apply.
        return replace(point, memo={})
    if not isinstance(searcher, AdaptiveSearch):
        return point
    combinations = list(searcher.combinations.values())
    combination, coordinates = locate_point(point, searcher.space, combinations)
    sample = -1 - int(point.key.removeprefix(ADDED_KEY_PREFIX))
    return replace(point, memo=build_point_memo(combination.key, sample, coordinates))
