"""Recognising mounts whose file locks exclude only the processes of one machine."""

import os
import re

_MOUNT_TABLE = "/proc/self/mounts"
#: Options of Lustre, NFS and SMB with which a client does not send `flock` to the server.
_LOCAL_LOCK_OPTIONS = frozenset(
    {"localflock", "nolock", "local_lock=flock", "local_lock=all", "nobrl"}
)
_OCTAL_ESCAPE = re.compile(r"\\([0-7]{3})")


def find_local_lock_option(directory: str) -> str | None:
    """Return the option that makes locks in `directory` local to this machine, if it has one."""
    try:
        with open(_MOUNT_TABLE, errors="surrogateescape") as table:
            lines = table.read().splitlines()
    except FileNotFoundError:
        return None
    real_directory = os.path.join(os.path.realpath(directory), "")
    innermost_mount_point = ""
    options: list[str] = []
    for line in lines:
        _, escaped_mount_point, _, option_text, *_ = line.split(" ")
        mount_point = _OCTAL_ESCAPE.sub(lambda match: chr(int(match[1], 8)), escaped_mount_point)
        is_inside = real_directory.startswith(os.path.join(mount_point, ""))
        if is_inside and len(mount_point) >= len(innermost_mount_point):
            innermost_mount_point = mount_point
            options = option_text.split(",")
    return next((option for option in options if option in _LOCAL_LOCK_OPTIONS), None)
