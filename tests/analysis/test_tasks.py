"""`analyze` across tasks and seeds, and its output for papers."""

import math
import shutil
import subprocess

import pytest
from scipy import stats

from tests.support.analysis_builders import (
    ExperimentBuilder,
    get_trial_values,
    run_analyze,
    run_analyze_json,
    write_repeats,
)
from tunecli import ExperimentAnalysis
from tunecli.analysis import loader
from tunecli.analysis.curves import Curve
from tunecli.model import events
from tunecli.model.errors import TuneError
from tunecli.model.trial import Cause
from tunecli.store import discovery

#: On raw values, `a` is best. On normalised scores, `b` is.
SCORES = {
    ("easy", "a"): [1000, 980],
    ("easy", "b"): [900, 920],
    ("easy", "c"): [0, 20],
    ("hard", "a"): [-10, -9],
    ("hard", "b"): [-1, 0],
    ("hard", "c"): [-5, -6],
}
SPECIAL_TEXT = '[a]_b & 100% #1 $x^2$ {\\input} ~<>|"` -- é λ 日本'


@pytest.fixture
def tasks_directory(tmp_path):
    return write_repeats(tmp_path / "s", SCORES)


def test_analyze_names_best_of_each_task_and_overall(tasks_directory):
    report = run_analyze_json(tasks_directory)
    assert [(task["key"], task["best"]["config"]["algo"]) for task in report["tasks"]] == [
        ({"env": "easy"}, "a"),
        ({"env": "hard"}, "b"),
    ]
    assert report["best"]["config"]["algo"] == "b"
    assert [(config["key"]["algo"], config["mean"]["value"]) for config in report["configs"]] == [
        ("b", pytest.approx(0.93)),
        ("a", pytest.approx(0.52)),
        ("c", pytest.approx(0.23)),
    ]
    assert [item["value"] for item in report["improvements"]] == [0.5, 1]
    assert len(report["comparisons"]) == 6
    assert all(item["a"]["key"]["env"] == item["b"]["key"]["env"] for item in report["comparisons"])
    assert "Best overall: b" in run_analyze(tasks_directory).stdout
    analysis = ExperimentAnalysis(tasks_directory)
    assert analysis.best_config["algo"] == "b"
    assert list(analysis.compare(aggregate="iqm").configs["algo"]) == ["b", "a", "c"]
    assert list(analysis.compare().tasks["algo"]) == ["a", "b"]


def test_group_by_never_pools_tasks_unless_disabled(tasks_directory):
    assert len(run_analyze_json(tasks_directory, "--group-by", "algo")["groups"]) == 6
    report = run_analyze_json(tasks_directory, "--group-by", "algo", "--tasks", "")
    assert (len(report["groups"]), report["best_group"]["key"]) == (3, {"algo": "a"})
    with pytest.raises(TuneError, match="'evn'"):
        run_analyze(tasks_directory, "--tasks", "evn")


def test_config_that_lacks_a_task_is_not_best_overall(tmp_path):
    scores = {("easy", "a"): [9], ("easy", "b"): [1], ("hard", "b"): [1], ("hard", "c"): [9]}
    assert run_analyze_json(write_repeats(tmp_path / "s", scores))["best"]["config"]["algo"] == "b"


@pytest.mark.parametrize(("aggregate", "expected"), [("mean", 27), ("median", 3), ("iqm", 3)])
def test_aggregate_selects_ranking_statistic(tmp_path, aggregate, expected):
    path = write_repeats(tmp_path / "s", {("e", "a"): [1, 2, 4, 101], ("e", "b"): [5, 5, 6, 6]})
    report = run_analyze_json(path, "--aggregate", aggregate)
    values = {group["key"]["algo"]: group[aggregate] for group in report["groups"]}
    assert values["a"] == expected
    assert report["best_group"]["key"]["algo"] == ("a" if aggregate == "mean" else "b")


def test_config_with_failed_seeds_is_not_best(tmp_path):
    scores = {("e", "unstable"): [110, 111, math.nan], ("e", "stable"): [100, 101, 99]}
    report = run_analyze_json(write_repeats(tmp_path / "s", scores))
    assert report["best"]["config"]["algo"] == "stable"
    assert [group["failed"] for group in report["groups"]] == [0, 1]


def test_equal_seeds_count_once_and_pair_the_test(tmp_path):
    values = {"a": [10, 50, 90], "b": [9, 48, 88.5]}
    with ExperimentBuilder(tmp_path / "s", repeats=2) as builder:
        for algo, scores in values.items():
            for seed, score in [*enumerate(scores)] * 2:
                builder.add_trial({"algo": algo, "seed": seed}, [score])
    report = run_analyze_json(builder.path, "--group-by", "algo")
    assert [group["values"] for group in report["groups"]] == list(values.values())
    (comparison,) = report["comparisons"]
    assert comparison["paired"]
    assert comparison["p"] == pytest.approx(stats.ttest_rel(*values.values()).pvalue)
    assert "counted once" in run_analyze(builder.path, "--group-by", "algo").stderr


def test_run_that_reached_its_goal_is_not_missing(tmp_path):
    runs = [
        ("good", [100, 210], "score >= 200"),
        ("good", [50, 100, 205], "score >= 200"),
        ("good", [1, 2, 3, 4], "training_iteration >= 4"),
        ("poor", [20, 40, 60, 80], "training_iteration >= 4"),
        ("poor", [20, 40], "timesteps_total >= 1e+10"),
    ]
    with ExperimentBuilder(tmp_path / "s") as builder:
        for algo, scores, reason in runs:
            index = builder.start_trial({"algo": algo})
            for score in scores:
                builder.report_result(index, score)
            builder.record_event(events.Finished(index, 0.0, Cause.RULE, reason))
    report = run_analyze_json(builder.path, "--at", 4, "--group-by", "algo")
    assert [group["values"] for group in report["groups"]] == [[210, 205, 4], [80]]
    times = [(item["times"], item["median"]) for item in report["time_to_threshold"]]
    assert times == [([2, 3, None], 3), ([None, None], None)]
    report = run_analyze_json(builder.path, "--group-by", "algo", "--threshold", 40)
    assert [item["median"] for item in report["time_to_threshold"]] == [1, 2]


def test_run_that_ended_itself_at_a_goal_is_not_missing(tmp_path):
    with ExperimentBuilder(tmp_path / "s") as builder:
        for index, scores in enumerate([[100, 210], [50, 100, 205], [20, 40, 60, 80], [20, 40]]):
            builder.add_trial({"x": index}, scores)
    assert list(get_trial_values(builder.path, "--at", 4).values()) == [210, 205, 80, None]
    with ExperimentBuilder(tmp_path / "equal_lengths") as builder:
        builder.add_trial({"x": 0}, [1, 9])
        builder.add_trial({"x": 1}, [1, 2])
    assert list(get_trial_values(builder.path, "--at", 4).values()) == [None, None]


def test_scope_averages_last_results(tmp_path):
    with ExperimentBuilder(tmp_path / "s") as builder:
        builder.add_trial({}, [100, 1, 2, 6])
    assert get_trial_values(builder.path, "--scope", "last-3") == {"00000": 3}
    with pytest.raises(TuneError, match="last-0"):
        run_analyze(builder.path, "--scope", "last-0")


def test_curve_smooths_with_trailing_mean():
    assert Curve([1, 2, 3], [2.0, 4.0, 8.0]).smooth(2) == Curve([1, 2, 3], [2, 3, 6])


def test_loader_reads_manifests_in_linear_count(tmp_path, monkeypatch):
    for index in range(20):
        with ExperimentBuilder(tmp_path / f"e{index}", name=f"e{index % 19}"):
            pass
    paths = []
    read_manifest = loader.read_manifest
    for module in (loader, discovery):
        monkeypatch.setattr(module, "read_manifest", lambda p: paths.append(p) or read_manifest(p))
    experiments = loader.read_experiments([str(tmp_path)])
    assert len(paths) <= 3 * 20
    newer_paths = {item.path: item.newer_run_path for item in experiments if item.newer_run_path}
    assert newer_paths == {str(tmp_path / "e0"): str(tmp_path / "e19")}


def test_latex_table_marks_best_and_escapes_text(tmp_path):
    scores = {(env, algo + "_%"): values for (env, algo), values in SCORES.items()}
    lines = run_analyze(write_repeats(tmp_path / "s", scores), "--format", "latex").stdout
    (row,) = [line for line in lines.splitlines() if line.startswith(r"b\_\% & ")]
    assert [r"\mathbf" in cell for cell in row.split(" & ")] == [False, False, True, True]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_tables_compile(tmp_path):
    tables = []
    for task_count, values in ((1, [1e-9]), (1, [1, math.inf]), (2, [1, 2]), (5, [math.nan, 1e30])):
        scores = {(f"{index}{SPECIAL_TEXT}", SPECIAL_TEXT): values for index in range(task_count)}
        path = write_repeats(tmp_path / f"s{len(tables)}", scores)
        tables.append(run_analyze(path, "--format", "latex").stdout)
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text("\n\n".join([preamble, *tables, r"\end{document}"]))
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-draftmode", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert process.returncode == 0, process.stdout


@pytest.mark.slow
def test_figure_writes_each_format(tmp_path):
    scores = {(env, algo + " $^$"): values for (env, algo), values in SCORES.items()}
    path = write_repeats(tmp_path / "s", scores)
    for suffix, signature in (("pdf", b"%PDF"), ("png", b"\x89PNG"), ("svg", b"<?xml")):
        figure = tmp_path / "figures" / f"f.{suffix}"
        run_analyze(path, "--figure", figure, "--smooth", 2)
        assert figure.read_bytes().startswith(signature)
    for text in ("1: b $^$", "env=hard", "Performance profiles"):
        assert text in figure.read_text()


def test_figure_rejects_unknown_suffix(tasks_directory):
    with pytest.raises(TuneError, match=r"f\.jpg.*\.pdf"):
        run_analyze(tasks_directory, "--figure", "f.jpg")
