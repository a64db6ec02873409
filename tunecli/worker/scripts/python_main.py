"""Running `python script.py` or `python -m module` in the current process."""

import builtins
import ctypes
import mmap
import os
import runpy
import signal
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any, NoReturn

from tunecli.model.package_paths import PACKAGE_DIRECTORY
from tunecli.worker.debugging import debug_exception
from tunecli.worker.import_order import ImportOrderChecker
from tunecli.worker.imports import ImportWatcher
from tunecli.worker.libraries import get_loaded_libraries
from tunecli.worker.main_module import reset_main_module
from tunecli.worker.processes import libc
from tunecli.worker.protocol import Job
from tunecli.worker.randomness.script_streams import watch_script_checkpoints
from tunecli.worker.scripts.adapters import install_adapters
from tunecli.worker.scripts.program import CommandResolver, PythonEntry, parse_python_path
from tunecli.worker.shutdown import exit_process
from tunecli.worker.snapshot_loader import export_python_path
from tunecli.worker.streams import reopen_streams

_SHARED_MEMORY_BYTES = 1 << 20
_IONBF = 2
#: Leading traceback from these files are removed, since `python script.py` would not show them.
_HIDDEN_FRAME_PREFIXES = (PACKAGE_DIRECTORY, "<frozen importlib")


class SharedImportWatcher(ImportWatcher):
    """Records the libraries that a forked script imports, for the parent process to read.

    Names are written at each import, because a script that is killed runs no exit handler. They
    go to shared memory, because the script could close or fill a pipe. Modules in `user_packages`
    are not recorded.
    """

    def __init__(self, user_packages: frozenset[str]) -> None:
        super().__init__()
        self._user_packages = user_packages
        self._memory = mmap.mmap(-1, _SHARED_MEMORY_BYTES)
        self._parent_pid = os.getpid()
        self._published_count = 0

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Publish the imports so far, then find module `name` as `ImportWatcher` does."""
        self.publish_imports()
        return super().find_spec(name, path, target)

    def publish_imports(self) -> None:
        """In the script: write the libraries imported since the last call to shared memory."""
        names = self.preloadable_modules[self._published_count :]
        self._published_count += len(names)
        if os.getppid() == self._parent_pid:  # Descendants of the script do not write.
            for name in get_loaded_libraries(names, self._user_packages):
                with suppress(ValueError):  # The shared memory is full.
                    self._memory.write(f"{name}\n".encode())

    def read_new_imports(self) -> tuple[str, ...]:
        """In the parent: return the library names published since the last call."""
        start = self._memory.tell()
        data_end = self._memory.find(b"\0", start)
        end = self._memory.rfind(b"\n", start, data_end) + 1  # The last name may be incomplete.
        return tuple(self._memory.read(max(0, end - start)).decode().split())


def run_as_main(
    entry: PythonEntry,
    argv: list[str],
    seed: int,
    import_watcher: ImportWatcher,
    user_packages: Collection[str] = (),
    initial_directory: str = ".",
    files_with_setup: frozenset[str] = frozenset(),
) -> NoReturn:
    """Run `entry` as `__main__`, and exit with its status.

    Args:
        entry: The script or module.
        argv: The complete command.
        seed: The trial's seed, for the global random generators.
        import_watcher: Seeds libraries as they are imported.
        user_packages: The user's top-level modules, which the script imports anew.
        initial_directory: The directory in which this interpreter resolved its PYTHONPATH.
        files_with_setup: The user's files that have set-up code before an import.
    """
    sys.orig_argv = argv
    program_name = "-m" if entry.is_module else entry.target
    sys.argv = [program_name, *argv[entry.first_argument_index :]]
    stale_paths = parse_python_path(os.path.abspath(initial_directory), os.environ)
    retained_paths = [path for path in sys.path if path not in stale_paths]
    sys.path[:] = [*entry.search_path, *retained_paths]
    for name in user_packages:
        sys.modules.pop(name, None)
    finders = [finder for finder in sys.meta_path if not isinstance(finder, ImportWatcher)]
    sys.meta_path[:] = [import_watcher, *finders]
    export_python_path()
    _unbuffer_output()
    import_watcher.seed_libraries(seed)
    watch_script_checkpoints(seed)
    install_adapters()
    if isinstance(import_watcher, SharedImportWatcher):
        import_watcher.start_recording(ImportOrderChecker(user_packages, files_with_setup))
    status = _execute_entry(entry)
    if isinstance(import_watcher, SharedImportWatcher):
        import_watcher.publish_imports()
    user_modules = import_watcher.get_requested_modules(user_packages)
    exit_process(["__main__", "__mp_main__", *user_modules], status)


def main(seed: int) -> NoReturn:
    """Run the command in `sys.argv[1:]` with `seed`, in a new interpreter that was not forked."""
    argv = sys.argv[1:]
    resolver = CommandResolver(Job(name="", spec_dir=".", log_files=("", "")))
    entry = resolver.resolve_python_entry([sys.executable, *argv[1:]])
    assert entry
    run_as_main(entry, argv, seed, ImportWatcher())


def _unbuffer_output() -> None:
    """Disable the buffering of Python's and C's standard output, as `python -u` does."""
    reopen_streams(unbuffered=True)
    with suppress(ValueError):  # Not every C library exports `stdout`.
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _IONBF, 0)


def _execute_entry(entry: PythonEntry) -> int:
    """Execute `entry` in a new `__main__` module, and return its exit status."""
    reset_main_module()
    module = sys.modules["__main__"]
    vars(module).update(__builtins__=builtins)
    try:
        if entry.is_module:
            runpy._run_module_as_main(entry.target)  # type: ignore[attr-defined]
        else:
            loader = SourceFileLoader("__main__", str(entry.path))
            vars(module).update(__file__=entry.path, __loader__=loader)
            if sys.version_info < (3, 15):
                vars(module).update(__cached__=None)
            exec(_compile_script(loader), vars(module))
    except SystemExit as exit:
        if exit.code is None or isinstance(exit.code, int):
            return (exit.code or 0) & 0xFF
        print(exit.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_code.co_filename.startswith(
            _HIDDEN_FRAME_PREFIXES
        ):
            traceback = traceback.tb_next
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        debug_exception(error)
        if isinstance(error, KeyboardInterrupt):
            return 128 + signal.SIGINT
        return 1
    return 0


def _compile_script(loader: SourceFileLoader) -> Any:
    """Compile the script from the run's source snapshot, which `loader` serves. Write no .pyc."""
    previous_setting = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        return loader.get_code("__main__")
    finally:
        sys.dont_write_bytecode = previous_setting
