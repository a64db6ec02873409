"""The API for a function trainable. It also works outside a trial, so the function runs alone."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tunecli.model import json_lines
from tunecli.model.errors import TuneError
from tunecli.trainable import context, script_environment
from tunecli.trainable.base import Trainable
from tunecli.trainable.checkpoint import Checkpoint
from tunecli.trainable.results import to_metrics, to_result_value

_SCRIPT_CHECKPOINT_MESSAGE = (
    "a command keeps its own checkpoints: save them in {checkpoint_dir} ($TUNE_CHECKPOINT_DIR), "
    "and resume from them with resume_args"
)


def report(
    _metric: Mapping[str, Any] | float | None = None, /, checkpoint: Any = None, **metrics: Any
) -> None:
    """Report the result of one iteration: `report(loss=0.3)` or `report({"loss": 0.3})`.

    Outside a trial, the result is printed as JSON.

    Args:
        _metric: A dict of metrics, or a number, which is recorded under the key `_metric`.
        checkpoint: A `Checkpoint` or a directory, whose files are saved with the result.
        **metrics: Further metrics. They override those in `_metric`.

    Raises:
        SystemExit: The trial is pruned or paused, or trains past its full length. A `command`
            receives SIGTERM instead.
    """
    if (
        _metric is None
        and metrics.keys() == {"metrics"}
        and isinstance(metrics["metrics"], Mapping)
    ):
        _metric = metrics.pop("metrics")  # Ray 2's keyword.
    if _metric is not None:
        metrics = {**to_metrics(_metric, "report() was given"), **metrics}
    if checkpoint is not None:
        if not isinstance(checkpoint, str | os.PathLike):
            raise TuneError(
                f"report()'s checkpoint must be a Checkpoint or a directory, not {checkpoint!r}"
            )
        checkpoint = Checkpoint(checkpoint)
    if context.function_driver:
        if checkpoint is not None:
            context.function_driver.track_training_loop()
        context.function_driver.report(metrics, checkpoint, sys._getframe(1))
    elif context.current:
        raise TuneError(
            f"report() can be called only while a trainable function runs; a {Trainable.__name__} "
            "returns its results from step()"
        )
    elif script_environment.get_inherited_context():
        if checkpoint:
            raise TuneError(_SCRIPT_CHECKPOINT_MESSAGE)
        script_environment.send_result(to_result_value(metrics))
    else:
        print(json_lines.dumps(to_result_value(metrics)).decode(), flush=True)


def get_checkpoint() -> Checkpoint | None:
    """Return the checkpoint to resume from, or None. Call this before the first `report`."""
    if context.function_driver is None:
        return None
    return context.function_driver.get_checkpoint()


@contextmanager
def checkpoint_dir(step: int | None = None) -> Iterator[str]:
    """Yield a directory whose files become the checkpoint of the adjacent `report` call.

    The block may precede, follow or enclose that call. Outside a trial, the directory is temporary.

    Args:
        step: Identifies the checkpoint. Blocks with an equal `step` write to the same one.
    """
    driver = context.function_driver
    if driver:
        driver.track_training_loop()
        # Frame 1 is contextlib's `__enter__`.
        with driver.open_checkpoint_block(step, sys._getframe(2)) as directory:
            yield directory
    elif not context.current and script_environment.get_inherited_context():
        raise TuneError(_SCRIPT_CHECKPOINT_MESSAGE)
    else:
        import tempfile

        with tempfile.TemporaryDirectory() as directory:
            yield directory


def get_context() -> context.TrialContext:
    """Return the running trial's context or, outside a trial, one with default values."""
    trial_context = context.current or script_environment.get_inherited_context()
    return trial_context or context.TrialContext(trial_dir=os.getcwd())


def get_trial_dir() -> str:
    """Return the directory for the trial's files or, outside a trial, the working directory."""
    return get_context().trial_dir


def get_trial_id() -> str:
    """Return the trial's id, such as "00003"."""
    return get_context().trial_id


def get_trial_name() -> str:
    """Return the trial's name, such as "train_00003"."""
    return get_context().trial_name
