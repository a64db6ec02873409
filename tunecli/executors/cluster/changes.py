"""Sending the changes in a directory on a node to the runner."""

import errno
import os
import stat
import time
import zlib
from collections.abc import Collection
from typing import BinaryIO

from msgspec import Struct
from msgspec.structs import replace

from tunecli.executors.cluster import transfer
from tunecli.executors.cluster.transfer import CommitEntries, CreateEntry, PathFilter, Sender
from tunecli.store import paths

_DIRECTORY_VERSION = (-1,)
#: The coarsest resolution of modification times that is assumed.
_CLOCK_TICK_NS = 50_000_000
#: Raised by reading an entry that was deleted, or changed its type, after it was listed.
_REPLACED_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EINVAL)


class _RemoteCopy(Struct):
    """What the runner has of one entry."""

    version: tuple[int, ...]
    size: int = 0
    #: The CRC-32, or None if the file has not been read.
    checksum: int | None = None

    def append_data(self, data: bytes) -> None:
        self.size += len(data)
        self.checksum = zlib.crc32(data, self.checksum or 0)


class DirectoryChangeTracker:
    """Keeps the runner's copy of `root` in a state that a crash could have left on one machine.

    A file that only grew is appended to. Other changes are staged, and committed together.

    Args:
        root: The directory on the node.
        is_excluded: Selects the paths that are not sent.
        log_names: Files that continue what earlier attempts wrote.
        reserved_names: Names that the runner uses. Entries with these are renamed.
    """

    def __init__(
        self,
        root: str,
        is_excluded: PathFilter,
        log_names: Collection[str] = (),
        reserved_names: Collection[str] = (),
    ) -> None:
        self._root = root
        self._is_excluded = is_excluded
        self._log_names = log_names
        self._reserved_names = reserved_names
        self._copies: dict[str, _RemoteCopy] = {}
        # These two are ordered sets.
        self._staged_paths: dict[str, None] = {}
        self._removed_paths: dict[str, None] = {}

    def mark_as_sent(self) -> None:
        """Record that the runner has the directory's current contents."""
        for path, status in transfer.walk_tree(self._root, self._is_excluded):
            self._copies.setdefault(path, _RemoteCopy(_get_version(status)))

    def send_changes(self, send: Sender) -> None:
        """Pass appended data and staged entries to `send`."""
        statuses = dict(transfer.walk_tree(self._root, self._is_excluded))
        is_complete = True
        for path, status in statuses.items():
            self._removed_paths.pop(path, None)
            if path in self._copies and self._copies[path].version == _get_version(status):
                continue
            try:
                is_complete &= self._send_entry(path, status, send)
            except PermissionError:
                continue
            except OSError as error:
                if error.errno not in _REPLACED_ERRNOS:
                    raise
                is_complete = False
        if not is_complete:  # The file that was not sent may be what replaces the deleted ones.
            return
        for path in self._copies.keys() - statuses.keys() - set(self._log_names):
            del self._copies[path]
            self._removed_paths[path] = None

    def commit_changes(self, send: Sender) -> None:
        """Pass `send` the message that applies the staged entries and the deletions."""
        if not (self._staged_paths or self._removed_paths):
            return
        directories = {""}
        for path, copy in self._copies.items():
            if copy.version == _DIRECTORY_VERSION:
                directories.add(path)
        # The contents of a directory that was deleted, or became a link, are deleted with it.
        removed_paths = [
            self._get_remote_path(path)
            for path in self._removed_paths
            if os.path.dirname(path) in directories
        ]
        staged_paths = [self._get_remote_path(path) for path in self._staged_paths]
        send(CommitEntries(staged_paths, removed_paths))
        self._staged_paths = {}
        self._removed_paths = {}

    def _get_remote_path(self, path: str) -> str:
        top_name, separator, subpath = path.partition(os.sep)
        if top_name in self._reserved_names:
            return paths.get_user_file_name(top_name) + separator + subpath
        return path

    def _get_staging_path(self, path: str) -> str:
        return os.path.join(transfer.STAGING_DIRECTORY, self._get_remote_path(path))

    def _send_entry(self, path: str, status: os.stat_result, send: Sender) -> bool:
        """Send the entry at `path`. Return False if it was rewritten meanwhile."""
        if stat.S_ISREG(status.st_mode):
            with open(os.path.join(self._root, path), "rb") as file:
                return self._send_file(path, file, send)
        copy = _RemoteCopy(_get_reliable_version(status))
        link_target = None
        if stat.S_ISLNK(status.st_mode):
            link_target = transfer.get_link_target(self._root, path)
        send(CreateEntry(self._get_staging_path(path), link_target))
        self._staged_paths[path] = None
        self._copies[path] = copy
        return True

    def _send_file(self, path: str, file: BinaryIO, send: Sender) -> bool:
        status = os.fstat(file.fileno())
        old_copy = self._copies.get(path, _RemoteCopy(()))
        is_appended = path in self._log_names
        if not is_appended and path not in self._staged_paths:
            is_appended = _starts_with_copy(file, status, old_copy)
        copy = _RemoteCopy(_get_reliable_version(status), size=0, checksum=0)
        if is_appended and 0 < old_copy.size <= status.st_size:
            copy = replace(old_copy, version=copy.version)
        for chunk in transfer.read_chunks(file, status, self._get_staging_path(path), copy.size):
            if is_appended:
                send(replace(chunk, path=self._get_remote_path(path), offset=None))
            else:
                send(chunk)
            copy.append_data(chunk.data)
        if not is_appended:
            status = os.fstat(file.fileno())
            if _get_version(status) != copy.version and not _starts_with_copy(file, status, copy):
                # The staged file is inconsistent, and must not be committed with its directory.
                send(CommitEntries([], [self._get_staging_path(path)]))
                self._copies[path] = _RemoteCopy(())
                return False
            self._staged_paths[path] = None
        self._copies[path] = copy
        return True


def _get_version(status: os.stat_result) -> tuple[int, ...]:
    if stat.S_ISDIR(status.st_mode):
        return _DIRECTORY_VERSION
    return (status.st_ino, status.st_size, status.st_mtime_ns)


def _get_reliable_version(status: os.stat_result) -> tuple[int, ...]:
    """Return the version to record for an entry that is about to be read.

    A second change within one clock tick would not be detected. So for a recent change this is
    only the inode, which matches no version, and the next scan reads the entry again.
    """
    if abs(time.time_ns() - status.st_mtime_ns) < _CLOCK_TICK_NS:
        return _get_version(status)[:1]
    return _get_version(status)


def _starts_with_copy(file: BinaryIO, status: os.stat_result, copy: _RemoteCopy) -> bool:
    """Return whether `file` has the inode of `copy`, and starts with its contents."""
    if copy.checksum is None or copy.version[0] != status.st_ino or copy.size > status.st_size:
        return False
    prefix = _RemoteCopy((), size=0, checksum=0)
    for chunk in transfer.read_chunks(file, status, ""):
        prefix.append_data(chunk.data[: copy.size - prefix.size])
        if prefix.size == copy.size:
            break
    return prefix.checksum == copy.checksum
