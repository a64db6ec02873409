"""Directories that the first release wrote. See format_1_archives/README.md."""

import json
import shutil
import subprocess
import sys
import tarfile

import pytest

import tunecli
from tests.support.project import REPOSITORY_ROOT

ARCHIVE_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures/format_1_archives"
JOURNAL_TAGS = {
    *("Opened", "Closed", "Amended", "Created", "Started", "Restored", "Reported", "Saved"),
    *("Decided", "Paused", "Requeued", "Failed", "Finished", "Discarded", "Sealed"),
}
BASE_EXPERIMENTS = [
    *("objects", "registered", "pbt", "pbt_synch", "asha_random", "hyperband_qmc"),
    *("median_genetic", "fifo_gp", "auto", "user_adaptive", "user_searcher"),
]
OPTUNA_EXPERIMENTS = ["tpe", "cmaes", "nsga2", "optuna"]
#: The spec keys that hold bytecode, by experiment.
BY_VALUE_KEYS = {
    "function": ["run"],
    "lambdas": ["run", "config.y.eval", "stop", "trial_name_creator", "scheduler"],
    "classes": ["run", "config.transform", "stop", "scheduler", "search_alg", "callbacks"],
    "registered": ["register_trainable('registered_by_value'"],
}
PYTHON_VERSION = "{}.{}".format(*sys.version_info)


def extract_archive(project, name):
    with tarfile.open(ARCHIVE_DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(project.path, filter="data")


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_events(directory, tag):
    events = read_json_lines(directory / "journal.jsonl")
    return [event for event in events if event["event"] == tag]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def run_python(project, *arguments):
    process = subprocess.run(
        [sys.executable, *arguments],
        cwd=project.path,
        env=project.env,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def assert_finished(directory, trial_count):
    """Every trial has ended, and none lost its checkpoint's state."""
    trials = tunecli.ExperimentAnalysis(directory).trials
    assert [trial.status for trial in trials] == ["TERMINATED"] * trial_count
    for trial in trials:
        assert trial.last_result["step_count"] == trial.last_result["training_iteration"]
    assert not any(event.get("damaged") for event in read_events(directory, "Restored"))


@pytest.fixture
def in_project(project, monkeypatch):
    """Lets this process resume from the project's directory, and forget its module afterwards."""
    monkeypatch.chdir(project.path)
    monkeypatch.syspath_prepend(project.path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    yield
    sys.modules.pop("pinned_components", None)


def resume_and_extend(directory):
    journal = (directory / "journal.jsonl").read_bytes()
    assert not read_events(directory, "Closed")[-1]["finished"]
    tunecli.Tuner.restore(directory, cpus=1, verbose=0).fit()
    assert_finished(directory, trial_count=4)
    tunecli.Tuner.restore(directory, num_samples=5, cpus=1, verbose=0).fit()
    assert_finished(directory, trial_count=5)
    assert (directory / "journal.jsonl").read_bytes().startswith(journal)


def test_archives_cover_every_journal_tag_and_saved_state(project):
    extract_archive(project, "by_reference")
    results = project.path / "results"
    journals = [read_json_lines(path) for path in results.glob("*/journal.jsonl")]
    assert {event["event"] for journal in journals for event in journal} == JOURNAL_TAGS
    for name in ("pbt", "pbt_synch"):
        assert any(e["decision"].get("exploit") for e in read_events(results / name, "Decided"))
    for name in ("auto", "fifo_gp", "median_genetic", *OPTUNA_EXPERIMENTS):
        assert all(event["point"]["memo"] for event in read_events(results / name, "Created"))
    assert (results / "objects/.callbacks/places.pkl").exists()


@pytest.mark.parametrize(
    "archive", ["by_reference", "trackers", "by_value_python312", "by_value_python314"]
)
def test_readers_open_every_experiment(project, archive):
    extract_archive(project, archive)
    directories = sorted((project.path / "results").iterdir())
    best_scores = []
    for directory in directories:
        trials = tunecli.ExperimentAnalysis(directory).trials
        assert len(trials) == len(read_events(directory, "Created"))
        [status] = project.run_cli_json("status", directory)["experiments"]
        assert status["counts"].get("TERMINATED", 0) == sum(
            trial.status == "TERMINATED" for trial in trials
        )
        reported = {e["trial"]: e["result"]["score"] for e in read_events(directory, "Reported")}
        scores = [trial.last_result["score"] for trial in trials if trial.last_result]
        assert scores == [reported[index] for index in sorted(reported)]
        best_scores.append(max(scores))
    report = project.run_cli("analyze", *directories, "--format", "json").stdout
    assert repr(max(best_scores)) in report


@pytest.mark.parametrize("name", BASE_EXPERIMENTS)
def test_restore_resumes_and_extends_pickled_objects(project, in_project, name):
    extract_archive(project, "by_reference")
    resume_and_extend(project.path / "results" / name)
    if name == "objects":
        result_count = len(read_events(project.path / "results/objects", "Reported"))
        assert (project.path / "result_count.txt").read_text() == str(result_count)
        assert (project.path / "ended_trials.txt").read_text().split() == [
            *("00002", "00003", "00004")
        ]


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTUNA_EXPERIMENTS)
def test_restore_resumes_and_extends_optuna_searchers(project, in_project, name):
    extract_archive(project, "by_reference")
    resume_and_extend(project.path / "results" / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tensorboard", "mlflow"])
def test_restore_resumes_and_extends_trackers(project, in_project, name):
    extract_archive(project, "trackers")
    directory = project.path / "results" / name
    resume_and_extend(directory)
    assert not (directory / ".callbacks/behind").exists()
    if name == "tensorboard":
        assert len(list(directory.glob("*/events.out.tfevents*"))) == 5
    else:
        import mlflow

        client = mlflow.MlflowClient(f"sqlite:///{project.path}/mlflow.db")
        runs = client.search_runs([client.get_experiment_by_name("mlflow").experiment_id])
        assert [run.data.tags["team"] for run in runs] == ["a"] * 5


def test_resume_retries_and_extends_amended_run(project):
    extract_archive(project, "by_reference")
    directory = project.path / "results/events"
    project.run_cli("resume", directory, "--retry-errored", "--set", "stop.training_iteration=5")
    assert_finished(directory, trial_count=4)
    trials = tunecli.ExperimentAnalysis(directory).trials
    assert [trial.last_result["score"] for trial in trials] == [5, 5, 10, 10]
    result_count = len(read_events(directory, "Reported"))
    assert (project.path / "result_count.txt").read_text() == str(result_count)


def test_resume_extends_script_run(project):
    extract_archive(project, "by_reference")
    project.run_cli("resume", "results/script", "--set", "num_samples=4")
    trials = tunecli.ExperimentAnalysis(project.path / "results/script").trials
    assert [trial.status for trial in trials] == ["TERMINATED"] * 4
    assert all(trial.last_result["score"] == 3 * trial.config["x"] for trial in trials)


def test_resume_extends_uploaded_copy(project):
    extract_archive(project, "by_reference")
    bucket_url = (project.path / "bucket").as_uri()
    url = f"{bucket_url}/uploaded"
    assert len(tunecli.ExperimentAnalysis(url).trials) == 2
    assert project.run_cli_json("analyze", url)["best"]
    overrides = ["--set", "num_samples=4", "--set", f"upload_dir={bucket_url}"]
    project.run_cli("resume", url, "--local-dir", "downloads", *overrides)
    assert_finished(project.path / "downloads/uploaded", trial_count=4)
    assert [trial.status for trial in tunecli.ExperimentAnalysis(url).trials] == ["TERMINATED"] * 4


def test_resume_omits_libraries_of_other_python(project):
    extract_archive(project, "by_reference")
    library = project.write("lib/python3.12/site-packages/only_for_312.py", "").parent
    path = project.path / "results/user_adaptive/experiment.json"
    manifest = json.loads(path.read_text())
    manifest["python_path"].append(str(library))
    path.write_text(json.dumps(manifest))
    with open(project.path / "pinned_components.py", "a") as file:
        file.write("import importlib.util\nassert not importlib.util.find_spec('only_for_312')\n")
    project.run_cli("resume", path.parent)
    assert_finished(path.parent, trial_count=4)


@pytest.mark.parametrize(
    ("writer_version", "name", "resume_method"),
    [
        ("3.12", "lambdas", "restore"),
        ("3.12", "classes", "resume"),
        ("3.14", "function", "resume"),
        ("3.14", "lambdas", "resume"),
        ("3.14", "classes", "restore"),
        ("3.14", "registered", "restore"),
        pytest.param("3.12", "function", "restore", marks=pytest.mark.slow),
        pytest.param("3.12", "registered", "resume", marks=pytest.mark.slow),
    ],
)
def test_resume_runs_bytecode_only_on_its_python(project, writer_version, name, resume_method):
    extract_archive(project, f"by_value_python{writer_version.replace('.', '')}")
    directory = project.path / "results" / name
    if writer_version != PYTHON_VERSION:
        files = read_files(directory)
        message = project.run_cli("resume", directory, status=2).stderr
        assert all(key in message for key in [*BY_VALUE_KEYS[name], "Tuner.restore"]), message
        assert read_files(directory) == files
        run_python(project, "by_value.py", resume_method, name)
        assert_finished(directory, trial_count=3)
    project.run_cli("resume", directory, "--set", "num_samples=4")
    assert_finished(directory, trial_count=4)
    if name == "classes":
        result_count = len(read_events(directory, "Reported"))
        assert (project.path / "result_count.txt").read_text() == str(result_count)


def test_resume_accepts_reference_for_foreign_trainable(project):
    extract_archive(project, "by_value_python312")
    assert "--set run=" in project.run_cli("resume", "results/function", status=2).stderr
    project.run_cli("resume", "results/function", "--set", "run=pinned_components.py:count_steps")
    assert_finished(project.path / "results/function", trial_count=3)


def test_restore_rejects_foreign_bytecode_whatever_manifest_says(project, in_project):
    """The release overwrote the manifest's version before the bytecode crashed a trial."""
    extract_archive(project, "by_value_python312")
    path = project.path / "results/function/experiment.json"
    manifest = json.loads(path.read_text())
    manifest["versions"]["python"] = sys.version.split()[0]
    path.write_text(json.dumps(manifest))
    with pytest.raises(tunecli.TuneError, match=r"run: .*train_with_imported_names"):
        tunecli.Tuner.restore(path.parent).fit()
    with pytest.raises(tunecli.TuneError, match=r"run: .*train_with_imported_names"):
        tunecli.Tuner.restore(path.parent, lambda config: None).fit()


def test_restore_describes_foreign_config_values(project, in_project):
    extract_archive(project, "by_value_python312")
    results = tunecli.Tuner.restore("results/classes").get_results()
    assert "<lambda>" in repr(results[0].config["transform"])


def test_resume_follows_objects_through_several_pythons(project):
    """Changing the version trailers stands for resuming with yet another Python."""
    extract_archive(project, "by_value_python312")
    directory = project.path / "results/classes"
    interrupted = project.path / "interrupted"
    shutil.copytree(directory, interrupted)
    run_python(project, "by_value.py", "resume", "classes")
    for path in (directory / "objects").glob("*.pkl"):
        trailer = f"python={PYTHON_VERSION}\n".encode()
        path.write_bytes(path.read_bytes().replace(trailer, b"python=3.99\n"))
    # The unfinished trial's config names an object from two versions ago.
    shutil.copytree(directory / "objects", interrupted / "objects", dirs_exist_ok=True)
    shutil.copy(directory / "experiment.json", interrupted)
    shutil.rmtree(directory)
    interrupted.rename(directory)
    assert "Python 3.99" in project.run_cli("resume", directory, status=2).stderr
    run_python(project, "by_value.py", "restore", "classes")
    assert_finished(directory, trial_count=3)


def test_trainable_rejects_checkpoint_with_foreign_bytecode(tmp_path):
    class Model(tunecli.Trainable):
        def step(self):
            return {}

        def save_checkpoint(self, directory):
            return {"function": lambda: 1}

        def load_checkpoint(self, state):
            state["function"]()

    checkpoint = Model().save(tmp_path / "saved")
    [path] = tmp_path.rglob("_dict_checkpoint.pkl")
    Model().restore(checkpoint)
    data = path.read_bytes().replace(f"python={PYTHON_VERSION}".encode(), b"python=3.99")
    # Ray's layout has no checksums, which the edit would invalidate.
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign" / path.name).write_bytes(data)
    with pytest.raises(tunecli.TuneError, match=r"Python 3\.99"):
        Model().restore(tmp_path / "foreign")
