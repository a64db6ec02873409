"""Encodes, decodes and replays `journal.jsonl`, whose format is in docs/journal.md."""

import json
import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from tunecli.model import events, file_names, json_lines
from tunecli.model.errors import TuneError
from tunecli.model.serialization import pack_value, unpack_value
from tunecli.model.state import InvalidEventError

#: Given a block of lines, returns the ascending indices of those to decode. See `journal_filters`.
LineFilter = Callable[[list[bytes]], Iterable[int]]

_decode_strict_json = msgspec.json.Decoder(events.AnyEvent).decode
_RESULT_PREFIX = b'{"event":"Reported",'
_TRIAL_END_PATTERN = re.compile(rb'\{"event":"(?:Finished|Failed)","trial":(\d+),')
#: The records that can follow `Closed` without reopening the experiment.
_MAINTENANCE_PREFIXES = (b'{"event":"Sealed",', b'{"event":"Discarded",')
_BLOCK_BYTES = 1 << 20
_EVENTS_WITH_CONFIGS = (events.Created, events.Queued, events.Decided)
_PACKED_VALUE_PATTERN = re.compile(rb'\{"\$(tuple|items|object)":')


def encode_events(batch: Iterable[events.Event], store_object: Callable[[object], str]) -> bytes:
    """Return the journal lines of `batch`.

    `store_object` pickles a config value that JSON cannot hold, and returns the pickle's name.
    """
    pack = partial(pack_value, store_object=store_object)
    packed_events = []
    for event in batch:
        if type(event) in _EVENTS_WITH_CONFIGS:
            packed_events.append(_convert_configs(event, pack))
        else:
            packed_events.append(event)
    return json_lines.dump_lines(packed_events)


def decode_event(
    line: bytes, load_object: Callable[[str, object], object] | None = None
) -> events.Event:
    """Return the event in `line`. Without `load_object`, pickled values become descriptions."""
    event: events.Event
    try:
        event = _decode_strict_json(line)
    except msgspec.DecodeError:  # Only the standard library reads a bare NaN.
        event = msgspec.convert(json.loads(line), events.AnyEvent)
    if type(event) in _EVENTS_WITH_CONFIGS and _PACKED_VALUE_PATTERN.search(line):
        return _convert_configs(event, partial(unpack_value, load_object=load_object))
    return event


def replay_journal(
    directory: str,
    apply_event: Callable[[events.Event], None],
    *,
    load_object: Callable[[str, object], object] | None = None,
    line_filter: LineFilter | None = None,
    start_offset: int = 0,
    errors: list[TuneError] | None = None,
) -> int:
    """Call `apply_event` with each event of the journal in `directory`, from byte `start_offset`.

    Returns the offset after the last complete line. `line_filter` selects the lines to decode,
    and `load_object` is passed to `decode_event`.

    A damaged record raises `TuneError`. If `errors` is a list, a damaged result is skipped instead,
    since the later records still apply without it, and its error is appended there.
    """
    end_offset = start_offset
    first_line_number = 1
    for lines in _read_line_blocks(directory, start_offset):
        indices = line_filter(lines) if line_filter else range(len(lines))
        for index in indices:
            cause: Exception
            try:
                event = decode_event(lines[index], load_object)
            except (ValueError, TypeError, RecursionError) as error:
                cause = error
            else:
                try:
                    apply_event(event)
                    continue
                except InvalidEventError as error:
                    cause = error
            damage_error = _build_damage_error(directory, first_line_number + index, cause)
            if errors is None:
                raise damage_error
            if not lines[index].startswith(_RESULT_PREFIX):
                raise errors[0] if errors else damage_error
            errors.append(damage_error)
        end_offset += sum(map(len, lines))
        first_line_number += len(lines)
    return end_offset


def is_finished(directory: str) -> bool:
    """Return whether the last runner of `directory` completed all work, without a replay."""
    path = os.path.join(directory, file_names.JOURNAL)
    if not os.path.getsize(path):
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        content.seek(content.rfind(b'\n{"event":"Closed",') + 1)
        closed_line = content.readline()
        later_lines = iter(content.readline, b"")
        is_last = all(line.startswith(_MAINTENANCE_PREFIXES) for line in later_lines)
    return is_last and closed_line.endswith(b"\n") and b'"finished":true' in closed_line


def find_trial_end_offsets(
    directory: str, start_offset: int, end_offset: int
) -> Iterator[tuple[int, int]]:
    """Yield the offset and trial index of each `Finished` or `Failed` record in `directory`.

    Only records that begin from `start_offset` and before `end_offset` are read.
    """
    offset = start_offset
    for lines in _read_line_blocks(directory, start_offset):
        for line in lines:
            if offset >= end_offset:
                return
            match = _TRIAL_END_PATTERN.match(line)
            if match:
                yield offset, int(match[1])
            offset += len(line)


def _convert_configs(event: events.Event, convert: Callable[[Any], Any]) -> events.Event:
    """Return `event` with `convert` applied to each field that can hold the user's objects."""
    if type(event) is events.Created or type(event) is events.Queued:
        point = replace(
            event.point,
            config=convert(event.point.config),
            varied=convert(event.point.varied),
            overrides=convert(event.point.overrides),
        )
        return replace(event, point=point)
    if type(event) is events.Decided and event.decision.exploit:
        exploit = replace(event.decision.exploit, config=convert(event.decision.exploit.config))
        return replace(event, decision=replace(event.decision, exploit=exploit))
    return event


def _read_line_blocks(directory: str, start_offset: int) -> Iterator[list[bytes]]:
    """Yield the journal's complete lines from `start_offset`, about `_BLOCK_BYTES` at a time."""
    path = os.path.join(directory, file_names.JOURNAL)
    if not os.path.exists(path):
        return
    with open(path, "rb", buffering=1 << 16) as file:
        file.seek(start_offset)
        while lines := file.readlines(_BLOCK_BYTES):
            if not lines[-1].endswith(b"\n"):
                # The runner may be writing this line. Another read would return its remainder.
                yield lines[:-1]
                return
            yield lines


def _build_damage_error(directory: str, line_number: int, cause: Exception) -> TuneError:
    return TuneError(
        f"{os.path.join(directory, file_names.JOURNAL)}:{line_number}: this record is damaged: "
        f"{str(cause)[:300]}\nKeep a copy of the directory, truncate the journal before that "
        "line, and resume: the work after that line will run again."
    )
