"""Distinguishing installed libraries from the user's code."""

import os
import site
import sys
from importlib.machinery import ModuleSpec

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_LIBRARY_PREFIXES = tuple(
    directory + os.sep
    for directory in (_STANDARD_LIBRARY, *site.getsitepackages(), site.getusersitepackages())
)
#: Importing these has side effects that must happen in the trial's process, or not at all.
_NEVER_PRELOADED = ("__main__", "this", "antigravity", "readline", "mpi4py", "gevent", "eventlet")


def is_library(spec: ModuleSpec) -> bool:
    """Return whether the module of `spec` is in the standard library or an installed package."""
    if spec.origin in ("built-in", "frozen"):
        return True
    if spec.origin:
        return is_library_path(spec.origin)
    namespace_directories = spec.submodule_search_locations or ()
    return is_library_path(next(iter(namespace_directories), ""))


def is_library_path(path: str) -> bool:
    """Return whether `path` is in the standard library or in a site-packages directory."""
    return path.startswith(_LIBRARY_PREFIXES) or f"{os.sep}site-packages{os.sep}" in path


def may_preload(name: str) -> bool:
    """Return whether the fork server may import the module `name`."""
    return name.partition(".")[0] not in _NEVER_PRELOADED and not name.endswith(".__main__")


def get_loaded_libraries(names: list[str], user_packages: frozenset[str]) -> tuple[str, ...]:
    """Return the `names` that are imported modules of a library or tunecli, not `user_packages`."""
    libraries = []
    for name in dict.fromkeys(names):
        spec = getattr(sys.modules.get(name), "__spec__", None)
        top_name = name.partition(".")[0]
        if not isinstance(spec, ModuleSpec) or spec.name != name or top_name in user_packages:
            continue
        if top_name == "tunecli" or is_library(spec):
            libraries.append(name)
    return tuple(libraries)
