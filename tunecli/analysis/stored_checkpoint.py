"""A read-only `Checkpoint` in object storage."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.trainable.checkpoint import Checkpoint


class StoredCheckpoint(Checkpoint):
    """Represents the checkpoint at `url`. Each access to its contents downloads the files."""

    def __init__(self, url: str) -> None:
        self.path = url

    @contextmanager
    def as_directory(self) -> Iterator[str]:
        """Download the checkpoint to a temporary directory, which is deleted on exit."""
        from tunecli.store.remote.local_copies import download_checkpoint_url

        with tempfile.TemporaryDirectory(prefix="checkpoint_") as directory:
            download_checkpoint_url(self.path, directory)
            yield directory

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """Download the checkpoint to `path`, or to a new directory, and return that directory."""
        with self.as_directory() as directory:
            return Checkpoint(directory).to_directory(path)

    def get_metadata(self) -> dict[str, Any]:
        """Download the checkpoint and return its user metadata."""
        with self.as_directory() as directory:
            return Checkpoint(directory).get_metadata()

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        """Reject `metadata` with `TuneError`, because only the runner writes to object storage."""
        raise TuneError(f"Cannot set the metadata of {self.path}: object storage is read-only here")
