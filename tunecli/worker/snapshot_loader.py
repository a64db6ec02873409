"""Makes an interpreter read the user's source from a snapshot, under the files' original paths.

`__file__`, `sys.path` and the working directory do not change, so data files are found as usual.

A copy of this file is `sitecustomize.py` in the snapshot directory, which child processes get on
their PYTHONPATH. A child may be any Python from 3.8, without tunecli: import only light modules of
the standard library, and use no newer syntax.
"""

from __future__ import annotations

import _io
import io
import linecache
import marshal
import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, module_from_spec, spec_from_file_location
from types import CodeType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any

#: The contents of all files, concatenated.
CONTENT_FILE = "content"
#: A marshalled dict of each file's offset and size in `CONTENT_FILE`, by canonical path.
INDEX_FILE = "index"
#: Has a symbolic link to each copy that `get_script_path` has made in the user's directories.
COPY_LINK_DIRECTORY = "copies"
#: Names the snapshot directory for `tunecli_source.pth`.
DIRECTORY_VARIABLE = "TUNECLI_SOURCE"
#: In a script's descendants, the path of `scripts/adapters/__init__.py`.
ADAPTER_PATH_VARIABLE = "TUNECLI_ADAPTER_PATH"

_INTERPRETERS = ("sh", "bash", "dash", "zsh", "perl", "ruby", "node", "Rscript", "julia", "lua")


def get_canonical_path(path: str) -> str:
    """Return `path` with the symbolic links among its directories resolved."""
    directory, name = os.path.split(path)
    return os.path.join(os.path.realpath(directory), name)


def install_snapshot(directory: str) -> FrozenSource:
    """Make this process and its descendants use the snapshot in `directory`, and return it."""
    for snapshot in _get_installed_snapshots():
        if snapshot.directory == directory:  # By `sitecustomize`.
            return snapshot
    snapshot = FrozenSource(directory)
    snapshot.install_hooks()
    return snapshot


def _get_installed_snapshots() -> list[FrozenSource]:
    """Match by class name, since the `sitecustomize` copy of this module has another class."""
    finders: list[Any] = sys.meta_path
    return [finder for finder in finders if type(finder).__name__ == "FrozenSource"]


def export_python_path() -> None:
    """Make child processes use the snapshot. Call it again after PYTHONPATH is assigned."""
    for snapshot in _get_installed_snapshots():
        # Not through `os.environ`, in which the user's code should find its own value.
        os.putenv("PYTHONPATH", snapshot.prepend_directory(os.environ.get("PYTHONPATH", "")))
        os.putenv(DIRECTORY_VARIABLE, snapshot.directory)


class FrozenSource:
    """The snapshot in `directory`. `install_hooks` makes this process and its children use it."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        with open(os.path.join(directory, INDEX_FILE), "rb") as file:
            self._index: dict[str, tuple[int, int]] = marshal.loads(file.read())
        self._file_names = {os.path.basename(path) for path in self._index}
        self._module_names = {name[:-3] for name in self._file_names if name.endswith(".py")}
        for path in self._index:
            if path.endswith("__init__.py"):
                self._module_names.add(os.path.basename(os.path.dirname(path)))
        self._compiled: dict[str, CodeType] = {}

    def install_hooks(self) -> None:
        """Redirect imports, `runpy`, the source lines of tracebacks, and child processes."""
        self._redirect_reads()
        self._redirect_source_lines()
        if "subprocess" in sys.modules:
            self._redirect_subprocesses(sys.modules["subprocess"].Popen)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        export_python_path()

    def read_file(self, path: str) -> bytes | None:
        """Return the snapshot's content of `path`, or None if it has no such file."""
        location = self._get_location(path)
        if location is None:
            return None
        with open(os.path.join(self.directory, CONTENT_FILE), "rb") as file:
            file.seek(location[0])
            return file.read(location[1])

    def compile_files(self, paths: Iterable[str]) -> None:
        """Compile the Python files among `paths` now, so that forks need not."""
        for path in paths:
            if path.endswith(".py") and self._get_location(path):
                with suppress(SyntaxError, ValueError):  # The trial will get the same error.
                    self._get_code(path)

    def prepend_directory(self, python_path: str) -> str:
        """Return `python_path`, a value of PYTHONPATH, with the snapshot directory first."""
        if not python_path:
            return self.directory
        return self.directory + os.pathsep + python_path

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        """Find a module of the snapshot whose file has been deleted or renamed."""
        if name == "subprocess":
            return self._find_subprocess_spec()
        last_name = name.rpartition(".")[2]
        if last_name not in self._module_names:
            return None
        if path is None:
            path = sys.path
        entries = [entry for entry in path if type(entry) is str]
        for index, entry in enumerate(entries):
            for suffix in (os.sep + "__init__.py", ".py"):
                candidate = os.path.join(entry or os.getcwd(), last_name + suffix)
                if not self._get_location(candidate):
                    continue
                if os.path.exists(candidate):
                    return None
                earlier_spec = PathFinder.find_spec(name, entries[:index])
                if earlier_spec and earlier_spec.origin:
                    return None
                return spec_from_file_location(name, candidate)
        return None

    def is_modified(self, path: str) -> bool:
        """Return whether `path` is in the snapshot, and has other content or none on disk."""
        content = self.read_file(path)
        if content is None:
            return False
        with suppress(OSError), open(path, "rb") as file:
            return file.read() != content
        return True

    def get_script_path(self, path: str, working_directory: str) -> str:
        """Return `path`, or if that script was modified, the path of a copy from the snapshot.

        The copy is in the same directory, so that `dirname $0` and its equivalents do not change.
        """
        absolute_path = os.path.join(working_directory, path)
        if not self.is_modified(absolute_path):
            return path
        directory, name = os.path.split(get_canonical_path(absolute_path))
        copy_path = os.path.join(directory, f".{os.path.basename(self.directory)}-{name}")
        if not os.path.exists(copy_path):
            link_name = str(self._get_location(absolute_path))
            with suppress(FileExistsError):
                os.symlink(copy_path, os.path.join(self.directory, COPY_LINK_DIRECTORY, link_name))
            _write_atomically(copy_path, self.read_file(absolute_path) or b"")
        return copy_path

    def redirect_main_script(self) -> None:
        """While `python script.py` starts, make it run the snapshot's version of the script."""
        if not getattr(sys, "argv", None):
            return
        argument = sys.argv[0]
        if not self.is_modified(argument):
            return
        path = os.path.join(os.getcwd(), argument)
        # The interpreter opens a script in C, unless its path has an importer, as a zip file has.
        importer = _MainScriptImporter(path, self._get_code(path))
        sys.path_importer_cache[path] = sys.path_importer_cache[argument] = importer

    def _get_location(self, path: object) -> tuple[int, int] | None:
        if not isinstance(path, str) or os.path.basename(path) not in self._file_names:
            return None
        return self._index.get(path) or self._index.get(get_canonical_path(path))

    def _get_code(self, path: str) -> CodeType:
        """Compile `path` with the snapshot's cache: `__pycache__` belongs to the file on disk."""
        key = os.path.abspath(path)
        if key in self._compiled:
            return self._compiled[key]
        name = f"{self._get_location(path)}.{sys.implementation.cache_tag}.{sys.flags.optimize}"
        cache_path = os.path.join(self.directory, name)
        code: CodeType | None = None
        with suppress(OSError), open(cache_path, "rb") as file:
            code = marshal.loads(file.read())
        if code is None or code.co_filename != path:
            code = compile(self.read_file(path) or b"", path, "exec", dont_inherit=True)
            with suppress(OSError):
                _write_atomically(cache_path, marshal.dumps(code))
        self._compiled[key] = code
        return code

    def _redirect_reads(self) -> None:
        original_open_code = io.open_code
        original_get_code = SourceFileLoader.get_code

        def open_code(path: str) -> Any:
            content = self.read_file(path)
            if content is None:
                return original_open_code(path)
            return io.BytesIO(content)

        def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
            path = os.fspath(loader.path)
            if not self._get_location(path):
                return original_get_code(loader, fullname)
            if type(loader) is SourceFileLoader:
                return self._get_code(path)
            # A subclass, such as a run-time type checker's, may transform the source.
            return loader.source_to_code(loader.get_data(path), path)

        io.open_code = _io.open_code = open_code
        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]

    def _redirect_source_lines(self) -> None:
        original_update_cache = linecache.updatecache

        def update_cache(filename: str, module_globals: Any = None) -> list[str]:
            content = self.read_file(filename)
            if content is None:
                return original_update_cache(filename, module_globals)
            lines: list[str] = []
            with suppress(SyntaxError, UnicodeError):
                text = decode_source(content)
                if not text.endswith("\n"):
                    text += "\n"
                lines = io.StringIO(text).readlines()
            # `checkcache` does not compare an entry without a modification time with the disk.
            linecache.cache[filename] = (len(content), None, lines, filename)
            return lines

        linecache.updatecache = update_cache

    def _find_subprocess_spec(self) -> ModuleSpec | None:
        """Patch `subprocess` once it is loaded. Importing it would slow down every child."""
        spec = PathFinder.find_spec("subprocess")
        if spec and spec.loader:
            original_exec_module = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                original_exec_module(module)
                self._redirect_subprocesses(module.Popen)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def _redirect_subprocesses(self, popen_class: Any) -> None:
        original_execute_child = popen_class._execute_child

        def execute_child(process: Any, command: Any, executable: Any, *arguments: Any) -> None:
            preexec_fn, close_fds, pass_fds, cwd, environment, *others = arguments
            if environment is None:
                export_python_path()
            else:
                environment = {os.fsdecode(key): value for key, value in environment.items()}
                python_path = os.fsdecode(environment.get("PYTHONPATH", ""))
                environment["PYTHONPATH"] = self.prepend_directory(python_path)
                environment[DIRECTORY_VARIABLE] = self.directory
            working_directory = os.fsdecode(cwd or "")
            if isinstance(command, (list, tuple)):
                command = self._replace_scripts(command, working_directory)
            if executable is not None:
                executable = self._replace_scripts([executable], working_directory)[0]
            arguments = (preexec_fn, close_fds, pass_fds, cwd, environment, *others)
            original_execute_child(process, command, executable, *arguments)

        popen_class._execute_child = execute_child

    def _replace_scripts(self, command: Sequence[Any], working_directory: str) -> list[str]:
        """Replace the program, and the first operand of an interpreter, if they were modified."""
        words = [os.fsdecode(word) for word in command]
        follows_interpreter = False
        for index, word in enumerate(words):
            is_program = index == 0 and os.sep in word and not word.endswith(".py")
            if is_program or follows_interpreter:
                words[index] = self.get_script_path(word, working_directory)
            if not word.startswith("-"):
                follows_interpreter = os.path.basename(word) in _INTERPRETERS
        return words


class _MainScriptImporter:
    """Provides a `__main__` that runs `code` with the attributes of `python path`."""

    def __init__(self, path: str, code: CodeType) -> None:
        self._path = path
        self._code = code

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        if name != "__main__":
            return None
        return ModuleSpec(name, self, origin=self._path)  # type: ignore[arg-type]

    def get_code(self, name: str) -> CodeType:
        return compile("__loader__.run_script(globals())", "<snapshot>", "exec")

    def run_script(self, namespace: dict[str, Any]) -> None:
        for key, importer in list(sys.path_importer_cache.items()):
            if importer is self:
                del sys.path_importer_cache[key]
        del sys.path[0]
        if not getattr(sys.flags, "safe_path", False):
            sys.path.insert(0, os.path.dirname(os.path.realpath(self._path)))
        loader = SourceFileLoader("__main__", self._path)
        namespace.update(__spec__=None, __package__=None, __loader__=loader)
        exec(self._code, namespace)


def _write_atomically(path: str, content: bytes) -> None:
    temporary_path = f"{path}.{os.urandom(4).hex()}"
    with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o700), "wb") as file:
        file.write(content)
    os.replace(temporary_path, path)


def _install_script_adapters() -> None:
    """Load the adapters by path, since this interpreter may not have tunecli."""
    path = os.environ.get(ADAPTER_PATH_VARIABLE)
    if not path or sys.version_info < (3, 9):
        return
    spec = spec_from_file_location("_tunecli_adapters", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.install_adapters()


def _initialize_child_process() -> None:
    directory = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != directory]
    entries = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    entries = [entry for entry in entries if entry != directory]
    if entries:
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    install_snapshot(directory).redirect_main_script()
    _install_script_adapters()
    # Import the `sitecustomize` that this one shadows. `site` ignores the error if there is none.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


if __name__ == "sitecustomize":
    _initialize_child_process()
