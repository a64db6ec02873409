"""A callback for XGBoost."""

import os
from typing import Any

from tunecli.integration.boosting import BoostingCallback
from tunecli.model.errors import import_extra

_xgboost = import_extra("xgboost", "xgboost", __name__)
_TrainingCallback: Any = _xgboost.callback.TrainingCallback


class TuneReportCheckpointCallback(BoostingCallback, _TrainingCallback):  # type: ignore[misc]
    """Reports keys such as `eval-logloss`. `BoostingCallback` describes the arguments."""

    CHECKPOINT_NAME = "model.ubj"

    @classmethod
    def get_model(cls, checkpoint: os.PathLike[str], filename: str = CHECKPOINT_NAME) -> Any:
        """Return the `Booster` that is stored as `filename` in `checkpoint`."""
        return _xgboost.Booster(model_file=os.path.join(checkpoint, filename))

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        logged = {}
        for dataset, histories in evals_log.items():
            for metric, history in histories.items():
                logged[f"{dataset}-{metric}"] = history[-1]
        return self._report_round(epoch, logged, model)

    def after_training(self, model: Any) -> Any:
        self._save_final_model(model)
        return model
