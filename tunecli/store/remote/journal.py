"""The journal in object storage, which cannot append: numbered segments, each written once.

A runner may write only the segment after the last, and only if it does not exist. So the segments
are also the lock: of two runners, one finds its next number in use. `journal.jsonl` is a full copy
from the last time that a runner exited, and saves readers from downloading the earlier segments.
"""

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from tunecli.model import file_names
from tunecli.model.errors import RunnerError
from tunecli.store.remote.filesystem import RemoteDirectory, run_in_parallel
from tunecli.store.remote.location import SEGMENTS_DIRECTORY

_MAX_HEADER_BYTES = 256
_DOWNLOAD_BATCH_SIZE = 64
_READ_BLOCK_BYTES = 1 << 20


class SegmentHeader(msgspec.Struct, frozen=True):
    """A segment's first line. Bytes `start` to `end` of the journal follow it."""

    #: The run's creation time, which distinguishes it from other runs of its name.
    run: float | None = None
    #: A random id of the runner that wrote the segment.
    runner: str = ""
    start: int = 0
    end: int = 0
    #: The CRC-32 of the journal from byte 0 to `end`.
    crc: int = 0


class RemoteJournal:
    """The journal of the experiment at `remote`. The constructor lists its segments."""

    def __init__(self, remote: RemoteDirectory) -> None:
        self._remote = remote
        sizes = remote.list_files(SEGMENTS_DIRECTORY)
        self._segment_sizes = {int(name): size for name, size in sizes.items() if name.isdecimal()}
        #: The number of the last segment, complete or not, or -1 if there is none.
        self.last_segment_number = max(self._segment_sizes, default=-1)
        last_complete_number, header = self._find_last_complete_segment()
        #: The header of the last complete segment.
        self.last_header = header
        #: The last listed segment is truncated, or is still being written.
        self.has_incomplete_last_segment = last_complete_number < self.last_segment_number

    def is_prefix_of_local(self, directory: str) -> bool:
        """Return whether the journal in the local `directory` equals or extends this one."""
        path = os.path.join(directory, file_names.JOURNAL)
        if not os.path.exists(path) or os.path.getsize(path) < self.last_header.end:
            return False
        return _compute_crc(path, 0, self.last_header.end) == self.last_header.crc

    def is_unchanged(self) -> bool:
        """Return whether the last known segment still exists, and is still the last."""
        if self.has_newer_segment():
            return False
        first_bytes = self._read_first_bytes(self.last_segment_number)
        return _parse_header(first_bytes or b"") == self.last_header

    def has_newer_segment(self) -> bool:
        """Return whether another runner has written a segment after the last known one."""
        return self._read_first_bytes(self.last_segment_number + 1) is not None

    def append_segment(self, directory: str, end: int, created: float, runner_id: str) -> None:
        """Upload the new part of the journal in `directory`, up to byte `end`, as one segment.

        `created` and `runner_id` identify the writer in its header. Raises `FileExistsError` if
        another runner wrote that segment first.
        """
        path = os.path.join(directory, file_names.JOURNAL)
        start = self.last_header.end
        crc = _compute_crc(path, start, end, self.last_header.crc)
        header = SegmentHeader(created, runner_id, start, end, crc)
        number = self.last_segment_number + 1
        with tempfile.NamedTemporaryFile() as segment_file:
            segment_file.write(msgspec.json.encode(header) + b"\n")
            segment_file.writelines(_read_blocks(path, start, end))
            segment_file.flush()
            self._remote.upload_exclusively(segment_file.name, _format_segment_name(number))
            if start == end:  # An empty segment acquires the lock, which must exclude others.
                self._remote.check_exclusive_upload(segment_file.name, _format_segment_name(number))
        self.last_header = header
        self.last_segment_number = number

    def upload_full_copy(self, directory: str) -> None:
        """Upload as `journal.jsonl` the part of the journal in `directory` that segments cover."""
        path = os.path.join(directory, file_names.JOURNAL)
        with tempfile.NamedTemporaryFile() as copy_file:
            copy_file.writelines(_read_blocks(path, 0, self.last_header.end))
            copy_file.flush()
            self._remote.upload_file(copy_file.name, file_names.JOURNAL)

    def download_journal(self, directory: str) -> None:
        """Assemble the journal in `directory`. Raises `RunnerError` if its checksum is wrong."""
        path = os.path.join(directory, file_names.JOURNAL)
        with suppress(FileNotFoundError):
            self._remote.download_file(file_names.JOURNAL, path)
        with open(path, "ab") as journal_file, tempfile.TemporaryDirectory() as staging_directory:
            segments = self._download_segments_after(journal_file.tell(), staging_directory)
            for start, segment_path in segments:
                with open(segment_path, "rb") as segment_file:
                    segment_file.readline()  # Skips the header.
                    journal_file.truncate(start)
                    shutil.copyfileobj(segment_file, journal_file)
                    journal_file.flush()
            journal_file.truncate(self.last_header.end)
        if not self.is_prefix_of_local(directory):
            raise RunnerError(
                f"the journal in {self._remote.url} is damaged: "
                f"files in {SEGMENTS_DIRECTORY}/ are missing or were changed"
            )

    def _download_segments_after(self, offset: int, directory: str) -> list[tuple[int, str]]:
        """Download to `directory` the segments with bytes after `offset`, starting at the last.

        Returns the start offset and local path of each, in ascending order.
        """

        def download_segment(number: int) -> None:
            self._remote.download_file(_format_segment_name(number), f"{directory}/{number}")

        segments: list[tuple[int, str]] = []
        remaining_numbers = sorted(self._segment_sizes)
        covered_from = self.last_header.end
        while remaining_numbers and covered_from > offset:
            batch = remaining_numbers[-_DOWNLOAD_BATCH_SIZE:]
            del remaining_numbers[-_DOWNLOAD_BATCH_SIZE:]
            run_in_parallel(download_segment, batch)
            for number in reversed(batch):
                path = f"{directory}/{number}"
                with open(path, "rb") as file:
                    first_bytes = file.read(_MAX_HEADER_BYTES)
                header = _parse_header(first_bytes, self._segment_sizes[number])
                if header and covered_from > offset:
                    covered_from = header.start
                    segments.append((header.start, path))
        return segments[::-1]

    def _read_first_bytes(self, number: int) -> bytes | None:
        return self._remote.read_file(_format_segment_name(number), _MAX_HEADER_BYTES)

    def _find_last_complete_segment(self) -> tuple[int, SegmentHeader]:
        """Return that segment's number and header, or -1 and a header for `journal.jsonl`."""
        for number, size in sorted(self._segment_sizes.items(), reverse=True):
            if not size:
                continue
            header = _parse_header(self._read_first_bytes(number) or b"", size)
            if header:
                return number, header
        # An experiment that was uploaded with another tool has no segments.
        content = self._remote.read_file(file_names.JOURNAL) or b""
        end = content.rfind(b"\n") + 1
        return -1, SegmentHeader(end=end, crc=zlib.crc32(memoryview(content)[:end]))


def _format_segment_name(number: int) -> str:
    return f"{SEGMENTS_DIRECTORY}/{number:08d}"


def _parse_header(first_bytes: bytes, segment_size: int | None = None) -> SegmentHeader | None:
    """Return the header in `first_bytes`, or None if it is invalid or contradicts `segment_size`.

    On a file system, unlike in an object store, a segment can be truncated.
    """
    line = first_bytes.partition(b"\n")[0]
    try:
        header = msgspec.json.decode(line, type=SegmentHeader)
    except msgspec.DecodeError:
        return None
    expected_size = len(line) + 1 + header.end - header.start
    if segment_size is not None and segment_size != expected_size:
        return None
    return header


def _read_blocks(path: str, start: int, end: int) -> Iterator[bytes]:
    with open(path, "rb") as file:
        file.seek(start)
        while block := file.read(min(end - file.tell(), _READ_BLOCK_BYTES)):
            yield block


def _compute_crc(path: str, start: int, end: int, crc: int = 0) -> int:
    """Return `crc`, updated with bytes `start` to `end` of `path`."""
    for block in _read_blocks(path, start, end):
        crc = zlib.crc32(block, crc)
    return crc
