"""Recognising an Optuna `objective(trial)`, without importing Optuna."""

import sys
from collections.abc import Callable
from typing import Any

from tunecli.model.signatures import get_signature


def is_optuna_objective(function: Callable[..., Any]) -> bool:
    """Return whether the first parameter of `function` is an Optuna trial and not a config.

    It must be annotated as a `Trial`, or be named `trial` in code that uses Optuna.
    """
    code = getattr(function, "__code__", None)
    calls_suggest = any(name.startswith("suggest_") for name in getattr(code, "co_names", ()))
    if not calls_suggest and "optuna" not in sys.modules:
        return False
    for parameter in get_signature(function).parameters.values():
        return parameter.name == "trial" or "Trial" in str(parameter.annotation)
    return False
