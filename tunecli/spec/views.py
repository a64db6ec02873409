"""Read-only views through which `eval` and `sample_from` read the spec of one trial."""

import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NoReturn

from tunecli.model.errors import TuneError
from tunecli.spec.diagnostics import format_for_message, suggest_name
from tunecli.spec.limits import MAX_DEPTH


class MissingKeyError(TuneError, KeyError, AttributeError):
    """An expression read a key that the spec does not have."""

    def __str__(self) -> str:
        return str(self.args[0])


class AttributeMapping(Mapping[Any, Any]):
    """A mapping whose keys can also be read as attributes, including `items` and `values`."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or (name not in self and hasattr(Mapping, name)):
            return super().__getattribute__(name)
        return self[name]

    def __repr__(self) -> str:
        return f"<view of {format_for_message(list(islice(self, 9)))}>"

    def __str__(self) -> str:
        return str(materialise_views(self))


class View(AttributeMapping):
    """A lazy mapping with the keys of `base`. Reading a key calls `load_value(key)`."""

    def __init__(self, base: dict[Any, Any], load_value: Callable[[Any], Any]) -> None:
        self._base = base
        self._load_value = load_value

    def __getitem__(self, key: Any) -> Any:
        if key not in self._base:
            hint = suggest_name(key, self._base)
            raise MissingKeyError(f"there is no key {format_for_message(key)}{hint}")
        return self._load_value(key)

    def __contains__(self, key: Any) -> bool:
        return key in self._base

    def __iter__(self) -> Iterator[Any]:
        return iter(self._base)

    def __len__(self) -> int:
        return len(self._base)


class ListView:
    """A lazy list, so that an item can be computed from other items. `items` is keyed by index."""

    def __init__(self, items: View) -> None:
        self._items = items

    def __getitem__(self, index: int | slice) -> Any:
        selection = range(len(self))[index]
        if isinstance(selection, range):
            return [self._items[item_index] for item_index in selection]
        return self._items[selection]

    def __len__(self) -> int:
        return len(self._items)


class SpecOrConfigView(AttributeMapping):
    """The argument of `sample_from`: old Ray versions pass the spec, and new ones the config."""

    def __init__(self, spec: View) -> None:
        self._spec = spec
        self._config: View = spec["config"]

    def __getitem__(self, key: Any) -> Any:
        if key in self._spec and key not in self._config:
            return self._spec[key]
        return self._config[key]

    def __contains__(self, key: Any) -> bool:
        return key in self._config or key in self._spec

    def __iter__(self) -> Iterator[Any]:
        return iter(self._config)

    def __len__(self) -> int:
        return len(self._config)


class RandomArray(list[Any]):
    """An array from `np.random` in an `eval`.

    It rejects arithmetic, because `* 2` would repeat a list where numpy scales an array.
    """

    def __init__(self, items: list[Any]) -> None:
        super().__init__(map(_wrap_nested_list, items))

    def __getitem__(self, index: Any) -> Any:
        return _wrap_nested_list(super().__getitem__(index))

    def _reject_arithmetic(self, other: Any) -> NoReturn:
        raise TuneError(
            "eval does not support arithmetic on an np.random array\n"
            "Write [2 * x for x in np.random...]."
        )

    __add__ = __radd__ = __mul__ = __rmul__ = __rpow__ = _reject_arithmetic


def _wrap_nested_list(item: Any) -> Any:
    if type(item) is list:
        return RandomArray(item)
    return item


def materialise_views(value: Any, depth: int = 0) -> Any:
    """Return `value` with views and numpy scalars converted to built-in types.

    `depth` is the nesting depth of `value`. Raises TuneError if it exceeds MAX_DEPTH.
    """
    if depth > MAX_DEPTH:
        raise TuneError(f"its result is nested more than {MAX_DEPTH} deep")
    numpy = sys.modules.get("numpy")
    if isinstance(value, AttributeMapping):
        # Not `dict(value)`, which calls `value.keys`: a config key of that name hides the method.
        value = {key: value[key] for key in value}
    elif isinstance(value, ListView | RandomArray):
        value = list(value[:])
    elif numpy and isinstance(value, numpy.generic):
        return value.item()
    if type(value) is dict:
        return {key: materialise_views(item, depth + 1) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([materialise_views(item, depth + 1) for item in value])
    return value
