"""A mapping of mappings that is also one flat mapping, keyed by paths."""

from collections.abc import Iterable, Iterator, KeysView, Mapping, MutableMapping
from typing import Any, Self

KeyPath = tuple[Any, ...]


class NestedDict(MutableMapping[Any, Any]):
    """`d["a", "b"]` is `d["a"]["b"]`, and a partial key gives a live view of that subtree.

    Iteration yields the paths of the leaves, depth first, and `len` counts them. An empty mapping
    is a leaf, so that it survives iteration and copying.

    Args:
        items: A nested mapping, or (key, value) pairs.
    """

    __slots__ = ("tree",)

    def __init__(self, items: Mapping[Any, Any] | Iterable[tuple[Any, Any]] | None = None) -> None:
        #: The same data as nested built-in dicts.
        self.tree: dict[Any, Any] = {}
        if isinstance(items, Mapping):
            items = items.items()
        for key, value in items or ():
            self[key] = value

    def __getitem__(self, key: Any) -> Any:
        node: Any = self.tree
        for name in _to_path(key):
            if type(node) is not dict or name not in node:
                raise KeyError(key)
            node = node[name]
        if type(node) is not dict:
            return node
        view = object.__new__(type(self))
        view.tree = node
        return view

    def __setitem__(self, key: Any, value: Any) -> None:
        value = self._to_stored_value(key, value)
        if type(key) is str:
            self.tree[key] = value
            return
        *parents, last = _to_path(key)
        node = self.tree
        for name in parents:
            if type(node.get(name)) is not dict:
                node[name] = {}
            node = node[name]
        node[last] = value

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        path = _to_path(key)
        nodes = [self.tree]
        for name in path[:-1]:
            nodes.append(nodes[-1][name])
        for node, name in zip(reversed(nodes), reversed(path), strict=True):
            del node[name]
            if node:
                break

    def __iter__(self) -> Iterator[KeyPath]:
        return iterate_leaf_paths(self.tree)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        return self.tree == NestedDict(other).tree

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.tree!r})"

    def filter(self, keys: Iterable[Any], ignore_missing: bool = False) -> Self:
        """Return a copy with only `keys`.

        Args:
            keys: Full or partial keys, or a mapping whose leaf paths are the keys.
            ignore_missing: Whether to skip a missing key instead of raising KeyError.
        """
        if isinstance(keys, Mapping):
            keys = NestedDict(keys)
        return type(self)((key, self[key]) for key in keys if not ignore_missing or key in self)

    def asdict(self) -> dict[Any, Any]:
        """Return nested built-in dicts, which share only their leaves with this mapping."""
        return self.copy().tree

    def copy(self) -> Self:
        """Return a copy that shares only its leaves with this mapping."""
        return type(self)(self.tree)

    __copy__ = copy

    def shallow_keys(self) -> KeysView[Any]:
        """Return the top-level keys."""
        return self.tree.keys()

    def _to_stored_value(self, key: Any, value: Any) -> Any:
        """Return what `tree` stores when `value` is assigned to `key`."""
        if isinstance(value, Mapping):
            return type(self)(value).tree
        return value


def iterate_leaf_paths(tree: Mapping[Any, Any], prefix: KeyPath = ()) -> Iterator[KeyPath]:
    """Yield `prefix` followed by the path of each leaf of `tree`, depth first."""
    for name, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from iterate_leaf_paths(value, (*prefix, *_to_path(name)))
        else:
            yield (*prefix, name)


def _to_path(key: Any) -> KeyPath:
    if not isinstance(key, tuple | list):
        return (key,)
    if not key:
        raise KeyError("a key needs at least one name")
    path: KeyPath = ()
    for part in key:
        path += _to_path(part)
    return path
