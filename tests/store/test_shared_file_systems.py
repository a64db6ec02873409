"""File systems without `flock` or `fsync`, imitated by replacing those calls."""

import errno
import fcntl
import os

import pytest

from tunecli.model.errors import RunnerError, TuneError
from tunecli.store import locks, mounts
from tunecli.store.remote.filesystem import check_url
from tunecli.store.writer import ExperimentWriter

SOURCE = """
    import tunecli
    def train(config):
        with tunecli.checkpoint_dir(1) as directory:
            open(f"{directory}/weights", "w").close()
        tunecli.report(score=1)
"""


def make_failing_call_env(project, module, function, error_number):
    source = f"""
        import os, {module}
        def fail(*arguments):
            raise OSError({error_number}, os.strerror({error_number}))
        {module}.{function} = fail
    """
    return {"PYTHONPATH": str(project.write(f"{function}/sitecustomize.py", source).parent)}


def test_run_needs_flock_but_not_fsync_and_readers_need_neither(project):
    project.write("t.py", SOURCE)
    project.write("spec.yaml", "run: t.py:train")
    without_fsync = make_failing_call_env(project, "os", "fsync", errno.EINVAL)
    without_flock = make_failing_call_env(project, "fcntl", "flock", errno.ENOSYS)
    project.run_cli("run", "spec.yaml", env=without_fsync)
    assert "flock" in project.run_cli("run", "spec.yaml", env=without_flock, status=3).stderr
    for command in ("status", "analyze"):
        assert "TERMINATED" in project.run_cli(command, env=without_flock).stdout


def test_writer_rejects_lock_without_effect(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with pytest.raises(RunnerError, match="flock"):
        ExperimentWriter(tmp_path)


def test_writer_excludes_other_hosts_where_locks_are_local(tmp_path, monkeypatch):
    directory = tmp_path / "my results"
    directory.mkdir()
    table = tmp_path / "mounts"
    table.write_text(f"a / ext4 rw 0 0\nb {tmp_path}/my\\040results lustre rw,localflock 0 0\n")
    monkeypatch.setattr(mounts, "_MOUNT_TABLE", table)
    assert mounts.find_local_lock_option(tmp_path) is None
    os.close(locks.lock_journal(directory))  # A runner that crashed on this host.
    ExperimentWriter(directory).close()
    assert not (directory / ".lock_host").exists()
    (directory / ".lock_host").write_text("node7")
    with pytest.raises(RunnerError, match=r"node7.*localflock"):
        ExperimentWriter(directory)


@pytest.mark.parametrize("protocol", ["sftp", "ftp"])
def test_check_url_rejects_protocol_without_exclusive_creation(protocol):
    with pytest.raises(TuneError, match=f"{protocol}://"):
        check_url(f"{protocol}://127.0.0.1/runs")
