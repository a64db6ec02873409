"""The script's end of two FIFOs: it writes a request as a JSON line, and waits for a reply byte.

While the script waits, it neither trains nor saves, so the worker can copy its checkpoint or stop
it at an exact iteration. `adapter_channel` is the worker's end.
"""

from __future__ import annotations

import _thread
import fcntl
import functools
import json
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

#: Holds the settings as JSON.
SETTINGS_VARIABLE = "TUNECLI_ADAPTERS"
REQUEST_SUFFIX = ".request"
REPLY_SUFFIX = ".reply"

CONTINUE = b"c"
#: The trial has reached its full length, so a training loop should end.
FINISH = b"f"
#: The script may report by itself, so adapters must not change what its libraries do.
OBSERVE_ONLY = b"o"

_MAX_STALE_REPLIES = 4096

_settings: dict[str, Any] = {}
#: The process and thread of each request in progress. A signal handler may print during one.
_waiting_threads: set[tuple[int, int]] = set()


def load_settings() -> dict[str, Any]:
    """Return the settings that the worker has put in the environment."""
    if not _settings:
        _settings.update(json.loads(os.environ[SETTINGS_VARIABLE]))
    return _settings


def send_request(kind: str, **fields: Any) -> bytes:
    """Send a request of `kind` with `fields`, and return the worker's reply."""
    thread = (os.getpid(), _thread.get_ident())
    if thread in _waiting_threads:
        return CONTINUE
    main_file = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    line = json.dumps({"kind": kind, "pid": thread[0], "main_file": main_file, **fields}) + "\n"
    path = load_settings()["channel"]
    _waiting_threads.add(thread)
    try:
        # Opened for each request, since a script may fork or close its descriptors.
        with open(path + REPLY_SUFFIX, "rb", 0, opener=_open_fifo) as replies:
            fcntl.flock(replies, fcntl.LOCK_EX)
            try:
                os.set_blocking(replies.fileno(), False)
                replies.read(_MAX_STALE_REPLIES)  # For a sender that was killed while it waited.
                os.set_blocking(replies.fileno(), True)
                with open(path + REQUEST_SUFFIX, "wb", opener=_open_fifo) as requests:
                    requests.write(line.encode())
                return replies.read(1)
            finally:  # Closing is not enough if another thread has forked meanwhile.
                fcntl.flock(replies, fcntl.LOCK_UN)
    except OSError:  # The worker has exited, or this process is on another machine.
        return CONTINUE
    finally:
        _waiting_threads.discard(thread)


def send_metrics(kind: str, reader: str, values: Mapping[Any, Any], **fields: Any) -> bytes:
    """Send the numbers in `values`, if this is the first process of a distributed job.

    Args:
        kind: "log" for values of one step, "result" for a complete iteration, or "final" for
            values from outside the training loop.
        reader: The `metrics_from` name of the library.
        values: Metrics by name. Images, text and other objects are omitted.
        **fields: `step` for a "log"; `is_saved` for a "result", if a checkpoint has its weights.
    """
    if os.environ.get("RANK", "0") not in ("0", "-1", ""):
        return CONTINUE
    numbers = _extract_numbers(values)
    if not numbers:
        return CONTINUE
    return send_request(kind, reader=reader, values=numbers, **fields)


def is_reader_enabled(reader: str) -> bool:
    """Return whether the trial may take its results from `reader`."""
    return reader in load_settings()["readers"]


def wrap_attribute(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace the function `owner.name` by one that calls `wrapper(original, *arguments)`."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def call_wrapper(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(owner, name, call_wrapper)


def _open_fifo(path: str, flags: int) -> int:
    """Open `path` without creating it, and without waiting for a worker that has exited."""
    descriptor = os.open(path, (flags & ~os.O_CREAT) | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return descriptor


def _extract_numbers(values: Mapping[Any, Any]) -> dict[str, Any]:
    numbers: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            nested_numbers = _extract_numbers(value)
            if nested_numbers:
                numbers[str(key)] = nested_numbers
            continue
        # An array of several elements raises, and each library has its own exception for that.
        with suppress(Exception):
            if hasattr(value, "item"):
                value = value.item()
            numbers[str(key)] = value if type(value) is int else float(value)
    numbers.pop("done", None)  # A logged `done` is an episode's flag, and must not end the trial.
    return numbers
