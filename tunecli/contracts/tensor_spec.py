"""Shapes and dtypes of tensors. A library is never imported to check one of its tensors."""

import sys
from functools import lru_cache
from importlib import import_module
from typing import Any, ClassVar

from tunecli.contracts.violation import ContractViolation, describe_type
from tunecli.model.errors import format_name_suggestion

#: For each dimension checked so far: its size, whether that is fixed, and its first side and key.
DimensionSizes = dict[str, tuple[int, bool, str, str]]

_TENSOR_TYPES = {
    "numpy": ("ndarray", "generic"),
    "torch": ("Tensor",),
    "jax": ("Array",),
    "tensorflow": ("Tensor", "Variable"),
}
_PYTHON_DTYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
_DTYPE_NAMES = (
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


class TensorSpec:
    """A tensor of any library: `TensorSpec("b, h", h=4, dtype="float32")`.

    The subclasses accept the tensors of one library only.

    Args:
        shape: The names of the dimensions, separated by commas. "" is a scalar.
        dtype: A name such as "float32", or a dtype of any supported library. None accepts any.
        **sizes: The fixed size of some dimensions, by name.
    """

    __slots__ = ("_dimensions", "_dtype_name", "dtype")
    _libraries: ClassVar[tuple[str, ...]] = tuple(_TENSOR_TYPES)
    _known_types: ClassVar[set[type]] = set()

    def __init_subclass__(cls) -> None:
        cls._known_types = set()

    def __init__(self, shape: str, *, dtype: Any = None, **sizes: int) -> None:
        if not isinstance(shape, str):
            raise ValueError(f'a shape is names in a string, such as "b, h", not {shape!r}')
        self._dimensions = _parse_shape(shape, **sizes)
        self._dtype_name: str | None = None
        if dtype is not None:
            self._dtype_name = _get_dtype_name(dtype)
        self.dtype = dtype

    @property
    def shape(self) -> tuple[int | str, ...]:
        """The size of each fixed dimension, and the name of each free one."""
        return tuple(fixed_size or name for name, fixed_size in self._dimensions)

    @property
    def full_shape(self) -> tuple[int, ...]:
        """The shape, with 1 for each free dimension."""
        return tuple(fixed_size or 1 for _, fixed_size in self._dimensions)

    def fill(self, value: float = 0) -> Any:
        """Return a tensor of `full_shape`. Only this imports the library: by default, numpy.

        Args:
            value: The value of every element.
        """
        name = self._libraries[0]
        library = import_module("jax.numpy" if name == "jax" else name)
        if name == "tensorflow":
            return library.constant(value, self._dtype_name, self.full_shape)
        dtype = self._dtype_name
        if name == "torch" and dtype:
            dtype = getattr(library, dtype)
        return library.full(self.full_shape, value, dtype=dtype)

    def validate(self, tensor: Any) -> None:
        """Raise ValueError unless `tensor` satisfies this spec.

        Args:
            tensor: The value whose type, shape and dtype are checked.
        """
        self.check_tensor(tensor, "", "", {})

    def check_tensor(self, tensor: Any, side: str, key: str, sizes: DimensionSizes) -> None:
        """Check `tensor` like `validate`, and its named dimensions against `sizes`.

        New dimensions are added to `sizes`. `side` ("input", "output" or "") and `key` identify
        the tensor in a ContractViolation.
        """
        if type(tensor) not in self._known_types:
            self._check_tensor_type(tensor, key)
        shape = tensor.shape
        if len(shape) != len(self._dimensions):
            raise ContractViolation(key, f"shape {self._format_shape()}", f"shape {tuple(shape)}")
        if self._dtype_name:
            dtype_name = _get_dtype_name(tensor.dtype)
            if dtype_name != self._dtype_name:
                raise ContractViolation(key, f"dtype {self._dtype_name}", f"dtype {dtype_name}")
        axis = 0  # Faster than zip, and this loop is most of a check's cost.
        for name, fixed_size in self._dimensions:
            size = shape[axis]
            axis += 1
            if size is None:  # Unknown while TensorFlow traces a function.
                continue
            if fixed_size and size != fixed_size:
                raise ContractViolation(
                    key, f"shape {self._format_shape()}", f"shape {tuple(shape)}"
                )
            if name not in sizes:
                sizes[name] = (size, fixed_size > 0, side, key)
                continue
            first_size, first_is_fixed, first_side, first_key = sizes[name]
            if size != first_size and not (fixed_size and first_is_fixed):
                source = f"{first_side} key {first_key!r}" if first_key else f"the {first_side}"
                expected = f"{name}={first_size}, as in {source.strip()}"
                raise ContractViolation(key, expected, f"{name}={size} in shape {tuple(shape)}")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        arguments = [repr(", ".join(name for name, _ in self._dimensions))]
        arguments += [f"{name}={size}" for name, size in self._dimensions if size]
        if self._dtype_name:
            arguments.append(f"dtype={self._dtype_name!r}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _format_shape(self) -> str:
        dimensions = [f"{name}={size}" if size else name for name, size in self._dimensions]
        return f"({', '.join(dimensions)})"

    def _check_tensor_type(self, tensor: Any, key: str) -> None:
        tensor_types = []
        for library in self._libraries:
            if library in sys.modules:  # A library that is not imported did not create `tensor`.
                module = sys.modules[library]
                tensor_types += [getattr(module, name) for name in _TENSOR_TYPES[library]]
        if not isinstance(tensor, tuple(tensor_types)):
            expected = f"tensor of shape {self._format_shape()}"
            if len(self._libraries) == 1:
                expected = f"{self._libraries[0]} {expected}"
            raise ContractViolation(key, f"a {expected}", describe_type(tensor))
        self._known_types.add(type(tensor))


class NPTensorSpec(TensorSpec):
    """A `TensorSpec` that accepts only numpy arrays and scalars."""

    __slots__ = ()
    _libraries = ("numpy",)


class TorchTensorSpec(TensorSpec):
    """A `TensorSpec` that accepts only PyTorch tensors."""

    __slots__ = ()
    _libraries = ("torch",)


class JAXTensorSpec(TensorSpec):
    """A `TensorSpec` that accepts only JAX arrays."""

    __slots__ = ()
    _libraries = ("jax",)


class TFTensorSpec(TensorSpec):
    """A `TensorSpec` that accepts only TensorFlow tensors and variables."""

    __slots__ = ()
    _libraries = ("tensorflow",)


# Cached, because a spec that a property returns is built again for every call.
@lru_cache(maxsize=4096, typed=True)
def _parse_shape(shape: str, /, **sizes: Any) -> tuple[tuple[str, int], ...]:
    """Return each dimension's name and fixed size, which is 0 for a free dimension."""
    names = []
    if shape.strip():
        names = "".join(shape.split()).split(",")
    for name in names:
        if not name.isidentifier():
            raise ValueError(
                f"{name!r} in shape {shape!r} is not a name. "
                'Name every dimension, and fix sizes by keyword: TensorSpec("b, h", h=4)'
            )
        if names.count(name) > 1:
            raise ValueError(f"shape {shape!r} names {name!r} twice")
    for name, size in sizes.items():
        if name not in names:
            raise ValueError(
                f"shape {shape!r} has no dimension {name!r}.{format_name_suggestion(name, names)}"
            )
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"the size of {name!r} must be a positive integer, not {size!r}")
    return tuple((name, int(sizes.get(name, 0))) for name in names)


@lru_cache(maxsize=256, typed=True)
def _get_dtype_name(dtype: Any) -> str:
    """Return the name of `dtype`, which is the same in all four libraries."""
    if isinstance(dtype, str):
        if dtype not in _DTYPE_NAMES:
            raise ValueError(
                f"{dtype!r} is not a dtype.{format_name_suggestion(dtype, _DTYPE_NAMES)}"
            )
        return dtype
    if isinstance(dtype, type):
        if dtype in _PYTHON_DTYPES:
            return _PYTHON_DTYPES[dtype]
        if dtype.__module__.startswith(("numpy", "jax", "ml_dtypes")):
            return str(sys.modules["numpy"].dtype(dtype).name)
    elif type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    elif hasattr(dtype, "name"):
        return str(dtype.name)
    raise ValueError(f"{dtype!r} is not a dtype")
