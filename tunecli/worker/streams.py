"""Python's standard streams, when their descriptors are closed or lead to pipes."""

import io
import os
import sys
from typing import Any


def open_missing_streams() -> None:
    """Open the null device for each standard stream that is closed, as after `2>&-`.

    Otherwise the next socket or file gets that descriptor: a child process would lose the socket
    to its own redirections, and a library's warnings would be written into the file.
    """
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:
            # `os.open` returns the lowest free descriptor, which is this one.
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            null_descriptor = os.open(os.devnull, os.O_RDWR)
            setattr(sys, name, os.fdopen(null_descriptor, mode, closefd=False))


def reopen_streams(unbuffered: bool) -> None:
    """Replace `sys.stdout` and `sys.stderr`, line-buffered or `unbuffered`, after a redirection.

    The old objects have cached that their descriptor is seekable, which a pipe is not.
    """
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        old_stream = getattr(sys, f"__{name}__")
        binary_stream: Any = io.FileIO(descriptor, "w", closefd=False)
        binary_stream.name = f"<{name}>"
        if not unbuffered:
            binary_stream = io.BufferedWriter(binary_stream)
        stream: Any = io.TextIOWrapper(
            binary_stream,
            old_stream.encoding,
            old_stream.errors,
            newline="\n",
            line_buffering=not unbuffered,
            write_through=unbuffered,
        )
        stream.mode = "w"
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def prepare_streams_for_pipes() -> None:
    """Reopen the output streams on a pipe now, before a library's log handler references them."""
    null_descriptor = os.dup(1)
    read_fd, write_fd = os.pipe()
    for descriptor in (1, 2):
        os.dup2(write_fd, descriptor)
    reopen_streams(unbuffered=sys.stdout.write_through)  # type: ignore[union-attr]
    for descriptor in (1, 2):
        os.dup2(null_descriptor, descriptor)
    for descriptor in (null_descriptor, read_fd, write_fd):
        os.close(descriptor)
