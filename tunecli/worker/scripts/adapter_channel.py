"""The worker's end of the FIFOs through which `adapters` send requests from a script's process."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

import msgspec

from tunecli.worker.scripts.adapters import connection

_CHUNK_BYTES = 1 << 16


class AdapterRequest(msgspec.Struct, frozen=True):
    """One request. The process that sent it waits for a reply."""

    #: The first three are as in `connection.send_metrics`. "train" announces a training loop,
    #: "writer" a hooked TensorBoard writer, and "synchronize" a printed line. "query" only asks
    #: for the reply.
    kind: Literal["log", "result", "final", "train", "writer", "synchronize", "query"]
    pid: int = 0
    #: The file of the sender's `__main__`.
    main_file: str = ""
    reader: str = ""
    values: dict[str, Any] = {}
    step: int | None = None
    #: Whether the library has saved the weights of this result, or None if that is unknown.
    is_saved: bool | None = None


class AdapterChannel:
    """Creates the FIFOs of one attempt in the private `directory`."""

    def __init__(self, directory: str) -> None:
        #: The FIFOs' paths are this prefix and a suffix.
        self.path = os.path.join(directory, os.urandom(8).hex())
        self.request_fd = _create_fifo(self.path + connection.REQUEST_SUFFIX)
        self._reply_fd = _create_fifo(self.path + connection.REPLY_SUFFIX)
        self._partial_line = b""

    def read_requests(self) -> list[AdapterRequest]:
        """Return the requests that have arrived. Each needs one `send_reply`."""
        with suppress(BlockingIOError):
            self._partial_line += os.read(self.request_fd, _CHUNK_BYTES)
        *lines, self._partial_line = self._partial_line.split(b"\n")
        return list(_parse_requests(lines))

    def send_reply(self, reply: bytes) -> None:
        """Release the waiting process with `reply`."""
        with suppress(BlockingIOError):  # Senders that were killed have left their replies unread.
            os.write(self._reply_fd, reply)

    def close_descriptors(self) -> None:
        """Close this process's ends. A forked script must, so that it notices the worker's exit."""
        os.close(self.request_fd)
        os.close(self._reply_fd)

    def remove_fifos(self) -> None:
        """Close and delete the FIFOs."""
        self.close_descriptors()
        for suffix in (connection.REQUEST_SUFFIX, connection.REPLY_SUFFIX):
            with suppress(OSError):
                os.unlink(self.path + suffix)


def _create_fifo(path: str) -> int:
    os.mkfifo(path, 0o600)
    # Read-write, so that neither end sees end of file between two requests.
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def _parse_requests(lines: list[bytes]) -> Iterator[AdapterRequest]:
    for line in lines:
        try:
            yield msgspec.convert(json.loads(line), AdapterRequest)  # `json` accepts NaN.
        except ValueError:  # It follows the partial request of a process that was killed.
            yield AdapterRequest("query")
