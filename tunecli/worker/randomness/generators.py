"""Seeding, reading and setting the generators of `random`, numpy and torch, by one interface.

A generator is a `random.Random`, a numpy `RandomState`, `Generator` or `BitGenerator`, or a
`torch.Generator`. No library is imported for the sake of a type check.
"""

import array
import base64
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_TYPE_NAMES = {
    "random": ("Random",),
    "numpy.random": ("RandomState", "Generator", "BitGenerator"),
    "torch": ("Generator",),
}
#: Attributes in which a `DataLoader`, a sampler or an environment holds its generator.
_HOLDER_ATTRIBUTES = ("generator", "rng", "_np_random")


def get_global_generators() -> dict[str, Any]:
    """Return the global generators of the libraries that are imported, by name."""
    generators = {}
    for module_name, function_name in (("random", "random"), ("numpy.random", "rand")):
        function = getattr(sys.modules.get(module_name), function_name, None)
        if hasattr(function, "__self__"):
            generators[module_name] = function.__self__  # type: ignore[union-attr]
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "default_generator"):
        generators["torch"] = torch.default_generator
        for index, generator in enumerate(torch.cuda.default_generators):
            generators[f"torch.cuda:{index}"] = generator
    return generators


def find_generators(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Return the generators that `variables` hold, directly or as a `DataLoader` does, by name."""
    types = get_generator_types()
    found = {}
    for name, value in list(variables.items()):
        candidates = [value]
        with suppress(Exception):
            # Not `vars`, which would make a lazy proxy load its target.
            attributes = object.__getattribute__(value, "__dict__")
            candidates += [attributes.get(attribute) for attribute in _HOLDER_ATTRIBUTES]
        for candidate in candidates:
            if issubclass(type(candidate), types) and not _is_stateless(candidate):
                found[name] = candidate
                break
    return found


def seed_generator(generator: Any, seed: int) -> None:
    """Start a new stream in `generator`. `seed` has at most 64 bits."""
    if hasattr(generator, "manual_seed"):
        generator.manual_seed(seed)
    elif hasattr(generator, "getstate"):
        generator.seed(seed)
    elif hasattr(generator, "get_state"):
        algorithm = generator.get_state(legacy=False)["bit_generator"]
        generator.set_state(getattr(sys.modules["numpy.random"], algorithm)(seed).state)
    else:
        bit_generator = getattr(generator, "bit_generator", generator)
        bit_generator.state = type(bit_generator)(seed).state


def dump_state(generator: Any) -> Any:
    """Return the state of `generator` as JSON-compatible data, for `load_state`."""
    if hasattr(generator, "manual_seed"):
        return _encode_base64(bytes(generator.get_state().tolist()))
    if hasattr(generator, "getstate"):
        version, words, next_gaussian = sys.modules["random"].Random.getstate(generator)
        return [version, _encode_base64(array.array("I", words).tobytes()), next_gaussian]
    if hasattr(generator, "get_state"):
        return _dump_numpy_state(generator.get_state(legacy=False))
    return _dump_numpy_state(getattr(generator, "bit_generator", generator).state)


def load_state(generator: Any, state: Any) -> None:
    """Give `generator` a `state` from `dump_state`. Raise an Exception if it is of another type."""
    if hasattr(generator, "manual_seed"):
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8))
    elif hasattr(generator, "getstate"):
        version, encoded, next_gaussian = state
        words = tuple(array.array("I", base64.b64decode(encoded)))
        sys.modules["random"].Random.setstate(generator, (version, words, next_gaussian))
    elif hasattr(generator, "get_state"):
        generator.set_state(_load_numpy_state(state))
    else:
        getattr(generator, "bit_generator", generator).state = _load_numpy_state(state)


def get_generator_types() -> tuple[type, ...]:
    """Return the generator classes of the libraries that are imported."""
    types = []
    for module_name, type_names in _TYPE_NAMES.items():
        module = sys.modules.get(module_name)
        types += [getattr(module, name) for name in type_names if hasattr(module, name)]
    return tuple(types)


def _is_stateless(generator: Any) -> bool:
    return isinstance(generator, getattr(sys.modules.get("random"), "SystemRandom", ()))


def _dump_numpy_state(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _dump_numpy_state(item) for key, item in value.items()}
    if hasattr(value, "tobytes"):
        return [value.dtype.str, _encode_base64(value.tobytes())]
    if isinstance(value, int):
        return [hex(value)]  # PCG64 has 128-bit integers, which JSON readers may round.
    return value


def _load_numpy_state(value: Any) -> Any:
    match value:
        case dict():
            return {key: _load_numpy_state(item) for key, item in value.items()}
        case [dtype, encoded]:
            return sys.modules["numpy"].frombuffer(base64.b64decode(encoded), dtype).copy()
        case [digits]:
            return int(digits, 16)
    return value


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
