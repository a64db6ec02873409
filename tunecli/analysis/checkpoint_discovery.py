"""Finds a trial's checkpoints and their results, in tunecli's layout or any of Ray's."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import msgspec

from tunecli.analysis import ray_state
from tunecli.analysis.records import TrialRecord, emit_warning
from tunecli.analysis.results import ITERATION_KEY, ResultRow, read_trial_results
from tunecli.model import json_lines
from tunecli.model.file_names import (
    CHECKPOINT_METADATA,
    PARTIAL_PREFIX,
    SCRIPT_CHECKPOINTS,
    SCRIPT_CONFIG,
)
from tunecli.model.objectives import Objective
from tunecli.spec.schema import get_setting
from tunecli.store.checkpoints import CheckpointMetadata, DamagedCheckpointError
from tunecli.store.manifest import read_manifest
from tunecli.store.remote.location import get_remote_url

_NUMBERED_NAME = re.compile(r"checkpoint[_-]?(\d+)")
_TEMPORARY_NAME = re.compile(
    rf"{re.escape(PARTIAL_PREFIX)}checkpoint|checkpoint_(tmp|-)|\.?tmp.*checkpoint"
)
#: The result key in which Ray 2.7 and later record the name of a checkpoint directory.
_RAY_2_NAME_KEY = "checkpoint_dir_name"
_RAY_1_SENTINEL_FILE = ".is_checkpoint"


class FoundCheckpoint(msgspec.Struct, frozen=True):
    """Describes a complete checkpoint and the result at which it was saved."""

    #: The path or URL to pass to `Trainable.restore`.
    path: str
    #: None only for a class trainable's checkpoint from Ray 2.7 or later, without Ray's state file.
    iteration: int | None
    result: ResultRow


def find_checkpoints(
    trial: TrialRecord, keys: Iterable[str] | None = None
) -> list[FoundCheckpoint]:
    """Return the complete checkpoints of `trial`, oldest first, and warn about incomplete ones.

    If `keys` is given, each checkpoint's result is only guaranteed to include those keys.
    """
    names = [name for name in _list_directory(trial.directory) if _is_candidate_name(name)]
    names.sort(key=_get_natural_sort_key)
    index = _CheckpointIndex(trial, keys, names)
    checkpoints = []
    for name in names:
        try:
            checkpoint = _read_checkpoint(trial, name, index)
        except (DamagedCheckpointError, FileNotFoundError) as error:
            # A live run may have deleted the checkpoint since the directory was listed.
            if os.path.lexists(trial.directory / name):
                emit_warning(f"Skipped the incomplete checkpoint {trial.path}/{name}: {error}")
            continue
        if checkpoint is not None:
            checkpoints.append(checkpoint)
    return sorted(checkpoints, key=lambda checkpoint: checkpoint.iteration or 0)


def select_best_checkpoint(
    checkpoints: Sequence[FoundCheckpoint], objective: Objective
) -> FoundCheckpoint | None:
    """Return the best of `checkpoints` by `objective`, or None if none has a score.

    `checkpoints` must be ordered oldest first. A tie goes to the newest.
    """
    if not checkpoints:
        return None

    def get_rank(checkpoint: FoundCheckpoint) -> tuple[bool, float]:
        return objective.rank(objective.value(checkpoint.result))

    best_checkpoint = max(reversed(checkpoints), key=get_rank)
    has_score, _ = get_rank(best_checkpoint)
    if not has_score:
        return None
    return best_checkpoint


def find_script_checkpoint_directory(trial: TrialRecord) -> str | None:
    """Return the `{checkpoint_dir}` of the script trial `trial`, or None if it is empty or missing.

    The files in that directory have no score.
    """
    if not os.path.exists(trial.directory / SCRIPT_CONFIG):  # The trial did not run a script.
        return None
    if not _list_directory(trial.directory / SCRIPT_CHECKPOINTS):
        return None
    return f"{trial.path}/{SCRIPT_CHECKPOINTS}"


class _CheckpointIndex:
    """Provides the information about a trial's checkpoints that is stored outside them.

    Every property is lazy, because a checkpoint whose metadata includes its result needs none.
    """

    def __init__(self, trial: TrialRecord, keys: Iterable[str] | None, names: list[str]) -> None:
        self._trial = trial
        self._names = names
        self._keys: list[str] | None = None
        if keys is not None:
            self._keys = [*keys, _RAY_2_NAME_KEY]

    @cached_property
    def _results(self) -> list[ResultRow]:
        return read_trial_results(self._trial, self._keys)

    @cached_property
    def results_by_iteration(self) -> dict[int | None, ResultRow]:
        """The trial's results that have an integer `training_iteration`."""
        return {
            result[ITERATION_KEY]: result
            for result in self._results
            if type(result.get(ITERATION_KEY)) is int
        }

    @cached_property
    def iterations_by_name(self) -> dict[str, int | None]:
        """The iteration of each checkpoint that a result or Ray's state file refers to.

        Since Ray 2.7 a checkpoint has no metadata file, so this is the only source.
        """
        iterations = {
            result[_RAY_2_NAME_KEY]: result.get(ITERATION_KEY)
            for result in self._results
            if result.get(_RAY_2_NAME_KEY)
        }
        run_state = self._trial.ray_run_state
        if run_state is None or all(name in iterations for name in self._names):
            return iterations
        return ray_state.parse_checkpoint_iterations(run_state) | iterations

    @cached_property
    def node_upload_url(self) -> str | None:
        """The trial's URL, if cluster nodes upload its checkpoints instead of sending them here."""
        experiment_directory = str(self._trial.directory.parent)
        url = get_remote_url(experiment_directory)
        if not url or get_setting(read_manifest(experiment_directory).spec, "sync_to_driver"):
            return None
        return f"{url}/{self._trial.directory.name}"

    @cached_property
    def requires_metadata(self) -> bool:
        """Whether every complete checkpoint has metadata or an entry in `iterations_by_name`."""
        trial = self._trial
        if trial.seed is not None:  # Only trials from tunecli's journal have a seed.
            return True
        if "experiment_id" in trial.last_result or _RAY_2_NAME_KEY in trial.last_result:
            return True
        if self.iterations_by_name:
            return True
        return any(_find_metadata_file(trial.directory / name) for name in self._names)


def _list_directory(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except FileNotFoundError, NotADirectoryError:
        return []


def _is_candidate_name(name: str) -> bool:
    return bool(_NUMBERED_NAME.match(name) or _TEMPORARY_NAME.match(name) or _is_metadata(name))


def _is_metadata(name: str) -> bool:
    return name.endswith(CHECKPOINT_METADATA)


def _get_natural_sort_key(name: str) -> tuple[list[int], str]:
    return [int(digits) for digits in re.findall(r"\d+", name)], name


def _find_metadata_file(directory: Path) -> Path | None:
    """Return the first metadata file under `directory`, or None.

    The file is `.tune_metadata` if the trainable returned the checkpoint directory itself, and
    `<path>.tune_metadata` if it returned `<path>`.
    """
    for parent, _, names in os.walk(directory):
        metadata_names = [name for name in names if _is_metadata(name)]
        if metadata_names:
            return Path(parent, min(metadata_names))
    return None


def _read_checkpoint(
    trial: TrialRecord, name: str, index: _CheckpointIndex
) -> FoundCheckpoint | None:
    """Read the entry `name` of the trial directory. Return None if another entry represents it.

    Raises:
        DamagedCheckpointError: If the checkpoint is incomplete.
    """
    path = trial.directory / name
    if _TEMPORARY_NAME.match(name):
        raise DamagedCheckpointError("it still has its temporary name")
    # In 2018, Ray put checkpoints and their metadata files side by side in the trial directory.
    # The metadata file represents such a checkpoint, whether that is a file or a directory.
    is_directory = path.is_dir()
    if not is_directory and not _is_metadata(name):
        return None
    if (trial.directory / f"{name}{CHECKPOINT_METADATA}").is_file():
        return None

    url = trial.url
    if not url and _list_directory(path) == [CHECKPOINT_METADATA]:
        url = index.node_upload_url  # A cluster node may have uploaded the contents.

    metadata_path: Path | None = path
    if is_directory:
        metadata_path = _find_metadata_file(path)
    result: ResultRow = {}
    if metadata_path is not None:
        iteration, result = _read_metadata(metadata_path, name, check_files=url is None)
        returned_path = metadata_path.parent / metadata_path.name.removesuffix(CHECKPOINT_METADATA)
        if returned_path.exists() or not is_directory:
            path = returned_path
    elif name in index.iterations_by_name:
        iteration = index.iterations_by_name[name]
    elif index.requires_metadata or (path / _RAY_1_SENTINEL_FILE).exists():
        raise DamagedCheckpointError(f"it has no {CHECKPOINT_METADATA}, and no result refers to it")
    else:
        iteration = None

    if not result:
        result = index.results_by_iteration.get(iteration, {})
    location = f"{url or trial.path}/{path.relative_to(trial.directory)}"
    return FoundCheckpoint(location, iteration, result)


def _read_metadata(
    path: Path, checkpoint_name: str, check_files: bool
) -> tuple[int | None, ResultRow]:
    """Return the iteration and result in the metadata file `path`. Ray's metadata has no result.

    If `check_files` is true, verify the size of each file that the metadata lists.
    """
    data = path.read_bytes()
    is_hidden_file = path.name == CHECKPOINT_METADATA
    if not data and is_hidden_file and _list_directory(path.parent) == [path.name]:
        raise DamagedCheckpointError("it is empty")
    if not data.lstrip().startswith(b"{"):
        return _parse_ray_iteration(data, checkpoint_name), {}
    try:
        metadata = msgspec.convert(json_lines.loads(data), CheckpointMetadata)
    except ValueError, RecursionError:
        raise DamagedCheckpointError(f"{path.name} is not readable") from None
    if check_files:
        for file_name, (expected_size, _) in metadata.files.items():
            file_path = path.parent / file_name
            if not file_path.is_file() or file_path.stat().st_size != expected_size:
                raise DamagedCheckpointError(
                    f"{file_name} is missing or does not have its saved size, {expected_size} bytes"
                )
    return metadata.iteration, metadata.result


def _parse_ray_iteration(pickled_metadata: bytes, checkpoint_name: str) -> int | None:
    # In Ray, a function trainable chooses the number in the name, so the pickle takes precedence.
    iteration = ray_state.parse_metadata_iteration(pickled_metadata)
    match = _NUMBERED_NAME.match(checkpoint_name)
    if iteration is None and match:
        return int(match[1])
    return iteration
