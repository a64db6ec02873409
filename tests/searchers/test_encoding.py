import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunecli.searchers.encoding import decode_coordinate, encode_number, is_unordered
from tunecli.spec import domains


@given(
    st.sampled_from(
        [
            domains.uniform(-1, 3),
            domains.loguniform(1e-5, 1),
            domains.quniform(0, 1, 0.1),
            domains.qloguniform(0.5, 8, 0.5),
            domains.randint(-3, 4),
            domains.qrandint(0, 20, 5),
            domains.lograndint(1, 1000),
            domains.qlograndint(2, 64, 2),
            domains.randn(1, 2),
            domains.qrandn(0, 1, 0.5),
        ]
    ),
    st.floats(0, 1),
)
def test_encode_number_inverts_decode_coordinate(domain, coordinate):
    value = decode_coordinate(domain, coordinate)
    assert decode_coordinate(domain, encode_number(domain, value)) == pytest.approx(
        value, rel=1e-4, abs=1e-4
    )


@pytest.mark.parametrize(
    ("options", "unordered"),
    [([16, 32, 64], False), ([1, 0.1, 0.01], False), ([1, 3, 2], True), (["a", "b", "c"], True)],
)
def test_is_unordered_except_for_sorted_numbers(options, unordered):
    assert is_unordered(domains.choice(options)) == unordered
