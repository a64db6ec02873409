"""A checkpoint's payload: the value that `save_checkpoint` returns and `load_checkpoint` gets."""

import os
import pickle
from typing import Any

from tunecli.model import file_names
from tunecli.model.errors import TuneError
from tunecli.store import checkpoints
from tunecli.store.bytecode import VERSION_TRAILER, ForeignBytecodeError
from tunecli.store.checkpoints import CheckpointMetadata, DamagedCheckpointError
from tunecli.store.pickles import Unpickler

_DICT_FILE = "_dict_checkpoint.pkl"  # Ray 2 uses this name, so its checkpoints load too.
_PICKLE_START = b"\x80"


def build_metadata(returned: object, directory: str, result: dict[str, Any]) -> CheckpointMetadata:
    """Return the metadata of the checkpoint that `save_checkpoint` wrote to `directory`.

    `returned` is that method's return value; a dict is pickled into `directory`. `result` is the
    trial's latest result. Raises `TuneError` if `returned` is not a valid payload.
    """
    iteration = result.get("training_iteration", 0)
    if isinstance(returned, dict):
        from tunecli.model.pickling import Pickler

        with open(os.path.join(directory, _DICT_FILE), "wb") as file:
            Pickler(file).dump(returned)
            file.write(VERSION_TRAILER)
        return CheckpointMetadata(
            iteration=iteration, result=result, payload=_DICT_FILE, pickled=True
        )
    if returned is None:
        return CheckpointMetadata(iteration=iteration, result=result)
    if isinstance(returned, str | os.PathLike):
        path = os.path.realpath(os.path.join(directory, returned))
        payload = os.path.relpath(path, os.path.realpath(directory))
        is_inside = payload.split(os.sep)[0] != os.pardir
        # The path itself need not exist: TensorFlow's savers return a prefix of file names.
        if is_inside and (payload == "." or os.listdir(directory)):
            return CheckpointMetadata(iteration=iteration, result=result, payload=payload)
    raise TuneError(
        f"save_checkpoint returned {returned!r}. It must write into the directory that it is "
        "given, and return that directory, a path inside it, a dict or None"
    )


def load_payload(directory: str, metadata: CheckpointMetadata) -> Any:
    """Return the argument of `load_checkpoint` for the checkpoint in `directory`.

    That is the unpickled payload if `metadata.pickled`, and otherwise the payload's path.
    """
    path = os.path.normpath(os.path.join(directory, metadata.payload))
    if not metadata.pickled:
        return path
    with open(path, "rb") as file:
        try:
            return Unpickler(file).load()
        except ForeignBytecodeError as error:
            raise TuneError(
                f"cannot load the checkpoint {path}: {error}. "
                "Run 'tunecli resume --retry-errored' with the version that wrote it"
            ) from None


def locate_checkpoint(path: str | os.PathLike[str]) -> tuple[str, CheckpointMetadata]:
    """Return the directory and metadata of the checkpoint at the user-supplied `path`.

    tunecli's checkpoints are verified. For Ray's, and for any other file or directory, the metadata
    is inferred. Raises `TuneError` if the checkpoint is missing or damaged.
    """
    path = os.path.abspath(os.path.expanduser(path))
    sidecar_path = path + file_names.CHECKPOINT_METADATA  # Ray 1 stores its metadata here.
    if not os.path.exists(path) and not os.path.exists(sidecar_path):
        raise TuneError(f"there is no checkpoint at {path}")
    directory = path
    if not os.path.isdir(path) or os.path.isfile(sidecar_path):
        directory = os.path.dirname(path)
    for candidate in (directory, os.path.dirname(directory)):
        metadata_path = os.path.join(candidate, file_names.CHECKPOINT_METADATA)
        if os.path.isfile(metadata_path) and not _is_pickle(metadata_path):
            try:
                return candidate, checkpoints.verify_checkpoint(candidate)
            except DamagedCheckpointError as error:
                raise TuneError(f"the checkpoint {candidate} is damaged: {error}") from None
    return directory, _infer_metadata(directory, os.path.relpath(path, directory))


def _infer_metadata(directory: str, payload: str) -> CheckpointMetadata:
    """Return metadata for the relative path `payload` in a `directory` that is not tunecli's."""
    suffix = file_names.CHECKPOINT_METADATA
    metadata_names = [name for name in os.listdir(directory) if name.endswith(suffix)]
    if payload != ".":
        metadata_names = [name for name in metadata_names if name == payload + suffix]
    if len(metadata_names) == 1 and _is_pickle(os.path.join(directory, metadata_names[0])):
        return _read_ray_1_metadata(directory, metadata_names[0])
    if payload in (".", _DICT_FILE) and os.path.isfile(os.path.join(directory, _DICT_FILE)):
        return CheckpointMetadata(iteration=0, payload=_DICT_FILE, pickled=True)
    return CheckpointMetadata(iteration=0, payload=payload)


def _read_ray_1_metadata(directory: str, metadata_name: str) -> CheckpointMetadata:
    # Unpickling adds no risk, because a restore loads the checkpoint's own pickles anyway.
    with open(os.path.join(directory, metadata_name), "rb") as file:
        fields = pickle.load(file)
    result = {
        "training_iteration": fields.get("iteration", 0),
        "time_total_s": fields.get("time_total") or 0.0,
        "timesteps_total": fields.get("timesteps_total"),
        "episodes_total": fields.get("episodes_total"),
    }
    return CheckpointMetadata(
        iteration=fields.get("iteration", 0),
        result=result,
        payload=metadata_name.removesuffix(file_names.CHECKPOINT_METADATA) or ".",
        pickled=bool(fields.get("saved_as_dict")),
    )


def _is_pickle(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(1) == _PICKLE_START
