"""Nested keys, written `a/b` or `a.b`."""

from collections.abc import Mapping
from typing import Any

#: Marks a missing value, where None is a valid one.
ABSENT: Any = object()


def get_nested(tree: Any, key: str, default: Any = None) -> Any:
    """Return the value at the nested `key` in `tree`, or `default` if there is none.

    A key of `tree` may itself contain `/` or `.`. A list item is addressed by its index.
    """
    if isinstance(tree, list | tuple):
        tree = {str(index): item for index, item in enumerate(tree)}
    elif not isinstance(tree, dict):
        return default
    if key in tree:
        return tree[key]
    if "/" not in key and "." not in key:
        return default
    normalized_key = normalize_key(key)
    for name, value in tree.items():
        prefix = normalize_key(str(name))
        if prefix == normalized_key:
            return value
        if normalized_key.startswith(prefix + "/"):
            nested_value = get_nested(value, key[len(prefix) + 1 :], ABSENT)
            if nested_value is not ABSENT:
                return nested_value
    return default


def normalize_key(key: str) -> str:
    """Return `key` with `/` as its only separator, for comparison with other keys."""
    return key.replace(".", "/")


def flatten_dict(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of `tree` by `prefix` plus `a/b` path. Lists and empty dicts are leaves."""
    leaves: dict[str, Any] = {}
    for name, value in tree.items():
        if type(value) is dict and value:
            leaves.update(flatten_dict(value, f"{prefix}{name}/"))
        else:
            leaves[f"{prefix}{name}"] = value
    return leaves


def merge_dicts(base: Mapping[Any, Any], overrides: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return `base` updated recursively with `overrides`. Neither argument is modified."""
    merged = dict(base)
    for name, value in overrides.items():
        if isinstance(value, dict) and isinstance(merged.get(name), dict):
            merged[name] = merge_dicts(merged[name], value)
        else:
            merged[name] = value
    return merged
