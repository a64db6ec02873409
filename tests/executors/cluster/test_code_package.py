"""Which of the user's files reach a node."""

import os
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from tunecli.executors.cluster import code_package
from tunecli.executors.cluster.arguments import NodeInfo
from tunecli.executors.cluster.code_package import (
    CodePackager,
    extract_archive,
    to_node_path,
    to_runner_paths,
)
from tunecli.model.errors import TuneError
from tunecli.model.plan import Script, TrialSettings
from tunecli.worker.protocol import Job


@pytest.fixture
def send_code(project, tmp_path):
    """Archives and extracts, and returns the node's files relative to the project."""
    scratch_directory = str(tmp_path / "scratch")
    project.write("train.py", "def train(config): ...")

    def send_code(run="train.py:train", spec_dir=".", **job):
        spec_dir = os.path.normpath(project.path / spec_dir)
        job = Job(name="job", spec_dir=spec_dir, log_files=("", ""), **job)
        package = packager.build_package(job, TrialSettings(run=run))
        send_code.job = package.get_node_job(NodeInfo(scratch_directory))
        send_code.run = package.get_node_settings(
            NodeInfo(scratch_directory), TrialSettings(run=run)
        ).run
        packager.archives[-1].seek(0)
        extract_archive(packager.archives[-1], scratch_directory)
        return {
            os.path.relpath(os.path.join(directory, name), send_code.node_directory)
            for directory, _, names in os.walk(scratch_directory)
            for name in names
        }

    send_code.node_directory = to_node_path(scratch_directory, str(project.path))
    with closing(CodePackager()) as packager:
        yield send_code


def test_package_excludes_results_environments_and_hidden_directories(project, send_code):
    expected = {"train.py", "data/set [1].csv", ".env", "logs/journal.jsonl", "bin/go"}
    excluded = {".git/HEAD", ".aws/credentials", "env/pyvenv.cfg", "env/x.py", "__pycache__/x.pyc"}
    excluded |= {"out/run/journal.jsonl", "out/run/experiment.json", "out/run/0/result.json"}
    for name in (expected | excluded) - {"train.py"}:
        project.write(name, "")
    (project.path / "bin/go").chmod(0o755)
    os.mkfifo(project.path / "pipe")
    assert send_code() == expected
    assert os.access(f"{send_code.node_directory}/bin/go", os.X_OK)


@pytest.mark.parametrize(
    "text",
    [
        "*.pt\n/data\nnotes/old\ncache",
        "\ufeff# big things\r\n*.pt  \r\n\r\n./data/\r\n/notes/old\r\n**/cache/\r\n",
    ],
)
def test_package_applies_ignore_file_inside_packages(project, send_code, text):
    project.write("train.py", "import net")
    expected = {"net/__init__.py", "net/data/words", "notes/new", "net/notes/old"}
    for name in (*expected, "a.pt", "net/b.pt", "data/x", "notes/old", "cache/x", "net/cache/x"):
        project.write(name, "")
    (project.path / ".tuneignore").write_bytes(text.encode())
    assert send_code() == expected | {"train.py", ".tuneignore"}


@pytest.mark.parametrize(
    ("data", "expected_error"),
    [(b"*\n!keep", ":2: '!' is not"), ("x".encode("utf-16"), "not UTF-8")],
)
def test_package_rejects_invalid_ignore_file(project, send_code, data, expected_error):
    (project.path / ".tuneignore").write_bytes(data)
    with pytest.raises(TuneError, match=expected_error):
        send_code()


def test_package_rejects_oversized_file_by_name(project, send_code):
    os.truncate(project.write("images.tar", ""), code_package.MAX_BYTES + 1)
    with pytest.raises(TuneError, match=r"images\.tar passed it.*\.tuneignore"):
        send_code()


def test_package_follows_links_except_absolute_and_cyclic(project, send_code, tmp_path):
    for name in ("mounted", "sibling"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "module.py").write_text("before")
    (project.path / "mounted").symlink_to(tmp_path / "mounted")
    (project.path / "sibling").symlink_to("../sibling")
    (project.path / "cycle").symlink_to(".")
    assert send_code() == {"train.py", "sibling/module.py"}
    assert os.readlink(f"{send_code.node_directory}/mounted") == str(tmp_path / "mounted")

    changed_ns = (tmp_path / "mounted/module.py").stat().st_ctime_ns
    send_code("mounted/module.py:train")  # A later experiment must not write through the link.
    assert (tmp_path / "mounted/module.py").stat().st_ctime_ns == changed_ns


def test_package_translates_absolute_reference(project, send_code):
    project.write("specs/spec.yaml", "")
    assert "train.py" in send_code(f"{project.path}/train.py:train", "specs")
    assert send_code.run == f"{send_code.node_directory}/train.py:train"


def test_package_includes_script_directory_and_external_modules(project, send_code):
    project.write("specs/spec.yaml", "")
    project.write("src/main.py", "import helper, external")
    for name in ("src/helper.py", "src/table.csv", "library/external.py", "library/unrelated.py"):
        project.write(name, "")
    script = Script((sys.executable, "../src/main.py"))
    files = send_code(script, "specs", env_vars={"PYTHONPATH": str(project.path / "library")})
    expected = {"src/main.py", "src/helper.py", "src/table.csv", "library/external.py"}
    assert files == {"specs/spec.yaml", *expected}
    assert send_code.job.env_vars["PYTHONPATH"].startswith(f"{send_code.node_directory}/library:")


def test_package_includes_working_dir_only_if_nested_with_spec(project, send_code, tmp_path):
    project.write("specs/spec.yaml", "")
    (tmp_path / "data").mkdir()
    assert send_code("os:getcwd", "specs", working_dir=str(tmp_path / "data")) == {
        "specs/spec.yaml"
    }
    assert send_code.job.working_dir == str(tmp_path / "data")
    assert "train.py" in send_code("os:getcwd", "specs", working_dir=str(project.path))
    assert send_code.job.working_dir == send_code.node_directory


def test_package_includes_modules_on_pythonpath_of_env_vars(project, send_code):
    project.write("specs/main.py", "import external")
    for name in ("library/external.py", "library/unrelated.py"):
        project.write(name, "")
    files = send_code(
        "main.py:train", "specs", env_vars={"PYTHONPATH": str(project.path / "library")}
    )
    assert files == {"specs/main.py", "library/external.py"}
    assert f"{send_code.node_directory}/library" in send_code.job.python_path


def test_package_includes_loaded_and_deferred_modules_of_program(project, send_code, monkeypatch):
    main = project.write("src/main.py", "def train(config):\n    import late")
    for name in ("here/notes", "src/late.py", "src/in_a_config.py", "src/unrelated.py"):
        project.write(name, "")
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=str(main)))
    monkeypatch.setitem(sys.modules, "in_a_config", SimpleNamespace())
    files = send_code("os:getcwd", "here", python_path=(str(main.parent),))
    user_files = {name for name in files if name.startswith(("here/", "src/"))}
    assert user_files == {"here/notes", "src/late.py", "src/in_a_config.py"}


def test_to_runner_paths_removes_scratch_directory():
    assert to_runner_paths("/node", "/node/code/a/b, /node/restore/c") == "/a/b, /c"
