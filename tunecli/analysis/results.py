"""Reads a trial's results from result.json or, if that is missing or empty, from progress.csv."""

import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from tunecli.analysis.progress_csv import read_progress_csv
from tunecli.analysis.records import TrialRecord, emit_warning
from tunecli.model import json_lines
from tunecli.model.file_names import PROGRESS, RESULTS
from tunecli.model.keys import flatten_dict

ResultRow = dict[str, Any]

ITERATION_KEY = "training_iteration"
_SINCE_RESTORE_KEY = "iterations_since_restore"
#: The numeric keys that the runner adds to every result. They do not measure the model's quality.
_AUTOMATIC_KEY = re.compile(
    r"config/.*|pid|timestamp|training_iteration|time_total_s|\w+_since_restore"
    r"|time_this_iter_s|(timesteps|episodes)_(total|this_iter)|warmup_time|neg_mean_loss"
)
#: The keys that can be decoded selectively. The depth is limited because each level doubles the
#: number of candidate field names, and the characters because msgspec cannot select a field whose
#: name JSON escapes.
_SELECTABLE_KEY = re.compile(r"[\w @:+-]+([/.][\w @:+-]+){0,6}", re.ASCII)
_DECODE_BATCH_BYTES = 4 * 1024 * 1024
_INITIAL_TAIL_BYTES = 8 * 1024


def read_trial_results(trial: TrialRecord, keys: Iterable[str] | None = None) -> list[ResultRow]:
    """Return the results of `trial`, from the journal if its file is damaged.

    `keys` has the same meaning as for `read_results`.
    """
    return trial.journaled_results or read_results(trial.directory, keys)


def read_results(directory: Path, keys: Iterable[str] | None = None) -> list[ResultRow]:
    """Return the results in the trial `directory`, in order, except those that a restore undid.

    If `keys` is given, other fields may be omitted, which makes decoding several times faster.
    """
    path = directory / RESULTS
    if not get_file_size(path):
        if not get_file_size(directory / PROGRESS):
            return []
        return _remove_rolled_back(read_progress_csv(directory / PROGRESS))
    selected_keys = None
    if keys is not None:
        selected_keys = frozenset({*keys, ITERATION_KEY, _SINCE_RESTORE_KEY})
    decoder = _get_decoder(selected_keys)
    results = []
    with path.open("rb") as file:
        while lines := file.readlines(_DECODE_BATCH_BYTES):
            try:
                results += decoder.decode_lines(b"".join(lines))
            except ValueError:  # A line has a literal NaN or is damaged.
                results += _decode_line_by_line(lines, decoder.decode, path)
    return _remove_rolled_back(results)


def read_last_result(directory: Path) -> ResultRow:
    """Return the last complete result in the trial `directory`, or an empty dict.

    Only the end of result.json is read.
    """
    path = directory / RESULTS
    size = get_file_size(path)
    if not size:
        return next(reversed(read_results(directory)), {})
    with path.open("rb") as file:
        tail_size = _INITIAL_TAIL_BYTES
        while True:
            offset = file.seek(max(0, size - tail_size))
            lines = file.read().split(b"\n")
            if offset > 0:
                del lines[0]  # The read may have started in the middle of this line.
            for line in reversed(lines):
                result = _parse_line(line)
                if result is not None:
                    return result
            if offset == 0:
                return {}
            tail_size *= 8


def list_metric_names(results: Iterable[ResultRow], include_automatic: bool = False) -> list[str]:
    """Return the key paths at which any of `results` has a number, in order of appearance.

    `include_automatic` adds the keys that the runner fills in, such as `training_iteration`.
    """
    names: dict[str, None] = {}
    for result in results:
        without_config = {key: value for key, value in result.items() if key != "config"}
        for key, value in flatten_dict(without_config).items():
            if type(value) in (int, float):
                names[key] = None
    return [name for name in names if include_automatic or not _AUTOMATIC_KEY.fullmatch(name)]


def get_file_size(path: Path | str) -> int:
    """Return the size in bytes of the file `path`, or 0 if it does not exist."""
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0


@cache
def _get_decoder(keys: frozenset[str] | None) -> msgspec.json.Decoder[Any]:
    """Return a decoder that skips the top-level fields that cannot contain any of `keys`."""
    if not keys or not all(_SELECTABLE_KEY.fullmatch(key) for key in keys):
        return msgspec.json.Decoder(dict)
    fields: dict[str, Any] = {}
    for key in keys:
        fields.update(dict.fromkeys(_list_candidate_fields(key), Any))
    return msgspec.json.Decoder(TypedDict("Selected", fields, total=False))  # type: ignore[operator]


def _list_candidate_fields(key: str) -> list[str]:
    """Return the top-level fields that can contain `key`: for `a/b`, `a`, `a/b` and `a.b`."""
    first_part, *other_parts = re.split("[/.]", key)
    fields = [first_part]
    prefixes = [first_part]
    for part in other_parts:
        prefixes = [prefix + separator + part for prefix, separator in product(prefixes, "/.")]
        fields.extend(prefixes)
    return fields


def _decode_line_by_line(
    lines: list[bytes], decode: Callable[[bytes], ResultRow], path: Path
) -> list[ResultRow]:
    results = []
    for line in lines:
        try:
            results.append(decode(line))
        except ValueError:
            result = _parse_line(line)
            if result is not None:
                result.pop("config", None)
                results.append(result)
            elif line.endswith(b"\n") and line.strip():
                # A line without a newline is not reported, because it may still be being written.
                emit_warning(f"{path}: skipped a line that is not a JSON object")
    return results


def _parse_line(line: bytes) -> ResultRow | None:
    """Return the JSON object in `line`, which may contain NaN, or None if there is none."""
    if not line:
        return None
    try:
        result = json_lines.loads(line)
    except ValueError, RecursionError:
        return None
    if not isinstance(result, dict):
        return None
    return result


def _remove_rolled_back(results: list[ResultRow]) -> list[ResultRow]:
    """Remove the results of iterations that Ray logged again after it restored a checkpoint."""
    retained: list[ResultRow] = []
    previous_iteration = float("-inf")
    for result in results:
        iteration = result.get(ITERATION_KEY)
        if isinstance(iteration, int | float):
            is_repeated = iteration <= previous_iteration
            if is_repeated and retained and not _is_same_attempt(retained[-1], result):
                while retained and not _is_before_iteration(retained[-1], iteration):
                    retained.pop()
            previous_iteration = iteration
        retained.append(result)
    return retained


def _is_before_iteration(result: ResultRow, iteration: float) -> bool:
    result_iteration = result.get(ITERATION_KEY)
    return isinstance(result_iteration, int | float) and result_iteration < iteration


def _is_same_attempt(previous_result: ResultRow, result: ResultRow) -> bool:
    """Detect a trainable that sets `training_iteration` itself and repeats a value."""
    previous_count = previous_result.get(_SINCE_RESTORE_KEY)
    return isinstance(previous_count, int) and result.get(_SINCE_RESTORE_KEY) == previous_count + 1
