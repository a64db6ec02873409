"""Deciding whether an import that a trial is making could have been made before the trial."""

import ast
import os
import sys
from collections.abc import Container
from functools import cache
from opcode import opname
from types import FrameType

from tunecli.model.package_paths import PACKAGE_DIRECTORY
from tunecli.worker.libraries import is_library_path
from tunecli.worker.setup_code import SetupDetector


class ImportOrderChecker:
    """Detects imports that follow the user's set-up. Create it just before the user's code runs.

    Args:
        user_packages: The top-level modules that are the user's.
        files_with_setup: The user's files that run set-up when they are imported.
    """

    def __init__(self, user_packages: Container[str], files_with_setup: frozenset[str]) -> None:
        self._user_packages = user_packages
        self._files_with_setup = files_with_setup
        self._environment = _copy_environment()
        self._search_path = set(sys.path)

    def follows_setup(self, name: str, frame: FrameType) -> bool:
        """Return whether the import of `name`, which `frame` is making, may depend on set-up."""
        top_name = name.partition(".")[0]
        if top_name in self._user_packages or top_name == "tunecli":
            return False
        stack = _get_stack(frame)
        for outer_frame in stack:
            if outer_frame.f_code.co_name == "<module>" and not self._is_user_frame(outer_frame):
                # Part of a library's import, which was checked when it began. Variables that the
                # library has set would be set by preloading it too.
                self._environment = _copy_environment()
                return False
        if _copy_environment() != self._environment or not self._search_path.issuperset(sys.path):
            return True
        if top_name in sys.stdlib_module_names or not stack:
            return False
        is_chosen_by_library = top_name in sys.modules or _is_import_statement(stack[0])
        if is_chosen_by_library and not self._is_user_frame(stack[0]):
            return False  # A library that was imported in order loads its parts and dependencies.
        return self._has_run_setup([frame for frame in stack if self._is_user_frame(frame)])

    def _has_run_setup(self, user_frames: list[FrameType]) -> bool:
        importing_files = {
            frame.f_code.co_filename for frame in user_frames if frame.f_code.co_name == "<module>"
        }
        if self._files_with_setup - importing_files:
            return True
        for frame in user_frames:
            detector = _load_detector(frame.f_code.co_filename)
            if detector is None or detector.has_setup_before(frame.f_lineno):
                return True
        return False

    def _is_user_frame(self, frame: FrameType) -> bool:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] in self._user_packages or module == "__main__":
            return True
        path = frame.f_code.co_filename
        return not (path.startswith((PACKAGE_DIRECTORY, "<")) or is_library_path(path))


def _is_import_statement(frame: FrameType) -> bool:
    """Return whether the library in `frame` chose the module, rather than being given its name."""
    return opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_NAME"


def _get_stack(frame: FrameType) -> list[FrameType]:
    """Return the frames from `frame` outwards, without importlib's and the `-c` command's."""
    stack = []
    while frame.f_back:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in ("importlib", "_frozen_importlib"):
            stack.append(frame)
        frame = frame.f_back
    return stack


def _copy_environment() -> dict[bytes, bytes]:
    # Every trial makes this copy, and the public mapping takes a hundred times as long.
    return dict(os.environ._data)  # type: ignore[attr-defined]


@cache
def _load_detector(path: str) -> SetupDetector | None:
    try:
        with open(path, "rb") as file:
            return SetupDetector(ast.parse(file.read(), path))
    except OSError, SyntaxError, ValueError:
        return None
