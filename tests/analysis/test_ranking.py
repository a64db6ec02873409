import json
import re
import shutil
import sys
from types import SimpleNamespace

import pytest

from tests.support.analysis_builders import (
    ExperimentBuilder,
    get_trial_values,
    run_analyze,
    run_analyze_json,
)
from tunecli.analysis.experiment_analysis import ExperimentAnalysis
from tunecli.analysis.reports import read_trial_json
from tunecli.model import events
from tunecli.model.errors import TuneError
from tunecli.model.trial import Cause

NAN = float("nan")


@pytest.fixture(scope="module")
def experiment_directory(tmp_path_factory):
    with ExperimentBuilder(tmp_path_factory.mktemp("results") / "sweep [1]") as builder:
        builder.add_trial({"lr": 0.1, "net": {"depth": 1}}, [1, 8, 3], checkpoints=(1, 2, 3))
        builder.add_trial({"lr": 0.01, "net": {"depth": 1}}, [4, 5, 6])
        builder.add_trial({"lr": 0.001, "net": {"depth": 2}}, [2, 7, NAN])
        builder.add_trial({"lr": 0.0001, "net": {"depth": 2}}, [9, 50], error="ValueError: boom")
        builder.add_trial({"lr": 1, "net": {"depth": 2}}, [0, {"eval": {"top.1": 7}}, 2, {}])
    return builder.path


@pytest.mark.parametrize(
    "options,expected,best",
    [
        ((), [3, 6, "NaN", None, 2], "00001"),
        (("--mode", "MIN"), [3, 6, "NaN", None, 2], "00004"),
        (("--scope", "best"), [8, 6, 7, None, 2], "00000"),
        (("--scope", "mean"), [4, 5, 4.5, None, 1], "00001"),
        (("--at", "2"), [8, 5, 7, 50, 2], "00003"),
        (("--at", "training_iteration=2.5"), [3, 6, "NaN", None, 2], "00001"),
        (("--at", "2", "--scope", "mean"), [4.5, 4.5, 4.5, 29.5, 1], "00003"),
        (("--at", "9"), [None] * 5, None),
        (("--metric", "eval.top.1"), [None, None, None, None, 7], None),
        (("--metric", "eval/top/1", "--mode", "min"), [None, None, None, None, 7], "00004"),
    ],
)
def test_query_computes_trial_values_and_best_trial(experiment_directory, options, expected, best):
    assert [
        value for _, value in sorted(get_trial_values(experiment_directory, *options).items())
    ] == expected
    assert (run_analyze_json(experiment_directory, *options)["best"] or {}).get("id") == best


@pytest.mark.parametrize(
    "options,expected_order",
    [
        ((), "10423"),
        (("--sort", "lr"), "32104"),
        (("--sort", "-lr", "--top", "2"), "40"),
        (("--sort", "score"), "10423"),
        (("--sort", "+score"), "40123"),
        (("--filter", "lr<0.05", "--filter", "net.depth==2"), "23"),
        (("--filter", "score>2 and status==TERMINATED"), "10"),
        (("--filter", "eval/top.1>0"), "4"),
        (("--filter", "lr>5"), ""),
    ],
)
def test_filter_and_sort_select_and_order_trials(experiment_directory, options, expected_order):
    assert (
        "".join(trial[-1] for trial in get_trial_values(experiment_directory, *options))
        == expected_order
    )


@pytest.mark.parametrize(
    "options,message",
    [
        (("--metric", "scor"), "Did you mean 'score'.*\n.*score, eval/top.1"),
        (("--group-by", "dept"), "Unknown --group-by key 'dept'"),
        (("--filter", "lrr<1"), "Did you mean 'lr'"),
        (("--sort", "nothing"), "Unknown --sort key"),
        (("--at", "steps=3"), "Unknown --at key 'steps'"),
        (("--at", "soon"), "--at 'soon'"),
        (("--metric", "eval/top.1", "--scope", "best"), "add --mode"),
        (("--mode", "max", "--mode", "min"), "one --mode for each metric"),
        (("no such directory",), "does not exist"),
    ],
)
def test_analyze_rejects_invalid_option(experiment_directory, options, message):
    with pytest.raises(TuneError, match=message):
        run_analyze(experiment_directory, *options)


def test_group_reports_missing_trial_count(experiment_directory):
    report = run_analyze_json(experiment_directory, "--group-by", "net/depth")
    assert [
        (group["key"], group["values"], group["trial_ids"], group["missing"])
        for group in report["groups"]
    ] == [
        ({"net/depth": 1}, [3, 6], ["00000", "00001"], 0),
        ({"net/depth": 2}, [2], ["00004"], 2),
    ]
    text = run_analyze(experiment_directory, "--group-by", "net/depth", "--mode", "min").stdout
    assert "net/depth=2 (2 missing): 2" in text
    assert "Best group: net/depth=1" in text
    assert "Not best: net/depth=2" in text
    assert (
        len(run_analyze_json(experiment_directory, "--group-by", "net/depth,status")["groups"]) == 3
    )
    sorted_groups = run_analyze_json(
        experiment_directory, "--group-by", "net/depth", "--sort", "-missing"
    )["groups"]
    assert [group["missing"] for group in sorted_groups] == [2, 0]


def test_best_trial_belongs_to_config_with_best_mean(tmp_path):
    with ExperimentBuilder(tmp_path / "repeated", repeats=2) as builder:
        for variant, score in [("lucky", 10), ("steady", 6), ("lucky", 0), ("steady", 7)]:
            builder.add_trial({}, [score], point=variant, variant=variant)
    report = run_analyze_json(builder.path)
    assert report["best_group"]["key"] == {"variant": "steady"}
    assert (report["best"]["id"], report["best"]["repeat"]) == ("00003", 1)


def test_multiple_objectives_give_pareto_front_without_best(tmp_path):
    with ExperimentBuilder(tmp_path / "front", [("acc", "max"), ("cost", "min")]) as builder:
        for number, (acc, cost) in enumerate([(9, 9), (5, 1), (4, 2), (99, NAN)]):
            builder.add_trial({"n": number}, [{"acc": acc, "cost": cost}])
    report = run_analyze_json(builder.path)
    assert report["best"] is None
    assert [trial["id"] for trial in report["pareto"]] == ["00000", "00001"]
    assert "Pareto front" in run_analyze(builder.path).stdout
    assert run_analyze_json(builder.path, "--metric", "cost")["best"]["id"] == "00001"


def test_schedule_includes_phases_of_source_trials(tmp_path):
    with ExperimentBuilder(tmp_path / "pbt") as builder:
        first = builder.start_trial({"lr": 1.0})
        second = builder.start_trial({"lr": 5.0})
        for iteration in (1, 2, 3):
            builder.report_result(first, 1, checkpoint=iteration == 2)
            builder.report_result(second, 0)
        builder.exploit_checkpoint(first, second, "unknown", {"lr": 9.0})
        builder.exploit_checkpoint(second, first, "checkpoint_000002", {"lr": 1.2})
        builder.report_result(second, 2)
        builder.report_result(second, 3)
        builder.finish_trial(first)
        builder.finish_trial(second)
    expected = [
        {"trial": "00000", "config": {"lr": 1.0}, "first": 1, "last": 2},
        {"trial": "00001", "config": {"lr": 1.2}, "first": 4, "last": 5},
    ]
    assert run_analyze_json(builder.path)["best"]["schedule"] == expected
    assert run_analyze_json(builder.path / "00001_trial")["best"]["schedule"] == expected
    assert "00001 4-5 1.2" in " ".join(run_analyze(builder.path).stdout.split())


def test_trial_directory_is_readable_alone_and_after_copying(experiment_directory, tmp_path):
    trial = experiment_directory / "00000_trial"
    report = read_trial_json(trial, "score", "max")
    assert report == run_analyze_json(trial)["best"]
    assert (report["seed"], report["best_checkpoint"]) == (100, str(trial / "checkpoint_000002"))
    assert read_trial_json(trial, None, None)["value"] is None
    copy = shutil.copytree(trial, tmp_path / "copy[0]")
    (copy / "checkpoint_000003/weights").write_text("")
    (copy / ".partial_checkpoint_ab").mkdir()
    best = run_analyze_json(copy, "--mode", "max")["best"]
    assert [
        (checkpoint["iteration"], checkpoint["value"]) for checkpoint in best["checkpoints"]
    ] == [(1, 1), (2, 8)]
    output = run_analyze(copy, "--mode", "max")
    assert "checkpoint_000002 2 8 best" in " ".join(output.stdout.split())
    assert output.stderr.count("incomplete checkpoint") == 2


def test_trial_directory_with_custom_name_is_found_in_journal(tmp_path):
    with ExperimentBuilder(tmp_path / "named") as builder:
        builder.add_trial({"n": 1}, [1], directory_name="1_layer")
        builder.add_trial({"n": 2}, [2], directory_name="2_layers")
    assert [
        run_analyze_json(builder.path / name)["best"]["seed"] for name in ("1_layer", "2_layers")
    ] == [
        100,
        101,
    ]


def test_analyze_does_not_modify_live_experiment(tmp_path):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    with ExperimentBuilder(tmp_path / "live") as builder:
        assert "No trial has started" in run_analyze(builder.path).stderr
        builder.report_result(builder.start_trial({"n": 1}), 5)
        builder.start_trial({"n": 2})
        builder.writer.flush()
        before = get_modification_times()
        trials = run_analyze_json(builder.path)["trials"]
        assert [(trial["status"], trial["value"]) for trial in trials] == [
            ("RUNNING", 5),
            ("RUNNING", None),
        ]
        assert get_modification_times() == before
    assert run_analyze_json(builder.path)["best"]["status"] == "INTERRUPTED"
    copy = shutil.copytree(builder.path / "00000_trial", tmp_path / "copy")
    assert run_analyze_json(copy)["trials"][0]["status"] == "INTERRUPTED"


def test_runs_with_same_name_get_unique_names(tmp_path):
    for directory_name, score in [("sweep", 1), ("sweep_later", 2)]:
        with ExperimentBuilder(tmp_path / directory_name, name="sweep") as builder:
            builder.add_trial({"lr": score}, [score])
    assert "a newer run" in run_analyze(tmp_path / "sweep").stderr
    assert "sweep: 1 trial " in run_analyze(env={"TUNE_RESULT_DIR": str(tmp_path)}).stdout
    trials = run_analyze_json(tmp_path / "sweep", tmp_path / "sweep_later")["trials"]
    assert [(trial["experiment"], trial["value"]) for trial in trials] == [
        ("sweep_later", 2),
        ("sweep", 1),
    ]


def test_url_is_read_from_local_copy_and_reported_as_url(
    experiment_directory, tmp_path, monkeypatch
):
    copy = shutil.copytree(
        experiment_directory, tmp_path / "copy", ignore=shutil.ignore_patterns("weights")
    )
    remote = SimpleNamespace(fetch_for_analysis=lambda url: str(copy))
    monkeypatch.setitem(sys.modules, "tunecli.store.remote.local_copies", remote)
    best = run_analyze_json("memory://bucket/sweep/", "--scope", "best")["best"]
    assert best["best_checkpoint"] == "memory://bucket/sweep/00000_trial/checkpoint_000002"
    analysis = ExperimentAnalysis("memory://bucket/sweep")
    assert analysis.get_best_checkpoint(analysis.trials[0]).path == best["best_checkpoint"]


def test_unstarted_repeats_count_as_missing(tmp_path):
    with ExperimentBuilder(tmp_path / "cut", repeats=3) as builder:
        for x in (1, 1, 1, 2):
            builder.add_trial({"x": x}, [x])
    assert [
        (group["n"], group["missing"]) for group in run_analyze_json(builder.path)["groups"]
    ] == [
        (1, 2),
        (3, 0),
    ]
    assert run_analyze_json(builder.path, "--filter", "repeat==0")["groups"][1]["missing"] == 0


@pytest.mark.parametrize("damage", ["removed", "truncated", "overwritten"])
def test_damaged_result_file_is_recovered_from_journal(tmp_path, damage):
    with ExperimentBuilder(tmp_path / "lost") as builder:
        builder.add_trial({"x": 1}, [1, 2])
        results = builder.add_trial({"x": 2}, [0, 9, 3]) / "result.json"
    expected_last_result = run_analyze_json(builder.path)["best"]["last_result"]
    assert run_analyze(builder.path).stderr == ""
    if damage == "removed":
        shutil.rmtree(results.parent)
    else:
        first = results.read_text().splitlines(keepends=True)[0]
        results.write_text(
            first if damage == "truncated" else json.dumps({"score": -1, "a": "b" * 999})
        )
    assert run_analyze_json(builder.path)["best"]["last_result"] == expected_last_result
    assert get_trial_values(builder.path, "--scope", "best") == {"00001": 9, "00000": 2}
    assert (
        "result.json is missing or was changed for trial 00001" in run_analyze(builder.path).stderr
    )


def test_truncated_repeat_is_missing_if_another_repeat_completed(tmp_path):
    with ExperimentBuilder(tmp_path / "cut", repeats=2) as builder:
        builder.add_trial({"x": 1}, [1, 8])
        for x in (1, 2, 2):
            index = builder.start_trial({"x": x})
            builder.report_result(index, 2)
            builder.record_event(events.Finished(index, 0.0, Cause.BUDGET, "time_budget_s"))
    assert [
        (group["mean"], group["missing"]) for group in run_analyze_json(builder.path)["groups"]
    ] == [
        (8, 1),
        (2, 0),
    ]
    assert [
        group["missing"] for group in run_analyze_json(builder.path, "--at", "1")["groups"]
    ] == [0, 0]


def test_damaged_journal_falls_back_to_trial_files(tmp_path):
    with ExperimentBuilder(
        tmp_path / "damaged", objectives=[("score", "min")], repeats=2
    ) as builder:
        for x, score in [(1, 0), (1, 9), (2, 3), (2, 4)]:
            builder.add_trial({"x": x}, [score])
    journal = builder.path / "journal.jsonl"
    journal.write_text(journal.read_text().replace('"Started"', "oops", 1))
    report = run_analyze_json(builder.path)
    assert (report["best_group"]["mean"], report["best"]["id"]) == (3.5, "00002")
    assert re.search("journal.jsonl:2: .*damaged", run_analyze(builder.path).stderr)
