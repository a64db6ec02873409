"""Building safe paths in an experiment directory, and writing files atomically."""

import errno
import os
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from itertools import count

from tunecli.model.file_names import PARTIAL_PREFIX, QUARANTINE_DIRECTORY

MAX_NAME_BYTES = 100
_UNSAFE_PATTERN = re.compile(r"[^\w=,.+-]+")
_WINDOWS_DEVICE_PATTERN = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def get_default_local_dir() -> str:
    """Return the directory that holds experiments if the spec has no `local_dir`."""
    return os.path.expanduser(os.environ.get("TUNE_RESULT_DIR") or "tune_results")


def get_user_file_name(name: str) -> str:
    """Return the new name of a file that a trial wrote under the reserved `name`."""
    return name.replace(".", ".own.")


def format_checkpoint_name(iteration: int) -> str:
    """Return the directory name of the first checkpoint at `iteration`."""
    return f"checkpoint_{max(iteration, 0):06d}"


def find_unused_checkpoint_name(preferred_name: str, is_used: Callable[[str], bool]) -> str:
    """Return the first name for which `is_used` is False: `preferred_name`, or a numbered one.

    A numbered name has the iteration of `preferred_name`, then `_2`, `_3` and so on.
    """
    base_name = "_".join(preferred_name.split("_")[:2])
    name = preferred_name
    number = 1
    while is_used(name):
        number += 1
        name = f"{base_name}_{number}"
    return name


def sanitise_name(text: str, max_bytes: int = MAX_NAME_BYTES) -> str:
    """Return `text` as one path component that is literal to shells, globs and Windows.

    It is truncated to `max_bytes` of UTF-8.
    """
    encoding = sys.getfilesystemencoding()
    text = text.encode(encoding, "replace").decode(encoding)
    name = _UNSAFE_PATTERN.sub("_", text).replace("=_", "=").replace("_,", ",").replace(",_", ",")
    name = name.encode()[:max_bytes].decode(errors="ignore").lstrip(".-").rstrip("._,")
    if not name or _WINDOWS_DEVICE_PATTERN.fullmatch(name):
        return f"_{name}"
    return name


def iterate_experiment_names(name: str, created: float, append_date: bool = False) -> Iterator[str]:
    """Yield, endlessly, the directory names that a run of `name` tries in turn.

    Those are `name` unless `append_date`, then `name` with the time `created`, then that numbered.
    """
    if not append_date:
        yield name
    dated_name = f"{name}_{time.strftime('%Y-%m-%d_%H-%M-%S', time.localtime(created))}"
    yield dated_name
    for number in count(2):
        yield f"{dated_name}_{number}"


def create_experiment_directory(local_dir: str, name: str, append_date: bool) -> str:
    """Create a new directory for the experiment `name` in `local_dir`; return its absolute path.

    The directory's name includes the date if `append_date`, or if `name` alone is in use.
    """
    os.makedirs(local_dir, exist_ok=True)
    candidates = iterate_experiment_names(sanitise_name(name), time.time(), append_date)
    while True:
        path = os.path.join(os.path.abspath(local_dir), next(candidates))
        try:
            os.mkdir(path)
        except FileExistsError:
            continue
        return path


def get_partial_path(path: str) -> str:
    """Return the temporary path at which `path` is written before it is renamed."""
    directory, name = os.path.split(path)
    # The checksum avoids a collision with a user's file named PARTIAL_PREFIX + name.
    # The slice keeps the name within NAME_MAX.
    checksum = zlib.crc32(os.fsencode(name))
    return os.path.join(directory, f"{PARTIAL_PREFIX}{name[:50]}_{checksum:08x}")


def sync_descriptor(descriptor: int) -> None:
    """Call fsync, unless the file system lacks it, as some network mounts do for directories."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise


def write_all(descriptor: int, data: bytes) -> None:
    """Write all of `data` to `descriptor`, continuing after short writes."""
    while data:
        written_count = os.write(descriptor, data)
        data = data[written_count:]


def write_atomically(path: str, *parts: bytes) -> None:
    """Replace `path` with `parts`. Even after a power cut, it has the old or the new contents."""
    partial_path = get_partial_path(path)
    with open(partial_path, "wb") as file:
        file.writelines(parts)
        file.flush()
        sync_descriptor(file.fileno())
    os.replace(partial_path, path)


def quarantine_entry(directory: str, name: str) -> None:
    """Move the entry `name` of `directory` into its quarantine directory, under a unique name."""
    os.makedirs(os.path.join(directory, QUARANTINE_DIRECTORY), exist_ok=True)
    target = os.path.join(directory, QUARANTINE_DIRECTORY, f"{name}.{time.time_ns()}")
    os.rename(os.path.join(directory, name), target)
