"""cloudpickle, extended to deferred annotations and lazy imports.

Everything that depends on the layout of cloudpickle's reductions is in this module.
"""

import gc
import io
import sys
import types
from annotationlib import Format, ForwardRef, get_annotations
from typing import Any

import cloudpickle

_STATE_INDEX = 2


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles functions and classes that cannot be imported by value, with their annotations."""

    def reducer_override(self, value: Any) -> Any:
        """Return the reduction of `value`, or NotImplemented to pickle it as usual."""
        if isinstance(value, types.FunctionType):
            return self._reduce_function(value)
        if isinstance(value, type):
            return self._reduce_class(value)
        if type(value) is ForwardRef:  # It refers to all the globals of its module.
            return ForwardRef, (value.__forward_arg__,)
        if sys.version_info >= (3, 15) and type(value) is types.LazyImportType:
            return _reduce_lazy_import(value)
        return super().reducer_override(value)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        try:
            return super().reducer_override(function)
        except Exception:
            # cloudpickle evaluates annotations, which may name imports under TYPE_CHECKING.
            return super().reducer_override(_copy_with_string_annotations(function))

    def _reduce_class(self, class_: type) -> Any:
        reduction = super().reducer_override(class_)
        if is_pickled_by_value(reduction):
            # cloudpickle drops deferred annotations, which `typing.get_type_hints` needs.
            annotations = get_annotations(class_, format=Format.FORWARDREF)
            if annotations:
                attributes, _ = reduction[_STATE_INDEX]
                attributes["__annotations__"] = annotations
        return reduction


def is_pickled_by_value(reduction: object) -> bool:
    """Return whether `reduction` rebuilds a function or class. Its last item sets the state."""
    return isinstance(reduction, tuple) and len(reduction) > _STATE_INDEX


def dumps(value: object) -> bytes:
    """Return the pickle of `value`."""
    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def _copy_with_string_annotations(function: types.FunctionType) -> types.FunctionType:
    copy = types.FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
        function.__kwdefaults__,
    )
    copy.__qualname__ = function.__qualname__
    copy.__module__ = function.__module__
    copy.__doc__ = function.__doc__
    copy.__dict__.update(function.__dict__)
    copy.__annotations__ = get_annotations(function, format=Format.STRING)
    return copy


def _reduce_lazy_import(proxy: object) -> tuple[Any, ...]:
    """Rebuild the statement that made `proxy`, which has no attribute that names its target."""
    target = repr(proxy).split("'")[1]
    is_from_import = any(type(part) is type(proxy) for part in gc.get_referents(proxy))
    if is_from_import:
        module, _, name = target.rpartition(".")
        statement = f"lazy from {module} import {name}"
    else:
        name = target.partition(".")[0]
        statement = f"lazy import {target}"
    # Only built-ins are named, so that a stored pickle does not depend on this module.
    expression = f"exec({statement!r}, namespace) or namespace[{name!r}]"
    return eval, (expression, {"namespace": {}})
