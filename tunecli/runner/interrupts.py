"""Records SIGINT, SIGTERM and SIGHUP for the runner's loop to handle."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from tunecli.executors.wakeup_pipe import WakeupPipe

#: `timeout` and some launchers deliver one signal twice, to the process and to its group. A signal
#: within this many seconds of the previous one is ignored.
_SIGNAL_DEBOUNCE_S = 0.02


class SignalHandler:
    """A context manager that appends signals to `signals` and notifies `wakeup_pipe`.

    It restores the previous handlers on exit. On any thread but the main one it does nothing.
    """

    def __init__(self, wakeup_pipe: WakeupPipe) -> None:
        self.signals: list[int] = []
        self._wakeup_pipe = wakeup_pipe
        self._last_signal_time = 0.0
        self._previous_handlers: dict[int, Any] = {}
        self._previous_wakeup_fd = -1

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        signal_numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` ignores it.
            signal_numbers.append(signal.SIGHUP)
        for number in signal_numbers:
            self._previous_handlers[number] = signal.signal(number, self._record_signal)
        # The kernel may deliver a signal to any thread, but Python runs the handler only on the
        # main thread, which may be blocked waiting for messages.
        self._previous_wakeup_fd = signal.set_wakeup_fd(
            self._wakeup_pipe.write_fd, warn_on_full_buffer=False
        )
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous_handlers:
            signal.set_wakeup_fd(self._previous_wakeup_fd)
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _record_signal(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        is_duplicate = now - self._last_signal_time <= _SIGNAL_DEBOUNCE_S
        if self.signals and (is_duplicate or number == signal.SIGHUP):
            return
        self.signals.append(number)
        self._last_signal_time = now
        # The loop may have consumed the wakeup byte and read `signals` before this handler ran.
        self._wakeup_pipe.notify()
