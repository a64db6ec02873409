"""Loading schedulers, searchers, callbacks and stoppers, and validating their options."""

import math
from collections.abc import Mapping
from copy import deepcopy
from importlib import import_module
from numbers import Real
from typing import Any

from msgspec import Struct

from tunecli import registry
from tunecli.model.errors import TuneError, format_name_suggestion
from tunecli.model.signatures import get_signature


class Catalog[T](Struct, frozen=True):
    """Builds the plug-ins of one base class from their values in a spec."""

    #: The spec key that selects the plug-in, such as "scheduler".
    spec_key: str
    base_class: type[T]
    #: The `module:Class` path of each built-in type name. The first is the default.
    built_in: Mapping[str, str]
    #: Methods of Ray's interface, which tunecli never calls. A class that has one is rejected.
    ray_methods: tuple[str, ...]
    #: For that error message: the methods to implement instead.
    replacement_hint: str
    #: The built-in type name for each alternative name.
    aliases: Mapping[str, str] = {}

    def build_plugin(self, value: Any, base_dir: str) -> T:
        """Return a new plug-in, on which `begin` has not been called.

        Args:
            value: None for the default, a type name, a `file.py:Class` reference, a class, a
                mapping of `type` and options, or an instance. An instance is copied, so that it
                can be used for several runs.
            base_dir: The directory from which a reference is resolved.

        Raises:
            TuneError: If the type or an option is invalid.
        """
        if isinstance(value, self.base_class):
            plugin = deepcopy(value)
        else:
            plugin = self._construct_from_spec(value, base_dir)
        for method_name in self.ray_methods:
            if hasattr(plugin, method_name):
                raise TuneError(
                    f"{type(plugin).__name__}.{method_name} is a method of Ray's interface, and "
                    f"would never be called. Implement {self.replacement_hint}"
                )
        return plugin

    def get_class_paths(self) -> dict[str, str]:
        """Return the `module:Class` path of each built-in, by class name."""
        return {path.partition(":")[2]: path for path in self.built_in.values()}

    def _construct_from_spec(self, value: Any, base_dir: str) -> T:
        if value is None:
            value = next(iter(self.built_in))
        if not isinstance(value, Mapping):
            value = {"type": value}
        options = dict(value)
        if "type" not in options:
            raise TuneError(f"{self.spec_key} needs a 'type': {self._format_type_names()}")
        plugin_class = self._resolve_class(options.pop("type"), base_dir)
        return construct_plugin(plugin_class, options)

    def _resolve_class(self, type_value: Any, base_dir: str) -> type[T]:
        plugin_class = type_value
        if registry.is_reference(type_value):
            plugin_class = registry.load_reference(type_value, base_dir)
        elif isinstance(type_value, str):
            name = self.aliases.get(type_value.lower(), type_value.lower())
            if name not in self.built_in:
                hint = format_name_suggestion(type_value, [*self.built_in, *self.aliases])
                raise TuneError(
                    f"unknown {self.spec_key} {type_value!r}: "
                    f"use {self._format_type_names()}.{hint}"
                )
            plugin_class = import_object(self.built_in[name])
        if not (isinstance(plugin_class, type) and issubclass(plugin_class, self.base_class)):
            package = self.base_class.__module__.removesuffix(".base")
            raise TuneError(
                f"{self.spec_key} {type_value!r} must extend {package}.{self.base_class.__name__}"
            )
        return plugin_class

    def _format_type_names(self) -> str:
        return f"{', '.join(self.built_in)} or file.py:Class"


def import_object(path: str) -> Any:
    """Import and return the object at `path`, which has the form `module:name`."""
    module_name, _, object_name = path.partition(":")
    return getattr(import_module(module_name), object_name)


def construct_plugin[T](plugin_class: type[T], options: dict[str, Any]) -> T:
    """Return `plugin_class(**options)`. A TypeError becomes a TuneError that names `options`."""
    try:
        return plugin_class(**options)
    except TypeError as error:
        parameters = get_signature(plugin_class).parameters
        unknown_options = [option for option in options if option not in parameters]
        hint = ""
        if unknown_options:
            hint = format_name_suggestion(str(unknown_options[0]), parameters)
        option_names = ", ".join(map(str, options)) or "no options"
        raise TuneError(
            f"{plugin_class.__name__} cannot be built with {option_names}: {error}.{hint}"
        ) from error


class NumberRange(Struct, frozen=True, kw_only=True):
    """The valid values of a numeric option. Test a value with `in`. NaN and bools are invalid."""

    greater_than: float | None = None
    #: Inclusive, as is `maximum`.
    minimum: float = -math.inf
    maximum: float = math.inf
    #: Whether the value must be integral. A float such as 1e3 is.
    integer: bool = False
    allows_infinity: bool = False

    def __contains__(self, value: Any) -> bool:
        if isinstance(value, bool) or not isinstance(value, Real):
            return False
        try:
            number = float(value)
        except OverflowError:  # An int beyond the range of a float.
            return False
        if math.isinf(number) and not self.allows_infinity:
            return False
        if self.integer and not number.is_integer():
            return False
        if self.greater_than is not None and number <= self.greater_than:
            return False
        return self.minimum <= number <= self.maximum

    @property
    def description(self) -> str:
        """Text that completes "must be ...", such as "a number from 0 to 1"."""
        noun = "an integer" if self.integer else "a number"
        if self.minimum > -math.inf and self.maximum < math.inf:
            return f"{noun} from {self.minimum:g} to {self.maximum:g}"
        bounds = []
        if self.greater_than is not None:
            bounds.append(f"above {self.greater_than:g}")
        if self.minimum > -math.inf:
            bounds.append(f"of at least {self.minimum:g}")
        if self.maximum < math.inf:
            bounds.append(f"up to {self.maximum:g}")
        return f"{noun} {' and '.join(bounds)}".rstrip()

    def validate_option[T](self, name: str, value: T) -> T:
        """Return `value` unchanged if it is in the range, or raise TuneError naming `name`."""
        if value not in self:
            raise TuneError(f"{name} must be {self.description}, not {value!r}")
        return value


def validate_number(
    name: str,
    value: Any,
    *,
    greater_than: float | None = None,
    minimum: float = -math.inf,
    maximum: float = math.inf,
) -> float:
    """Return `value` as a finite float within the bounds, or raise TuneError naming `name`."""
    number_range = NumberRange(greater_than=greater_than, minimum=minimum, maximum=maximum)
    return float(number_range.validate_option(name, value))


def validate_integer(
    name: str, value: Any, *, minimum: float = 1, maximum: float = math.inf
) -> int:
    """Return `value` as an int from `minimum` to `maximum`, or raise TuneError naming `name`."""
    number_range = NumberRange(minimum=minimum, maximum=maximum, integer=True)
    return int(number_range.validate_option(name, value))


def validate_boolean(name: str, value: Any) -> bool:
    """Return `value` if it is a bool, or raise TuneError naming the option `name`."""
    if not isinstance(value, bool):
        raise TuneError(f"{name} must be true or false, not {value!r}")
    return value


def validate_result_key(name: str, value: Any) -> str:
    """Return `value` if it is a non-empty string, or raise TuneError naming the option `name`."""
    if not (isinstance(value, str) and value):
        raise TuneError(f"{name} must name a result key, not {value!r}")
    return value


def resolve_objective(metric: Any, mode: Any, reward_attr: str | None) -> tuple[Any, Any]:
    """Return `(metric, mode)`. `reward_attr` is Ray's older option for a metric to maximise."""
    if reward_attr is None:
        return metric, mode
    if metric not in (None, reward_attr) or mode not in (None, "max"):
        raise TuneError(
            f"reward_attr means metric {reward_attr!r} with mode 'max', which contradicts "
            f"metric={metric!r}, mode={mode!r}. Remove reward_attr."
        )
    return reward_attr, "max"
