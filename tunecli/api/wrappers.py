"""`with_parameters` and `with_resources`. Neither modifies the trainable that it wraps."""

from collections.abc import Callable, Mapping
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.spec.schema import get_key_schemas
from tunecli.trainable.parameters import bind_parameters, build_partial, build_subclass
from tunecli.worker.loading import is_trainable_class

#: Recorded specs of format 1 have this name for a `with_resources` function. A resume compares
#: functions by qualified name, so it must not change.
_RESOURCE_FUNCTION_NAME = "trainable_keys.<locals>.for_config"


def with_parameters(trainable: Callable[..., Any], **kwargs: Any) -> Any:
    """Return a trainable that passes `kwargs` to `trainable` after the config.

    Args:
        trainable: A function, or a `Trainable` class whose `setup` takes the arguments.
        **kwargs: Objects that are stored and sent once for the run. They never appear in a config
            or a result.

    Raises:
        TuneError: If `trainable` does not accept `kwargs`.
    """
    _check_callable("with_parameters", trainable)
    return bind_parameters(trainable, kwargs)


def with_resources(
    trainable: Callable[..., Any],
    resources: Mapping[str, float] | Callable[[dict[Any, Any]], Mapping[str, float]],
) -> Any:
    """Return a trainable whose trials each reserve `resources`.

    Args:
        trainable: A function or a `Trainable` class.
        resources: A mapping such as `{"cpu": 2, "gpu": 0.5}`, or a function from the config to
            one. A name that `resources_per_trial` does not define is a custom resource.
    """
    _check_callable("with_resources", trainable)
    if not (isinstance(resources, Mapping) or callable(resources)):
        raise TuneError(f"with_resources needs a dict or a function, not {resources!r}")
    return _attach_resources(trainable, resources)


def get_trainable_keys(trainable: Any) -> dict[str, Any]:
    """Return the spec's `run` for `trainable` and, after `with_resources`, its resources."""
    resources = getattr(trainable, "_resources", None)
    if resources is None:
        # Trainables are dict keys, so an unhashable one, such as a dataclass instance, is wrapped.
        if callable(trainable) and type(trainable).__hash__ is None:
            return {"run": build_partial(trainable, {})}
        return {"run": trainable}

    def compute_resources(spec: Any) -> dict[str, Any]:
        return build_resources_per_trial(resources(spec.config))

    if callable(resources):
        compute_resources.__qualname__ = _RESOURCE_FUNCTION_NAME
        resources_per_trial: dict[str, Any] = {"eval": compute_resources}
    else:
        resources_per_trial = build_resources_per_trial(resources)
    return {"run": _attach_resources(trainable, None), "resources_per_trial": resources_per_trial}


def build_resources_per_trial(resources: Mapping[str, Any]) -> dict[str, Any]:
    """Return `resources` with non-standard names moved under `custom_resources`, as in Ray."""
    standard_names = get_key_schemas()["resources_per_trial"]["else"]["properties"]
    standard_resources = {}
    custom_resources = {}
    for name, amount in resources.items():
        if name.lower() in standard_names:
            standard_resources[name] = amount
        else:
            custom_resources[name] = amount
    if custom_resources:
        explicit_resources = standard_resources.get("custom_resources", {})
        standard_resources["custom_resources"] = explicit_resources | custom_resources
    return standard_resources


def _check_callable(wrapper_name: str, trainable: object) -> None:
    if not callable(trainable):
        raise TuneError(f"{wrapper_name} needs a function or a Trainable class, not {trainable!r}")


def _attach_resources(trainable: Any, resources: Any) -> Any:
    if is_trainable_class(trainable):
        return build_subclass(trainable, _resources=staticmethod(resources))
    wrapper = build_partial(trainable, {})
    wrapper._resources = resources
    return wrapper
