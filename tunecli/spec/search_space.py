"""A spec's search space: its grid combinations, and the points that are sampled in them."""

import random
from collections.abc import Iterator, Mapping
from copy import copy
from functools import cached_property
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tunecli.model.keys import ABSENT
from tunecli.model.seeds import derive
from tunecli.model.tasks import get_task_id
from tunecli.model.trial import Point
from tunecli.spec.compiler import (
    ChoiceNode,
    Compiler,
    ComputedNode,
    ContainerNode,
    Node,
    OperatorNode,
    count_combinations,
    find_choice_nodes,
)
from tunecli.spec.diagnostics import (
    Diagnostics,
    SpecError,
    format_for_message,
)
from tunecli.spec.domains import Choice, Domain, Normal
from tunecli.spec.fixed_values import count_conflicts, fix_paired_grids, fix_values, is_fixed
from tunecli.spec.grids import (
    Selection,
    add_paired_grids,
    compute_selection_key,
    iterate_covering_selections,
    iterate_selections,
    remove_paired_grids,
)
from tunecli.spec.resolver import DrawFunction, PointResolver
from tunecli.spec.schema import get_searchable_keys
from tunecli.spec.task_keys import remove_task_grids, resolve_task_keys
from tunecli.spec.trees import (
    get_value_at,
    parse_key_path,
)
from tunecli.spec.variant_merging import VariantMerger
from tunecli.spec.zipped_grids import find_grid_groups

#: The variant that stands for a run's original config once the run has gained variants. Its
#: points have no variant, so they keep their keys.
BASE_VARIANT = "(base)"
_MAX_PROBED_COMBINATIONS = 200
_MAX_PROBED_CONFIGS = 10
_MAX_CACHED_COMBINATIONS = 100


class GridCombination(Struct, frozen=True):
    """One variant with one value of each grid."""

    #: A digest of the values, so it does not change when the space gains grid values or variants.
    key: str
    variant: str | None
    #: The index of each grid's value, by the grid's name.
    option_indices: dict[str, int]
    #: Like `key`, but without the grids that define tasks. It seeds the sampled values.
    task_free_key: str = ""


class SearchSpace:
    """The compiled variants of `spec`.

    Malformed operators are added to `diagnostics`, which also locates errors during sampling.
    """

    def __init__(self, spec: dict[str, Any], diagnostics: Diagnostics) -> None:
        self._spec = spec
        self._diagnostics = diagnostics
        self._roots: dict[str | None, ContainerNode] = {}
        self._choices_by_variant: dict[str | None, list[ChoiceNode]] = {}
        self._operators: list[OperatorNode] = []
        self._variant_merger = VariantMerger(spec.get("config", {}), diagnostics)
        #: If not None, the space has only the combinations of this task.
        self._task_id: str | None = None
        self._task_combinations: list[GridCombination] = []
        variants = spec.get("variants") or {None: {}}
        #: Each variant's config, with its values merged in.
        self._configs: dict[str | None, Any] = {}
        for name, values in variants.items():
            variant = None if name == BASE_VARIANT else name
            root = self._compile_variant(variant, values)
            self._roots[variant] = root
            self._choices_by_variant[variant] = find_choice_nodes(root)
        self._grid_groups = find_grid_groups(
            spec.get("zip", ()), self._configs, self._choices_by_variant, diagnostics
        )
        for variant, groups in self._grid_groups.items():
            choices = self._choices_by_variant[variant]
            self._choices_by_variant[variant] = remove_paired_grids(choices, groups)
        #: The config keys that define tasks.
        self.task_keys = resolve_task_keys(
            spec, list(self._configs.values()), self._operators, diagnostics
        )
        self.combination_count: int = sum(
            map(count_combinations, self._choices_by_variant.values())
        )

    @property
    def has_nested_grids(self) -> bool:
        """Whether a choice or `eval` contains a grid, so a combination may have several points."""
        return any(map(_may_expand_to_grid, self._operators))

    @property
    def is_random(self) -> bool:
        """Whether the seed can affect the points."""
        return any(map(_depends_on_seed, self._operators))

    def iterate_combinations(self) -> Iterator[GridCombination]:
        """Yield the combinations by variant. The grid with the first path varies fastest."""
        if self._task_id is not None:
            yield from self._task_combinations
            return
        for variant, choices in self._choices_by_variant.items():
            for selection in iterate_selections(choices):
                yield self._make_combination(variant, selection)

    def split_by_task(self) -> dict[str, SearchSpace]:
        """Return, by task id, a space that has only the grid combinations of that task."""
        spaces: dict[str, SearchSpace] = {}
        for combination in self.iterate_combinations():
            config = self._build_smoke_point(combination, seed=0).config
            task_id = get_task_id(config, self.task_keys)
            if task_id not in spaces:
                spaces[task_id] = self._copy_without_combinations(task_id)
            spaces[task_id]._task_combinations.append(combination)
            spaces[task_id].combination_count += 1
        return spaces

    def _copy_without_combinations(self, task_id: str) -> SearchSpace:
        space = copy(self)
        vars(space).pop("_cached_combinations", None)
        space._task_id = task_id
        space._task_combinations = []
        space.combination_count = 0
        return space

    def resolve_point(
        self, combination: GridCombination, key: str, draw: DrawFunction, rng: random.Random
    ) -> Point:
        """Return the point in `combination` that `draw` selects, with `key` as its key.

        `draw(name, domain)` returns a value, or for a choice the option's index. It is called once
        for each operator in the selected options. `name` is the operator's path, followed by
        `@...` if it is inside an option or variant. `eval` and `sample_from` sample from `rng`.
        """
        resolver = self._make_resolver(combination, draw, rng)
        return self._build_point(combination, key, resolver)

    def iterate_points(self, seed: int, sample: int) -> Iterator[Point]:
        """Yield random search's points for the sample index `sample` under `seed`.

        There is one for each combination, and for each value of a grid inside a choice or `eval`.
        """
        for combination in self._cached_combinations or self.iterate_combinations():
            pending: list[Selection] = [[]]
            while pending:
                selection = pending.pop()
                discovered_grids: list[ChoiceNode] = []
                resolver = self._make_seeded_resolver(
                    combination, seed, sample, selection, discovered_grids
                )
                point = self._build_point(combination, f"{sample}:{combination.key}", resolver)
                point = self.add_config_key(point, combination, sample)
                for grid in discovered_grids:
                    for index in reversed(range(1, len(grid.options))):
                        pending.append([*selection, (grid, index)])
                    selection = [*selection, (grid, 0)]
                if selection:
                    selection_key = compute_selection_key(None, selection)
                    point = replace(point, key=f"{point.key}:{selection_key}")
                    if point.config_key is not None:
                        point = replace(point, config_key=f"{point.config_key}:{selection_key}")
                yield point

    def add_config_key(self, point: Point, combination: GridCombination, sample: int) -> Point:
        """Mark `point` as the config that every task gets for `sample` of its `combination`."""
        if not self.task_keys:
            return point
        return replace(point, config_key=f"{sample}:{combination.task_free_key}")

    def get_smoke_points(self, seed: int) -> list[Point]:
        """Return few points, sampled with `seed`, that cover every grid value and variant."""
        return [
            self._build_smoke_point(combination, seed)
            for combination in self._iterate_covering_combinations()
        ]

    def has_config_key(self, key: Any) -> bool:
        """Return whether the config of any variant has `key`, which may be a path."""
        return any(
            get_value_at(config, parse_key_path(config, key)) is not ABSENT
            for config in self._configs.values()
        )

    def with_fixed_values(self, values: Mapping[Any, Any]) -> SearchSpace:
        """Return a space in which the config keys in `values` are fixed, and the rest vary."""
        first_variant = next(iter(self._configs))
        config = self._spec.get("config", {})
        space = self._with_fixed_config(config, values, first_variant, self._spec.get("variants"))
        if self._task_id is None:
            return space
        task_space = space.split_by_task().get(self._task_id)
        return task_space or space._copy_without_combinations(self._task_id)

    def sample_point_with_values(
        self, values: Mapping[Any, Any], key: str, rng: random.Random
    ) -> Point:
        """Return a point with `key` whose config has `values`. `rng` samples everything else.

        That includes grid values, and the variant among those that agree most with `values`.
        Raises TuneError if no variant has all keys of `values`.
        """
        variants = list(self._configs)
        rng.shuffle(variants)
        variant = min(variants, key=lambda name: count_conflicts(self._configs[name], values))
        name = BASE_VARIANT if variant is None else variant
        space = self._with_fixed_config(self._configs[variant], values, variant, {name: {}})
        option_indices: dict[str, int] = {}
        for group in space._grid_groups[variant]:
            index = rng.randrange(len(group[0].options))
            option_indices |= {grid.name: index for grid in group}

        def draw_value(name: str, domain: Domain) -> Any:
            return _draw_at_fraction(domain, rng.random())

        combination = GridCombination("", variant, option_indices)
        return space.resolve_point(combination, key, draw_value, rng)

    def list_zipped_values(self) -> set[tuple[str | None, tuple[str, ...]]]:
        """Return a variant and the labels of the paired values, for each pairing of `zip`."""
        return {
            (variant, labels)
            for variant, groups in self._grid_groups.items()
            for group in groups
            for labels in zip(*(grid.labels for grid in group), strict=True)
        }

    def iterate_extreme_overrides(self) -> Iterator[dict[str, Any]]:
        """Yield `Point.overrides` that cover each option and bound of operators outside the config.

        It also evaluates the config's `eval` expressions, so that their errors are raised early.
        """
        sources = [node.source for node in self._operators if isinstance(node, ComputedNode)]
        # A user's `sample_from` function may count its calls, so it is not called just to test it.
        evaluates_config = bool(sources) and not any(map(callable, sources))
        if not evaluates_config and all(node.path[0] == "config" for node in self._operators):
            yield {}
            return
        combinations = islice(self._iterate_covering_combinations(), _MAX_PROBED_COMBINATIONS)
        for index, combination in enumerate(combinations):
            rng = random.Random(index)
            for fraction in (0.0, 1 - 2**-53):
                resolver = self._make_resolver(combination, _make_quantile_draw(fraction), rng)
                yield _resolve_overrides(self._roots[combination.variant], resolver)
            if evaluates_config and index < _MAX_PROBED_CONFIGS:
                self._build_smoke_point(combination, seed=0)

    @cached_property
    def _cached_combinations(self) -> list[GridCombination]:
        """All combinations, which every sample iterates over; empty if there are too many."""
        if self.combination_count > _MAX_CACHED_COMBINATIONS:
            return []
        return list(self.iterate_combinations())

    def _iterate_covering_combinations(self) -> Iterator[GridCombination]:
        for variant, selection in iterate_covering_selections(self._choices_by_variant):
            yield self._make_combination(variant, selection)

    def _make_combination(self, variant: str | None, selection: Selection) -> GridCombination:
        selection = add_paired_grids(selection, self._grid_groups[variant])
        option_indices = {node.name: index for node, index in selection}
        key = compute_selection_key(variant, selection)
        task_free_key = key
        if self.task_keys:
            selection = remove_task_grids(selection, self.task_keys, self._grid_groups[variant])
            task_free_key = compute_selection_key(variant, selection)
        return GridCombination(key, variant, option_indices, task_free_key)

    def _with_fixed_config(
        self, config: Any, values: Mapping[Any, Any], variant: str | None, variants: Any
    ) -> SearchSpace:
        """Fix `values` in `config`, and also each grid that `variant` zips with a fixed value."""
        fixed_config = fix_values(config, values)
        for group in self._grid_groups[variant]:
            fixed_config = fix_paired_grids(config, fixed_config, group)
        key_groups = [
            [key for key in keys if not is_fixed(config, fixed_config, parse_key_path(config, key))]
            for keys in self._spec.get("zip", ())
        ]
        spec = self._spec | {"config": fixed_config, "variants": variants, "zip": key_groups}
        spec["tasks"] = self.task_keys
        return SearchSpace(spec, self._diagnostics.copy_without_messages())

    def _compile_variant(self, variant: str | None, values: dict[Any, Any]) -> ContainerNode:
        config, overlay = self._variant_merger.merge_variant(variant, values)
        self._configs[variant] = config
        compiler = Compiler(self._diagnostics, variant, overlay)
        searchable = {key: self._spec[key] for key in get_searchable_keys() if key in self._spec}
        # The config is compiled last, so that its column gets the prefix if two names collide.
        root = compiler.compile_value(searchable | {"config": config})
        self._operators += compiler.operators
        if isinstance(root, ContainerNode):
            return ContainerNode((), self._spec | root.base, root.varying_children)
        return ContainerNode((), self._spec | getattr(root, "value", {}), {})

    def _make_resolver(
        self, combination: GridCombination, draw: DrawFunction, rng: random.Random
    ) -> PointResolver:
        root = self._roots[combination.variant]
        indices = combination.option_indices
        return PointResolver(root, indices, draw, lambda name: rng, self._diagnostics)

    def _make_seeded_resolver(
        self,
        combination: GridCombination,
        seed: int,
        sample: int,
        selection: Selection,
        discovered_grids: list[ChoiceNode] | None = None,
    ) -> PointResolver:
        """Each operator has a seed of its own, so its value is independent of the others."""

        def draw_value(name: str, domain: Domain) -> Any:
            # The top 53 of the 64 bits give a uniform float in [0, 1).
            fraction = (derive(seed, sample, combination.task_free_key, name) >> 11) / 2**53
            return _draw_at_fraction(domain, fraction)

        def make_rng(name: str) -> random.Random:
            return random.Random(derive(seed, sample, combination.task_free_key, name))

        root = self._roots[combination.variant]
        indices = combination.option_indices | {node.name: index for node, index in selection}
        return PointResolver(
            root, indices, draw_value, make_rng, self._diagnostics, discovered_grids
        )

    def _build_smoke_point(self, combination: GridCombination, seed: int) -> Point:
        resolver = self._make_seeded_resolver(combination, seed, sample=0, selection=[])
        return self._build_point(combination, f"0:{combination.key}", resolver)

    def _build_point(
        self, combination: GridCombination, key: str, resolver: PointResolver
    ) -> Point:
        root = self._roots[combination.variant]
        overrides = _resolve_overrides(root, resolver)
        config_node = root.varying_children.get("config")
        config = root.base["config"]
        if config_node:
            config = resolver.resolve_node(config_node)
        if not isinstance(config, dict):
            message = f"config must resolve to a mapping, not {format_for_message(config)}"
            raise SpecError([self._diagnostics.get_location(("config",)).format_error(message)])
        if not config_node:
            config = dict(config)
        varied = dict(sorted(resolver.varied.items()))
        return Point(key, config, varied, combination.variant, overrides)


def _may_expand_to_grid(node: OperatorNode) -> bool:
    if isinstance(node, ComputedNode):
        return "grid_search" in str(node.source)
    return isinstance(node, ChoiceNode) and node.contains_grid and not node.is_grid


def _depends_on_seed(node: OperatorNode) -> bool:
    if isinstance(node, ComputedNode):
        return callable(node.source) or "random" in node.source
    return not (isinstance(node, ChoiceNode) and node.is_grid)


def _resolve_overrides(node: Node, resolver: PointResolver) -> Any:
    """Return only the varying values outside the config, so a resume can still change the rest."""
    if not isinstance(node, ContainerNode) or type(node.base) is not dict:
        return resolver.resolve_node(node)
    return {
        key: _resolve_overrides(child, resolver)
        for key, child in node.varying_children.items()
        if node.path or key != "config"
    }


def _draw_at_fraction(domain: Domain, fraction: float) -> Any:
    if isinstance(domain, Choice):
        return domain.get_option_index(fraction)
    return domain.get_quantile(fraction)


def _make_quantile_draw(fraction: float) -> DrawFunction:
    def draw_value(name: str, domain: Domain) -> Any:
        if isinstance(domain, Normal):  # It has no bounds, so its median is used.
            return domain.get_quantile(0.5)
        return _draw_at_fraction(domain, fraction)

    return draw_value
