"""The real command, with file:// URLs."""

import json
import pickle
import shutil
import subprocess

import pytest

import tunecli
from tests.support.analysis_builders import run_analyze_json, write_ray_trial
from tests.support.processes import wait_until
from tests.support.storage_runs import (
    assert_copy_of,
    clone_project,
    has_reported_step,
    make_sitecustomize_env,
    read_directory_files,
    read_trial_outputs,
    write_chain_project,
)
from tunecli.analysis.experiment_analysis import ExperimentAnalysis
from tunecli.model.errors import TuneError
from tunecli.store.remote import filesystem
from tunecli.store.remote.filesystem import RemoteDirectory, check_url


def has_uploaded_step(bucket, step):
    segments = b"".join(read_directory_files(bucket / "spec/.journal").values())
    return segments.count(b'"step":%d,' % step) == 2


def start_gated_run(project, gate, *arguments):
    runner = project.start("run", "spec.json", "-q", "-j", 2, *arguments, env={"GATE": str(gate)})
    wait_until(lambda: has_reported_step(project, 6) or runner.poll() is not None)
    return runner


def test_killed_run_is_analysed_and_resumed_from_remote_copy(project, bucket, baseline_outputs):
    url = f"file://{bucket}/spec"
    runner = start_gated_run(
        write_chain_project(project, upload_dir=f"file://{bucket}"), bucket / "never"
    )
    wait_until(lambda: has_uploaded_step(bucket, 6))
    runner.kill()
    runner.communicate()

    analysis = ExperimentAnalysis(url)
    assert [len(frame) for frame in analysis.trial_dataframes.values()] == [6, 6]
    assert analysis.best_checkpoint.path.startswith(f"{url}/0000")
    with analysis.best_checkpoint.as_directory() as directory:
        assert json.loads(read_directory_files(directory)["h=[64,64]/state"])["step"] == 6
    assert "is an uploaded copy" in project.run_cli("resume", bucket / "spec", status=2).stderr

    other = clone_project(project)
    (project.path / "t.py").unlink()
    other.run_cli("run", "spec.json", "--resume", "-q")
    assert read_trial_outputs(other) == baseline_outputs
    assert '"Restored","trial":0' in (other.path / "tune_results/spec/journal.jsonl").read_text()
    copy = read_directory_files(bucket / "spec")
    assert_copy_of(other.path / "tune_results/spec", copy)

    shutil.copy(other.path / "t.py", project.path)
    assert f"has continued {url}" in project.run_cli("resume", status=3).stderr
    assert read_directory_files(bucket / "spec") == copy


@pytest.fixture
def failing_upload_spec(project, bucket):
    """A spec whose trial replaces its `upload_dir` with a file."""
    code = """
        import os

        def train(config):
            os.symlink(__file__, "link")
            os.replace("link", config["upload_link"])
            return {"score": 1}
    """
    project.write("t.py", code)
    bucket.mkdir()
    upload_link = project.path / "upload_link"
    upload_link.symlink_to(bucket)
    spec = {"run": f"{project.path}/t.py:train", "metric": "score", "mode": "max"}
    return spec | {"upload_dir": str(upload_link), "config": {"upload_link": str(upload_link)}}


def test_run_reports_each_failed_final_upload_after_summary(
    project, failing_upload_spec, zero_retry_timeout_env
):
    project.write("spec.json", json.dumps({"a": failing_upload_spec, "b": failing_upload_spec}))
    runner = project.start("run", "spec.json", env=zero_retry_timeout_env, stderr=subprocess.STDOUT)
    summary, *failures = runner.communicate()[0].split("the last upload failed")
    assert runner.returncode == 3
    assert summary.count("Best: trial 00000, score = 1") == len(failures) == 2
    again = project.run_cli("resume", "tune_results/a", env=zero_retry_timeout_env, status=3)
    assert "Best: trial 00000" in again.stdout
    assert "the last upload failed" in again.stderr


def test_api_raises_failed_final_upload_inside_except_block(
    project, failing_upload_spec, monkeypatch
):
    monkeypatch.setattr(filesystem, "RETRY_TIMEOUT_S", 0)
    monkeypatch.chdir(project.path)
    try:
        raise KeyError("raised by the program")
    except KeyError:
        with pytest.raises(TuneError, match="the last upload failed"):
            tunecli.run_experiments({"a": failing_upload_spec}, verbose=0)


def test_run_of_same_name_on_other_machine_gets_separate_copy(project, bucket):
    write_chain_project(project, storage_path=f"file://{bucket}").run_cli("run", "spec.json", "-q")
    first = read_directory_files(bucket / "spec")
    other = clone_project(project)
    other.run_cli(
        "run", "spec.json", "-q", "--from-best", f"file://{bucket}/spec", "--set=name=spec"
    )
    assert read_directory_files(bucket / "spec") == first
    (second,) = bucket.glob("spec_*")
    best = ExperimentAnalysis(str(project.path / "tune_results/spec")).best_config
    assert [trial.config for trial in ExperimentAnalysis(f"file://{second}").trials] == [best]


@pytest.mark.slow
def test_runner_exits_after_takeover(project, bucket, tmp_path, baseline_outputs):
    runner = start_gated_run(
        write_chain_project(project, upload_dir=f"file://{bucket}"), tmp_path / "never"
    )
    wait_until(lambda: has_uploaded_step(bucket, 6))
    other = clone_project(project)
    other.run_cli("resume", f"file://{bucket}/spec", "-q", "--spec-dir", ".")
    assert "another runner has taken over" in runner.communicate()[1]
    assert runner.returncode == 3
    assert read_trial_outputs(other) == baseline_outputs


@pytest.mark.slow
def test_resume_extends_manually_uploaded_experiment(project, bucket, baseline_outputs):
    write_chain_project(project, stop={"training_iteration": 6}).run_cli("run", "spec.json", "-q")
    bucket.mkdir()
    shutil.move(project.path / "tune_results/spec", bucket / "moved")
    for directory in bucket.rglob("empty"):  # Another upload tool would drop empty directories.
        (directory / "kept").touch()
    project.run_cli("resume", f"file://{bucket}", "--set", "stop.training_iteration=12")
    assert [trial[1] for trial in read_trial_outputs(project)] == [
        trial[1] for trial in baseline_outputs
    ]
    assert [path.name for path in bucket.iterdir()] == ["moved"]
    frames = ExperimentAnalysis(f"file://{bucket}/moved").trial_dataframes.values()
    assert [len(frame) for frame in frames] == [12, 12]


@pytest.mark.slow
@pytest.mark.parametrize("sync_on_checkpoint", [True, False])
def test_sync_on_checkpoint_controls_immediate_upload(
    project, bucket, tmp_path, sync_on_checkpoint
):
    write_chain_project(
        project,
        upload_dir=f"file://{bucket}",
        sync_on_checkpoint=sync_on_checkpoint,
        checkpoint_freq=1,
    )
    target = "tunecli.runner.upload_observer._UPLOAD_INTERVAL_BOUNDS_S"
    project.env |= make_sitecustomize_env(project, target, (3600, 3600)) | {"STEP_S": "0.1"}
    runner = start_gated_run(project, tmp_path / "gate")
    if sync_on_checkpoint:
        wait_until(lambda: has_uploaded_step(bucket, 6))
    (tmp_path / "gate").touch()
    output = runner.communicate()[1]
    assert runner.returncode == 0, output
    if not sync_on_checkpoint:
        # One segment acquires ownership; the first and the final round write the others.
        assert len(read_directory_files(bucket / "spec/.journal")) <= 3


@pytest.mark.slow
def test_script_resumes_from_uploaded_state(project, bucket):
    script = """
        import json, os, sys, time
        saved = sys.argv[1] + "/step"
        start = int(open(saved).read()) if "--resume" in sys.argv else 0
        for step in range(start + 1, 13):
            while step > 6 and "GATE" in os.environ:
                time.sleep(0.005)
            print(json.dumps({"step": step, "training_iteration": step, "start": start}))
            with open(saved, "w") as file:
                file.write(str(step))
    """
    project.write("train.py", script)
    spec = {"command": "python train.py {checkpoint_dir}", "resume_args": "--resume"}
    project.write("spec.json", json.dumps(spec | {"num_samples": 2, "upload_dir": str(bucket)}))
    runner = start_gated_run(project, "never")
    wait_until(
        lambda: [path.read_text() for path in bucket.glob("*/*/checkpoint/step")] == ["6", "6"]
    )
    wait_until(
        lambda: has_uploaded_step(bucket, 6)
    )  # A script does not wait for its result to be recorded.
    runner.kill()
    runner.communicate()
    shutil.rmtree(project.path / "tune_results")
    project.run_cli("resume", f"file://{bucket}/spec")
    for rows in project.read_results():
        assert [(row["step"], row["start"]) for row in rows] == [
            (step, 0 if step <= 6 else 6) for step in range(1, 13)
        ]


def assert_same_from_url(directory, metric):
    options = ("--metric", metric, "--mode", "max")
    from_url = json.dumps(run_analyze_json(f"file://{directory}", *options))
    assert f'"file://{directory}/' in from_url
    assert json.loads(from_url.replace("file://", "")) == run_analyze_json(directory, *options)


def test_analyze_gives_same_ray_results_from_url(test_data):
    assert_same_from_url(test_data.resolve() / "ray-results/ray-2.61", "eval.reward")


def test_analyze_finds_ray_checkpoints_under_brackets_from_url(tmp_path):
    for name, scores in {"DQN_h=[64,64]": [1, 9], "DQN_h=6": [3, 4]}.items():
        checkpoint = write_ray_trial(tmp_path / name, scores) / "checkpoint_2"
        checkpoint.mkdir()
        (checkpoint / "checkpoint-2").write_text("weights")
        (checkpoint / "checkpoint-2.tune_metadata").write_bytes(pickle.dumps({"iteration": 2}))
    assert_same_from_url(tmp_path, "score")
    best = run_analyze_json(f"file://{tmp_path}", "--metric", "score", "--mode", "max")["best"]
    assert best["best_checkpoint"] == f"file://{tmp_path}/DQN_h=[64,64]/checkpoint_2/checkpoint-2"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s4://bucket", "'s4' is not a storage protocol"),
        ("s3://AKIA4TUNECLI7EXAMPLE:hunter2/x+y@bucket/runs", "may not hold a password"),
    ],
)
def test_run_rejects_invalid_url_before_writing(project, url, message):
    output = (
        write_chain_project(project, upload_dir=url).run_cli("run", "spec.json", status=2).stderr
    )
    assert message in output
    assert "hunter2" not in output
    assert not (project.path / "tune_results").exists()


def test_check_url_rejects_only_urls_with_secrets():
    for url in ("abfs://box@account.example/a", "smb://me@host:22/a@b", "s3://b/x=1,y:2"):
        check_url(url)
    for url in ("az://box/a?sv=1&sig=abc", "ftp://me:1234@host/a", "cache::s3://k:s@b"):
        with pytest.raises(TuneError, match="may not hold"):
            check_url(url)


def test_storage_error_omits_credentials(monkeypatch, bucket):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "FwoGZXIvYXdzEJr")
    remote = RemoteDirectory(str(bucket))

    def raise_with_secrets(*arguments, **options):
        raise ValueError("header FwoGZXIvYXdzEJr for http://me:pw@host/key?Signature=abc failed")

    monkeypatch.setattr(type(remote._filesystem), "find", raise_with_secrets)
    with pytest.raises(TuneError, match=r"header \$AWS_SESSION_TOKEN for http://host/key failed"):
        remote.list_files()
