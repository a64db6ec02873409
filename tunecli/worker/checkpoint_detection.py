"""Deciding whether a function trainable can checkpoint, without calling it.

The decision has two stages. The runner searches the user's source and the trainable's pickle for
the names of the checkpoint API, and stores the outcome in `WorkerConfig.mentions_checkpoints`.
A name may belong to another function of the same file, so the worker that has loaded the function
then checks that the function can reach such a call. In case of doubt the answer is yes.
"""

import re
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tunecli.worker.function_signature import get_second_parameter
from tunecli.worker.protocol import WorkerConfig

_API_NAMES = frozenset({"get_checkpoint", "checkpoint_dir"})
#: `checkpoint_dir` counts only as a call, because it is also a common variable name.
_API_USE_IN_SOURCE = re.compile(rb"\bget_checkpoint\b|\bcheckpoint_dir\s*\(")


def source_mentions_checkpoints(source: bytes) -> bool:
    """Return whether the Python `source` of a file uses the checkpoint API."""
    return b"checkpoint" in source and bool(_API_USE_IN_SOURCE.search(source))


def pickle_mentions_checkpoints(pickled: bytes) -> bool:
    """Return whether `pickled`, which may hold functions by value, names the checkpoint API."""
    return any(name.encode() in pickled for name in _API_NAMES)


def can_function_checkpoint(function: Callable[..., Any], config: WorkerConfig) -> bool:
    """Return whether `function`, loaded by a worker with `config`, may use checkpoints.

    Raises:
        TuneError: `function` cannot be called as a trainable.
    """
    if get_second_parameter(function) == "checkpoint_dir":
        return True
    return config.mentions_checkpoints and _may_reach_api(function, config.user_packages)


def _may_reach_api(trainable: object, user_packages: Container[str]) -> bool:
    """Return False only if `trainable` refers to nothing but data, libraries and such functions."""
    pending = [trainable]
    visited_ids = set()
    while pending:
        value = pending.pop()
        if id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        is_user_code = value is trainable or _is_user_object(value, user_packages)
        if isinstance(value, FunctionType) and is_user_code:
            names = set(_iter_names(value.__code__))
            if names & _API_NAMES:
                return True
            if any(name in user_packages and name not in sys.modules for name in names):
                return True  # It imports a module of the user's, which cannot be inspected yet.
            pending += _get_referenced_objects(value, names)
        elif isinstance(value, partial):
            pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, dict):
            pending += filter(callable, value.values())
        elif isinstance(value, list | tuple):
            pending += filter(callable, value)
        elif is_user_code or getattr(value, "__name__", None) in _API_NAMES:
            return True
        elif isinstance(value, FunctionType):  # A library's decorator may wrap the user's function.
            pending.append(getattr(value, "__wrapped__", None))
    return False


def _is_user_object(value: object, user_packages: Container[str]) -> bool:
    if isinstance(value, ModuleType):
        module_name = value.__name__
    else:
        module_name = str(getattr(value, "__module__", ""))
    return module_name == "__main__" or module_name.partition(".")[0] in user_packages


def _get_referenced_objects(function: FunctionType, names: set[str]) -> list[object]:
    """Return the globals and modules with the given `names`, and the closure of `function`."""
    objects = [function.__globals__.get(name, sys.modules.get(name)) for name in names]
    for closure_cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has not been assigned.
            objects.append(closure_cell.cell_contents)
    return objects


def _iter_names(code: CodeType) -> Iterator[str]:
    """Yield the globals, attributes and top-level modules that `code` and nested code name."""
    for name in code.co_names:
        yield name.partition(".")[0]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)
