"""Resolving a command's program, and detecting Python code for tunecli's interpreter."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec

from msgspec import Struct

from tunecli.model.errors import TuneError
from tunecli.worker.protocol import Job

PYTHON_NAME = re.compile(r"python[\d.]*")

#: The program names that mean tunecli's interpreter by default.
_INTERPRETER_NAMES = ("python", "python3", f"python3.{sys.version_info.minor}")
_INTERPRETER_DIRECTORY = os.path.dirname(sys.executable)
#: pipx and `uv tool` write these files in an environment that contains only the tool.
_TOOL_ENVIRONMENT_FILES = ("pipx_metadata.json", "uv-receipt.toml")


class PythonEntry(Struct, frozen=True):
    """The entry point of `python script.py` or `python -m module`."""

    #: The script's path as the command has it, or the module's name.
    target: str
    is_module: bool
    #: The index in the command of the script's first argument.
    first_argument_index: int
    #: The entries that the interpreter would prepend to `sys.path`.
    search_path: tuple[str, ...]
    #: The file that runs as `__main__`, or None if the module was not found.
    path: str | None
    #: The package that contains `path`.
    package: str = ""


class CommandResolver:
    """Finds programs as seen from the working directory and environment variables of `job`."""

    def __init__(self, job: Job) -> None:
        self.working_directory = os.path.realpath(job.working_dir or job.spec_dir)
        self._variables = {**os.environ, **job.env_vars}
        self._job_python_path = job.python_path
        self._job_sets_path = "PATH" in job.env_vars

    def find_on_path(self, name: str) -> str | None:
        """Return the executable called `name` on the job's PATH, or None."""
        directories = [
            os.path.join(self.working_directory, entry)
            for entry in os.get_exec_path(self._variables)
        ]
        return shutil.which(name, path=os.pathsep.join(directories))

    def resolve_program(self, name: str) -> str:
        """Return the file to execute for `name`, or raise TuneError.

        Programs in tunecli's environment are found even if that environment is not activated.
        """
        if os.sep in name:
            path = shutil.which(os.path.join(self.working_directory, name))
        else:
            path = self.find_on_path(name)
            if name in _INTERPRETER_NAMES and not (path and self._is_user_selected(path)):
                return sys.executable
            path = path or shutil.which(name, path=_INTERPRETER_DIRECTORY)
        if path is None:
            raise TuneError(self._describe_missing_program(name))
        return path

    def resolve_python_entry(self, argv: Sequence[str]) -> PythonEntry | None:
        """Return the script or module that `argv` runs in tunecli's interpreter.

        Returns None for any other program, or if the interpreter has an option other than `-u`.
        """
        is_python = argv and PYTHON_NAME.fullmatch(os.path.basename(argv[0]))
        if not (is_python and is_current_interpreter(self.resolve_program(argv[0]))):
            return None
        index = 2 if argv[1:2] == ["-u"] else 1
        if index >= len(argv):
            return None
        target = argv[index]
        if target == "-m" and index + 1 < len(argv) and argv[index + 1]:
            module = argv[index + 1]
            search_path = self._build_search_path(self.working_directory)
            directories = [*search_path, *sys.path, *self._job_python_path]
            main_file, package = _find_main_file(module, directories)
            return PythonEntry(module, True, index + 2, search_path, main_file, package)
        if target.startswith("-") or not target.endswith(".py"):
            return None
        path = os.path.join(self.working_directory, target)
        search_path = self._build_search_path(os.path.dirname(os.path.realpath(path)))
        return PythonEntry(target, False, index + 1, search_path, path)

    def _build_search_path(self, script_directory: str) -> tuple[str, ...]:
        directories = parse_python_path(self.working_directory, self._variables)
        if not self._variables.get("PYTHONSAFEPATH"):
            directories.insert(0, script_directory)
        return tuple(directories)

    def _is_user_selected(self, interpreter: str) -> bool:
        """Return whether `interpreter`, found on the PATH, takes precedence over tunecli's."""
        prefix = os.path.dirname(os.path.dirname(interpreter))
        if self._job_sets_path or os.path.exists(os.path.join(prefix, "pyvenv.cfg")):
            return True
        is_conda_environment = prefix == self._variables.get("CONDA_PREFIX")
        if is_conda_environment and self._variables.get("CONDA_DEFAULT_ENV") != "base":
            return True
        return any(
            os.path.exists(os.path.join(sys.prefix, name)) for name in _TOOL_ENVIRONMENT_FILES
        )

    def _describe_missing_program(self, name: str) -> str:
        path = os.path.normpath(os.path.join(self.working_directory, name))
        if os.path.isfile(path):
            fix = f"Write ./{name}" if os.access(path, os.X_OK) else "Make it executable (chmod +x)"
            return f"{name} cannot be executed as written. {fix}, or put its interpreter before it"
        if os.sep in name:
            return f"there is no program at {path}"
        return f"there is no program named {name!r} on the PATH"


def is_current_interpreter(program: str) -> bool:
    """Return whether `program` is this process's interpreter, in the same environment.

    Virtual environments link to one executable, so the directory of the link is compared too.
    """
    is_same_directory = os.path.samefile(os.path.dirname(program), _INTERPRETER_DIRECTORY)
    return is_same_directory and os.path.samefile(program, sys.executable)


def parse_python_path(working_directory: str, variables: Mapping[str, str]) -> list[str]:
    """Return the PYTHONPATH entries of `variables`, resolved against `working_directory`."""
    value = variables.get("PYTHONPATH")
    if not value:
        return []
    entries = value.split(os.pathsep)
    return [os.path.normpath(os.path.join(working_directory, entry)) for entry in entries]


def _find_main_file(module: str, search_path: list[str]) -> tuple[str | None, str]:
    """Return the file that `-m module` runs, and its package, without importing anything."""
    top_name, *child_names = module.split(".")
    spec = PathFinder.find_spec(top_name, search_path)
    if top_name.isidentifier() and not (spec and spec.origin) and top_name not in sys.modules:
        spec = find_spec(top_name) or spec  # An editable install may have a custom finder.
    names = [top_name]
    for name in (*child_names, "__main__"):
        if spec is None or (name == "__main__" and spec.submodule_search_locations is None):
            break
        spec = PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
        names.append(name)
    package = ".".join(names[:-1])
    if spec is None:
        return None, package
    return spec.origin, package
