"""Detecting state of a trainable that its checkpoint omits.

A new process resets such state and a kept one does not, so a trial that has any must restart.
"""

import gc
import io
import os
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

from tunecli.trainable.base import Trainable
from tunecli.worker.randomness import generators

#: For each attribute, so that the time does not grow with a data set.
_MAX_OBJECT_COUNT = 2000
_MAX_ARRAY_SAMPLE_COUNT = 4096
#: `torch.save` writes the keys of a state dict uncompressed, before the tensors.
_MAX_SEARCHED_BYTES = 1 << 20
_BASE_ATTRIBUTES = frozenset({"_trial_context", "_counters", "_last_result"})
#: A `load_checkpoint` that uses one of these may set any attribute.
_REFLECTION_NAMES = frozenset({"__dict__", "vars", "setattr"})
_SCALAR_TYPES = (str, bytes, int, float, complex, type(None))
_IGNORED_TYPES = (type, ModuleType, FunctionType, MethodType, io.IOBase)


def hash_unsaved_state(instance: Trainable) -> dict[str, int] | None:
    """Return a hash of each attribute of `instance` that its `load_checkpoint` does not name.

    Returns None if one of them has state that cannot be read, such as an iterator's position.
    """
    restored_names = _collect_used_names(type(instance), "load_checkpoint")
    if restored_names & _REFLECTION_NAMES:
        return {}
    attributes = vars(instance)
    ignored_ids = {id(instance), *map(id, generators.find_generators(attributes).values())}
    ignored_ids.update(id(attributes[name]) for name in restored_names & attributes.keys())
    try:
        return {
            name: _hash_object(attributes[name], ignored_ids)
            for name in attributes.keys() - restored_names - _BASE_ATTRIBUTES
        }
    except Exception:  # The user's objects may raise anything.
        return None


def has_unsaved_optimizer(checkpoint_directory: str) -> bool:
    """Return whether `checkpoint_directory` lacks the state of a torch optimizer or LR scheduler.

    A function has no attributes to compare, and this is the state that checkpoints most often omit.
    """
    optim = sys.modules.get("torch.optim")
    if optim is None:
        return False
    objects = gc.get_objects()  # Only the trial's: the fork server has frozen its own.
    types = set(map(type, objects))
    missing_keys = set()
    if any(issubclass(item, optim.lr_scheduler.LRScheduler) for item in types):
        missing_keys.add(b"last_epoch")
    optimizer_types = {item for item in types if issubclass(item, optim.Optimizer)}
    if any(getattr(item, "state", None) for item in objects if type(item) in optimizer_types):
        missing_keys.add(b"param_groups")
    for path in Path(checkpoint_directory).rglob("*"):
        if missing_keys and path.is_file():
            with path.open("rb") as file:
                head = file.read(_MAX_SEARCHED_BYTES)
            missing_keys = {key for key in missing_keys if key not in head}
    return bool(missing_keys)


def _collect_used_names(trainable_class: type, method_name: str) -> set[str]:
    """Return the names in the method `method_name`, and in the methods that it names in turn."""
    names = {method_name}
    pending_names = [method_name]
    while pending_names:
        name = pending_names.pop()
        for base in trainable_class.__mro__:
            method = vars(base).get(name)
            if isinstance(method, FunctionType) and base is not Trainable:
                new_names = set(method.__code__.co_names) - names
                names |= new_names
                pending_names += new_names
    return names


def _hash_object(root: object, ignored_ids: set[int]) -> int:
    """Hash what is reachable from `root`, breadth first, without entering `ignored_ids`."""
    visited_ids = set(ignored_ids)
    queue = deque([root])
    digest = 0
    for _ in range(_MAX_OBJECT_COUNT):
        if not queue:
            break
        value = queue.popleft()
        if isinstance(value, _SCALAR_TYPES):
            digest = hash((digest, value))
        elif id(value) not in visited_ids and not _is_ignored(value):
            visited_ids.add(id(value))
            summary, children = _inspect_object(value)
            digest = hash((digest, type(value), summary))
            queue.extend(islice(children, max(0, _MAX_OBJECT_COUNT - len(queue))))
    return digest


def _inspect_object(value: Any) -> tuple[object, Any]:
    """Return a hashable summary of `value` itself, and an iterable of the objects that it holds."""
    if isinstance(value, generators.get_generator_types()):
        return repr(generators.dump_state(value)), ()
    if _is_library_instance(value, "torch", "Tensor"):
        return (id(value), value._version), ()  # `_version` counts in-place operations.
    if _is_library_instance(value, "numpy", "ndarray"):
        stride = 1 + value.size // _MAX_ARRAY_SAMPLE_COUNT
        return zlib.crc32(value.flat[::stride].tobytes()), ()
    if _is_library_instance(value, "numpy", "generic"):
        return value.tobytes(), ()
    if isinstance(value, PurePath):  # Its attributes are caches.
        return os.fspath(value), ()
    if isinstance(value, Iterator):
        raise TypeError("the position of an iterator cannot be read")
    if isinstance(value, Mapping):
        return len(value), value.values()
    if isinstance(value, list | tuple | set | deque | bytearray):
        return len(value), value
    if hasattr(value, "__dict__"):
        return None, vars(value).values()
    return None, gc.get_referents(value)


def _is_library_instance(value: object, module_name: str, type_name: str) -> bool:
    """Check `value` against `type_name` without importing `module_name`."""
    return isinstance(value, getattr(sys.modules.get(module_name), type_name, ()))


def _is_ignored(value: object) -> bool:
    # Not imported here: its fork and exit handlers would run in every trial.
    logging = sys.modules.get("logging")
    if logging and isinstance(value, logging.Logger):
        return True
    return isinstance(value, _IGNORED_TYPES)
