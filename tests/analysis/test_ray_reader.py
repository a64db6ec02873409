import json
import os
import pickle

import pytest

from tests.support.analysis_builders import (
    get_trial_values,
    run_analyze,
    run_analyze_json,
    write_ray_trial,
)

RANK_OPTIONS = ("--metric", "score", "--mode", "max")


def list_checkpoints(directory, *args):
    (trial,) = run_analyze_json(directory, *(args or RANK_OPTIONS))["trials"]
    checkpoints = [
        (
            os.path.relpath(checkpoint["path"], directory),
            checkpoint["iteration"],
            checkpoint["value"],
        )
        for checkpoint in trial["checkpoints"]
    ]
    return checkpoints, trial["best_checkpoint"] and os.path.relpath(
        trial["best_checkpoint"], directory
    )


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def pickle_metadata(iteration, protocol=4):
    return pickle.dumps({"experiment_id": "iteration", "iteration": iteration}, protocol)


@pytest.mark.parametrize("scope,ray_scope", [("last", "last"), ("best", "all"), ("mean", "avg")])
def test_ray_2_ranking_matches_ray_analysis(test_data, scope, ray_scope):
    expected = json.loads((test_data / "ray-results/ray-2.61.expected.json").read_text())
    options = ("--metric", "eval.reward", "--mode", "max", "--scope", scope)
    report = run_analyze_json(test_data / "ray-results/ray-2.61", *options)
    assert report["best"]["id"] == expected["best_trial_by_scope"][ray_scope]
    assert {
        trial["id"]: (
            trial["status"],
            trial["config"],
            trial["iterations"],
            *(os.path.basename(checkpoint["path"]) for checkpoint in trial["checkpoints"]),
        )
        for trial in report["trials"]
    } == {
        trial["trial_id"]: (trial["status"], trial["config"], trial["rows"], *trial["checkpoints"])
        for trial in expected["trials"]
    }


def test_ray_2018_and_2021_results_have_expected_values(test_data):
    atari = test_data / "ray-results/atari-impala-2018"
    assert sorted(get_trial_values(atari, "--at", "timesteps_total=1e7").values()) == pytest.approx(
        [394.5, 705.65, 1819.94, 3969.21], abs=0.01
    )
    assert sorted(get_trial_values(atari).values()) == pytest.approx(
        [547.33, 844.8, 3018.2, 10900.25], abs=0.01
    )
    (trial,) = run_analyze_json(test_data / "ray-results/halfcheetah-sac-2021-csv-only")["trials"]
    assert (trial["iterations"], trial["value"]) == (145, pytest.approx(803.97, abs=0.01))


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_checkpoints_are_found_in_every_ray_1_layout(tmp_path, protocol):
    trial = write_ray_trial(
        tmp_path / "DQN_env_0_fcnet_hiddens=[256, 256]_2021-01-06", [1, 9, 3, 4]
    )
    write_files(
        trial,
        {
            # A function chooses the number in the name, so only the metadata has the iteration.
            "checkpoint_0/.tune_metadata": pickle_metadata(2, protocol),
            "checkpoint_0/model": b"x",
            "checkpoint_3/checkpoint-3": b"x",
            "checkpoint_3/checkpoint-3.tune_metadata": pickle_metadata(3, protocol),
            "checkpoint-4": b"x",
            "checkpoint-4.tune_metadata": pickle_metadata(4, protocol),
        },
    )
    assert list_checkpoints(trial) == (
        [("checkpoint_0", 2, 9), ("checkpoint_3/checkpoint-3", 3, 3), ("checkpoint-4", 4, 4)],
        "checkpoint_0",
    )


def test_incomplete_checkpoints_are_skipped_with_warning(tmp_path):
    trial = write_ray_trial(tmp_path / "t", [1, 2, 3])
    files = {"checkpoint_1/.tune_metadata": pickle_metadata(1), "checkpoint_1/model": b"x"}
    write_files(trial, {**files, "checkpoint_3/model": b"x", "checkpoint_tmp8f/model": b"x"})
    assert list_checkpoints(trial) == ([("checkpoint_1", 1, 1)], "checkpoint_1")
    assert run_analyze(trial, *RANK_OPTIONS).stderr.count("incomplete checkpoint") == 2


def test_checkpoint_metadata_is_never_unpickled(tmp_path):
    class CreatesDirectoryWhenUnpickled:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    trial = write_ray_trial(tmp_path / "t", [1, 2])
    payload = pickle.dumps({"state": CreatesDirectoryWhenUnpickled(), "iteration": 2})
    write_files(trial, {"checkpoint_7/.tune_metadata": payload, "params.pkl": payload})
    assert list_checkpoints(trial)[0] == [("checkpoint_7", 2, 2)]
    assert not (tmp_path / "unpickled").exists()


def test_ray_2_class_checkpoint_iterations_come_from_state_file(tmp_path):
    trial = write_ray_trial(tmp_path / "t", [1, 5, 3, 4])
    write_files(trial, {"checkpoint_000000/model": b"x", "checkpoint_000001/model": b"x"})
    unknown = [("checkpoint_000000", None, None), ("checkpoint_000001", None, None)]
    assert list_checkpoints(trial) == (unknown, None)
    checkpoint_entries = [
        ({"path": f"/elsewhere/t/checkpoint_00000{number}"}, {"training_iteration": iteration})
        for number, iteration in enumerate([2, 4])
    ]
    fields = {"trial_id": "ab_0", "status": "PAUSED", "relative_logdir": "t"}
    run_state = {"checkpoint_manager": {"value": pickle.dumps(checkpoint_entries).hex()}}
    state = {
        "trial_data": [[json.dumps(fields), json.dumps(run_state)]],
        "runner_data": {"_earliest_stopping_actor": float("inf"), "_metric": "score"},
    }
    (tmp_path / "experiment_state-2027.json").write_text(json.dumps(state))
    assert list_checkpoints(trial, "--mode", "max") == (
        [("checkpoint_000000", 2, 5), ("checkpoint_000001", 4, 4)],
        "checkpoint_000000",
    )
    assert run_analyze_json(tmp_path)["trials"][0]["status"] == "PAUSED"


@pytest.mark.parametrize("encode", [dict, json.dumps])
def test_ray_1_status_comes_from_state_file(tmp_path, encode):
    write_ray_trial(tmp_path / "t", [1])
    entry = encode({"status": "ERROR", "logdir": "/home/someone/ray_results/t"})
    (tmp_path / "experiment_state-2021.json").write_text(json.dumps({"checkpoints": [entry]}))
    assert run_analyze_json(tmp_path)["trials"][0]["status"] == "ERROR"
    (tmp_path / "experiment_state-2021.json").write_text('{"checkpoints": [')
    assert "not readable" in run_analyze(tmp_path).stderr


def test_rolled_back_iterations_are_ignored(tmp_path):
    rows = [(1, 1, 1), (2, 2, 2), (3, 3, 99), (4, 4, 99), (3, 1, 3), (4, 2, 4)]
    names = ("training_iteration", "iterations_since_restore", "score")
    trial = write_ray_trial(tmp_path / "t", [dict(zip(names, row, strict=True)) for row in rows])
    assert (
        get_trial_values(trial, *RANK_OPTIONS, "--scope", "best")
        == get_trial_values(trial, "--at", 4)
        == {"t": 4}
    )


def test_results_with_same_iteration_in_one_attempt_are_kept(tmp_path):
    rows = [{"training_iteration": 1, "iterations_since_restore": n, "score": n} for n in (1, 2, 3)]
    assert get_trial_values(write_ray_trial(tmp_path / "t", rows), "--scope", "mean") == {"t": 2}


@pytest.mark.parametrize("date,status", [("07-05-03", "ERROR"), ("07-05-09", "TERMINATED")])
def test_status_is_error_unless_result_follows_failure(tmp_path, date, status):
    trial = write_ray_trial(tmp_path / "t", [{"score": 1, "date": f"2027-01-02_{date}"}])
    (trial / "error.txt").write_text("Failure # 1 (occurred at 2027-01-02_07-05-03)\nOSError: no")
    assert run_analyze_json(trial)["trials"][0]["status"] == status
    assert "OSError: no" in run_analyze(trial).stdout


def test_truncated_last_line_is_ignored_and_damaged_line_is_reported(tmp_path):
    trial = write_ray_trial(tmp_path / "t", [1, {"score": 3, "padding": "x" * 100_000}])
    with (trial / "result.json").open("a") as file:
        file.write('{"training_iteration": 3, "score": 10')
    assert get_trial_values(trial) == {"t": 3}
    assert get_trial_values(trial, "--scope", "mean") == {"t": 2}
    assert "Warning" not in run_analyze(trial).stderr
    with (trial / "result.json").open("a") as file:
        file.write("\n")
    assert "skipped a line" in run_analyze(trial).stderr


def test_experiments_in_one_directory_are_not_pooled(tmp_path):
    for relative_path, score in [("old/sweep", 1), ("new/sweep", 2)]:
        write_ray_trial(tmp_path / relative_path / "t", [score], {"lr": 1})
    groups = run_analyze_json(tmp_path, *RANK_OPTIONS, "--group-by", "lr")["groups"]
    assert [(group["experiment"], group["values"]) for group in groups] == [
        ("new/sweep", [2]),
        ("old/sweep", [1]),
    ]


def test_checkpoint_directory_with_sibling_metadata_is_complete(tmp_path):
    trial = write_ray_trial(tmp_path / "t", [{"score": 5, "experiment_id": "e"}])
    write_files(
        trial, {"checkpoint_1/model": b"x", "checkpoint_1.tune_metadata": pickle_metadata(1)}
    )
    assert list_checkpoints(trial) == ([("checkpoint_1", 1, 5)], "checkpoint_1")
    assert "incomplete checkpoint" not in run_analyze(trial, *RANK_OPTIONS).stderr


def test_ray_trial_has_no_script_checkpoint_directory(tmp_path):
    trial = write_ray_trial(tmp_path / "t", [{"score": 5}])
    write_files(trial, {"checkpoint/model": b"x"})
    for path in (tmp_path, trial):
        assert "{checkpoint_dir}" not in run_analyze(path, *RANK_OPTIONS).stdout
