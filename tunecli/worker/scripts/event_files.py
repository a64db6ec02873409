"""Reading TensorBoard scalars from event files, for writers that have no adapter.

TensorFlow and programs in other languages write these files without Python's writer class.
"""

import glob
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tunecli.model.errors import import_extra
from tunecli.worker.scripts.adapters.tensorboard import extract_scalars
from tunecli.worker.scripts.saves import list_open_files

POLL_INTERVAL_S = 0.25
#: A record is its length, that length's checksum, an `Event` message and the message's checksum.
_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4


class EventFileReader:
    """Follows the event files that the script has open, or creates under `trial_directory`."""

    def __init__(self, trial_directory: str) -> None:
        self._pattern = os.path.join(
            glob.escape(os.path.realpath(trial_directory)), "**/*tfevents*"
        )
        #: By path. The files of earlier attempts are read from their end.
        self._offsets = {path: os.path.getsize(path) for path in self._find_trial_files()}

    def read_scalars(self) -> list[tuple[int, dict[str, Any]]]:
        """Return the step and the scalars of each event written since the last call."""
        open_paths = [path for path in list_open_files(os.sep) if "tfevents" in path]
        for path in [*self._find_trial_files(), *open_paths]:
            self._offsets.setdefault(path, 0)
        records = [record for path in self._offsets for record in self._read_records(path)]
        if not records:
            return []
        module_name = "tensorboard.compat.proto.event_pb2"
        event_class = import_extra(module_name, "tensorboard", "metrics_from: tensorboard").Event
        events = sorted(map(event_class.FromString, records), key=lambda event: event.wall_time)
        return [(event.step, extract_scalars(event)) for event in events]

    def _find_trial_files(self) -> list[str]:
        return list(filter(os.path.isfile, glob.glob(self._pattern, recursive=True)))

    def _read_records(self, path: str) -> Iterator[bytes]:
        with suppress(OSError), open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            while self._offsets[path] + _HEADER.size <= size:
                file.seek(self._offsets[path])
                length, _ = _HEADER.unpack(file.read(_HEADER.size))
                end = self._offsets[path] + _HEADER.size + length + _CHECKSUM_BYTES
                if end > size:  # The writer has not flushed all of the record.
                    return
                self._offsets[path] = end
                yield file.read(length)
