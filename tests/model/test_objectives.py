import math

from hypothesis import given
from hypothesis import strategies as st

from tunecli.model.objectives import Objective, aggregate_repeats, find_pareto_front

VALUES = st.sampled_from([0, 1, 1.0, 2, 3, math.inf, math.nan, None])


@given(st.lists(st.sampled_from(["max", "min"]), min_size=2, max_size=4), st.data())
def test_pareto_front_contains_exactly_the_undominated_rows(modes, data):
    rows = data.draw(st.lists(st.tuples(*[VALUES] * len(modes)), max_size=20))
    scores = {
        index: [value if mode == "max" else -value for value, mode in zip(row, modes, strict=True)]
        for index, row in enumerate(rows)
        if None not in row and math.nan not in row
    }

    def is_dominating(row, other):
        return row != other and all(a >= b for a, b in zip(row, other, strict=True))

    front = [
        index
        for index, row in scores.items()
        if not any(is_dominating(other, row) for other in scores.values())
    ]
    assert find_pareto_front(rows, [Objective("", mode) for mode in modes]) == front


def test_aggregate_repeats_ignores_none_and_nan():
    rows = [(1, None, None), (3, 4, math.nan), (math.nan, 8, None)]
    assert aggregate_repeats(rows) == [2, 6, None]
    assert aggregate_repeats([]) == []
