"""Searchers, which choose the configs to run. Each class is imported on first use."""

from typing import Any

from tunecli.model.ray_names import make_missing_name_error
from tunecli.plugins import import_object
from tunecli.searchers.base import NoPoint, Revisit, Searcher
from tunecli.searchers.catalog import CATALOG

_CLASS_PATHS = CATALOG.get_class_paths() | {
    "AdaptiveSearch": "tunecli.searchers.adaptive:AdaptiveSearch",
    "BasicVariantGenerator": "tunecli.searchers.constant_grid:BasicVariantGenerator",
    "ConcurrencyLimiter": "tunecli.searchers.limiter:ConcurrencyLimiter",
    "OptunaSearch": "tunecli.searchers.optuna_search:OptunaSearch",
}
__all__ = ["NoPoint", "Revisit", "Searcher"]
__all__ += _CLASS_PATHS


def __getattr__(name: str) -> Any:
    if name not in _CLASS_PATHS:
        raise make_missing_name_error(__name__, name)
    return import_object(_CLASS_PATHS[name])
