import random
import statistics

import pytest
from scipy import stats

from tests.support.analysis_builders import ExperimentBuilder, run_analyze, run_analyze_json


def analyze_samples(path, samples):
    with ExperimentBuilder(path / "study") as builder:
        for name, sample in samples.items():
            for number, value in enumerate(sample):
                builder.add_trial({"arm": name}, [value], point=f"{name}{number}")
    return run_analyze_json(builder.path, "--group-by", "arm")


def test_group_statistics_match_scipy(tmp_path):
    generator = random.Random(1)
    distributions = {"A": (5, 3, 9), "B": (0.2, 1, 7), "C": (0, 1, 12)}
    samples = {
        name: [generator.gauss(mean, std) for _ in range(n)]
        for name, (mean, std, n) in distributions.items()
    }
    report = analyze_samples(tmp_path, samples)
    for group in report["groups"]:
        sample = samples[group["key"]["arm"]]
        assert group["values"] == sample
        assert group["std"] == pytest.approx(statistics.stdev(sample))
        assert group["median"] == pytest.approx(statistics.median(sample))
        assert group["ci95"] == pytest.approx(stats.ttest_1samp(sample, 0).confidence_interval())
    comparisons = sorted(report["comparisons"], key=lambda comparison: comparison["p"])
    for comparison in comparisons:
        a, b = (samples[comparison[side]["key"]["arm"]] for side in "ab")
        assert comparison["p"] == pytest.approx(stats.ttest_ind(a, b, equal_var=False).pvalue)
    p = [comparison["p"] for comparison in comparisons]
    assert [comparison["p_adjusted"] for comparison in comparisons] == pytest.approx(
        [3 * p[0], max(3 * p[0], 2 * p[1]), p[2]]
    )
    assert [comparison["significant"] for comparison in comparisons] == [True, True, False]


def test_constant_groups_are_never_significantly_different(tmp_path):
    report = analyze_samples(tmp_path, {"A": [0.1] * 3, "B": [0.1] * 7, "C": [0.0] * 3})
    assert [comparison["p"] for comparison in report["comparisons"]] == [1, 0, 0]
    assert not any(
        comparison["significant"] for comparison in report["comparisons"]
    )  # Zero variance.


def test_group_statistics_handle_empty_single_and_infinite_samples(tmp_path):
    report = analyze_samples(tmp_path, {"A": [float("nan")], "B": [1], "C": [float("-inf"), 1]})
    assert [
        (group["key"]["arm"], group["n"], group["mean"], group["std"]) for group in report["groups"]
    ] == [
        ("B", 1, 1, None),
        ("C", 2, "-Infinity", "NaN"),
        ("A", 0, None, None),
    ]
    assert report["comparisons"] == []
    assert "histogram" in run_analyze(tmp_path, "--group-by", "arm", "--plot").stdout


def test_many_groups_are_compared_with_best_and_corrected_for_all_pairs(tmp_path):
    report = analyze_samples(tmp_path, {f"g{n}": [n * 9, n * 9 + 1] for n in range(21)})
    comparisons = report["comparisons"]
    assert [comparison["a"]["key"] for comparison in comparisons] == [{"arm": "g20"}] * 20
    strongest = min(comparisons, key=lambda comparison: comparison["p"])
    assert strongest["p_adjusted"] == pytest.approx(strongest["p"] * 210)
