"""The expected keys of nested data, and the expected type of each value."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tunecli.contracts.nested_dict import NestedDict, iterate_leaf_paths
from tunecli.contracts.tensor_spec import DimensionSizes, TensorSpec
from tunecli.contracts.violation import ContractViolation, describe_type, get_type_name
from tunecli.model.errors import find_similar_names

LeafSpec = TensorSpec | type | tuple[type, ...]


class ModelSpec(NestedDict):
    """A `NestedDict` whose leaves are types, tuples of types or `TensorSpec`s.

    Args:
        items: A nested mapping, or (key, leaf) pairs. Any other kind of leaf raises ValueError.
    """

    __slots__ = ()

    def __init__(self, items: Mapping[Any, Any] | Iterable[tuple[Any, Any]] | None = None) -> None:
        if type(items) is not dict:
            super().__init__(items)
            return
        self.tree = {}
        for key, leaf in items.items():
            if type(key) is str and isinstance(leaf, TensorSpec):
                self.tree[key] = leaf  # A fast path: a property builds its spec on every call.
            else:
                self[key] = leaf

    def validate(self, data: Mapping[Any, Any], exact_match: bool = False) -> None:
        """Raise ValueError unless `data` satisfies this spec.

        Args:
            data: A nested mapping.
            exact_match: Whether to reject keys that this spec does not have.
        """
        self.check_mapping(data, "", {}, exact_match)

    def check_mapping(self, data: Any, side: str, sizes: DimensionSizes, exact_match: bool) -> None:
        """Check `data` like `validate`. See `TensorSpec.check_tensor` for `side` and `sizes`."""
        _check_level(self.tree, data, side, "", sizes, exact_match)

    def select_keys(self, data: Any) -> Any:
        """Return this spec's keys of the valid `data`, as a dict unless `data` is a NestedDict."""
        if isinstance(data, NestedDict):
            return NestedDict(_select_level(self.tree, data.tree))
        return _select_level(self.tree, data)

    def _to_stored_value(self, key: Any, value: Any) -> Any:
        if is_leaf(value):
            return value
        if isinstance(value, Mapping):
            return ModelSpec(value).tree
        raise ValueError(
            f"key {key!r} of a ModelSpec must be a type, a tuple of types or a TensorSpec, "
            f"not {value!r}"
        )


def is_leaf(value: object) -> bool:
    """Return whether `value` is a `TensorSpec`, a type or a non-empty tuple of types."""
    if isinstance(value, TensorSpec):
        return True
    types = value if isinstance(value, tuple) else (value,)
    try:
        isinstance(None, types)  # `typing.Any` is a class, but `isinstance` rejects it.
    except TypeError:
        return False
    return bool(types) and all(isinstance(class_, type) for class_ in types)


def check_leaf(leaf: LeafSpec, value: Any, side: str, key: str, sizes: DimensionSizes) -> None:
    """Check `value` against `leaf`. See `TensorSpec.check_tensor` for the other parameters."""
    if isinstance(leaf, TensorSpec):
        leaf.check_tensor(value, side, key, sizes)
    elif not isinstance(value, leaf):
        raise ContractViolation(key, describe_expected(leaf), describe_type(value))


def describe_expected(spec: LeafSpec | dict[Any, Any]) -> str:
    """Return a description of the values that satisfy `spec`, for an error message."""
    if isinstance(spec, dict):
        if not spec:
            return "a mapping"
        return f"a mapping with {', '.join(map(repr, spec))}"
    if isinstance(spec, TensorSpec):
        return repr(spec)
    if isinstance(spec, tuple):
        return " or ".join(map(get_type_name, spec))
    return get_type_name(spec)


def make_missing_key_error(
    key: str, spec: LeafSpec | dict[Any, Any], prefix: str, extra_keys: list[str]
) -> ContractViolation:
    """Return the error for the missing `key`, whose value should satisfy `spec`.

    `extra_keys` are the data's keys under `prefix` that have no spec: one may be a misspelling.
    """
    hint = ""
    similar_keys = find_similar_names(key.removeprefix(prefix), extra_keys, 1)
    if similar_keys:
        hint = f" Is {prefix + similar_keys[0]!r} a misspelling of it?"
    return ContractViolation(key, describe_expected(spec), "no such key", hint)


def get_leaf_keys(data: Mapping[Any, Any]) -> Iterator[str]:
    """Yield the key of every leaf of `data`, written `a/b`."""
    return ("/".join(map(str, path)) for path in iterate_leaf_paths(data))


def _check_level(
    spec: dict[Any, Any],
    data: Any,
    side: str,
    prefix: str,
    sizes: DimensionSizes,
    exact_match: bool,
) -> None:
    if type(data) is not dict:
        if not isinstance(data, Mapping):
            raise ContractViolation(prefix[:-1], describe_expected(spec), describe_type(data))
        if isinstance(data, NestedDict):
            data = data.tree
    for name, expected in spec.items():
        key = f"{prefix}{name}"
        if name not in data:
            raise make_missing_key_error(
                key, expected, prefix, [str(other) for other in data if other not in spec]
            )
        if isinstance(expected, TensorSpec):  # Avoids a call for the most common leaf.
            expected.check_tensor(data[name], side, key, sizes)
        elif type(expected) is dict:
            _check_level(expected, data[name], side, f"{key}/", sizes, exact_match)
        else:
            check_leaf(expected, data[name], side, key, sizes)
    if exact_match and len(data) > len(spec):
        extra_name = next(name for name in data if name not in spec)
        raise ContractViolation(
            f"{prefix}{extra_name}", "no such key (exact match)", describe_type(data[extra_name])
        )


def _select_level(spec: dict[Any, Any], data: Any) -> dict[Any, Any]:
    selected = {}
    for name, expected in spec.items():
        if name not in data:  # Possible only if `cache` skipped the check.
            continue
        if type(expected) is dict:
            selected[name] = _select_level(expected, data[name])
        else:
            selected[name] = data[name]
    return selected
