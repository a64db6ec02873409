"""Parses Ray's state files and checkpoint metadata. Pickles are disassembled, never loaded."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
from msgspec import Raw, Struct

from tunecli.analysis.records import emit_warning
from tunecli.model import json_lines
from tunecli.model.trial import Status

logger = logging.getLogger(__name__)

_METRIC_FIELD = re.compile(rb'"_metric": ("(?:[^"\\]|\\.)*")')


class RayTrial(Struct, frozen=True):
    """Holds a trial's entry in Ray's state file. All fields are None if it has no entry."""

    id: str | None = None
    status: Status | None = None
    #: The undecoded input of `parse_checkpoint_iterations`. None before Ray 2.7.
    run_state: Raw | None = None


class RayState(Struct):
    """Holds the merged contents of the state files of a Ray experiment."""

    #: The trials by directory name.
    trials: dict[str, RayTrial] = {}
    metric: str | None = None


class _StateFileSinceRay27(Struct):
    #: For each trial, its fields and its run state, both encoded as JSON strings.
    trial_data: list[tuple[str, Raw]]


def read_ray_state(directory: Path) -> RayState:
    """Read and merge the state files in `directory`, oldest first.

    An unreadable file only causes a warning, because the trial directories are sufficient.
    """
    state = RayState()
    for path in sorted(directory.glob("experiment_state*.json")):
        try:
            _merge_state_file(state, path)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            logger.debug("Cannot parse %s: %r", path, error)
            emit_warning(f"{path} is not readable; statuses come from the trials' files")
    return state


def _merge_state_file(state: RayState, path: Path) -> None:
    # The file can be large, so it is read into a buffer that can be truncated without a copy.
    data = bytearray(path.stat().st_size)
    with path.open("rb") as file:
        file.readinto(data)
    runner_offset = data.rfind(b'"runner_data"')
    has_runner_data = runner_offset > 0
    if has_runner_data:
        match = _METRIC_FIELD.search(data, runner_offset)
        if match:
            state.metric = json_lines.loads(bytes(match[1]))

    entries: list[tuple[Any, Raw | None]]
    if has_runner_data and data.startswith(b'{"trial_data"'):
        # `runner_data` is removed because it contains a literal Infinity, which msgspec rejects.
        data[runner_offset:] = b'"": 0}'
        entries = list(msgspec.json.decode(data, type=_StateFileSinceRay27).trial_data)
    else:
        document = json_lines.loads(bytes(data))
        entries = [(fields, None) for fields in document.get("checkpoints", ())]

    for fields, run_state in entries:
        if isinstance(fields, str):
            fields = json_lines.loads(fields.encode())
        logdir = fields.get("relative_logdir") or fields.get("logdir")
        if logdir:
            name = PureWindowsPath(logdir).name  # PureWindowsPath splits at both kinds of slash.
            state.trials[name] = RayTrial(
                fields.get("trial_id"), Status(fields["status"]), run_state
            )


def parse_checkpoint_iterations(run_state: Raw) -> dict[str, int]:
    """Return the iteration of each checkpoint in a Ray 2 trial's `run_state`, by directory name."""
    try:
        fields = json_lines.loads(msgspec.json.decode(run_state, type=str).encode())
        pickled_manager = bytes.fromhex(fields["checkpoint_manager"]["value"])
    except (ValueError, KeyError, TypeError) as error:
        logger.debug("Cannot find the checkpoint manager in a Ray trial's run state: %r", error)
        return {}
    iterations = {}
    name = None
    # In the pickle, each checkpoint's path precedes the result that has its iteration.
    for key, value in pairwise(_iterate_pickle_values(pickled_manager)):
        if key == "path" and isinstance(value, str) and "checkpoint_" in value:
            name = PureWindowsPath(value).name
        elif name and key == "training_iteration" and isinstance(value, int):
            iterations[name] = value
            name = None
    return iterations


def parse_metadata_iteration(pickled: bytes) -> int | None:
    """Return the iteration in `pickled`, a `.tune_metadata` file from before Ray 2.7, or None."""
    for key, value in pairwise(_iterate_pickle_values(pickled)):
        if key == "iteration" and isinstance(value, int):
            return value
    return None


def _iterate_pickle_values(pickled: bytes) -> Iterator[object]:
    """Yield the string or number that each opcode of `pickled` pushes. Other opcodes give None."""
    from pickletools import genops

    memo: dict[object, object] = {}
    value: object = None
    with suppress(ValueError):  # The data is truncated, or is not a pickle.
        for opcode, argument, _ in genops(pickled):
            if opcode.name == "MEMOIZE":
                memo[len(memo)] = value
            elif opcode.name.endswith("PUT"):
                memo[argument] = value
            elif opcode.name.endswith("GET"):
                value = memo.get(argument)
                yield value
            elif opcode.name not in ("FRAME", "PROTO"):
                value = argument
                yield value
