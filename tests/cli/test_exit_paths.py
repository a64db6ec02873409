"""The exit status and the JUnit report after errors, signals and closed standard streams."""

import fcntl
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import termios
from xml.etree import ElementTree

import pytest

from tests.support.processes import wait_until

STALE_REPORT = '<testsuites><testsuite name="stale" errors="0"/></testsuites>'


@pytest.fixture(autouse=True)
def write_files(project):
    code = """
        import time
        def train(config):
            open("started", "w").close()
            while config["endless"]:
                time.sleep(0.01)
            return 1
    """
    project.write("t.py", code)
    project.write("spec.yaml", "run: t.py:train\nconfig: {endless: false}")
    project.write("report.xml", STALE_REPORT)


def read_report_error(project):
    root = ElementTree.parse(project.path / "report.xml").getroot()
    assert sum(int(suite.get("errors")) for suite in root) == 1
    return root.find("*/*/error").text


def has_trial_started(project):
    return any(project.path.glob("tune_results/spec/*/started"))


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ("run spec.yaml --set run=absent.py:train", 2, "absent.py"),
        ("run spec.yaml --unknown-option", 2, "--unknown-option"),
        ("run spec.yaml --smoke --resume", 2, "--smoke"),
        ("resume absent", 2, "absent"),
    ],
)
def test_junit_report_records_error(project, arguments, status, expected):
    project.run_cli(*arguments.split(), "--junit-xml", "report.xml", status=status)
    assert expected in read_report_error(project)


def test_junit_report_is_emptied_by_dry_run(project):
    project.run_cli("run", "spec.yaml", "--dry-run", "--junit-xml=report.xml")
    assert len(ElementTree.parse(project.path / "report.xml").getroot()) == 0


def test_junit_report_records_locked_directory_and_sigkill(project):
    arguments = ["--set", "config.endless=true", "--junit-xml", "report.xml"]
    with project.start("run", "spec.yaml", *arguments) as process:
        wait_until(lambda: has_trial_started(project))
        project.run_cli("resume", "--junit-xml", "second.xml", status=3)
        assert "in use" in (project.path / "second.xml").read_text()
        process.kill()
    assert "killed" in read_report_error(project)


@pytest.mark.parametrize("specs", [[], ["other.yaml"]])
def test_junit_option_never_overwrites_spec(project, specs):
    project.run_cli("run", "--junit-xml", "spec.yaml", *specs, status=2)
    assert (project.path / "spec.yaml").read_text().startswith("run: t.py")


@pytest.mark.parametrize("options", [[], ["-q", "--format", "markdown"]])
def test_run_exits_129_when_terminal_closes(project, options):
    master, slave = pty.openpty()
    process = project.start(
        *("run", "spec.yaml", "--set", "config.endless=true", "--junit-xml=report.xml", *options),
        env={"TERM": "xterm"},
        stdin=slave,
        stdout=slave,
        stderr=slave,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    os.close(slave)
    while not has_trial_started(project):
        if select.select([master], [], [], 0.01)[0]:
            os.read(master, 65536)
    os.close(master)
    assert process.wait() == 128 + signal.SIGHUP
    assert "SIGHUP" in read_report_error(project)


@pytest.mark.parametrize("redirections", [">&-", "2>&-", "<&- >&- 2>&-", "2>/dev/full"])
def test_run_finishes_with_closed_streams(project, redirections):
    process = run_python(project, "-m tunecli run spec.yaml", redirections)
    assert process.returncode == 0 and "Traceback" not in process.stderr
    assert len(project.read_results()[0]) == 1


def test_python_api_finishes_with_closed_streams(project):
    project.write("main.py", "import tunecli\ntunecli.run(lambda config: 1, name='spec')")
    assert run_python(project, "main.py", "<&- >&- 2>&-").returncode == 0
    assert len(project.read_results()[0]) == 1


@pytest.mark.parametrize(
    ("arguments", "status"), [("run absent.yaml", 2), ("run --unknown", 2), ("schema", 141)]
)
def test_exit_status_with_closed_pipe(project, arguments, status):
    reader, writer = os.pipe()
    os.close(reader)
    process = project.start(*arguments.split(), stdout=writer, stderr=writer)
    os.close(writer)
    assert process.wait() == status


def test_output_to_full_disk_exits_3(project):
    process = run_python(project, "-m tunecli run spec.yaml --junit-xml report.xml", ">/dev/full")
    assert "No space" in read_report_error(project)
    assert process.returncode == 3 and "Traceback" not in process.stderr


def run_python(project, arguments, redirections):
    command = ["sh", "-c", f'exec "$0" {arguments} {redirections}', sys.executable]
    return subprocess.run(
        command, cwd=project.path, env=project.env, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize("path", ["tune_results/spec/reports/report.xml", "report.xml"])
def test_junit_report_does_not_recreate_deleted_directory(project, path):
    directory = project.path / "tune_results/spec"
    arguments = ["--set", "config.endless=true", "--junit-xml", path]
    with project.start("run", "spec.yaml", *arguments) as process:
        wait_until(lambda: has_trial_started(project))
        shutil.rmtree(directory.rename(project.path / "deleted"), ignore_errors=True)
        assert process.wait(timeout=60) == 3
    assert not directory.exists()
    if path == "report.xml":
        assert "deleted" in read_report_error(project)


@pytest.mark.parametrize("password", ["made-up-pw", "made-up-pw" * 20])
def test_error_excerpt_omits_url_password(project, password):
    callback = f"{{type: mlflow, tracking_uri: 'postgresql://user:{password}@127.0.0.1/db'}}"
    project.write("spec.yaml", f"run: t.py:train\ncallbacks: [{callback}]")
    process = project.run_cli("run", "spec.yaml", "--junit-xml=report.xml", status=2)
    for text in (process.stdout + process.stderr, read_report_error(project)):
        assert "user:***@127.0.0.1" in text
        assert "made-up" not in text
