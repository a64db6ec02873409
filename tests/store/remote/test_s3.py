"""The real command against a real S3 server."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support import storage_kill_campaign
from tests.support.processes import wait_until
from tests.support.s3_server import KEY_ID, SECRET, S3Server
from tests.support.storage_runs import (
    assert_copy_of,
    clone_project,
    has_reported_step,
    read_directory_files,
    read_trial_outputs,
    write_chain_project,
)

pytestmark = pytest.mark.slow

TOKEN = "hf_Zq81LmTestOnlyXv72KdPa09WbNc"


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    for library in ("moto", "s3fs"):
        pytest.importorskip(library)
    server = S3Server(tmp_path_factory.mktemp("s3"))
    try:
        server.start()
        yield server
    finally:
        server.close()


@pytest.fixture
def s3(running_server, project):
    project.env = {
        name: value
        for name, value in project.env.items()
        if not name.startswith(("AWS_", "FSSPEC_"))
    }
    project.env |= running_server.env
    return running_server


def read_until(runner, text):
    output = ""
    while text not in output:
        line = runner.stderr.readline()
        output += line
        assert line, output
    return output


def assert_fully_uploaded(project, s3, prefix):
    assert_copy_of(
        project.path / "tune_results/spec",
        storage_kill_campaign.read_stored_objects(s3, f"{prefix}/spec/"),
    )


@pytest.mark.parametrize("outage", ["stop", "kill"])
def test_training_continues_during_outage(project, s3, tmp_path, baseline_outputs, outage):
    """A killed moto restarts empty, so everything has to be uploaded again."""
    write_chain_project(project, upload_dir=f"s3://bucket/{outage}")
    runner = project.start("run", "spec.json", "-j", 2, env={"GATE": str(tmp_path / "gate")})
    wait_until(lambda: sum("000006/.tune_metadata" in key for key in s3.list_keys(outage)) == 2)
    getattr(s3, outage)()
    try:
        read_until(runner, "cannot upload, and will keep trying")
        (tmp_path / "gate").touch()
        wait_until(lambda: has_reported_step(project, 12))
    finally:
        s3.start()
    output = runner.communicate()[1]
    assert runner.returncode == 0, output
    assert_fully_uploaded(project, s3, outage)

    shutil.rmtree(project.path / "tune_results")
    project.run_cli("resume", f"s3://bucket/{outage}/spec")
    assert read_trial_outputs(project) == baseline_outputs
    assert_fully_uploaded(project, s3, outage)


def test_failed_final_upload_exits_3_and_resume_completes_it(
    project, s3, baseline_outputs, zero_retry_timeout_env
):
    write_chain_project(project, upload_dir="s3://bucket/late")
    s3.stop()
    try:
        output = project.run_cli("run", "spec.json", status=3, env=zero_retry_timeout_env).stderr
    finally:
        s3.start()
    assert "the last upload failed" in output
    assert SECRET not in output
    assert read_trial_outputs(project) == baseline_outputs
    project.run_cli("resume")
    assert_fully_uploaded(project, s3, "late")


def test_killed_runs_match_baseline(project, s3):
    kill_count, restore_count = storage_kill_campaign.run_kill_campaign(project, s3, 4)
    assert kill_count == 4
    assert restore_count


def test_analyze_downloads_no_checkpoint_and_stores_no_secret(project, s3):
    write_chain_project(
        project, upload_dir="s3://bucket/a=[1]", env_vars={"HF_TOKEN": "${MY_TOKEN}"}
    )
    with (project.path / "t.py").open("a") as code:
        code.write("assert os.environ['HF_TOKEN'] == os.environ['MY_TOKEN']\n")
    neighbours = ["a=1/spec/00000/checkpoint_000002/.tune_metadata", "a=[1]/spec2/params"]
    for key in neighbours:
        s3.write_object(key, b"unrelated")
    run_process = project.run_cli("run", "spec.json", "-v", env={"MY_TOKEN": TOKEN})
    assert [s3.read_object(key) for key in neighbours] == [b"unrelated"] * 2
    assert_fully_uploaded(project, s3, "a=[1]")

    other = clone_project(project)
    log_offset = s3.log_path.stat().st_size
    analysis = other.run_cli_json("analyze", "s3://bucket/a=[1]/spec", "--html", "report.html")
    key = analysis["best"]["best_checkpoint"].removeprefix("s3://bucket/")
    assert s3.read_object(f"{key}/h=[64,64]/state")
    downloads = re.findall(
        r"GET /bucket/\S*checkpoint_\d+/(\S+)", s3.log_path.read_text()[log_offset:]
    )
    assert downloads[:-1] == [".tune_metadata"] * sum(
        len(trial["checkpoints"]) for trial in analysis["trials"]
    )

    written = [
        *read_directory_files(project.path).values(),
        *read_directory_files(other.path).values(),
        *storage_kill_campaign.read_stored_objects(s3, "a=[1]").values(),
        f"{run_process.stdout}{run_process.stderr}{analysis}".encode(),
    ]
    assert any(b"${MY_TOKEN}" in data for data in written)
    for secret in (KEY_ID, SECRET, TOKEN):
        assert not any(secret.encode() in data for data in written)


def test_run_rejects_missing_bucket_before_writing(project, s3):
    write_chain_project(project, upload_dir="s3://mistyped/runs")
    assert "bucket does not exist" in project.run_cli("run", "spec.json", status=2).stderr
    assert not (project.path / "tune_results").exists()
    assert "no experiment at" in project.run_cli("resume", "s3://bucket/none", status=2).stderr


NODE_PROGRAM = """
    import os, socket
    from tunecli.executors.cluster import checkpoint_upload
    from tunecli.executors.cluster.arguments import CheckpointDownload
    from tunecli.model.commands import RestorePoint
    from tunecli.store import checkpoints
    from tunecli.worker.protocol import Job

    def make_job(endpoint):
        names = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL")
        variables = dict.fromkeys(names, endpoint)
        return Job(name="job", spec_dir=".", log_files=("", ""), env_vars=variables)

    if __name__ == "__main__":
        os.mkdir("trial")
        partial = checkpoints.create_partial_checkpoint("trial")
        with open(partial + "/weights?versionId=3", "w") as file:
            file.write("trained")
        name = checkpoints.commit_checkpoint(partial, checkpoints.CheckpointMetadata(iteration=1))
        path = f"trial/{name}"
        before = dict(os.environ)
        closed = socket.socket()
        closed.bind(("127.0.0.1", 0))
        good = make_job(os.environ["AWS_ENDPOINT_URL"])
        bad = make_job(f"http://127.0.0.1:{closed.getsockname()[1]}")
        url = "s3://bucket/nodes/good"
        assert checkpoint_upload.upload_checkpoint(good, url, "trial", path, print) == name
        bad_url = "s3://bucket/nodes/bad"
        assert checkpoint_upload.upload_checkpoint(bad, bad_url, "trial", path, print) is None
        point = RestorePoint("trial", name, 1)
        download = CheckpointDownload(url, point, os.path.abspath("restored"))
        checkpoint_upload.download_first_valid(good, [download], print, lambda: False)
        assert dict(os.environ) == before  # Every experiment's trials would inherit a change.
"""


def test_node_isolates_credentials_and_preserves_file_names(project, s3):
    for name in ("good", "bad"):
        s3.write_object(f"nodes/{name}/.journal/00000000", b"")
    program = [sys.executable, project.write("node.py", NODE_PROGRAM)]
    subprocess.run(program, cwd=project.path, env=project.env, check=True)
    assert (project.path / "restored/weights?versionId=3").read_text() == "trained"


UNENCODED_KEY_PROGRAM = """
    from tunecli.store.remote import stored_checkpoints
    from tunecli.store.remote.filesystem import RemoteDirectory

    trial = RemoteDirectory("s3://bucket/unencoded")
    assert stored_checkpoints.download_checkpoint(trial / "checkpoint_000001", "restored")
    stored_checkpoints.delete_checkpoint(trial, "checkpoint_000001")
"""


def test_checkpoint_with_unencoded_version_query_is_downloaded_and_deleted(project, s3):
    """tunecli 0.1.0 stored such a name unchanged."""
    files = {".tune_metadata": b"{}", "weights": b"other", "weights?versionId=3": b"x" * 300_000}
    for name, content in files.items():
        s3.write_object(f"unencoded/checkpoint_000001/{name}", content)
    program = [sys.executable, project.write("program.py", UNENCODED_KEY_PROGRAM)]
    subprocess.run(program, cwd=project.path, env=project.env, check=True)
    assert read_directory_files(project.path / "restored") == files
    assert s3.list_keys("unencoded") == []


@pytest.mark.parametrize("prefix", ["ignores_conditions", "rejects_conditions"])
def test_run_rejects_server_without_conditional_writes(project, s3, prefix):
    write_chain_project(project, upload_dir=f"s3://bucket/{prefix}")
    assert "conditional writes" in project.run_cli("run", "spec.json", status=2).stderr
    assert not project.list_trial_directories()
