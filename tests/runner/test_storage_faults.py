"""A lost experiment directory, a full disk, read-only checkpoints and damaged files."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import wait_until
from tests.support.project import REPOSITORY_ROOT
from tunecli.analysis.experiment_analysis import ExperimentAnalysis
from tunecli.analysis.records import AnalysisWarning
from tunecli.store.checkpoint_sync import CheckpointSyncThread
from tunecli.store.directory_guard import DirectoryGuard
from tunecli.trainable.failures import mentions_full_disk

GATED_TRAINABLE = """
    import os, time, tunecli
    def train(config):
        tunecli.report(score=1)
        while not os.path.exists(os.environ["GATE"]):
            time.sleep(0.005)
        while True:
            with tunecli.checkpoint_dir() as directory:
                open(f"{directory}/w", "w").close()
            tunecli.report(score=2)
"""


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize("change", ["delete", "move", "replace"])
def test_runner_stops_when_experiment_directory_is_lost(project, tmp_path, change):
    project.write("t.py", GATED_TRAINABLE)
    project.write("spec.yaml", "run: t.py:train\nstop: {training_iteration: 3}\nnum_samples: 2")
    gate = tmp_path / "gate"
    directory = project.path / "tune_results/spec"
    runner = project.start("run", "spec.yaml", "-j", 1, env={"GATE": str(gate)})
    wait_until(lambda: any(path.stat().st_size for path in directory.glob("*/progress.csv")))
    if change == "replace":
        shutil.copytree(directory, tmp_path / "copy")
    if change == "delete":
        shutil.rmtree(directory)
    else:
        directory.rename(tmp_path / "moved")
    if change == "replace":
        (tmp_path / "copy").rename(directory)
    expected_tree = read_tree(directory.parent)
    if change != "move":  # A runner whose trials are silent must notice too.
        gate.touch()
    stderr = runner.communicate()[1]
    assert runner.returncode == 3, stderr
    assert "deleted, moved or replaced" in stderr and "Traceback" not in stderr
    assert read_tree(directory.parent) == expected_tree
    if change == "move":
        gate.touch()
        output = project.run_cli_json("resume", tmp_path / "moved", env={"GATE": str(gate)})
        assert output["experiments"][0]["counts"] == {"TERMINATED": 2}


def test_checkpoint_sync_deletes_nothing_in_replaced_directory(tmp_path):
    (tmp_path / "checkpoint_000001").mkdir()
    with open(tmp_path / "journal.jsonl", "w") as journal:
        sync_thread = CheckpointSyncThread(journal.fileno(), DirectoryGuard(str(tmp_path)))
        (tmp_path / "journal.jsonl").unlink()
        (tmp_path / "journal.jsonl").touch()
        sync_thread.schedule_deletion(str(tmp_path / "checkpoint_000001"))
        sync_thread.close()
    assert (tmp_path / "checkpoint_000001").exists()


def test_remove_tree_deletes_read_only_directories(tmp_path):
    program = """if True:
        import os
        from tunecli.store.file_tree import remove_tree
        if os.geteuid() == 0:  # Permissions do not apply to root.
            os.chown(".", 65534, 65534)
            os.setuid(65534)
        os.makedirs("tree/a/b/c")
        os.mkdir("outside", 0o555)
        os.symlink("../../outside", "tree/a/link")
        for path, mode in (("tree/a/b", 0), ("tree/a", 0o555), ("tree", 0o555)):
            os.chmod(path, mode)
        remove_tree("tree")
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert os.listdir(tmp_path) == ["outside"]
    assert (tmp_path / "outside").stat().st_mode & 0o200 == 0


@pytest.mark.parametrize("entry", ["run: t.py:train", "command: python t.py"])
def test_full_disk_costs_no_failure_and_hides_no_later_one(project, entry):
    project.write(
        "t.py",
        """
        import os
        def train(config):
            with open(os.environ["OUTPUT"], "w") as file:
                file.write("weights")
            raise ValueError("unrelated")
        if __name__ == "__main__":
            train({})
        """,
    )
    project.write("spec.yaml", entry)
    stderr = project.run_cli("run", "spec.yaml", status=3, env={"OUTPUT": "/dev/full"}).stderr
    assert "No space left" in stderr and "tunecli resume" in stderr
    assert not (project.list_trial_directories()[0] / "error.txt").exists()
    project.run_cli("resume", status=1, env={"OUTPUT": os.devnull})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cp: error writing 'w': Disk quota exceeded", True),
        ("RuntimeError: [enforce fail at inline_container.cc:659] . unexpected pos 64 vs 0", True),
        ("OSError: 125000 requested and 1008 written", True),
        ("OSError: [Errno 2] No such file or directory", False),
        ("CUDA out of memory", False),
    ],
)
def test_mentions_full_disk_recognizes_library_errors(text, expected):
    assert mentions_full_disk(text) is expected


@pytest.fixture
def experiment_directory(project):
    shutil.copytree(REPOSITORY_ROOT / "tests/fixtures/format_1", project.path, dirs_exist_ok=True)
    return project.path / "results/spec"


def test_readers_report_damaged_result_record(project, experiment_directory):
    journal = experiment_directory / "journal.jsonl"
    lines = journal.read_text().splitlines(keepends=True)
    index = next(index for index, line in enumerate(lines) if '"Reported"' in line)
    lines[index] = lines[index].replace('"result":', '"result"')
    journal.write_text("".join(lines))
    expected = f"journal.jsonl:{index + 1}: this record is damaged"
    assert expected in project.run_cli("status", experiment_directory).stderr
    for path in (experiment_directory, experiment_directory / "00000_x=1"):
        with pytest.warns(AnalysisWarning, match=expected):
            assert ExperimentAnalysis(str(path)).trials


@pytest.mark.parametrize("name", ["00002_x=3/checkpoint_000002/total", ".mirror.json"])
def test_analysis_reports_damaged_file(experiment_directory, name):
    (experiment_directory / name).write_text("?")
    with pytest.warns(AnalysisWarning, match=f"{os.path.dirname(name) or name}.* is damaged"):
        assert ExperimentAnalysis(str(experiment_directory)).trials
