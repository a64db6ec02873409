"""Functions on nested values that may contain operators. None modifies its arguments."""

import re
from collections import Counter
from collections.abc import Callable
from hashlib import blake2b
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.model.keys import ABSENT, normalize_key
from tunecli.model.serialization import describe_object
from tunecli.spec.diagnostics import KeyPath, format_for_message, format_path
from tunecli.spec.domains import Domain, Sampled, get_operator_name
from tunecli.spec.limits import MAX_DEPTH

_BRACKET_INDEX = re.compile(r"(\w+)\[(\d+)\]")


class MigratedString(str):
    """A key or expression of a recorded spec that keeps its original meaning: see `migration`."""

    __slots__ = ()


_SCALAR_TYPES = frozenset({str, MigratedString, int, float, bool, type(None)})


def has_migrated_key(mapping: dict[Any, Any]) -> bool:
    """Return whether any key of `mapping` is a `MigratedString`."""
    return MigratedString in map(type, mapping)


def is_mapping(value: Any) -> bool:
    """Return whether `value` is a dict that is not an operator."""
    return type(value) is dict and get_operator_name(value) is None


def as_list(value: Any) -> list[Any]:
    """Return the items of `value` if it is a list or tuple, else `[value]`."""
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


def get_options(value: Any) -> list[Any]:
    """Return the options of `value` if it is a grid or a choice, else an empty list."""
    name = get_operator_name(value)
    if name in ("grid_search", "choice") and type(value[name]) is list:
        options: list[Any] = value[name]
        return options
    return []


def get_children(value: Any) -> Any:
    """Return the (key, item) pairs of `value` if it is exactly a dict, list or tuple, else ()."""
    if type(value) is dict:
        return value.items()
    if type(value) in (list, tuple):
        return enumerate(value)
    return ()


def copy_tree(value: Any, depth: int = 0) -> Any:
    """Copy the containers in `value`, and convert domains to operators. Other objects are shared.

    `depth` is the nesting depth of `value`. Raises TuneError if it exceeds MAX_DEPTH.
    """
    if type(value) in _SCALAR_TYPES:
        return value
    if depth > MAX_DEPTH:
        raise TuneError(f"values are nested more than {MAX_DEPTH} deep, or contain themselves")
    if isinstance(value, Domain | Sampled):
        value = value.to_operator()
    if type(value) in (list, tuple):
        return type(value)([copy_tree(item, depth + 1) for item in value])
    if not isinstance(value, dict):
        return value
    copy = {key: copy_tree(item, depth + 1) for key, item in value.items()}
    if type(value) is dict or find_operators(copy):
        return copy
    return value  # A dict subclass without operators is the user's object.


def find_operators(value: Any, path: KeyPath = ()) -> dict[KeyPath, Any]:
    """Return the outermost operators in `value`, by their paths, which start with `path`."""
    if get_operator_name(value):
        return {path: value}
    operators: dict[KeyPath, Any] = {}
    for key, item in get_children(value):
        operators.update(find_operators(item, (*path, key)))
    return operators


def remove_operators(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """Return the part of `mapping` that is the same for every trial."""
    constants = {}
    for key, item in mapping.items():
        if not find_operators(item):
            constants[key] = item
        elif is_mapping(item):
            nested_constants = remove_operators(item)
            if nested_constants:
                constants[key] = nested_constants
    return constants


def escape_operators(value: Any) -> Any:
    """Return `value` with `literal` around everything that would be parsed as an operator."""
    if is_mapping(value):
        return {key: escape_operators(item) for key, item in value.items()}
    if find_operators(value):
        return {"literal": value}
    return value


def merge_trees(base: Any, overlay: Any) -> Any:
    """Merge `overlay` recursively into `base`. An operator in `overlay` replaces the old value."""
    if is_mapping(overlay):
        return merge_keys(base, overlay)
    return overlay


def merge_keys(base: Any, values: dict[Any, Any]) -> Any:
    """Merge each of `values` into its key of `base`, even if `values` looks like an operator."""

    def update_mapping(mapping: dict[Any, Any]) -> dict[Any, Any]:
        return mapping | {key: merge_trees(mapping.get(key), values[key]) for key in values}

    return _update_mappings(base, update_mapping)


def merge_at_path(tree: Any, path: KeyPath, value: Any) -> Any:
    """Return `tree` with `value` merged into the subtree at `path`."""
    if not path:
        return merge_trees(tree, value)
    key = path[0]
    if type(tree) in (list, tuple):
        item = merge_at_path(get_value_at(tree, (key,)), path[1:], value)
        return replace_value_at(tree, (key,), item)

    def update_mapping(mapping: dict[Any, Any]) -> dict[Any, Any]:
        return mapping | {key: merge_at_path(mapping.get(key), path[1:], value)}

    return _update_mappings(tree, update_mapping)


def _update_mappings(base: Any, update: Callable[[dict[Any, Any]], dict[Any, Any]]) -> Any:
    """Apply `update` to the mapping `base`, or to each option if it is a grid or choice of them.

    Any other `base` is replaced with `update({})`.
    """
    if is_mapping(base):
        return update(base)
    name = get_operator_name(base)
    if name == "literal" and type(base[name]) is dict:
        return update({key: escape_operators(item) for key, item in base[name].items()})
    options = get_options(base)
    if options and all(type(option) is dict for option in options):
        return {name: [_update_mappings(option, update) for option in options]}
    return update({})


def parse_key_path(tree: Any, key: Any) -> KeyPath:
    """Split `key`, written `a.b` or `a/b`, into a path in `tree`.

    The keys of `tree` may contain those separators; at each level, the longest match is used.
    """
    if not isinstance(key, str) or (type(tree) is dict and key in tree):
        return (key,)
    path: list[Any] = []
    while len(path) <= MAX_DEPTH:
        children = dict(get_children(tree))
        name = _match_first_key(children, key)
        path.append(name)
        if len(str(name)) == len(key):
            return tuple(path)
        tree = children.get(name)
        key = key[len(str(name)) + 1 :]
    raise TuneError(f"the key is nested more than {MAX_DEPTH} deep")


def _match_first_key(children: dict[Any, Any], key: str) -> Any:
    if key in children:
        return key
    normalised = normalize_key(key) + "/"
    matches = [name for name in children if normalised.startswith(normalize_key(str(name)) + "/")]
    return max(matches, key=lambda name: len(str(name)), default=normalised.partition("/")[0])


def reject_bracket_index(tree: Any, path: KeyPath) -> None:
    """Raise TuneError if `path` would add a key such as `layers[0]` beside `layers` in `tree`."""
    for name in path:
        subtree = get_value_at(tree, (name,))
        match = _BRACKET_INDEX.match(str(name))
        if match and subtree is ABSENT and get_value_at(tree, (match[1],)) is not ABSENT:
            raise TuneError(
                f"a list item is written {match[1]}.{match[2]}, not {format_for_message(name)}"
            )
        tree = subtree


def get_value_at(tree: Any, path: KeyPath) -> Any:
    """Return the value at `path` in `tree`, or ABSENT."""
    for key in path:
        if type(tree) is not dict:
            tree = dict(get_children(tree))
        tree = tree.get(key, ABSENT)
    return tree


def replace_value_at(tree: Any, path: KeyPath, value: Any, tree_path: KeyPath = ()) -> Any:
    """Return `tree` with `value` at `path`, or without that key if `value` is ABSENT.

    Missing mappings are created. Raises TuneError, which calls the tree `tree_path`, if `path`
    passes through a value that cannot have the key.
    """
    if not path:
        return value
    key = path[0]
    if tree is None or tree is ABSENT:
        tree = {}
    if type(tree) is dict and (is_mapping(tree) or key in tree):
        item = replace_value_at(tree.get(key), path[1:], value, (*tree_path, key))
        mapping = tree | {key: item}
        if item is ABSENT:
            del mapping[key]
        return mapping
    if type(tree) in (list, tuple) and type(key) is int:
        items = list(tree)
        items[key] = replace_value_at(tree[key], path[1:], value, (*tree_path, key))
        if items[key] is ABSENT:
            del items[key]
        return type(tree)(items)
    subject = format_for_message(tree)
    if tree_path:
        subject = f"{format_path(tree_path)} is {subject}, which"
    raise TuneError(f"{subject} has no {format_for_message(key)}\nSet its complete value instead.")


def compute_fingerprint(value: Any, include_grids: bool = True) -> str:
    """Return a string that identifies `value` in any process. 1, 1.0 and true all differ.

    Unless `include_grids` is true, the values of grids are omitted.
    """
    if type(value) in _SCALAR_TYPES:
        return ascii(value)
    if isinstance(value, dict):
        if not include_grids and get_operator_name(value) == "grid_search":
            return "<grid>"
        pairs = [
            f"{compute_fingerprint(key)}:{compute_fingerprint(item, include_grids)}"
            for key, item in value.items()
        ]
        return "{" + ",".join(sorted(pairs)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join([compute_fingerprint(item, include_grids) for item in value]) + "]"
    if isinstance(value, set | frozenset):
        return "{" + ",".join(sorted(map(compute_fingerprint, value))) + "}"
    return f"<{describe_object(value)!a}>"


def compute_digest(text: str) -> str:
    """Return a hash of `text` as 16 hexadecimal digits."""
    return blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def get_option_labels(options: list[Any]) -> list[str]:
    """Return a unique label for each of `options`, which is stable when any grid gains values."""
    occurrences: Counter[str] = Counter()
    labels = []
    for option in options:
        fingerprint = compute_fingerprint(option, include_grids=False)
        labels.append(compute_digest(f"{fingerprint}#{occurrences[fingerprint]}"))
        occurrences[fingerprint] += 1
    return labels
