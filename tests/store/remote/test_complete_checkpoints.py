"""A checkpoint that is uploaded, copied or sent to a node keeps its links and its file names."""

import os
from pathlib import Path

import pytest

from tests.support.upload_harness import UploadHarness
from tunecli.executors.cluster import transfer
from tunecli.model.trial import CheckpointRecord
from tunecli.store import checkpoints, file_tree
from tunecli.store.remote import stored_checkpoints, stored_links
from tunecli.store.remote.filesystem import RemoteDirectory
from tunecli.store.remote.upload import ExperimentUploader
from tunecli.trainable.checkpoint import Checkpoint

FILE_NAMES = [
    os.fsdecode(b"caf\xe9/\xff"),
    "x" * 255,
    "line\nbreak %41 \\ ",
    "w",
    ".partial_w",
    ".tune_empty",
    ".tune_empty_",
    ".tune_unfinished",
    ".tune_name_%41",
    "v1/w",
    "w?versionId=3",
]


def create_checkpoint(trial_directory, external_directory):
    external_directory.mkdir()
    (external_directory / "w").write_text("external")
    (external_directory / "cycle").symlink_to(".")
    partial = Path(checkpoints.create_partial_checkpoint(str(trial_directory)))
    for name in FILE_NAMES:
        (partial / name).parent.mkdir(exist_ok=True)
        (partial / name).write_text(ascii(name))
    (partial / "empty").mkdir()
    (partial / "relative").symlink_to("v1")
    (partial / "absolute").symlink_to(partial / "v1")
    (partial / "file_link").symlink_to("v1/w")
    (partial / "v1/root").symlink_to("..")
    (partial / "dangling").symlink_to("missing")
    (partial / "external").symlink_to(os.path.relpath(external_directory, partial))
    return trial_directory / checkpoints.commit_checkpoint(
        str(partial), checkpoints.CheckpointMetadata(iteration=1)
    )


def assert_complete(copy):
    assert [(copy / name).read_text() for name in FILE_NAMES] == list(map(ascii, FILE_NAMES))
    for name in ("relative/w", "absolute/w", "file_link", "v1/root/v1/w"):
        assert (copy / name).read_text() == "'v1/w'"
    assert os.readlink(copy / "relative") == "v1"
    assert os.readlink(copy / "dangling") == "missing"
    assert (copy / "external/cycle/w").read_text() == "external"
    assert not (copy / "external").is_symlink()
    assert os.listdir(copy / "empty") == []


@pytest.fixture
def checkpoint(tmp_path):
    return create_checkpoint(tmp_path / "trial", tmp_path / "external")


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_upload_keeps_links_and_file_names(checkpoint, tmp_path, protocol):
    remote = RemoteDirectory(f"{protocol}://{tmp_path}/bucket")
    stored_checkpoints.upload_checkpoint(str(checkpoint), remote / "copy")
    if protocol == "memory":
        assert all(
            key.isprintable() or "\n" in key for key in remote._filesystem.find(remote._root)
        )
    for _ in range(2):  # The second download replaces the first.
        assert stored_checkpoints.download_checkpoint(remote / "copy", str(tmp_path / "copy"))
        assert_complete(tmp_path / "copy")
    assert set(os.listdir(tmp_path / "copy")) == set(os.listdir(checkpoint))
    checkpoints.verify_checkpoint(str(tmp_path / "copy"))
    stored_checkpoints.delete_checkpoint(remote, "copy")
    assert remote.list_files() == {}
    assert_complete(Path(Checkpoint(checkpoint).to_directory(tmp_path / "original")))


def test_send_tree_keeps_links_and_file_names(checkpoint, tmp_path):
    moved = tmp_path / "staged/deeper/checkpoint"
    moved.parent.mkdir(parents=True)
    file_tree.rename_tree(str(checkpoint), str(moved))
    transfer.send_tree(str(moved), "copy", lambda item: transfer.apply_message(str(tmp_path), item))
    assert_complete(tmp_path / "copy")
    checkpoints.verify_checkpoint(str(tmp_path / "copy"))


def test_verify_rejects_missing_directory_link(checkpoint):
    (checkpoint / "external").unlink()
    with pytest.raises(checkpoints.DamagedCheckpointError, match="external is missing"):
        checkpoints.verify_checkpoint(str(checkpoint))


def test_uploader_keeps_links_of_checkpoints_and_scripts(tmp_path):
    harness = UploadHarness(tmp_path)
    name = create_checkpoint(harness.trial_path, tmp_path / "external").name
    harness.report_result(CheckpointRecord(name, 1, 1))
    script_directory = harness.trial_path / "checkpoint"
    (script_directory / "epoch_1").mkdir(parents=True)
    (script_directory / "epoch_1/w").write_text("script")
    (script_directory / "latest").symlink_to(script_directory / "epoch_1")
    (script_directory / "base").symlink_to(tmp_path / "external")
    (script_directory / "deleted").symlink_to("epoch_1")
    uploader = ExperimentUploader(str(harness.path))
    uploader.upload_changes(is_final=True)
    (script_directory / "deleted").unlink()
    (script_directory / "epoch_1/w").write_text("script 2")
    uploader.upload_changes(is_final=True)
    harness.close()
    copy = harness.download_copy() / harness.trial.directory_name
    assert_complete(copy / name)
    assert sorted(os.listdir(copy / "checkpoint")) == ["base", "epoch_1", "latest"]
    assert os.readlink(copy / "checkpoint/latest") == "epoch_1"
    assert not (copy / "checkpoint/base").is_symlink()
    assert (copy / "checkpoint/base/w").read_text() == "external"


def test_create_links_writes_nothing_through_a_link(tmp_path):
    (tmp_path / "outside").mkdir()
    stored_links.create_links(str(tmp_path / "copy"), {"a": "../outside", "a/b": "target"})
    assert os.listdir(tmp_path / "outside") == []


def test_commit_makes_read_only_checkpoint_directory_writable(tmp_path):
    partial = checkpoints.create_partial_checkpoint(str(tmp_path))
    os.chmod(partial, 0o555)
    name = checkpoints.commit_checkpoint(partial, checkpoints.CheckpointMetadata(iteration=1))
    assert (tmp_path / name).stat().st_mode & 0o777 == 0o755
