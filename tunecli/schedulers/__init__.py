"""Schedulers, which continue, pause or stop trials. Each class is imported on first use."""

from typing import Any

from tunecli.model.decisions import CONTINUE, Action, Decision, Exploit
from tunecli.model.stopping import Threshold
from tunecli.plugins import import_object
from tunecli.schedulers.base import EVERY_RESULT, Population, Scheduler
from tunecli.schedulers.catalog import BUILT_IN, CATALOG

_CLASS_PATHS = CATALOG.get_class_paths() | {
    "AsyncHyperBandScheduler": BUILT_IN["asha"],
    "FIFOScheduler": BUILT_IN["fifo"],
}
__all__ = ["CONTINUE", "EVERY_RESULT", "Action", "Decision", "Exploit", "Population", "Threshold"]
__all__ += ["Scheduler", *_CLASS_PATHS]


def __getattr__(name: str) -> Any:
    if name not in _CLASS_PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_object(_CLASS_PATHS[name])


def __dir__() -> list[str]:
    return __all__
