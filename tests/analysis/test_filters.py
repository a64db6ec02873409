import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.analysis_builders import run_analyze, write_ray_trial
from tunecli.analysis.filters import MAX_FILTER_LENGTH, parse_filter
from tunecli.model.errors import TuneError
from tunecli.model.keys import ABSENT


@pytest.mark.parametrize(
    "text,matching,non_matching",
    [
        ("lr<0.01", [0.001, 0], [0.01, float("nan"), "0", None, ABSENT]),
        (" lr >= 1e-4 ", [1e-4], [1e-5]),
        ("n=1_000", [1000, 1000.0], [1]),
        ("opt==adam", ["adam"], ["sgd", ABSENT]),
        ("opt!=adam", ["sgd", None, ABSENT], ["adam"]),
        ("opt == \u201ca<b and c\u201d", ["a<b and c"], ["a"]),
        ("name==rock and roll", ["rock and roll"], ["rock"]),
        ("id==00003", ["00003"], ["00004"]),
        ("id!=3", ["00004", "a1b_00003"], ["00003"]),
        ("id<10", ["00009"], ["00010"]),
        ("flag==True", [True], [False]),
        ("x==null", [None], [0]),
        ("x==nan", [float("nan")], [0]),
        ("hiddens==[64, 64]", [[64, 64], (64, 64)], [[64]]),
    ],
)
def test_condition_compares_values(text, matching, non_matching):
    (condition,) = parse_filter(text)
    assert all(map(condition.is_satisfied_by, matching)) and not any(
        map(condition.is_satisfied_by, non_matching)
    )


def test_parse_filter_splits_conditions_at_and():
    conditions = parse_filter("a<1 AND b=='x' and c/d>=2")
    pairs = [(condition.key, condition.value) for condition in conditions]
    assert pairs == [("a", 1), ("b", "x"), ("c/d", 2)]


@pytest.mark.parametrize(
    "text",
    [
        *["", "lr", "lr<", "<1", "lr<<1", "lr=<1", "0<lr<1", "a<1 or b<2", "a==1 or b==2"],
        *["lr<0,01", "lr<adam", "a<1 and", "x<" + "[" * 9000, "x" * (MAX_FILTER_LENGTH + 1)],
    ],
    ids=lambda text: text[:20],
)
def test_parse_filter_rejects_invalid_expression(text):
    with pytest.raises(TuneError, match="filter"):
        parse_filter(text)


@settings(max_examples=400)
@given(st.lists(st.sampled_from([*"<>=!'\" [{1e.-", " and ", "lr", "nan"]) | st.text(max_size=2)))
def test_parse_filter_returns_conditions_or_tune_error_for_any_text(parts):
    try:
        conditions = parse_filter("".join(parts))
    except TuneError:
        return
    for condition in conditions:
        assert {condition.is_satisfied_by(value) for value in (1, "a", None, [1], ABSENT)} <= {
            True,
            False,
        }


def test_condition_compares_numpy_values():
    (not_equal,) = parse_filter("x!=1")
    (less_than,) = parse_filter("x<2")
    assert not_equal.is_satisfied_by(np.ones(2)) and not not_equal.is_satisfied_by(np.int64(1))
    assert less_than.is_satisfied_by(np.float32(1)) and not less_than.is_satisfied_by(np.ones(2))


@pytest.mark.parametrize("value,hint", [("Adam", "Did you mean 'adam'?"), ("adam or sgd", "")])
def test_filter_warns_about_unmatched_string(tmp_path, value, hint):
    for name in ("adam", "sgd"):
        write_ray_trial(tmp_path / name, [1], {"opt": name})
    stderr = run_analyze(tmp_path, "--filter", f"opt!={value}").stderr
    assert f"No trial's opt is {value!r}. {hint}" in stderr and "values are: adam, sgd" in stderr
    assert "Warning" not in run_analyze(tmp_path, "--filter", "opt!=adam and status!=ERROR").stderr


def test_filter_warns_about_number_stored_as_string(tmp_path):
    write_ray_trial(tmp_path / "a", [1], {"lr": "1e-4"})
    for text in ("lr<0.01", "lr<=1e-4", "lr!=0.0001"):
        assert (
            "lr has string values such as '1e-4'" in run_analyze(tmp_path, "--filter", text).stderr
        )
    assert "Warning" not in run_analyze(tmp_path, "--filter", "lr==1e-4").stderr


@pytest.mark.parametrize(
    ("operator", "expected"),
    [(">=", True), ("<=", True), ("==", True), (">", False), ("<", False), ("!=", False)],
)
def test_condition_treats_displayed_value_as_equal(operator, expected):
    (condition,) = parse_filter(f"accuracy{operator}0.94889")
    assert condition.is_satisfied_by(0.9488888) is expected
    assert condition.is_satisfied_by(0.9488911) is expected
