import csv
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunecli.analysis.results import read_results
from tunecli.model.errors import TuneError

CLEAN_CSV = "training_iteration,score,done,note\n1,0.5,False,a\n2,-1250.25,True,'=b\n"
EXPECTED_RESULTS = [
    {"training_iteration": 1, "score": 0.5, "done": False, "note": "a"},
    {"training_iteration": 2, "score": -1250.25, "done": True, "note": "=b"},
]
SEMICOLON_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")


def write_and_read_csv(directory, content):
    if isinstance(content, str):
        content = content.encode()
    (directory / "progress.csv").write_bytes(content)
    return read_results(directory)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r"),
        CLEAN_CSV.rstrip(),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace("False", "FALSE").replace("0.5", "5.00E-01"),
        CLEAN_CSV.replace("0.5", "50%"),
        CLEAN_CSV.replace("-1250.25", '"-1,250.25"'),
        CLEAN_CSV.replace("\n", ",,\n") + ",,,\n",
        "My results,,,\n\n" + CLEAN_CSV + "Total,-1249.75,,\n",
        "sep=;\n" + SEMICOLON_CSV,
        SEMICOLON_CSV.replace("1250", "1.250"),
        "\n".join(CLEAN_CSV.split("\n")[index] for index in (0, 2, 1)),
        CLEAN_CSV.replace("2,-", CLEAN_CSV.split("\n")[0] + "\n2,-"),
        CLEAN_CSV + "3,0.1",
    ],
)
def test_progress_csv_reads_spreadsheet_variants_identically(tmp_path, text):
    assert write_and_read_csv(tmp_path, text) == EXPECTED_RESULTS


@pytest.mark.parametrize(
    "content,cause",
    [
        (CLEAN_CSV.encode("utf-16"), "not UTF-8"),
        ("training_iteration;score\n1;1.234\n", "'1.234' .score, line 2. may have a decimal"),
        ("training_iteration;score\n1;0.5\n2;0,5\n", "both a decimal point"),
        ("training_iteration,score\n1,0,5\n", "progress.csv:2: .*3 fields.*2 columns"),
        ("training_iteration,score\n1,(0.5)\n", r"'\(0.5\)' .score, line 2. .*accounting"),
        ("a,b\n1,2\n", "no header"),
    ],
)
def test_progress_csv_rejects_ambiguous_file(tmp_path, content, cause):
    with pytest.raises(TuneError, match=cause):
        write_and_read_csv(tmp_path, content)


def test_progress_csv_parses_empty_nan_and_nested_fields(tmp_path):
    text = "training_iteration,a,b,info\n1,,nan,\"{'loss': 0.25, 'kl': nan}\"\n"
    (row,) = write_and_read_csv(tmp_path, text)
    assert "a" not in row and math.isnan(row["b"]) and row["info"]["loss"] == 0.25


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=5))
def test_progress_csv_round_trips_any_float(tmp_path, numbers):
    with (tmp_path / "progress.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("training_iteration", "x"), *enumerate(numbers, 1)])
    assert [row["x"] for row in read_results(tmp_path)] == numbers


@given(st.text("0123456789,;.\"\n\r{}e-% '\x00", max_size=40))
def test_progress_csv_returns_results_or_tune_error_for_any_body(tmp_path, body):
    try:
        rows = write_and_read_csv(tmp_path, f"training_iteration,x\n{body}")
    except TuneError as error:
        assert "progress.csv" in str(error)
    else:
        assert all(row.keys() <= {"training_iteration", "x"} for row in rows)
