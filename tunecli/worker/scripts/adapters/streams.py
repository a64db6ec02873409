"""Making a script wait after each line that it prints, until the worker has read that line."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from . import connection


def install_hooks(sys_module: Any) -> None:
    """Hook the standard streams of `sys_module`, unless a shell has redirected standard output."""
    with suppress(OSError, AttributeError):
        if os.fstat(1).st_ino == connection.load_settings()["stdout_inode"]:
            connection.wrap_attribute(sys_module.stdout, "write", _write_and_wait)
            connection.wrap_attribute(sys_module.stderr, "write", _write_and_wait)
            connection.send_request("synchronize")


def _write_and_wait(write: Any, text: str) -> Any:
    length = write(text)
    if "\n" in text:
        write.__self__.flush()
        connection.send_request("synchronize")
    return length
