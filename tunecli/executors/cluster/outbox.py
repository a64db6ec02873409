"""The messages that wait on a node until the runner fetches them."""

import threading
from typing import Any

from tunecli.executors.cluster.transfer import MAX_BATCH_BYTES, FileChunk, FileMessage
from tunecli.model.events import Reported

#: A Ray call costs about 1 ms, so non-blocking messages are batched for up to this many seconds.
_BATCH_DELAY_S = 0.02
_MAX_MESSAGE_COUNT = 10_000
#: The listener id of the messages that concern no single attempt.
NODE_LISTENER_ID = 0

#: Messages, each with the id of its listener on the runner.
MessageBatch = list[tuple[int, Any]]


class Outbox:
    """A bounded queue with many producers and one consumer, which takes batches."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._messages: MessageBatch = []
        self._file_bytes = 0
        self._is_urgent = False
        self._is_closed = False
        self._error: BaseException | None = None

    def put_message(self, listener_id: int, message: object) -> None:
        """Queue `message`, blocking while the queue is full. Only file data waits for file data."""
        with self._condition:
            self._condition.wait_for(lambda: self._is_closed or self._has_capacity(message))
            if self._is_closed:
                return
            self._messages.append((listener_id, message))
            if isinstance(message, FileChunk):
                self._file_bytes += len(message.data)
            if self._file_bytes >= MAX_BATCH_BYTES or not _can_be_delayed(message):
                self._is_urgent = True
            if self._is_urgent or len(self._messages) == 1:
                self._condition.notify_all()

    def take_batch(self) -> MessageBatch:
        """Wait for messages. Once it is closed and empty, return none or raise `close`'s error."""
        with self._condition:
            self._condition.wait_for(lambda: self._messages or self._is_closed)
            self._condition.wait_for(lambda: self._is_urgent or self._is_closed, _BATCH_DELAY_S)
            if self._error and not self._messages:
                raise self._error
            batch = self._messages
            self._messages = []
            self._file_bytes = 0
            self._is_urgent = False
            self._condition.notify_all()
            return batch

    def close(self, error: BaseException | None = None) -> None:
        """Drop all later messages. `error` is the failure that ends the actor, if one does."""
        with self._condition:
            if not self._is_closed:
                self._is_closed = True
                self._error = error
            self._condition.notify_all()

    def _has_capacity(self, message: object) -> bool:
        if isinstance(message, FileChunk) and self._file_bytes >= MAX_BATCH_BYTES:
            return False
        return len(self._messages) < _MAX_MESSAGE_COUNT


def _can_be_delayed(message: object) -> bool:
    if isinstance(message, Reported):
        return not message.waiting
    return isinstance(message, FileMessage)
