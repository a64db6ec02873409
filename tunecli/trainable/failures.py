"""Converting an exception in a trial to a `Failure`, and detecting a full disk."""

import os
import re
from collections.abc import Callable

from tunecli.model.commands import Failure
from tunecli.model.errors import TuneError
from tunecli.model.package_paths import PACKAGE_DIRECTORY

#: With less free space, any failure is attributed to a full disk, because libraries hide ENOSPC.
_MIN_FREE_BYTES = 1 << 16
_MAX_REASON_LENGTH = 1000
_MISSING_FILE_PATTERN = re.compile("not (found|exist)|No such")
#: Matched against text, because the error may come from a child process or be wrapped, and
#: because deleting a half-written file frees the space before `statvfs` is called.
_DISK_FULL_MESSAGES = (
    "No space left on device",
    "Dis[kc] quota exceeded",
    r"\[Errno 28\]|\bENOSPC\b|\bEDQUOT\b",
    "No usable temporary directory",  # tempfile
    "database or disk is full",  # SQLite
    r"OSError: (\d+ requested and \d+ written|Not enough free space to write)",  # NumPy
    r"PytorchStreamWriter failed writing file|inline_container\.cc.*unexpected pos",  # torch.save
)


def mentions_full_disk(text: str) -> bool:
    """Return whether `text`, a traceback or a program's output, reports a full disk or quota."""
    return any(re.search(pattern, text) for pattern in _DISK_FULL_MESSAGES)


def is_disk_full(directory: str) -> bool:
    """Return whether the file system of `directory`, or of the temporary directory, is full."""
    temporary_directory = os.environ.get("TMPDIR") or "/tmp"
    return _is_file_system_full(directory) or _is_file_system_full(temporary_directory)


def _is_file_system_full(directory: str) -> bool:
    try:
        stats = os.statvfs(directory)
    except OSError:
        return False
    if stats.f_flag & os.ST_RDONLY:
        return False
    if stats.f_files > 0 and stats.f_ffree == 0:
        return True
    free_blocks = stats.f_bavail
    if os.geteuid() == 0:  # Root can also use the reserved blocks.
        free_blocks = stats.f_bfree
    return stats.f_blocks > 0 and free_blocks * stats.f_frsize < _MIN_FREE_BYTES


def build_failure(
    error: BaseException, spec_dir: str, redact: Callable[[str], str] = str
) -> Failure:
    """Return the `Failure` for `error`, without tunecli's frames at the top of the traceback.

    `spec_dir` is searched for a file that `error` reports as missing. `redact` removes secrets
    from the text before it is truncated.
    """
    import traceback

    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith((PACKAGE_DIRECTORY, "<frozen ")):
        frames = frames.tb_next
    if isinstance(error, TuneError):
        reason = str(error)
    elif isinstance(error, SystemExit):
        reason = f"the trainable called sys.exit({error.code!r})"
    else:
        reason = f"{type(error).__name__}: {error}".removesuffix(": ")
    details = reason
    if frames or not isinstance(error, TuneError):
        details = "".join(traceback.format_exception(type(error), error, frames))
    details = redact(details)
    reason = redact(reason).strip().partition("\n")[0][:_MAX_REASON_LENGTH]
    hint = _build_working_dir_hint(error, spec_dir)
    if hint:
        reason = f"{reason} ({hint})"
        details = f"{details.rstrip()}\nHint: {hint}"
    return Failure(reason, details)


def _build_working_dir_hint(error: BaseException, spec_dir: str) -> str | None:
    """Return a hint if `error` names a relative path that exists only in `spec_dir`."""
    message = str(error)[:_MAX_REASON_LENGTH]
    if not isinstance(error, OSError) and not _MISSING_FILE_PATTERN.search(message):
        return None
    filename = getattr(error, "filename", None)
    if isinstance(filename, str | os.PathLike):
        candidates = [os.fspath(filename)]
    else:
        candidates = [word.rstrip(".") for word in re.findall(r"[^\s'\"`:,]+", message)]
    for path in candidates:
        if os.path.isabs(path) and path.startswith(os.getcwd() + os.sep):
            path = os.path.relpath(path)
        if path and not os.path.exists(path) and os.path.exists(os.path.join(spec_dir, path)):
            return (
                f"{path!r} is beside the spec, but a trial runs in the trial directory; "
                "set 'working_dir: .' in the spec"
            )
    return None
