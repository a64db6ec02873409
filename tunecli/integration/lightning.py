"""A callback for Lightning, under either of its package names."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tunecli.integration import reporting
from tunecli.model.errors import import_extra


def _import_callback_classes() -> tuple[type, ...]:
    """Return the `Callback` of each Lightning package in use. A `Trainer` rejects the other's."""
    names = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    if names:
        return tuple(import_module(name).Callback for name in names)
    if find_spec("pytorch_lightning") and not find_spec("lightning"):
        return (import_module("pytorch_lightning").Callback,)
    return (import_extra("lightning.pytorch", "lightning", __name__).Callback,)


_CALLBACK_CLASSES = _import_callback_classes()
_HOOK_NAMES = [name[3:] for name in dir(_CALLBACK_CLASSES[0]) if name.startswith("on_")]
# A report from these would save a checkpoint recursively.
_HOOK_NAMES = [name for name in _HOOK_NAMES if not name.endswith("_checkpoint")]


class TuneReportCheckpointCallback(*_CALLBACK_CLASSES):  # type: ignore[misc]
    """Reports `trainer.callback_metrics`, with a checkpoint for `trainer.fit(ckpt_path=...)`.

    Args:
        metrics: One logged name, several, or a mapping from result keys to logged names.
            Default: all.
        filename: The name of the file in the checkpoint directory.
        save_checkpoints: Whether each result has a checkpoint.
        on: The hook or hooks that report, without the prefix `on_`.
    """

    def __init__(
        self,
        metrics: reporting.MetricSelection = None,
        filename: str = "checkpoint",
        save_checkpoints: bool = True,
        on: str | Sequence[str] = "validation_end",
    ) -> None:
        self._metrics = metrics
        self._filename = filename
        self._save_checkpoints = save_checkpoints
        self._hook_names = reporting.parse_hook_names(on, _HOOK_NAMES)

    def _report_metrics(self, trainer: Any) -> None:
        if trainer.sanity_checking:
            return
        metrics = reporting.select_metrics(trainer.callback_metrics, self._metrics)
        if not metrics:
            return
        metrics = {key: value.tolist() for key, value in metrics.items()}
        # Every rank must save, since that is a collective operation. Only rank 0 is recorded.
        save = trainer.save_checkpoint if self._save_checkpoints else None
        is_finishing = reporting.report_metrics(metrics, self._filename, save)
        if trainer.strategy.broadcast(is_finishing):
            trainer.should_stop = True


class TuneReportCallback(TuneReportCheckpointCallback):
    """Reports `metrics` in the hooks `on` as its base class does, without checkpoints."""

    def __init__(
        self, metrics: reporting.MetricSelection = None, on: str | Sequence[str] = "validation_end"
    ) -> None:
        super().__init__(metrics, save_checkpoints=False, on=on)


def _make_hook(name: str) -> Callable[..., None]:
    def run_hook(self: TuneReportCheckpointCallback, trainer: Any, *args: Any, **_: Any) -> None:
        if name in self._hook_names:
            self._report_metrics(trainer)

    return run_hook


for _name in _HOOK_NAMES:
    setattr(TuneReportCheckpointCallback, f"on_{_name}", _make_hook(_name))
