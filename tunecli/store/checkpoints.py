"""Checkpoint directories: committed atomically, and verified against their checksums."""

import os
import zlib
from collections.abc import Iterator
from typing import Any

import msgspec

from tunecli.model import file_names, json_lines
from tunecli.store import file_tree, paths
from tunecli.store.paths import sync_descriptor

#: Has no checksum, because `Checkpoint.set_metadata` may rewrite it after the commit.
USER_METADATA = ".metadata.json"
#: Exists while the checkpoint is being downloaded.
DOWNLOAD_MARKER = f"{file_names.PARTIAL_PREFIX}tune_download"
_READ_BLOCK_BYTES = 1 << 18


class RandomState(msgspec.Struct, frozen=True):
    """The random generators of the trial that wrote a checkpoint."""

    trial_seed: int
    #: By generator name.
    states: dict[str, Any]
    #: For a function, the identifier of the loop in which it wrote the checkpoint.
    training_loop: str | None = None


class CheckpointMetadata(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of a checkpoint's `.tune_metadata`."""

    iteration: int
    #: The result at which the checkpoint was saved. A restore reads the trial's counters from it.
    result: dict[str, Any] = {}
    #: The relative path that `load_checkpoint` gets, or whose contents it gets if `pickled`.
    payload: str = "."
    pickled: bool = False
    random_state: RandomState | None = None
    #: Size and CRC-32 by relative path.
    files: dict[str, tuple[int, int]] = {}
    #: The relative paths of links to directories. The files under those have no checksums.
    directory_links: tuple[str, ...] = ()


class DamagedCheckpointError(Exception):
    """A checkpoint does not match its metadata. The message names the first difference."""


def create_partial_checkpoint(parent_directory: str) -> str:
    """Create an empty directory in `parent_directory`, to fill and pass to `commit_checkpoint`."""
    name = f"{file_names.PARTIAL_PREFIX}checkpoint_{os.urandom(4).hex()}"
    path = os.path.join(parent_directory, name)
    os.makedirs(path)
    return path


def write_metadata(directory: str, metadata: CheckpointMetadata) -> None:
    """Write `metadata` to `directory`, with the checksums of the files that are there."""
    file_tree.grant_owner_access(directory)  # `copytree` copies the mode of a read-only source.
    files = {}
    for name in _iterate_checksummed_files(directory):
        files[name] = _compute_size_and_crc(os.path.join(directory, name))
    links = filter(os.path.isdir, file_tree.find_links(directory))
    directory_links = tuple(sorted(os.path.relpath(link, directory) for link in links))
    metadata = msgspec.structs.replace(metadata, files=files, directory_links=directory_links)
    with open(os.path.join(directory, file_names.CHECKPOINT_METADATA), "wb") as file:
        file.write(json_lines.dumps(metadata))


def commit_checkpoint(partial_directory: str, metadata: CheckpointMetadata) -> str:
    """Write `metadata` to `partial_directory`, rename it atomically, and return its final name."""
    write_metadata(partial_directory, metadata)
    parent = os.path.dirname(partial_directory)
    name = paths.find_unused_checkpoint_name(
        paths.format_checkpoint_name(metadata.iteration),
        is_used=lambda candidate: os.path.lexists(os.path.join(parent, candidate)),
    )
    file_tree.rename_tree(partial_directory, os.path.join(parent, name))
    return name


def read_metadata(directory: str) -> CheckpointMetadata:
    """Return the metadata in `directory`. Raises `DamagedCheckpointError` if it is unreadable."""
    try:
        with open(os.path.join(directory, file_names.CHECKPOINT_METADATA), "rb") as file:
            return msgspec.convert(json_lines.loads(file.read()), CheckpointMetadata)
    except FileNotFoundError:
        if not os.path.isdir(directory):
            raise DamagedCheckpointError("the directory is missing") from None
        raise DamagedCheckpointError(f"{file_names.CHECKPOINT_METADATA} is missing") from None
    except ValueError, RecursionError:
        raise DamagedCheckpointError(f"{file_names.CHECKPOINT_METADATA} is not readable") from None


def verify_checkpoint(directory: str, compare_checksums: bool = True) -> CheckpointMetadata:
    """Return the metadata of the checkpoint in `directory`, or raise `DamagedCheckpointError`.

    Without `compare_checksums`, only the files' sizes are compared, so no file is read.
    """
    metadata = read_metadata(directory)
    if os.path.exists(os.path.join(directory, DOWNLOAD_MARKER)):
        raise DamagedCheckpointError("its download was interrupted")
    for name, (expected_size, expected_crc) in metadata.files.items():
        path = os.path.join(directory, name)
        if not os.path.isfile(path):
            raise DamagedCheckpointError(f"{name} is missing")
        is_unchanged = os.path.getsize(path) == expected_size
        if is_unchanged and compare_checksums:
            is_unchanged = _compute_size_and_crc(path) == (expected_size, expected_crc)
        if not is_unchanged:
            raise DamagedCheckpointError(f"{name} has changed since it was written")
    for name in metadata.directory_links:
        if not os.path.lexists(os.path.join(directory, name)):
            raise DamagedCheckpointError(f"{name} is missing")
    return metadata


def sync_checkpoint(directory: str) -> None:
    """Call fsync on `directory`, its contents and its parent, so that it survives a power cut."""
    paths_to_sync = [os.path.dirname(directory)]
    for parent, _, names in os.walk(directory):
        paths_to_sync.append(parent)
        paths_to_sync.extend(os.path.join(parent, name) for name in names)
    for path in paths_to_sync:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            if os.path.exists(path):
                raise
            continue  # The path is a dangling link, or was just deleted or quarantined.
        try:
            sync_descriptor(descriptor)
        finally:
            os.close(descriptor)


def _iterate_checksummed_files(directory: str) -> Iterator[str]:
    """Yield the relative path of each file in `directory` that gets a checksum."""
    for parent, _, names in os.walk(directory):
        for name in names:
            path = os.path.join(parent, name)
            if name not in (file_names.CHECKPOINT_METADATA, USER_METADATA) and os.path.isfile(path):
                yield path[len(directory) :].lstrip(os.sep)


def _compute_size_and_crc(path: str) -> tuple[int, int]:
    size = 0
    crc = 0
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_READ_BLOCK_BYTES):
            size += len(block)
            crc = zlib.crc32(block, crc)
    return size, crc
