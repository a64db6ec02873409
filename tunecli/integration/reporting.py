"""The library-independent part of the `TuneReportCheckpointCallback` classes."""

import os
import tempfile
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.trainable import calls, context, script_environment

#: One metric name, several, or a mapping from result keys to the library's metric names.
type MetricSelection = str | Sequence[str] | Mapping[str, str] | None
#: Saves the model at the path that it is given.
type ModelSaver = Callable[[str], object]


def select_metrics(logged: Mapping[str, Any], selection: MetricSelection) -> dict[str, Any]:
    """Return the entries of `logged` that `selection` names, or all of them if it is empty.

    A name that `logged` lacks causes a warning, since the library may log it only later.
    """
    if not selection:
        return dict(logged)
    if isinstance(selection, str):
        selection = [selection]
    if not isinstance(selection, Mapping):
        selection = {name: name for name in selection}
    metrics = {}
    for result_key, name in selection.items():
        if name in logged:
            metrics[result_key] = logged[name]
        else:
            warnings.warn(f"the metric {name!r} is not among {sorted(logged)}", stacklevel=2)
    return metrics


def parse_hook_names(on: str | Sequence[str], known_hooks: Collection[str]) -> list[str]:
    """Return `on` as a list, or raise TuneError if it has a name that is not in `known_hooks`."""
    names = [on] if isinstance(on, str) else list(on)
    for name in names:
        if name not in known_hooks:
            raise TuneError(f"on={name!r} is not one of: {', '.join(sorted(known_hooks))}")
    return names


def is_checkpoint_due(count: int, frequency: int) -> bool:
    """Return whether `count`, from 1, is a multiple of `frequency`. 0 disables checkpoints."""
    return frequency > 0 and count % frequency == 0


def can_report_checkpoints() -> bool:
    """Return False in a `command`, which keeps its own checkpoints."""
    return context.current is not None or not script_environment.get_inherited_context()


def report_metrics(metrics: Mapping[str, Any], filename: str, save: ModelSaver | None) -> bool:
    """Report `metrics`, with the checkpoint that `save`, unless it is None, writes as `filename`.

    Returns whether the trial has reached its full length. The caller then ends the library's
    training loop normally, so that the code after it runs with the weights of the last result.
    """
    if save is None or not can_report_checkpoints():
        calls.report(metrics)
    else:
        with tempfile.TemporaryDirectory() as directory:
            save(os.path.join(directory, filename))
            calls.report(metrics, checkpoint=directory)
    return is_trial_finishing()


def is_trial_finishing() -> bool:
    """Return whether this process runs a function whose trial has reached its full length."""
    return context.function_driver is not None and context.function_driver.is_finishing()


def save_final_checkpoint(filename: str, save: ModelSaver) -> None:
    """Add the checkpoint that `save` writes as `filename` to the result that was reported last."""
    if can_report_checkpoints():
        with calls.checkpoint_dir() as directory:
            save(os.path.join(directory, filename))
