import subprocess
import sys
import typing
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunecli.contracts import (
    JAXTensorSpec,
    ModelSpec,
    NestedDict,
    NPTensorSpec,
    TensorSpec,
    TFTensorSpec,
    TorchTensorSpec,
)

SPECS = {
    "numpy": NPTensorSpec,
    "torch": TorchTensorSpec,
    "jax.numpy": JAXTensorSpec,
    "tensorflow": TFTensorSpec,
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "numpy")) for name in SPECS]
)
def test_tensor_spec_checks_type_rank_size_and_dtype(name):
    library = pytest.importorskip(name)
    for dtype in (library.float32, np.float32, "float32"):
        spec = SPECS[name]("b, h", h=4, dtype=dtype)
        good = library.zeros((3, 4), dtype=library.float32)
        spec.validate(good)
        spec.validate(spec.fill(2))
        TensorSpec("b, h", dtype=dtype).validate(good)
        assert np.asarray(spec.fill(2)).tolist() == [[2] * 4]
        for shape in [(3, 5), (4,), (3, 4, 1)]:
            with pytest.raises(ValueError, match=r"expected shape \(b, h=4\), found shape"):
                spec.validate(library.zeros(shape, dtype=library.float32))
        with pytest.raises(ValueError, match="expected dtype float32, found dtype int32"):
            spec.validate(library.zeros((3, 4), dtype=library.int32))
    for other in set(SPECS.values()) - {SPECS[name]}:
        with pytest.raises(ValueError, match=r"expected a \w+ tensor"):
            other("b, h").validate(good)


def test_tensor_spec_imports_no_tensor_library():
    code = """
import sys
from tunecli.contracts import *
for kind in (TensorSpec, NPTensorSpec, TorchTensorSpec, JAXTensorSpec, TFTensorSpec):
    try:
        kind("b", dtype="float32").validate([1.0])
    except ValueError:
        print("rejected")
print({"numpy", "torch", "jax", "tensorflow"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        *["rejected"] * 5,
        "set()",
    ]


def test_tensor_spec_exposes_shape_and_dtype():
    spec = TensorSpec(" b ,h", h=np.int64(4), dtype=float)
    assert (spec.shape, spec.full_shape, spec.dtype) == (("b", 4), (1, 4), float)
    assert spec == TensorSpec("b, h", h=4, dtype=np.float64) != TensorSpec("b, h", h=5)
    TensorSpec("").validate(np.ones(3).mean())


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ("b, b", {}, "twice"),
        ("b, 4", {}, "fix sizes by keyword"),
        ("b,, h", {}, "not a name"),
        (("b", 4), {}, "names in a string"),
        ("batch", {"bach": 4}, "Did you mean 'batch'"),
        *[("b", {"b": size}, "positive integer") for size in (0, -1, 1.0, True, "4", None)],
        ("b", {"dtype": "flaot32"}, "Did you mean 'float32'"),
        ("b", {"dtype": list}, "not a dtype"),
    ],
)
def test_tensor_spec_rejects_invalid_arguments(shape, options, message):
    TensorSpec("b", b=1)  # What is cached for 1 must not get_value for 1.0 or True.
    with pytest.raises(ValueError, match=message):
        TensorSpec(shape, **options)


@pytest.mark.parametrize(
    "leaf", [3, "float", None, (), (int, 3), [int], list[int], int | None, typing.Any, len]
)
def test_model_spec_rejects_invalid_leaf(leaf):
    with pytest.raises(ValueError, match="key 'b' of a ModelSpec must be"):
        ModelSpec({"a": {"b": leaf}})
    with pytest.raises(ValueError, match="must be"):
        ModelSpec({"a": {"c": int}})["a"]["b"] = leaf


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": {"size": "1"}}, "key 'a/size': expected int or float, found str '1'"),
        ({"a": {"sise": 1}}, "key 'a/size': .* no such key. Is 'a/sise' a misspelling of it"),
        ({"a": 1}, "key 'a': expected a mapping with 'size', found int 1"),
        (defaultdict(dict), "key 'a': .* no such key"),
        (None, "expected a mapping with 'a', found None"),
    ],
)
def test_model_spec_error_names_key_expected_and_found(data, message):
    with pytest.raises(ValueError, match=message):
        ModelSpec({"a": {"size": (int, float)}}).validate(data)


@pytest.mark.parametrize("kind", [dict, NestedDict])
def test_model_spec_rejects_extra_keys_only_in_exact_match(kind):
    spec = ModelSpec({"a": {"b": int}, "options": dict})
    spec.validate(kind({"a": {"b": 1}, "options": {"any": 1}}), exact_match=True)
    data = kind({"a": {"b": 1, "c": 2}, "options": {}})
    spec.validate(data)
    with pytest.raises(ValueError, match="key 'a/c': expected no such key"):
        spec.validate(data, exact_match=True)


@given(st.lists(st.dictionaries(st.sampled_from("bht"), st.integers(0, 2)), min_size=1, max_size=4))
def test_model_spec_accepts_batch_only_with_consistent_dimensions(tensors):
    spec = ModelSpec({str(i): TensorSpec(",".join(sizes)) for i, sizes in enumerate(tensors)})
    batch = {str(i): np.zeros(list(sizes.values())) for i, sizes in enumerate(tensors)}
    if all(len({sizes[name] for sizes in tensors if name in sizes}) < 2 for name in "bht"):
        spec.validate(batch)
    else:
        with pytest.raises(ValueError, match=r"expected (\w)=\d, as in key '\d', found \1=\d"):
            spec.validate(batch)


@pytest.mark.parametrize("direction", [1, -1])
def test_model_spec_compares_free_dimension_with_fixed_one(direction):
    spec = ModelSpec([("x", TensorSpec("h", h=4)), ("y", TensorSpec("h"))][::direction])
    with pytest.raises(ValueError, match="expected h="):
        spec.validate({"x": np.zeros(4), "y": np.zeros(5)})
