"""Detects RL episode statistics that an iteration reported without measuring them."""

import math
import re
from typing import Any

from tunecli.model.keys import normalize_key
from tunecli.model.objectives import get_number

_EPISODE_STATISTIC = re.compile(
    r"(?P<prefix>(.*/)?)(episode_(reward|return|len)_(mean|min|max)|custom_metrics/.+)"
)


def is_unmeasured(result: dict[str, Any], key: str) -> bool:
    """Return whether `key` is an episode statistic and no episode ended in `result`'s iteration.

    Such a statistic covers a window of episodes, so its value repeats the previous iteration's,
    or is NaN if the window is empty.
    """
    match = _EPISODE_STATISTIC.fullmatch(normalize_key(key))
    return match is not None and get_number(result, match["prefix"] + "episodes_this_iter") == 0


def is_placeholder(result: dict[str, Any], key: str) -> bool:
    """Return whether `key` is NaN in `result` only because no episode has ended yet."""
    value = get_number(result, key)
    return value is not None and math.isnan(value) and is_unmeasured(result, key)
