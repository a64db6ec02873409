"""A run's progress as plain lines on standard error."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from tunecli.display.status_table import StatusTable, format_assignments, format_duration
from tunecli.engine.resources import ResourceAllocator
from tunecli.model import events, file_names, json_lines
from tunecli.model.serialization import (
    escape_control_characters,
    escape_multiline_text,
    format_value,
)
from tunecli.model.trial import Trial
from tunecli.runner.observer import Observer, RunContext

#: After this many trials or failures, only the counts are printed.
_MAX_ANNOUNCEMENTS = 200
_HEARTBEAT_INTERVAL_S = 30.0


def shorten_path(path: str) -> str:
    """Return `path` relative to the working directory if it is inside it, else unchanged."""
    relative_path = os.path.relpath(path)
    if relative_path.startswith(os.pardir):
        return path
    return relative_path


class QuietDisplay(Observer):
    """The display of `--quiet`: notes, and each failure as it happens."""

    def __init__(self) -> None:
        self.runs: Sequence[RunContext] = ()
        self._failure_count = 0

    def on_start(self, runs: Sequence[RunContext], allocator: ResourceAllocator) -> None:
        """Store `runs`."""
        self.runs = runs

    def on_events(self, run: RunContext, batch: Sequence[events.Event]) -> None:
        """Print the failures in `batch`."""
        for event in batch:
            if type(event) is events.Failed:
                self._print_failure(run, event)

    def on_note(self, text: str) -> None:
        """Print `text` as a note."""
        self.write_line(escape_multiline_text(f"note: {text}"))

    def write_line(self, line: str) -> None:
        """Print `line`, whose control characters the caller has escaped."""
        with suppress(OSError):  # A closed standard error must not end the run.
            print(line, file=sys.stderr, flush=True)

    def format_trial_label(self, run: RunContext, trial: Trial) -> str:
        """Return a label such as `trial 00003 (lr=0.1)`, naming `run` if there are several."""
        label = f"trial {trial.id}"
        if len(self.runs) > 1:
            label = f"{format_value(run.plan.name)} {label}"
        assignments = format_assignments(trial)
        if assignments:
            label += f" ({assignments})"
        return label

    def _print_failure(self, run: RunContext, event: events.Failed) -> None:
        self._failure_count += 1
        if self._failure_count == _MAX_ANNOUNCEMENTS + 1:
            self.on_note(f"after {_MAX_ANNOUNCEMENTS} failures, further ones are only counted")
        if self._failure_count > _MAX_ANNOUNCEMENTS:
            return
        trial = run.state.trials[event.trial]
        label = self.format_trial_label(run, trial)
        outcome = "failed" if event.final else "failed, and will be retried"
        self.write_line(f"{label} {outcome}: {escape_control_characters(event.reason)}")
        directory = shorten_path(run.writer.get_trial_directory(trial))
        hint = f"  see {directory}/{file_names.ERROR} and {run.job.log_files[1]}"
        self.write_line(escape_control_characters(hint))


class LineDisplay(QuietDisplay):
    """Also prints each finished trial, periodic counts and, if `verbose`, every result."""

    def __init__(self, verbose: bool) -> None:
        super().__init__()
        self.announces_trials = True
        self._verbose = verbose

    def on_start(self, runs: Sequence[RunContext], allocator: ResourceAllocator) -> None:
        """Print the name, size, seed and directory of each of `runs`."""
        super().on_start(runs, allocator)
        for run in runs:
            details = []
            trial_count = run.state.planned_trial_count
            if trial_count is not None:
                details.append(f"{trial_count:,} trial{'s' * (trial_count != 1)}")
            details += [f"seed {run.plan.seed}", f"in {shorten_path(run.writer.path)}"]
            verb = "resuming" if run.is_resumed else "running"
            line = f"{verb} {run.plan.name}: {', '.join(details)}"
            self.write_line(escape_control_characters(line))
        self.next_tick_time = time.time() + _HEARTBEAT_INTERVAL_S

    def on_events(self, run: RunContext, batch: Sequence[events.Event]) -> None:
        """Print the failures and finished trials in `batch`, and its results if verbose."""
        super().on_events(run, batch)
        for event in batch:
            if type(event) is events.Finished:
                if self._verbose or (self.announces_trials and event.trial < _MAX_ANNOUNCEMENTS):
                    self._print_finished_trial(run, run.state.trials[event.trial])
            elif self._verbose and type(event) is events.Reported:
                label = self.format_trial_label(run, run.state.trials[event.trial])
                result = json_lines.dumps(event.result).decode()
                self.write_line(f"{label}: {escape_control_characters(result)}")

    def on_tick(self, now: float) -> None:
        """Print each run's counts, and schedule the next tick relative to `now`."""
        for run in self.runs:
            table = StatusTable(run.plan.name, run.state)
            counts = f"{table.format_counts()}; {run.state.iteration_count:,} results"
            self.write_line(f"{table.name} after {table.format_elapsed()}: {counts}")
        self.next_tick_time = now + _HEARTBEAT_INTERVAL_S

    def _print_finished_trial(self, run: RunContext, trial: Trial) -> None:
        duration_s = trial.last_result.get("time_total_s", 0)
        details = [f"iteration {trial.iteration}", format_duration(duration_s)]
        for objective, value in zip(run.plan.objectives, trial.tracked_values, strict=False):
            if value is not None:
                details.append(f"{format_value(objective.metric)}={format_value(value)}")
        label = self.format_trial_label(run, trial)
        reason = escape_control_characters(trial.reason)
        self.write_line(f"{label} finished ({reason}): {', '.join(details)}")
