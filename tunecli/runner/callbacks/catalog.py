"""Builds callback objects from the spec's `callbacks`."""

from importlib.util import find_spec
from typing import Any

from tunecli.model.errors import TuneError, import_extra
from tunecli.model.serialization import describe_object
from tunecli.plugins import construct_plugin
from tunecli.runner.callbacks.base import Callback
from tunecli.runner.callbacks.mlflow import MLflowLoggerCallback
from tunecli.runner.callbacks.tensorboard import TBXLoggerCallback
from tunecli.runner.callbacks.tracker import Tracker
from tunecli.runner.callbacks.wandb import WandbLoggerCallback
from tunecli.runner.components import attach_spec_location
from tunecli.runner.user_code import load_reference
from tunecli.spec.experiment import Experiment

_TRACKER_CLASSES = {
    tracker.name: tracker
    for tracker in (TBXLoggerCallback, MLflowLoggerCallback, WandbLoggerCallback)
}


def build_callbacks(experiment: Experiment) -> list[Callback | Tracker]:
    """Return the callbacks of `experiment`. Raises TuneError, located in the spec, for a bad one.

    An instance is not copied, so that the calling program can inspect it after the run.
    """
    callbacks: list[Callback | Tracker] = []
    for index, entry in enumerate(experiment.spec["callbacks"]):
        options = dict(entry) if isinstance(entry, dict) else {"type": entry}
        callback_type = options.pop("type")
        if isinstance(callback_type, str):
            callback_type = _load_callback_type(experiment, callback_type)
        try:
            callback = _instantiate_callback(callback_type, options)
            if isinstance(callback, Tracker):
                _check_tracker(callback, callbacks)
        except Exception as error:
            raise attach_spec_location(experiment, ("callbacks", index), error) from None
        callbacks.append(callback)
    return callbacks


def _load_callback_type(experiment: Experiment, name: str) -> Any:
    if name in _TRACKER_CLASSES:
        return _TRACKER_CLASSES[name]
    return load_reference(experiment, "callbacks", name)


def _instantiate_callback(callback_type: Any, options: dict[str, Any]) -> Callback | Tracker:
    if isinstance(callback_type, Callback | Tracker) and not options:
        return callback_type
    if not (isinstance(callback_type, type) and issubclass(callback_type, Callback | Tracker)):
        raise TuneError(
            f"the callback {describe_object(callback_type)} is not a subclass of tunecli.Callback"
        )
    callback: Callback | Tracker = construct_plugin(callback_type, options)
    return callback


def _check_tracker(tracker: Tracker, previous_callbacks: list[Callback | Tracker]) -> None:
    for callback in previous_callbacks:
        if isinstance(callback, Tracker) and callback.name == tracker.name:
            raise TuneError(f"{tracker.name} is among the callbacks twice")
    tracker_class = type(tracker)
    for name in dir(tracker_class):
        if name.startswith(("on_", "log_trial_")):
            raise TuneError(
                f"{tracker_class.__name__}.{name} would never be called. "
                "Put it in a separate Callback"
            )
    # The import is slow, so the tracker's thread does it. Here it only raises the install hint.
    if find_spec(tracker.name) is None:
        import_extra(tracker.name, tracker.name, f"the callback {tracker.name!r}")
