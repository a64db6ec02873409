"""Pickled messages and file descriptors over a Unix socket between tunecli's processes."""

import pickle
import socket
from collections.abc import Sequence
from typing import Any

#: The maximum number of file descriptors in one message.
MAX_DESCRIPTORS = 16

#: A frame is the length of the pickle, in this many bytes, followed by the pickle.
_HEADER_BYTES = 8
_READ_BYTES = 1 << 16


def _encode_frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(_HEADER_BYTES) + body


class Channel:
    """One end of a message stream on `connection`.

    Read either with the blocking `receive` methods or with `receive_available`: the latter buffers
    incomplete frames, which the blocking methods do not see.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._buffer = bytearray()

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """Send `message`, and duplicate `descriptors` into the receiving process."""
        frame = _encode_frame(message)
        if descriptors:
            sent_size = socket.send_fds(self.connection, [frame], descriptors)
            frame = frame[sent_size:]
        if frame:
            self.connection.sendall(frame)

    def receive(self) -> Any:
        """Wait for one message and return it. Raise EOFError if the peer has closed its socket."""
        return self._receive_body(self._receive_exactly(_HEADER_BYTES))

    def receive_with_descriptors(self) -> tuple[Any, list[int]]:
        """Wait for one message, as `receive` does, and return it with its file descriptors."""
        try:
            header, descriptors, _, _ = socket.recv_fds(
                self.connection, _HEADER_BYTES, MAX_DESCRIPTORS
            )
        except ConnectionResetError:
            raise EOFError from None
        header += self._receive_exactly(_HEADER_BYTES - len(header))
        return self._receive_body(header), descriptors

    def receive_into(self, buffer: memoryview) -> None:
        """Fill `buffer` with bytes that were sent without a frame."""
        while buffer:
            size = self.connection.recv_into(buffer)
            if not size:
                raise EOFError
            buffer = buffer[size:]

    def receive_available(self) -> list[Any] | None:
        """Read once without blocking. Return the complete messages, or None at end of stream."""
        try:
            data = self.connection.recv(_READ_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        except ConnectionResetError:
            return None
        if not data:
            return None
        buffer = self._buffer
        buffer += data
        messages = []
        frame_start = 0
        while True:
            body_start = frame_start + _HEADER_BYTES
            # An incomplete header ends the loop too, since `body_start` is then past the end.
            frame_end = body_start + int.from_bytes(buffer[frame_start:body_start])
            if frame_end > len(buffer):
                break
            messages.append(pickle.loads(buffer[body_start:frame_end]))
            frame_start = frame_end
        del buffer[:frame_start]
        return messages

    def is_readable(self) -> bool:
        """Return whether `receive_available` would read data or the end of the stream."""
        try:
            self.connection.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK)
        except BlockingIOError:
            return False
        except ConnectionResetError:
            pass
        return True

    def has_message_other_than(self, ignored_message: object) -> bool:
        """Return whether the stream has ended, or has unread data other than `ignored_message`.

        It consumes and decodes nothing, so a signal handler may call it during a `receive`.
        """
        try:
            data = self.connection.recv(_READ_BYTES, socket.MSG_DONTWAIT | socket.MSG_PEEK)
        except BlockingIOError:
            return False
        except ConnectionResetError:
            return True
        return not data or bool(data.replace(_encode_frame(ignored_message), b""))

    def _receive_body(self, header: bytes) -> Any:
        return pickle.loads(self._receive_exactly(int.from_bytes(header)))

    def _receive_exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:  # Repeats only if a signal interrupts `recv`.
            try:
                chunk = self.connection.recv(size - len(data), socket.MSG_WAITALL)
            except ConnectionResetError:
                raise EOFError from None
            if not chunk:
                raise EOFError
            data += chunk
        return data
