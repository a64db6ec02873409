"""Writes a TensorBoard event file in each trial's directory, with one record for each result."""

import os
import struct
import sys
import time
from collections import defaultdict
from importlib import import_module
from typing import Any

from tunecli.model import events
from tunecli.model.keys import flatten_dict
from tunecli.model.serialization import to_json_value
from tunecli.model.trial import Trial
from tunecli.runner.callbacks.consumer import EventConsumer
from tunecli.runner.callbacks.tracker import StepSequence, Tracker, escape_surrogates, get_scalars
from tunecli.runner.observer import RunContext

_FILE_PREFIX = "events.out.tfevents."
_FILE_SUFFIX = ".tunecli"
#: The file version and the hyperparameters precede the results.
_HEADER_RECORD_COUNT = 2
#: A record consists of its length, a checksum of the length, the data and a checksum of the data.
_RECORD_LENGTH = struct.Struct("<Q")
_CHECKSUM_BYTES = 4


class TBXLoggerCallback(Tracker):
    """Logs each trial's scalars and hyperparameters for `tensorboard --logdir`."""

    name = "tensorboard"

    def create_consumer(self, run: RunContext) -> EventConsumer:
        return _TensorBoardConsumer(run)


class _EventFile:
    """Supports appending to an existing file and truncating it, unlike TensorBoard's writer."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self.record_count = 0
        existing_names = sorted(
            name
            for name in os.listdir(directory)
            if name.startswith(_FILE_PREFIX) and name.endswith(_FILE_SUFFIX)
        )
        if not existing_names:
            self._path = self._make_new_path()
            return
        self._path = os.path.join(directory, existing_names[-1])
        for outdated_name in existing_names[:-1]:  # A downloaded copy may still have these.
            os.unlink(os.path.join(directory, outdated_name))
        self.truncate_records(sys.maxsize)

    def append_records(self, records: list[bytes]) -> None:
        record_writer = import_module("tensorboard.summary.writer.record_writer")
        with open(self._path, "ab") as file:
            writer = record_writer.RecordWriter(file)
            for record in records:
                writer.write(record)
        self.record_count += len(records)

    def truncate_records(self, max_record_count: int) -> None:
        """Keep at most `max_record_count` complete records, and update `record_count`."""
        file_size = os.path.getsize(self._path)
        offset = 0
        self.record_count = 0
        with open(self._path, "rb") as file:
            while self.record_count < max_record_count:
                if offset + _RECORD_LENGTH.size > file_size:
                    break
                file.seek(offset)
                (length,) = _RECORD_LENGTH.unpack(file.read(_RECORD_LENGTH.size))
                next_offset = offset + _RECORD_LENGTH.size + length + 2 * _CHECKSUM_BYTES
                if not length or next_offset > file_size:
                    break
                offset = next_offset
                self.record_count += 1
        if offset < file_size:
            os.truncate(self._path, offset)
            # A running TensorBoard never reads a file's old bytes again, but does read a new file.
            new_path = self._make_new_path()
            os.rename(self._path, new_path)
            self._path = new_path

    def _make_new_path(self) -> str:
        return os.path.join(self._directory, f"{_FILE_PREFIX}{time.time():.6f}{_FILE_SUFFIX}")


class _TensorBoardConsumer(EventConsumer):
    batch_delay_s = 0.5

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._record_class = import_module("tensorboard.compat.proto.event_pb2").Event
        # `hparams.api` exports this function too, but needs TensorFlow.
        self._build_hparams = import_module("tensorboard.plugins.hparams.summary_v2").hparams_pb
        self._steps = StepSequence()
        #: By trial index, as are the pending records.
        self._files: dict[int, _EventFile] = {}
        self._pending_records: defaultdict[int, list[bytes]] = defaultdict(list)

    def handle_event(self, event: events.Event, offset: int) -> None:
        if not isinstance(event, events.Reported | events.Restored):
            return
        trial = self.state.trials[event.trial]
        if trial.index not in self._files:
            self._files[trial.index] = _EventFile(self.run.writer.get_trial_directory(trial))
        file = self._files[trial.index]
        pending_records = self._pending_records[trial.index]
        expected_count = _HEADER_RECORD_COUNT + trial.rows
        if isinstance(event, events.Restored):
            del pending_records[max(0, expected_count - file.record_count) :]
            if file.record_count > expected_count:
                file.truncate_records(expected_count)
            return
        step = self._steps.assign_step(trial)
        existing_count = file.record_count + len(pending_records)
        if existing_count >= expected_count:  # An earlier consumer wrote this result.
            return
        if existing_count < _HEADER_RECORD_COUNT:
            pending_records += self._encode_header(trial, event.time)[existing_count:]
        pending_records.append(self._encode_result(event, step))

    def flush(self) -> None:
        while self._pending_records:
            trial_index, records = self._pending_records.popitem()
            if records:
                self._files[trial_index].append_records(records)

    def close(self) -> None:
        pass

    def _encode_header(self, trial: Trial, wall_time: float) -> list[bytes]:
        parameters = flatten_dict(trial.point.config) | trial.point.varied
        if trial.point.variant is not None:
            parameters["variant"] = trial.point.variant
        hparams = {}
        for key, value in to_json_value(parameters).items():
            hparams[escape_surrogates(key)] = _to_hparam_value(value)
        # An empty id keeps repeats in separate rows. No experiment-level summary is written, so
        # TensorBoard takes its columns from all trials.
        summary = self._build_hparams(hparams, trial_id="", start_time_secs=wall_time)
        records = [
            self._record_class(wall_time=wall_time, file_version="brain.Event:2"),
            self._record_class(wall_time=wall_time, summary=summary),
        ]
        return [record.SerializeToString() for record in records]

    def _encode_result(self, event: events.Reported, step: int) -> bytes:
        record = self._record_class(wall_time=event.time, step=step)
        for key, value in get_scalars(event.result).items():
            record.summary.value.add(tag=escape_surrogates(key), simple_value=value)
        encoded_record: bytes = record.SerializeToString()
        return encoded_record


def _to_hparam_value(value: Any) -> float | str:
    if isinstance(value, int | float) and abs(value) < sys.float_info.max:
        return value
    return escape_surrogates(str(value))
