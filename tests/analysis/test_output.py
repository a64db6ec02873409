import csv
import io
import os
import pty
import subprocess
import sys

import pytest

from tests.support.analysis_builders import ExperimentBuilder, run_analyze, write_ray_trial
from tunecli.display.tables import print_table

SPECIAL_TEXTS = ["=1+1", "[red]x[/red]", "\x1b[2Jwiped", "a|b\nc", "<b>naïve</b>"]


@pytest.fixture(scope="module")
def special_text_experiment(tmp_path_factory):
    with ExperimentBuilder(tmp_path_factory.mktemp("results") / "odd") as builder:
        for number, text in enumerate(SPECIAL_TEXTS * 2):
            builder.add_trial(
                {"@note": text, "shift": -0.123456789}, [0, number], point=str(number)
            )
    return builder.path


def run_on_terminal(project, *args, env=None):
    parent_fd, child_fd = pty.openpty()
    process = project.start(
        *args, env={"TERM": "xterm", **(env or {})}, stdout=child_fd, stderr=child_fd
    )
    os.close(child_fd)
    output = b""
    with open(parent_fd, "rb", buffering=0) as terminal, pytest.raises(OSError):
        while chunk := terminal.read(65536):
            output += chunk
        raise OSError  # macOS ends with an empty read, Linux with EIO.
    assert process.wait() == 0
    return output.decode()


def test_csv_keeps_precision_and_escapes_formulas(special_text_experiment):
    rows = list(
        csv.DictReader(io.StringIO(run_analyze(special_text_experiment, "--format", "csv").stdout))
    )
    assert {row["shift"] for row in rows} == {"-0.123456789"}
    assert {"'=1+1", "a|b\nc"} < {row["'@note"] for row in rows}
    grouped = run_analyze(
        special_text_experiment, "--format", "csv", "--group-by", "@note", "--top", "1"
    ).stdout
    (group,) = csv.DictReader(io.StringIO(grouped))
    assert (group["mean"], group["values"]) == ("6.5", "[4, 9]")


def test_markdown_escapes_user_text(special_text_experiment):
    text = run_analyze(special_text_experiment, "--format", "markdown").stdout
    assert r"| a\|b\\nc |" in text and r"\<b\>naïve\</b\>" in text


@pytest.mark.parametrize("options", [(), ("--group-by", "@note")])
def test_narrow_table_keeps_all_text_and_escapes_control_codes(special_text_experiment, options):
    text = run_analyze(special_text_experiment, "--plot", *options, env={"COLUMNS": "40"}).stdout
    assert "\x1b" not in text and "[red]x[/red]" in text and "…" not in text
    frame_lines = [line for line in text.splitlines() if set(line) & set("─│")]
    assert max(map(len, frame_lines)) == 40


def test_plot_goes_to_stderr_with_json_format(special_text_experiment):
    result = run_analyze(special_text_experiment, "--plot", "--format", "json")
    assert result.stdout.count("\n") == 1 and "score by training_iteration" in result.stderr


def test_plot_uses_colour_on_terminal_unless_no_color(project, special_text_experiment):
    assert "\x1b[38" in run_on_terminal(
        project, "analyze", special_text_experiment, "--plot", env={"NO_COLOR": ""}
    )
    assert "\x1b[38" not in run_on_terminal(
        project, "analyze", special_text_experiment, "--plot", env={"NO_COLOR": "1"}
    )


def test_progress_bar_appears_for_many_trials(project):
    for number in range(500):
        write_ray_trial(project.path / "many" / str(number), [number])
    assert "Reading trials" in run_on_terminal(project, "analyze", "many")


def test_plot_is_ascii_for_ascii_encoding(project, special_text_experiment):
    env = {"PYTHONIOENCODING": "ascii"}
    text = project.run_cli(
        "analyze", special_text_experiment / "00001_trial", "--plot", env=env
    ).stdout
    assert "+---" in text and "\\u" not in text


@pytest.mark.parametrize("output_format", ["table", "json"])
def test_analyze_ignores_closed_pipe(project, special_text_experiment, output_format):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    process = project.start(
        "analyze", special_text_experiment, "--format", output_format, stdout=write_fd
    )
    os.close(write_fd)
    assert process.communicate()[1] == ""


def test_single_trial_analysis_imports_no_heavy_library(special_text_experiment):
    script = (
        "import sys; from tunecli.cli.analyze import command; command(standalone_mode=False); "
        "print({'numpy', 'pandas', 'scipy', 'plotext'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, str(special_text_experiment / "00001_trial")]
    assert subprocess.check_output(command, text=True).endswith("set()\n")


@pytest.mark.parametrize(
    "curve", [[1e308, -1e308, 1], [1e100, -1e100], [0, 1e-320], [1e18], [1, 1]]
)
def test_plot_draws_diverged_and_constant_values(tmp_path, curve):
    for number in range(4):
        write_ray_trial(tmp_path / str(number), curve, {"odd": number % 2})
    assert "┤" in run_analyze(tmp_path, "--plot").stdout
    assert run_analyze(tmp_path, "--plot", "--group-by", "odd").stdout.count("histogram") == 2


@pytest.fixture(scope="module")
def grid_experiment(tmp_path_factory):
    with ExperimentBuilder(tmp_path_factory.mktemp("results") / "grid", repeats=2) as builder:
        for number in range(8):
            config = {"kind": "ab"[number % 2], "depth": [None, 3][number // 2 % 2]}
            builder.add_trial(config, [number / 7])
    return builder.path


def test_table_shows_none_setting_as_null(grid_experiment):
    text = run_analyze(grid_experiment).stdout
    assert "None" not in text and "depth=null" in text
    assert ["b", "null", "2"] in [line.split()[:3] for line in text.splitlines()]
    rows = csv.DictReader(io.StringIO(run_analyze(grid_experiment, "--format", "csv").stdout))
    assert {row["depth"] for row in rows} == {"null", "3"}


def test_split_table_repeats_identifying_columns(grid_experiment):
    lines = [
        line.split()
        for line in run_analyze(grid_experiment, env={"COLUMNS": "50"}).stdout.splitlines()
    ]
    leading_headers = [words[:2] for words in lines if {"missing", "interval"} & set(words)]
    assert leading_headers == [["kind", "depth"]] * 2


def test_split_table_numbers_rows_without_narrow_identifying_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    print_table(list("abcd"), [["x" * 10] * 3 + [last] for last in "yz"], "table")
    assert ["2", "x" * 10, "z"] in [line.split() for line in capsys.readouterr().out.splitlines()]


def test_piped_table_is_not_split(capsys, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    print_table(list("abcdef"), [["x" * 50] * 6], "table")
    assert capsys.readouterr().out.splitlines()[2].split() == ["x" * 50] * 6


def test_table_prefixes_setting_that_collides_with_column(tmp_path):
    with ExperimentBuilder(tmp_path / "e", objectives=[("loss", "min")]) as builder:
        for name, value in (("huber", 0.5), ("mse", 0.1)):
            builder.add_trial({"loss": name, "n": 7, "iterations": 9}, [{"loss": value}])

    def read_csv_rows(*options):
        text = run_analyze(builder.path, "--format", "csv", *options).stdout
        return list(csv.DictReader(io.StringIO(text)))

    best = read_csv_rows("--sort", "loss")[0]
    assert (best["config/loss"], best["loss"], best["config/iterations"]) == ("mse", "0.1", "9")
    assert read_csv_rows("--sort", "config/loss")[0]["loss"] == "0.5"
    assert [row["loss"] for row in read_csv_rows("--filter", "loss<0.3")] == ["0.1"]
    assert [row["loss"] for row in read_csv_rows("--filter", "loss==huber")] == ["0.5"]
    assert [(row["config/n"], row["n"]) for row in read_csv_rows("--group-by", "n")] == [("7", "2")]


def test_analyze_shows_newest_checkpoint_without_score(tmp_path):
    with ExperimentBuilder(tmp_path / "e") as builder:
        trial = builder.add_trial({}, [1, {"other": 2}], checkpoints=[2])
    assert f"a number for score): {trial}/checkpoint_000002" in run_analyze(builder.path).stdout
