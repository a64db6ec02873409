"""Access to a directory at an fsspec URL, through only those calls that do not expand globs."""

import errno
import logging
import os
import re
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from threading import Thread
from typing import Any, Self
from urllib.parse import quote_from_bytes, unquote_to_bytes

from tunecli.model.errors import RunnerError, TuneError, format_name_suggestion, import_extra
from tunecli.store import paths

_logger = logging.getLogger(__name__)

#: How long an operation that requires the storage is retried during an outage.
RETRY_TIMEOUT_S = 30.0
_MAX_RETRY_DELAY_S = 2.0
_MAX_PARALLEL_TRANSFERS = 8
#: By default, s3fs holds ten parts of 50 MB in memory for each file.
_PART_BYTES = 8 << 20
_MAX_PARALLEL_PARTS = 2
#: S3 allows 10,000 parts in one upload.
_MAX_PART_COUNT = 9000

#: Starts a percent-encoded path component. Keys must be UTF-8, and file names need not be.
_ENCODED_PREFIX = ".tune_name_"
#: s3fs truncates a path at this text, so a name that contains it is percent-encoded too.
_VERSION_QUERY = "?versionId="

_PASSWORD_PATTERN = re.compile(r"(?<=://)[^/:@\s]*:(?!\d+/)\S*@")
_QUERY_PATTERN = re.compile(r"(?<=\S)\?\S+=\S*")
_SECRET_NAME_PATTERN = re.compile(r"SECRET|TOKEN|PASSW|KEY|CONNECTION_STRING", re.IGNORECASE)
_MIN_SECRET_LENGTH = 6
_UNSUPPORTED_PROTOCOLS = ("sftp", "ssh", "ftp")
_CONDITIONAL_WRITE_MESSAGE = (
    "the storage does not support conditional writes (If-None-Match), which keep two runners "
    "from writing to one copy. Upgrade the server, or give upload_dir a mounted directory"
)
_PERMANENT_ERRORS = (PermissionError, FileNotFoundError, NotADirectoryError, NotImplementedError)


class StorageError(RunnerError):
    """A storage operation failed. The message holds no credentials."""


class PermanentStorageError(StorageError):
    """A failure that a retry is unlikely to fix, such as a missing bucket or a denied access."""

    exit_status = TuneError.exit_status


def check_url(url: str) -> None:
    """Raise `TuneError` if `url` has a password, a query or a protocol that cannot work."""
    if _PASSWORD_PATTERN.search(url) or _QUERY_PATTERN.search(url):
        raise TuneError(
            "a storage URL may not hold a password or a query, because it is stored with the "
            "results. Give credentials in the environment, such as AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or in fsspec's configuration"
        )
    protocol, separator, _ = url.partition("://")
    if separator and protocol.lower() in _UNSUPPORTED_PROTOCOLS:
        raise TuneError(
            f"{protocol}:// is not supported: its client cannot create a file exclusively, which "
            "keeps two runners from writing to one copy. Mount the directory, as with sshfs, "
            "and give its path"
        )


class RemoteDirectory:
    """The directory at `url`. Names are slash-separated and relative to it.

    A failed operation raises `StorageError`. An instance cannot be used after a fork.
    """

    def __init__(self, url: str) -> None:
        check_url(url)
        self.url = url.rstrip("/")
        self._filesystem, root = _open_filesystem(url)
        self._root: str = root.rstrip("/")
        #: The directory's path if it is on this machine, or else None.
        self.local_path = self._root if getattr(self._filesystem, "local_file", False) else None
        if self.local_path:
            self.url = f"file://{self._root}"
        # An object store has no directories, and shows an object only once it is complete.
        self._is_object_store: bool = self._filesystem.async_impl

    def __truediv__(self, name: str) -> Self:
        child = copy(self)
        child.url = f"{self.url}/{name}"
        child._root = self._get_path(name)
        if self.local_path:
            child.local_path = child._root
        return child

    def list_files(self, subdirectory: str = "") -> dict[str, int]:
        """Return the size of every file under `subdirectory`, by its name relative to that."""
        root = self._get_path(subdirectory) if subdirectory else self._root
        with self._translate_errors():
            self._filesystem.invalidate_cache()
            details_by_path = self._filesystem.find(root, detail=True)
        prefix = f"{root}/"
        sizes = {}
        for path, details in details_by_path.items():
            if not path.startswith(prefix):
                continue
            name = self._decode_name(path.removeprefix(prefix))
            # A key can be any text, but callers use these names as local paths.
            if {"", ".", ".."}.isdisjoint(name.split("/")):
                sizes[name] = details["size"]
        return sizes

    def list_entries(self) -> list[str]:
        """Return the names of the direct entries, or none if the directory does not exist."""
        with self._translate_errors(), suppress(FileNotFoundError):
            self._filesystem.invalidate_cache()
            entry_paths = self._filesystem.ls(self._root, detail=False)
            return [path.rstrip("/").rpartition("/")[2] for path in entry_paths]
        return []

    def read_file(self, name: str, max_bytes: int | None = None) -> bytes | None:
        """Return up to `max_bytes` of the file `name`, or None if it does not exist."""
        with self._translate_errors(), suppress(FileNotFoundError, NotADirectoryError):
            return bytes(self._filesystem.cat_file(self._get_path(name), end=max_bytes))
        return None

    def download_file(self, name: str, target: str) -> None:
        """Download `name` to the path `target` atomically, or raise `FileNotFoundError`."""
        os.makedirs(os.path.dirname(target), exist_ok=True)
        partial_path = paths.get_partial_path(target)
        with self._translate_errors(FileNotFoundError):
            try:
                self._filesystem.get_file(self._get_path(name), partial_path)
            except NotADirectoryError:
                raise FileNotFoundError(name) from None
            except FileNotFoundError:
                if not self._may_have_unencoded_key(name):
                    raise
                self._download_unencoded_key(name, partial_path)
        os.replace(partial_path, target)

    def upload_file(self, source: str, name: str) -> None:
        """Upload the local file `source` as `name`, atomically if the storage supports that."""
        with self._translate_errors():
            path = self._prepare_path(name)
            if self._is_object_store or not _supports_rename(self._filesystem):
                self._filesystem.put_file(source, path, **self._get_multipart_options(source))
            else:
                self._filesystem.put_file(source, paths.get_partial_path(path))
                self._filesystem.mv(paths.get_partial_path(path), path)

    def upload_exclusively(self, source: str, name: str) -> None:
        """Upload the local file `source` as `name`, or raise `FileExistsError` if that exists.

        Of several concurrent calls with one `name`, exactly one succeeds.
        """
        with self._translate_errors(FileExistsError):
            path = self._prepare_path(name)
            if self.local_path:
                with open(source, "rb") as source_file, open(path, "xb") as target_file:
                    shutil.copyfileobj(source_file, target_file)
            else:
                options = self._get_multipart_options(source)
                self._filesystem.put_file(source, path, mode="create", **options)

    def check_exclusive_upload(self, source: str, name: str) -> None:
        """Raise `PermanentStorageError` unless the storage rejects a second upload of `name`.

        `source` was just uploaded as `name`, so storage that accepts it again loses nothing.
        """
        try:
            self.upload_exclusively(source, name)
        except FileExistsError:
            return
        raise PermanentStorageError(f"{self.url}: {_CONDITIONAL_WRITE_MESSAGE}")

    def write_file(self, name: str, content: bytes = b"") -> None:
        """Create or replace the file `name` with `content`."""
        with self._translate_errors():
            self._filesystem.pipe_file(self._prepare_path(name), content)

    def delete_file(self, name: str) -> None:
        """Delete the file `name` if it exists, and the parent directories that become empty."""
        with self._translate_errors(), suppress(FileNotFoundError):
            self._filesystem.rm_file(self._get_path(name))
            if self._may_have_unencoded_key(name):
                self._call_with_unencoded_key("delete_object", name)
        if self._is_object_store:
            return
        parent = name.rpartition("/")[0]
        with suppress(OSError):
            while parent:
                self._filesystem.rmdir(self._get_path(parent))
                parent = parent.rpartition("/")[0]

    def _get_path(self, name: str) -> str:
        if not self.local_path:
            name = "/".join(map(_encode_component, name.split("/")))
        return f"{self._root}/{name}"

    def _decode_name(self, key: str) -> str:
        if self.local_path:
            return key
        return "/".join(map(_decode_component, key.split("/")))

    def _may_have_unencoded_key(self, name: str) -> bool:
        """tunecli 0.1.0 and other tools store such a `name` as a key that s3fs cannot address."""
        return _VERSION_QUERY in name and "s3" in self._filesystem.protocol

    def _call_with_unencoded_key(self, method: str, name: str) -> Any:
        bucket, prefix, _ = self._filesystem.split_path(self._root)
        return self._filesystem.call_s3(method, Bucket=bucket, Key=f"{prefix}/{name}".lstrip("/"))

    def _download_unencoded_key(self, name: str, target: str) -> None:
        from fsspec.asyn import sync

        body = self._call_with_unencoded_key("get_object", name)["Body"]
        with open(target, "wb") as file:
            while block := sync(self._filesystem.loop, body.read, _PART_BYTES):
                file.write(block)

    def _prepare_path(self, name: str) -> str:
        """Return the path of `name`, after creating its parent directories."""
        path = self._get_path(name)
        if not self._is_object_store:
            self._filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    def _get_multipart_options(self, source: str) -> dict[str, int]:
        if "s3" not in self._filesystem.protocol:
            return {}
        return {"chunksize": max(_PART_BYTES, os.path.getsize(source) // _MAX_PART_COUNT)}

    @contextmanager
    def _translate_errors(self, *expected_errors: type[Exception]) -> Iterator[None]:
        """Convert every exception except `expected_errors` to a `StorageError`."""
        try:
            yield
        except expected_errors:
            raise
        except Exception as error:  # Each back end has different exception classes.
            raise _to_storage_error(self.url, error) from None


def run_in_parallel[T](transfer: Callable[[T], object], items: Iterable[T]) -> None:
    """Call `transfer` with each of `items` on several threads, and raise the first failure.

    No new call starts after a failure.
    """
    pending_items = deque(items)
    failures: list[Exception] = []

    def transfer_pending_items() -> None:
        with suppress(IndexError):
            while not failures:
                item = pending_items.popleft()
                try:
                    transfer(item)
                except Exception as error:
                    failures.append(error)

    # After Ctrl-C, a ThreadPoolExecutor would delay the exit until every transfer is complete.
    thread_count = min(_MAX_PARALLEL_TRANSFERS, len(pending_items))
    threads = [Thread(target=transfer_pending_items, daemon=True) for _ in range(thread_count)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        pending_items.clear()
    if failures:
        raise failures[0]


def retry_with_backoff[T](
    operation: Callable[[], T], permanent_error: type[Exception] = PermanentStorageError
) -> T:
    """Return the result of `operation`, retrying a `StorageError` for up to `RETRY_TIMEOUT_S`.

    An instance of `permanent_error` is raised immediately.
    """
    delay_s = 0.2
    deadline = None
    while True:
        try:
            return operation()
        except StorageError as error:
            if deadline is None:
                deadline = time.monotonic() + RETRY_TIMEOUT_S
            if isinstance(error, permanent_error) or time.monotonic() >= deadline:
                raise
            _logger.debug("retrying in %.1f s: %s", delay_s, error)
        time.sleep(delay_s)
        delay_s = min(2 * delay_s, _MAX_RETRY_DELAY_S)


def _encode_component(name: str) -> str:
    is_utf8 = name == name.encode(errors="ignore").decode()
    if is_utf8 and not name.startswith(_ENCODED_PREFIX) and _VERSION_QUERY not in name:
        return name
    return _ENCODED_PREFIX + quote_from_bytes(os.fsencode(name))


def _decode_component(key: str) -> str:
    if not key.startswith(_ENCODED_PREFIX):
        return key
    return os.fsdecode(unquote_to_bytes(key.removeprefix(_ENCODED_PREFIX)))


def _open_filesystem(url: str) -> tuple[Any, str]:
    """Return the fsspec filesystem of `url`, and the path of `url` in it."""
    fsspec = import_extra("fsspec", "storage", "Object storage")
    protocol = url.partition("://")[0] if "://" in url else "file"
    known_protocols = {*fsspec.available_protocols(), *fsspec.registry}
    if "::" not in protocol and protocol not in known_protocols:
        suggestion = format_name_suggestion(protocol, known_protocols)
        raise TuneError(f"{url}: {protocol!r} is not a storage protocol.{suggestion}")
    options: dict[str, Any] = {}
    is_s3 = protocol in ("s3", "s3a")
    if is_s3:
        import_extra("s3fs", "storage", "Object storage")
        bucket = url.partition("://")[2].partition("/")[0]
        if not bucket:
            raise TuneError(f"{url} names no bucket. Write s3://BUCKET/DIRECTORY")
        # s3fs and botocore would retry silently for minutes. tunecli retries, and reports it.
        user_config = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options = {
            "config_kwargs": {"retries": {"total_max_attempts": 1}, **user_config},
            "default_block_size": _PART_BYTES,
            "max_concurrency": _MAX_PARALLEL_PARTS,
            "use_listings_cache": False,
        }
    try:
        filesystem, root = fsspec.url_to_fs(url, **options)
    except ImportError as error:
        raise TuneError(f"{url} needs a library that is not installed: {error}") from None
    except Exception as error:
        raise _to_storage_error(url, error) from None
    if is_s3:
        filesystem.retries = 2
    return filesystem, root


def _supports_rename(filesystem: Any) -> bool:
    """fsspec's default `mv` is no rename: it copies and deletes, and expands brackets as a glob."""
    return not type(filesystem).mv.__qualname__.startswith("AbstractFileSystem")


def _to_storage_error(url: str, error: Exception) -> StorageError:
    """Return a `StorageError` for `error` at `url`, with credentials removed from the message."""
    if isinstance(error, OSError) and error.errno == errno.ENOSYS:  # HTTP status 501.
        return PermanentStorageError(f"{url}: {_CONDITIONAL_WRITE_MESSAGE}")
    class_name = type(error).__name__
    text = _QUERY_PATTERN.sub("", _PASSWORD_PATTERN.sub("", str(error) or class_name))
    for name, value in os.environ.items():
        secret = value.strip()
        if _SECRET_NAME_PATTERN.search(name) and len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, f"${name}")
    message = f"{url}: {' '.join(text.split())[:300]}"
    is_configuration_error = "Credential" in class_name or "Validation" in class_name
    if isinstance(error, _PERMANENT_ERRORS) or is_configuration_error:
        return PermanentStorageError(message)
    return StorageError(message)
