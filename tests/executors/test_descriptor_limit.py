"""The runner's limit on open files reduces concurrency, and fails no trial."""

import json
import resource

import pytest


def run_with_limits(project, limits, **keys):
    spec = {"run": "t.py:train", "num_samples": 30, "env_vars": {"KEY": "${KEY}"}, **keys}
    project.write("spec.json", json.dumps(spec))
    process = project.start(
        *("run", "spec.json", "-j", 30),
        env={"KEY": "hunter2"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits),
    )
    stdout, stderr = process.communicate()
    assert process.returncode == 0 and "30 TERMINATED" in stdout, stdout + stderr
    return stderr


def test_run_raises_soft_limit(project):
    code = """
        import glob, time
        def train(config):
            open("started", "w").close()
            while len(glob.glob("../*/started")) < 30:
                time.sleep(0.05)
            return 1
    """
    project.write("t.py", code)
    assert "ulimit" not in run_with_limits(project, (64, 1024), trial_timeout_s=100)


@pytest.mark.parametrize("keys", [{}, {"log_to_file": True, "reuse_actors": True}])
def test_run_reduces_concurrency_at_hard_limit(project, keys):
    project.write("t.py", "def train(config): return 1")
    assert "ulimit -n" in run_with_limits(project, (80, 80), **keys)
