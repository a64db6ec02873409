"""Splitting a script's output into lines as a terminal would finally show them."""

from collections.abc import Iterator

from tunecli.worker.scripts.output import ANSI_ESCAPE, BAR_END, MAX_MATCHED_LENGTH

_CURSOR_UP = b"\x1b[A"
#: A character takes at most 4 bytes.
_MAX_LINE_BYTES = 4 * MAX_MATCHED_LENGTH + 4


class VisibleLineSplitter:
    """Splits one stream. A progress bar yields one line, its final state."""

    def __init__(self) -> None:
        self._partial_line = b""

    def split_chunk(self, data: bytes) -> Iterator[str]:
        """Yield the non-empty lines that `data`, the next chunk of the stream, completes."""
        *lines, partial_line = (self._partial_line + data).split(b"\n")
        self._partial_line = partial_line[-_MAX_LINE_BYTES:]
        for line in lines:
            if line.endswith(_CURSOR_UP):  # A nested bar is redrawn.
                continue
            text = self._get_visible_text(line[-_MAX_LINE_BYTES:].decode(errors="replace"))
            if text and len(text) <= MAX_MATCHED_LENGTH:
                yield text

    def _get_visible_text(self, line: str) -> str:
        line = ANSI_ESCAPE.sub("", line).rstrip("\r")
        _, carriage_return, line = line.rpartition("\r")
        bar = BAR_END.search(line) if carriage_return else None
        if bar is None:
            return line
        if bar.end() < len(line):  # A message was printed while the bar was incomplete.
            return line[bar.end() :]
        is_incomplete = "%|" in line and "100%|" not in line
        if is_incomplete:
            return ""
        return line
