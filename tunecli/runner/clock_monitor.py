"""Detecting steps of the wall clock, and periods in which the runner did not run."""

import time

#: At most this much of the time between two checks counts against a trial's deadline. The
#: runner's loop never waits this long, so the rest is time in which it could not run.
_MAX_COUNTED_INTERVAL_S = 0.5
_MIN_CLOCK_STEP_S = 0.5


class ClockMonitor:
    """Compares the wall clock with the monotonic clock, which system sleep also stops."""

    def __init__(self) -> None:
        self._wall_time = time.time()
        self._monotonic_time = time.monotonic()

    def get_interval(self) -> float:
        """Return the seconds since the last `read_clock`."""
        return time.monotonic() - self._monotonic_time

    def read_clock(self) -> tuple[float, float, float]:
        """Return the wall time, and the clock step and stall in seconds since the last call."""
        wall_time = time.time()
        monotonic_time = time.monotonic()
        interval_s = monotonic_time - self._monotonic_time
        step_s = wall_time - self._wall_time - interval_s
        self._wall_time = wall_time
        self._monotonic_time = monotonic_time
        if abs(step_s) < _MIN_CLOCK_STEP_S:
            step_s = 0.0
        return wall_time, step_s, max(0.0, interval_s - _MAX_COUNTED_INTERVAL_S)
