"""A trainable's large data is loaded once, and each trial receives it unmodified."""

import os
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tunecli as tune
from tunecli.executors.pickling import build_trainable_source
from tunecli.worker import loading

TEXT_BYTES = 32 << 20


def make_strings():
    return [f"{index:>{TEXT_BYTES // 1000}}" for index in range(1000)]


def as_parameter(data):
    return tune.with_parameters(lambda config, data: read_and_modify(data), data=data)


def as_variable(data):
    return lambda config: read_and_modify(data)


def as_attribute(data):
    class Reader(tune.Trainable):
        splits = ({"train": data},)

        def step(self):
            return read_and_modify(self.splits[0]["train"]) | {"done": True}

    return Reader


def with_copy_of_head(data):
    return partial(
        lambda config, data, head: read_and_modify(data), data=data, head=data.head().copy()
    )


def read_and_modify(data):
    before, data[0] = data[0].strip(), "changed"
    return {"first": before, "private": psutil.Process().memory_full_info().uss}


@pytest.mark.parametrize(
    ("build_trainable", "container_type"),
    [
        (as_parameter, list),
        (as_variable, lambda items: dict(enumerate(items))),
        (as_attribute, partial(pd.Series, dtype=object)),
        (with_copy_of_head, partial(pd.Series, dtype=object)),
    ],
)
def test_shared_data_is_copy_on_write(build_trainable, container_type):
    trials = tune.run(build_trainable(container_type(make_strings())), num_samples=2, jobs=1).trials
    assert [trial.last_result["first"] for trial in trials] == ["0", "0"]
    assert all(trial.last_result["private"] < TEXT_BYTES / 2 for trial in trials)


def test_shared_data_reaches_spawned_trial():
    frame = pd.DataFrame({"name": [f"n{i}" for i in range(600)], "size": range(600)})
    first_sizes = frame["size"].to_numpy()[:3].copy()

    def train(config):
        return {"seen": [frame["name"][599], int(frame["size"].sum()), first_sizes.tolist()]}

    [trial] = tune.run(train, start_method="spawn").trials
    assert trial.last_result["seen"] == ["n599", sum(range(600)), [0, 1, 2]]


def test_shared_data_with_user_code_is_unpickled_in_trial():
    class ProcessIdProbe:
        def __reduce__(self):
            return (lambda: os.getpid()), ()

    data = [*range(1000), ProcessIdProbe()]
    for trial in tune.run(lambda config: {"loader": data[-1]}, num_samples=2).trials:
        assert trial.last_result["loader"] == trial.last_result["pid"]


def test_shared_data_excludes_constant_of_user_module(monkeypatch):
    Path("sentinels.py").write_text(
        "class Sentinel:\n    def __reduce__(self): return 'SENTINEL'\nSENTINEL = Sentinel()\n"
    )
    monkeypatch.syspath_prepend(".")
    trainable = partial(print, [__import__("sentinels").SENTINEL] * 1000)
    assert build_trainable_source(trainable).shared_data_libraries is None
    del sys.modules["sentinels"]


def test_shared_data_accepts_range_too_long_for_len():
    seeds = range(10**30)
    assert tune.run(lambda config: {"seed": seeds[7]}).trials[0].last_result["seed"] == 7


def test_shared_data_preserves_identity_of_strings_and_tuples():
    pad, rows = "pad", [(index, "pad") for index in range(600)]
    referenced = rows[3]

    def train(config):
        return {
            "same": [sum(row[1] is pad for row in rows), sum(row is referenced for row in rows)]
        }

    assert tune.run(train).trials[0].last_result["same"] == [600, 1]


def test_checkpoint_call_is_detected_when_data_has_same_string():
    rows = [{"get_checkpoint": index} for index in range(600)]

    def train(config):
        return {"size": len(rows), "fresh": tune.get_checkpoint() is None}

    train.__module__ = "__main__"  # As in a notebook, with no file to read.
    scheduler = {"type": "hyperband", "max_t": 3}  # It needs a trainable that can pause.
    analysis = tune.run(train, scheduler=scheduler, metric="size", mode="max")
    assert analysis.trials[0].last_result["fresh"]


def test_run_names_function_given_for_wrong_key():
    with pytest.raises(
        tune.TuneError, match=r"resources_per_trial must be .* not <function make_strings"
    ):
        tune.run(print, resources_per_trial=make_strings)


def test_run_never_calls_repr_of_data():
    class Rows(list):
        def __repr__(self):
            raise AssertionError("this takes seconds for a real data set")

    trainable = tune.with_parameters(lambda config, rows: {"size": len(rows)}, rows=Rows("abc"))
    assert tune.run(trainable).trials[0].last_result["size"] == 3


def test_trial_name_uses_function_of_partial():
    def fit(config, rows):
        return {"name": tune.get_context().get_trial_name()}

    [trial] = tune.run(partial(fit, rows=[0.5, 1.5])).trials
    assert trial.last_result["name"] == "fit_00000"


def describe_structure(value, numbers):
    """Replace each repeated list by its number in traversal order, so that aliasing is visible."""
    if not isinstance(value, list):
        return value
    if id(value) in numbers:
        return numbers[id(value)]
    numbers[id(value)] = f"list {len(numbers)}"
    return [describe_structure(item, numbers) for item in value]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    long=st.lists(st.booleans(), min_size=5, max_size=5),
    links=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), max_size=6),
    referenced=st.lists(st.integers(0, 4), min_size=1, max_size=3),
)
def test_shared_data_preserves_aliasing(long, links, referenced):
    lists = [[index] * (500 if is_long else 1) for index, is_long in enumerate(long)]
    for outer, inner in links:
        lists[outer].append(lists[inner])
    argument_lists = [lists[index] for index in referenced]
    try:
        loaded = loading.load_trainable(
            build_trainable_source(partial(print, *argument_lists)), "."
        )
    finally:
        loading._shared_data_unpicklers.clear()
    assert describe_structure(list(loaded.args), {}) == describe_structure(argument_lists, {})
