"""Keeping one attempt's messages in order while some of them wait for a transfer."""

import threading
from collections import deque
from collections.abc import Callable


class SerialExecutor:
    """Runs tasks in order, on a thread that exists only while some are queued.

    Args:
        on_error: Called on that thread with each exception that a task raises.
    """

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._lock = threading.Lock()
        self._tasks: deque[Callable[[], None]] = deque()

    def submit(self, task: Callable[[], None]) -> None:
        """Queue `task`."""
        with self._lock:
            self._tasks.append(task)
            if len(self._tasks) == 1:
                threading.Thread(target=self._run_tasks, daemon=True).start()

    def run_or_submit(self, task: Callable[[], None]) -> None:
        """Run `task` on the caller's thread if no other is queued, or else queue it."""
        if self._tasks:
            self.submit(task)
        else:
            task()

    def _run_tasks(self) -> None:
        while True:
            try:
                self._tasks[0]()
            except Exception as error:
                self._on_error(error)
            with self._lock:
                self._tasks.popleft()
                if not self._tasks:
                    return
