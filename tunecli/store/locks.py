"""The file locks that allow one runner per experiment directory.

Only the runner locks the journal. It shares a second lock with the parent processes of its trials,
so that lock is held after the runner is killed, until the last trial has exited.
"""

import errno
import fcntl
import os
import time
from contextlib import suppress

from tunecli.model import file_names
from tunecli.model.errors import RunnerError
from tunecli.store.mounts import find_local_lock_option

#: `is_live` holds the journal's lock briefly, and so does a killed runner until it has exited.
_JOURNAL_LOCK_TIMEOUT_S = 0.5
_TRIALS_LOCK_TIMEOUT_S = 60.0
#: flock has no timeout, so the lock is polled.
_POLL_INTERVAL_S = 0.02
_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)


def lock_journal(directory: str) -> int:
    """Lock the journal in `directory` exclusively, and return its descriptor, open for appending.

    Raises `RunnerError` if another runner holds the lock, or the file system cannot lock.
    """
    path = os.path.join(directory, file_names.JOURNAL)
    message = f"{directory} is in use by another runner. Watch it with: tunecli status --watch"
    descriptor = _acquire_lock(path, _JOURNAL_LOCK_TIMEOUT_S, message)
    try:
        if not is_live(directory):
            raise RunnerError(_describe_unusable_lock(directory, "flock has no effect"))
        _record_host(directory)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def release_host(directory: str) -> None:
    """Delete the record that `lock_journal` writes where locks do not reach other machines."""
    with suppress(FileNotFoundError):
        os.unlink(os.path.join(directory, file_names.HOST_LOCK))


def lock_trials(directory: str) -> int:
    """Wait for an earlier runner's trials in `directory` to exit; return the lock's descriptor.

    Raises `RunnerError` on a timeout.
    """
    path = os.path.join(directory, file_names.TRIALS_LOCK)
    message = f"{directory} is in use: trials of an earlier runner are still alive"
    return _acquire_lock(path, _TRIALS_LOCK_TIMEOUT_S, message)


def is_live(directory: str) -> bool:
    """Return whether a runner holds the experiment in `directory`."""
    try:
        with open(os.path.join(directory, file_names.JOURNAL), "rb") as journal:
            fcntl.flock(journal, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    except OSError as error:  # No runner starts on a file system without locks.
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
    return False


def _record_host(directory: str) -> None:
    """Where locks are local to a machine, exclude other machines by creating a file."""
    option = find_local_lock_option(directory)
    if option is None:
        return
    path = os.path.join(directory, file_names.HOST_LOCK)
    host = os.uname().nodename
    try:
        with open(path, "x") as file:
            file.write(host)
    except FileExistsError:
        with open(path) as file:
            recorded_host = file.read()
        if recorded_host != host:
            raise RunnerError(
                f"{directory} may be in use by a runner on {recorded_host or 'another machine'}: "
                f"it is mounted with {option}, so locks do not reach other machines. "
                f"If that runner has ended, delete {path}"
            ) from None


def _describe_unusable_lock(directory: str, cause: str) -> str:
    return (
        f"{directory} is on a file system without working file locks ({cause}), where two "
        "runners could corrupt the results. Use --local-dir on a local disk, with upload_dir "
        "to keep a copy here, or mount it with locks (flock, on Lustre)"
    )


def _acquire_lock(path: str, timeout_s: float, timeout_message: str) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        except BlockingIOError:
            if time.monotonic() > deadline:
                os.close(descriptor)
                raise RunnerError(timeout_message) from None
            time.sleep(_POLL_INTERVAL_S)
        except OSError as error:
            os.close(descriptor)
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
            cause = f"flock: {error.strerror}"
            raise RunnerError(_describe_unusable_lock(os.path.dirname(path), cause)) from None
