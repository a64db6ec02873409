"""The runner's side of callbacks: starts their threads and publishes the journal's length."""

import math
import os
import shlex
import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

from tunecli.engine.resources import ResourceAllocator
from tunecli.model import events, file_names
from tunecli.runner.callbacks.catalog import build_callbacks
from tunecli.runner.callbacks.consumer import JournalConsumerThread
from tunecli.runner.callbacks.hooks import HookDispatcher
from tunecli.runner.callbacks.tracker import Tracker
from tunecli.runner.observer import Observer, RunContext

#: Holds each user callback's journal offset and pickled state.
_STATE_FILE = ".callbacks/places.pkl"
#: Exists until every callback has received every event.
_UNDELIVERED_FLAG_FILE = ".callbacks/behind"
#: How long an interrupted run waits for its callbacks.
_INTERRUPTED_TIMEOUT_S = 3.0
#: A finished run shows a note about a callback that has lagged for longer than this.
_LAG_NOTE_THRESHOLD_S = 1.5

#: One lock for each runner. A runner is identified by its allocator, which its runs share.
_hook_locks: WeakKeyDictionary[ResourceAllocator, threading.Lock] = WeakKeyDictionary()


def has_undelivered_events(experiment_directory: str) -> bool:
    """Return whether a callback of the run in `experiment_directory` may have missed events."""
    return os.path.exists(os.path.join(experiment_directory, _UNDELIVERED_FLAG_FILE))


class CallbackObserver(Observer):
    """Runs one thread for each tracker of `run`, and one for all its user callbacks."""

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self._callbacks = build_callbacks(run.experiment)
        self._threads: list[JournalConsumerThread] = []

    def on_start(self, runs: Sequence[RunContext], allocator: ResourceAllocator) -> None:
        run = self._run
        flag_path = Path(run.writer.path, _UNDELIVERED_FLAG_FILE)
        flag_path.parent.mkdir(exist_ok=True)
        flag_path.touch()
        user_callbacks = []
        for callback in self._callbacks:
            if isinstance(callback, Tracker):
                create_consumer = partial(callback.create_consumer, run)
                thread = JournalConsumerThread(
                    callback.name, run, create_consumer, callback.is_transient_error
                )
                self._threads.append(thread)
            else:
                user_callbacks.append(callback)
        if user_callbacks:
            create_dispatcher = partial(
                HookDispatcher,
                run,
                user_callbacks,
                hook_lock=_hook_locks.setdefault(allocator, threading.Lock()),
                state_path=os.path.join(run.writer.path, _STATE_FILE),
                journal_length=self._get_journal_length(),
            )
            names = dict.fromkeys(type(callback).__name__ for callback in user_callbacks)
            self._threads.append(JournalConsumerThread(", ".join(names), run, create_dispatcher))

    def on_events(self, run: RunContext, batch: Sequence[events.Event]) -> None:
        # Publish these events only after the trial files have them: a callback may read the files.
        self.next_tick_time = run.writer.flush_deadline or 0.0
        last_event = batch[-1]
        if not (isinstance(last_event, events.Closed) and last_event.finished):
            return
        for thread in self._threads:
            behind_since = thread.behind_since  # Read once, since the thread may reset it.
            if thread.permanent_error or behind_since is None:
                continue
            if last_event.time - behind_since > _LAG_NOTE_THRESHOLD_S:
                run.add_note(f"the trials are done; waiting for {thread.name} to catch up")

    def on_tick(self, now: float) -> None:
        self.next_tick_time = math.inf
        journal_length = self._get_journal_length()
        for thread in self._threads:
            thread.set_journal_length(journal_length)

    def on_finish(self) -> None:
        if not self._threads:
            return
        run = self._run
        if run.writer.guard.is_lost():
            for thread in self._threads:
                thread.request_stop()
            return
        deadline = time.monotonic() + _INTERRUPTED_TIMEOUT_S
        incomplete_threads = list(self._threads)
        try:
            for thread in self._threads:
                thread.set_journal_length(self._get_journal_length(), is_final=True)
            for thread in self._threads:
                timeout_s = None if run.state.finished else deadline - time.monotonic()
                if thread.wait_until_complete(timeout_s):
                    incomplete_threads.remove(thread)
        finally:
            for thread in incomplete_threads:
                thread.request_stop()
                run.add_note(self._describe_undelivered_events(thread))
        if not incomplete_threads:
            Path(run.writer.path, _UNDELIVERED_FLAG_FILE).unlink(missing_ok=True)

    def _describe_undelivered_events(self, thread: JournalConsumerThread) -> str:
        command = f"tunecli resume {shlex.quote(self._run.writer.path)}"
        if thread.permanent_error:
            return (
                f"{thread.name} did not receive all results. Fix the cause of its error, "
                f"then send them with: {command}"
            )
        return f"{thread.name} is behind, and will catch up with: {command}"

    def _get_journal_length(self) -> int:
        return os.path.getsize(os.path.join(self._run.writer.path, file_names.JOURNAL))
