"""The operations that other packages perform on an experiment's copy in object storage."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Collection
from functools import cache, partial

from tunecli.model import file_names
from tunecli.model.errors import TuneError
from tunecli.store import discovery, paths
from tunecli.store.manifest import Manifest, read_manifest, write_manifest
from tunecli.store.remote import download, stored_checkpoints
from tunecli.store.remote.filesystem import (
    PermanentStorageError,
    RemoteDirectory,
    StorageError,
    retry_with_backoff,
)
from tunecli.store.remote.journal import RemoteJournal
from tunecli.store.remote.layout import fetch_manifest, list_remote_experiments
from tunecli.store.remote.location import SEGMENTS_DIRECTORY, get_remote_url


def upload_checkpoint(url: str, trial_directory_name: str, checkpoint_path: str) -> str:
    """Upload the committed checkpoint at `checkpoint_path` from a node to the run at `url`.

    Returns its name under `trial_directory_name` there: the local name, unless that is in use.
    """
    _check_visible_from_node(url)
    remote_trial = RemoteDirectory(url) / trial_directory_name
    name = paths.find_unused_checkpoint_name(
        os.path.basename(checkpoint_path),
        is_used=lambda candidate: bool(remote_trial.list_files(candidate)),
    )
    stored_checkpoints.upload_checkpoint(checkpoint_path, remote_trial / name)
    return name


def download_checkpoint(url: str, trial_directory_name: str, name: str, target: str) -> None:
    """Download, on a node, a checkpoint of the run at `url` into the directory `target`.

    Does nothing if the trial `trial_directory_name` has no stored checkpoint `name`.
    """

    def try_download() -> None:
        source = RemoteDirectory(url) / trial_directory_name / name
        stored_checkpoints.download_checkpoint(source, target)

    retry_with_backoff(lambda: _check_visible_from_node(url))
    retry_with_backoff(try_download)


def download_checkpoint_url(url: str, target: str) -> None:
    """Download the tunecli or Ray checkpoint at `url` into `target`, or raise `TuneError`."""
    source = RemoteDirectory(url)
    was_found = retry_with_backoff(
        lambda: stored_checkpoints.download_checkpoint(source, target, needs_metadata=False)
    )
    if not was_found:
        raise TuneError(f"there is no checkpoint directory at {source.url}")


def download_missing_checkpoints(directory: str) -> None:
    """Download the checkpoints that are missing or damaged in the experiment's `directory`."""
    url = get_remote_url(directory)
    if not url:
        return
    missing_names = download.find_missing_checkpoints(directory)
    if missing_names:
        download.download_checkpoints(RemoteDirectory(url), missing_names, directory)


def download_experiment(url: str, local_dir: str | None) -> str:
    """Return a local directory from which to resume the run at `url`, or the newest run under it.

    The directory is in `local_dir`, which defaults to the spec's.
    """
    remote, manifest = _find_newest_run(url)
    local_dir = local_dir or manifest.spec.get("local_dir") or paths.get_default_local_dir()
    return _reuse_or_download(remote, manifest, os.path.expanduser(local_dir))


def download_if_newer(
    upload_dir: str, name: str, local_dir: str, local_run: str | None
) -> str | None:
    """Return the local directory of the newest run of `name`, or None if there is no run.

    That is `local_run`, unless the copy under `upload_dir` is newer or further ahead, in which case
    the copy is downloaded into `local_dir`.
    """
    list_runs = partial(list_remote_experiments, RemoteDirectory(upload_dir), name)
    try:
        runs = list_runs() if local_run else retry_with_backoff(list_runs)
    except StorageError:
        if local_run is None:  # Starting a new run would discard the progress that is stored.
            raise
        return local_run
    if not runs:
        return local_run
    remote, manifest = runs[-1]
    if local_run:
        if read_manifest(local_run).created > manifest.created:
            return local_run
        journal = retry_with_backoff(lambda: RemoteJournal(remote))
        if _is_up_to_date(local_run, manifest, journal):
            return local_run
    return _reuse_or_download(remote, manifest, local_dir)


def fetch_for_analysis(url: str) -> str:
    """Return a directory with the results at or under `url`, without the checkpoints' contents.

    The directory is deleted when the process exits.
    """
    remote = RemoteDirectory(url)
    names = remote.list_files().keys()
    if not names:
        raise TuneError(f"there are no results at {remote.url}. Give the URL of a directory")
    parent_url, _, base_name = remote.url.rpartition("/")
    parent_name = paths.sanitise_name(os.path.basename(parent_url))
    directory = f"{_create_temporary_directory()}/{parent_name}/{base_name}"
    is_trial = file_names.PARAMS in names and not parent_url.endswith("/")
    if is_trial and fetch_manifest(RemoteDirectory(parent_url)):
        download.download_results(
            RemoteDirectory(parent_url), os.path.dirname(directory), trial_directory_name=base_name
        )
        return directory
    experiment_paths = _find_experiment_paths(names)
    for path in experiment_paths:
        experiment = remote / path if path else remote
        download.download_results(experiment, f"{directory}/{path}")
    other_names = [name for name in names if not _has_ancestor_in(name, experiment_paths)]
    download.download_unjournaled_results(remote, other_names, directory)
    os.makedirs(directory, exist_ok=True)
    return directory


def fetch_journal(url: str) -> str:
    """Return a directory with the manifest, journal and pickles of the run at or under `url`.

    The directory is deleted when the process exits.
    """
    remote, manifest = _find_newest_run(url)
    directory = _create_temporary_directory()
    write_manifest(directory, manifest)
    RemoteJournal(remote).download_journal(directory)
    for name in remote.list_files(file_names.OBJECTS):
        relative_path = f"{file_names.OBJECTS}/{name}"
        remote.download_file(relative_path, f"{directory}/{relative_path}")
    return directory


@cache  # The check lists every trial directory.
def _check_visible_from_node(url: str) -> None:
    """On a node, `url` may resolve to another server, or to the disk under a missing mount."""
    remote = RemoteDirectory(url)
    if SEGMENTS_DIRECTORY not in remote.list_entries():
        raise PermanentStorageError(f"{remote.url}: the node does not see the run's copy there")


def _find_newest_run(url: str) -> tuple[RemoteDirectory, Manifest]:
    remote = RemoteDirectory(url)
    manifest = fetch_manifest(remote)
    if manifest:
        return remote, manifest
    runs = list_remote_experiments(remote)
    if runs:
        return runs[-1]
    remote.list_files(SEGMENTS_DIRECTORY)  # Raises a more precise error if the bucket is missing.
    raise TuneError(f"there is no experiment at {remote.url}")


def _create_temporary_directory() -> str:
    directory = tempfile.mkdtemp(prefix="tunecli_")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def _find_experiment_paths(names: Collection[str]) -> set[str]:
    """Return the experiment directories among the file `names`. "" stands for the root."""
    candidates = set()
    trial_paths = set()
    for name in names:
        parent, base_name = os.path.split(name)
        if base_name == file_names.MANIFEST:
            candidates.add(parent)
        elif base_name == file_names.PARAMS:
            trial_paths.add(parent)
    # A trial can write a file with the manifest's name.
    return {path for path in candidates - trial_paths if not _has_ancestor_in(path, candidates)}


def _has_ancestor_in(path: str, directories: set[str]) -> bool:
    """Return whether the relative `path` is under one of `directories`. "" stands for the root."""
    while path:
        path = os.path.dirname(path)
        if path in directories:
            return True
    return False


def _reuse_or_download(remote: RemoteDirectory, manifest: Manifest, local_dir: str) -> str:
    """Return an up-to-date directory in `local_dir` that uploads to `remote`, or a new download."""
    journal = retry_with_backoff(lambda: RemoteJournal(remote))
    for directory in reversed(discovery.list_experiments(local_dir, manifest.name)):
        if get_remote_url(directory) == remote.url and _is_up_to_date(directory, manifest, journal):
            return directory
    return download.download_run(remote, manifest, local_dir)


def _is_up_to_date(directory: str, manifest: Manifest, journal: RemoteJournal) -> bool:
    """Return whether `directory` holds the run of `manifest`, with every record of `journal`."""
    is_same_run = read_manifest(directory).created == manifest.created
    return is_same_run and journal.is_prefix_of_local(directory)
