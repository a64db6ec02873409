"""Which Python version wrote the bytecode in a pickle.

cloudpickle stores a function that cannot be imported as its bytecode. Another minor version of
Python unpickles that without an error, and can crash when it runs it.
"""

import os
import re
import sys
from typing import IO

from tunecli.model.errors import TuneError

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
#: Appended to a pickle. Unpickling ends at the STOP opcode, so any reader ignores it.
VERSION_TRAILER = f"\npython={PYTHON_VERSION}\n".encode()
_TRAILER_PATTERN = re.compile(rb"\.\npython=(\d+\.\d+)\n\Z")
_MAX_TRAILER_BYTES = 32
#: The opcode of RESUME in 3.14 and 3.15. In 3.11 to 3.13 it is larger.
_RESUME_OPCODE = 128


class ForeignBytecodeError(TuneError):
    """A pickle holds bytecode of `python_version`, which is not the running version."""

    def __init__(self, python_version: str) -> None:
        super().__init__(python_version)
        self.python_version = python_version

    def __str__(self) -> str:
        return (
            f"a pickle holds functions or classes of Python {self.python_version}, "
            f"which Python {PYTHON_VERSION} cannot run"
        )


def read_version_trailer(file: IO[bytes]) -> str | None:
    """Return the version in the trailer of the seekable `file`, or None if it has no trailer."""
    start = file.tell()
    size = file.seek(0, os.SEEK_END)
    file.seek(max(start, size - _MAX_TRAILER_BYTES))
    match = _TRAILER_PATTERN.search(file.read())
    file.seek(start)
    return match[1].decode() if match else None


def infer_python_version(bytecode: bytes) -> str:
    """Return the version that compiled `bytecode`, for a pickle of tunecli 0.1.0 (no trailer).

    The manifest cannot tell: each resume overwrote its version. Every code object has a RESUME
    instruction, preceded only by smaller opcodes, and 3.15 added a zeroed cache entry after it.
    """
    opcodes = bytecode[::2]
    for index, opcode in enumerate(opcodes):
        if opcode == _RESUME_OPCODE:
            has_cache_entry = opcodes[index + 1 : index + 2] == b"\0"
            return "3.15" if has_cache_entry else "3.14"
        if opcode > _RESUME_OPCODE:
            break
    return "3.13 or earlier"
