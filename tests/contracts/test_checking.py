import asyncio
import copy

import numpy as np
import pytest

from tunecli.contracts import ModelSpec, NestedDict, TensorSpec, check_specs, enforce_declared

BATCH = ModelSpec({"obs": TensorSpec("b, h", h=4)})


def make_policy(input_spec=BATCH, output_spec=object, body=lambda data: data, **options):
    class Policy:
        inputs, outputs = input_spec, output_spec
        __hash__ = None

        @check_specs(input_spec="inputs", output_spec="outputs", **options)
        def forward(self, batch, scale=1):
            return body(batch)

    return Policy()


@pytest.mark.parametrize(
    "spec", [BATCH, BATCH.asdict(), property(lambda self: BATCH), lambda self: BATCH]
)
def test_check_specs_accepts_attribute_property_or_method(spec):
    policy, good = make_policy(spec), {"obs": np.zeros((2, 4))}
    assert policy.forward(good, 2) is policy.forward(batch=good, scale=2) is good
    with pytest.raises(ValueError) as raised:
        policy.forward({"obs": np.zeros((2, 5))})
    assert str(raised.value) == (
        "bad input of Policy.forward: key 'obs': expected shape (b, h=4), found shape (2, 5)."
    )


def test_check_specs_shares_dimensions_between_input_and_output():
    policy = make_policy(output_spec=TensorSpec("b"), body=lambda batch: np.zeros(2))
    policy.forward({"obs": np.zeros((2, 4))})
    with pytest.raises(ValueError, match=r"bad output .* b=3, as in input key 'obs', found b=2"):
        policy.forward({"obs": np.zeros((3, 4))})


def test_check_specs_allows_different_fixed_sizes_of_one_dimension():
    policy = make_policy(output_spec=TensorSpec("b, h", h=8), body=lambda batch: np.zeros((2, 8)))
    assert policy.forward({"obs": np.zeros((2, 4))}).shape == (2, 8)


@pytest.mark.parametrize("kind", [dict, NestedDict])
@pytest.mark.parametrize("cache", [False, True])
def test_filter_passes_only_the_specs_keys_on_every_call(kind, cache):
    policy = make_policy({"a": {"b": int}}, filter=True, cache=cache)
    batch = kind({"a": {"b": 1, "c": 2}, "d": 3})
    for _ in range(2):
        seen = policy.forward(batch)
        assert type(seen) is kind and seen == {"a": {"b": 1}}
    assert batch["d"] == 3


def test_filter_passes_single_tensor_unchanged():
    tensor = np.zeros(3)
    assert make_policy(TensorSpec("b"), filter=True).forward(tensor) is tensor


def test_exact_matches_are_checked_before_filtering():
    with pytest.raises(ValueError, match=r"bad input .* key 'b'"):
        make_policy({"a": int}, filter=True, input_exact_match=True).forward({"a": 1, "b": 2})
    with pytest.raises(ValueError, match=r"bad output .* key 'b'"):
        make_policy(dict, {"a": int}, output_exact_match=True).forward({"a": 1, "b": 2})


def test_cache_skips_checks_only_after_valid_call_of_same_instance():
    uncached, cached = make_policy(int), make_policy(int, cache=True)
    uncached.forward(1)
    for policy in (uncached, cached, cached):
        with pytest.raises(ValueError, match="expected int, found str 'x'"):
            policy.forward("x")
    cached.forward(1)
    assert cached.forward("x") == "x"
    with pytest.raises(ValueError):
        copy.copy(cached).forward("x")


def test_check_specs_checks_coroutine_result():
    class Server:
        outputs = int

        @check_specs(output_spec="outputs")
        async def get_value(self, value):
            return value

    assert asyncio.run(Server().get_value(1)) == 1
    with pytest.raises(ValueError, match=r"bad output of Server\.get_value"):
        asyncio.run(Server().get_value("x"))


def test_check_specs_explains_misuse():
    for options in [{}, {"input_spec": BATCH}, {"output_spec": "outputs", "filter": True}]:
        with pytest.raises(ValueError, match="need"):
            check_specs(**options)
    with pytest.raises(ValueError, match=r"Policy\.inputs must give a ModelSpec"):
        make_policy(3).forward({})
    with pytest.raises(AttributeError, match="hidden_size"):
        make_policy(property(lambda self: self.hidden_size)).forward({})
    with pytest.raises(ValueError, match=r"no spec named 'input'\. Did you mean 'inputs'"):
        check_specs("input")(lambda self, batch: None)(make_policy(), {})


def make_trainable(spec):
    def train(config): ...

    train.config_spec = spec
    return train


@pytest.mark.parametrize(
    ("spec", "data"),
    [
        (None, {}),
        ({"lr": float}, {"lr": 1, "other": 2}),
        ({"loss": float, "n": int}, {"loss": np.float32(1), "n": np.int64(1)}),
        ({"model.depth": int, "model/act": str}, {"model": {"depth": 2, "act": "relu"}}),
        ({"info": {"loss": float}}, {"info/loss": 0.5}),
        ({"curve": TensorSpec("n")}, {"curve": np.zeros(3)}),
    ],
)
def test_enforce_declared_accepts_recorded_types_and_key_paths(spec, data):
    assert enforce_declared(make_trainable(spec), "config_spec", data) is None
    assert enforce_declared(make_trainable(spec), "result_spec", "not declared") is None


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"depth": True}, "key 'depth': expected int, found bool True"),
        ({"depth": 2.5}, "key 'depth': expected int, found float 2.5"),
        (
            {"detph": 2},
            "key 'depth': expected int, found no such key. Is 'detph' a misspelling of it",
        ),
    ],
)
def test_enforce_declared_error_names_owner(data, message):
    with pytest.raises(ValueError, match=rf"train\.config_spec is not met: {message}"):
        enforce_declared(make_trainable({"depth": int}), "config_spec", data)


@pytest.mark.slow
def test_check_specs_works_under_jax_jit():
    jax = pytest.importorskip("jax")
    policy = make_policy(output_spec=TensorSpec("b"), body=lambda batch: batch["obs"].sum(1))
    assert jax.jit(policy.forward)({"obs": np.ones((2, 4))}).tolist() == [4, 4]
    with pytest.raises(ValueError, match=r"found shape \(2, 5\)"):
        jax.jit(policy.forward)({"obs": np.ones((2, 5))})


@pytest.mark.slow
def test_check_specs_works_under_tf_function_with_unknown_batch_size():
    tf = pytest.importorskip("tensorflow")
    policy = make_policy(output_spec=TensorSpec("b"), body=lambda batch: batch["obs"][:, 0])
    traced = tf.function(lambda obs: policy.forward({"obs": obs}))
    assert traced.get_concrete_function(tf.TensorSpec((None, 4)))(tf.ones((2, 4))).shape == (2,)
    with pytest.raises(ValueError, match=r"found shape \(None, 5\)"):
        traced.get_concrete_function(tf.TensorSpec((None, 5)))
