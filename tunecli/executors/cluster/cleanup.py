"""Deleting a temporary directory even if its owner is killed."""

import os
import subprocess

#: Deletes the directory $0 once every writer of its standard input has exited. It runs in the
#: background of a shell that exits, so that it is not a child of the owner.
_CLEANUP_SCRIPT = 'exec 3<&0; (read _ <&3; rm -rf -- "$0") >/dev/null 2>&1 &'


def start_cleanup_process(directory: str) -> int:
    """Return a descriptor. When it and all its duplicates are closed, `directory` is deleted."""
    read_descriptor, write_descriptor = os.pipe()
    command = ["/bin/sh", "-c", _CLEANUP_SCRIPT, directory]
    subprocess.run(command, stdin=read_descriptor, start_new_session=True, check=True)
    os.close(read_descriptor)
    return write_descriptor
