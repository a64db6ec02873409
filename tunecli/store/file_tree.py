"""Walking, copying and deleting directory trees that hold symbolic links or read-only entries."""

import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple


class TreeEntry(NamedTuple):
    """One entry of a self-contained copy of a directory."""

    relative_path: str
    kind: Literal["directory", "file", "link"]
    #: Only for kind "link".
    link_target: str = ""


def is_within(path: str, directory: str) -> bool:
    """Return whether the absolute `path` equals `directory` or is under it."""
    return f"{path}/".startswith(f"{directory.rstrip('/')}/")


def walk_self_contained(
    root: str, skip: Callable[[str], bool] | None = None
) -> Iterator[TreeEntry]:
    """Yield, parents first, the entries with which a copy of `root` works on another machine.

    A link to a file, or to a directory outside `root`, is yielded as its target's contents. A link
    to a directory that the copy already has becomes relative. Dangling links and links to their
    own ancestors stay as they are. Sockets and pipes are left out, as is each relative path for
    which `skip` returns True.
    """
    #: By the real path of each copied tree: its relative path in the copy.
    copied_trees = {os.path.realpath(root): ""}
    pending_directories = [""]
    while pending_directories:
        parent = pending_directories.pop()
        for name in sorted(os.listdir(os.path.join(root, parent))):
            relative_path = os.path.join(parent, name)
            if skip and skip(relative_path):
                continue
            path = os.path.join(root, relative_path)
            if os.path.isfile(path):
                yield TreeEntry(relative_path, "file")
                continue
            if os.path.islink(path):
                target = _get_copied_link_target(path, parent, copied_trees)
                if target is not None:
                    yield TreeEntry(relative_path, "link", target)
                    continue
                copied_trees[os.path.realpath(path)] = relative_path
            elif not stat.S_ISDIR(os.lstat(path).st_mode):
                continue
            yield TreeEntry(relative_path, "directory")
            pending_directories.append(relative_path)


def _get_copied_link_target(path: str, parent: str, copied_trees: dict[str, str]) -> str | None:
    """Return the target of the link `path` in the copy, or None if the link must be followed."""
    target = os.readlink(path)
    if not os.path.isdir(path):
        return target
    real_target = os.path.realpath(path)
    for tree, tree_in_copy in copied_trees.items():
        if is_within(real_target, tree):
            target_in_copy = os.path.join("/", tree_in_copy, os.path.relpath(real_target, tree))
            return os.path.relpath(target_in_copy, os.path.join("/", parent))
    real_root = next(iter(copied_trees))
    real_parent = os.path.realpath(os.path.dirname(path))
    if is_within(real_root, real_target) or is_within(real_parent, real_target):
        return target
    return None


def copy_self_contained(source: str, destination: str, skip: Callable[[str], bool]) -> None:
    """Copy the entries of `walk_self_contained(source, skip)` into `destination`."""
    os.makedirs(destination, exist_ok=True)
    for entry in list(walk_self_contained(source, skip)):
        path = os.path.join(destination, entry.relative_path)
        if os.path.islink(path):
            os.unlink(path)
        if entry.kind == "directory":
            os.makedirs(path, exist_ok=True)
        elif entry.kind == "file":
            shutil.copy2(os.path.join(source, entry.relative_path), path)
        elif not os.path.lexists(path):
            os.symlink(entry.link_target, path)
        else:
            raise FileExistsError(f"cannot create the link {path}: that path exists")


def find_links(root: str) -> Iterator[str]:
    """Yield the path of every symbolic link under `root`, following none."""
    with os.scandir(root) as iterator:
        entries = list(iterator)
    for entry in entries:
        if entry.is_symlink():
            yield entry.path
        elif entry.is_dir() and os.access(entry.path, os.R_OK | os.X_OK):
            yield from find_links(entry.path)


def rename_tree(source: str, destination: str) -> None:
    """Rename the directory `source`, and rewrite the links under it that this would break."""
    source = os.path.abspath(source)
    changes_parent = os.path.dirname(source) != os.path.dirname(os.path.abspath(destination))
    for path in find_links(source):
        target = os.readlink(path)
        parent = os.path.dirname(path)
        absolute_target = os.path.normpath(os.path.join(parent, target))
        if os.path.isabs(target):
            for root in (source, os.path.realpath(source)):
                if is_within(absolute_target, root):
                    parent_in_root = os.path.join(root, os.path.relpath(parent, source))
                    create_link(os.path.relpath(absolute_target, parent_in_root), path)
                    break
        elif changes_parent and not is_within(absolute_target, source):
            create_link(absolute_target, path)
    os.rename(source, destination)


def create_link(target: str, path: str) -> None:
    """Create a symbolic link to `target` at `path`, in place of whatever is there."""
    grant_owner_access(os.path.dirname(path))
    remove_tree(path)
    os.symlink(target, path)


def remove_tree(path: str) -> None:
    """Delete `path` as far as its owner can, read-only directories included. Follows no link."""
    if os.path.islink(path) or not os.path.isdir(path):
        with suppress(OSError):
            os.unlink(path)
        return
    shutil.rmtree(path, ignore_errors=True)
    if not os.path.lexists(path):
        return
    grant_owner_access(path)
    for parent, directory_names, _ in os.walk(path):
        for name in directory_names:
            grant_owner_access(os.path.join(parent, name))
    shutil.rmtree(path, ignore_errors=True)


def grant_owner_access(directory: str) -> None:
    """Let the owner read, write and enter `directory`, unless it is a link or another user's."""
    with suppress(OSError):
        mode = os.lstat(directory).st_mode
        if stat.S_ISDIR(mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(directory, mode | stat.S_IRWXU)
