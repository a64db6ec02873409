import ast
import csv
import io

from hypothesis import given
from hypothesis import strategies as st

from tunecli.model.serialization import escape_spreadsheet_formula
from tunecli.store import csv_rows

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"))
VALUES = st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.lists(TEXT)


@given(st.lists(VALUES, min_size=2))
def test_encode_row_round_trips_through_csv_reader(values):
    [fields] = csv.reader(io.StringIO(csv_rows.encode_row(values).decode(), newline=""))
    for value, field in zip(values, fields, strict=True):
        if type(value) is float:
            assert repr(float(field)) == repr(value)
        else:
            assert field == ("" if value is None else str(escape_spreadsheet_formula(value)))


NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.none()


@given(st.lists(st.recursive(NUMBERS, st.lists, max_leaves=5), max_size=4))
def test_encode_row_writes_list_as_one_python_literal(numbers):
    [[field, _]] = csv.reader([csv_rows.encode_row([numbers, 0]).decode()])
    assert repr(ast.literal_eval(field)) == repr(numbers)
