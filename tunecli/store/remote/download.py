"""Downloads an experiment, or parts of it, from object storage."""

import logging
import os
import re
import tempfile
from collections.abc import Collection, Iterable
from contextlib import suppress

from msgspec.structs import replace

from tunecli.model import file_names
from tunecli.model.state import ExperimentState
from tunecli.model.trial import Status
from tunecli.store import checkpoints, journal, journal_filters, paths
from tunecli.store.manifest import Manifest, write_manifest
from tunecli.store.pickles import PickleStore
from tunecli.store.remote import stored_checkpoints, stored_links
from tunecli.store.remote.filesystem import RemoteDirectory, retry_with_backoff, run_in_parallel
from tunecli.store.remote.journal import RemoteJournal
from tunecli.store.remote.location import (
    LOCATION_FILE,
    SEGMENTS_DIRECTORY,
    RemoteLocation,
    write_remote_location,
)
from tunecli.store.writer import ExperimentWriter

_logger = logging.getLogger(__name__)

#: Top-level entries that a download creates itself, or does not need.
_EXCLUDED_NAMES = (
    file_names.MANIFEST,
    file_names.JOURNAL,
    file_names.TRIALS_LOCK,
    file_names.HOST_LOCK,
    SEGMENTS_DIRECTORY,
    LOCATION_FILE,
)
_RESULT_FILES = (file_names.PARAMS, file_names.RESULTS, file_names.PROGRESS, file_names.ERROR)
_RAY_STATE_PATTERN = re.compile(r"experiment_state.*\.json")
_CHECKPOINT_PATH_PATTERN = re.compile(r"(^|/)checkpoint[_-]?(\d|tmp|-)")


def download_run(remote: RemoteDirectory, manifest: Manifest, local_dir: str) -> str:
    """Download the run at `remote` into a new directory in `local_dir`, and return its path.

    `manifest` is that run's. Of each checkpoint, only the metadata is downloaded.
    """
    os.makedirs(local_dir, exist_ok=True)
    prefix = f"{file_names.PARTIAL_PREFIX}download_"
    with tempfile.TemporaryDirectory(prefix=prefix, dir=local_dir) as staging_directory:
        directory = f"{staging_directory}/run"
        os.mkdir(directory)
        state = _download_journal(remote, directory)
        trial_names = {trial.directory_name for trial in state.trials}
        names = _select_run_files(retry_with_backoff(remote.list_files), trial_names)
        regular_names = [name for name in names if not stored_links.is_marker(name)]
        _download_files(remote, regular_names + _list_metadata_files(state, trial_names), directory)
        links = retry_with_backoff(lambda: stored_links.read_links(remote, names))
        stored_links.create_links(directory, links)
        # An experiment that was uploaded with another tool has no `upload_dir`.
        spec = dict(manifest.spec)
        spec.setdefault("upload_dir", remote.url.rpartition("/")[0])
        write_remote_location(directory, RemoteLocation(spec["upload_dir"], remote.url))
        write_manifest(directory, replace(manifest, spec=spec))
        path = paths.create_experiment_directory(local_dir, manifest.name, append_date=False)
        os.replace(directory, path)
    _logger.debug("downloaded %s to %s", remote.url, path)
    return path


def find_missing_checkpoints(directory: str) -> list[str]:
    """Return `trial/checkpoint` for each checkpoint whose files are not in `directory`.

    A checkpoint from which a trial will be restored also counts as missing if it is damaged.
    """
    missing_names = []
    for trial in _read_state(directory).trials:
        is_terminated = trial.status is Status.TERMINATED
        for name, record in trial.checkpoints.items():
            path = f"{directory}/{trial.directory_name}/{name}"
            if is_terminated and not os.path.exists(path):
                continue  # The user deleted it to free disk space.
            if not is_terminated and record is trial.newest_checkpoint:
                is_present = _has_valid_checksums(path)
            else:
                is_present = stored_checkpoints.has_all_files(path)
            if not is_present:
                missing_names.append(f"{trial.directory_name}/{name}")
    return missing_names


def download_checkpoints(remote: RemoteDirectory, names: Iterable[str], directory: str) -> None:
    """Download the checkpoints `names` from the experiment at `remote` into `directory`."""

    def download_checkpoint(name: str) -> None:
        target = f"{directory}/{name}"
        retry_with_backoff(lambda: stored_checkpoints.download_checkpoint(remote / name, target))

    run_in_parallel(download_checkpoint, names)


def download_results(
    remote: RemoteDirectory, directory: str, trial_directory_name: str | None = None
) -> None:
    """Download into `directory` what an analysis needs of the tunecli experiment at `remote`.

    With `trial_directory_name`, checkpoint metadata is downloaded only for that trial.
    """
    manifest_path = f"{directory}/{file_names.MANIFEST}"
    retry_with_backoff(lambda: remote.download_file(file_names.MANIFEST, manifest_path))
    _download_journal(remote, directory)
    # The result files are rebuilt from the journal, which is cheaper to download, and is the only
    # file that is up to date while trials run.
    state = ExperimentState()
    writer = ExperimentWriter(directory)
    try:
        writer.pickle_store = _NonLoadingPickleStore(directory)
        writer.recover_state(state.apply_event, state.trials)
    finally:
        writer.close()
    if trial_directory_name:
        trial_names = {trial_directory_name}
    else:
        trial_names = {trial.directory_name for trial in state.trials}
    _download_files(remote, _list_metadata_files(state, trial_names), directory)
    # Tells readers that the checkpoints and pickles are in the storage, and not lost.
    write_remote_location(directory, RemoteLocation(remote.url.rpartition("/")[0], remote.url))


def download_unjournaled_results(
    remote: RemoteDirectory, names: Iterable[str], directory: str
) -> None:
    """Download into `directory` the result files among `names`, for trials that have no journal.

    Ray's trials are an example. A checkpoint's files are created empty, and not downloaded.
    """
    required_names = []
    for name in names:
        base_name = os.path.basename(name)
        is_metadata = base_name.endswith(file_names.CHECKPOINT_METADATA)
        if base_name in _RESULT_FILES or is_metadata or _RAY_STATE_PATTERN.fullmatch(base_name):
            required_names.append(name)
        elif _CHECKPOINT_PATH_PATTERN.search(name):
            path = f"{directory}/{name}"
            os.makedirs(os.path.dirname(path), exist_ok=True)
            open(path, "ab").close()
    _download_files(remote, required_names, directory)


class _NonLoadingPickleStore(PickleStore):
    """Reading results must not run pickles. Without `load_object`, a replay uses descriptions."""

    load_object = None  # type: ignore[assignment]


def _select_run_files(stored_names: Collection[str], trial_names: set[str]) -> list[str]:
    """Return those of `stored_names` that a resume needs, other than checkpoints."""
    excluded_paths = stored_checkpoints.find_checkpoints(stored_names) | set(_EXCLUDED_NAMES)
    # A killed runner may have uploaded trial directories that its stored journal does not name.
    for name in stored_names:
        top_directory = name.partition("/")[0]
        if name.endswith(f"/{file_names.PARAMS}") and top_directory not in trial_names:
            excluded_paths.add(top_directory)
    selected_names = []
    for name in stored_names:
        parts = name.split("/")
        is_excluded = parts[0] in excluded_paths or "/".join(parts[:2]) in excluded_paths
        if not is_excluded and not parts[-1].startswith(file_names.PARTIAL_PREFIX):
            selected_names.append(name)
    return selected_names


def _has_valid_checksums(checkpoint_path: str) -> bool:
    try:
        checkpoints.verify_checkpoint(checkpoint_path)
    except checkpoints.DamagedCheckpointError:
        return False
    return True


def _download_journal(remote: RemoteDirectory, directory: str) -> ExperimentState:
    retry_with_backoff(lambda: RemoteJournal(remote).download_journal(directory))
    return _read_state(directory)


def _read_state(directory: str) -> ExperimentState:
    state = ExperimentState()
    journal.replay_journal(directory, state.apply_event, line_filter=journal_filters.skip_results)
    return state


def _list_metadata_files(state: ExperimentState, trial_names: set[str]) -> list[str]:
    """Return the checkpoint metadata files of the trials whose directories are `trial_names`."""
    names = []
    for trial in state.trials:
        if trial.directory_name in trial_names:
            for name in trial.checkpoints:
                names.append(f"{trial.directory_name}/{name}/{file_names.CHECKPOINT_METADATA}")
    return names


def _download_files(remote: RemoteDirectory, names: Iterable[str], directory: str) -> None:
    def download_file(name: str) -> None:
        target = f"{directory}/{name}"
        try:
            retry_with_backoff(lambda: remote.download_file(name, target))
        except FileNotFoundError:  # A live runner deleted the file after it was listed.
            with suppress(OSError):
                os.rmdir(os.path.dirname(target))

    run_in_parallel(download_file, names)
