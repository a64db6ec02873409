"""A thread that passes the journal's events to a consumer.

The journal file serves as the queue, so a backlog takes no memory.
"""

import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import BinaryIO

from tunecli.model import file_names
from tunecli.model.events import Event
from tunecli.model.state import ExperimentState
from tunecli.runner.observer import RunContext
from tunecli.store import journal

logger = logging.getLogger(__name__)

_MAX_BATCH_BYTES = 1 << 20
_INITIAL_RETRY_DELAY_S = 2.0
_MAX_RETRY_DELAY_S = 120.0
_MAX_ERROR_MESSAGE_LENGTH = 500


class EventConsumer(ABC):
    """Receives the journal of `run` from its first event, and skips what it handled before."""

    #: How long events may accumulate, so that batches are larger.
    batch_delay_s = 0.0

    def __init__(self, run: RunContext) -> None:
        self.run = run
        #: The state up to and including the current event. `run.state` may be further ahead.
        self.state = ExperimentState(run.plan.objectives)

    @abstractmethod
    def handle_event(self, event: Event, offset: int) -> None:
        """Handle `event`, whose line in the journal ends at the byte `offset`."""

    @abstractmethod
    def flush(self) -> None:
        """Complete the current batch of events."""

    @abstractmethod
    def close(self) -> None:
        """Clean up after the last event that this runner writes."""


class JournalConsumerThread:
    """Passes the journal of `run` to the consumer that `create_consumer` returns, on a thread.

    If the consumer raises, a new one is created after a delay, and receives all events again.
    An error for which `is_transient_error` is false is retried once, immediately, because a new
    consumer may recover (from a deleted MLflow run, for example). The second one ends the thread.
    `name` identifies the consumer in notes.
    """

    def __init__(
        self,
        name: str,
        run: RunContext,
        create_consumer: Callable[[], EventConsumer],
        is_transient_error: Callable[[Exception], bool] = lambda error: True,
    ) -> None:
        self.name = name
        #: The error that ended the thread, if further retries cannot succeed.
        self.permanent_error: str | None = None
        #: The wall time since which events have been waiting, or None if there are none.
        self.behind_since: float | None = time.time()
        self._run = run
        self._create_consumer = create_consumer
        self._is_transient_error = is_transient_error
        self._has_retried_permanent_error = False
        self._journal_length = 0
        self._is_complete = False
        self._is_stop_requested = False
        self._length_changed = threading.Event()
        self._length_finalised = threading.Event()
        self._thread_exited = threading.Event()
        threading.Thread(target=self._run_thread, name=name, daemon=True).start()

    def set_journal_length(self, length: int, is_final: bool = False) -> None:
        """Let the thread read the first `length` bytes. With `is_final`, no more will follow."""
        self._journal_length = length
        self.behind_since = self.behind_since or time.time()
        if is_final:
            self._length_finalised.set()
        self._length_changed.set()

    def wait_until_complete(self, timeout_s: float | None) -> bool:
        """Wait up to `timeout_s` for the thread. Return whether it delivered every event."""
        self._thread_exited.wait(timeout_s)
        return self._is_complete

    def request_stop(self) -> None:
        """Stop delivering events after the current one, without closing the consumer."""
        self._is_stop_requested = True

    def _run_thread(self) -> None:
        try:
            self._consume_with_retries()
        finally:
            self._thread_exited.set()

    def _consume_with_retries(self) -> None:
        delay_s = _INITIAL_RETRY_DELAY_S
        while not (self._is_complete or self._is_stop_requested or self._is_directory_lost()):
            is_last_try = self._length_finalised.is_set()
            try:
                self._consume_journal(self._create_consumer())
            except Exception as error:
                reason = format_error(self._run, error)
                logger.debug("the consumer %s raised %s", self.name, reason)
                if not self._is_transient_error(error):
                    if self._has_retried_permanent_error:
                        self.permanent_error = reason
                        self._run.add_note(f"{self.name} failed and will not be retried. {reason}")
                        return
                    self._has_retried_permanent_error = True
                    continue
                if is_last_try or delay_s == _INITIAL_RETRY_DELAY_S:
                    self._run.add_note(f"{self.name} failed, which loses no result. {reason}")
                if is_last_try:
                    return
                self._length_finalised.wait(delay_s)
                delay_s = min(2 * delay_s, _MAX_RETRY_DELAY_S)

    def _consume_journal(self, consumer: EventConsumer) -> None:
        with open(os.path.join(self._run.writer.path, file_names.JOURNAL), "rb") as file:
            while not self._is_stop_requested:
                if self._is_directory_lost():
                    self.request_stop()
                    return
                self._length_changed.clear()
                # Read before the length: the runner sets the final length first, then this flag.
                is_length_final = self._length_finalised.is_set()
                if self._consume_batch(file, consumer):
                    continue
                if is_length_final:
                    consumer.close()
                    self._is_complete = True
                    return
                self.behind_since = None
                if file.tell():
                    self._has_retried_permanent_error = False
                self._length_changed.wait()
                self._length_finalised.wait(consumer.batch_delay_s)

    def _consume_batch(self, file: BinaryIO, consumer: EventConsumer) -> bool:
        """Pass the next events in `file` to `consumer`. Return whether there were any."""
        start_offset = file.tell()
        end_offset = min(self._journal_length, start_offset + _MAX_BATCH_BYTES)
        offset = start_offset
        while offset < end_offset and not self._is_stop_requested:
            line = file.readline()
            if not line.endswith(b"\n"):
                break
            offset += len(line)
            event = journal.decode_event(line, self._run.writer.pickle_store.load_object)
            consumer.state.apply_event(event)
            consumer.handle_event(event, offset)
        if offset == start_offset:
            return False
        if not self._is_directory_lost():
            consumer.flush()
        return True

    def _is_directory_lost(self) -> bool:
        return self._run.writer.guard.is_lost()


def format_error(run: RunContext, error: Exception) -> str:
    """Return the type and truncated message of `error`, with the secrets of `run` redacted."""
    message = run.job.redact_text(str(error))
    return f"{type(error).__name__}: {message[:_MAX_ERROR_MESSAGE_LENGTH]}"
