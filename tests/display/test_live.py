import json
import re

import pytest
from rich.cells import cell_len

from tests.support.terminal import run_in_terminal


@pytest.fixture
def wide_spec(project):
    project.write(
        "t.py",
        "def train(config): return {'episode_reward_mean': 1.5, 'timesteps_this_iter': 25000}",
    )
    config = {"colour": {"grid_search": ["[red]", "日本語" * 20, "\x1b[2J"]}}
    config |= {f"parameter_{number}": {"uniform": [0, 1]} for number in range(9)}
    spec = {"run": "t.py:train", "config": config, "num_samples": 10}
    project.write("spec.json", json.dumps({**spec, "metric": "episode_reward_mean", "mode": "max"}))


@pytest.mark.parametrize("columns", [50, 80, 200])
def test_live_table_fits_width_and_escapes_text(project, wide_spec, columns):
    output = run_in_terminal(project, "run", "spec.json", columns=columns)
    assert "\x1b[2J" not in output
    lines = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", output).splitlines()
    rows = [line for line in lines if re.match(r"[ *]\d{5} ", line)]
    assert rows and max(map(cell_len, rows)) <= columns
    assert any(re.match(r"\*00000 +TERMINATED +\[red\] .*1\.5", row) for row in rows)
    assert columns < 80 or any(" 25k " in row for row in rows)
    assert any("more not shown" in line for line in lines)


def test_live_table_respects_no_color_and_ascii_locale(project, wide_spec):
    env = {"NO_COLOR": "1", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    output = run_in_terminal(project, "run", "spec.json", env=env)
    assert output.isascii() and "30 TERMINATED" in output
    assert not re.search(r"\x1b\[(\d+;)*3\dm", output)


def test_table_shows_metric_with_builtin_column_name_as_number(project):
    project.write("t.py", "def train(config): return {'time': float('nan'), 'ts': 12345}")
    project.write("spec.yaml", "run: t.py:train")
    assert re.search(r"TERMINATED.* nan +12345", run_in_terminal(project, "run", "spec.yaml"))
    assert re.search(r"TERMINATED.* nan +12345", project.run_cli("status").stdout)


def test_progress_bar_tolerates_non_numeric_counter(project):
    release_file = project.path / "release"
    project.write(
        "t.py",
        f"""
        import os, time
        def train(config):
            yield {{"steps_total": 1}}
            yield {{"steps_total": "many", "marked": 54321}}
            while not os.path.exists({str(release_file)!r}):
                time.sleep(0.01)
        """,
    )
    project.write("spec.yaml", "run: t.py:train\nstop: {steps_total: 9}")
    output = run_in_terminal(
        project,
        "run",
        "spec.yaml",
        on_output=lambda data: b"54321" in data and release_file.touch(),
    )
    assert "1 TERMINATED" in output
