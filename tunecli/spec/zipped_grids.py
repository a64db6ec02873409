"""The spec key `zip`: grids whose values advance together."""

from collections.abc import Mapping, Sequence
from typing import Any

from tunecli.model.keys import ABSENT, flatten_dict
from tunecli.spec.compiler import ChoiceNode
from tunecli.spec.diagnostics import Diagnostics, KeyPath, suggest_name
from tunecli.spec.domains import get_operator_name
from tunecli.spec.trees import get_value_at, parse_key_path

#: Grids of equal length that take the same option index.
GridGroup = list[ChoiceNode]


def find_grid_groups(
    key_groups: Sequence[Sequence[str]],
    configs: Mapping[str | None, Any],
    choices_by_variant: Mapping[str | None, list[ChoiceNode]],
    diagnostics: Diagnostics,
) -> dict[str | None, list[GridGroup]]:
    """Return, by variant, the grids that `key_groups`, the value of `zip`, pairs.

    `configs` has each variant's merged config. A key that a variant or `--set` has fixed to one
    value is left out of its group. Errors are added to `diagnostics`.
    """
    groups: dict[str | None, list[GridGroup]] = {variant: [] for variant in configs}
    used_names: set[tuple[str | None, str]] = set()
    for group_index, keys in enumerate(key_groups):
        location = ("zip", group_index)
        grids_by_variant: dict[str | None, GridGroup] = {variant: [] for variant in configs}
        for key in keys:
            grids = _find_grids(key, configs, choices_by_variant)
            if not grids:
                _report_missing_grid(key, configs, location, diagnostics)
            for variant, grid in grids.items():
                if (variant, grid.name) in used_names:
                    diagnostics.add_error(location, f"zip names {key!r} more than once")
                    break
                used_names.add((variant, grid.name))
                grids_by_variant[variant].append(grid)
        for variant, group in grids_by_variant.items():
            error = _describe_invalid_group(group)
            if error:
                diagnostics.add_error(location, error)
                break
            if len(group) > 1:
                groups[variant].append(group)
    return groups


def _find_grids(
    key: str,
    configs: Mapping[str | None, Any],
    choices_by_variant: Mapping[str | None, list[ChoiceNode]],
) -> dict[str | None, ChoiceNode]:
    grids = {}
    for variant, config in configs.items():
        path = ("config", *parse_key_path(config, key))
        for node in choices_by_variant[variant]:
            if node.is_grid and node.path == path:
                grids[variant] = node
    return grids


def _report_missing_grid(
    key: str, configs: Mapping[str | None, Any], location: KeyPath, diagnostics: Diagnostics
) -> None:
    values = [get_value_at(config, parse_key_path(config, key)) for config in configs.values()]
    values = [value for value in values if value is not ABSENT]
    if not values:
        config = next(iter(configs.values()))
        hint = ""
        if isinstance(config, dict):
            hint = suggest_name(key, [*config, *flatten_dict(config)])
        diagnostics.add_error(location, f"zip: {key!r} is not a key of the config{hint}")
    elif any(get_operator_name(value) or isinstance(value, list | dict) for value in values):
        diagnostics.add_error(location, f"zip pairs grids, but {key!r} is not a grid_search")
    else:
        diagnostics.add_note(location, f"zip has no effect on {key!r}, which has one value")


def _describe_invalid_group(group: GridGroup) -> str | None:
    if len({len(grid.options) for grid in group}) > 1:
        lengths = ", ".join(f"{grid.column} has {len(grid.options)}" for grid in group)
        return f"zip needs grids with equal numbers of values, but {lengths}"
    for grid in group:
        if grid.contains_grid:
            return f"zip cannot pair {grid.column!r}, because its values contain another grid"
    return None
