"""One trial's `params.json`, `result.json`, `progress.csv` and `error.txt`."""

import json
import os
import time
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from tunecli.model import file_names, json_lines
from tunecli.model.serialization import to_json_value
from tunecli.store import csv_rows, paths

_MAX_BUFFERED_RESULTS = 500
#: `progress.csv` is rewritten for a new column only once the result count has grown by this factor.
#: Otherwise a trial that keeps adding columns would cost quadratic time.
_REWRITE_GROWTH_FACTOR = 1.25


class _LastResult(NamedTuple):
    """The last result that was written, and the offset of its line in each file."""

    result: dict[str, Any]
    results_offset: int
    progress_offset: int


class TrialFiles:
    """Writes the files of the trial in `directory`. Results are buffered until `flush`.

    The trial runs in `directory`, and may write files of the same names. Once that is detected,
    this object writes nothing more, so that the trial's data and tunecli's are not mixed.
    """

    def __init__(self, directory: str) -> None:
        self.directory = directory
        #: Whether the trial's process may be writing to `directory`.
        self.is_trial_running = False
        self._params_path = f"{directory}/{file_names.PARAMS}"
        self._results_path = f"{directory}/{file_names.RESULTS}"
        self._progress_path = f"{directory}/{file_names.PROGRESS}"
        self._params_size = 0
        self._results_size = 0
        self._progress_size = 0
        self._has_result_files = False
        self._modified_names: list[str] = []
        self._encoded_config = b"{}"
        self._buffered_results: list[dict[str, Any]] = []
        self._written_count = 0
        self._last_written: _LastResult | None = None
        self._columns: dict[str, None] = {}
        #: `progress.csv` lacks a column, and gets no more rows until it is rewritten.
        self._is_progress_stale = False
        self._count_at_last_rewrite = 0

    def create_directory(self, config: dict[Any, Any]) -> None:
        """Create the trial's directory if it is missing, and write `config` to `params.json`."""
        try:
            os.mkdir(self.directory)
        except FileExistsError:
            self.set_config(config)
        else:
            self.set_config(config, is_new_file=True)

    def find_modified_files(self) -> list[str]:
        """Return the names of the files that the running trial was found to have changed."""
        if self.is_trial_running and not self._modified_names:
            if _get_size(self._params_path) != self._params_size:
                self._modified_names.append(file_names.PARAMS)
            if self._is_result_file_modified(self._results_path, self._results_size):
                self._modified_names.append(file_names.RESULTS)
            if self._is_result_file_modified(self._progress_path, self._progress_size):
                self._modified_names.append(file_names.PROGRESS)
        return self._modified_names

    def add_config_value(self, key: str, value: Any) -> None:
        """Set `key` to the JSON-compatible `value` in the config, as `set_config` does."""
        self.set_config(json_lines.loads(self._encoded_config) | {key: value})

    def set_config(self, config: dict[Any, Any], is_new_file: bool = False) -> None:
        """Write `config` to `params.json`, and include it in every later result.

        With `is_new_file`, the file is known not to exist, so it is not truncated.
        """
        self.flush()
        if self.find_modified_files():
            return
        json_config = to_json_value(config)
        self._encoded_config = json_lines.dumps(json_config)
        try:
            params = msgspec.json.format(self._encoded_config, indent=2)
        except msgspec.DecodeError:  # msgspec rejects a bare NaN.
            params = json.dumps(json_config, indent=2).encode()
        params += b"\n"
        if self._written_count:
            paths.write_atomically(self._params_path, params)
        else:
            _write_at_offset(self._params_path, 0, params, truncate=not is_new_file)
        self._params_size = len(params)

    def append_result(self, result: dict[str, Any]) -> None:
        """Buffer `result` for both result files."""
        if len(self._buffered_results) >= _MAX_BUFFERED_RESULTS:
            self.flush()
        self._buffered_results.append(result)

    def add_error(self, timestamp: float, failure_number: int, details: str) -> None:
        """Append `details` to `error.txt`, under a heading of `failure_number` and `timestamp`."""
        date = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))
        text = f"Failure #{failure_number} at {date}\n{details.rstrip()}\n\n"
        path = f"{self.directory}/{file_names.ERROR}"
        with suppress(FileNotFoundError), open(path, "ab") as file:
            file.write(text.encode(errors="backslashreplace"))

    def reopen_files(self, config: dict[Any, Any]) -> None:
        """Continue the existing files of an ended trial that was requeued with `config`."""
        self._rewrite_files(None)
        self.set_config(config)
        self.mark_done(False)

    def mark_done(self, done: bool = True) -> None:
        """Set `done` in the last result, rewriting it if it was already written.

        A function's result is known to be its last only when the function returns.
        """
        if self._buffered_results:
            self._buffered_results[-1] = {**self._buffered_results[-1], "done": done}
        elif self._last_written and not self.find_modified_files():
            self._results_size = self._last_written.results_offset
            self._progress_size = self._last_written.progress_offset
            self._written_count -= 1
            self._buffered_results.append({**self._last_written.result, "done": done})
            self._write_buffered_results(truncate=True)

    def rewind_results(self, result_count: int) -> None:
        """Keep the first `result_count` results, and move the others to `rewound.jsonl`."""
        self.flush()
        if result_count != self._written_count and not self.find_modified_files():
            self._rewrite_files(result_count)

    def flush(self) -> None:
        """Write the buffered results."""
        if self._buffered_results and not self.find_modified_files():
            with suppress(FileNotFoundError):  # The trial deleted its directory after that check.
                self._write_buffered_results()
        self._buffered_results.clear()

    def close(self) -> tuple[int, int]:
        """Complete `result.json` and `progress.csv`, and return their sizes."""
        self.flush()
        if self._is_progress_stale and not self.find_modified_files():
            self._rewrite_files(self._written_count)
        return self._results_size, self._progress_size

    def _is_result_file_modified(self, path: str, expected_size: int) -> bool:
        if self._has_result_files:
            return _get_size(path) != expected_size
        return os.access(path, os.F_OK)

    def _write_buffered_results(self, truncate: bool = False) -> None:
        results = self._buffered_results
        self._buffered_results = []
        self._has_result_files = True

        line_ending = b',"config":' + self._encoded_config + b"}\n"
        lines = json_lines.dump_lines(results).replace(b"}\n", line_ending)
        last_line_offset = self._results_size + lines.rfind(b"\n", 0, -1) + 1
        results_size = _write_at_offset(self._results_path, self._results_size, lines, truncate)

        rows = list(map(csv_rows.flatten_result, results))
        if self._add_columns(rows) and self._progress_size:
            self._is_progress_stale = True
        self._written_count += len(results)
        last_row_size = 0
        if not self._is_progress_stale:
            earlier_rows = (map(row.get, self._columns) for row in rows[:-1])
            encoded_rows = [csv_rows.encode_rows(earlier_rows), self._encode_row(rows[-1])]
            last_row_size = len(encoded_rows[-1])
            if not self._progress_size:
                encoded_rows.insert(0, csv_rows.encode_row(self._columns))
            self._progress_size = _write_at_offset(
                self._progress_path, self._progress_size, b"".join(encoded_rows), truncate
            )

        self._results_size = results_size
        last_row_offset = self._progress_size - last_row_size
        self._last_written = _LastResult(results[-1], last_line_offset, last_row_offset)
        rewrite_count = _REWRITE_GROWTH_FACTOR * self._count_at_last_rewrite
        if self._is_progress_stale and self._written_count >= rewrite_count:
            self._rewrite_files(self._written_count)

    def _rewrite_files(self, result_count: int | None) -> None:
        """Truncate `result.json` to `result_count` results, if given; rebuild `progress.csv`."""
        if not os.path.exists(self._results_path):
            return
        self._has_result_files = True
        self._columns = {}
        self._written_count = 0
        results_size = 0
        last_line = b""
        last_row = b""
        partial_path = paths.get_partial_path(self._progress_path)
        with open(self._results_path, "r+b") as results_file:
            for last_line in islice(results_file, result_count):
                self._add_columns([csv_rows.flatten_result(_decode_result(last_line))])
                self._written_count += 1
                results_size += len(last_line)
            if results_size < os.path.getsize(self._results_path):
                with open(f"{self.directory}/{file_names.REWOUND}", "ab") as rewound_file:
                    rewound_file.writelines(results_file)
                results_file.truncate(results_size)
            results_file.seek(0)
            with open(partial_path, "wb") as progress_file:
                if last_line:
                    progress_file.write(csv_rows.encode_row(self._columns))
                for line in results_file:
                    last_row = self._encode_row(csv_rows.flatten_result(_decode_result(line)))
                    progress_file.write(last_row)
                self._results_size = results_size
                self._progress_size = progress_file.tell()
        os.replace(partial_path, self._progress_path)
        self._is_progress_stale = False
        self._count_at_last_rewrite = self._written_count
        self._last_written = None
        if last_line:
            self._last_written = _LastResult(
                _decode_result(last_line),
                results_offset=results_size - len(last_line),
                progress_offset=self._progress_size - len(last_row),
            )

    def _add_columns(self, rows: list[dict[str, Any]]) -> bool:
        """Add the keys of `rows` to the columns, and return whether any was new."""
        previous_count = len(self._columns)
        for row in rows:
            if not row.keys() <= self._columns.keys():
                self._columns.update(dict.fromkeys(row))
        return len(self._columns) > previous_count

    def _encode_row(self, row: dict[str, Any]) -> bytes:
        return csv_rows.encode_row(map(row.get, self._columns))


def _write_at_offset(path: str, offset: int, data: bytes, truncate: bool = False) -> int:
    """Write `data` to `path` at `offset`; return the end offset, and with `truncate` end there."""
    # The file is opened for each batch, so that hundreds of trials hold no descriptors.
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        while data:
            written_count = os.pwrite(descriptor, data, offset)
            data = data[written_count:]
            offset += written_count
        if truncate:
            os.ftruncate(descriptor, offset)
    finally:
        os.close(descriptor)
    return offset


def _get_size(path: str) -> int | None:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return None


def _decode_result(line: bytes) -> dict[str, Any]:
    """Return the result in a `line` of `result.json`, without its config."""
    result: dict[str, Any] = json_lines.loads(line)
    del result["config"]
    return result
