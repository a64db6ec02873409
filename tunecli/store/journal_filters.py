"""Line filters for `replay_journal`. Matching a line's bytes is much faster than decoding it."""

import re
from collections.abc import Callable, Container, Iterator

_RESULT_PREFIX = b'{"event":"Reported","trial":'
_TRIAL_EVENT_PATTERN = re.compile(rb'\{"event":"\w+","trial":(\d+),')


def skip_results(lines: list[bytes]) -> Iterator[int]:
    """Yield the index of each of `lines` that is not a result, or is a result with a checkpoint."""
    for index, line in enumerate(lines):
        if not line.startswith(_RESULT_PREFIX) or b'"checkpoint":' in line:
            yield index


def skip_superseded_results(
    is_sufficient: Callable[[bytes], bool], lines: list[bytes]
) -> list[int]:
    """Return the indices of `lines`, without the results that a later one supersedes.

    A result for which `is_sufficient` is true supersedes its trial's earlier results. The replayed
    result counts and checkpoints are invalid, and so are the values of a restored trial until its
    next such result.
    """
    indices = []
    #: The lines' text up to the comma after the trial's index.
    superseded_prefixes = set()
    index_offset = len(_RESULT_PREFIX)
    for index in reversed(range(len(lines))):
        line = lines[index]
        if line.startswith(_RESULT_PREFIX):
            prefix = line[: line.find(b",", index_offset)]
            if prefix in superseded_prefixes:
                continue
            if is_sufficient(line):
                superseded_prefixes.add(prefix)
        indices.append(index)
    return indices[::-1]


def select_trials(trial_indices: Container[int], lines: list[bytes]) -> Iterator[int]:
    """Yield the index of each of `lines` that is an event of a trial in `trial_indices`."""
    for index, line in enumerate(lines):
        match = _TRIAL_EVENT_PATTERN.match(line)
        if match and int(match[1]) in trial_indices:
            yield index
