"""Giving each trial its own stream in the generators that libraries create on import.

Forked trials would otherwise all draw the same numbers from them. A generator is registered when
it takes its seed from the operating system or the clock during a library's import, so one with a
constant seed keeps it. Its key is the importing module and a counter: the key, and so the
stream, is the same whether the library was preloaded or imported by the trial.
"""

import functools
import gc
import sys
import time
from collections import Counter
from types import FrameType
from typing import Any

from tunecli.model.package_paths import PACKAGE_DIRECTORY
from tunecli.model.seeds import derive
from tunecli.worker.libraries import is_library_path
from tunecli.worker.randomness.generators import get_generator_types, get_global_generators

_CLOCK_TOLERANCE_S = 3600
_CLOCK_UNITS_PER_SECOND = (1, 10**3, 10**6, 10**9)
#: `torch.Generator.seed()` draws 53 bits or more; seeds that people write are shorter.
_MIN_ENTROPY_SEED = 2**40
_TORCH_DEFAULT_SEED = 67280421310721

#: The seed for what imports create from now on; None while libraries are preloaded.
import_seed: int | None = None
_generators: dict[str, Any] = {}
_constant_seed_generators: dict[str, Any] = {}
_pending_modules: list[str] = []
_generator_counts: Counter[str] = Counter()
#: Keys by the entropy that numpy drew, until `_find_numpy_generators` has found its users.
_pending_entropy: dict[int, str] = {}


def instrument_module(name: str) -> None:
    """Intercept unseeded generators of the imported module `name`, if it defines any."""
    if name == "random":
        _instrument_random(sys.modules[name].Random)
    elif name == "numpy.random":
        _instrument_numpy(sys.modules["numpy.random.bit_generator"])


def register_import(module_name: str) -> None:
    """Have the next `register_new_generators` inspect the variables of `module_name`."""
    _pending_modules.append(module_name)


def register_new_generators() -> None:
    """Register what imports have created since the last call, which `gc.freeze` would hide."""
    _find_numpy_generators()
    types = get_generator_types()
    while _pending_modules:
        module_name = _pending_modules.pop(0)
        package = module_name.partition(".")[0]
        if package in ("torch", "numpy") or package in sys.stdlib_module_names:
            continue
        variables = getattr(sys.modules.get(module_name), "__dict__", {})
        if not is_library_path(str(variables.get("__file__"))):
            continue
        for name, value in list(variables.items()):
            if type(value) in types:
                _register_variable(f"{module_name}.{name}", getattr(value, "bit_generator", value))


def seed_generators(trial_seed: int) -> None:
    """Seed the registered generators, and those that later imports create, from `trial_seed`."""
    global import_seed
    import_seed = trial_seed
    for key, generator in get_generators().items():
        seed = derive(trial_seed, "library", key.partition("/")[0])
        if hasattr(generator, "seed_seq"):
            # In place, with a new seed sequence, from which `spawn` derives its children.
            sequence = generator.seed_seq
            generator.__init__(type(sequence)(seed, spawn_key=sequence.spawn_key))
        elif hasattr(generator, "manual_seed"):
            generator.manual_seed(seed)
        else:
            generator.seed(seed)


def get_generators() -> dict[str, Any]:
    """Return the generators that are seeded for each trial, by key."""
    register_new_generators()
    return _generators


def get_constant_seed_generators() -> dict[str, Any]:
    """Return the other generators in libraries' global variables, by key."""
    register_new_generators()
    return _constant_seed_generators


def _register_variable(key: str, generator: Any) -> None:
    registered = (_generators, _constant_seed_generators, get_global_generators())
    if any(generator is other for group in registered for other in group.values()):
        return
    # Explicit seeding cannot be intercepted in extension types, so their seeds are inspected.
    if _has_varying_seed(generator):
        _generators[key] = generator
    else:
        _constant_seed_generators[key] = generator


def _instrument_random(random_class: Any) -> None:
    original_seed = random_class.seed
    if hasattr(original_seed, "__wrapped__"):
        return

    @functools.wraps(original_seed)
    def seed(self: Any, a: Any = None, version: int = 2) -> None:
        module_name = _get_importing_library(sys._getframe(1))
        if module_name:
            for key in [key for key, generator in _generators.items() if generator is self]:
                del _generators[key]
        if module_name and (a is None or isinstance(a, bytes) or _is_clock_reading(a)):
            key = _create_key(module_name)
            _generators[key] = self
            if import_seed is not None:
                a = derive(import_seed, "library", key)
        original_seed(self, a, version)

    random_class.seed = seed


def _instrument_numpy(bit_generator_module: Any) -> None:
    original_randbits = bit_generator_module.randbits
    if hasattr(original_randbits, "__wrapped__"):
        return

    @functools.wraps(original_randbits)
    def randbits(bit_count: int) -> int:
        entropy: int = original_randbits(bit_count)
        module_name = _get_importing_library(sys._getframe(1))
        if module_name:
            key = _create_key(module_name)
            if import_seed is not None:
                entropy = derive(import_seed, "library", key)
            _pending_entropy[entropy] = key
        return entropy

    bit_generator_module.randbits = randbits


def _find_numpy_generators() -> None:
    if not _pending_entropy:
        return
    base_class = sys.modules["numpy.random"].BitGenerator
    for candidate in gc.get_objects():
        if issubclass(type(candidate), base_class):
            entropy = getattr(candidate.seed_seq, "entropy", None)
            if isinstance(entropy, int) and entropy in _pending_entropy:
                key = f"{_pending_entropy[entropy]}/{candidate.seed_seq.spawn_key}"
                _generators[key] = candidate
    _pending_entropy.clear()


def _get_importing_library(frame: FrameType | None) -> str | None:
    """Return the library module whose top-level code is running `frame`, if there is one."""
    while frame:
        module_name = str(frame.f_globals.get("__name__"))
        path = frame.f_code.co_filename
        if module_name == "tempfile" or path.startswith(PACKAGE_DIRECTORY):
            return None  # tempfile replaces its generator after a fork, and needs unique names.
        if frame.f_code.co_name == "<module>":
            is_third_party = module_name.partition(".")[0] not in sys.stdlib_module_names
            if is_third_party and module_name != "__main__" and is_library_path(path):
                return module_name
            return None
        frame = frame.f_back
    return None


def _create_key(module_name: str) -> str:
    _generator_counts[module_name] += 1
    return f"{module_name}:{_generator_counts[module_name]}"


def _has_varying_seed(generator: Any) -> bool:
    if hasattr(generator, "seed_seq"):
        return _is_clock_reading(getattr(generator.seed_seq, "entropy", None))
    if not hasattr(generator, "initial_seed"):
        return False
    seed = generator.initial_seed()
    return _is_clock_reading(seed) or (seed >= _MIN_ENTROPY_SEED and seed != _TORCH_DEFAULT_SEED)


def _is_clock_reading(seed: Any) -> bool:
    if not isinstance(seed, int | float):
        return False
    now = int(time.time())
    return any(
        abs(seed - now * units) < _CLOCK_TOLERANCE_S * units for units in _CLOCK_UNITS_PER_SECOND
    )
