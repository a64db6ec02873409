import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunecli.store import paths


@given(st.text())
def test_sanitise_name_returns_portable_name(text):
    name = paths.sanitise_name(text)
    assert 0 < len(name.encode()) <= 100 and name[0] not in ".-" and name[-1] not in ". "
    assert not re.search(r'[\x00-\x20<>:"/\\|?*\[\]{}$`\'~]', name)


@pytest.mark.parametrize(
    ("preferred", "used", "expected"),
    [("7", [], "7"), ("7", ["7", "7_2"], "7_3"), ("7_2", ["7"], "7_2"), ("7_2", ["7_2"], "7_3")],
)
def test_find_unused_checkpoint_name_appends_one_number(preferred, used, expected):
    used_names = {f"checkpoint_{suffix}" for suffix in used}
    name = paths.find_unused_checkpoint_name(f"checkpoint_{preferred}", used_names.__contains__)
    assert name == f"checkpoint_{expected}"
