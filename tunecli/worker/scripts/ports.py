"""Choosing `{port}`, a free TCP port that no other trial of the run has."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def reserve_port(directory: str) -> Iterator[int]:
    """Yield a free port. A file in the run's `directory` reserves it until the script binds it."""
    while True:
        with socket.socket() as probe:
            probe.bind(("", 0))
            port = probe.getsockname()[1]
        path = os.path.join(directory, f"port_{port}")
        with suppress(FileExistsError):
            open(path, "x").close()
            break
    try:
        yield port
    finally:
        with suppress(OSError):
            os.unlink(path)
