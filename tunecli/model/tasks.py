"""Tasks: the values of some config keys that are separate problems, each with its own scale."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from msgspec import Struct

from tunecli.model.keys import get_nested, normalize_key
from tunecli.model.objectives import Objective
from tunecli.model.serialization import format_value, to_json_value


class ScoreScale(Struct, frozen=True):
    """Maps one task's values of a metric to normalised scores: `worst` to 0 and `best` to 1."""

    worst: float
    best: float

    @classmethod
    def from_values(cls, values: Iterable[float | None], objective: Objective) -> Self:
        """Return the scale that spans the finite `values`, in the direction of `objective`."""
        numbers = [value for value in values if value is not None and math.isfinite(value)]
        if not numbers or min(numbers) == max(numbers):
            # Every run ties for the best. The span only has to be non-zero and correctly signed.
            best = numbers[0] if numbers else 0.0
            span = max(1.0, abs(best))
            return cls(best - span if objective.mode == "max" else best + span, best)
        if objective.mode == "max":
            return cls(min(numbers), max(numbers))
        return cls(max(numbers), min(numbers))

    def normalise_value(self, value: float | None) -> float | None:
        """Return the score of `value`, or None for None and NaN. An infinity scores 0 or 1."""
        if value is None or math.isnan(value):
            return None
        # Halving prevents an overflow in the difference of two very large values.
        span = self.best / 2 - self.worst / 2
        if span == 0:
            return 1.0
        score = (value / 2 - self.worst / 2) / span
        return min(1.0, max(0.0, score))


def get_task_values(config: Mapping[Any, Any], task_keys: Sequence[str]) -> dict[str, Any]:
    """Return the value in `config` of each of `task_keys`, or None where it has none."""
    return {key: get_nested(config, key) for key in task_keys}


def get_task_id(config: Mapping[Any, Any], task_keys: Sequence[str]) -> str:
    """Return text that is equal for all configs of one task, and empty without `task_keys`."""
    if not task_keys:
        return ""
    return encode_settings(get_task_values(config, task_keys))


def get_config_id(
    config_key: str | None, variant: str | None, varied: Mapping[str, Any], task_keys: Sequence[str]
) -> str:
    """Return text that is equal for the points that run one config on different tasks.

    It is the point's `config_key`, if it has one. Otherwise it encodes the point's `variant` and
    those of its `varied` values that are not among `task_keys`.
    """
    if config_key is not None:
        return config_key
    return f"{variant!r}:{encode_settings(remove_task_keys(varied, task_keys))}"


def encode_settings(settings: Mapping[str, Any]) -> str:
    """Return canonical JSON for `settings`, in which 1.0 is 1, since specs may write either."""
    values = {}
    for key, value in settings.items():
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        values[key] = to_json_value(value)
    return json.dumps(values, sort_keys=True)


def is_task_key(key: str, task_keys: Sequence[str]) -> bool:
    """Return whether the config path `key` is one of `task_keys`, or lies inside one."""
    path = normalize_key(key).removeprefix("config/") + "/"
    return any(path.startswith(normalize_key(task_key) + "/") for task_key in task_keys)


def remove_task_keys(settings: Mapping[str, Any], task_keys: Sequence[str]) -> dict[str, Any]:
    """Return `settings` without the keys for which `is_task_key` is true of `task_keys`."""
    return {key: value for key, value in settings.items() if not is_task_key(key, task_keys)}


def format_task_label(task_values: Mapping[str, Any]) -> str:
    """Return `task_values` as `env=CartPole-v1`, with commas between several keys."""
    return ", ".join(
        f"{format_value(key)}={format_value(value)}" for key, value in task_values.items()
    )
