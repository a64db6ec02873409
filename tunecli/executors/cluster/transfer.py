"""Converting files to a stream of messages, and applying such a stream to a directory."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import BinaryIO

from msgspec import Struct

from tunecli.model import file_names
from tunecli.store import file_tree

CHUNK_BYTES = 1 << 20
#: The file data in one Ray call. It bounds memory, and how long a result waits behind a file.
MAX_BATCH_BYTES = 4 * CHUNK_BYTES
#: In the receiving directory, it holds the entries that are still incomplete.
STAGING_DIRECTORY = f"{file_names.PARTIAL_PREFIX}transfer"
#: What the runner writes in a trial directory. A trial's files never replace these.
RUNNER_FILES = (
    file_names.PARAMS,
    file_names.RESULTS,
    file_names.PROGRESS,
    file_names.REWOUND,
    file_names.ERROR,
)


class FileChunk(Struct, frozen=True):
    """Bytes of a file. A chunk with `offset` 0 replaces the file, and any other is appended."""

    path: str
    data: bytes
    offset: int | None
    mode: int
    modified_ns: int


class CreateEntry(Struct, frozen=True):
    """Creates a directory or, with `link_target`, a symbolic link."""

    path: str
    link_target: str | None = None


class CommitEntries(Struct, frozen=True):
    """Moves `staged_paths` out of `STAGING_DIRECTORY`, and then deletes `removed_paths`."""

    staged_paths: list[str]
    removed_paths: list[str]


FileMessage = FileChunk | CreateEntry | CommitEntries
Sender = Callable[[FileMessage], None]
#: Returns whether to exclude a relative path and everything below it.
PathFilter = Callable[[str], bool]


def walk_tree(
    root: str, is_excluded: PathFilter, subdirectory: str = ""
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the directories, files and links in `root`, parents first. It may change meanwhile."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        for name in os.listdir(os.path.join(root, subdirectory)):
            path = os.path.join(subdirectory, name)
            if is_excluded(path):
                continue
            with suppress(FileNotFoundError):
                status = os.lstat(os.path.join(root, path))
                if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
                    yield path, status
                if stat.S_ISDIR(status.st_mode):
                    yield from walk_tree(root, is_excluded, path)


def is_checkpoint(trial_directory: str, name: str) -> bool:
    """Return whether the entry `name` of `trial_directory` is a committed checkpoint."""
    if not file_names.CHECKPOINT_DIRECTORY_PATTERN.fullmatch(name):
        return False
    return os.path.exists(os.path.join(trial_directory, name, file_names.CHECKPOINT_METADATA))


def read_chunks(
    file: BinaryIO, status: os.stat_result, target_path: str, offset: int = 0
) -> Iterator[FileChunk]:
    """Yield `file` from `offset` to its size in `status`, in at least one chunk."""
    while True:
        data = os.pread(file.fileno(), min(CHUNK_BYTES, status.st_size - offset), offset)
        yield FileChunk(target_path, data, offset, stat.S_IMODE(status.st_mode), status.st_mtime_ns)
        offset += len(data)
        if offset >= status.st_size or not data:
            return


def get_link_target(root: str, path: str) -> str:
    """Return the target of the link `path`: relative if it is in `root`, whose path will differ."""
    link = os.path.join(root, path)
    target = os.readlink(link)
    if target.startswith(root + os.sep):
        return os.path.relpath(target, os.path.dirname(link))
    return target


def send_tree(
    root: str,
    target_path: str,
    send: Sender,
    is_excluded: PathFilter = lambda path: False,
    self_contained: bool = True,
) -> None:
    """Send `root` as `target_path`. With `self_contained`, links that lead out are followed."""
    send(CreateEntry(target_path))
    if self_contained:
        entries = file_tree.walk_self_contained(root, is_excluded)
    else:
        entries = _walk_with_links(root, is_excluded)
    with suppress(FileNotFoundError):  # Retention deleted it; the receiver verifies checkpoints.
        for entry in entries:
            path = os.path.join(target_path, entry.relative_path)
            if entry.kind == "directory":
                send(CreateEntry(path))
            elif entry.kind == "link":
                send(CreateEntry(path, entry.link_target))
            else:
                _send_file(os.path.join(root, entry.relative_path), path, send)


def apply_message(root: str, message: FileMessage) -> None:
    """Make the change that `message` describes in the directory `root`."""
    if isinstance(message, CommitEntries):
        _commit_entries(root, message)
        return
    path = os.path.join(root, message.path)
    if isinstance(message, FileChunk):
        _write_chunk(path, message)
    elif message.link_target is not None:
        _clear_path(path)
        os.symlink(message.link_target, path)
    elif not _is_directory(path):
        _clear_path(path)
        os.makedirs(path, exist_ok=True)


def remove_path(path: str) -> None:
    """Delete the file, link or directory tree at `path`, if there is one."""
    if _is_directory(path):
        file_tree.remove_tree(path)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)


def _walk_with_links(root: str, is_excluded: PathFilter) -> Iterator[file_tree.TreeEntry]:
    for path, status in walk_tree(root, is_excluded):
        if stat.S_ISDIR(status.st_mode):
            yield file_tree.TreeEntry(path, "directory")
        elif stat.S_ISLNK(status.st_mode):
            yield file_tree.TreeEntry(path, "link", get_link_target(root, path))
        else:
            yield file_tree.TreeEntry(path, "file")


def _send_file(source_path: str, target_path: str, send: Sender) -> None:
    with suppress(FileNotFoundError), open(source_path, "rb") as file:
        for chunk in read_chunks(file, os.fstat(file.fileno()), target_path):
            send(chunk)


def _is_directory(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _clear_path(path: str) -> None:
    remove_path(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)


def _write_chunk(path: str, chunk: FileChunk) -> None:
    if chunk.offset == 0:
        _clear_path(path)
    elif chunk.offset is None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, chunk.mode | 0o600)
    with open(descriptor, "ab") as file:
        file.write(chunk.data)
    os.utime(path, ns=(chunk.modified_ns, chunk.modified_ns))


def _commit_entries(root: str, message: CommitEntries) -> None:
    for name in message.staged_paths:
        staged_path = os.path.join(root, STAGING_DIRECTORY, name)
        path = os.path.join(root, name)
        if not os.path.lexists(staged_path):  # It was moved with a new parent directory.
            continue
        if _is_directory(staged_path) and _is_directory(path):
            continue
        if _is_directory(staged_path) or _is_directory(path):
            remove_path(path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.replace(staged_path, path)
    for name in message.removed_paths:
        remove_path(os.path.join(root, name))
