"""Hooks in a script's own process, which send what it logs to the trial's worker.

There is one module for each library. It is imported once the script has imported that library.

`snapshot_loader` loads this package by path into any Python from 3.9, which may lack tunecli. So
its modules use relative imports, the standard library and their one library, and no newer syntax.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from . import connection

#: For each module that is hooked, the adapter whose `install_hooks` receives it.
_ADAPTER_BY_MODULE = {
    "wandb": "wandb",
    "tensorboard.summary.writer.event_file_writer": "tensorboard",
    "tensorboardX.event_file_writer": "tensorboard",
    "mlflow.tracking.client": "mlflow",
    "transformers.trainer": "transformers",
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
    "keras": "keras",
    "hydra._internal.hydra": "hydra",
}


def install_adapters() -> None:
    """Hook the libraries that the trial reads, now or when they are imported."""
    settings = connection.load_settings()
    if settings["synchronizes_output"]:
        _install_adapter("streams", sys)  # Also in a second call, for streams that were replaced.
    # By class name, since this package may also be loaded under another name.
    if any(type(finder).__name__ == _AdapterFinder.__name__ for finder in sys.meta_path):
        return
    adapters = {
        name: adapter
        for name, adapter in _ADAPTER_BY_MODULE.items()
        if adapter in settings["adapters"]
    }
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _AdapterFinder(adapters))
    for name, adapter in adapters.items():
        if name in sys.modules:
            _install_adapter(adapter, sys.modules[name])


def _install_adapter(adapter: str, module: ModuleType) -> None:
    try:
        importlib.import_module(f"{__name__}.{adapter}").install_hooks(module)
    except AttributeError as error:  # The script may not need this adapter, so it must still run.
        print(f"tunecli cannot read this version of {adapter}: {error}", file=sys.stderr)


class _AdapterFinder:
    """Installs an adapter when its module has been executed. `adapters` maps module to adapter."""

    def __init__(self, adapters: dict[str, str]) -> None:
        self._adapters = adapters

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._adapters:
            return None
        spec = PathFinder.find_spec(name, path)
        # A user's own keras.py, or the `wandb` directory of earlier runs, is not the library.
        if not (spec and spec.loader) or not ("." in name or spec.submodule_search_locations):
            return None
        original_exec_module = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            original_exec_module(module)
            _install_adapter(self._adapters[name], module)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
