"""Resolving registered names, `file.py:name` and `package.module:name` to objects."""

import os
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any

from tunecli.model.errors import TuneError, format_name_suggestion

SB3_ALGORITHMS = ("PPO", "A2C", "DQN", "SAC", "TD3", "DDPG")
RLLIB_ALGORITHMS = (
    *("PPO", "DQN", "SAC", "APPO", "IMPALA", "TQC", "DreamerV3"),
    *("BC", "MARWIL", "CQL", "IQL"),
)
BUILT_INS = {name: f"tunecli.rl.algorithms:{name}" for name in (*SB3_ALGORITHMS, *RLLIB_ALGORITHMS)}

trainables: dict[str, Callable[..., Any]] = {}
environments: dict[str, Callable[..., Any]] = {}


def resolve_trainable(run: Any) -> Any:
    """Return the reference, script, function or class that a spec's `run` denotes.

    Raises:
        TuneError: `run` is a string that is neither a known name nor a reference.
    """
    if not isinstance(run, str):
        return run
    if run in trainables:
        return trainables[run]
    if run in BUILT_INS:
        return BUILT_INS[run]
    if is_reference(run):
        return run
    if run.endswith(".py"):
        raise TuneError(
            f"'run' needs a function or class in that file, as in '{run}:train'. "
            f"To run it as a script, write 'command: python {run}'"
        )
    raise TuneError(
        f"unknown trainable {run!r}.{format_name_suggestion(run, trainables)} 'run' is "
        f"file.py:name, package.module:name, or one of {', '.join([*trainables, *BUILT_INS])}. "
        "To wrap another library's algorithm, see docs/reinforcement-learning.md"
    )


def register_trainable(name: str, trainable: Callable[..., Any]) -> None:
    """Register a trainable, so that a spec can refer to it as `run: name`.

    Args:
        name: The name to register. It overrides a built-in algorithm of the same name.
        trainable: A function or a `Trainable` subclass.
    """
    if not callable(trainable):
        raise TuneError(
            f"register_trainable({name!r}): trainable must be a function or class, "
            f"not {trainable!r}"
        )
    trainables[name] = trainable


def register_env(name: str, env_creator: Callable[..., Any]) -> None:
    """Register a reinforcement-learning environment, so that a spec can use `env: name`.

    Args:
        name: The name to register.
        env_creator: A function or class that takes `env_config` and returns the environment.
    """
    if not callable(env_creator):
        raise TuneError(
            f"register_env({name!r}): env_creator must be a function or class, not {env_creator!r}"
        )
    environments[name] = env_creator


def export_registrations(runs: Iterable[Any]) -> dict[str, dict[str, Callable[..., Any]]]:
    """Return what another process needs for `runs`: their registered names and all environments."""
    registrations = {}
    used = {run: trainables[run] for run in runs if isinstance(run, str) and run in trainables}
    if used:
        registrations["trainable"] = used
    if environments:
        registrations["environment"] = dict(environments)
    return registrations


def import_registrations(registrations: Any) -> None:
    """Add `registrations` from `export_registrations`, except names that are already registered."""
    for kind, table in (("trainable", trainables), ("environment", environments)):
        for name, value in registrations.get(kind, {}).items():
            table.setdefault(name, value)


def is_reference(value: object) -> bool:
    """Return whether `value` has the form `file.py:name` or `package.module:name`."""
    if not isinstance(value, str):
        return False
    location, _, name = value.rpartition(":")
    return _is_dotted_name(name) and (location.endswith(".py") or _is_dotted_name(location))


def get_reference_path(reference: str, base_dir: str) -> str | None:
    """Return the path of the file in `reference`, relative to `base_dir`, or None for a module.

    Raises:
        TuneError: The file does not exist.
    """
    location = reference.rpartition(":")[0]
    if not location.endswith(".py"):
        return None
    path = os.path.normpath(os.path.join(base_dir, os.path.expanduser(location)))
    if os.path.isfile(path):
        return path
    directory, file_name = os.path.split(path)
    candidates = []
    if os.path.isdir(directory):
        candidates = [name for name in os.listdir(directory) if name.endswith(".py")]
    suggestion = format_name_suggestion(file_name, candidates)
    raise TuneError(f"there is no file {path} (paths are relative to the spec).{suggestion}")


def find_import_root(path: str) -> tuple[str, str]:
    """Return the `sys.path` entry from which the file `path` is importable, and its module name."""
    directory, module_name = os.path.split(path.removesuffix(".py"))
    while os.path.isfile(os.path.join(directory, "__init__.py")):
        directory, package = os.path.split(directory)
        module_name = f"{package}.{module_name}"
    return directory, module_name


def get_search_path(reference: str, base_dir: str) -> list[str]:
    """Return the directories that the code of `reference` needs on `sys.path`."""
    path = get_reference_path(reference, base_dir)
    if path is None:
        return [base_dir]
    import_root, _ = find_import_root(path)
    return list(dict.fromkeys([import_root, os.path.dirname(path)]))


def locate_reference(reference: str, base_dir: str) -> tuple[list[str], ModuleSpec | None]:
    """Return the search path of `reference` and, if it names a file, that file's module spec."""
    search_path = get_search_path(reference, base_dir)
    path = get_reference_path(reference, base_dir)
    if path is None:
        return search_path, None
    # The real module name lets pickle and a spawned `multiprocessing` child import the file.
    _, module_name = find_import_root(path)
    if not _is_dotted_name(module_name):
        module_name = module_name.replace(".", "_")
    return search_path, spec_from_file_location(module_name, path)


def load_reference(reference: str, base_dir: str) -> Any:
    """Import and return the object that `reference` names. Paths are relative to `base_dir`.

    An exception from the user's module propagates unchanged.
    """
    location, _, name = reference.rpartition(":")
    search_path, spec = locate_reference(reference, base_dir)
    for directory in reversed(search_path):
        if directory not in sys.path:
            sys.path.insert(0, directory)
    target: Any = import_module(location) if spec is None else _import_file(spec)
    for attribute in name.split("."):
        if not hasattr(target, attribute):
            suggestion = format_name_suggestion(attribute, dir(target))
            raise TuneError(f"{location} has no {name!r}.{suggestion}")
        target = getattr(target, attribute)
    return target


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _import_file(spec: ModuleSpec) -> ModuleType:
    package = spec.name.rpartition(".")[0]
    if package:
        import_module(package)
    while spec.name in sys.modules:
        if getattr(sys.modules[spec.name], "__file__", None) == spec.origin:
            return sys.modules[spec.name]
        # A library, or another experiment's file, already has this module name.
        spec = spec_from_file_location(f"{spec.name}_", spec.origin) or spec
    assert isinstance(spec.loader, SourceFileLoader)
    code = spec.loader.get_code(spec.name)
    assert code
    module = module_from_spec(spec)
    sys.modules[spec.name] = module
    try:
        exec(code, module.__dict__)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module
