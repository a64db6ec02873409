"""Runs a searcher on a background thread, so that a slow `suggest` does not block the runner."""

import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from tunecli.model.events import Opened, Reported, TrialEvent
from tunecli.searchers.base import NoPoint, Searcher, Suggestion


class BackgroundSearcher(Searcher):
    """Forwards calls, in order, to `searcher` on a background thread.

    `suggest` returns `NoPoint.COMPUTING` until the thread has a suggestion. The thread then calls
    `wake_up`. An exception of `searcher` is raised by the next `suggest`.
    """

    def __init__(self, searcher: Searcher, wake_up: Callable[[], None]) -> None:
        self.searcher = searcher
        self._wake_up = wake_up
        self._planned_count = searcher.planned()
        #: None ends the thread.
        self._pending_calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._suggestion: Suggestion | None = None
        self._error: BaseException | None = None
        #: The number of non-result events. A cached `NoPoint` is invalid once this changes.
        self._event_count = 0
        self._event_count_at_request = 0
        threading.Thread(target=self._run_calls, name="searcher", daemon=True).start()

    def planned(self) -> int | None:
        return self._planned_count

    def on_opened(self, event: Opened) -> None:
        self._pending_calls.put(partial(self.searcher.on_opened, event))

    def observe(self, event: TrialEvent) -> None:
        if not isinstance(event, Reported):
            self._event_count += 1
        self._pending_calls.put(partial(self.searcher.observe, event))

    def suggest(self) -> Suggestion:
        suggestion = self._suggestion
        if self._error:
            raise self._error
        if isinstance(suggestion, NoPoint):
            if suggestion is NoPoint.COMPUTING or self._event_count == self._event_count_at_request:
                return suggestion
        elif suggestion is not None:
            self._suggestion = None
            return suggestion
        self._suggestion = NoPoint.COMPUTING
        self._event_count_at_request = self._event_count
        self._pending_calls.put(self._compute_suggestion)
        return NoPoint.COMPUTING

    def close(self) -> None:
        """End the thread after the pending calls, without waiting for it."""
        self._pending_calls.put(None)

    def _compute_suggestion(self) -> None:
        suggestion = self.searcher.suggest()
        if not isinstance(suggestion, Suggestion):
            raise TypeError(
                f"suggest must return a Point, a Revisit or a NoPoint, not {suggestion!r}"
            )
        self._suggestion = suggestion
        self._wake_up()

    def _run_calls(self) -> None:
        try:
            for call in iter(self._pending_calls.get, None):
                call()
        except BaseException as error:
            self._error = error
            self._wake_up()
