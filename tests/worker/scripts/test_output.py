import math
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunecli.worker.scripts.output import MAX_LINE_BYTES, OutputParser

LOSS = r"loss=(?P<loss>[^\s\]]+)"
BAR = b"\r 50%|#####     | 1/2 [00:01<00:01,  1.00it/s, loss=9]"


def parse_output(data, *patterns, notes=None):
    if notes is None:
        notes = []
    parser = OutputParser(patterns, notes.append)
    chunks = [data] if isinstance(data, bytes) else data
    return [result for chunk in chunks for result in parser.parse_chunk(chunk)]


@pytest.mark.parametrize(
    "data",
    [
        b'{"loss": 1}\n',
        b'  {"loss": 1} \r\n',
        b'\xff\xfe\x00 junk\n{"loss": 1}\n[1]\n3\n{}\n{"torn": \n{\'loss\': 2}\nsay {"loss": 2}\n',
        b'\x1b[32m{"loss": 1}\x1b[0m\n',
        b"epoch 3 loss=1 lr=2\r\n",
        b"\rloss=9\rloss=8\rloss=1\n\rloss=7",
        BAR + b'\r        \r{"loss": 1}\n' + BAR + BAR + b"\n",
        BAR + b'{"loss": 1}\n' + BAR + b"\n",
        BAR + b"epoch loss=1\n",
        BAR + b'\x1e{"loss":1}\n' + b"\n",
        b"\n" + BAR + b"\x1b[A\n" + BAR + b"\x1b[A\nloss=1\n",
        b'{"a":' * 100_000 + b"}\nloss=1\n",
    ],
    ids=range(12),
)
def test_parser_finds_result_among_other_output(data):
    assert parse_output(data, LOSS) == [{"loss": 1}]


def test_parser_rejoins_line_interrupted_by_report():
    assert parse_output(b'loss=0.\x1e{"a":1}\n25\n', LOSS) == [{"a": 1}, {"loss": 0.25}]


def test_parser_completes_result_at_last_pattern():
    data = b"val 0\nloss=5\nloss=4\nval 1\nval 2\nloss=3 val 3\nloss=2\n"
    assert parse_output(data, LOSS, r"val (?P<val>\d)") == [
        *({"val": 0}, {"loss": 4, "val": 1}, {"val": 2}, {"loss": 3, "val": 3})
    ]


def test_parser_converts_numeric_groups():
    texts = ["007", "-1e-3", ".5", "INF", "1_0", "relu", "nan"]
    *values, nan = (
        r["loss"] for r in parse_output([f"loss={text}\n".encode() for text in texts], LOSS)
    )
    assert repr(values) == repr([7, -0.001, 0.5, math.inf, "1_0", "relu"])
    assert math.isnan(nan)
    assert math.isnan(parse_output(b'{"loss": NaN}\n')[0]["loss"])


def test_parser_warns_of_ambiguous_value_that_is_not_an_objective():
    notes = []
    assert parse_output(b"loss=0,5 acc=1\n", LOSS, notes=notes) == [{"loss": "0,5"}]
    assert "'loss' is ambiguous" in notes[0]


@pytest.mark.parametrize("filler", [b"x" * 64, BAR, b"x" * 63 + b"\r"], ids=["text", "bar", "cr"])
def test_parser_bounds_memory_for_endless_line(filler):
    chunk = filler * 16_000
    chunks = [*[chunk] * (4 * MAX_LINE_BYTES // len(chunk)), b'\x1e{"a": 1}\n\nloss=1\n']
    tracemalloc.start()
    try:
        parser = OutputParser([LOSS], print)
        assert not [result for chunk in chunks[:-1] for result in parser.parse_chunk(chunk)]
        assert tracemalloc.get_traced_memory()[1] < 1.5 * MAX_LINE_BYTES
    finally:
        tracemalloc.stop()
    assert list(parser.parse_chunk(chunks[-1])) == [{"a": 1}, {"loss": 1}]


def test_parser_warns_of_result_over_size_limit():
    notes = []
    chunks = [b'{"a": "', b"x" * MAX_LINE_BYTES, b'"}\n{"b": 1}\n']
    assert parse_output(chunks, notes=notes) == [{"b": 1}]
    assert "16 MB" in notes[0]


fragments = st.sampled_from(
    [b'{"a": 1}', b"\n", b"\r", b"\x1e", b"loss=2", BAR, "é".encode(), b"{"]
)


@given(st.lists(fragments | st.binary(max_size=4)).map(b"".join), st.integers(1, 9), st.booleans())
def test_parser_results_are_independent_of_chunk_size(data, size, with_pattern):
    patterns = [LOSS] * with_pattern
    chunks = [data[start : start + size] for start in range(0, len(data), size)]
    assert repr(parse_output(chunks, *patterns)) == repr(parse_output(data, *patterns))


@pytest.mark.parametrize(
    "bar",
    [
        "1it [00:00, 3.8it/s, lr=[0.1]]",
        " 50%|#  | 1/2 [00:01<00:01, 1.0it/s, w=tensor([[1], [2]]), a=1]",
        " 50%|#  | 1/2 [00:01<00:01, 1.0it/s, cut=0.",
        "3/10 [===>....] - ETA: 0s",
    ],
)
def test_parser_finds_result_after_progress_bar(bar):
    parser = OutputParser([], pytest.fail)
    assert list(parser.parse_chunk(f'\r{bar}{{"a": {{"b": 1}}}}\n'.encode())) == [{"a": {"b": 1}}]


def test_parser_skips_progress_bar_with_lists():
    parser = OutputParser([r"^loss=(?P<loss>\d)"], pytest.fail)
    assert list(parser.parse_chunk(b"\r1it [00:00, 3it/s, lr=[1], loss=9]loss=2\n")) == [
        {"loss": 2}
    ]


def test_parser_drops_non_boolean_done():
    notes = []
    lines = b'{"a": 1, "done": 3}\n{"done": "4/9"}\n{"a": 2, "done": true}\n'
    assert list(OutputParser([], notes.append).parse_chunk(lines)) == [
        {"a": 1},
        {"a": 2, "done": True},
    ]
    assert "'done'" in notes[0]
