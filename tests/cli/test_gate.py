"""Tasks, `--baseline` and `validate --strict`, with the real command."""

import json
from xml.etree import ElementTree

import pytest

TRAINABLE = """
    import os, random, tunecli
    def train(config):
        drop = float(os.environ.get("DROP", 0)) * (config["env"] == "Hard")
        score = {"Easy": 500, "Hard": 300}[config["env"]] + config["x"] + random.gauss(0, 10)
        return {"ret": score - drop, "fold": tunecli.get_context().get_repeat_index()}
"""
SPEC = {
    "run": "t.py:train",
    "env": {"grid_search": ["Easy", "Hard"]},
    "config": {"x": {"uniform": [0, 1]}},
    "seed": 1,
    "repeats": 3,
    "metric": "ret",
    "mode": "max",
}


@pytest.fixture(autouse=True)
def spec_files(project):
    project.write("t.py", TRAINABLE)
    project.write("spec.json", json.dumps(SPEC))


@pytest.mark.slow
def test_run_fails_on_regression_in_one_task(project):
    (first,) = project.run_cli_json("run", "spec.json")["experiments"]
    assert [task["key"] for task in first["tasks"]] == [{"env": "Easy"}, {"env": "Hard"}]
    assert [results[0]["fold"] for results in project.read_results()] == [0, 1, 2] * 2
    options = ("run", "spec.json", "--baseline", "tune_results", "--junit-xml", "gate.xml")
    assert "No regression" in project.run_cli(*options).stdout

    (second,) = project.run_cli_json(*options, status=1, env={"DROP": "15"})["experiments"]
    (regression,) = second["regressions"]
    assert regression["key"]["env"] == "Hard"
    assert regression["baseline"] - regression["value"] == pytest.approx(15)
    (failure,) = ElementTree.parse(project.path / "gate.xml").iter("failure")
    assert "env=Hard" in failure.text
    assert "-15 to -15" in failure.text


@pytest.mark.slow
def test_from_best_keeps_every_task(project):
    project.run_cli("run", "spec.json", "--set", "num_samples=2", "--set", "repeats=1")
    arguments = ("run", "spec.json", "--from-best", "tune_results/spec", "--dry-run")
    trials = project.run_cli_json(*arguments)["experiments"][0]["trials"]
    assert {trial["config"]["env"] for trial in trials} == {"Easy", "Hard"}
    assert len({trial["config"]["x"] for trial in trials}) == 1


@pytest.mark.slow
def test_run_that_began_without_tasks_resumes_without_them(project):
    project.run_cli("run", "spec.json", "--set", "tasks=[]", "--set", "repeats=1")
    manifest_path = project.path / "tune_results/spec/experiment.json"
    manifest = json.loads(manifest_path.read_text())
    del manifest["task_keys"], manifest["spec"]["tasks"]  # As the released version wrote it.
    manifest_path.write_text(json.dumps(manifest))
    project.run_cli("resume", "--set", "num_samples=2")
    extension = ("--set", "num_samples=3", "--set", "repeats=1")
    (summary,) = project.run_cli_json("run", "spec.json", "--resume", *extension)["experiments"]
    assert "tasks" not in summary
    assert len({results[0]["config"]["x"] for results in project.read_results()}) == 6


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("run=t.py:trian", "trian"),
        pytest.param("resources_per_trial.gpu=999", "gpu", marks=pytest.mark.slow),
        pytest.param("scheduler=hyperband", "repeats", marks=pytest.mark.slow),
        pytest.param("local_dir=t.py/results", "t.py", marks=pytest.mark.slow),
        pytest.param("sync_on_checkpoint=true", "no effect", marks=pytest.mark.slow),
    ],
)
def test_validate_strict_rejects_what_a_run_would(project, override, expected):
    process = project.run_cli("validate", "spec.json", "--strict", "--set", override, status=2)
    assert expected in process.stderr


def test_validate_strict_accepts_valid_spec_and_writes_nothing(project):
    report = project.run_cli_json("validate", "spec.json", "--strict", "--set", "repeats=5")
    assert report["experiments"][0]["trial_count"] == 10
    assert not (project.path / "tune_results").exists()
