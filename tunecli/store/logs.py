"""The log files that receive a trial's standard output and standard error."""

import os
from contextlib import suppress
from typing import Any

from tunecli.model import file_names

_MAX_TAIL_BYTES = 8192


def get_log_names(log_to_file: Any) -> tuple[str, str]:
    """Return the file names for standard output and error, given the spec's `log_to_file`."""
    if isinstance(log_to_file, str):
        return (log_to_file, log_to_file)
    if isinstance(log_to_file, list | tuple):
        return (log_to_file[0], log_to_file[1])
    if log_to_file:
        return ("stdout", "stderr")
    return (file_names.OUTPUT, file_names.OUTPUT)


def read_last_lines(path: str, line_count: int = 20, start_offset: int = 0) -> str:
    """Return the last `line_count` lines of `path` after byte `start_offset`, or "" on an error.

    Of a line that a progress bar redrew with carriage returns, only the last state is returned.
    """
    try:
        with open(path, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(start_offset, size - _MAX_TAIL_BYTES))
            text = file.read().decode(errors="replace")
    except OSError:
        return ""
    lines = text.rstrip().split("\n")[-line_count:]
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def get_log_sizes(trial_dir: str, names: tuple[str, str]) -> dict[str, int]:
    """Return the size of each of the log files `names` that exists in `trial_dir`."""
    sizes = {}
    for name in names:
        with suppress(OSError):
            sizes[name] = os.path.getsize(os.path.join(trial_dir, name))
    return sizes


def open_logs(trial_dir: str, names: tuple[str, str]) -> list[int]:
    """Open the log files `names` in `trial_dir` for appending. Return one descriptor per file."""
    descriptors = []
    for name in dict.fromkeys(names):
        path = f"{trial_dir}/{name}"
        if "/" in name:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptors.append(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))
    return descriptors
