"""A trial's `__main__`, rebuilt from the calling program's functions and classes.

They arrive pickled by value. Plain `pickle`, and so `torch.save` and `multiprocessing`, can pickle
them again only if they are attributes of `__main__`.
"""

import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any


def reset_main_module() -> None:
    """Replace `__main__` with an empty module, which can be released when the trial ends."""
    module = ModuleType("__main__")
    sys.modules["__main__"] = module
    if "__mp_main__" in sys.modules:  # multiprocessing's alias, taken when it is imported.
        sys.modules["__mp_main__"] = module


def restore_definition(
    set_state: Callable[[Any, Any], object], name: str | None, definition: Any, state: Any
) -> None:
    """Finish unpickling `definition`, and bind it to `name` in `__main__` unless that is None."""
    set_state(definition, state)
    main = sys.modules["__main__"]
    if name is not None:
        setattr(main, name, definition)
    if isinstance(definition, FunctionType) and not hasattr(main, "__file__"):
        _set_origin(main, definition.__globals__)


def _set_origin(main: ModuleType, program_globals: dict[str, Any]) -> None:
    """Name the program's file, which a child started by `spawn` imports to find definitions."""
    path = program_globals.get("__file__")
    if program_globals.get("__name__") != "__main__" or not path or not os.path.isfile(path):
        return
    main.__file__ = path
    package = program_globals.get("__package__")
    if package:
        name = os.path.basename(path).removesuffix(".py")
        main.__spec__ = ModuleSpec(f"{package}.{name}", None, origin=path)
