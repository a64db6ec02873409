import argparse
import json
import math

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tunecli.model.errors import TuneError
from tunecli.worker.scripts import arguments
from tunecli.worker.scripts.command_line import expand_placeholders, get_constant_prefix

BUILTIN_VALUES = {"trial_dir": "/runs/a b", "seed": "7"}
CONFIG = {"lr": 1e-5, "model": {"depth": 3}, "sizes": [64, 32], "name": "a b", "none": None}

SPECIAL_TOKENS = [
    "{",
    "}",
    "{lr}",
    "${",
    "\\",
    "'",
    '"',
    " ",
    ",",
    "=",
    ":",
    "[",
    "]",
    "\n",
    "é",
    "-",
]
texts = st.lists(
    st.sampled_from([*SPECIAL_TOKENS, "true", "null", "1", "1e3", "a", "$", "(", "*"])
    | st.characters(exclude_characters="\0", exclude_categories=["Cs"]),
    max_size=8,
).map("".join)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts
keys = st.sampled_from(["a", "b", "lr", "drop_out", "x-y"])
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3)
)
configs = st.dictionaries(keys, values, max_size=4)


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("--lr={lr}", "--lr=1e-05"),
        ("{model.depth}x{model/depth}", "3x3"),
        ("{sizes}", "[64, 32]"),
        ("{sizes.1}", "32"),
        ("{model}", '{"depth": 3}'),
        ("{none}", "null"),
        ("{trial_dir}/{name}", "/runs/a b/a b"),
        ('{"opt": {"lr": {lr}}}', '{"opt": {"lr": 1e-05}}'),
        ('{{"lr": {lr}}}', '{"lr": 1e-05}'),
        ("{{print}}", "{print}"),
        ("{print $1}", "{print $1}"),
        ("${HOME}/${lr}", "${HOME}/${lr}"),
        ("a{3}{}", "a{3}{}"),
        ("", ""),
    ],
)
def test_expand_placeholders_makes_one_argument_per_word(word, expected):
    assert expand_placeholders([word], CONFIG, BUILTIN_VALUES) == [expected]


def test_expand_placeholders_writes_integral_floats_as_integers():
    config = {"steps": 1e5, "fraction": 1.0, "limit": 1e30}
    assert expand_placeholders(["{steps}", "{args}", "{overrides}"], config, {}) == [
        "100000",
        *("--steps=100000", "--fraction=1", "--limit=1e+30"),
        *("steps=100000", "fraction=1.0", "limit=1e+30"),
    ]


def test_expand_placeholders_prefers_config_to_builtin_value():
    assert expand_placeholders(["{seed}"], {}, BUILTIN_VALUES) == ["7"]
    assert expand_placeholders(["{seed}"], {"seed": 0}, BUILTIN_VALUES) == ["0"]


def test_args_placeholder_passes_every_value_except_null():
    assert expand_placeholders(["{args}"], CONFIG, BUILTIN_VALUES) == [
        *("--lr=1e-05", "--model.depth=3", "--sizes", "64", "32", "--name=a b")
    ]


@pytest.mark.parametrize(
    ("style", "expected"),
    [("flag", ["--x"]), ("no-flag", ["--x", "--no-y"]), ("value", ["--x=true", "--y=false"])],
)
def test_args_placeholder_formats_booleans_by_bool_args(style, expected):
    assert expand_placeholders(["{args}"], {"x": True, "y": False}, {}, style) == expected


@pytest.mark.parametrize(
    ("word", "config", "message"),
    [
        ("{lrr}", CONFIG, "Did you mean 'lr'"),
        ("{lr:.3f}", CONFIG, r"\{lr:\.3f\} is not in"),
        ("{print}", CONFIG, "write {{print}}"),
        ("x{args}", CONFIG, r"\{args\}.* word"),
        ("{args}", {"x": False}, "'x'.*bool_args"),
        ("{x}", {"x": "a\0b"}, "argument .*config_file"),
        ("{x}", {"x": "\ud800"}, "argument .*config_file"),
        ("{overrides}", {"--help": 1}, "key '--help'"),
    ],
)
def test_expand_placeholders_rejects_invalid_input(word, config, message):
    with pytest.raises(TuneError, match=message):
        expand_placeholders([word], config, BUILTIN_VALUES)


def test_to_argument_value_accepts_only_data():
    np = pytest.importorskip("numpy")
    assert arguments.to_argument_value({1: (np.float32(0.5), np.arange(2))}) == {"1": [0.5, [0, 1]]}
    with pytest.raises(TuneError, match=r"'a\.b' is len"):
        arguments.to_argument_value({"a": {"b": len}})


def test_constant_prefix_ends_at_first_config_placeholder():
    words = ["python", "{spec_dir}/t.py", "{lr}", "x"]
    assert get_constant_prefix(words, "/s") == ["python", "/s/t.py"]


@given(texts, st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=3))
def test_args_placeholder_round_trips_through_argparse(text, numbers):
    parser = argparse.ArgumentParser()
    parser.add_argument("--text")
    parser.add_argument("--numbers", type=float, nargs="+")
    config = {"text": "x" + text, "numbers": numbers}
    assert vars(parser.parse_args(expand_placeholders(["{args}"], config, {}))) == config


@given(texts)
def test_expand_placeholders_never_splits_or_expands_value(text):
    assert expand_placeholders(["{a}", "<{a}>"], {"a": text, "lr": 1}, {}) == [text, f"<{text}>"]


@given(texts.filter(lambda text: "$" not in text))
def test_expand_placeholders_treats_doubled_braces_as_literal(text):
    word = ("{" + text).replace("{", "{{").replace("}", "}}")
    assert expand_placeholders([word], {"lr": 1}, {}) == ["{" + text]


@settings(max_examples=300)
@given(
    st.lists(texts | st.text() | st.sampled_from(["{args}", "{overrides}", "{a.b}"]), max_size=4),
    configs | st.dictionaries(st.text(max_size=3), scalars, max_size=2),
    st.sampled_from([None, "flag", "no-flag", "value"]),
)
def test_expand_placeholders_returns_arguments_or_raises_tune_error(words, config, bool_args):
    try:
        argv = expand_placeholders(words, config, BUILTIN_VALUES, bool_args)
    except TuneError:
        return
    assert all(type(argument) is str and "\0" not in argument for argument in argv)
    if not {"{args}", "{overrides}"} & set(words):
        assert len(argv) == len(words)


@pytest.mark.parametrize("token", ["{", "{a", "${", "{{", "{a}", "\\", "{a.", "1"])
def test_expand_placeholders_handles_long_words_and_values(token):
    text = token * (100_000 // len(token))
    assert len(expand_placeholders([text], {"a": 1}, {})) == 1
    assert len(expand_placeholders(["{overrides}"], {"a": text}, {})) == 1
    assert json.loads(arguments.format_config_file({"a": text})) == {"a": text}


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(["1e-05", '"2e3\\', "é"]))
def test_config_file_parses_as_json_and_yaml(number, text):
    config = {"1e3": [number, 1e-5, 1e22, text, True]}
    written = arguments.format_config_file(config)
    assert json.loads(written) == yaml.safe_load(written) == config


def convert_integral_floats(value):
    """Apply the documented rule that an integral float other than 0 and ±1 becomes an integer."""
    if isinstance(value, list):
        return [convert_integral_floats(item) for item in value]
    if isinstance(value, dict):
        return {key: convert_integral_floats(item) for key, item in value.items()}
    if isinstance(value, float) and value.is_integer() and 1 < abs(value) <= 2**53:
        return int(value)
    return value


@pytest.mark.slow
@settings(max_examples=600)
@given(values.filter(lambda value: not (isinstance(value, dict) and value)))
def test_overrides_placeholder_round_trips_through_hydra(value):
    pytest.importorskip("hydra")
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from omegaconf import OmegaConf

    [word] = expand_placeholders(["{overrides}"], {"group": {"key": value}}, {})
    [override] = OverridesParser.create().parse_overrides([word])
    assert override.key_or_group == "group.key"
    received = OmegaConf.to_container(OmegaConf.create({"v": override.value()}), resolve=True)
    assert repr(received["v"]) == repr(convert_integral_floats(value))


def test_overrides_placeholder_keeps_hydra_key_syntax():
    config = {"+extra": {"x": math.inf}, "hydra/launcher": "basic", "version": "1.0"}
    assert expand_placeholders(["{overrides}"], config, {}) == [
        *("+extra.x=inf", "hydra/launcher=basic", "version='1.0'")
    ]
