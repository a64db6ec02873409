"""Selecting the source of a script's results: standard output, standard error or a library."""

import functools
import math
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from tunecli.model.keys import flatten_dict, get_nested
from tunecli.model.plan import LIBRARY_READERS, Script
from tunecli.trainable.script_environment import RESULT_PREFIX
from tunecli.worker.metric_validation import MetricValidator
from tunecli.worker.scripts.adapter_channel import AdapterRequest
from tunecli.worker.scripts.lines import VisibleLineSplitter
from tunecli.worker.scripts.log_assembler import LogAssembler
from tunecli.worker.scripts.output import OutputParser
from tunecli.worker.scripts.source_hints import may_print_results
from tunecli.worker.scripts.text_metrics import parse_named_values

#: The source for lines that patterns match on standard error or in a progress bar.
_OTHER_LINES = "standard error or a progress bar"
_STANDARD_OUTPUT = "standard output"
_MAX_LOGGED_KEYS = 1000


class ResultSink(Protocol):
    """Receives the results of the selected source."""

    def open_result(self, is_saved: bool | None = None) -> None:
        """Note that the script is at a result. `is_saved` is as in `AdapterRequest`."""

    def close_result(self, metrics: dict[str, Any]) -> None:
        """Publish the `metrics` of the open result."""

    def add_final_metrics(self, metrics: dict[str, Any]) -> None:
        """Keep `metrics` from outside the training loop, for the last result."""


class ResultSources:
    """Reads every source of one attempt, and passes the results of one of them to `sink`.

    A reader that `metrics_from` names is the source. Otherwise it is standard output, and another
    source is used only by a script that prints no result there.

    Args:
        script: The command, with its `metrics_from`.
        sink: Receives the results.
        validator: Names the required metrics.
        send_note: Shows a message to the user.
        source_files: The script's known source files.
        sentinel_path: A file that exists once a trial of this run has printed no result.
    """

    def __init__(
        self,
        script: Script,
        sink: ResultSink,
        validator: MetricValidator,
        send_note: Callable[[str], None],
        source_files: Iterable[str],
        sentinel_path: str,
    ) -> None:
        #: By reader, the keys that the script has logged.
        self.logged_keys: dict[str, set[str]] = {}
        self._script = script
        self._sink = sink
        self._required_keys = tuple(validator.required_keys)
        self._metric = next(iter(self._required_keys), None)
        self._validator = validator
        self._send_note = send_note
        self._source_files = set(source_files)
        self._sentinel_path = sentinel_path
        self._selected = script.reader
        self._stdout_parser = OutputParser(script.metrics_from, send_note, validator)
        # Its own validator, since what it misreads must not fail a trial that uses stdout.
        self._other_parser = OutputParser(
            script.metrics_from, lambda _: None, MetricValidator(self._required_keys)
        )
        self._splitters = (VisibleLineSplitter(), VisibleLineSplitter())
        self._assemblers: dict[str, LogAssembler] = {}
        self._held_results: dict[str, list[dict[str, Any]]] = {}
        self._final_metrics: dict[str, dict[str, Any]] = {}
        #: The library that runs the training loop. Its loggers only repeat its values.
        self._framework: str | None = None
        self._is_delayed = False

    @property
    def deadline(self) -> float:
        """The `time.monotonic` at which `check_deadline` must be called."""
        return min(
            (assembler.deadline for assembler in self._assemblers.values()), default=math.inf
        )

    @property
    def is_observing_only(self) -> bool:
        """Whether the script may still report on standard output."""
        return self._selected == _STANDARD_OUTPUT or (not self._selected and self._must_hold)

    def check_deadline(self) -> None:
        """Complete each result whose deadline has passed."""
        for assembler in self._assemblers.values():
            if time.monotonic() >= assembler.deadline:
                assembler.flush_result()

    def read_output(self, stdout: bytes, stderr: bytes) -> None:
        """Read the next chunks of the script's `stdout` and `stderr`."""
        for metrics in self._stdout_parser.parse_chunk(stdout):
            self._handle_printed_result(metrics)
        if self._selected == _STANDARD_OUTPUT or self._selected in LIBRARY_READERS:
            return
        if not (self._script.metrics_from or self._script.reader or self._metric):
            return
        for splitter, data in zip(self._splitters, (stdout, stderr), strict=True):
            for line in splitter.split_chunk(data):
                if RESULT_PREFIX not in line:
                    self._read_line(line)

    def handle_request(self, request: AdapterRequest) -> None:
        """Read the values that an adapter has sent in `request`."""
        if request.main_file and "site-packages" not in request.main_file:
            self._source_files.add(request.main_file)
        reader = request.reader
        if request.kind == "train":
            self._framework = reader
        if not request.values or self._selected not in (None, reader):
            return
        self._record_keys(reader, request.values)
        if request.kind == "final":
            self._final_metrics.setdefault(reader, {}).update(request.values)
        elif request.kind == "log":
            self._get_assembler(reader).add_values(request.values, request.step)
        elif self._selected or self._has_metric(request.values):
            self._open_result(reader, request.is_saved)
            self._close_result(reader, request.values)

    def read_file_scalars(self, values: dict[str, Any], step: int) -> None:
        """Read `values` of `step` from an event file, which may be written long after the step."""
        self._is_delayed = True
        self._record_keys("tensorboard", values)
        self._get_assembler("tensorboard").add_values(values, step)

    def flush_results(self) -> None:
        """Complete the open results, because the script has exited."""
        for assembler in self._assemblers.values():
            assembler.flush_result()

    def finish_sources(self) -> None:
        """Publish what was held or logged last. Call this once the script has exited with 0."""
        self.read_output(b"\n", b"\n")  # The last line may lack a newline.
        self.flush_results()
        if self._selected is None:
            candidates = sorted(self._held_results, key=lambda source: source != self._framework)
            candidates += [
                name for name, row in self._final_metrics.items() if self._has_metric(row)
            ]
            if not candidates:
                return
            self._select_source(candidates[0])
            with suppress(OSError):
                Path(self._sentinel_path).touch()
        assert self._selected
        for metrics in self._held_results.get(self._selected, []):
            self._sink.open_result(is_saved=False)
            self._sink.close_result(metrics)
        assembler = self._assemblers.get(self._selected)
        if assembler:
            self._sink.add_final_metrics(assembler.late_values | assembler.pending_values)
        self._sink.add_final_metrics(self._final_metrics.get(self._selected, {}))

    @functools.cached_property
    def _must_hold(self) -> bool:
        if os.path.exists(self._sentinel_path):
            return False
        return may_print_results(self._source_files, self._script.metrics_from)

    def _handle_printed_result(self, metrics: dict[str, Any]) -> None:
        if self._selected not in (None, _STANDARD_OUTPUT):
            if not self._stdout_parser.is_reported:
                if self._selected not in (self._script.reader, "text") and self._has_metric(
                    metrics
                ):
                    self._send_note(
                        f"results are read through {self._selected}, which reported first, so "
                        "those on standard output are ignored. Set metrics_from to choose"
                    )
                return
        elif self._stdout_parser.has_matched or self._has_metric(metrics):
            self._selected = _STANDARD_OUTPUT
            self._held_results.clear()
        self._sink.open_result()
        self._sink.close_result(metrics)

    def _read_line(self, line: str) -> None:
        if self._script.metrics_from:
            metrics = self._other_parser.match_line(line)
            if metrics:
                self._open_result(_OTHER_LINES)
                self._close_result(_OTHER_LINES, metrics)
            return
        # Without `metrics_from`, only a line that is a Python dict is unmistakably data.
        is_dict = line.startswith("{'") and line.rstrip().endswith("}")
        if not (self._script.reader or is_dict):
            return
        values = parse_named_values(line, self._required_keys)
        if values:
            self._validator.record_source_line(values, line)
            self._record_keys("text", values)
            self._get_assembler("text").add_values(values)

    def _get_assembler(self, reader: str) -> LogAssembler:
        if reader not in self._assemblers:
            self._assemblers[reader] = LogAssembler(
                self._metric,
                functools.partial(self._open_result, reader),
                functools.partial(self._close_result, reader),
            )
        return self._assemblers[reader]

    def _open_result(self, source: str, is_saved: bool | None = None) -> None:
        # Transformers' loggers rename its metrics, so a spec may need their names.
        is_repeating = self._framework not in (None, source, "transformers")
        if source == "text" and self._framework:
            is_repeating = True
        if not (self._selected or is_repeating or self._must_hold):
            self._select_source(source)
        if self._selected == source:
            self._sink.open_result(False if self._is_delayed else is_saved)

    def _close_result(self, source: str, metrics: dict[str, Any]) -> None:
        if self._selected == source:
            self._sink.close_result(metrics)
        elif not self._selected:
            self._held_results.setdefault(source, []).append(metrics)

    def _select_source(self, source: str) -> None:
        self._selected = source
        if source != _OTHER_LINES:
            self._send_note(
                f"the script prints no result, so its metrics are read through {source}. "
                f"Set metrics_from: {source} to make that explicit"
            )

    def _has_metric(self, values: dict[str, Any]) -> bool:
        return self._metric is None or get_nested(values, self._metric) is not None

    def _record_keys(self, reader: str, values: dict[str, Any]) -> None:
        keys = self.logged_keys.setdefault(reader, set())
        if len(keys) < _MAX_LOGGED_KEYS:
            keys.update(flatten_dict(values))
