"""Selecting the files of a user's directory for the source snapshot and for cluster nodes."""

import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch

from tunecli.model import file_names
from tunecli.model.errors import TuneError

IGNORE_FILE = ".tuneignore"

#: A directory with all the entries of one of these sets is an experiment or a Python environment.
_GENERATED_DIRECTORY_ENTRIES = (
    {file_names.JOURNAL, file_names.MANIFEST},
    {"pyvenv.cfg"},
    {"conda-meta"},
)


def is_cache_directory(path: str) -> bool:
    """Return whether `path` is named like a directory of files that a tool can recreate."""
    return os.path.basename(path) in ("__pycache__", "node_modules")


def is_generated_directory(names: set[str]) -> bool:
    """Return whether a directory with the entries `names` is an experiment or an environment."""
    return any(entries <= names for entries in _GENERATED_DIRECTORY_ENTRIES)


def is_inside_directories(path: str, directories: Iterable[str]) -> bool:
    """Return whether `path` is one of `directories` or is below one. Links are not resolved."""
    prefixes = tuple(os.path.join(directory, "") for directory in directories)
    return (path + os.sep).startswith(prefixes)


class FileSelection:
    """The files under `root` that its `IGNORE_FILE` does not exclude."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._patterns = _read_patterns(os.path.join(root, IGNORE_FILE))

    def walk_files(
        self, path: str, ancestors: tuple[str, ...] = ()
    ) -> Iterator[tuple[str, int | None]]:
        """Yield `path` and the selected entries below it, each with its size in bytes.

        The size is 0 for a directory, and None for a symbolic link that is not followed.
        `ancestors` has the real paths of the directories that the recursion has entered.
        """
        if os.path.isfile(path) and os.access(path, os.R_OK):
            yield path, os.path.getsize(path)
        elif ancestors and os.path.islink(path) and not self._should_follow_link(path, ancestors):
            yield path, None
        elif os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK):
            names = set(os.listdir(path))
            is_hidden = os.path.basename(path).startswith(".")
            if ancestors and (is_hidden or is_generated_directory(names)):
                return
            yield path, 0
            ancestors = (*ancestors, os.path.realpath(path))
            for name in sorted(names):
                child = os.path.join(path, name)
                if not (is_cache_directory(child) or self.is_ignored(child)):
                    yield from self.walk_files(child, ancestors)

    def is_ignored(self, path: str) -> bool:
        """Return whether `path` matches a pattern in the root's `IGNORE_FILE`."""
        path_from_root = path.removeprefix(self._root.rstrip(os.sep))
        return any(fnmatch(path_from_root, pattern) for pattern in self._patterns)

    def _should_follow_link(self, path: str, ancestors: tuple[str, ...]) -> bool:
        target = os.readlink(path)
        # An absolute link out of the root usually leads to data, which nodes mount themselves.
        if os.path.isabs(target) and not is_inside_directories(target, [self._root]):
            return False
        return os.path.realpath(path) not in ancestors


def _read_patterns(path: str) -> list[str]:
    """Return the lines of the ignore file `path` as `fnmatch` patterns for paths from the root."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = [line.strip().rstrip("/") for line in file]
    except FileNotFoundError, NotADirectoryError:
        return []
    except UnicodeError:
        raise TuneError(f"{path} is not UTF-8 text") from None
    patterns = []
    for line_number, line in enumerate(lines, 1):
        if line.startswith("!"):
            raise TuneError(
                f"{path}:{line_number}: '!' is not supported. List only the files to exclude"
            )
        if not line or line.startswith("#"):
            continue
        pattern = line.removeprefix("**/").removeprefix("./").lstrip("/")
        # As in .gitignore, a pattern with a slash before its end is anchored at the root.
        if "/" in line and not line.startswith("**/"):
            patterns.append("/" + pattern)
        else:
            patterns.append("*/" + pattern)
    return patterns
