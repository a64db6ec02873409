"""A callback for the `Trainer` of Hugging Face Transformers."""

import os
from typing import Any

from tunecli.integration import reporting
from tunecli.model.errors import import_extra
from tunecli.trainable import calls

_TrainerCallback: Any = import_extra("transformers", "transformers", __name__).TrainerCallback


class TuneReportCheckpointCallback(_TrainerCallback):  # type: ignore[misc]
    """Reports each evaluation, with the checkpoint that the `Trainer` saves at the same step.

    With `eval_strategy="no"`, it reports the training logs instead. The checkpoint's path is valid
    as `trainer.train(resume_from_checkpoint=...)`.

    Args:
        metrics: One logged name, several, or a mapping from result keys to logged names.
            Default: all, and `step`.
        save_checkpoints: Whether results include the checkpoints of `save_strategy`.
    """

    def __init__(
        self, metrics: reporting.MetricSelection = None, save_checkpoints: bool = True
    ) -> None:
        self._metrics = metrics
        self._save_checkpoints = save_checkpoints
        self._is_training = False
        self._training_logs: dict[str, Any] = {}
        #: The metrics that wait for the checkpoint of their step.
        self._pending_metrics: dict[str, Any] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_training = True

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs:
            self._training_logs = dict(logs)
            if args.eval_strategy == "no":
                self._add_metrics(args, state, control, logs)

    def on_evaluate(
        self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any
    ) -> None:
        self._add_metrics(args, state, control, self._training_logs | metrics)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        directory = None
        if self._save_checkpoints and reporting.can_report_checkpoints():
            directory = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
        self._report_pending(state, control, directory)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._report_pending(state, control, None)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_training = False
        self._report_pending(state, control, None)

    def _add_metrics(self, args: Any, state: Any, control: Any, logged: dict[str, Any]) -> None:
        self._pending_metrics |= logged | {"step": state.global_step}
        may_save = control.should_save or args.save_strategy == "best"
        if not (self._is_training and may_save):
            self._report_pending(state, control, None)

    def _report_pending(self, state: Any, control: Any, directory: str | None) -> None:
        logged = self._pending_metrics
        self._pending_metrics = {}
        if not logged or not state.is_world_process_zero:
            return
        metrics = reporting.select_metrics(logged, self._metrics)
        if metrics:
            calls.report(metrics, checkpoint=directory)
        if reporting.is_trial_finishing():
            control.should_training_stop = True
