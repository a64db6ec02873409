"""Checks the size limits on the stream of YAML events, before any value is constructed."""

from typing import Any

import yaml
from msgspec import Struct

from tunecli.spec.key_aliases import normalise_spec_key
from tunecli.spec.key_checks import TOO_MANY_SETTINGS_MESSAGE, UNLIMITED_SIZE_KEYS
from tunecli.spec.limits import CHARACTERS_PER_VALUE, MAX_DEPTH, MAX_SETTINGS, MAX_VALUES
from tunecli.spec.yaml_loader import SpecLoader, make_yaml_error

_UNCOUNTED_KEYS = frozenset({*UNLIMITED_SIZE_KEYS, "<<"})


class _OpenCollection(Struct):
    """A mapping or sequence whose end event has not been read."""

    anchor: str | None
    #: The number of values in the document before this collection.
    start_count: int
    #: The nesting depth of its deepest item so far, counting itself.
    height: int = 1


class _SettingsCounter:
    """Rejects a file as soon as `check_size` is certain to, without constructing its values."""

    def __init__(self) -> None:
        #: For the two outermost open collections, the number of nodes so far and the latest key.
        self._node_counts = [0, 0]
        self._keys: list[Any] = ["", ""]
        #: The settings under the current top-level key, and in the file.
        self._entry_count = 0
        self._file_count = 0
        self._is_single_experiment = False

    def count_node(self, event: yaml.NodeEvent, depth: int) -> None:
        """Count the node that `event` starts, which is inside `depth` open collections."""
        if 1 <= depth <= 2:
            self._node_counts[depth - 1] += 1
            is_key = self._node_counts[depth - 1] % 2 == 1
            if is_key:
                if depth == 1 or self._keys[0] not in _UNCOUNTED_KEYS:
                    self._keys[depth - 1] = normalise_spec_key(getattr(event, "value", ""))
                return
        if depth == 1:
            self._start_entry(event)
        if depth == 0 or not _UNCOUNTED_KEYS.isdisjoint(self._keys):
            return
        self._entry_count += 1
        self._file_count += 1
        count = self._file_count if self._is_single_experiment else self._entry_count
        if count > 2 * MAX_SETTINGS:  # Below depth 2, keys are counted along with values.
            raise make_yaml_error(event.start_mark, TOO_MANY_SETTINGS_MESSAGE)

    def _start_entry(self, event: yaml.NodeEvent) -> None:
        self._node_counts[1] = 0
        self._keys[1] = ""
        self._entry_count = 0
        is_scalar_or_list = isinstance(event, yaml.ScalarEvent | yaml.SequenceStartEvent)
        if is_scalar_or_list and self._keys[0] != "$schema":
            self._is_single_experiment = True


def check_limits(text: str, is_file: bool) -> None:
    """Raise MarkedYAMLError if `text`, with its aliases expanded, is too deep or too large.

    The limit on settings applies only if `is_file` is true.
    """
    value_count = 0
    #: The size and height of each anchor's value, once that value is complete.
    anchors: dict[str | None, tuple[int, int]] = {}
    stack: list[_OpenCollection] = []
    settings_counter = _SettingsCounter()
    for event in yaml.parse(text, SpecLoader):
        if is_file and isinstance(event, yaml.NodeEvent):
            settings_counter.count_node(event, len(stack))
        height = 0
        if isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // CHARACTERS_PER_VALUE
            anchors[event.anchor] = (size, 0)
            value_count += size
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                message = f"the alias *{event.anchor} comes before, or inside, its anchor"
                raise make_yaml_error(event.start_mark, message)
            size, height = anchors[event.anchor]
            value_count += size
        elif isinstance(event, yaml.CollectionStartEvent):
            anchors.pop(event.anchor, None)
            stack.append(_OpenCollection(event.anchor, value_count))
            value_count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            collection = stack.pop()
            height = collection.height
            anchors[collection.anchor] = (value_count - collection.start_count, height)
        if height and stack:
            stack[-1].height = max(stack[-1].height, height + 1)
        if len(stack) + height > MAX_DEPTH:
            message = f"a spec may be nested at most {MAX_DEPTH} deep"
            raise make_yaml_error(event.start_mark, message)
        if value_count > MAX_VALUES:
            message = f"a spec may have at most {MAX_VALUES:,} values, with its aliases expanded"
            raise make_yaml_error(event.start_mark, message)
