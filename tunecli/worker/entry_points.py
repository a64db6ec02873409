"""Scanning the installed entry points once in the fork server, instead of in every trial.

Libraries scan them on first use: scikit-learn's first `fit` reads a file of each installed package.
"""

import os
import stat
import sys
from contextlib import suppress
from functools import cache, wraps
from typing import Any


def cache_entry_points() -> None:
    """Make `importlib.metadata.entry_points` reuse one scan until the installed packages change.

    Does nothing if that module is not imported, or is already patched.
    """
    metadata = sys.modules.get("importlib.metadata")
    if metadata is None or hasattr(metadata.entry_points, "__wrapped__"):
        return
    scan_entry_points = metadata.entry_points
    try:
        fingerprint = _compute_installation_fingerprint()
        cached_entry_points = scan_entry_points()
    except Exception:  # A package is damaged. A trial that scans will get the same error.
        return

    @wraps(scan_entry_points)
    def entry_points(**filters: Any) -> Any:
        if filters and _compute_installation_fingerprint() == fingerprint:
            return cached_entry_points.select(**filters)
        return scan_entry_points(**filters)

    metadata.entry_points = entry_points  # type: ignore[attr-defined]


def _compute_installation_fingerprint() -> list[object]:
    """Return a value that changes when a trial installs a package or adds one to `sys.path`."""
    fingerprint: list[object] = [
        finder for finder in sys.meta_path if hasattr(finder, "find_distributions")
    ]
    for entry in sys.path:
        with suppress(OSError):
            status = os.stat(entry or ".")
            if stat.S_ISREG(status.st_mode):  # An archive.
                fingerprint.append(entry)
                continue
            distributions = _list_distributions(entry, (status.st_ino, status.st_mtime_ns))
            if distributions:
                fingerprint.append((entry, distributions))
    return fingerprint


@cache
def _list_distributions(directory: str, cache_key: object) -> list[str]:
    """Return the metadata directories in `directory`. A new `cache_key` forces a new listing."""
    return [name for name in os.listdir(directory or ".") if name.lower().endswith("-info")]
