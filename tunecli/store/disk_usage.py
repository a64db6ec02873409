"""Measuring and formatting the size of a directory."""

import os
from contextlib import suppress


def measure_directory(path: str) -> int:
    """Return the total size in bytes of the files under `path`. Links are not followed."""
    total_bytes = 0
    pending_paths = [] if os.path.islink(path) else [path]
    while pending_paths:
        # A runner may delete entries during the scan.
        with suppress(OSError), os.scandir(pending_paths.pop()) as entries:
            for entry in entries:
                try:
                    if entry.is_dir(follow_symlinks=False):
                        pending_paths.append(entry.path)
                    else:
                        total_bytes += entry.stat(follow_symlinks=False).st_size
                except OSError:
                    continue
    return total_bytes


def format_size(byte_count: int) -> str:
    """Return `byte_count` as `512 B` or `1.5 GiB`."""
    for exponent, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if byte_count >= 1 << exponent:
            return f"{byte_count / (1 << exponent):.1f} {unit}"
    return f"{byte_count} B"
