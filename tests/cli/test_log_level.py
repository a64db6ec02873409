import re

import pytest

from tests.support.terminal import run_in_terminal

DEBUG_LINE = re.compile(r"^[\d:, -]+ DEBUG tunecli\.[\w.]+: .*trial 00000", re.MULTILINE)


@pytest.fixture(autouse=True)
def write_files(project):
    code = """
        import logging
        logging.basicConfig(level=logging.DEBUG)
        def train(config):
            if config["fails"]:
                raise ValueError("\\x1b[2J")
            return 1
        def stop(trial_id, result):
            return False
    """
    project.write("t.py", code)
    project.write("spec.yaml", "{run: 't.py:train', stop: 't.py:stop', config: {fails: false}}")


@pytest.mark.parametrize(
    ("arguments", "expects_debug"),
    [
        ("run spec.yaml", False),
        ("--log-level debug run spec.yaml", True),
        ("run spec.yaml --log-level DEBUG", True),
        ("--log-level debug run spec.yaml --log-level info", False),
    ],
)
def test_log_level_selects_diagnostics_on_stderr(project, arguments, expects_debug):
    process = project.run_cli(*arguments.split())
    assert bool(DEBUG_LINE.search(process.stderr)) == expects_debug
    assert "DEBUG:tunecli" not in process.stderr  # The format of the user's root handler.
    assert "DEBUG" not in process.stdout


def test_log_level_debug_escapes_control_characters(project):
    options = ("--set", "config.fails=true", "--log-level", "debug")
    stderr = project.run_cli("run", "spec.yaml", *options, status=1).stderr
    assert re.search(r"DEBUG .*\\x1b\[2J", stderr)
    assert "\x1b" not in stderr


def test_log_level_debug_disables_live_table(project):
    output = run_in_terminal(project, "run", "spec.yaml", "--log-level", "debug")
    assert DEBUG_LINE.search(output)
    assert "\x1b" not in output


def test_log_level_rejects_unknown_level(project):
    stderr = project.run_cli("status", "--log-level", "verbose", status=2).stderr
    assert "--log-level" in stderr and "'verbose'" in stderr
