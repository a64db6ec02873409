"""Reading the user's code, without running it, to find the libraries that can be preloaded."""

import ast
import os
import re
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec

from tunecli.model.package_paths import PACKAGE_DIRECTORY
from tunecli.store.source_snapshot import compute_digest
from tunecli.worker.checkpoint_detection import source_mentions_checkpoints
from tunecli.worker.libraries import is_library
from tunecli.worker.setup_code import SetupDetector, get_executed_children

#: The first optimiser imports about 800 modules. Unless the scan predicts that, each of the first
#: concurrent trials imports them.
_TORCH_OPTIMISER = re.compile(rb"\btorch\.optim\b|\bfrom torch import .*\boptim\b")
#: Any use of the environment other than `environ.get(...)` and `... in os.environ`.
_ENVIRONMENT_WRITE = re.compile(rb"(?<! in os\.)\benviron\b(?!\.get\()|\bputenv\b|dotenv\b")
_MAX_SCRIPT_BYTES = 1 << 20
#: Loading the file will report the error.
_READ_ERRORS = (OSError, SyntaxError, ValueError, RecursionError)


class ImportScanner:
    """Follows imports in the order in which they would run.

    A library that is imported after set-up might behave differently if it were imported first, so
    `libraries` ends at the first set-up statement.

    Args:
        search_path: The user's directories, which precede `sys.path`.
    """

    def __init__(self, search_path: list[str]) -> None:
        #: The modules to preload, in import order.
        self.libraries: list[str] = []
        #: The user's files, and a digest of each.
        self.file_digests: dict[str, str] = {}
        #: The user's files that run set-up when they are imported.
        self.files_with_setup: set[str] = set()
        #: Top-level modules that are the user's, wherever they are installed.
        self.user_packages: set[str] = set()
        #: Top-level modules that are imported but not found, as after a change to `sys.path`.
        self.unresolved_modules: set[str] = set()
        self.mentions_checkpoints = False
        self._search_path = search_path
        self._changes_environment = False
        self._is_collecting_libraries = True
        self._uses_torch_optimiser = False
        #: Import statements that run later or never, each with the package of its file.
        self._deferred_imports: list[tuple[ast.Import | ast.ImportFrom, str]] = []
        self._seen_modules: set[str] = set()

    def scan_file(self, path: str, package: str = "", as_main: bool = False) -> None:
        """Scan the file `path` of `package` and what it imports. A script runs `as_main`."""
        if path in self.file_digests or not path.endswith(".py"):
            return
        try:
            code = self._read_file(path)
            module = ast.parse(code, path)
        except _READ_ERRORS:
            return
        is_user_file = not path.startswith(PACKAGE_DIRECTORY)
        if is_user_file:
            self.mentions_checkpoints |= source_mentions_checkpoints(code)
            self._changes_environment |= bool(_ENVIRONMENT_WRITE.search(code))
        self._uses_torch_optimiser |= b"torch" in code and bool(_TORCH_OPTIMISER.search(code))
        if b"__lazy_modules__" in code:  # It makes ordinary import statements lazy.
            self._is_collecting_libraries = False
        self._deferred_imports += [(node, package) for node in _find_imports(module)]
        detector = SetupDetector(module)
        pending: list[ast.AST] = [module]
        while pending:
            node = pending.pop()
            if isinstance(node, ast.Import | ast.ImportFrom):
                if not getattr(node, "is_lazy", False):
                    self._scan_import(node, package)
            elif isinstance(node, ast.If) and _is_false_on_import(node.test, as_main):
                pending += reversed(node.orelse)
            elif is_user_file and detector.is_setup(node):
                self.files_with_setup.add(path)
                self._is_collecting_libraries = False
                return
            else:
                pending += reversed(get_executed_children(node))

    def record_script_digest(self, path: str) -> None:
        """Record the digest of `path` without parsing it, if it is small enough to be a script."""
        with suppress(OSError):
            if os.path.isfile(path) and os.path.getsize(path) <= _MAX_SCRIPT_BYTES:
                self._read_file(path)

    def scan_deferred_imports(self) -> None:
        """Scan the user's modules that are imported later, as in the bodies of functions."""
        self._is_collecting_libraries = False
        while self._deferred_imports:
            self._scan_import(*self._deferred_imports.pop())
        uses_torch = any(name.partition(".")[0] == "torch" for name in self.libraries)
        if self._uses_torch_optimiser and uses_torch and not self._changes_environment:
            self.libraries.append("torch._dynamo")

    def scan_module(self, name: str) -> None:
        """Record the module `name` if it is a library; otherwise scan it and its packages."""
        if name in self._seen_modules:
            return
        self._seen_modules.add(name)
        parts = name.split(".")
        if parts[0] == "tunecli" and parts[1:2] != ["rl"]:
            return
        spec = self._find_top_level_spec(parts[0])
        if spec is None:
            self.unresolved_modules.add(parts[0])
            return
        if parts[0] not in self.user_packages and parts[0] != "tunecli" and is_library(spec):
            if self._is_collecting_libraries:
                self.libraries.append(name)
            return
        if parts[0] != "tunecli":
            self.user_packages.add(parts[0])
        directories: list[str] = []
        for depth in range(1, len(parts) + 1):
            if depth > 1:
                # By its last name alone: a namespace package's full name needs its parent imported.
                spec = PathFinder.find_spec(parts[depth - 1], directories)
            if spec is None:
                return
            directories = list(spec.submodule_search_locations or ())
            if spec.origin and spec.name != "tunecli":
                package_parts = parts[:depth]
                if not directories:  # A module, not a package's `__init__`.
                    package_parts.pop()
                self.scan_file(spec.origin, ".".join(package_parts))

    def _read_file(self, path: str) -> bytes:
        with open(path, "rb") as file:
            code = file.read()
        self.file_digests[path] = compute_digest(code)
        return code

    def _find_top_level_spec(self, name: str) -> ModuleSpec | None:
        user_spec = PathFinder.find_spec(name, self._search_path)
        if user_spec and user_spec.origin and name not in sys.builtin_module_names:
            return user_spec
        try:
            return find_spec(name) or user_spec
        except ImportError, ValueError:
            return None

    def _scan_import(self, node: ast.Import | ast.ImportFrom, package: str) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                self.scan_module(alias.name)
            return
        parents = []
        if node.level:  # One dot is `package`, and each further dot goes up one level.
            parents = package.split(".")
        if node.level > 1:
            parents = parents[: 1 - node.level]
        module = ".".join(filter(None, [*parents, node.module]))
        if module:
            self.scan_module(module)
            for alias in node.names:  # Each may be a submodule.
                self.scan_module(f"{module}.{alias.name}")


def _find_imports(module: ast.Module) -> list[ast.Import | ast.ImportFrom]:
    """Return the import statements at any depth. Expressions, most of a tree, are not visited."""
    imports: list[ast.Import | ast.ImportFrom] = []
    pending: list[ast.AST] = [module]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import | ast.ImportFrom):
            imports.append(node)
        for block in ("body", "orelse", "finalbody", "handlers", "cases"):
            pending += getattr(node, block, ())
    return imports


def _is_false_on_import(test: ast.expr, as_main: bool) -> bool:
    text = ast.unparse(test)
    return text.endswith("TYPE_CHECKING") or (text == "__name__ == '__main__'" and not as_main)
