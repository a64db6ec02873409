"""The base class of the XGBoost and LightGBM callbacks."""

from collections.abc import Callable
from typing import Any, ClassVar

from tunecli.integration import reporting


class BoostingCallback:
    """Reports each boosting round's evaluations under the keys `DATASET-METRIC`.

    Args:
        metrics: One logged name, several, or a mapping from result keys to logged names.
            Default: all.
        filename: The name of the file in the checkpoint directory. Default: `CHECKPOINT_NAME`.
        frequency: The number of rounds between checkpoints. 0 disables them.
        checkpoint_at_end: Whether the last round has a checkpoint.
        results_postprocessing_fn: Converts the selected metrics to the result.
    """

    CHECKPOINT_NAME: ClassVar[str]

    def __init__(
        self,
        metrics: reporting.MetricSelection = None,
        filename: str | None = None,
        frequency: int = 0,
        checkpoint_at_end: bool = True,
        results_postprocessing_fn: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    ) -> None:
        self._metrics = metrics
        self._filename = filename or self.CHECKPOINT_NAME
        self._frequency = frequency
        self._checkpoint_at_end = checkpoint_at_end
        self._postprocess = results_postprocessing_fn
        self._is_last_round_saved = False

    def _report_round(self, index: int, logged: dict[str, Any], model: Any) -> bool:
        """Report the metrics `logged` for round `index` of `model`. Return whether to stop."""
        metrics = reporting.select_metrics(logged, self._metrics)
        if self._postprocess:
            metrics = self._postprocess(metrics)
        save = None
        if reporting.is_checkpoint_due(index + 1, self._frequency):
            save = _get_saver(model)
        self._is_last_round_saved = save is not None
        return reporting.report_metrics(metrics, self._filename, save)

    def _save_final_model(self, model: Any) -> None:
        """Apply `checkpoint_at_end` to `model`, whose training has ended."""
        save = _get_saver(model)
        if self._checkpoint_at_end and save and not self._is_last_round_saved:
            reporting.save_final_checkpoint(self._filename, save)


def _get_saver(model: Any) -> reporting.ModelSaver | None:
    """Return None for the set of boosters of XGBoost's `cv`, which cannot be saved."""
    return getattr(model, "save_model", None)
