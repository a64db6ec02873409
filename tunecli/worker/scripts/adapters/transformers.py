"""Reading each evaluation of a Transformers `Trainer` through a `TrainerCallback`."""

from __future__ import annotations

from typing import Any

from . import connection


def install_hooks(trainer_module: Any) -> None:
    """Add the callback to every `Trainer` of `trainer_module`."""
    callback_class = type("ReportCallback", (_ReportHooks, trainer_module.TrainerCallback), {})

    def initialize_trainer(initialize: Any, trainer: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(trainer, *arguments, **keywords)
        dataset_count = 1
        if isinstance(trainer.eval_dataset, dict):
            dataset_count = len(trainer.eval_dataset)
        trainer.add_callback(callback_class(dataset_count))

    connection.wrap_attribute(trainer_module.Trainer, "__init__", initialize_trainer)


class _ReportHooks:
    """Reports an evaluation of `dataset_count` data sets, after the save that follows it."""

    def __init__(self, dataset_count: int) -> None:
        self._dataset_count = dataset_count
        self._is_training = False
        self._first_step = 0
        self._saved_step: int | None = None
        #: The latest step-level log, and the evaluations since the last report.
        self._values: dict[str, Any] = {}
        self._evaluation_count = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_training = True
        self._first_step = state.global_step
        connection.send_request("train", reader="transformers")

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "train_runtime" in (logs or {}):
            self._report_evaluation(args, state, control)
            self._report_final_metrics(state, logs)
        elif self._is_training:
            self._values.update(logs or {})

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        if not self._is_training:
            self._report_final_metrics(state, metrics)
            return
        if state.global_step == self._first_step:  # `eval_on_start` is not an iteration.
            return
        self._values.update(metrics)
        self._evaluation_count += 1
        may_save = control.should_save or args.save_strategy == "best"
        if self._evaluation_count >= self._dataset_count and not may_save:
            self._report_evaluation(args, state, control)

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        if not self._is_training:
            self._report_final_metrics(state, metrics)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved_step = state.global_step
        self._report_evaluation(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.eval_strategy == "no" and state.global_step != self._first_step:
            self._evaluation_count += 1  # Without evaluations, an epoch is an iteration.

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._report_evaluation(args, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_training = False

    def _report_final_metrics(self, state: Any, metrics: dict[str, Any]) -> None:
        if state.is_world_process_zero:
            connection.send_metrics("final", "transformers", metrics)

    def _report_evaluation(self, args: Any, state: Any, control: Any) -> None:
        if not self._evaluation_count:
            return
        values = {**self._values, "epoch": state.epoch, "step": state.global_step}
        self._values = {}
        self._evaluation_count = 0
        if not state.is_world_process_zero:
            return
        is_saved = self._saved_step == state.global_step
        reply = connection.send_metrics("result", "transformers", values, is_saved=is_saved)
        if reply == connection.FINISH and args.world_size == 1:
            control.should_training_stop = True
            self._first_step = state.global_step  # The end of the epoch may evaluate again.
