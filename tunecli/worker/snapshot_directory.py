"""The temporary directory from which trials read their source. `snapshot_loader` reads it."""

import marshal
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress

from tunecli.store.file_tree import remove_tree
from tunecli.worker import snapshot_loader

#: Python 3.8 reads this version too.
_MARSHAL_VERSION = 4


def create_snapshot_directory(files: Mapping[str, bytes]) -> str:
    """Write `files`, contents by absolute path, to a new private directory and return its path."""
    import tempfile

    directory = tempfile.mkdtemp(prefix="tunecli_source_")
    index = {}
    with open(os.path.join(directory, snapshot_loader.CONTENT_FILE), "wb") as file:
        for path, content in files.items():
            index[path] = (file.tell(), len(content))
            # The separator gives empty files distinct offsets, which name the bytecode caches.
            file.write(content + b"\n")
    real_directories = {path: os.path.realpath(path) for path in set(map(os.path.dirname, files))}
    for path in files:
        parent, name = os.path.split(path)
        index[os.path.join(real_directories[parent], name)] = index[path]
    with open(os.path.join(directory, snapshot_loader.INDEX_FILE), "wb") as file:
        marshal.dump(index, file, _MARSHAL_VERSION)
    os.mkdir(os.path.join(directory, snapshot_loader.COPY_LINK_DIRECTORY))
    shutil.copyfile(snapshot_loader.__file__, os.path.join(directory, "sitecustomize.py"))
    return directory


def remove_snapshot_directory(directory: str) -> None:
    """Delete `directory`, if it exists, and the copies of scripts that were made from it."""
    link_directory = os.path.join(directory, snapshot_loader.COPY_LINK_DIRECTORY)
    with suppress(FileNotFoundError):
        for name in os.listdir(link_directory):
            with suppress(OSError):
                os.unlink(os.readlink(os.path.join(link_directory, name)))
    remove_tree(directory)
