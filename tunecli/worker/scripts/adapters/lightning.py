"""Reading `self.log` values after each validation of a Lightning `Trainer`, through a callback."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from . import connection


def install_hooks(lightning: Any) -> None:
    """Add the callback to every `Trainer` of `lightning.pytorch` or `pytorch_lightning`."""

    def initialize_trainer(initialize: Any, trainer: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(trainer, *arguments, **keywords)
        trainer.callbacks.append(create_callback(lightning.__name__))

    connection.wrap_attribute(getattr(lightning, "Trainer", None), "__init__", initialize_trainer)


def create_callback(package: str) -> Any:
    """Return a callback whose base class is from `package`. `ddp_spawn` can pickle it."""
    return _define_callback_class(package)(package)


@functools.cache
def _define_callback_class(package: str) -> type:
    return type("ReportCallback", (_ReportHooks, importlib.import_module(package).Callback), {})


class _ReportHooks:
    """Reports an evaluation once `ModelCheckpoint`, which runs after other callbacks, has saved."""

    def __init__(self, package: str) -> None:
        self._package = package
        #: The epoch, from 1, of an evaluation that is not yet reported.
        self._pending_epoch: int | None = None
        self._saved_step: int | None = None
        self._reported_step: int | None = None

    def __reduce__(self) -> Any:
        return create_callback, (self._package,)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        # A resumed trainer repeats the hooks of the step at which its checkpoint was saved.
        self._reported_step = trainer.global_step
        connection.send_request("train", reader="lightning")

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: Any) -> None:
        self._saved_step = trainer.global_step

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if trainer.state.fn != "fit":
            self._report_final_metrics(trainer)
        elif not trainer.sanity_checking:
            self._pending_epoch = trainer.current_epoch + 1
            if trainer.callbacks[-1] is self and not trainer.is_last_batch:
                self._report_evaluation(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if not trainer.enable_validation:
            self._pending_epoch = trainer.current_epoch + 1

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._report_evaluation(trainer)

    def on_train_batch_start(self, trainer: Any, *arguments: Any) -> None:
        self._report_evaluation(trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._report_evaluation(trainer)

    def on_test_end(self, trainer: Any, module: Any) -> None:
        self._report_final_metrics(trainer)

    def _report_final_metrics(self, trainer: Any) -> None:
        values = trainer.callback_metrics
        if trainer.is_global_zero:
            connection.send_metrics("final", "lightning", values)

    def _report_evaluation(self, trainer: Any) -> None:
        epoch = self._pending_epoch
        self._pending_epoch = None
        if epoch is None or trainer.global_step == self._reported_step:
            return
        self._reported_step = trainer.global_step
        # Read on every rank, since computing a metric may be a collective operation.
        values = {"epoch": epoch, "step": trainer.global_step, **trainer.callback_metrics}
        if not trainer.is_global_zero:
            return
        is_saved = self._saved_step == trainer.global_step
        reply = connection.send_metrics("result", "lightning", values, is_saved=is_saved)
        if reply == connection.FINISH and trainer.world_size == 1:
            trainer.should_stop = True
