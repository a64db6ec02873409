"""Fixing some keys of a searched config, for `points_to_evaluate` and `tunecli add`."""

from collections.abc import Mapping
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.model.keys import ABSENT
from tunecli.spec.diagnostics import KeyPath, format_for_message, suggest_name
from tunecli.spec.domains import get_operator_name
from tunecli.spec.trees import get_value_at, is_mapping, parse_key_path, replace_value_at
from tunecli.spec.zipped_grids import GridGroup


def fix_values(config: Any, values: Mapping[Any, Any]) -> Any:
    """Return `config` with `values` fixed. Raises TuneError for a key that `config` lacks."""
    for key, value in values.items():
        path = parse_key_path(config, key)
        current_value = get_value_at(config, path)
        if current_value is ABSENT:
            message = f"{format_for_message(key)} is not a key of the config"
            if is_mapping(config):
                message += suggest_name(key, config)
            raise TuneError(message)
        if is_mapping(current_value) and isinstance(value, dict):
            fixed_value = fix_values(current_value, value)
        else:  # As a grid of one value, it still appears in `Point.varied`.
            fixed_value = {"grid_search": [{"literal": value}]}
        config = replace_value_at(config, path, fixed_value)
    return config


def is_fixed(config: Any, fixed_config: Any, path: KeyPath) -> bool:
    """Return whether `fixed_config`, made from `config` by `fix_values`, has fixed `path`."""
    return get_value_at(fixed_config, path) is not get_value_at(config, path)


def fix_paired_grids(config: Any, fixed_config: Any, group: GridGroup) -> Any:
    """Return `fixed_config` with the rest of `group` fixed too, if its values select one pairing.

    `fixed_config` is the result of `fix_values` for `config`.
    """
    open_grids = []
    indices = list(range(len(group[0].options)))
    for grid in group:
        path = grid.path[1:]
        if not is_fixed(config, fixed_config, path):
            open_grids.append(grid)
            continue
        value = get_value_at(fixed_config, (*path, "grid_search", 0, "literal"))
        indices = [index for index in indices if (grid.domain.options[index] == value) is True]
    if len(open_grids) == len(group) or not indices:
        return fixed_config
    for grid in open_grids:
        fixed_grid = {"grid_search": [grid.domain.options[indices[0]]]}
        fixed_config = replace_value_at(fixed_config, grid.path[1:], fixed_grid)
    return fixed_config


def count_conflicts(config: Any, values: Mapping[Any, Any]) -> tuple[int, int]:
    """Return how many keys of `values` are not in `config`, and how many replace a constant."""
    missing_count = 0
    replaced_count = 0
    for key, value in values.items():
        current_value = get_value_at(config, parse_key_path(config, key))
        if current_value is ABSENT:
            missing_count += 1
        elif is_mapping(current_value) and isinstance(value, dict):
            nested_counts = count_conflicts(current_value, value)
            missing_count += nested_counts[0]
            replaced_count += nested_counts[1]
        elif not get_operator_name(current_value) and (current_value == value) is not True:
            replaced_count += 1
    return missing_count, replaced_count
