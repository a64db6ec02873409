"""Reading the logs of each epoch of `Model.fit` through a Keras callback."""

from __future__ import annotations

import inspect
from typing import Any

from . import connection


def install_hooks(keras: Any) -> None:
    """Add the callback to every `Model.fit` of the module `keras`."""
    if not hasattr(keras, "callbacks"):
        return

    class ReportCallback(keras.callbacks.Callback):  # type: ignore[misc]
        def on_train_begin(self, logs: Any = None) -> None:
            connection.send_request("train", reader="keras")

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            validation_freq = self.validation_freq
            is_validated = any(key.startswith("val_") for key in logs or {})
            if validation_freq != 1 and not is_validated:
                return
            values = {**(logs or {}), "epoch": epoch + 1}
            reply = connection.send_metrics("result", "keras", values, is_saved=True)
            if reply == connection.FINISH:
                self.model.stop_training = True

    def fit_model(fit: Any, *arguments: Any, **keywords: Any) -> Any:
        bound = inspect.signature(fit).bind(*arguments, **keywords)
        callback = ReportCallback()
        callback.validation_freq = bound.arguments.get("validation_freq", 1)
        callbacks = bound.arguments.get("callbacks") or []
        # Last, so that a `ModelCheckpoint` has saved the epoch before it is reported.
        if isinstance(callbacks, keras.callbacks.CallbackList):
            callback.set_model(arguments[0])
            callbacks.append(callback)
        elif isinstance(callbacks, (list, tuple)):
            bound.arguments["callbacks"] = [*callbacks, callback]
        else:
            bound.arguments["callbacks"] = [callbacks, callback]
        return fit(*bound.args, **bound.kwargs)

    connection.wrap_attribute(keras.Model, "fit", fit_model)
