"""Checks methods and trainables against the specs that they declare."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from typing import Any, cast
from weakref import WeakValueDictionary

from tunecli.contracts.model_spec import (
    LeafSpec,
    ModelSpec,
    check_leaf,
    describe_expected,
    get_leaf_keys,
    is_leaf,
    make_missing_key_error,
)
from tunecli.contracts.tensor_spec import DimensionSizes, TensorSpec
from tunecli.contracts.violation import ContractViolation, describe_type
from tunecli.model.errors import format_name_suggestion
from tunecli.model.keys import ABSENT, get_nested, normalize_key
from tunecli.model.signatures import get_signature


def check_specs[Method: Callable[..., Any]](
    input_spec: str = "",
    output_spec: str = "",
    filter: bool = False,
    cache: bool = False,
    input_exact_match: bool = False,
    output_exact_match: bool = False,
) -> Callable[[Method], Method]:
    """Decorate a method so that it raises ValueError if its input or output violates a spec.

    A named tensor dimension must have the same size throughout one call.

    Args:
        input_spec: The name of the instance's attribute, property or method that provides the
            spec of the first argument: a `ModelSpec`, a dict, a `TensorSpec` or a type.
        output_spec: The same, for the return value.
        filter: Whether to pass only the input spec's keys to the method.
        cache: Whether to stop checking an instance after its first valid call.
        input_exact_match: Whether to reject input keys that the spec does not have.
        output_exact_match: Whether to reject output keys that the spec does not have.
    """
    names = (input_spec, output_spec)
    if not any(names) or not all(isinstance(name, str) for name in names):
        raise ValueError(
            'check_specs needs the name of a spec, as in @check_specs(input_spec="input_spec")'
        )
    if not input_spec and (filter or input_exact_match):
        raise ValueError("filter and input_exact_match need an input_spec")
    if not output_spec and output_exact_match:
        raise ValueError("output_exact_match needs an output_spec")

    def decorate_method(method: Method) -> Method:
        from inspect import iscoroutinefunction

        input_name = next(iter(list(get_signature(method).parameters)[1:]), "")
        # Keyed by id, outside the instance, which may be unhashable, or copied and then changed.
        valid_instances: WeakValueDictionary[int, Any] = WeakValueDictionary()

        def check_value(
            self: Any, spec: Any, value: Any, side: str, sizes: DimensionSizes, exact_match: bool
        ) -> None:
            try:
                if isinstance(spec, ModelSpec):
                    spec.check_mapping(value, side, sizes, exact_match)
                else:
                    check_leaf(spec, value, side, "", sizes)
            except ContractViolation as violation:
                method_name = f"{_get_owner_name(self)}.{method.__name__}"
                raise ValueError(f"bad {side} of {method_name}: {violation}") from None

        def check_input(
            self: Any, args: list[Any], kwargs: dict[str, Any]
        ) -> DimensionSizes | None:
            """Check and filter the input in place. Return None if `cache` has disabled checks."""
            sizes: DimensionSizes | None = {}
            if cache and id(self) in valid_instances:
                sizes = None
            if not input_spec or (sizes is None and not filter):
                return sizes
            if args:
                value = args[0]
            elif input_name in kwargs:
                value = kwargs[input_name]
            else:
                method_name = f"{_get_owner_name(self)}.{method.__name__}"
                raise TypeError(f"{method_name} was called with no input")
            spec = _get_spec(self, input_spec)
            if sizes is not None:
                check_value(self, spec, value, "input", sizes, input_exact_match)
            if filter and isinstance(spec, ModelSpec):
                if args:
                    args[0] = spec.select_keys(value)
                else:
                    kwargs[input_name] = spec.select_keys(value)
            return sizes

        def check_output(self: Any, output: Any, sizes: DimensionSizes | None) -> Any:
            if sizes is None:
                return output
            if output_spec:
                spec = _get_spec(self, output_spec)
                check_value(self, spec, output, "output", sizes, output_exact_match)
            if cache:
                # An instance that does not support weak references is checked on every call.
                with suppress(TypeError):
                    valid_instances[id(self)] = self
            return output

        def call_checked(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            arguments = list(args)
            sizes = check_input(self, arguments, kwargs)
            return check_output(self, method(self, *arguments, **kwargs), sizes)

        async def call_checked_async(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            arguments = list(args)
            sizes = check_input(self, arguments, kwargs)
            return check_output(self, await method(self, *arguments, **kwargs), sizes)

        if iscoroutinefunction(method):
            return cast(Method, wraps(method)(call_checked_async))
        return cast(Method, wraps(method)(call_checked))

    return decorate_method


def enforce_declared(owner: Any, attribute: str, data: Any) -> None:
    """Raise ValueError if a config or result violates the spec that a trainable declares.

    Keys may be written `a/b`. Numbers are checked as a spec file or result record represents
    them: `1` and a numpy scalar satisfy `float`, and `True` does not satisfy `int`.

    Args:
        owner: The trainable, as an instance or a function.
        attribute: The name of the spec. Nothing is checked if `owner` does not have it.
        data: The config or result.
    """
    if not hasattr(type(owner), attribute) and not hasattr(owner, attribute):
        return
    spec = _get_spec(owner, attribute, optional=True)
    try:
        if isinstance(spec, ModelSpec):
            _check_record(spec, data)
        elif spec is not None:
            check_leaf(spec, data, "", "", {})
    except ContractViolation as violation:
        raise ValueError(f"{_get_owner_name(owner)}.{attribute} is not met: {violation}") from None


def _check_record(spec: ModelSpec, data: Any) -> None:
    if not isinstance(data, Mapping):
        raise ContractViolation("", describe_expected(spec.tree), describe_type(data))
    sizes: DimensionSizes = {}
    for key, leaf in zip(get_leaf_keys(spec.tree), spec.values(), strict=True):
        if isinstance(leaf, ModelSpec):  # An empty mapping.
            leaf = dict
        value = get_nested(dict(data), key, ABSENT)
        if value is ABSENT:
            expected_keys = set(map(normalize_key, get_leaf_keys(spec.tree)))
            extra_keys = [
                name for name in get_leaf_keys(data) if normalize_key(name) not in expected_keys
            ]
            raise make_missing_key_error(key, leaf, "", extra_keys)
        if isinstance(leaf, TensorSpec):
            leaf.check_tensor(value, "", key, sizes)
        elif not _matches_as_recorded(value, leaf):
            raise ContractViolation(key, describe_expected(leaf), describe_type(value))


def _matches_as_recorded(value: Any, types: type | tuple[type, ...]) -> bool:
    if not isinstance(types, tuple):
        types = (types,)
    scalar = value
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        scalar = value.item()
    if isinstance(scalar, bool):
        types = tuple(class_ for class_ in types if class_ is not int)
    elif isinstance(scalar, int) and float in types:
        return True
    return isinstance(value, types) or isinstance(scalar, types)


def _get_spec(owner: Any, attribute: str, optional: bool = False) -> ModelSpec | LeafSpec | None:
    """Read the spec `attribute` of `owner`. It is not cached: it may depend on instance state."""
    try:
        spec = getattr(owner, attribute)
    except AttributeError:
        if hasattr(type(owner), attribute):  # The property's own code raised the error.
            raise
        hint = format_name_suggestion(attribute, dir(owner))
        raise ValueError(
            f"{_get_owner_name(owner)} has no spec named {attribute!r}.{hint}"
        ) from None
    if callable(spec) and not isinstance(spec, type):
        spec = spec()
    if isinstance(spec, ModelSpec) or is_leaf(spec) or (optional and spec is None):
        return cast("ModelSpec | LeafSpec | None", spec)
    if isinstance(spec, Mapping):
        return ModelSpec(spec)
    raise ValueError(
        f"{_get_owner_name(owner)}.{attribute} must give a ModelSpec, a TensorSpec or a type, "
        f"not {describe_type(spec)}"
    )


def _get_owner_name(owner: Any) -> str:
    return str(getattr(owner, "__name__", type(owner).__name__))
