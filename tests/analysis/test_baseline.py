"""`--baseline`: matching configs, and judging their changes."""

import math

import pytest
from scipy import stats

from tests.support.analysis_builders import run_analyze, run_analyze_json, write_repeats
from tunecli import ExperimentAnalysis
from tunecli.analysis.regressions import ChangeStatus, Sample, judge_changes
from tunecli.analysis.tolerance import parse_tolerance
from tunecli.model.errors import TuneError

OLD = [280, 300, 320, 340]
NEW = [265, 286, 304, 325]


def make_sample(values, first_seed=0, failed_count=0):
    return Sample({str(seed): value for seed, value in enumerate(values, first_seed)}, failed_count)


@pytest.mark.parametrize(
    ("old", "new", "mode", "tolerance", "expected"),
    [
        (make_sample(OLD), make_sample(NEW), "max", None, ChangeStatus.REGRESSION),
        (make_sample(OLD), make_sample(NEW), "min", None, ChangeStatus.NOT_WORSE),
        (make_sample(NEW), make_sample(OLD), "min", "4%", ChangeStatus.REGRESSION),
        (make_sample(OLD), make_sample(NEW), "max", "5%", ChangeStatus.WITHIN_TOLERANCE),
        (make_sample(OLD), make_sample(NEW), "max", "15", ChangeStatus.WITHIN_TOLERANCE),
        (make_sample(OLD), make_sample(NEW, 10), "max", None, ChangeStatus.NOISE),
        (make_sample(OLD), make_sample(OLD), "max", None, ChangeStatus.NOT_WORSE),
        (make_sample(OLD), make_sample([5], 10), "max", None, ChangeStatus.REGRESSION),
        (make_sample([3, 3]), make_sample([2, 2], 10), "max", None, ChangeStatus.REGRESSION),
        (make_sample([-100]), make_sample([-101]), "max", "2%", ChangeStatus.WITHIN_TOLERANCE),
        (make_sample([3]), make_sample([2]), "max", None, ChangeStatus.REGRESSION),
        (make_sample([3]), make_sample([2], 10), "max", None, ChangeStatus.UNTESTABLE),
        (make_sample([3]), make_sample([2], 10), "max", "0.5", ChangeStatus.REGRESSION),
        (make_sample([1, 2]), make_sample([1, math.inf]), "min", "5%", ChangeStatus.REGRESSION),
        (make_sample(OLD), make_sample(OLD[:3], 0, 1), "max", None, ChangeStatus.MORE_FAILURES),
        (make_sample(OLD, 0, 1), make_sample([], 0, 5), "max", None, ChangeStatus.MORE_FAILURES),
        (make_sample(OLD, 0, 1), make_sample(OLD[:3], 0, 2), "max", None, ChangeStatus.NOT_WORSE),
    ],
)
def test_judge_changes_returns_status(old, new, mode, tolerance, expected):
    (change,) = judge_changes([(old, new, mode)], parse_tolerance(tolerance))
    assert change.status is expected


@pytest.fixture
def runs(tmp_path):
    old = {("easy", "a"): OLD, ("hard", "a"): OLD, ("removed", "a"): OLD}
    new = {("easy", "a"): OLD, ("hard", "a"): NEW}
    return write_repeats(tmp_path / "new", new), write_repeats(tmp_path / "old", old)


def test_baseline_reports_config_values_and_interval(runs):
    new, old = runs
    report = run_analyze_json(new, "--baseline", old, status=1)
    (regression,) = report["regressions"]
    expected = stats.ttest_rel(NEW, OLD)
    assert regression["key"] == {"env": "hard", "algo": "a"}
    assert (regression["baseline"], regression["value"]) == (310, 295)
    assert regression["p"] == pytest.approx(2 * expected.pvalue)
    assert regression["ci95"] == pytest.approx(tuple(expected.confidence_interval()))
    assert "env=removed" in report["baseline"]["notes"][0]
    markdown = run_analyze(new, "--baseline", old, "--format", "markdown", status=1).stdout
    assert "| env=hard, algo=a | 310 | 295 | -16.299 to -13.701 |" in markdown
    assert not run_analyze_json(new, "--baseline", old, "--tolerance", "5%")["regressions"]
    assert ExperimentAnalysis(new).compare().find_regressions(old)[0]["key"] == regression["key"]


def test_baseline_never_passes_without_a_comparison(runs, tmp_path):
    new, _ = runs
    other = write_repeats(tmp_path / "other", {("easy", "b"): OLD})
    assert "No config of new" in run_analyze(new, "--baseline", other, status=2).stdout
    with pytest.raises(TuneError, match="no run other than"):
        run_analyze(new, "--baseline", new)
    with pytest.raises(TuneError, match="'new'"):
        run_analyze(new, "--baseline", tmp_path)


@pytest.mark.parametrize("text", ["-1", "nan", "2%%", ""])
def test_parse_tolerance_rejects_invalid_text(text):
    with pytest.raises(TuneError, match=repr(text)):
        parse_tolerance(text)
