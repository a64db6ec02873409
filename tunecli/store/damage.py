"""Finds, without running any pickle, the damage that would make a resume fail."""

import os
from collections.abc import Iterator, Sequence

from tunecli.model.errors import TuneError
from tunecli.model.serialization import unpack_value
from tunecli.model.state import ExperimentState
from tunecli.model.trial import Status, Trial
from tunecli.store import checkpoints
from tunecli.store.manifest import Manifest
from tunecli.store.pickles import PickleStore
from tunecli.store.remote.location import read_remote_location

#: Checkpoints beyond this many bytes in all are compared by size alone, to keep readers fast.
_MAX_CHECKSUM_BYTES = 256 << 20
_MAX_MESSAGE_COUNT = 5


def describe_damage(
    directory: str,
    manifest: Manifest,
    state: ExperimentState,
    journal_errors: Sequence[TuneError],
    is_live: bool,
) -> list[str]:
    """Return a message for each problem of the experiment in `directory`, up to a limit.

    `state` and `journal_errors` come from a replay of the whole journal. Checkpoints are not
    checked if `is_live`, since the runner may be deleting them.
    """
    # Only the first: one damaged record can make later ones impossible.
    messages = [str(error) for error in journal_errors[:1]]
    try:
        has_remote_copy = read_remote_location(directory) is not None
    except TuneError as error:
        return [*messages, str(error)]
    if not has_remote_copy:
        messages += _describe_missing_objects(directory, manifest)
        if not is_live:
            messages += _describe_damaged_checkpoints(directory, state.trials)
    omitted_count = len(messages) - _MAX_MESSAGE_COUNT
    if omitted_count > 0:
        messages[_MAX_MESSAGE_COUNT:] = [f"{directory} has {omitted_count} more damaged entries"]
    return messages


def _describe_missing_objects(directory: str, manifest: Manifest) -> list[str]:
    names: set[str] = set()
    try:
        unpack_value(manifest.spec, load_object=lambda name, description: names.add(name))
    except (ValueError, TypeError) as error:
        return [f"the spec stored in {directory} is damaged: {error}"]
    objects = PickleStore(directory)
    return [
        f"{directory} is damaged: the pickle {name} is missing from objects/"
        for name in sorted(names)
        if not objects.has_object(name)
    ]


def _describe_damaged_checkpoints(directory: str, trials: Sequence[Trial]) -> Iterator[str]:
    """Check, for each unfinished trial, the checkpoint from which a resume would restore it."""
    total_bytes = 0
    for trial in trials:
        checkpoint = trial.newest_checkpoint
        if checkpoint is None or trial.status is Status.TERMINATED:
            continue
        path = os.path.join(directory, trial.directory_name, checkpoint.name)
        try:
            total_bytes += sum(size for size, _ in checkpoints.read_metadata(path).files.values())
            checkpoints.verify_checkpoint(
                path, compare_checksums=total_bytes <= _MAX_CHECKSUM_BYTES
            )
        except checkpoints.DamagedCheckpointError as error:
            yield f"the newest checkpoint of trial {trial.id}, {path}, is damaged: {error}"
        except PermissionError:
            continue  # Only the run's owner needs to read it.
