"""Converting what a trainable reports to a result: Ray's automatic fields, and JSON types."""

import math
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.trainable.context import TrialContext

#: `int` is excluded because its range must be checked.
_UNCHECKED_SCALAR_TYPES = frozenset({str, float, bool, type(None)})
_COLLECTION_TYPES = (list, tuple, set, frozenset, range)
#: Methods that convert an array, tensor, date, path or integer-like object to a simpler type.
_CONVERSION_METHODS = ("tolist", "numpy", "isoformat", "__fspath__", "__index__")
#: Automatic fields that overwrite a metric of the same name, which is kept as `reported_NAME`.
_RESERVED_KEYS = frozenset({"date", "timestamp", "time_total_s", "trial_id", "pid", "hostname"})
#: For each total, the key of its increment per iteration.
_INCREMENT_KEYS = {"timesteps_total": "timesteps_this_iter", "episodes_total": "episodes_this_iter"}
_HOSTNAME = os.uname().nodename
_MAX_INTEGER = int(sys.float_info.max)


class ResultCounters:
    """Counts the iterations, time and totals of the trial that `context` describes.

    A reported `training_iteration`, `time_this_iter_s` or total overrides the counted value.
    """

    def __init__(self, context: TrialContext) -> None:
        self._identity_fields = {
            "trial_id": context.trial_id,
            "pid": os.getpid(),
            "hostname": _HOSTNAME,
            "node_ip": context.node_ip,
        }
        self.restore_from_result({})

    def restore_from_result(self, result: dict[str, Any]) -> None:
        """Continue counting from `result`, and reset the `*_since_restore` counters."""
        self.iteration: int = result.get("training_iteration", 0)
        self._time_total_s = result.get("time_total_s", 0.0)
        self._totals: dict[str, float] = {}
        for total_key in _INCREMENT_KEYS:
            if result.get(total_key) is not None:
                self._totals[total_key] = result[total_key]
        self._iterations_since_restore = 0
        self._timesteps_since_restore: float = 0
        self._time_since_restore_s = 0.0

    def add_automatic_fields(self, metrics: Mapping[str, Any], duration_s: float) -> dict[str, Any]:
        """Count an iteration of `duration_s`. Return a copy of `metrics` with the automatic fields.

        Raises:
            TuneError: A counter in `metrics` is not a finite number.
        """
        result = dict(metrics)
        # With `iterations_since_restore`, the fields came from a nested `Trainable.train` call.
        if not _RESERVED_KEYS.isdisjoint(result) and "iterations_since_restore" not in result:
            for key in sorted(_RESERVED_KEYS.intersection(result)):
                result[f"reported_{key}"] = metrics[key]
        iteration = _get_counter(result, "training_iteration", self.iteration + 1)
        if iteration % 1:
            raise TuneError(
                f"the result's 'training_iteration' must be an integer, not {iteration!r}"
            )
        self.iteration = int(iteration)
        duration_s = _get_counter(result, "time_this_iter_s", duration_s)
        self._time_total_s += duration_s
        self._time_since_restore_s += duration_s
        self._iterations_since_restore += 1
        for total_key, increment_key in _INCREMENT_KEYS.items():
            if increment_key in result or total_key in result or total_key in self._totals:
                self._update_total(result, total_key, increment_key)
        result["done"] = bool(result.get("done", False))
        result["training_iteration"] = self.iteration
        result["time_this_iter_s"] = duration_s
        result["time_total_s"] = self._time_total_s
        result["time_since_restore"] = self._time_since_restore_s
        result["iterations_since_restore"] = self._iterations_since_restore
        if self._timesteps_since_restore:
            result["timesteps_since_restore"] = self._timesteps_since_restore
        timestamp = int(time.time())
        result["date"] = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(timestamp))
        result["timestamp"] = timestamp
        result.update(self._identity_fields)
        return result

    def _update_total(self, result: dict[str, Any], total_key: str, increment_key: str) -> None:
        previous_total = self._totals.get(total_key, 0)
        increment = _get_counter(result, increment_key, 0)
        total = _get_counter(result, total_key, previous_total + increment)
        self._totals[total_key] = total
        result[total_key] = total
        if total_key == "timesteps_total":
            self._timesteps_since_restore += total - previous_total


def _get_counter(result: dict[str, Any], key: str, default: float) -> Any:
    value = result.get(key)
    if value is None:
        return default
    value = to_result_value(value, key)
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise TuneError(f"the result's {key!r} must be a finite number, not {value!r}")
    return value


def to_metrics(value: object, source: str) -> Mapping[str, Any]:
    """Return `value` as a mapping of metrics. A bare number is the metric `_metric`, as in Ray.

    `source`, such as "the function returned", starts the TuneError for any other type.
    """
    if isinstance(value, Mapping):
        return value
    if hasattr(value, "__float__"):
        return {"_metric": value}
    raise TuneError(f"{source} {type(value).__name__}, but a result must be a dict or a number")


def to_result_value(value: Any, path: Any = "") -> Any:
    """Return `value` in JSON types. Arrays and tensors become numbers or lists.

    Raises:
        TuneError: A value cannot be converted. The message names its key, starting from `path`.
    """
    if type(value) in _UNCHECKED_SCALAR_TYPES:
        return value
    if type(value) is int:
        if -_MAX_INTEGER <= value <= _MAX_INTEGER:
            return value
        raise TuneError(f"the result's {path!r} is an integer too large for a float")
    if isinstance(value, Mapping):
        return _convert_mapping(value, path)
    if isinstance(value, _COLLECTION_TYPES) or hasattr(value, "popleft"):
        if _UNCHECKED_SCALAR_TYPES.issuperset(map(type, value)):
            return list(value)
        return [to_result_value(item, path) for item in value]
    if not isinstance(value, type):
        for method in _CONVERSION_METHODS:
            if hasattr(value, method):
                converted = getattr(value, method)()
                if type(converted) is not type(value):
                    return to_result_value(converted, path)
        if isinstance(value, str):
            return str.__str__(value)
        if hasattr(value, "__float__"):
            return float(value)
    raise TuneError(
        f"the result's {path!r} is a {type(value).__name__}, which cannot be written as JSON. "
        "Report numbers, text, arrays, lists and dicts; save anything else in get_trial_dir()"
    )


def _convert_mapping(mapping: Mapping[Any, Any], path: Any) -> dict[str, Any]:
    converted = {}
    for key, item in mapping.items():
        # This runs for every field of every result, so scalars are checked without a call.
        item_type = type(item)
        is_scalar = item_type in _UNCHECKED_SCALAR_TYPES or (
            item_type is int and item.bit_length() < 64
        )
        if not is_scalar:
            item_path = f"{path}/{key}" if path else key
            item = to_result_value(item, item_path)
        if type(key) is not str:
            key = str(key)
        converted[key] = item
    return converted
