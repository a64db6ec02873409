"""Checkpoints in object storage. The metadata file is written last, and marks one as complete."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from tunecli.model import file_names
from tunecli.store import checkpoints, file_tree
from tunecli.store.remote import stored_links
from tunecli.store.remote.filesystem import RemoteDirectory

#: Exists during an upload, so that the files of an interrupted one can be identified and deleted.
_UNFINISHED_FILE = ".tune_unfinished"
#: Represents an empty directory, which an object store cannot hold.
_EMPTY_DIRECTORY_FILE = ".tune_empty"
#: Either file identifies its directory as a checkpoint that tunecli uploaded.
_IDENTIFYING_FILES = (_UNFINISHED_FILE, file_names.CHECKPOINT_METADATA)
#: A user's file with a matching name is stored with one more underscore, to avoid a collision.
_RESERVED_NAME_PATTERN = re.compile(r"(?<![^/])(\.tune_(?:empty|unfinished)_*)(?![^/])")
_ESCAPED_NAME_PATTERN = re.compile(r"(?<![^/])(\.tune_(?:empty|unfinished)_*)_(?![^/])")


def has_all_files(directory: str) -> bool:
    """Return whether the local checkpoint `directory` has its files, and not only its metadata."""
    try:
        checkpoints.verify_checkpoint(directory, compare_checksums=False)
    except checkpoints.DamagedCheckpointError, OSError:
        return False
    return True


def find_checkpoints(names: Collection[str]) -> set[str]:
    """Return `trial/checkpoint` for each checkpoint, complete or not, among the file `names`."""
    checkpoint_keys = set()
    for name in names:
        parts = name.split("/")
        if (
            len(parts) == 3
            and parts[2] in _IDENTIFYING_FILES
            and file_names.CHECKPOINT_DIRECTORY_PATTERN.fullmatch(parts[1])
        ):
            checkpoint_keys.add(f"{parts[0]}/{parts[1]}")
    return checkpoint_keys


def upload_checkpoint(directory: str, target: RemoteDirectory, may_exist: bool = False) -> None:
    """Upload the checkpoint in `directory` to `target`.

    With `may_exist`, files at `target` are replaced, unless they already are this checkpoint.
    Raises `FileNotFoundError` if the checkpoint is deleted or changed during the upload.
    """
    stored_names = set(target.list_files()) if may_exist else set()
    if _is_already_uploaded(directory, target, stored_names):
        return
    target.write_file(_UNFINISHED_FILE)
    for name in stored_names - {_UNFINISHED_FILE}:
        target.delete_file(name)
    entries = list(file_tree.walk_self_contained(directory))
    nonempty_directories = {os.path.dirname(entry.relative_path) for entry in entries}
    for entry in entries:
        name = _escape_name(entry.relative_path)
        if entry.kind == "link":
            _upload_link(target, name, entry.link_target)
        elif entry.kind == "file" and name != file_names.CHECKPOINT_METADATA:
            target.upload_file(f"{directory}/{entry.relative_path}", name)
        elif entry.kind == "directory" and entry.relative_path not in nonempty_directories:
            target.write_file(f"{name}/{_EMPTY_DIRECTORY_FILE}")
    if not has_all_files(directory):
        raise FileNotFoundError(f"{directory} was deleted or changed during its upload")
    metadata_path = f"{directory}/{file_names.CHECKPOINT_METADATA}"
    target.upload_file(metadata_path, file_names.CHECKPOINT_METADATA)
    target.delete_file(_UNFINISHED_FILE)


def download_checkpoint(
    source: RemoteDirectory, directory: str, needs_metadata: bool = True
) -> bool:
    """Download the checkpoint at `source` into `directory`. Return False if it is incomplete.

    Without `needs_metadata`, any non-empty directory counts as a complete checkpoint.
    """
    names = source.list_files().keys() - {_UNFINISHED_FILE}
    if not names or (needs_metadata and file_names.CHECKPOINT_METADATA not in names):
        return False
    links = stored_links.read_links(source, names)
    os.makedirs(directory, exist_ok=True)
    download_flag = Path(directory, checkpoints.DOWNLOAD_MARKER)
    download_flag.touch()
    # A damaged local copy may have links, and no download may be written through one.
    for link in list(file_tree.find_links(directory)):
        os.unlink(link)
    names_with_metadata_last = sorted(
        names - links.keys(), key=lambda name: name == file_names.CHECKPOINT_METADATA
    )
    try:
        for name in names_with_metadata_last:
            path = f"{directory}/{_unescape_name(name)}"
            if os.path.basename(name) == _EMPTY_DIRECTORY_FILE:
                os.makedirs(os.path.dirname(path), exist_ok=True)
            elif source.local_path and _is_link_to_directory(f"{source.local_path}/{name}"):
                links[name] = os.readlink(f"{source.local_path}/{name}")  # Copied by other tools.
            elif not stored_links.is_marker(name):
                source.download_file(name, path)
    except FileNotFoundError:
        return False
    stored_links.create_links(directory, {_unescape_name(name): links[name] for name in links})
    download_flag.unlink()
    return True


def delete_checkpoint(experiment: RemoteDirectory, checkpoint_key: str) -> None:
    """Delete the checkpoint at the path `checkpoint_key` in `experiment`."""
    # The identifying files go last, so that an interrupted deletion is found and completed.
    names = sorted(
        experiment.list_files(checkpoint_key), key=lambda name: name in _IDENTIFYING_FILES
    )
    for name in names:
        experiment.delete_file(f"{checkpoint_key}/{name}")


def _is_already_uploaded(directory: str, target: RemoteDirectory, stored_names: set[str]) -> bool:
    if file_names.CHECKPOINT_METADATA not in stored_names or _UNFINISHED_FILE in stored_names:
        return False
    # The metadata holds the checksums, so equal metadata means equal files.
    metadata = Path(directory, file_names.CHECKPOINT_METADATA).read_bytes()
    expected_names = map(_escape_name, checkpoints.read_metadata(directory).files)
    if not stored_names.issuperset(expected_names):
        return False
    return target.read_file(file_names.CHECKPOINT_METADATA) == metadata


def _upload_link(remote: RemoteDirectory, name: str, link_target: str) -> None:
    content = stored_links.encode_marker(name, link_target)
    remote.write_file(stored_links.get_marker_name(name), content)
    if remote.local_path:
        # A real link makes the copy usable in place. Some mounts support none; the marker suffices.
        with suppress(OSError):
            os.symlink(link_target, f"{remote.local_path}/{name}")


def _is_link_to_directory(path: str) -> bool:
    return os.path.islink(path) and os.path.isdir(path)


def _escape_name(name: str) -> str:
    return _RESERVED_NAME_PATTERN.sub(r"\1_", name)


def _unescape_name(name: str) -> str:
    return _ESCAPED_NAME_PATTERN.sub(r"\1", name)
