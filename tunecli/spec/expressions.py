"""The `eval` operator: simpleeval, restricted to arithmetic, the spec and seeded random numbers."""

import ast
import math
import random
import re
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import simpleeval

from tunecli.model.errors import TuneError
from tunecli.spec.diagnostics import suggest_name
from tunecli.spec.limits import (
    CHARACTERS_PER_VALUE,
    MAX_EXPRESSION_LENGTH,
    MAX_EXPRESSION_RESULT,
    MAX_EXPRESSION_STEPS,
    MAX_INTEGER_BITS,
)
from tunecli.spec.views import ListView, View

_MATH_MEMBERS = {
    name: getattr(math, name)
    for name in (
        *("e", "pi", "tau", "inf", "nan", "ceil", "floor", "trunc", "fabs", "fmod", "gcd", "pow"),
        *("sqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "hypot", "erf"),
        *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
        *("degrees", "radians", "copysign", "isclose", "isfinite", "isinf", "isnan", "fsum"),
    )
}
_RANDOM_FUNCTIONS = (
    *("random", "uniform", "randint", "randrange", "choice", "choices", "sample", "triangular"),
    *("gauss", "normalvariate", "lognormvariate", "expovariate", "betavariate", "gammavariate"),
)
#: For each function of `np.random`, the index of the argument that sets the result's size.
_NUMPY_SIZE_INDICES = {
    **dict.fromkeys(("rand", "randn", "random", "random_sample", "standard_normal"), 0),
    "permutation": 0,
    **dict.fromkeys(("choice", "exponential", "poisson", "geometric", "dirichlet"), 1),
    **dict.fromkeys(("uniform", "randint", "normal", "lognormal", "beta", "gamma", "binomial"), 2),
    "triangular": 3,
}
#: The cost of numpy's work, in evaluator steps.
_STEPS_PER_NUMPY_CALL = 10
_SHUFFLED_ITEMS_PER_STEP = 100
_STRING_METHODS = {"lower", "upper", "strip", "split", "startswith", "endswith"}
_WIDE_FORMAT = re.compile(r"\d{4}|\*")
_TOO_LARGE_MESSAGE = "it creates a number, list or string that is too large"


class _Function:
    """Wraps `function`, so that an expression can call it but cannot read its attributes."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


class _Namespace:
    """Replaces the module `name` in an expression, and exposes only `members`."""

    def __init__(self, name: str, members: dict[str, Any]) -> None:
        self._name = name
        self._members = members

    def __getattr__(self, name: str) -> Any:
        if name not in self._members:
            hint = suggest_name(name, self._members)
            raise TuneError(f"{self._name}.{name} is not available{hint}")
        member = self._members[name]
        if callable(member):
            return _Function(f"{self._name}.{name}", member)
        return member


class _AllNames:
    """An entry of simpleeval's `allowed_attrs` that allows every attribute."""

    def __contains__(self, name: str) -> bool:
        return True


class _Evaluator(simpleeval.EvalWithCompoundTypes):  # type: ignore[misc]
    """An evaluator that limits the number of values that an expression processes."""

    step_count = 0

    def add_steps(self, count: int) -> None:
        """Add `count` steps, and raise TuneError if the total exceeds the limit."""
        self.step_count += count
        if self.step_count > MAX_EXPRESSION_STEPS:
            raise TuneError(f"it processes more than {MAX_EXPRESSION_STEPS:,} values")

    def check_result(self, result: Any) -> None:
        """Limit the size of `result`, including the views in it, before they are copied."""
        if isinstance(result, _Function | _Namespace):
            raise TuneError(f"it returns {result._name} itself, not a value")
        self._count_value(result)
        if self.step_count > MAX_EXPRESSION_RESULT:
            raise TuneError(f"it returns more than {MAX_EXPRESSION_RESULT:,} values")
        if isinstance(result, View | dict):
            for key in result:
                self.check_result(key)
                self.check_result(result[key])
        elif isinstance(result, list | tuple | set):
            for item in result:
                self.check_result(item)

    def _count_value(self, value: Any) -> None:
        count = 1
        if isinstance(value, str | bytes):
            count += len(value) // CHARACTERS_PER_VALUE
        self.add_steps(count)

    def _eval_attribute(self, node: ast.Attribute) -> Any:
        try:
            return super()._eval_attribute(node)
        except simpleeval.AttributeDoesNotExist:
            # Indexing raises the view's error, which suggests a similar key.
            return self._eval(node.value)[node.attr]

    def _check_disallowed_items(self, item: Any) -> None:
        """simpleeval calls this for every intermediate result and its items: a step for each."""
        self._count_value(item)
        if isinstance(item, int) and item.bit_length() > MAX_INTEGER_BITS:
            raise TuneError(_TOO_LARGE_MESSAGE)
        if isinstance(item, complex):
            raise TuneError("it creates a complex number")
        super()._check_disallowed_items(item)


@lru_cache(maxsize=4096)
def parse_expression(source: str) -> ast.expr:
    """Return the syntax tree of `source`. Raises TuneError unless it is one valid expression."""
    if len(source) > MAX_EXPRESSION_LENGTH:
        raise TuneError(f"an eval may have at most {MAX_EXPRESSION_LENGTH:,} characters")
    try:
        tree = ast.parse(source.strip(), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise TuneError(f"eval takes one expression: {getattr(error, 'msg', error)}") from None
    for node in ast.walk(tree):
        format_spec = getattr(node, "format_spec", None)
        if format_spec and re.search(r"\d{4}|\{", ast.unparse(format_spec)):
            raise TuneError("a format in eval must be constant, and narrower than 1,000")
    return tree.body


def evaluate_expression(
    source: str, spec: View, rng: random.Random, array_type: type[list[Any]]
) -> Any:
    """Return the value of the expression `source`, which may contain views of `spec`.

    `random` and `np.random` sample from `rng`, and `np.random` returns arrays as `array_type`.
    Raises TuneError if the expression is not allowed or exceeds a limit.
    """
    allowed_attributes = {
        View: _AllNames(),
        _Namespace: _AllNames(),
        ListView: (),
        str: _STRING_METHODS,
    }
    names: dict[str, Any] = {"spec": spec}
    evaluator = _Evaluator(_PYTHON_OPERATORS, dict(_BUILT_INS), names, allowed_attributes)
    names.update(_build_modules(evaluator, rng, array_type))
    try:
        result = evaluator.eval(source, parse_expression(source))
    except (simpleeval.NameNotDefined, simpleeval.FunctionNotDefined) as error:
        name = getattr(error, "name", None) or error.func_name
        if name in spec["config"]:
            hint = f"\nDid you mean 'spec.config.{name}'?"
        else:
            hint = suggest_name(name, [*names, *_BUILT_INS])
        raise TuneError(f"{name!r} is not one of spec, random, math and np.random{hint}") from None
    except simpleeval.InvalidExpression as error:
        raise TuneError(f"{error}\nAn eval is an expression, not arbitrary Python.") from None
    evaluator.step_count = 0
    evaluator.check_result(result)
    return result


def _build_modules(
    evaluator: _Evaluator, rng: random.Random, array_type: type[list[Any]]
) -> dict[str, _Namespace]:
    get_generator = cache(partial(_make_numpy_generator, rng))

    def call_numpy_random(name: str, /, *args: Any, **kwargs: Any) -> Any:
        evaluator.add_steps(_estimate_numpy_steps(name, args, kwargs))
        value = getattr(get_generator(), name)(*args, **kwargs)
        if hasattr(value, "tolist"):
            value = value.tolist()
        if type(value) is list:
            return array_type(value)
        return value

    python_random = {name: partial(_call_random, rng, name) for name in _RANDOM_FUNCTIONS}
    numpy_random = {name: partial(call_numpy_random, name) for name in _NUMPY_SIZE_INDICES}
    return {
        "math": _Namespace("math", _MATH_MEMBERS),
        "random": _Namespace("random", python_random),
        "np": _Namespace("np", _MATH_MEMBERS | {"random": _Namespace("np.random", numpy_random)}),
    }


def _check_size(size: float, limit: int = MAX_EXPRESSION_STEPS) -> None:
    if abs(size) > limit:
        raise TuneError(_TOO_LARGE_MESSAGE)


def _call_random(rng: random.Random, name: str, *args: Any, **kwargs: Any) -> Any:
    _check_size(kwargs.get("k", 0))
    _check_size(sum(kwargs.get("counts", ())))
    return getattr(rng, name)(*args, **kwargs)


def _make_numpy_generator(rng: random.Random) -> Any:
    import numpy

    return numpy.random.RandomState([rng.getrandbits(32), rng.getrandbits(32)])


def _estimate_numpy_steps(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Return the cost of calling `np.random.<name>`. Raises TuneError if an array is too large."""
    size_index = _NUMPY_SIZE_INDICES[name]
    sizes = args[size_index : size_index + 1]
    if name in ("rand", "randn"):
        sizes = args
    elif name == "permutation" and args and not isinstance(args[0], int):
        sizes = (len(args[0]),)
    dimensions: list[Any] = []
    for size in (*sizes, kwargs.get("size")):
        if isinstance(size, list | tuple):
            dimensions.extend(size)
        else:
            dimensions.append(size)
    _check_size(math.prod(dimension or 1 for dimension in dimensions))
    population = args[0] if args else kwargs.get("a")
    if name == "choice" and isinstance(population, int):
        _check_size(population)
        # Without replacement, numpy shuffles the entire population.
        return _STEPS_PER_NUMPY_CALL + abs(population) // _SHUFFLED_ITEMS_PER_STEP
    return _STEPS_PER_NUMPY_CALL


def _checked_range(*args: int) -> list[int]:
    _check_size(len(range(*args)))
    return list(range(*args))


def _checked_round(number: float, digits: int | None = None) -> float:
    _check_size(digits or 0, MAX_INTEGER_BITS)
    return round(number, digits)


def _checked_power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1 and exponent > 0:
        _check_size(exponent * (base.bit_length() - 1), MAX_INTEGER_BITS)
    return base**exponent


def _checked_modulo(left: Any, right: Any) -> Any:
    if isinstance(left, bytes):
        raise TuneError("bytes cannot be formatted")
    if isinstance(left, str) and any(map(_WIDE_FORMAT.search, re.findall(r"%[^a-zA-Z%]*", left))):
        raise TuneError(_TOO_LARGE_MESSAGE)
    return left % right


def _make_eager(function: Callable[..., Any]) -> Callable[..., list[Any]]:
    """The step limit counts the items of a list, but not those of an iterator."""
    return lambda *args, **kwargs: list(function(*args, **kwargs))


_PYTHON_OPERATORS = simpleeval.DEFAULT_OPERATORS | {
    ast.Pow: _checked_power,
    ast.Mod: _checked_modulo,
}
_SAFE_BUILT_INS = (abs, all, any, bool, float, int, len, max, min, sorted, str, sum)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _SAFE_BUILT_INS},
    **{function.__name__: _make_eager(function) for function in (enumerate, reversed, zip)},
    "range": _checked_range,
    "round": _checked_round,
    "pow": _checked_power,
}
_BUILT_INS = {name: _Function(name, function) for name, function in _FUNCTIONS.items()}
