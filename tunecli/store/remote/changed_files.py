"""Detects and uploads changes to an experiment's files, except its journal and checkpoints."""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple, Self

from tunecli.model import file_names
from tunecli.store import file_tree
from tunecli.store.remote import stored_links
from tunecli.store.remote.filesystem import RemoteDirectory

#: An append-only file above this size is uploaded again only after growing by `_GROWTH_FACTOR`.
#: Uploading it in every round would cost the square of its size.
_MAX_SMALL_FILE_BYTES = 1 << 16
_GROWTH_FACTOR = 1.25
#: A file that was modified more recently than this may be incomplete.
_MIN_FILE_AGE_NS = 50_000_000
_TAIL_BYTES = 64
_SKIPPED_PREFIXES = (file_names.PARTIAL_PREFIX, file_names.QUARANTINE_DIRECTORY)


class FileVersion(NamedTuple):
    """The attributes by which a change to a file is detected."""

    size: int
    modified_ns: int

    @classmethod
    def from_stat(cls, status: os.stat_result) -> Self:
        """Return the version of the file that has `status`."""
        return cls(status.st_size, status.st_mtime_ns)


class FileUpload(NamedTuple):
    """One version of a file, to upload from the local path `source` as `name`."""

    #: The top-level directory that contains the file, or "" for files that belong to no trial.
    group: str
    name: str
    version: FileVersion
    source: str
    #: If `source` is stored as a symbolic link: its target. `name` is then the link's marker.
    link_target: str | None = None


class _UploadedFile(NamedTuple):
    version: FileVersion
    #: The last bytes that were uploaded. If they are unchanged, the file counts as append-only.
    tail: bytes


class FileUploadTracker:
    """Remembers which file versions were uploaded. Names are relative to `directory`.

    `log_names` are the trials' log files. `warn` receives a message for each unreadable file.
    """

    def __init__(
        self, directory: str, log_names: Iterable[str], warn: Callable[[str], None]
    ) -> None:
        self._directory = directory
        #: Nothing is restored from these files, so a copy made during a write is harmless.
        self._log_names = {
            file_names.PARAMS,
            file_names.RESULTS,
            file_names.PROGRESS,
            file_names.ERROR,
            *log_names,
        }
        self._warn = warn
        #: By group, then by name.
        self._uploaded: dict[str, dict[str, _UploadedFile]] = {}
        #: The local path of each uploaded link, by its marker's name.
        self._link_paths: dict[str, str] = {}

    def forget_missing_files(self, stored_sizes: Mapping[str, int]) -> None:
        """Forget each upload that is absent from `stored_sizes`, or has another size there."""
        for group, files in self._uploaded.items():
            self._uploaded[group] = {
                name: file
                for name, file in files.items()
                if stored_sizes.get(name) == file.version.size
            }

    def find_changed_files(
        self, group: str, skip: Callable[[str], bool] | None = None
    ) -> list[FileUpload]:
        """Return the files of `group` that need an upload. `skip` filters its direct entries."""
        self._uploaded.setdefault(group, {})
        prefix = f"{group}/" if group else ""
        return list(filter(self.needs_upload, self._scan_directory(group, prefix, skip)))

    def needs_upload(self, upload: FileUpload) -> bool:
        """Return whether the version in `upload` differs from the last uploaded one."""
        previous = self._uploaded[upload.group].get(upload.name)
        return previous is None or previous.version != upload.version

    def was_uploaded(self, upload: FileUpload) -> bool:
        """Return whether any version of the file in `upload` was uploaded."""
        return upload.name in self._uploaded[upload.group]

    def is_due(self, upload: FileUpload) -> bool:
        """Return False if `upload` is a large append-only file that has not grown enough yet."""
        prefix_size = self._get_uploaded_prefix_size(upload)
        return not _MAX_SMALL_FILE_BYTES < upload.version.size < _GROWTH_FACTOR * prefix_size

    def stage_copy(self, upload: FileUpload, staging_path: str) -> FileUpload | None:
        """Copy the file of `upload` to `staging_path`, and return the upload of that copy.

        Returns None if the copy could be inconsistent, because the file is being written.
        """
        if upload.link_target is not None:
            return upload
        name_in_trial = upload.name.partition("/")[2]
        is_log = name_in_trial in self._log_names or self._get_uploaded_prefix_size(upload) > 0
        with suppress(OSError):
            if is_log or abs(time.time_ns() - upload.version.modified_ns) > _MIN_FILE_AGE_NS:
                shutil.copyfile(upload.source, staging_path)
                if is_log or FileVersion.from_stat(os.stat(upload.source)) == upload.version:
                    return upload._replace(source=staging_path)
        return None

    def upload_file(self, remote: RemoteDirectory, upload: FileUpload) -> None:
        """Send `upload` to `remote`, and remember its version."""
        if upload.link_target is None:
            tail = _read_tail(upload.source, upload.version.size)
            remote.upload_file(upload.source, upload.name)
        else:
            tail = b""
            content = stored_links.encode_marker(upload.source, upload.link_target)
            remote.write_file(upload.name, content)
            self._link_paths[upload.name] = upload.source
        self._uploaded[upload.group][upload.name] = _UploadedFile(upload.version, tail)

    def delete_removed_files(self, remote: RemoteDirectory, group: str) -> None:
        """Delete from `remote` the uploaded files of `group` that no longer exist locally."""
        sentinel = f"{group}/{file_names.PARAMS}" if group else file_names.MANIFEST
        if not os.path.exists(f"{self._directory}/{sentinel}"):
            return  # The entire directory is being deleted, and the remote copy must survive that.
        files = self._uploaded[group]
        removed_names = [name for name in files if not self._exists_locally(name)]
        for name in removed_names:
            remote.delete_file(name)
            del files[name]

    def _exists_locally(self, name: str) -> bool:
        if name in self._link_paths:
            return os.path.islink(self._link_paths[name])
        return os.path.lexists(f"{self._directory}/{name}")

    def _get_uploaded_prefix_size(self, upload: FileUpload) -> int:
        """Return the uploaded size if the file has only been appended to since, or else 0."""
        previous = self._uploaded[upload.group].get(upload.name)
        if previous is None or upload.link_target is not None:
            return 0
        size = previous.version.size
        with suppress(OSError):
            if size < upload.version.size and _read_tail(upload.source, size) == previous.tail:
                return size
        return 0

    def _scan_directory(
        self,
        group: str,
        prefix: str,
        skip: Callable[[str], bool] | None = None,
        followed_targets: tuple[str, ...] = (),
    ) -> Iterator[FileUpload]:
        """Yield the files under `prefix`, which was reached through links to `followed_targets`."""
        entries = []
        with suppress(FileNotFoundError, NotADirectoryError):
            entries = list(os.scandir(f"{self._directory}/{prefix}"))
        for entry in entries:
            name = prefix + entry.name
            if entry.name.startswith(_SKIPPED_PREFIXES) or (skip and skip(entry.name)):
                continue
            with suppress(FileNotFoundError):
                targets = followed_targets
                if entry.is_symlink():
                    if not self._should_follow(name, followed_targets):
                        yield self._describe_link(group, name)
                        continue
                    targets = (*followed_targets, os.path.realpath(entry.path))
                if not (entry.is_dir() or entry.is_file()):
                    continue
                status = entry.stat()
                if not os.access(entry.path, os.R_OK):
                    self._warn(f"{name} is not uploaded: it is unreadable")
                elif entry.is_dir():
                    yield from self._scan_directory(group, f"{name}/", followed_targets=targets)
                else:
                    yield FileUpload(group, name, FileVersion.from_stat(status), entry.path)

    def _should_follow(self, name: str, followed_targets: tuple[str, ...]) -> bool:
        """Only a script's checkpoint needs its links' targets; others may be data sets or keys."""
        path = f"{self._directory}/{name}"
        if name.split("/")[1:2] != [file_names.SCRIPT_CHECKPOINTS] or not os.path.exists(path):
            return False
        target = os.path.realpath(path)
        trees = (os.path.realpath(self._directory), *followed_targets)
        if os.path.isfile(target):
            return not file_tree.is_within(target, trees[0])
        return not any(
            file_tree.is_within(target, tree) or file_tree.is_within(tree, target) for tree in trees
        )

    def _describe_link(self, group: str, name: str) -> FileUpload:
        path = f"{self._directory}/{name}"
        target = os.readlink(path)
        # The experiment directory has another path after a download.
        for root in (os.fspath(self._directory), os.path.realpath(self._directory)):
            if os.path.isabs(target) and file_tree.is_within(target, root):
                target = os.path.relpath(target, os.path.dirname(f"{root}/{name}"))
        stored_size = len(stored_links.encode_marker(name, target))
        version = FileVersion(stored_size, os.lstat(path).st_mtime_ns)
        return FileUpload(group, stored_links.get_marker_name(name), version, path, target)


def _read_tail(path: str, end_offset: int) -> bytes:
    """Return up to `_TAIL_BYTES` bytes of `path` that end at `end_offset`."""
    start_offset = max(0, end_offset - _TAIL_BYTES)
    with open(path, "rb") as file:
        file.seek(start_offset)
        return file.read(end_offset - start_offset)
