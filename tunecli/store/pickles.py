"""Stores the Python objects of specs and configs, each pickled once, for a resume to load."""

import os
import pickle
import re
import sys
from contextlib import suppress
from hashlib import blake2b
from types import CodeType, SimpleNamespace
from typing import IO, Any, NoReturn

from tunecli.model import file_names
from tunecli.model.errors import TuneError
from tunecli.model.serialization import describe_object
from tunecli.store import paths
from tunecli.store.bytecode import (
    PYTHON_VERSION,
    VERSION_TRAILER,
    ForeignBytecodeError,
    infer_python_version,
    read_version_trailer,
)
from tunecli.store.moved_names import get_current_name, rename_attributes

#: A file with this suffix holds the name of the object that superseded the object of its stem.
_SUCCESSOR_SUFFIX = ".successor"
_MODULE_PREFIX = re.compile(r"<[\w.<>]+\.(?=\w+ object>)")


class Unpickler(pickle.Unpickler):
    """Loads from a seekable `file`. Raises ForeignBytecodeError for another Python's bytecode.

    Classes that this process defined itself are not modified: cloudpickle would replace their
    methods with copies that no longer see the program's globals.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._python_version = read_version_trailer(file)
        super().__init__(file)
        library = sys.modules.get("cloudpickle.cloudpickle")
        self._defined_classes = set(getattr(library, "_DYNAMIC_CLASS_TRACKER_BY_CLASS", ()))

    def load(self) -> Any:
        """Return the unpickled value, with attributes of tunecli 0.1.0 renamed."""
        value = super().load()
        if self._python_version is None:
            # The memo holds every object that was loaded, however deeply it is nested.
            for loaded_object in self.memo.copy().values():
                rename_attributes(loaded_object)
        return value

    def find_class(self, module: str, name: str, /) -> Any:
        """Return the definition that the pickle calls `module` and `name`, even if it moved."""
        if self._python_version is None:  # Only tunecli 0.1.0 wrote pickles without a trailer.
            module, name = get_current_name(module, name)
        found = super().find_class(module, name)
        defined_classes = self._defined_classes
        if module.startswith("cloudpickle") and name == "_class_setstate":
            return lambda class_, state: (
                class_ if class_ in defined_classes else found(class_, state)
            )
        if module.startswith("cloudpickle") and name == "_builtin_type":
            return lambda type_name: (
                self._build_code if type_name == "CodeType" else found(type_name)
            )
        return found

    def _build_code(self, *arguments: Any) -> CodeType:
        """Check the version first: even constructing a code object reads its instructions."""
        bytecode = next(argument for argument in arguments if isinstance(argument, bytes))
        python_version = self._python_version or infer_python_version(bytecode)
        if python_version != PYTHON_VERSION:
            raise ForeignBytecodeError(python_version)
        return CodeType(*arguments)


class ForeignObject:
    """A placeholder for the stored object `name`, which holds bytecode of `python_version`.

    It prints as the object's recorded `description`. A trial that receives one fails.
    """

    def __init__(self, name: str, description: object, python_version: str) -> None:
        self.name = name
        self.description = description
        self.python_version = python_version

    def __repr__(self) -> str:
        return str(self.description)

    def __reduce__(self) -> tuple[Any, ...]:
        return _raise_foreign_object, (repr(self), self.python_version)


def _raise_foreign_object(description: str, python_version: str) -> NoReturn:
    raise TuneError(
        f"the config value {description} was pickled by Python {python_version}, and Python "
        f"{PYTHON_VERSION} cannot run it. Run 'tunecli resume --retry-errored' with that version"
    )


def _pickle_in_parts(value: object) -> list[Any]:
    """Return the pickle of `value` in parts. A large array is one part, and is not copied."""
    from tunecli.model.pickling import Pickler

    parts: list[Any] = []
    Pickler(SimpleNamespace(write=parts.append)).dump(value)
    parts.append(VERSION_TRAILER)
    return [part.raw() if type(part) is pickle.PickleBuffer else part for part in parts]


def normalize_description(description: object) -> str:
    """Return an object's `description` without its class's module, which may have been renamed."""
    return _MODULE_PREFIX.sub("<", str(description))


def _group_object_names(packed: Any, path: tuple[str, ...] = ()) -> dict[Any, list[str]]:
    """Group by mapping keys and description. List indices are ignored, since a grid can grow."""
    if type(packed) is dict and "$object" in packed:
        name, description = packed["$object"]
        return {(path, normalize_description(description)): [name]}
    children = []
    if type(packed) is dict:
        children = [((*path, key), item) for key, item in packed.items()]
    elif type(packed) is list:
        children = [(path, item) for item in packed]
    groups: dict[Any, list[str]] = {}
    for child_path, item in children:
        for key, names in _group_object_names(item, child_path).items():
            groups.setdefault(key, []).extend(names)
    return groups


class PickleStore:
    """Reads and writes the pickles in `objects/` of `experiment_directory`, and caches them."""

    def __init__(self, experiment_directory: str) -> None:
        self._directory = os.path.join(experiment_directory, file_names.OBJECTS)
        self._names_by_id: dict[int, str] = {}
        self._objects_by_name: dict[str, object] = {}
        #: Keeps the objects alive, because an id is unique only during its object's lifetime.
        self._referenced_objects: list[object] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the cache, so that an `ExperimentAnalysis` is pickled without the loaded objects."""
        return type(self), (os.path.dirname(self._directory),)

    def put_object(self, value: object) -> str:
        """Store `value` under the digest of its pickle, and return that name."""
        if id(value) not in self._names_by_id:
            parts = _pickle_in_parts(value)
            digest = blake2b(digest_size=12)
            for part in parts:
                digest.update(part)
            name = digest.hexdigest()
            os.makedirs(self._directory, exist_ok=True)
            if not os.path.exists(self._get_path(name)):
                paths.write_atomically(self._get_path(name), *parts)
            self._cache_object(name, value)
        return self._names_by_id[id(value)]

    def put_named_object(self, name: str, value: object) -> None:
        """Store `value` under the fixed `name`, replacing any object of that name."""
        os.makedirs(self._directory, exist_ok=True)
        paths.write_atomically(self._get_path(name), *_pickle_in_parts(value))

    def has_object(self, name: str) -> bool:
        """Return whether the object `name` is stored."""
        return os.path.exists(self._get_path(name))

    def load_object(self, name: str, description: object = "") -> object:
        """Return the object `name`.

        If it holds another Python's bytecode, return the first loadable object that superseded it,
        or else a `ForeignObject` with `description`.
        """
        visited = set()
        while True:
            value = self._load_cached(name, description)
            visited.add(name)
            if not isinstance(value, ForeignObject):
                return value
            successor = self._read_successor(name)
            if successor is None or successor in visited:
                return value
            name = successor

    def replace_foreign(self, foreign: ForeignObject, replacement: object) -> None:
        """Make `load_object` return `replacement` instead of `foreign`. Writes nothing."""
        self._objects_by_name[foreign.name] = replacement

    def record_successors(self, old_spec: dict[str, Any], new_spec: dict[str, Any]) -> None:
        """Record which object of the packed `new_spec` supersedes each one of `old_spec`.

        The journal keeps the old names, whose pickles another Python version may not load.
        """
        old_names = _group_object_names(old_spec)
        for key, new_names in _group_object_names(new_spec).items():
            for name in new_names:
                with suppress(FileNotFoundError):
                    os.unlink(self._get_path(name, _SUCCESSOR_SUFFIX))
            for old_name, new_name in zip(old_names.get(key, ()), new_names, strict=False):
                if old_name not in new_names:
                    paths.write_atomically(
                        self._get_path(old_name, _SUCCESSOR_SUFFIX), new_name.encode()
                    )

    def _load_cached(self, name: str, description: object) -> object:
        if name not in self._objects_by_name:
            try:
                with open(self._get_path(name), "rb") as file:
                    self._cache_object(name, Unpickler(file).load())
            except ForeignBytecodeError as error:
                self._cache_object(name, ForeignObject(name, description, error.python_version))
            except Exception as error:
                raise TuneError(
                    f"cannot load {self._get_path(name)}, a Python object of this experiment: "
                    f"{describe_object(error)}"
                ) from error
        return self._objects_by_name[name]

    def _read_successor(self, name: str) -> str | None:
        try:
            with open(self._get_path(name, _SUCCESSOR_SUFFIX), encoding="ascii") as file:
                return file.read()
        except FileNotFoundError:
            return None

    def _cache_object(self, name: str, value: object) -> None:
        self._names_by_id[id(value)] = name
        self._objects_by_name.setdefault(name, value)
        self._referenced_objects.append(value)

    def _get_path(self, name: str, suffix: str = ".pkl") -> str:
        return os.path.join(self._directory, f"{os.path.basename(name)}{suffix}")
