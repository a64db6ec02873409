"""Selects and reads the files of a source snapshot."""

import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from tunecli.executors.file_selection import IGNORE_FILE, FileSelection, is_generated_directory
from tunecli.executors.worker_config import ImportScanResult
from tunecli.model.package_paths import PACKAGE_DIRECTORY
from tunecli.model.plan import Script
from tunecli.store.source_snapshot import SOURCE_SUFFIXES
from tunecli.worker.libraries import is_library_path

MAX_FILE_BYTES = 1 << 20
MAX_TOTAL_BYTES = 32 << 20
MAX_FILE_COUNT = 10_000
MAX_ENTRY_COUNT = 100_000
#: A directory tree with this many entries and no source file among them is taken to be data.
MAX_DATA_ENTRY_COUNT = 2_000

_MAX_NOTE_COUNT = 3
_SKIPPED_DIRECTORIES = {"__pycache__", "node_modules", "site-packages", "wandb", "mlruns"}
_MAX_ANCESTOR_DEPTH = 3
_SYS_PATH_LINE = re.compile(rb"(?:sys\.path(?:\.(?:insert|append|extend)|\S* \+?=)|addsitedir).*")
_ABSOLUTE_ARGUMENT = re.compile(r"""[\w.]+\((?:\d+, *)?["'](/[^"']+)["']\)""")
_PARENT_OPERATION = re.compile(r"\bdirname\(|\.parent\b|\bpardir\b")
_PARENT_INDEX = re.compile(r"\.parents\[(\d)\]")
_STRING_LITERAL = re.compile(r"""["']([\w./-]{1,200})["']""")
_PARENT_RELATIVE_PATH = re.compile(rb"\.\./[\w./-]{1,200}")


@dataclass
class _EntryBudget:
    """Shared by the directories of a tree in which no source file has been found yet."""

    remaining_count: int


class SourceCollector:
    """Reads each file and scans each directory once, so later calls do not see later edits."""

    def __init__(self) -> None:
        #: Contents by absolute path.
        self.files: dict[str, bytes] = {}
        #: What the limits excluded, for the user.
        self.notes: list[str] = []
        self._scanned_directories: set[str] = set()
        self._byte_count = 0
        self._entry_count = 0

    def add_trainable(self, scan_result: ImportScanResult) -> None:
        """Add the imported files of `scan_result`, then those that could be loaded at run time."""
        job = scan_result.worker_config.job
        for path in scan_result.file_digests:
            self._add_file(os.path.abspath(path), MAX_TOTAL_BYTES)
        for root in _find_roots(scan_result, self.files):
            root = os.path.abspath(root)
            if os.path.isfile(root):
                self._add_file(root, MAX_FILE_BYTES)
            elif root == job.spec_dir or not is_library_path(root + os.sep):
                self._scan_tree(root)

    def _add_file(self, path: str, max_bytes: int) -> None:
        if path in self.files or path.startswith(PACKAGE_DIRECTORY):
            return
        with suppress(OSError), open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if not path.endswith(SOURCE_SUFFIXES) and file.peek(2)[:2] != b"#!":
                return
            if size > max_bytes:
                self._add_note(f"{path}, which is over {max_bytes >> 20} MiB")
            elif self._byte_count + size > MAX_TOTAL_BYTES:
                self._add_note(f"source files beyond the first {MAX_TOTAL_BYTES >> 20} MiB")
            else:
                self.files[path] = file.read()
                self._byte_count += size

    def _scan_tree(self, root: str) -> None:
        """Scan `root` breadth first, so that a limit excludes the deepest files."""
        selection = FileSelection(root)
        pending = deque([(root, _EntryBudget(MAX_ENTRY_COUNT))])
        while pending:
            if self._entry_count >= MAX_ENTRY_COUNT or len(self.files) >= MAX_FILE_COUNT:
                self._add_note(
                    f"what is beyond the first {MAX_FILE_COUNT:,} source files or "
                    f"{MAX_ENTRY_COUNT:,} directory entries"
                )
                return
            directory, budget = pending.popleft()
            entries = self._list_directory(directory, budget)
            if directory != root and is_generated_directory({entry.name for entry in entries}):
                continue
            subdirectories = []
            has_source = directory == root
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _SKIPPED_DIRECTORIES:
                    continue
                with suppress(OSError):
                    if _is_source_directory(entry) and not selection.is_ignored(entry.path):
                        subdirectories.append(entry.path)
                    elif entry.name.endswith(SOURCE_SUFFIXES) and entry.is_file():
                        has_source = True
                        if not selection.is_ignored(entry.path):
                            self._add_file(entry.path, MAX_FILE_BYTES)
            for path in subdirectories:
                if has_source:
                    budget = _EntryBudget(MAX_DATA_ENTRY_COUNT)
                pending.append((path, budget))

    def _list_directory(self, directory: str, budget: _EntryBudget) -> list[os.DirEntry[str]]:
        """Return no entries for a directory that was listed before or exceeds `budget`."""
        if budget.remaining_count <= 0 or (directory + os.sep).startswith(PACKAGE_DIRECTORY):
            return []
        real_path = os.path.realpath(directory)
        if real_path in self._scanned_directories:
            return []
        self._scanned_directories.add(real_path)
        entries: list[os.DirEntry[str]] = []
        with suppress(OSError), os.scandir(directory) as iterator:
            entries += islice(iterator, budget.remaining_count)
            if any(entry.name.endswith(SOURCE_SUFFIXES) for entry in entries):
                entries += islice(iterator, MAX_ENTRY_COUNT)
            else:
                budget.remaining_count -= len(entries)
        self._entry_count += len(entries)
        return sorted(entries, key=lambda entry: entry.name)

    def _add_note(self, excluded: str) -> None:
        note = (
            f"the source snapshot excludes {excluded}, so edits there reach later trials. "
            f"List what trials do not need in {IGNORE_FILE}"
        )
        if note not in self.notes and len(self.notes) < _MAX_NOTE_COUNT:
            self.notes.append(note)


def _is_source_directory(entry: os.DirEntry[str]) -> bool:
    """A symbolic link usually leads to data, so it is followed only to a package."""
    if entry.is_symlink():
        return os.path.isfile(os.path.join(entry.path, "__init__.py"))
    return entry.is_dir()


def _find_roots(scan_result: ImportScanResult, files: dict[str, bytes]) -> list[str]:
    """Return the directories and files from which a trial could load code, likeliest first."""
    config = scan_result.worker_config
    job = config.job
    run = config.source.run
    working_directory = job.working_dir or job.spec_dir
    roots = [job.spec_dir, *config.search_path]
    python_path = job.env_vars.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    for entry in filter(None, python_path.split(os.pathsep)):
        roots.append(os.path.join(working_directory, entry))
    main_path = getattr(sys.modules["__main__"], "__file__", None)
    if job.python_path and main_path and not is_library_path(main_path):
        roots.append(main_path)
    if isinstance(run, Script):
        words = [word.replace("{spec_dir}", job.spec_dir) for word in run.words]
        roots += _find_script_directories(words, [working_directory])
    for path in scan_result.file_digests:
        content = files.get(os.path.abspath(path))
        if content is None:
            continue
        directory = os.path.dirname(path)
        roots += _find_package_directories(path, config.user_packages)
        references = map(os.fsdecode, _PARENT_RELATIVE_PATH.findall(content))
        roots += _find_script_directories(references, [directory, working_directory])
        roots += _find_sys_path_additions(directory, content, scan_result.unresolved_modules)
    return list(dict.fromkeys(roots))


def _find_package_directories(path: str, user_packages: frozenset[str]) -> Iterator[str]:
    """Yield the top-level package that contains `path`, wherever it is installed."""
    directory = os.path.dirname(path)
    while directory != os.path.dirname(directory):
        is_package = os.path.isfile(os.path.join(directory, "__init__.py"))
        if is_package and os.path.basename(directory) in user_packages:
            yield directory
            return
        directory = os.path.dirname(directory)


def _find_script_directories(words: Iterable[str], base_directories: list[str]) -> Iterator[str]:
    """Yield the directories of the source files that `words` name."""
    for word in words:
        if word.endswith(SOURCE_SUFFIXES):
            for base_directory in base_directories:
                path = os.path.join(base_directory, word)
                if os.path.isfile(path):
                    yield os.path.dirname(path)


def _find_sys_path_additions(
    directory: str, content: bytes, unresolved_modules: frozenset[str]
) -> Iterator[str]:
    """Yield what a file in `directory` makes importable by changing `sys.path`.

    The statement is not evaluated. Its string literals give a path, from `directory` or from the
    ancestor that it derives from `__file__`. If a variable hides the base directory, the nearest
    ancestor from which one of `unresolved_modules` is found is used, for those modules only.
    """
    for line in map(os.fsdecode, _SYS_PATH_LINE.findall(content)):
        absolute_argument = _ABSOLUTE_ARGUMENT.match(line)
        if absolute_argument:
            yield absolute_argument[1]
            continue
        relative_path = "/".join([".", *_STRING_LITERAL.findall(line)])
        depth = 0
        if "__file__" in line:
            depth = len(_PARENT_OPERATION.findall(line)) - 1
            depth += sum(int(index) + 1 for index in _PARENT_INDEX.findall(line))
        yield os.path.join(directory, "../" * depth, relative_path)
        for depth in range(1, _MAX_ANCESTOR_DEPTH + 1):
            ancestor = os.path.normpath(os.path.join(directory, "../" * depth))
            if ancestor == os.sep:
                break
            paths = [os.path.join(ancestor, relative_path, name) for name in unresolved_modules]
            found = [path + ".py" for path in paths if os.path.isfile(path + ".py")]
            found += filter(os.path.isdir, paths)
            if found:
                yield from sorted(found)
                break
