"""The parameters with which a function trainable is called."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.model.signatures import get_signature


def get_second_parameter(function: Callable[..., Any]) -> str | None:
    """Return "checkpoint_dir" or "reporter" if `function` has such a parameter, or else None.

    Raises:
        TuneError: `function` cannot be called with a config and that parameter.
    """
    if type(function) is FunctionType and not function.__dict__:
        code = function.__code__
        if code.co_argcount == 1 and not code.co_kwonlyargcount:
            return None  # The usual case, which avoids importing `inspect` in every trial.
    signature = get_signature(function)
    names = [name for name in ("checkpoint_dir", "reporter") if name in signature.parameters][:1]
    try:
        signature.bind({}, **dict.fromkeys(names))
    except TypeError as error:
        raise TuneError(
            f"a trainable function is called with its config alone, but this one takes "
            f"{signature}: {error}"
        ) from None
    return next(iter(names), None)
