"""Starting the trials of experiments that compete for one resource pool."""

from tunecli.engine.engine import Engine


def start_trials_fairly(engines: list[Engine], now: float) -> None:
    """Start as many trials of `engines` as possible at the time `now`.

    The engine with the fewest running trials goes first, then the one that has waited longest.
    """
    queue = sorted(engines, key=_get_priority)
    while queue:
        engine = min(queue, key=_get_priority)
        if engine.start_next_trial(now):
            continue
        index = queue.index(engine)
        if engine.is_blocked_on_resources:
            # Prevents starvation: small trials of later engines would use each CPU as it is freed.
            del queue[index:]
        else:
            del queue[index]


def _get_priority(engine: Engine) -> tuple[int, float]:
    return len(engine.attempts), engine.last_start_time
