import math

import pytest

from tunecli.model.errors import TuneError
from tunecli.plugins import NumberRange


@pytest.mark.parametrize(
    ("bounds", "description", "valid_values", "invalid_values"),
    [
        ({}, "a number", [-1, 0.5], [True, "1", None, math.nan, math.inf, 10**400]),
        ({"minimum": 0, "maximum": 1}, "a number from 0 to 1", [0, 1], [-0.1, 1.1]),
        ({"greater_than": 0, "maximum": 1}, "a number above 0 and up to 1", [1e-9, 1], [0, 2]),
        ({"minimum": 1, "integer": True}, "an integer of at least 1", [1, 1e3], [0, 1.5]),
        ({"minimum": 0, "allows_infinity": True}, "of at least 0", [math.inf], [-math.inf]),
        ({"integer": True, "allows_infinity": True}, "an integer", [-3], [math.inf, math.nan]),
    ],
)
def test_number_range_accepts_only_values_in_bounds(
    bounds, description, valid_values, invalid_values
):
    number_range = NumberRange(**bounds)
    for value in valid_values:
        assert number_range.validate_option("size", value) is value
    for value in invalid_values:
        with pytest.raises(TuneError, match=f"size .*{description}, not {value!r}"):
            number_range.validate_option("size", value)
