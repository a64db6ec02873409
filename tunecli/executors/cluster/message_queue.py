"""The queue from the threads that receive the nodes' messages to the runner's thread."""

import select
import threading

from tunecli.executors.base import JobMessage
from tunecli.executors.wakeup_pipe import WakeupPipe

#: With this many unread messages, the receiving threads block, and eventually the trials do.
_MAX_MESSAGE_COUNT = 10_000


class MessageQueue:
    """A queue with many producers, whose one consumer can be woken through `wakeup_pipe`."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._messages: list[JobMessage] = []
        self._error: Exception | None = None
        self._is_bounded = True
        self.wakeup_pipe = WakeupPipe()
        self._poller = select.poll()
        self._poller.register(self.wakeup_pipe, select.POLLIN)

    def put_messages(self, messages: list[JobMessage]) -> None:
        """Queue `messages`, which are delivered together. It never blocks."""
        with self._condition:
            if messages and not self._error:
                if not self._messages:
                    self.wakeup_pipe.notify()
                self._messages += messages

    def wait_for_capacity(self) -> None:
        """Block while the queue is bounded and full."""
        with self._condition:
            self._condition.wait_for(
                lambda: len(self._messages) < _MAX_MESSAGE_COUNT or not self._is_bounded
            )

    def set_bounded(self, is_bounded: bool) -> None:
        """The consumer must clear `is_bounded` before it waits for a producer in any other way."""
        with self._condition:
            self._is_bounded = is_bounded
            self._condition.notify_all()

    def set_error(self, error: Exception) -> None:
        """Stop the run: `get_messages` raises `error` once the earlier messages are read."""
        self._error = self._error or error
        self.wakeup_pipe.notify()

    def get_messages(self, timeout_s: float | None) -> list[JobMessage]:
        """Return all messages once there is one, the pipe is notified, or `timeout_s` passes."""
        timeout_ms = None
        if self._error:
            timeout_ms = 0.0
        elif timeout_s is not None:
            timeout_ms = timeout_s * 1000
        if self._poller.poll(timeout_ms):
            self.wakeup_pipe.clear()
        with self._condition:
            messages = self._messages
            self._messages = []
            if self._error and not messages:
                raise self._error
            self._condition.notify_all()
        return messages

    def close(self) -> None:
        """Close `wakeup_pipe`."""
        with self._condition:
            self.wakeup_pipe.close()
