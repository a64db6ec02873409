"""`sync_to_driver: false`: nodes upload checkpoints to object storage, and download them."""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from multiprocessing.managers import BaseManager
from typing import Any

from tunecli.executors.cluster.arguments import CheckpointDownload
from tunecli.model.errors import TuneError
from tunecli.store import checkpoints
from tunecli.store.remote.location import get_remote_url
from tunecli.worker.protocol import Job

#: After a failed upload, a node sends its checkpoints to the runner for this long.
_UPLOAD_BACKOFF_S = 30.0
_DOWNLOAD_RETRY_DELAY_S = 1.0
#: The prefixes of the spec's `env_vars` that configure the storage client too.
_STORAGE_VARIABLE_PREFIXES = ("AWS_", "AZURE_", "FSSPEC_", "GOOGLE_")

_retry_time_by_url: dict[str, float] = {}
_client_by_variables: dict[frozenset[tuple[str, str]], Any] = {}
_client_lock = threading.Lock()


def get_upload_url(job: Job, experiment_directory: str) -> str | None:
    """Return the URL to which nodes upload the checkpoints of `job`, or None if they do not."""
    if job.upload_dir and not job.sync_to_driver:
        return get_remote_url(experiment_directory)
    return None


def upload_checkpoint(
    job: Job, url: str, trial_directory_name: str, path: str, add_note: Callable[[str], None]
) -> str | None:
    """Upload the checkpoint at `path` to `url`. Return its name there, or None after a failure."""
    if time.monotonic() < _retry_time_by_url.get(url, 0):
        return None
    try:
        return str(_get_storage_client(job).upload_checkpoint(url, trial_directory_name, path))
    except TuneError as error:
        _retry_time_by_url[url] = time.monotonic() + _UPLOAD_BACKOFF_S
        add_note(f"a node cannot upload, so its checkpoints come to this machine for now: {error}")
        return None


def download_first_valid(
    job: Job,
    downloads: list[CheckpointDownload],
    add_note: Callable[[str], None],
    is_cancelled: Callable[[], bool],
) -> None:
    """Run `downloads` up to the first undamaged one. An outage is retried until `is_cancelled`."""
    for download in downloads:
        point = download.point
        target = download.target_directory
        while not is_cancelled():
            try:
                _get_storage_client(job).download_checkpoint(
                    download.url, point.trial_directory_name, point.checkpoint, target
                )
                checkpoints.verify_checkpoint(target)
                return
            except checkpoints.DamagedCheckpointError:
                break
            except TuneError as error:
                add_note(f"a trial is waiting for its checkpoint: {error}")
                time.sleep(_DOWNLOAD_RETRY_DELAY_S)


def _get_storage_client(job: Job) -> Any:
    """Return a proxy of the `local_copies` module, in a process with the credentials of `job`.

    Libraries read credentials from the environment, and only once. In this process they would be
    inherited by other experiments' trials, and be used for their checkpoints.
    """
    variables = frozenset(
        (name, value)
        for name, value in job.env_vars.items()
        if name.startswith(_STORAGE_VARIABLE_PREFIXES)
    )
    with _client_lock:
        if variables not in _client_by_variables:
            address = f"\0tunecli_{os.urandom(8).hex()}"  # Abstract, so it leaves no file.
            server: Any = _StorageServer(address, ctx=multiprocessing.get_context("spawn"))
            server.start()
            _client_by_variables[variables] = server.create_client(dict(variables))
        return _client_by_variables[variables]


def _create_client(variables: dict[str, str]) -> object:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ.update(variables)
    from tunecli.store.remote import local_copies

    return local_copies


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)


class _StorageServer(BaseManager):
    """Serves each thread of the actor on a separate thread."""


_StorageServer.register(
    "create_client", _create_client, exposed=("upload_checkpoint", "download_checkpoint")
)
