import csv
import io
import json
import os
import re
import subprocess
from xml.etree import ElementTree

import pytest

from tests.support.processes import wait_until

SCORING = """
import tunecli
def train(config):
    print("hello from", config["x"])
    if config["x"] == "bad":
        raise ValueError("no \\x1b[31mgood")
    lucky = tunecli.get_trial_id() == "00000"
    return {"score": 10 if lucky and config.get("luck") else config["x"], "nan": float("nan")}
def unrelated(config):
    tunecli.get_checkpoint()
"""


@pytest.fixture
def write_spec(project):
    project.write("t.py", SCORING)

    def write_spec_file(*values, **keys):
        fields = {"run": "t.py:train", "metric": "score", "mode": "max", **keys}
        fields["config"] = {"x": {"grid_search": values}, **fields.get("config", {})}
        return project.write(
            "spec.json", json.dumps({key: value for key, value in fields.items() if value})
        )

    return write_spec_file


def test_init_writes_runnable_starter_and_never_overwrites(project):
    project.run_cli("init")
    process = project.run_cli("run", "spec.yaml", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (
        "Best config" in process.stdout and "tunecli analyze tune_results/starter" in process.stdout
    )
    assert "tunecli.runner.loop" in process.stderr and not re.search(
        r"\b(pandas|numpy)\b", process.stderr
    )
    assert "nothing was written" in project.run_cli("init", status=2).stderr


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"run": "tt.py:train"}, "Did you mean 't.py'"),
        ({"run": "t.py:trian"}, "Did you mean 'train'"),
        ({"run": "broken.py:train"}, "No module named 'absent'"),
        ({"run": "A3C"}, "PPO, A2C"),
        ({"run": "os:sep"}, "neither a function nor"),
        ({"run": "os.path:samefile"}, "config alone"),
        ({"resources_per_trial": {"cpu": 9999}}, "needs cpu: 9999"),
        ({"env_vars": {"A": "${NOT_SET_ANYWHERE}"}}, "NOT_SET_ANYWHERE"),
        ({"restore": "nowhere"}, "no checkpoint at"),
        ({"trial_dirname_creator": "{y}"}, "{y}"),
        ({"scheduler": "hyperband"}, "takes no checkpoints"),
        ({"stop": "t.py:absent"}, "has no 'absent'"),
    ],
)
def test_run_reports_one_error_with_spec_location(project, write_spec, keys, cause):
    project.write("broken.py", "import absent")
    stderr = project.run_cli("run", write_spec(1, 2, 3, **keys).name, status=2).stderr
    assert cause in stderr and len(re.findall(r"spec.json:\d+:\d+", stderr)) == 1
    assert "tunecli/" not in stderr and not (project.path / "tune_results").exists()


def test_dry_run_reports_missing_requirements_as_notes(project, write_spec):
    listed = project.run_cli_json(
        "run", write_spec(1, 2, run="no.py:f", resources_per_trial={"gpu": 8}), "--dry-run"
    )
    assert [trial["config"] for trial in listed["experiments"][0]["trials"]] == [{"x": 1}, {"x": 2}]
    assert len(listed["notes"]) == 2 and not (project.path / "tune_results").exists()


def test_run_reports_failure_and_exits_1(project, write_spec):
    process = project.run_cli(
        "run", write_spec(1, "bad", 3), "--junit-xml", "out/junit.xml", status=1
    )
    assert "ValueError: no \\x1b[31mgood" in process.stderr and "\x1b" not in process.stderr
    assert "00001_x=bad/error.txt" in process.stderr and "--retry-errored" in process.stdout
    [suite] = ElementTree.parse(project.path / "out/junit.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("3", "1")
    assert "in train" in suite.find("*/failure").text
    assert "hello from bad" in project.run_cli("logs", 1).stdout
    assert project.run_cli("logs", project.list_trial_directories()[2]).stdout == "hello from 3\n"


def test_fail_fast_starts_no_further_trials(project, write_spec):
    [experiment] = project.run_cli_json(
        "run", write_spec("bad", 2, 3), "-j", 1, "--fail-fast", status=1
    )["experiments"]
    assert experiment["counts"] == {"ERROR": 1, "PENDING": 2}


@pytest.mark.parametrize(
    ("keys", "status"),
    [
        ({"pass_criteria": {"score": 3}}, 0),
        ({"pass_criteria": {"score": 3.5}}, 1),
        ({"pass_criteria": {"nan": 0}}, 1),
        ({"pass_criteria": {"absent": 0}}, 1),
        ({"pass_criteria": {"score": 2}, "metric": None, "mode": None}, 1),
    ],
)
def test_pass_criteria_determine_exit_status(project, write_spec, keys, status):
    process = project.run_cli("run", write_spec(1, 3, **keys), status=status)
    assert ("Missed pass_criteria" in process.stdout) == bool(status)


def test_run_ranks_repeats_by_mean_and_reruns_best(project, write_spec):
    path = write_spec(1, 7, repeats=2, config={"luck": True})
    assert project.run_cli_json("run", path)["experiments"][0]["best"]["config"]["x"] == 7
    assert project.run_cli_json("analyze")["best"]["config"]["x"] == 7
    project.run_cli(
        "run", path, "--from-best", "tune_results/spec", "--set", "repeats=3", "--set", "name=again"
    )
    assert [rows[0]["config"]["x"] for rows in project.read_results("again")] == [7, 7, 7]


def test_csv_and_markdown_escape_user_text(project, write_spec):
    path = write_spec(1, config={"note": {"grid_search": ["=a|b"]}})
    [row] = csv.DictReader(io.StringIO(project.run_cli("run", path, "--format", "csv").stdout))
    assert (row["note"], row["score"], row["status"]) == ("'=a|b", "1", "TERMINATED")
    assert "| =a\\|b |" in project.run_cli("run", path, "--format", "markdown").stdout


def test_smoke_covers_grid_values_and_restores_checkpoint(project):
    project.write(
        "t.py",
        """
        import tunecli
        class T(tunecli.Trainable):
            def step(self): return {}
            def save_checkpoint(self, directory): return {}
            def load_checkpoint(self, state): assert self.config["a"] != "breaks"
        """,
    )
    project.write(
        "spec.yaml",
        """
        run: t.py:T
        config: {a: {grid_search: [1, 2, 3]}, b: {grid_search: [4, 5]}}
        repeats: 50
        pass_criteria: {absent: 1}
        """,
    )
    project.run_cli("run", "spec.yaml", "--smoke")
    assert not (project.path / "tune_results").exists()
    project.run_cli("run", "spec.yaml", "--smoke", "--local-dir", "tune_results")
    assert [[r["iterations_since_restore"] for r in rows] for rows in project.read_results()] == [
        [1, 1]
    ] * 3
    assert {rows[0]["config"]["b"] for rows in project.read_results()} == {4, 5}
    temporary = {"TMPDIR": str(project.path)}
    project.run_cli(
        "run", "spec.yaml", "--smoke", "--set", "config.a=breaks", status=1, env=temporary
    )
    assert list(project.path.glob("tunecli_smoke_*/spec/*/error.txt"))


def test_run_completes_with_closed_pipe(project, write_spec):
    reader, writer = os.pipe()
    os.close(reader)
    runner = project.start("run", write_spec(1, 2), stdout=writer, stderr=writer)
    os.close(writer)
    assert runner.wait() == 0
    assert len(project.read_results()) == 2


def test_status_and_logs_follow_live_run(project):
    project.write(
        "t.py",
        """
        import os, time
        def train(config):
            print("first")
            yield {"x": 1}
            while not os.path.exists("go"):
                time.sleep(0.005)
            print("second")
        """,
    )
    project.write("spec.yaml", "run: t.py:train")
    runner = project.start("run", "spec.yaml", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    wait_until(lambda: list(project.path.glob("*/*/*/result.json")))
    logs = project.start("logs", 0, "--follow")
    status = project.start("status", "--watch")
    assert logs.stdout.readline() == "first\n" and status.stderr.readline() == "1 RUNNING\n"
    (project.list_trial_directories()[0] / "go").touch()
    assert logs.communicate()[0] == "second\n" and "1 TERMINATED" in status.communicate()[0]
    assert runner.wait() == 0


@pytest.mark.parametrize(
    "command", ["", "init", "run", "resume", "status", "logs", "analyze", "validate", "schema"]
)
def test_help_includes_example_and_log_level(command):
    from click.testing import CliRunner

    from tunecli.cli.main import cli

    output = CliRunner().invoke(cli, [*command.split(), "--help"]).output
    assert re.search(r"Examples?:\s+tunecli ", output)
    assert output.count("--log-level") == 1


def test_run_rejects_unwritable_junit_path(project, write_spec):
    process = project.run_cli("run", write_spec(1), "--junit-xml", "t.py/junit.xml", status=2)
    assert "t.py is not a directory" in process.stderr and not project.list_trial_directories()


def test_status_keeps_distinct_suffixes_when_truncating(project, write_spec):
    paths = {"grid_search": [f"/data/a/long/way/down/to/{name}.pt" for name in "ab"]}
    config = {f"a_very_long_name_for_the_{name}": paths for name in ("one", "two")}
    project.run_cli("run", write_spec(1, config=config))
    table = project.run_cli("status", env={"COLUMNS": "70"}).stdout
    assert re.search(r"\w…\w*one +a\w+…\w*two", table)
    assert re.search(r"00001 .*…\S*b\.pt +\S+…\S*a\.pt", table)
