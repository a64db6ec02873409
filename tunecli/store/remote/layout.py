"""Finds the directories of runs under an `upload_dir`."""

import os
import tempfile

from tunecli.model import file_names
from tunecli.model.errors import TuneError
from tunecli.store import file_tree, paths
from tunecli.store.manifest import Manifest, read_manifest
from tunecli.store.remote.filesystem import RemoteDirectory
from tunecli.store.remote.journal import RemoteJournal
from tunecli.store.remote.location import read_remote_location


def find_remote_directory(
    directory: str, upload_dir: str, created: float
) -> tuple[RemoteDirectory, RemoteJournal]:
    """Return the remote copy, under `upload_dir`, of the run in `directory`, and its journal.

    The creation time `created` identifies the run. If the run has no copy, the result is an unused
    remote directory.
    """
    location = read_remote_location(directory)
    if location and location.upload_dir == upload_dir:
        remote = RemoteDirectory(location.url)
        journal = RemoteJournal(remote)
        if _read_creation_time(remote, journal) in (None, created):
            return remote, journal
    parent = RemoteDirectory(upload_dir)
    _check_distinct_directories(parent, directory)
    candidates = paths.iterate_experiment_names(os.path.basename(directory), created)
    while True:
        remote = parent / next(candidates)
        journal = RemoteJournal(remote)
        if _read_creation_time(remote, journal) == created:
            return remote, journal
        if journal.last_segment_number < 0 and not remote.list_entries():
            return remote, journal


def fetch_manifest(remote: RemoteDirectory) -> Manifest | None:
    """Return the manifest at `remote`, or None if it has none. Raises `TuneError` if damaged."""
    with tempfile.TemporaryDirectory() as directory:
        try:
            remote.download_file(file_names.MANIFEST, f"{directory}/{file_names.MANIFEST}")
        except FileNotFoundError:
            return None
        try:
            return read_manifest(directory)
        except TuneError as error:
            raise TuneError(str(error).replace(directory, remote.url)) from None


def list_remote_experiments(
    parent: RemoteDirectory, name: str | None = None
) -> list[tuple[RemoteDirectory, Manifest]]:
    """Return the experiments directly in `parent`, oldest first; only `name`'s if given."""
    prefix = "" if name is None else paths.sanitise_name(name)
    experiments = []
    for entry in parent.list_entries():
        if not entry.startswith(prefix):
            continue
        remote = parent / entry
        manifest = fetch_manifest(remote)
        if manifest and name in (None, manifest.name):
            experiments.append((remote, manifest))
    return sorted(experiments, key=lambda experiment: experiment[1].created)


def _read_creation_time(remote: RemoteDirectory, journal: RemoteJournal) -> float | None:
    """Return the creation time of the run at `remote`, or None if there is no run."""
    if journal.last_header.run is not None:
        return journal.last_header.run
    manifest = fetch_manifest(remote)
    return manifest.created if manifest else None


def _check_distinct_directories(parent: RemoteDirectory, directory: str) -> None:
    """Raise `TuneError` if a copy under `parent` would be the local `directory`, or inside it."""
    if not parent.local_path:
        return
    upload_path = os.path.realpath(parent.local_path)
    experiment_path = os.path.realpath(directory)
    is_local_dir = upload_path == os.path.dirname(experiment_path)
    if is_local_dir or file_tree.is_within(upload_path, experiment_path):
        raise TuneError(
            f"upload_dir {parent.url} is where the results already are. Choose another directory"
        )
