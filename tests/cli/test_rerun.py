"""`tunecli rerun`."""

import os
import pty
import sys
from contextlib import suppress

import pytest

from tests.support.processes import wait_until

TRAINABLE = """
    import os, random
    import tunecli
    from helper import SCALE

    def train(config):
        offset = float(open(os.path.join(os.path.dirname(__file__), "data.txt")).read())
        total = 0
        for step in range(1, 100):
            total += random.random() + 10 * config["x"] * SCALE + offset
            print("step", step)
            tunecli.report({"score": total, "id": tunecli.get_trial_id()})
"""
SPEC = """
    run: train.py:train
    config: {x: {grid_search: [3, 2, 1]}}
    metric: score
    mode: max
    scheduler: {type: asha, max_t: 6, grace_period: 2, reduction_factor: 2}
"""


def list_files(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_rerun_reproduces_a_trial_from_the_stored_source(project):
    project.write("train.py", TRAINABLE)
    project.write("helper.py", "SCALE = 1")
    project.write("data.txt", "0.5")
    project.write("spec.yaml", SPEC)
    project.run_cli("run", "spec.yaml", "-j", 1)
    completed, _, pruned = (results[-1] for results in project.read_results())
    assert (completed["training_iteration"], pruned["training_iteration"]) == (6, 2)
    files = list_files(project.path / "tune_results")

    project.write("helper.py", "SCALE = 100")
    current = project.run_cli_json("rerun", 0, "--current-code")["last_result"]
    assert current["score"] == pytest.approx(completed["score"] + 6 * 30 * 99)
    (project.path / "train.py").unlink()
    stored = project.run_cli_json("rerun", 2)["last_result"]
    for key in ("score", "id", "training_iteration"):
        assert stored[key] == pruned[key]
    assert list_files(project.path / "tune_results") == files
    assert (project.path / "data.txt").exists()


@pytest.mark.parametrize(
    ("spec", "call"),
    [("run: train.py:train", ""), (f"command: {sys.executable} train.py", "train({})")],
    ids=["function", "script"],
)
def test_rerun_attaches_the_terminal_to_the_debugger(project, spec, call):
    source = "def train(config):\n    first = 6\n    breakpoint()\n    second = 7\n    1 / 0\n"
    project.write("train.py", source + call)
    project.write("spec.yaml", spec)
    assert "tunecli rerun 0" in project.run_cli("run", "spec.yaml", status=1).stderr

    parent_fd, child_fd = pty.openpty()
    streams = {"stdin": child_fd, "stdout": child_fd, "stderr": child_fd}
    process = project.start("rerun", 0, "--pdb", env={"TERM": "dumb"}, **streams)
    os.set_blocking(parent_fd, False)
    output = bytearray()

    def has_printed(text, count=1):
        with suppress(BlockingIOError):
            output.extend(os.read(parent_fd, 65536))
        return output.count(text) >= count

    commands = [b"p first * 111", b"c", b"p first * second * 101", b"c"]
    for prompt_count, command in enumerate(commands, 1):
        wait_until(lambda count=prompt_count: has_printed(b"(Pdb)", count), timeout=30)
        os.write(parent_fd, command + b"\n")
    wait_until(lambda: has_printed(b"trial 00000 failed"), timeout=30)
    assert process.wait() == 1
    assert b"666" in output
    assert b"4242" in output
    os.close(parent_fd)
    os.close(child_fd)
