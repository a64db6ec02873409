import json
import shutil
from pathlib import Path

import pytest

from tests.support.project import REPOSITORY_ROOT

COUNTING_TRAINABLE = """
import tunecli
class T(tunecli.Trainable):
    def step(self):
        with open("computed", "a") as file:
            file.write(f"{self.iteration + 1} ")
        return {"score": self.config.get("x", 0), "seed": self.context.get_seed()}
    def save_checkpoint(self, directory):
        return {}
    def load_checkpoint(self, state):
        pass
"""
BASE_SPEC = {
    "run": "t.py:T",
    "stop": {"training_iteration": 2},
    "checkpoint_at_end": True,
    "seed": 3,
}


@pytest.fixture
def run_spec(project):
    project.write("t.py", COUNTING_TRAINABLE)

    def run_spec(*options, name="spec", status=0, **keys):
        project.write(f"{name}.json", json.dumps({**BASE_SPEC, **keys}))
        return project.run_cli("run", f"{name}.json", *options, status=status)

    return run_spec


def read_computed_steps(project):
    return [
        (directory / "computed").read_text().split()
        for directory in project.list_trial_directories()
    ]


def test_resume_with_more_samples_matches_single_run(project, run_spec):
    config = {"x": {"uniform": [0, 1]}, "g": {"grid_search": [1, 2]}}
    run_spec(config=config, num_samples=3)
    project.run_cli("resume", "--set", "num_samples=6")
    run_spec(name="once", config=config, num_samples=6)
    extended = [(rows[0]["config"], rows[0]["seed"]) for rows in project.read_results("spec")]
    once = [(rows[0]["config"], rows[0]["seed"]) for rows in project.read_results("once")]
    assert extended == once and len(once) == 12
    assert read_computed_steps(project) == [["1", "2"]] * 12


def test_resume_runs_only_added_grid_values_variants_and_repeats(project, run_spec):
    run_spec("--resume", config={"x": {"grid_search": [1, 3]}}, variants={"a": {"v": 0}})
    more = {"variants": {"b": {"v": 1}, "a": {"v": 0}}, "repeats": 2}
    run_spec("--resume", config={"x": {"grid_search": [1, 2, 3]}}, **more)
    points = sorted(
        (rows[0]["config"]["x"], rows[0]["config"]["v"]) for rows in project.read_results()
    )
    assert points == [(x, v) for x in (1, 2, 3) for v in (0, 1) for _ in range(2)]
    assert read_computed_steps(project) == [["1", "2"]] * 12


def test_resume_with_higher_limit_continues_unpruned_trials(project, run_spec):
    asha = {"type": "asha", "grace_period": 1, "reduction_factor": 2}
    run_spec(
        "-j", 1, config={"x": {"grid_search": [5, 1]}}, scheduler=asha, metric="score", mode="max"
    )
    project.run_cli("resume", "--set", "stop.training_iteration=4")
    assert read_computed_steps(project) == [["1", "2", "3", "4"], ["1"]]
    assert [row["done"] for row in project.read_results()[0]] == [False, False, False, True]


def test_resume_rejects_config_change_by_key(project, run_spec):
    run_spec(config={"x": 1})
    journal = project.path / "tune_results/spec/journal.jsonl"
    before = journal.read_bytes()
    assert "config.x" in project.run_cli("resume", "--set", "config.x=2", status=2).stderr
    assert "already finished" in project.run_cli("resume").stderr
    assert journal.read_bytes() == before


def test_resume_finds_code_after_directory_moves(project, run_spec):
    run_spec()
    moved = project.path.with_name("renamed [é] project")
    project.path = project.path.rename(moved)
    project.write("t.py", COUNTING_TRAINABLE + "# edited")
    assert "source has changed" in project.run_cli("resume", "--set", "num_samples=2").stderr
    detached_directory = (moved / "tune_results/spec").rename(moved.parent / "detached_directory")
    project.path = moved.parent
    [experiment] = project.run_cli_json("resume", detached_directory, "--set", "num_samples=3")[
        "experiments"
    ]
    assert experiment["counts"] == {"TERMINATED": 3}


def test_resume_repairs_result_files(project, run_spec):
    run_spec(num_samples=2)
    files = [
        project.list_trial_directories()[0] / "result.json",
        project.list_trial_directories()[1] / "progress.csv",
    ]
    before = [path.read_bytes() for path in files]
    files[0].write_bytes(before[0][:20])
    files[1].unlink()
    project.run_cli("resume")
    assert [path.read_bytes() for path in files] == before


def test_run_with_existing_name_creates_dated_directory(project, run_spec):
    run_spec()
    run_spec(config={"x": 2})
    [newest] = project.run_cli_json("status")["experiments"]
    assert Path(newest["path"]).name.startswith("spec_2")
    assert project.read_results()[0][0]["score"] == 0


def test_commands_reject_newer_format_version(project, run_spec):
    run_spec()
    manifest = project.path / "tune_results/spec/experiment.json"
    manifest.write_text(json.dumps({"format_version": 99}))
    for command in ("resume", "status", "analyze"):
        assert "format version 99" in project.run_cli(command, status=2).stderr


def test_commands_open_and_resume_format_1_directory(project):
    shutil.copytree(REPOSITORY_ROOT / "tests/fixtures/format_1", project.path, dirs_exist_ok=True)
    [before] = project.run_cli_json("status", "results/spec")["experiments"]
    assert before["counts"] == {"TERMINATED": 1, "ERROR": 1, "INTERRUPTED": 1, "PENDING": 1}
    best = project.run_cli_json("analyze", "results/spec")["best"]
    assert [checkpoint["iteration"] for checkpoint in best["checkpoints"]] == [2]
    process = project.run_cli("resume", "results/spec", "--retry-errored")
    assert "4 TERMINATED" in process.stdout and "damaged" not in process.stderr
    for x, path in enumerate(sorted(project.path.glob("results/spec/*/result.json")), 1):
        rows = map(json.loads, path.read_text().splitlines())
        assert [row["total"] for row in rows] == [x, 2 * x, 3 * x, 4 * x]


def test_resume_accepts_recorded_spec_that_is_now_invalid(project):
    project.write("t.py", "def train(config): return 1")
    project.write("spec.yaml", "run: t.py:train")
    project.run_cli("run", "spec.yaml")
    path = project.path / "tune_results/spec/experiment.json"
    manifest = json.loads(path.read_text())
    manifest["spec"]["config"] = {"sizes": {"eval": "np.random.randint(5, 6, 1) * 2"}}
    manifest["spec"]["variants"] = {"only": {"sizes[0]": 1}}
    path.write_text(json.dumps(manifest))
    project.run_cli("resume", "--set", "num_samples=2")
    assert project.read_results()[-1][0]["config"] == {"sizes": [5, 5], "sizes[0]": 1}


def test_resume_skips_restart_that_exceeds_time_budget(project):
    project.write("t.py", "def train(config):\n    while True: yield {'time_this_iter_s': 100}")
    project.write("spec.yaml", "run: t.py:train\nstop: {training_iteration: 3}\ntime_budget_s: 99")
    project.run_cli("run", "spec.yaml")
    assert (
        "too little time" in project.run_cli("resume", "--set", "stop.training_iteration=5").stderr
    )
    assert len(project.read_results()[0]) == 3
    project.run_cli("resume", "--set", "time_budget_s=1000")
    assert len(project.read_results()[0]) == 5
