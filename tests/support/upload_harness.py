"""Writes an experiment directory as a runner would, for tests of the uploader without a run."""

import os
import tempfile
import time
from pathlib import Path

from tests.support.storage_runs import assert_copy_of, read_directory_files
from tunecli.model import events
from tunecli.model.state import ExperimentState
from tunecli.model.trial import Cause, CheckpointRecord, Point
from tunecli.store import checkpoints
from tunecli.store.manifest import Manifest, write_manifest
from tunecli.store.reader import read_snapshot
from tunecli.store.remote import local_copies
from tunecli.store.writer import ExperimentWriter


class UploadHarness:
    """Simulates a runner under `root` that runs one trial at a time and retains one checkpoint.

    The experiment is in `path`, and its `upload_dir` puts the copy in `remote_path`.
    """

    def __init__(self, root, **spec):
        self._root = root
        self.path = root / "local/run"
        self.remote_path = root / "bucket/run"
        self.url = f"file://{self.remote_path}"
        self.path.mkdir(parents=True)
        spec = {"upload_dir": f"file://{root}/bucket", **spec}
        manifest = Manifest(
            name="run", created=1.0, seed=0, spec=spec, spec_dir=".", spec_dir_relative="."
        )
        write_manifest(self.path, manifest)
        self.state = ExperimentState()
        self._writer = ExperimentWriter(self.path)
        self._writer.recover_state(self.state.apply_event, self.state.trials)
        self.start_trial()

    @property
    def trial(self):
        return self.state.trials[-1]

    @property
    def trial_path(self):
        return self.path / self.trial.directory_name

    def close(self):
        self._writer.close()

    def record_events(self, *batch):
        for event in batch:
            self.state.apply_event(event)
        self._writer.record_events(batch)
        self._writer.flush()

    def start_trial(self):
        index = len(self.state.trials)
        created = events.Created(index, 0, Point(str(index), {}), 0, "t", f"{index}_a=1,b=+")
        self.record_events(created, events.Started(index, 0, 1))

    def report_result(self, checkpoint=None):
        result = {"training_iteration": self.trial.rows + 1, "done": False}
        discarded_names = list(self.trial.checkpoints) if checkpoint else []
        self.record_events(
            events.Reported(self.trial.index, 0, 1, result, checkpoint=checkpoint),
            *(events.Discarded(self.trial.index, 0, name) for name in discarded_names),
        )
        self._writer._sync_thread.wait_for_deletions()

    def write_checkpoint(self):
        """Write a checkpoint of the next iteration without journaling it, and return its record."""
        iteration = self.trial.rows + 1
        partial_path = checkpoints.create_partial_checkpoint(str(self.trial_path))
        for name in ("h=[6,4]", "h=6"):
            Path(partial_path, name).write_text(f"{name} at {iteration}")
        metadata = checkpoints.CheckpointMetadata(iteration=iteration)
        name = checkpoints.commit_checkpoint(partial_path, metadata)
        return CheckpointRecord(name, iteration, iteration)

    def report_checkpoint(self):
        self.report_result(self.write_checkpoint())

    def report_checkpoint_from_node(self):
        """Upload a checkpoint as a node does, and keep only its metadata locally."""
        record = self.write_checkpoint()
        directory = self.trial_path / record.name
        name = local_copies.upload_checkpoint(self.url, self.trial.directory_name, str(directory))
        for file in directory.glob("h=*"):
            file.unlink()
        directory.rename(self.trial_path / name)
        self.report_result(CheckpointRecord(name, record.iteration, record.rows))

    def finish_trial(self):
        """Finish the current trial, and start the next."""
        (self.trial_path / "model").write_text("trained")
        self.record_events(events.Finished(self.trial.index, 0, Cause.DONE, "done"))
        self.start_trial()

    def write_file(self, name, data, mode="wb"):
        """Write a file of the trial, with a modification time that is old enough to upload it."""
        with open(self.trial_path / name, mode) as file:
            file.write(data)
        os.utime(self.trial_path / name, (0, time.time() - 1))

    def download_copy(self):
        """Download the remote copy as a resume on another machine would, and return its path."""
        directory = local_copies.download_experiment(self.url, tempfile.mkdtemp(dir=self._root))
        local_copies.download_missing_checkpoints(directory)
        return Path(directory)

    def assert_resumable(self):
        if not (self.remote_path / "experiment.json").exists():
            return
        directory = self.download_copy()
        journal = (directory / "journal.jsonl").read_bytes()
        assert (self.path / "journal.jsonl").read_bytes().startswith(journal)
        trials = read_snapshot(str(directory)).state.trials
        subdirectory_names = {path.parent.name for path in directory.glob("*/*")}
        assert subdirectory_names <= {trial.directory_name for trial in trials}
        for trial in trials:
            trial_path = directory / trial.directory_name
            checkpoint_names = {path.name for path in trial_path.glob("checkpoint_*")}
            assert checkpoint_names == trial.checkpoints.keys()
            for name in checkpoint_names:
                checkpoints.verify_checkpoint(str(trial_path / name))
            assert not trial.ended or (trial_path / "model").exists()

    def assert_fully_uploaded(self):
        assert_copy_of(self.path, read_directory_files(self.remote_path))
