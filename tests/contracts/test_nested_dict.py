import copy
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunecli.contracts import NestedDict

trees = st.dictionaries(
    st.sampled_from("abc"),
    st.recursive(
        st.integers(), lambda inner: st.dictionaries(st.sampled_from("abc"), inner), max_leaves=6
    ),
)


def test_getitem_accepts_full_and_partial_keys():
    data = NestedDict({"a": {"b": {"c": 1}}, ("a", "d"): 2})
    assert data["a", "b", "c"] == data["a"]["b", "c"] == data["a", ("b", "c")] == 1
    assert data["a"].asdict() == {"b": {"c": 1}, "d": 2}
    assert list(data) == [("a", "b", "c"), ("a", "d")]
    assert len(data) == 2
    assert data.shallow_keys() == {"a"}
    assert ("a", "b") in data


@pytest.mark.parametrize("key", ["x", ("a", "x"), ("a", "b", "x"), ()])
def test_missing_key_raises_except_in_get(key):
    data = NestedDict({"a": {"b": 1}})
    with pytest.raises(KeyError):
        data[key]
    with pytest.raises(KeyError):
        del data[key]
    assert key not in data
    assert data.get(key) is None


def test_assignment_creates_parents_and_deletion_removes_them():
    data = NestedDict({"keep": 0})
    data["a", "b", "c"] = 1
    data["a"]["d"] = 2
    del data["a", "b", "c"]
    assert data.asdict() == {"keep": 0, "a": {"d": 2}}
    del data["a", "d"]
    assert data.asdict() == {"keep": 0}


def test_filter_takes_keys_or_another_mapping():
    data = NestedDict({"a": {"b": 1, "c": 2}, "d": 3})
    assert data.filter(["a"]) == {"a": {"b": 1, "c": 2}}
    assert data.filter({"a": {"c": None}}) == {"a": {"c": 2}}
    assert data.filter(["d", "x"], ignore_missing=True) == {"d": 3}
    with pytest.raises(KeyError):
        data.filter(["x"])


@given(trees)
def test_round_trip_preserves_empty_mappings(tree):
    data = NestedDict(tree)
    assert data.asdict() == tree
    assert NestedDict(data.items()).asdict() == tree
    assert pickle.loads(pickle.dumps(data)) == data


@given(trees)
def test_copies_share_no_structure(tree):
    before = copy.deepcopy(tree)
    data = NestedDict(tree)
    for duplicate in (data.copy(), copy.copy(data)):
        for path in list(duplicate):
            duplicate[path] = "changed"
    assert data.asdict() == tree == before
