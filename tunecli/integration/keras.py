"""A callback for Keras."""

from collections.abc import Sequence
from typing import Any

from tunecli.integration import reporting
from tunecli.model.errors import TuneError, import_extra

_Callback: Any = import_extra("keras", "keras", __name__).callbacks.Callback
_HOOK_NAMES = ("epoch_end", "train_batch_end", "test_batch_end", "test_end", "train_end")


class TuneReportCheckpointCallback(_Callback):  # type: ignore[misc]
    """Reports Keras's logs, with a checkpoint for `keras.models.load_model`.

    Args:
        metrics: One logged name, several, or a mapping from result keys to logged names.
            Default: all.
        filename: The name of the file in the checkpoint directory. Keras requires a suffix, so
            `.keras` is appended if it has none.
        frequency: The number of calls of a hook between checkpoints, or one number for each hook.
            0 disables checkpoints.
        on: The hook or hooks that report, without the prefix `on_`.
    """

    def __init__(
        self,
        metrics: reporting.MetricSelection = None,
        filename: str = "model.keras",
        frequency: int | Sequence[int] = 1,
        on: str | Sequence[str] = "epoch_end",
    ) -> None:
        super().__init__()
        hook_names = reporting.parse_hook_names(on, _HOOK_NAMES)
        if isinstance(frequency, int):
            frequency = [frequency] * len(hook_names)
        if len(frequency) != len(hook_names):
            raise TuneError(f"frequency={frequency!r} needs one number for each of on={on!r}")
        if not filename.endswith((".keras", ".h5")):
            filename += ".keras"
        self._metrics = metrics
        self._filename = filename
        self._frequency_by_hook = dict(zip(hook_names, frequency, strict=True))
        self._call_counts = dict.fromkeys(hook_names, 0)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._report_logs("epoch_end", logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._report_logs("train_batch_end", logs)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._report_logs("test_batch_end", logs)

    def on_test_end(self, logs: Any = None) -> None:
        self._report_logs("test_end", logs)

    def on_train_end(self, logs: Any = None) -> None:
        self._report_logs("train_end", logs)

    def _report_logs(self, hook_name: str, logs: Any) -> None:
        if hook_name not in self._call_counts:
            return
        metrics = reporting.select_metrics(logs or {}, self._metrics)
        if not metrics:
            return
        self._call_counts[hook_name] += 1
        frequency = self._frequency_by_hook[hook_name]
        save = None
        if reporting.is_checkpoint_due(self._call_counts[hook_name], frequency):
            save = self.model.save
        if reporting.report_metrics(metrics, self._filename, save):
            self.model.stop_training = True
