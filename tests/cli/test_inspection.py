"""`ls`, `diff` and `clean`, and how terminal tables show and name things."""

import json
import shutil

import pytest

import tunecli
from tests.support.project import Project
from tunecli.store import journal
from tunecli.store.reader import read_snapshot
from tunecli.store.writer import ExperimentWriter

TRAINABLE = """
    import tunecli

    class Model(tunecli.Trainable):
        def step(self):
            if self.iteration % 2 == 0:
                return {}
            return {"score": self.config["model"]["width"] * self.iteration}

        def save_checkpoint(self, directory):
            return {"weights": "w" * 5000}

        def load_checkpoint(self, state):
            pass
"""
SPEC = """
    run: train.py:Model
    config: {model: {width: {grid_search: [3, 1, 4]}}}
    metric: score
    mode: max
    seed: 0
    checkpoint_freq: 2
    scheduler: {type: asha, max_t: 5, grace_period: 2, reduction_factor: 2}
"""


@pytest.fixture(scope="module")
def finished_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("finished"))
    project.write("train.py", TRAINABLE)
    project.write("spec.yaml", SPEC)
    project.run_cli("run", "spec.yaml", "-j", 1)
    return project


@pytest.fixture
def directory(finished_project, project):
    shutil.copytree(finished_project.path, project.path, dirs_exist_ok=True)
    return project.path / "tune_results/spec"


def count_checkpoints(project):
    return [len(list(path.glob("checkpoint_*"))) for path in project.list_trial_directories()]


def test_ls_summarises_each_experiment(project, directory):
    damaged = shutil.copytree(directory, directory.with_name("damaged"))
    (damaged / "experiment.json").write_text("{")
    summary, damaged_summary = project.run_cli_json("ls")["experiments"]
    size = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    expected = {"state": "finished", "counts": {"TERMINATED": 3}, "size_bytes": size}
    assert expected.items() <= summary.items()
    assert summary["best_value"] == 4 * 3  # The last result has no score.
    assert damaged_summary["state"] == "damaged"


def test_diff_compares_trials_and_experiments(project, directory):
    first, second, _ = project.list_trial_directories()
    differences = tunecli.find_differences(first, second)
    assert differences["config"]["model/width"] == {"a": 3, "b": 1}
    assert differences["results"]["score"] == {"a": 9, "b": 1}
    assert differences["source"] == differences["packages"] == {}
    with pytest.raises(tunecli.TuneError, match="two trials or two experiments"):
        tunecli.find_differences(first, directory)

    project.write("train.py", TRAINABLE.replace("5000", "6000"))
    path = project.run_cli_json("run", "spec.yaml", "--set", "seed=1")["experiments"][0]["path"]
    (metadata_path,) = directory.glob("code/*/snapshot.json")
    metadata = json.loads(metadata_path.read_text())
    metadata["environments"][0]["packages"]["click"] = "0.0.1"
    metadata_path.write_text(json.dumps(metadata))
    lines = project.run_cli("diff", directory, path).stdout.splitlines()
    assert ["seed", "0", "1"] in [line.split() for line in lines]
    assert ["click", "0.0.1"] in [line.split()[:2] for line in lines]
    assert [line[0] for line in lines if "weights" in line] == ["-", "+"]


def test_clean_keeps_the_best_checkpoints(project, directory):
    expected_size = tunecli.clean_checkpoints(directory, keep_best=1, dry_run=True)
    assert count_checkpoints(project) == [2, 1, 2]
    elapsed_s = read_snapshot(directory).state.get_elapsed_s()
    output = project.run_cli("clean", "--keep-best", 1).stdout
    assert f"{expected_size / 1024:.1f} KiB" in output
    assert count_checkpoints(project) == [0, 0, 2]
    state = read_snapshot(directory).state
    assert [len(trial.checkpoints) for trial in state.trials] == [0, 0, 2]
    assert state.get_elapsed_s() == elapsed_s
    assert journal.is_finished(directory)


def test_clean_keeps_what_a_live_or_unfinished_run_needs(project, directory):
    writer = ExperimentWriter(directory)
    with pytest.raises(tunecli.TuneError, match="running"):
        tunecli.clean_checkpoints(directory, keep_best=0)
    writer.close()
    assert count_checkpoints(project) == [2, 1, 2]
    journal_path = directory / "journal.jsonl"
    journal_path.write_text(journal_path.read_text().partition('{"event":"Finished","trial":2')[0])
    tunecli.clean_checkpoints(directory, keep_best=1)
    assert count_checkpoints(project) == [2, 0, 2]
    tunecli.clean_checkpoints(directory, keep_best=0)
    assert count_checkpoints(project) == [0, 0, 2]


def test_tables_label_pruned_trials(finished_project):
    for command in ("status", "analyze"):
        lines = finished_project.run_cli(command).stdout.splitlines()
        assert ["00001" in line for line in lines if " PRUNED " in line] == [True]
        assert "PRUNED" not in finished_project.run_cli(command, "--format", "csv").stdout


def test_group_by_accepts_column_titles(finished_project):
    arguments = ("analyze", "--group-by", "width,iter", "--format", "csv")
    header, *rows = finished_project.run_cli(*arguments).stdout.splitlines()
    assert header.startswith("model/width,iterations,")
    assert len(rows) == 3
