"""Ray 2's `Checkpoint`."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from tunecli.model import file_names
from tunecli.model.errors import TuneError
from tunecli.store import file_tree, paths
from tunecli.store.checkpoints import USER_METADATA


class Checkpoint:
    """Refers to a directory of checkpoint files. It is accepted wherever a path is.

    Args:
        path: The directory.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> Self:
        """Return a checkpoint that refers to a directory, without copying it.

        Args:
            path: The directory.
        """
        return cls(path)

    @contextmanager
    def as_directory(self) -> Iterator[str]:
        """Yield the checkpoint's directory. It is not a copy, so do not modify it."""
        yield self.path

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """Copy the files to a directory, and return that directory.

        Args:
            path: The target directory. The default is a new temporary directory.
        """
        import tempfile

        if not os.path.isdir(self.path):
            raise TuneError(f"the checkpoint path {self.path} is not a directory")
        if path is None:
            path = tempfile.mkdtemp(prefix="checkpoint_")
        target = os.fspath(path)
        if os.path.commonpath([self.path, os.path.abspath(target)]) == self.path:
            raise TuneError(
                f"the checkpoint {self.path} would be copied into itself. "
                "Save its files in a separate directory, such as a tempfile.TemporaryDirectory()"
            )
        file_tree.copy_self_contained(
            self.path, target, lambda name: name == file_names.CHECKPOINT_METADATA
        )
        return target

    def get_metadata(self) -> dict[str, Any]:
        """Return the dict that `set_metadata` stored, or an empty dict."""
        try:
            with open(os.path.join(self.path, USER_METADATA), "rb") as file:
                return dict(json.load(file))
        except FileNotFoundError:
            return {}

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        """Replace the user metadata that is stored with the checkpoint.

        Args:
            metadata: A dict of JSON types.
        """
        paths.write_atomically(
            os.path.join(self.path, USER_METADATA), json.dumps(metadata).encode()
        )

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        """Add to the user metadata that is stored with the checkpoint.

        Args:
            metadata: A dict of JSON types. Its keys replace existing ones.
        """
        self.set_metadata(self.get_metadata() | metadata)

    def __fspath__(self) -> str:
        return self.path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and other.path == self.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint(path={self.path!r})"
