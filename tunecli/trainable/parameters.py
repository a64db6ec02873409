"""Wrapping a trainable so that it receives further keyword arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.model.serialization import describe_object, get_callable_name
from tunecli.model.signatures import get_signature
from tunecli.trainable.base import Trainable


def bind_parameters(trainable: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    """Return a trainable that passes `keywords` to the function `trainable`, or to its `setup`.

    Raises:
        TuneError: If `trainable` does not accept `keywords`.
    """
    is_class = isinstance(trainable, type) and issubclass(trainable, Trainable)
    receiver: Any = trainable.setup if is_class else trainable  # type: ignore[attr-defined]
    try:
        get_signature(receiver).bind_partial(**keywords)
    except TypeError as error:
        raise TuneError(f"with_parameters: {describe_object(receiver)} {error}") from None
    if not is_class:
        return build_partial(trainable, keywords)

    def setup(self: Any, config: dict[Any, Any], **outer_keywords: Any) -> None:
        receiver(self, config, **(keywords | outer_keywords))

    return build_subclass(trainable, setup=setup)


def build_subclass(base_class: Any, **attributes: Any) -> Any:
    """Return a subclass of `base_class` with the same name, and with `attributes`."""
    names = {"__module__": base_class.__module__, "__qualname__": base_class.__qualname__}
    return type(base_class)(base_class.__name__, (base_class,), names | attributes)


def build_partial(function: Any, keywords: dict[str, Any]) -> Any:
    """Return a partial of `function` and `keywords` that keeps its name and declarations."""
    wrapper: Any = partial(function, **keywords)
    for name in ("_name", "_resources", "config_spec", "result_spec"):
        if hasattr(function, name):
            setattr(wrapper, name, getattr(function, name))
    wrapper.__name__ = get_callable_name(function, "__name__")
    wrapper.__qualname__ = get_callable_name(function)
    return wrapper
