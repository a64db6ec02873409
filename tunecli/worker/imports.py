"""Watching a trial's imports, to configure libraries when they load and record what to preload."""

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType

from tunecli.worker.child_processes import set_default_start_method
from tunecli.worker.import_order import ImportOrderChecker
from tunecli.worker.lightning_internals import LAUNCHER_MODULES, patch_launcher
from tunecli.worker.randomness import library_generators, streams

#: The function that seeds each module's global generator.
_SEEDERS = {"random": "seed", "numpy.random": "seed", "torch": "manual_seed"}
_CONFIGURED_MODULES = (*_SEEDERS, "multiprocessing", *LAUNCHER_MODULES)


class ImportWatcher:
    """A finder for the front of `sys.meta_path`. It observes imports and delegates the search.

    Args:
        start_method: The default for `multiprocessing`, if the calling program has set one.
    """

    def __init__(self, start_method: str | None = None) -> None:
        self.requested: list[str] = []
        #: The modules that were requested before any import that followed the user's set-up.
        #: Later modules are excluded too, since they might import the one that needs set-up.
        self.preloadable_modules: list[str] = []
        self._seed: int | None = None
        self._start_method = start_method
        self._order_checker: ImportOrderChecker | None = None

    def seed_libraries(self, seed: int) -> None:
        """Seed the imported libraries with a trial's `seed`, and others when they are imported."""
        is_first_trial = self._seed is None
        self._seed = seed
        streams.reset_streams()
        library_generators.seed_generators(seed)
        for name in _SEEDERS:
            self._configure_module(name)
        if is_first_trial:
            self._configure_module("multiprocessing")

    def start_recording(self, checker: ImportOrderChecker) -> None:
        """Add to `preloadable_modules` until `checker` finds an import that follows set-up."""
        self._order_checker = checker

    def get_requested_modules(self, packages: Collection[str]) -> list[str]:
        """Return the top-level `packages`, and their submodules that have been requested."""
        modules = [*packages]
        for name in self.requested:
            if name.partition(".")[0] in packages:
                modules.append(name)
        return modules

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Record the import of `name`. Return a spec only for a module that needs configuring."""
        self.requested.append(name)
        library_generators.register_import(name)
        self._record_if_preloadable(name)
        if name not in _CONFIGURED_MODULES:
            return None
        spec = _find_spec_with_other_finders(name, path, target)
        if spec and spec.loader:
            original_exec_module = spec.loader.exec_module

            def execute_and_configure(module: ModuleType) -> None:
                original_exec_module(module)
                if module.__name__ == name:
                    self._configure_module(name)

            spec.loader.exec_module = execute_and_configure  # type: ignore[method-assign]
        return spec

    def _record_if_preloadable(self, name: str) -> None:
        checker = self._order_checker
        if checker is None:
            return
        frame = sys._getframe()
        while frame.f_back and frame.f_locals.get("self") is self:
            frame = frame.f_back
        if checker.follows_setup(name, frame):
            self._order_checker = None
        else:
            self.preloadable_modules.append(name)

    def _configure_module(self, name: str) -> None:
        module = sys.modules.get(name)
        if name in LAUNCHER_MODULES:
            patch_launcher(module)
            return
        if module:
            library_generators.instrument_module(name)
        if self._seed is None:
            return
        if name == "multiprocessing":
            if hasattr(module, "get_context"):
                set_default_start_method(module, self._start_method)
            return
        seed_function = getattr(module, _SEEDERS[name], None)
        if seed_function:
            seed_function(library_generators.import_seed)


def _find_spec_with_other_finders(
    name: str, path: Sequence[str] | None, target: ModuleType | None
) -> ModuleSpec | None:
    for finder in sys.meta_path:
        if not isinstance(finder, ImportWatcher):
            spec = finder.find_spec(name, path, target)
            if spec:
                return spec
    return None


@contextmanager
def register_library_generators() -> Iterator[None]:
    """Register the generators that imports in this block create, for each trial to seed."""
    watcher = ImportWatcher()
    library_generators.import_seed = None
    for name in _SEEDERS.keys() & sys.modules.keys():
        library_generators.instrument_module(name)
    sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        sys.meta_path.remove(watcher)
    library_generators.register_new_generators()
