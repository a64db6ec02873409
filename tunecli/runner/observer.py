"""The interface through which the status display, callbacks and the upload observe a run."""

import math
from collections.abc import Sequence
from typing import Protocol

from tunecli.engine.resources import ResourceAllocator
from tunecli.model.events import Event
from tunecli.model.plan import Plan
from tunecli.model.state import ExperimentState
from tunecli.spec.experiment import Experiment
from tunecli.store.writer import ExperimentWriter
from tunecli.worker.protocol import Job


class RunContext(Protocol):
    """What an observer may use of a run. It has no access to the engine or the executor."""

    experiment: Experiment
    plan: Plan
    job: Job
    #: The runner's thread modifies it, so another thread must replay the journal for a stable view.
    state: ExperimentState
    #: Available from `Observer.on_start` onwards.
    writer: ExperimentWriter

    @property
    def is_resumed(self) -> bool:
        """Whether the experiment directory existed before this runner started."""

    def add_note(self, text: str) -> None:
        """Queue the note `text` for the user. Safe on any thread."""


class Observer:
    """Receives a run's events on the runner's thread. Slow work belongs on another thread."""

    #: The wall time at which the runner should next call `on_tick`.
    next_tick_time = math.inf

    def on_start(self, runs: Sequence[RunContext], allocator: ResourceAllocator) -> None:
        """Start observing `runs`, whose journals are replayed. `allocator` has their resources."""

    def on_events(self, run: RunContext, batch: Sequence[Event]) -> None:
        """Handle `batch`, which is already in the journal of `run` and applied to `run.state`."""

    def on_note(self, text: str) -> None:
        """Show the note `text` to the user. Secrets are already redacted."""

    def on_tick(self, now: float) -> None:
        """Do periodic work at the wall time `now`, and set `next_tick_time`."""

    def on_finish(self) -> None:
        """Clean up after all trials have exited and the writers have closed, on an error too."""
