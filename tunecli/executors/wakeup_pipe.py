"""A self-pipe, which interrupts a wait on file descriptors."""

import os
from contextlib import suppress


class WakeupPipe:
    """A pipe that is readable from `notify` until `clear`."""

    def __init__(self) -> None:
        #: Writing a byte to `write_fd` makes `fileno()` readable.
        self._read_fd, self.write_fd = os.pipe()
        os.set_blocking(self.write_fd, False)
        self._is_closed = False

    def fileno(self) -> int:
        """Return the descriptor to wait on."""
        return self._read_fd

    def notify(self) -> None:
        """Make the pipe readable. Safe in a signal handler, on any thread, and after `close`."""
        if not self._is_closed:
            with suppress(BlockingIOError):
                os.write(self.write_fd, b"!")

    def clear(self) -> None:
        """Consume pending notifications. It blocks unless the pipe is readable."""
        os.read(self._read_fd, 4096)

    def close(self) -> None:
        """Close both ends."""
        self._is_closed = True
        os.close(self._read_fd)
        os.close(self.write_fd)
