"""`experiment.json`: an experiment's format version, spec and provenance."""

import json
import os
from typing import Any

import msgspec

from tunecli.model import file_names, json_lines
from tunecli.model.errors import TuneError
from tunecli.model.objectives import Objective
from tunecli.store import paths

#: Increment this when an older tunecli would misread a new experiment; migrate in `read_manifest`.
FORMAT = 1


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of `experiment.json`."""

    format_version: int = FORMAT
    name: str
    created: float
    seed: int
    #: The normalised spec, encoded by `pack_value`.
    spec: dict[str, Any]
    objectives: tuple[Objective, ...] = ()
    repeats: int = 1
    task_keys: tuple[str, ...] = ()
    smoke: bool = False
    spec_dir: str
    #: `spec_dir`, relative to the experiment directory. It locates the code after a project moves.
    spec_dir_relative: str
    #: A digest of each of the trainable's source files, by its path from the spec's directory.
    sources: dict[str, str] = {}
    #: The source snapshot of the latest run or resume.
    code_version: str | None = None
    versions: dict[str, str] = {}
    git_commit: str | None = None
    #: The `sys.path` of the program that started the run, if it was not the command line.
    python_path: tuple[str, ...] = ()
    #: The back end of each built-in RL algorithm, by `run`. None if tunecli 0.1.0 wrote this.
    rl_backends: dict[str, str] | None = None


def is_experiment(directory: str) -> bool:
    """Return whether `directory` has a manifest."""
    return os.path.isfile(os.path.join(directory, file_names.MANIFEST))


def write_manifest(directory: str, manifest: Manifest) -> None:
    """Write `manifest` to `directory` atomically."""
    text = json.dumps(msgspec.to_builtins(manifest), indent=2) + "\n"
    paths.write_atomically(os.path.join(directory, file_names.MANIFEST), text.encode())


def read_manifest(directory: str) -> Manifest:
    """Return the manifest in `directory`. Raises `TuneError` if missing, damaged or too new."""
    path = os.path.join(directory, file_names.MANIFEST)
    if not is_experiment(directory):
        raise TuneError(
            f"{directory} is not an experiment directory: it has no {file_names.MANIFEST}"
        )
    try:
        with open(path, "rb") as file:
            fields = json_lines.loads(file.read())
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise TuneError(
                f"{path} has format version {version}, but this tunecli reads versions up to "
                f"{FORMAT}. Upgrade tunecli to open it."
            )
        return msgspec.convert(fields, Manifest)
    except (ValueError, RecursionError) as error:
        raise TuneError(f"{path} is damaged: {error}") from None
