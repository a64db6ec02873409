"""`ExperimentUploader` without a runner, on a storage that can fail at any call."""

import os
import shutil
import tempfile
import time
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.storage_runs import drop_internal_files, read_directory_files
from tests.support.upload_harness import UploadHarness
from tunecli.model import events
from tunecli.model.errors import RunnerError
from tunecli.model.trial import Point
from tunecli.store import checkpoints
from tunecli.store.reader import read_snapshot
from tunecli.store.remote import local_copies, stored_checkpoints
from tunecli.store.remote.filesystem import PermanentStorageError, RemoteDirectory, StorageError
from tunecli.store.remote.upload import ConcurrentWriterError, ExperimentUploader

WRITE_METHODS = ("upload_file", "upload_exclusively", "write_file", "delete_file")


@pytest.fixture
def harness(tmp_path):
    harness = UploadHarness(tmp_path)
    yield harness
    harness.close()


@contextmanager
def call_after_writes(action):
    """Call `action(method_name, arguments)` after each change to the storage."""

    def wrap_method(name):
        original_method = getattr(RemoteDirectory, name)

        def call_then_act(self, *arguments):
            original_method(self, *arguments)
            action(name, arguments)

        return call_then_act

    with pytest.MonkeyPatch.context() as patch:
        for name in WRITE_METHODS:
            patch.setattr(RemoteDirectory, name, wrap_method(name))
        yield


@pytest.fixture(autouse=True)
def serial_transfers_without_fsync(monkeypatch):
    monkeypatch.setattr("tunecli.store.remote.filesystem._MAX_PARALLEL_TRANSFERS", 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def test_uploader_keeps_copy_resumable_after_every_write(harness):
    uploader = ExperimentUploader(str(harness.path))
    calls = []
    harness.report_result()
    harness.finish_trial()  # An entire trial runs between two rounds.

    def check_copy(name, arguments):
        calls.append(name)
        harness.assert_resumable()

    with call_after_writes(check_copy):
        for step in (
            harness.report_checkpoint,
            harness.report_checkpoint,
            harness.finish_trial,
            harness.report_checkpoint,
            harness.report_result,
        ):
            step()
            uploader.upload_changes()
        uploader.upload_changes(is_final=True)
    assert set(calls) == set(WRITE_METHODS)
    harness.assert_fully_uploaded()


STEPS = st.sampled_from(["report_result", "report_checkpoint", "report_checkpoint", "finish_trial"])


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.lists(STEPS, max_size=3), st.integers(0, 12), st.booleans()), max_size=5)
)
def test_uploader_recovers_from_failure_or_kill_at_any_write(script):
    """The write succeeds but its response is lost, which is harder than a rejected write."""
    with tempfile.TemporaryDirectory() as root:
        harness = UploadHarness(Path(root))
        uploader = ExperimentUploader(str(harness.path))
        for names, write_count, killed in script:
            for name in names:
                getattr(harness, name)()
            allowed_writes = iter(range(write_count))

            def fail_after_limit(name, arguments, allowed_writes=allowed_writes):
                if next(allowed_writes, None) is None:
                    raise StorageError("no response")

            with call_after_writes(fail_after_limit):
                try:
                    uploader.upload_changes()
                except StorageError:
                    if killed:
                        uploader = ExperimentUploader(str(harness.path))
            harness.assert_resumable()
        harness.close()
        uploader.upload_changes(is_final=True)
        harness.assert_fully_uploaded()


def test_uploader_stores_checkpoint_despite_faster_retention(harness):
    uploader = ExperimentUploader(str(harness.path))
    uploader.acquire_ownership()
    harness.report_checkpoint()
    with call_after_writes(lambda *_: harness.report_checkpoint()):
        uploader.upload_changes()
    harness.assert_resumable()
    assert read_snapshot(str(harness.download_copy())).state.trials[0].checkpoints


def test_uploader_cost_is_linear_in_size_of_growing_files(harness):
    uploader = ExperimentUploader(str(harness.path))
    uploaded_sizes = []

    def record_size(name, arguments):
        if name in ("upload_file", "upload_exclusively"):
            uploaded_sizes.append(os.path.getsize(arguments[0]))

    with call_after_writes(record_size):
        for _ in range(60):
            harness.write_file("events", os.urandom(100_000), "ab")
            harness.record_events(events.Reported(0, 0, 1, {"text": "x" * 50_000}))
            uploader.upload_changes()
        uploader.upload_changes(is_final=True)
    total_size = sum(map(len, read_directory_files(harness.path).values()))
    assert sum(uploaded_sizes) < 7 * total_size  # The factor is 30 if every round uploads them.
    harness.assert_fully_uploaded()


def test_uploader_sends_saved_state_after_results_and_deletes_replaced_files(harness):
    uploader = ExperimentUploader(str(harness.path))
    (harness.trial_path / "checkpoint_7").mkdir()
    harness.write_file("checkpoint_7/epoch_1", b"one")
    uploader.upload_changes()
    harness.report_result()
    harness.write_file("checkpoint_7/epoch_2", b"two")
    (harness.trial_path / "checkpoint_7/epoch_1").unlink()

    def check_copy(name, arguments):
        directory = harness.download_copy()
        saves = {path.name for path in directory.glob("*/checkpoint_7/*")}
        assert saves
        assert "epoch_2" not in saves or read_snapshot(str(directory)).state.trials[0].rows == 1

    with call_after_writes(check_copy):
        uploader.upload_changes()
    assert [path.name for path in harness.remote_path.glob("*/checkpoint_7/*")] == ["epoch_2"]


def test_uploader_skips_pipes_and_link_targets_outside_checkpoints(harness, tmp_path):
    (tmp_path / "key").write_text("private")
    (harness.trial_path / "link").symlink_to(tmp_path / "key")
    os.mkfifo(harness.trial_path / "pipe")
    harness.write_file(os.fsdecode(b"\xff"), b"")
    ExperimentUploader(str(harness.path)).upload_changes(is_final=True)
    assert b"private" not in read_directory_files(harness.remote_path).values()
    copy = harness.download_copy() / harness.trial.directory_name
    assert set(os.listdir(copy)) == {"params.json", "link", os.fsdecode(b"\xff")}
    assert (copy / "link").is_symlink()


def test_uploader_keeps_files_deleted_locally_from_finished_trial(harness):
    uploader = ExperimentUploader(str(harness.path))
    harness.report_checkpoint()
    finished_path = harness.trial_path
    harness.finish_trial()
    uploader.upload_changes(is_final=True)
    before = drop_internal_files(read_directory_files(harness.remote_path))
    shutil.rmtree(finished_path / "checkpoint_000001")
    (finished_path / "model").unlink()
    ExperimentUploader(str(harness.path)).upload_changes(is_final=True)
    assert drop_internal_files(read_directory_files(harness.remote_path)) == before


def test_uploader_prunes_and_never_overwrites_node_checkpoints(harness):
    uploader = ExperimentUploader(str(harness.path), nodes_upload_checkpoints=True)
    uploader.acquire_ownership()
    stored = harness.remote_path / harness.trial.directory_name
    for _ in range(3):
        harness.report_checkpoint_from_node()
    # The node of this checkpoint dies before the checkpoint is journaled.
    orphan = harness.trial_path / harness.write_checkpoint().name
    local_copies.upload_checkpoint(harness.url, harness.trial.directory_name, str(orphan))
    shutil.rmtree(orphan)
    uploader.acquire_ownership()
    uploader.upload_changes()
    assert sorted(path.name[-2:] for path in stored.glob("checkpoint_*")) == ["03", "04"]
    harness.report_checkpoint_from_node()
    uploader.upload_changes(is_final=True)
    assert [path.name for path in stored.glob("checkpoint_*")] == ["checkpoint_000004_2"]
    harness.assert_resumable()

    local = str(harness.trial_path / "checkpoint_000004_2")
    assert not stored_checkpoints.has_all_files(local)
    local_copies.download_missing_checkpoints(str(harness.path))
    checkpoints.verify_checkpoint(local)


def test_node_transfer_rejects_url_without_remote_copy(harness, tmp_path):
    name = harness.write_checkpoint().name
    trial_name = harness.trial.directory_name
    with pytest.raises(PermanentStorageError, match="does not see"):
        local_copies.upload_checkpoint(harness.url, trial_name, str(harness.trial_path / name))
    with pytest.raises(PermanentStorageError, match="does not see"):
        local_copies.download_checkpoint(harness.url, trial_name, name, str(tmp_path / "restored"))
    assert not harness.remote_path.exists()


def test_download_missing_checkpoints_replaces_damaged_checkpoint(harness):
    harness.report_checkpoint()
    ExperimentUploader(str(harness.path)).upload_changes()
    harness.write_file("checkpoint_000001/h=6", b"x", "r+b")
    local_copies.download_missing_checkpoints(str(harness.path))
    checkpoints.verify_checkpoint(str(harness.trial_path / "checkpoint_000001"))


def test_final_round_uploads_files_written_after_trial_end(harness):
    uploader = ExperimentUploader(str(harness.path))
    directory = harness.trial_path
    harness.finish_trial()
    os.utime(directory / "model", (0, time.time() - 1))  # File times can be coarser than a round.
    uploader.upload_changes()
    (directory / "model").write_text("TRAINED")
    uploader.upload_changes(is_final=True)
    (directory / "events").write_text("late")
    ExperimentUploader(str(harness.path)).upload_changes(is_final=True)
    harness.assert_fully_uploaded()


def test_fetch_for_analysis_loads_no_pickles(harness):
    point = Point("object", {"ratio": Fraction(1, 2)})
    harness.record_events(events.Created(1, 0, point, 0, "t", "1"), events.Started(1, 0, 1))
    harness.report_result()
    ExperimentUploader(str(harness.path)).upload_changes()
    copy = Path(local_copies.fetch_for_analysis(harness.url))
    assert (copy / "1/result.json").read_text() == (harness.path / "1/result.json").read_text()
    assert not (copy / "objects").exists()


def test_uploader_sends_script_state_between_results_and_trial_end(tmp_path):
    harness = UploadHarness(tmp_path, resume_args=["--resume"])
    for _ in range(2):
        harness.report_result()
        harness.finish_trial()
    harness.close()

    def check_copy(name, arguments):
        harness.assert_resumable()
        if (harness.remote_path / "experiment.json").exists():
            trials = read_snapshot(str(harness.download_copy())).state.trials
            result_counts = {trial.directory_name: trial.rows for trial in trials}
            assert all(
                result_counts.get(save.parent.name) for save in harness.remote_path.glob("*/model")
            )

    with call_after_writes(check_copy):
        ExperimentUploader(str(harness.path)).upload_changes(is_final=True)
    harness.assert_fully_uploaded()


def test_uploader_skips_checkpoint_stored_before_failure(harness):
    harness.report_checkpoint()
    name = f"{harness.trial.directory_name}/checkpoint_000001"
    uploaded_names = []
    uploader = ExperimentUploader(str(harness.path))
    stored_checkpoints.upload_checkpoint(
        str(harness.path / name), RemoteDirectory(uploader.acquire_ownership()) / name
    )
    uploader.acquire_ownership()
    with call_after_writes(lambda _, arguments: uploaded_names.append(arguments[-1])):
        uploader.upload_changes()
    assert "experiment.json" in uploaded_names
    assert "h=6" not in uploaded_names
    harness.assert_resumable()


def test_uploader_writes_nothing_after_takeover(harness):
    first = ExperimentUploader(str(harness.path))
    harness.report_checkpoint()
    first.upload_changes()
    ExperimentUploader(str(harness.download_copy())).acquire_ownership()
    before = read_directory_files(harness.remote_path)
    harness.report_checkpoint()
    with pytest.raises(ConcurrentWriterError, match="has taken over"):
        first.upload_changes()
    assert read_directory_files(harness.remote_path) == before


def test_uploader_yields_to_runner_with_incomplete_first_segment(harness):
    first = ExperimentUploader(str(harness.path))
    first.upload_changes()
    ExperimentUploader(str(harness.download_copy())).acquire_ownership()
    os.truncate(max((harness.remote_path / ".journal").iterdir()), 0)
    with pytest.raises(ConcurrentWriterError, match="has taken over"):
        first.upload_changes()


def test_uploader_continues_after_its_truncated_segment(harness):
    uploader = ExperimentUploader(str(harness.path))
    uploader.upload_changes()
    harness.report_result()

    def truncate_segment(name, arguments):
        if name == "upload_exclusively":
            os.truncate(harness.remote_path / arguments[1], 0)
            raise StorageError("no space left")

    for _ in range(2):
        with call_after_writes(truncate_segment), pytest.raises(StorageError):
            uploader.upload_changes()
    uploader.upload_changes(is_final=True)
    harness.assert_fully_uploaded()


def test_acquire_ownership_rejects_outdated_directory(harness):
    first = ExperimentUploader(str(harness.path))
    first.upload_changes()
    stale = harness.download_copy()
    harness.report_checkpoint()
    first.upload_changes()
    with pytest.raises(ConcurrentWriterError, match="has continued"):
        ExperimentUploader(str(stale)).acquire_ownership()
    first.upload_changes(is_final=True)
    harness.assert_fully_uploaded()


def test_uploader_recreates_deleted_copy(harness):
    uploader = ExperimentUploader(str(harness.path))
    harness.report_checkpoint()
    harness.finish_trial()
    uploader.upload_changes()
    shutil.rmtree(harness.remote_path)
    uploader.upload_changes(is_final=True)
    harness.assert_fully_uploaded()
    harness.assert_resumable()


def test_download_skips_truncated_last_segment_and_reports_missing_segment(harness):
    uploader = ExperimentUploader(str(harness.path))
    for _ in range(3):
        harness.report_result()
        uploader.upload_changes()
    segments = sorted((harness.remote_path / ".journal").iterdir())
    os.truncate(segments[-1], segments[-1].stat().st_size - 5)
    assert read_snapshot(str(harness.download_copy())).state.trials[0].rows == 2
    ExperimentUploader(str(harness.path)).upload_changes()
    assert read_snapshot(str(harness.download_copy())).state.trials[0].rows == 3
    segments[2].unlink()
    with pytest.raises(RunnerError, match="damaged"):
        harness.download_copy()


def test_uploader_avoids_directory_with_unrelated_files(harness):
    harness.remote_path.mkdir(parents=True)
    (harness.remote_path / "notes.txt").write_text("mine")
    assert ExperimentUploader(str(harness.path)).acquire_ownership().startswith(f"{harness.url}_19")
    assert read_directory_files(harness.remote_path) == {"notes.txt": b"mine"}
