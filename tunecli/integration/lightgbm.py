"""A callback for LightGBM."""

import os
from functools import partial
from typing import Any

from tunecli.integration.boosting import BoostingCallback
from tunecli.model.errors import import_extra
from tunecli.trainable import context

_lightgbm = import_extra("lightgbm", "lightgbm", __name__)


class TuneReportCheckpointCallback(BoostingCallback):
    """Reports keys such as `valid_0-l2`. `BoostingCallback` describes the arguments."""

    CHECKPOINT_NAME = "model.txt"

    @classmethod
    def get_model(cls, checkpoint: os.PathLike[str], filename: str = CHECKPOINT_NAME) -> Any:
        """Return the `Booster` that is stored as `filename` in `checkpoint`."""
        return _lightgbm.Booster(model_file=os.path.join(checkpoint, filename))

    #: Before `early_stopping`, whose order is 30 and which ends the round by raising.
    order = 25

    def __call__(self, env: Any) -> None:
        logged = {}
        for dataset, metric, value, _, *deviation in env.evaluation_result_list or ():
            if deviation and deviation[0] is not None:  # The result is from `cv`.
                logged[f"{dataset}-{metric}-mean"] = value
                logged[f"{dataset}-{metric}-stdv"] = deviation[0]
            else:
                logged[f"{dataset}-{metric}"] = value
        is_finishing = self._report_round(env.iteration, logged, env.model)
        is_last_round = is_finishing or env.iteration + 1 == env.end_iteration
        save_final_model = partial(self._save_final_model, env.model)
        if is_last_round:
            save_final_model()
        if context.function_driver:  # LightGBM has no hook for the end of early stopping.
            context.function_driver.set_return_hook(None if is_last_round else save_final_model)
        if is_finishing:
            raise _lightgbm.callback.EarlyStopException(env.iteration, env.evaluation_result_list)
