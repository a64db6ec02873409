"""Replacing secrets in a stream of bytes that arrives in chunks."""

import os

from tunecli.worker.protocol import Job


class Redactor:
    """Applies `job.redact_text` to one stream, with the same result for any chunk boundaries."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._secrets = [os.fsencode(secret) for secret in job.secrets]
        self._pending = b""

    def redact_chunk(self, chunk: bytes, is_last: bool = False) -> bytes:
        """Add `chunk` to the stream, and return the redacted bytes that can be written now.

        Unless `is_last`, a suffix that may be the start of a secret is kept for the next call.
        """
        data = self._pending + chunk
        split_offset = len(data)
        if not is_last:
            split_offset = self._find_safe_split(data)
        self._pending = data[split_offset:]
        return os.fsencode(self._job.redact_text(os.fsdecode(data[:split_offset])))

    def _find_safe_split(self, data: bytes) -> int:
        offsets = [_find_partial_match(secret, data) for secret in self._secrets]
        split_offset = min(offsets, default=len(data))
        # The split must not be inside a complete secret either, whose end may start another one.
        while True:
            secret_start = self._find_secret_across(data, split_offset)
            if secret_start is None:
                return split_offset
            split_offset = secret_start

    def _find_secret_across(self, data: bytes, split_offset: int) -> int | None:
        """Return the start of a secret in `data` that a split at `split_offset` would divide."""
        for secret in self._secrets:
            max_overlap = len(secret) - 1
            window_start = max(0, split_offset - max_overlap)
            start = data.find(secret, window_start, split_offset + max_overlap)
            if start >= 0:
                return start
        return None


def _find_partial_match(secret: bytes, data: bytes) -> int:
    """Return the offset of the longest suffix of `data` that is a proper prefix of `secret`."""
    start = data.find(secret[0], max(0, len(data) - len(secret) + 1))
    while start >= 0:
        if secret.startswith(memoryview(data)[start:]):
            return start
        start = data.find(secret[0], start + 1)
    return len(data)
