"""Checks that a program's functions and objects can be pickled, and locates those that cannot."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Self

import cloudpickle
from msgspec import Struct

from tunecli.model.errors import TuneError
from tunecli.model.pickling import Pickler
from tunecli.model.serialization import describe_object, escape_control_characters
from tunecli.worker.libraries import is_library

_MAX_SEARCH_DEPTH = 20
_MAX_REPORTED_OBJECTS = 5
_MAX_ERROR_LENGTH = 300
#: The kinds of reference whose name is that of a variable in the user's code.
_VARIABLE_KINDS = ("captured variable", "global variable", "argument")
_FIX_HINT = (
    "Create it inside the function, or in setup(), or move that code to a separate module and "
    "import it."
)

#: The kind and name of each reference that leads from a value to an object inside it.
type _ReferencePath = tuple[tuple[str, Any], ...]

#: By module name, the number of open contexts that need the module pickled by value.
_by_value_counts: Counter[str] = Counter()
_by_value_lock = threading.Lock()


class _UnpicklableObject(Struct, frozen=True):
    #: Empty if the checked value itself is the cause.
    path: _ReferencePath
    error: str

    def get_variable_name(self) -> str:
        """Return the innermost variable in `path`, which must not be empty, or its first name."""
        for kind, name in reversed(self.path):
            if kind in _VARIABLE_KINDS:
                return str(name)
        _, first_name = self.path[0]
        return str(first_name)

    def __str__(self) -> str:
        text = self.error
        if self.path:
            location = " > ".join(f"{kind} {name!r}" for kind, name in self.path)
            text = f"{location}: {text}"
        return escape_control_characters(f"  {text}")


class PickleByValueContext:
    """Has cloudpickle copy the checked code that a new interpreter could not import, until exit."""

    def __init__(self) -> None:
        self._checked_module_names: set[str] = set()
        self._registered_modules: dict[str, ModuleType] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with _by_value_lock:
            for name, module in self._registered_modules.items():
                _by_value_counts[name] -= 1
                if not _by_value_counts[name]:
                    cloudpickle.unregister_pickle_by_value(module)

    def check_picklable(self, label: str, value: object) -> None:
        """Raise TuneError, which calls it `label`, if `value` cannot be pickled."""
        unpicklable_objects = self.find_unpicklable(value)
        if unpicklable_objects:
            raise TuneError(_format_report(label, unpicklable_objects))

    def find_unpicklable(self, value: object) -> list[_UnpicklableObject]:
        """Return the innermost objects that keep `value` from being pickled, if any do."""
        error = self._try_pickle(value)
        if error is None:
            return []
        causes = self._search_references(value, error, (), {id(value): value})
        return list(islice(causes, _MAX_REPORTED_OBJECTS)) or [_UnpicklableObject((), error)]

    def register_module(self, value: object) -> None:
        """Have the module that is or defines `value` pickled by value, if it is not importable."""
        if not isinstance(value, ModuleType | FunctionType | type):
            return
        name = value.__name__ if isinstance(value, ModuleType) else value.__module__
        module = sys.modules.get(name)
        if name in self._checked_module_names or not isinstance(module, ModuleType):
            return
        is_importable = _is_importable(name, module)
        self._checked_module_names.add(name)
        if is_importable:
            return
        with _by_value_lock:
            # A module that the program registered itself must stay registered after the run.
            if _by_value_counts[name] or name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                _by_value_counts[name] += 1
                self._registered_modules[name] = module

    def _try_pickle(self, value: object) -> str | None:
        """Return the error message from pickling `value`, or None on success."""
        try:
            with open(os.devnull, "wb") as null_file:
                _RegisteringPickler(null_file, self).dump(value)
        except Exception as error:
            return str(error)[:_MAX_ERROR_LENGTH] or type(error).__name__
        return None

    def _search_references(
        self, value: object, error: str, path: _ReferencePath, visited: dict[int, object]
    ) -> Iterator[_UnpicklableObject]:
        """Yield the causes of `error` inside `value`, or `value` if no reference explains it.

        `visited` keeps its objects alive, so that their ids stay unique.
        """
        is_cause = True
        references = _iterate_references(value) if len(path) < _MAX_SEARCH_DEPTH else ()
        for kind, name, child in references:
            if type(child) in (int, float, str):
                continue
            child_error = self._try_pickle(child)
            if child_error is None:
                continue
            if id(child) not in visited:
                is_cause = False
                visited[id(child)] = child
                child_path = (*path, (kind, name))
                yield from self._search_references(child, child_error, child_path, visited)
            elif isinstance(value, FunctionType | type | dict | list):
                is_cause = False  # These fail only through a reference, here one already visited.
        if is_cause:
            yield _UnpicklableObject(path, error)


class _RegisteringPickler(Pickler):
    def __init__(self, file: Any, context: PickleByValueContext) -> None:
        super().__init__(file)
        self._context = context

    def reducer_override(self, value: Any) -> Any:
        self._context.register_module(value)
        return super().reducer_override(value)


def diagnose_serialization(trainable: Any) -> bool | set[str]:
    """Print whether `trainable` can be pickled and, if not, which objects prevent it.

    Args:
        trainable: A function, class or other object. It is not called.

    Returns:
        True if it can be pickled, and otherwise the names of the unpicklable variables.
    """
    with PickleByValueContext() as context:
        unpicklable_objects = context.find_unpicklable(trainable)
    label = describe_object(trainable)
    if not unpicklable_objects:
        print(f"{label} can be pickled.")
        return True
    print(_format_report(label, unpicklable_objects))
    return {cause.get_variable_name() if cause.path else label for cause in unpicklable_objects}


def _format_report(label: str, unpicklable_objects: list[_UnpicklableObject]) -> str:
    heading = f"{label} cannot be pickled, which trials and resumes need. The cause:"
    return "\n".join([heading, *map(str, unpicklable_objects), _FIX_HINT])


def _is_importable(name: str, module: ModuleType) -> bool:
    """False for a module that was loaded by its path, as by pytest, or is still being imported."""
    top_level_name, *submodule_names = name.split(".")
    spec = module.__dict__.get("__spec__")
    if top_level_name == "__main__" or top_level_name in sys.stdlib_module_names:
        return True
    if spec is None or not spec.has_location:
        return True
    if getattr(spec, "_initializing", False):
        return False
    if is_library(spec):  # Even if another copy now precedes it, as Ray's copy of psutil does.
        return True
    found_spec = _find_top_level_spec(top_level_name)
    if found_spec and found_spec.origin and submodule_names:
        return True  # A regular package may load its submodules in any way.
    for submodule_name in submodule_names:
        if found_spec:
            search_path = list(found_spec.submodule_search_locations or ())
            found_spec = PathFinder.find_spec(submodule_name, search_path)
    if not found_spec or not found_spec.origin:
        return False
    return bool(os.path.realpath(found_spec.origin) == os.path.realpath(spec.origin))


def _find_top_level_spec(name: str) -> ModuleSpec | None:
    # Editable installs add finders. The one that pytest adds finds only what is on `sys.path`.
    for finder in list(sys.meta_path):
        if hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, None)
            if spec:
                return spec
    return None


def _iterate_references(value: object) -> Iterator[tuple[str, Any, object]]:
    """Yield the kind, name and target of each reference that pickling `value` may follow."""
    if isinstance(value, FunctionType):
        yield from _iterate_function_references(value)
    elif isinstance(value, partial):
        yield "function", describe_object(value.func), value.func
        for name, argument in (*enumerate(value.args), *value.keywords.items()):
            yield "argument", name, argument
    elif isinstance(value, MethodType):
        yield "argument", "self", value.__self__
    elif isinstance(value, classmethod | staticmethod):
        yield from _iterate_references(value.__func__)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield "key", key, item
    elif isinstance(value, list | tuple | set | frozenset):
        for index, item in enumerate(value):
            yield "item", index, item
    elif isinstance(value, type):
        for base_class in value.__bases__:
            yield "base class", base_class.__name__, base_class
    else:
        yield "class", type(value).__name__, type(value)
    for name, attribute in getattr(value, "__dict__", {}).items():
        if name not in ("__dict__", "__weakref__", "_abc_impl"):
            yield "attribute", name, attribute


def _iterate_function_references(function: FunctionType) -> Iterator[tuple[str, Any, object]]:
    code = function.__code__
    for name, closure_cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not assigned yet.
            yield "captured variable", name, closure_cell.cell_contents
    for name in dict.fromkeys(_iterate_global_names(code)):
        if name in function.__globals__:
            yield "global variable", name, function.__globals__[name]
    # Defaults belong to the last positional parameters.
    parameter_names = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(parameter_names, reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    for name, default in defaults.items():
        yield "argument", name, default


def _iterate_global_names(code: CodeType) -> Iterator[str]:
    from dis import get_instructions

    for instruction in get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_global_names(constant)
