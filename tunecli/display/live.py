"""The status table, redrawn in a terminal or a notebook during a run."""

import io
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from tunecli.display.columns import COLUMN_GAP
from tunecli.display.progress import LineDisplay
from tunecli.display.progress_bar import RunLimits, estimate_progress, render_progress_bar
from tunecli.display.rendering import join_lines, render_heading, render_table
from tunecli.display.status_table import StatusTable
from tunecli.engine.resources import ResourceAllocator
from tunecli.runner.observer import RunContext

_MAX_ROWS = 20
_FIRST_REFRESH_DELAY_S = 0.1
_REFRESH_INTERVAL_S = 0.25
#: Rendering may take this fraction of the runner's time, so a large run is redrawn less often.
_MAX_RENDER_TIME_FRACTION = 0.02
_NOTEBOOK_HTML = '<pre style="white-space:pre;overflow-x:auto">{code}</pre>'


class _TableDisplay(LineDisplay, ABC):
    """Renders a frame for `console` at each tick. A subclass decides where it is shown."""

    def __init__(self, verbose: bool, console: Console) -> None:
        super().__init__(verbose)
        self._console = console
        self._allocator: ResourceAllocator | None = None
        self._started_at = time.time()
        #: By experiment name, the progress that earlier sessions made.
        self._initial_progress: dict[str, float] = {}

    def on_start(self, runs: Sequence[RunContext], allocator: ResourceAllocator) -> None:
        """Record the initial progress of `runs`, and schedule the first frame."""
        super().on_start(runs, allocator)
        self.announces_trials = False
        self._allocator = allocator
        self._started_at = time.time()
        self._initial_progress = {run.plan.name: _estimate_progress(run) or 0.0 for run in runs}
        self.next_tick_time = self._started_at + _FIRST_REFRESH_DELAY_S

    def on_tick(self, now: float) -> None:
        """Show the frame for the time `now`, and schedule the next one."""
        render_started_at = time.perf_counter()
        self._show_frame(self._render_frame(now))
        render_s = time.perf_counter() - render_started_at
        self.next_tick_time = now + max(_REFRESH_INTERVAL_S, render_s / _MAX_RENDER_TIME_FRACTION)

    def on_finish(self) -> None:
        """Show the final frame, which has no progress bar."""
        self._show_frame(self._render_frame(time.time(), is_final=True))

    @abstractmethod
    def _show_frame(self, frame: Text) -> None:
        """Replace the previous frame with `frame`."""

    def _render_frame(self, now: float, is_final: bool = False) -> Text:
        width, height = self._console.size
        max_rows = max(1, min(_MAX_ROWS, (height - 2) // len(self.runs) - 5))
        lines: list[Text] = []
        for run in self.runs:
            table = StatusTable(run.plan.name, run.state)
            lines += [Text(), render_heading(table)]
            if not is_final:
                lines.append(self._render_progress_line(run, now, width))
            lines += render_table(table, max_rows, width, self._console.options.ascii_only)
        return join_lines(lines, width)

    def _render_progress_line(self, run: RunContext, now: float, width: int) -> Text:
        assert self._allocator
        details = []
        for name, (used, total) in self._allocator.get_usage().items():
            if used or name in ("cpu", "gpu"):
                details.append(f"{name} {_format_amount(name, used)}/{_format_amount(name, total)}")
        progress = _estimate_progress(run)
        if progress is None:
            return Text(COLUMN_GAP.join(details), "dim")
        session_progress = progress - self._initial_progress[run.plan.name]
        rate = session_progress / max(now - self._started_at, _FIRST_REFRESH_DELAY_S)
        return render_progress_bar(progress, rate, details, width, self._console.options.ascii_only)


class LiveTable(_TableDisplay):
    """The table on standard error in a terminal. If `verbose`, every result is printed above it."""

    def __init__(self, verbose: bool) -> None:
        super().__init__(verbose, Console(stderr=True, highlight=False))
        self._live = Live(
            console=self._console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )

    def on_start(self, runs: Sequence[RunContext], allocator: ResourceAllocator) -> None:
        """Print the heading lines of `runs`, and start redrawing below them."""
        super().on_start(runs, allocator)
        self._live.start()

    def on_finish(self) -> None:
        """Show the final frame, and restore the cursor."""
        super().on_finish()
        with suppress(OSError):
            self._live.stop()

    def write_line(self, line: str) -> None:
        """Print `line` above the table."""
        with suppress(OSError):
            self._console.print(Text(line), soft_wrap=True)

    def _show_frame(self, frame: Text) -> None:
        with suppress(OSError):  # If the terminal has closed, the run must still shut down cleanly.
            self._live.update(frame, refresh=True)


class NotebookTable(_TableDisplay):
    """The table as one Jupyter output that is updated. If `verbose`, every result is printed."""

    def __init__(self, verbose: bool) -> None:
        console = Console(record=True, force_jupyter=False, width=120, height=100)
        super().__init__(verbose, console)
        self._display_handle: Any = None

    def _show_frame(self, frame: Text) -> None:
        from IPython.display import display

        self._console.file = io.StringIO()
        self._console.print(frame)
        html = self._console.export_html(inline_styles=True, code_format=_NOTEBOOK_HTML)
        mime_bundle = {"text/plain": frame.plain, "text/html": html}
        if self._display_handle:
            self._display_handle.update(mime_bundle, raw=True)
        else:
            self._display_handle = display(mime_bundle, raw=True, display_id=True)


def _format_amount(resource_name: str, amount: float) -> str:
    if resource_name == "memory":
        return f"{amount / 2**30:.1f}G"
    return f"{amount:g}"


def _estimate_progress(run: RunContext) -> float | None:
    return estimate_progress(run.state, RunLimits.from_plan(run.plan))
