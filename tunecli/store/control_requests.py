"""Passing a request to an experiment's runner through a file in the experiment directory.

Creating the file needs write permission on the directory, which is the only access control. There
is one request at a time. Its sender locks it while waiting, so the runner can recognise and drop
the request of a sender that was killed.
"""

import fcntl
import os
import time
from contextlib import suppress
from typing import BinaryIO

import msgspec

from tunecli.model import file_names
from tunecli.model.errors import RunnerError, TuneError
from tunecli.store import locks, paths

MAX_REQUEST_BYTES = 1 << 20
#: A runner does not answer while it loads the trainable, or during its final upload.
REPLY_TIMEOUT_S = 60.0
_POLL_INTERVAL_S = 0.01


class Request(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    """The base of all requests."""


class Stop(Request, frozen=True):
    """Stops `trials`, given by number, name or directory name, or without any the whole run."""

    trials: tuple[str, ...] = ()


class Add(Request, frozen=True):
    """Queues the config that the YAML mapping `config` gives."""

    config: str


class Update(Request, frozen=True):
    """Applies the `KEY=VALUE` strings `overrides`, and a limit of `jobs` concurrent trials."""

    overrides: tuple[str, ...] = ()
    jobs: int | None = None


AnyRequest = Stop | Add | Update


class Envelope(msgspec.Struct, frozen=True):
    """The contents of the request file."""

    #: Random, and part of the reply's file name.
    id: int
    request: AnyRequest


class Reply(msgspec.Struct, frozen=True):
    """What the runner did or, if `is_rejected`, why it did nothing."""

    message: str
    is_rejected: bool = False


def send_request(directory: str, request: AnyRequest) -> str | None:
    """Send `request` to the runner of `directory`, and return its message once it is journaled.

    Returns None if there is no runner. Raises TuneError if the runner rejects `request` or the
    user may not write `directory`, and RunnerError if the runner does not answer.
    """
    envelope = Envelope(int.from_bytes(os.urandom(7)), request)
    content = msgspec.json.encode(envelope) + b"\n"
    if len(content) > MAX_REQUEST_BYTES:
        raise TuneError(f"the request is over {MAX_REQUEST_BYTES >> 20} MiB")
    deadline = time.monotonic() + REPLY_TIMEOUT_S
    while locks.is_live(directory):
        file = _create_request_file(directory, content)
        if file:
            with file:
                return _wait_for_reply(directory, file, envelope.id, deadline)
        if time.monotonic() > deadline:
            raise _build_timeout_error(directory)
        time.sleep(_POLL_INTERVAL_S)
    return None


def has_request(directory: str) -> bool:
    """Return whether `directory` has a request file."""
    return os.access(_get_request_path(directory), os.F_OK)


def receive_request(directory: str) -> Envelope | None:
    """Remove and return the request in `directory`. Return None if none is valid and complete."""
    path = _get_request_path(directory)
    with suppress(OSError, msgspec.DecodeError), open(path, "rb") as file:
        content = file.read(MAX_REQUEST_BYTES)
        if not _is_locked(file):
            if os.fstat(file.fileno()).st_nlink:  # Otherwise `path` may be a newer request.
                os.unlink(path)
        elif content.endswith(b"\n"):
            os.unlink(path)
            return msgspec.json.decode(content, type=Envelope)
    return None


def send_reply(directory: str, request_id: int, reply: Reply) -> None:
    """Answer the request `request_id` in `directory` with `reply`."""
    paths.write_atomically(_get_reply_path(directory, request_id), msgspec.json.encode(reply))


def _create_request_file(directory: str, content: bytes) -> BinaryIO | None:
    """Return the new, locked request file, or None if the caller must try again."""
    try:
        file = open(_get_request_path(directory), "xb", buffering=0)  # noqa: SIM115
    except FileExistsError:
        return None
    except PermissionError:
        raise TuneError(f"controlling a run needs write permission on {directory}") from None
    fcntl.flock(file, fcntl.LOCK_EX)
    if not os.fstat(file.fileno()).st_nlink:  # The runner dropped it before it was locked.
        file.close()
        return None
    with suppress(PermissionError):  # Some file systems have no modes.
        os.fchmod(file.fileno(), 0o644)  # The runner may belong to another user.
    paths.write_all(file.fileno(), content)
    return file


def _wait_for_reply(directory: str, file: BinaryIO, request_id: int, deadline: float) -> str | None:
    reply_path = _get_reply_path(directory, request_id)
    while True:
        # Checked first: a runner may reply and then exit.
        is_live = locks.is_live(directory)
        if os.path.exists(reply_path):
            return _read_reply(reply_path)
        is_received = not os.fstat(file.fileno()).st_nlink
        if is_received and not is_live:
            raise RunnerError(
                f"the runner of {directory} exited before it confirmed the request. "
                "Check its effect with: tunecli status"
            )
        if not is_received and (not is_live or time.monotonic() > deadline):
            with suppress(FileNotFoundError):  # The runner has just received it.
                os.unlink(_get_request_path(directory))
                if is_live:
                    raise _build_timeout_error(directory)
                return None
        time.sleep(_POLL_INTERVAL_S)


def _read_reply(path: str) -> str:
    with open(path, "rb") as file:
        reply = msgspec.json.decode(file.read(), type=Reply)
    with suppress(PermissionError):
        os.unlink(path)
    if reply.is_rejected:
        raise TuneError(reply.message)
    return reply.message


def _is_locked(file: BinaryIO) -> bool:
    """If `file` is not locked, it is from now on, so a sender's lock waits until it is closed."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _build_timeout_error(directory: str) -> RunnerError:
    return RunnerError(
        f"the runner of {directory} did not answer within {REPLY_TIMEOUT_S:g} s, so nothing was "
        "changed. It may be suspended, starting or uploading"
    )


def _get_request_path(directory: str) -> str:
    return os.path.join(directory, file_names.CONTROL_REQUEST)


def _get_reply_path(directory: str, request_id: int) -> str:
    return f"{_get_request_path(directory)}_{request_id}"
