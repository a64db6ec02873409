"""The files in a script's `{checkpoint_dir}`: listing them, copying them and putting them back."""

import os
import re
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from tunecli.model.file_names import CHECKPOINT_METADATA
from tunecli.store import checkpoints, file_tree

_LOG_NAME = re.compile(r".*\.(log|csv|jsonl|out|err|wandb)|.*tfevents.*|(.*[_.-])?logs?\.txt")
_NUMBER = re.compile(r"\d+(\.\d+)?")


class FileState(NamedTuple):
    """What changes when a file is written."""

    size: int
    modified_ns: int


#: By path relative to the directory.
Listing = dict[str, FileState]


def list_files(directory: str) -> Listing:
    """Return the regular files and symbolic links under `directory`."""
    listing = {}
    for parent, subdirectories, names in os.walk(directory):
        links = [name for name in subdirectories if os.path.islink(os.path.join(parent, name))]
        for name in (*names, *links):
            path = os.path.join(parent, name)
            with suppress(FileNotFoundError):
                status = os.lstat(path)
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    state = FileState(status.st_size, status.st_mtime_ns)
                    listing[path[len(directory) + 1 :]] = state
    return listing


def is_log_file(path: str) -> bool:
    """Return whether the name of `path` is that of a log, which does not make a checkpoint."""
    return bool(_LOG_NAME.fullmatch(os.path.basename(path)))


def get_series(path: str) -> str:
    """Return `path` without its numbers, which is equal for `epoch_1.pt` and `epoch_2.pt`."""
    return _NUMBER.sub("#", path)


class FileCopies:
    """Immutable copies of files of `directory`. A checkpoint is a tree of hard links to them.

    So a file is copied once for each time that the script writes it.
    """

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._copy_directory: str | None = None
        self._copies: dict[tuple[str, FileState], str] = {}
        self._copy_count = 0

    def copy_files(self, listing: Listing) -> None:
        """Copy the files of `listing` that have no copy, unless they have changed since."""
        for name, state in listing.items():
            if (name, state) in self._copies:
                continue
            if self._copy_directory is None:
                self._copy_directory = self._create_partial_directory()
            self._copy_count += 1
            copy_path = os.path.join(self._copy_directory, str(self._copy_count))
            path = os.path.join(self._directory, name)
            with suppress(FileNotFoundError):
                _copy_file(path, copy_path, self._directory)
                status = os.lstat(path)
                if is_log_file(name) or (status.st_size, status.st_mtime_ns) == state:
                    self._copies[name, state] = copy_path
                else:
                    os.unlink(copy_path)

    def build_checkpoint(self, listing: Listing) -> str | None:
        """Return an uncommitted checkpoint of `listing`, or None if a file has no copy."""
        if not all(entry in self._copies for entry in listing.items()):
            return None
        checkpoint_directory = self._create_partial_directory()
        for name, state in listing.items():
            path = os.path.join(checkpoint_directory, name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            try:
                os.link(self._copies[name, state], path, follow_symlinks=False)
            except OSError:  # The file system has no hard links.
                shutil.copy2(self._copies[name, state], path, follow_symlinks=False)
        return checkpoint_directory

    def retain_copies(self, listings: Iterable[Listing]) -> None:
        """Delete the copies that are in none of `listings`."""
        retained = {entry for listing in listings for entry in listing.items()}
        for entry in self._copies.keys() - retained:
            os.unlink(self._copies.pop(entry))

    def remove_copies(self) -> None:
        """Delete all copies. Checkpoints that link to them are not affected."""
        if self._copy_directory:
            file_tree.remove_tree(self._copy_directory)

    def _create_partial_directory(self) -> str:
        return checkpoints.create_partial_checkpoint(os.path.dirname(self._directory))


def restore_files(checkpoint_directory: str, directory: str) -> None:
    """Return `directory` to the state in `checkpoint_directory`. Logs and older files remain."""
    saved = list_files(checkpoint_directory)
    saved.pop(CHECKPOINT_METADATA, None)
    times = [state.modified_ns for name, state in saved.items() if not is_log_file(name)]
    saved_at_ns = max(times, default=0)
    current = list_files(directory)
    for name, state in current.items():
        if name not in saved and state.modified_ns > saved_at_ns and not is_log_file(name):
            remove_file(directory, name)
    for name, state in saved.items():
        if current.get(name) == state or (name in current and is_log_file(name)):
            continue
        path = os.path.join(directory, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        file_tree.remove_tree(path)
        # Not a hard link, since the script may write to the file in place.
        shutil.copy2(os.path.join(checkpoint_directory, name), path, follow_symlinks=False)


def remove_file(directory: str, name: str) -> None:
    """Delete the file `name` of `directory`, and the subdirectories that this leaves empty."""
    os.unlink(os.path.join(directory, name))
    with suppress(OSError):
        while name := os.path.dirname(name):
            os.rmdir(os.path.join(directory, name))


def _copy_file(path: str, copy_path: str, directory: str) -> None:
    """Copy `path`. A link to an entry of `directory` becomes relative, so that it can be moved."""
    shutil.copy2(path, copy_path, follow_symlinks=False)
    if os.path.islink(path) and file_tree.is_within(os.readlink(path), directory):
        os.unlink(copy_path)
        os.symlink(os.path.relpath(os.readlink(path), os.path.dirname(path)), copy_path)
        shutil.copystat(path, copy_path, follow_symlinks=False)
