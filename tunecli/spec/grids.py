"""Enumerates the combinations of a search space's grid values."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import product

from tunecli.spec.compiler import ChoiceNode, get_path_sort_key
from tunecli.spec.trees import compute_digest
from tunecli.spec.zipped_grids import GridGroup

#: Grids or choices, each with the index of its selected option.
Selection = list[tuple[ChoiceNode, int]]


def compute_selection_key(variant: str | None, selection: Selection) -> str:
    """Return a digest of `variant` and of the values, not the indices, in `selection`."""
    names = sorted([f"{node.name}={node.labels[index]}" for node, index in selection])
    return compute_digest(ascii((variant, names)))


def remove_paired_grids(choices: list[ChoiceNode], groups: Sequence[GridGroup]) -> list[ChoiceNode]:
    """Return `choices` without the grids that follow the first grid of one of `groups`."""
    paired_grids = {grid for group in groups for grid in group[1:]}
    return [node for node in choices if node not in paired_grids]


def add_paired_grids(selection: Selection, groups: Sequence[GridGroup]) -> Selection:
    """Return `selection` with every grid of `groups` at the index of its group's first grid."""
    if not groups:
        return selection
    indices = dict(selection)
    return selection + [(grid, indices[group[0]]) for group in groups for grid in group[1:]]


def iterate_selections(choices: list[ChoiceNode]) -> Iterator[Selection]:
    """Yield every combination of the grids among `choices`, in Ray's order.

    The grid with the first path varies fastest, except that grids nested in the selected values
    vary faster still.
    """
    grids = sorted((node for node in choices if node.is_grid), key=get_path_sort_key)
    # `product` varies its last argument fastest.
    for indices in product(*(range(len(grid.options)) for grid in reversed(grids))):
        selection = list(zip(grids, reversed(indices), strict=True))
        nested_choices = []
        for grid, index in selection:
            nested_choices += grid.nested_choices[index]
        if not nested_choices:
            yield selection
            continue
        for nested_selection in iterate_selections(nested_choices):
            yield selection + nested_selection


def iterate_covering_selections(
    choices_by_variant: dict[str | None, list[ChoiceNode]],
) -> Iterator[tuple[str | None, Selection]]:
    """Yield few selections that together cover `choices_by_variant`, each with its variant.

    Every variant, grid value and option of a choice outside the config occurs at least once.
    """
    covered_counts: dict[str, int] = {}
    queue = deque((variant, True) for variant in choices_by_variant)
    while queue:
        variant, is_first_visit = queue.popleft()
        choices = choices_by_variant[variant]
        if is_first_visit or not _are_covered(choices, covered_counts):
            yield variant, _select_uncovered_options(choices, covered_counts)
            queue.append((variant, False))


def _get_nodes_to_cover(choices: list[ChoiceNode]) -> list[ChoiceNode]:
    return [
        node for node in choices if node.is_grid or node.contains_grid or node.path[0] != "config"
    ]


def _are_covered(choices: list[ChoiceNode], covered_counts: dict[str, int]) -> bool:
    nodes = _get_nodes_to_cover(choices)
    return all(covered_counts.get(node.name, 0) >= len(node.options) for node in nodes)


def _select_uncovered_options(
    choices: list[ChoiceNode], covered_counts: dict[str, int]
) -> Selection:
    """Select each node's first option that is not fully covered, and update `covered_counts`."""
    selection = []
    for node in _get_nodes_to_cover(choices):
        covered_count = covered_counts.get(node.name, 0)
        index = covered_count % len(node.options)
        selection.append((node, index))
        selection += _select_uncovered_options(node.nested_choices[index], covered_counts)
        if covered_count == index and _are_covered(node.nested_choices[index], covered_counts):
            covered_counts[node.name] = covered_count + 1
    return selection
