"""The table of `tunecli status`."""

import shlex
import time
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from tunecli.display.progress_bar import RunLimits, estimate_progress, render_progress_bar
from tunecli.display.rendering import join_lines, render_heading, render_table
from tunecli.display.status_table import StatusTable
from tunecli.model.serialization import escape_control_characters
from tunecli.store.reader import ExperimentSnapshot
from tunecli.store.slurm_jobs import SlurmJob, read_slurm_jobs

#: The limit when standard output is not a terminal.
_MAX_PIPED_ROWS = 100


def print_status(snapshot: ExperimentSnapshot) -> None:
    """Print the table of `snapshot` once."""
    console = Console(highlight=False)
    console.print(_render_frame(snapshot, console), soft_wrap=True)


def watch_status(snapshot: ExperimentSnapshot, refreshes: Iterable[None]) -> None:
    """Redraw the table of `snapshot` each time that `refreshes` yields."""
    from rich.live import Live

    with Live(console=Console(highlight=False), auto_refresh=False) as live:
        for _ in refreshes:
            live.update(_render_frame(snapshot, live.console), refresh=True)


def _render_frame(snapshot: ExperimentSnapshot, console: Console) -> Text:
    table = StatusTable(snapshot.manifest.name, snapshot.state, snapshot.is_live)
    job_lines = []
    if snapshot.is_live:
        job_lines = _render_slurm_jobs(read_slurm_jobs(snapshot.path))
    max_rows = _MAX_PIPED_ROWS
    if console.is_terminal:
        max_rows = max(5, console.height - 7 - len(job_lines))
    lines = render_table(table, max_rows, console.width, console.options.ascii_only)
    lines = [render_heading(table), *_render_progress(snapshot, console), *lines, *job_lines]
    frame = join_lines(lines, console.width)
    if not (snapshot.is_live or snapshot.state.finished):
        path = shlex.quote(escape_control_characters(snapshot.path))
        frame.append(f"\nThe experiment is not running. Continue it with: tunecli resume {path}")
    return frame


def _render_progress(snapshot: ExperimentSnapshot, console: Console) -> list[Text]:
    """Return the line with the progress bar, if the run is live and has a known length."""
    state = snapshot.state
    progress = estimate_progress(state, RunLimits.from_recorded_spec(snapshot.manifest.spec))
    if not snapshot.is_live or progress is None:
        return []
    elapsed_s = state.get_elapsed_s(time.time())
    rate = progress / elapsed_s if elapsed_s else 0.0
    return [render_progress_bar(progress, rate, [], console.width, console.options.ascii_only)]


def _render_slurm_jobs(jobs: list[SlurmJob]) -> list[Text]:
    """Return a line with the counts of `jobs`, and a line for each state with its jobs."""
    if not jobs:
        return []
    counts = []
    state_lines = []
    for state in sorted({job.state for job in jobs}, reverse=True):
        labels = [f"{job.id} {job.detail}".strip() for job in jobs if job.state == state]
        counts.append(f"{len(labels)} {state.lower()}")
        state_lines.append(f"  {state.lower()}: {', '.join(labels)}")
    lines = [f"SLURM jobs: {', '.join(counts)}", *state_lines]
    return [Text(escape_control_characters(line)) for line in lines]
