"""Trials run the source as it was when the run started."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.support.project import REPOSITORY_ROOT
from tunecli.executors import source_collector, worker_config
from tunecli.model.plan import TrialSettings
from tunecli.runner.source_versions import store_source
from tunecli.store.source_snapshot import SourceStore
from tunecli.worker.protocol import Job
from tunecli.worker.snapshot_directory import (
    create_snapshot_directory,
    remove_snapshot_directory,
)

#: The first trial edits and deletes the source, and then every trial loads it in every way.
EDITING_TRAINABLE = """
    import importlib, inspect, multiprocessing, os, pathlib, runpy, shutil, subprocess, sys
    ROOT = pathlib.Path(__file__).parent

    def get_output(*command, **options):
        return int(subprocess.check_output(command, cwd=ROOT, **options))

    def train(config):
        for name in ("model.py", "child.py", "child.sh"):
            (ROOT / name).write_text((ROOT / name).read_text().replace("1", "2"))
        shutil.rmtree(ROOT / "plugins", ignore_errors=True)
        model = importlib.import_module("model")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            spawned = pool.apply(model.get_value)
        return {"values": {
            "import_module": model.get_value(),
            "deleted": importlib.import_module("plugins.plugin").VALUE,
            "runpy": runpy.run_path(str(ROOT / "model.py"))["get_value"](),
            "source_lines": int(inspect.getsource(model.get_value).split()[-1]),
            "spawn": spawned,
            "python_script": get_output(sys.executable, "child.py", env={"PYTHONPATH": "."}),
            "shell_script": get_output("sh", "child.sh"),
            "shell_command": int(os.popen(f"{sys.executable} {ROOT}/child.py").read()),
        }}
"""


def create_job(project, directory=".", **fields):
    spec_directory = os.path.normpath(project.path / directory)
    return Job(name="job", spec_dir=spec_directory, log_files=("", ""), **fields)


def collect_source(job):
    collector = source_collector.SourceCollector()
    collector.add_trainable(worker_config.scan_trainable(job, TrialSettings(run="t.py:train")))
    return collector


def list_relative_paths(collector, project):
    return sorted(os.path.relpath(path, project.path) for path in collector.files)


def run_git(project, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *arguments], cwd=project.path, check=True)


@pytest.mark.parametrize("start_method", ["auto", pytest.param("spawn", marks=pytest.mark.slow)])
def test_trial_runs_snapshot_however_it_loads_code(project, tmp_path, start_method):
    project.write("t.py", EDITING_TRAINABLE)
    project.write("model.py", "def get_value(): return 1")
    project.write("plugins/__init__.py", "")
    project.write("plugins/plugin.py", "VALUE = 1")
    project.write("child.py", "import model\nassert __spec__ is None\nprint(1 * model.get_value())")
    project.write("child.sh", 'test -f "$(dirname "$0")/spec.yaml" && echo 1')
    project.write(
        "spec.yaml", f"{{run: 't.py:train', num_samples: 2, start_method: {start_method}}}"
    )
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    project.run_cli("run", "spec.yaml", "-j1", env={"TMPDIR": str(temporary_directory)})
    results = project.read_results()
    assert len(results) == 2
    for [row] in results:
        assert row["values"] == dict.fromkeys(row["values"], 1)
    assert not list(project.path.glob(".*"))
    assert not list(temporary_directory.glob("tunecli*"))


def test_restarted_fork_server_runs_snapshot(project):
    project.write(
        "t.py",
        """
        import os, signal
        def train(config):
            if os.path.getsize(__file__) > 50:
                with open(__file__, "w") as file:
                    file.write("def train(config): return {'value': 2}")
                os.kill(os.getppid(), signal.SIGKILL)
                signal.pause()
            return {"value": 1}
        """,
    )
    project.write("spec.yaml", "run: t.py:train")
    assert project.run_cli_json("run", "spec.yaml") and project.read_results()[0][-1]["value"] == 1


def test_child_interpreter_keeps_user_sitecustomize_and_python_path(project):
    script = project.write("script.py", "raise ValueError('edited')")
    project.write("hooks/sitecustomize.py", "print('customized')")
    source = b"import os, sys\nprint(os.environ['PYTHONPATH'], sys.path[0], sys.argv)\n1 / 0\n"
    directory = create_snapshot_directory({str(script): source})
    environment = {"PYTHONPATH": f"{directory}:hooks"}
    process = subprocess.run(
        [sys.executable, "script.py", "x"],
        cwd=project.path,
        env=environment,
        capture_output=True,
        text=True,
    )
    remove_snapshot_directory(directory)
    assert process.stdout == f"customized\nhooks {project.path} ['script.py', 'x']\n"
    assert f'"{script}", line 3' in process.stderr
    assert "1 / 0" in process.stderr


def test_pth_file_applies_snapshot_after_shell_replaces_python_path(project, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    [site_packages] = tmp_path.glob("venv/lib/*/site-packages")
    shutil.copy(REPOSITORY_ROOT / "tunecli/worker/tunecli_source.pth", site_packages)
    project.write("child.py", "print('{\"value\": 1}')")
    project.write(
        "train.sh",
        f"""
        sed -i s/1/2/ child.py
        PYTHONPATH=. {tmp_path}/venv/bin/python -W error child.py
        """,
    )
    project.write("spec.yaml", "command: sh train.sh")
    project.run_cli("run", "spec.yaml")
    assert project.read_results()[0][0]["value"] == 1
    assert (project.list_trial_directories()[0] / "output.log").read_text() == '{"value": 1}\n'


def test_resume_after_edit_stores_uploads_and_marks_both_versions(project, tmp_path):
    project.write(
        "t.py", "import importlib\ndef train(c): return importlib.import_module('m').LOSS"
    )
    project.write("m.py", "LOSS = {'loss': 1}")
    project.write(
        "spec.yaml",
        f"{{run: 't.py:train', metric: loss, mode: min, upload_dir: 'file://{tmp_path}/up'}}",
    )
    project.run_cli("run", "spec.yaml")
    project.write("m.py", "LOSS = {'loss': 2}")
    assert "m.py" in project.run_cli("resume").stderr
    assert "m.py" in project.run_cli("resume", "--set", "num_samples=2").stderr
    analysis = project.run_cli("analyze")
    trials = project.run_cli_json("analyze")["trials"]
    assert [trial["value"] for trial in trials] == [1, 2]
    for trial in trials:
        assert trial["code_version"] in analysis.stdout
        assert trial["code_version"] in analysis.stderr
        for directory in (project.path / "tune_results/spec", tmp_path / "up/spec"):
            store = SourceStore(str(directory))
            snapshot = store.read_snapshot(trial["code_version"])
            assert store.read_files(snapshot)["m.py"] == b"LOSS = {'loss': %d}" % trial["value"]
            assert snapshot.environments[0].packages["pytest"] == pytest.__version__


def test_store_source_excludes_data_and_secrets_from_archive_and_diff(project, tmp_path):
    private_names = [".env", "data.csv", "config.yaml", "secrets.py", "env.sh", "settings.py"]
    for name in ("t.py", "deleted.py", *private_names):
        project.write(name, "# committed\n")
    project.write(".gitignore", "local.py")
    run_git(project, "init", "-q")
    run_git(project, "add", ".")
    run_git(project, "commit", "-qm", "Initial commit")
    for name in (*private_names, "local.py"):
        project.write(name, "# private\n")
    project.write("settings.py", "TOKEN = 'private-token'\n")
    project.write("t.py", "import local\n")
    project.write("env.py", "# untracked\n")
    (project.path / "deleted.py").unlink()
    job = create_job(project, secrets={"private-token": "TOKEN"})
    snapshot = store_source(str(tmp_path), job, collect_source(job).files)
    assert sorted(SourceStore(str(tmp_path)).read_files(snapshot)) == ["env.py", "t.py"]
    assert snapshot.omitted_files == ("env.sh", "local.py", "secrets.py", "settings.py")
    diff = (tmp_path / "code" / snapshot.code_version / "git.diff").read_text()
    assert "+import local" in diff
    assert "deleted.py" in diff
    assert "private" not in diff
    assert len(snapshot.git_commit) == 40


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("sys.path.insert(0, HERE + '/lib')", []),
        ("sys.path.append('../lib')", ["lib/helper.py"]),
        ("sys.path.append(str(Path(__file__).parents[1] / 'lib'))", ["lib/helper.py"]),
        ("sys.path.append(join(dirname(dirname(__file__)), 'lib'))", ["lib/helper.py"]),
        ("sys.path.insert(0, ROOT)\nimport common", ["common.py"]),
    ],
)
def test_collector_follows_sys_path_additions_only(project, statement, expected):
    for name in ("lib/helper.py", "common.py", "unrelated/other.py"):
        project.write(name, "")
    project.write("sweep/t.py", statement)
    collector = collect_source(create_job(project, "sweep"))
    assert list_relative_paths(collector, project) == [*expected, "sweep/t.py"]


def test_collector_skips_data_and_reports_limits(project, monkeypatch):
    monkeypatch.setattr(source_collector, "MAX_FILE_BYTES", 10)
    monkeypatch.setattr(source_collector, "MAX_DATA_ENTRY_COUNT", 5)
    for index in range(6):
        project.write(f"data/{index}/nested/tool.py", "")
    for name in ("env/pyvenv.cfg", "env/library.py", "old/model.py", "src/deep/model.py"):
        project.write(name, "")
    project.write(".tuneignore", "old")
    project.write("t.py", "import imported")
    project.write("imported.py", "#" * 11)
    project.write("large.py", "#" * 11)
    collector = collect_source(create_job(project))
    assert list_relative_paths(collector, project) == ["imported.py", "src/deep/model.py", "t.py"]
    [note] = collector.notes
    assert "large.py" in note
