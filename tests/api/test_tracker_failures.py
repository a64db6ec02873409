"""Where MLflow's store is, how failures show in it, and steps that repeat."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tunecli as tune
from tests.support.trackers import list_mlflow_runs, read_mlflow_history, read_tensorboard_scalars
from tunecli.runner.callbacks.mlflow_status import write_run_record
from tunecli.runner.callbacks.tracker import StepSequence

TRAINABLE = """
    import os, signal, tunecli

    def train(config):
        mlflow = tunecli.setup_mlflow(config, config["uri"])
        mlflow.log_text("weights", "model.txt")
        if config["ending"] == "exception":
            raise ValueError
        if config["ending"] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return {"loss": 1}
"""


def open_client(database_path):
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{database_path}")


@pytest.mark.slow
@pytest.mark.parametrize(("uri", "path"), [("null", "mlflow.db"), ("sqlite:///a/b.db", "a/b.db")])
def test_setup_mlflow_uses_single_database_and_marks_failed_trials(project, uri, path):
    del project.env["MLFLOW_TRACKING_URI"]
    project.write("model.py", TRAINABLE)
    project.write(
        "spec.yaml",
        f"""
        run: model.py:train
        max_failures: 0
        resources_per_trial: {{cpu: 0.5}}
        config:
          uri: {uri}
          ending: {{grid_search: [success, exception, kill]}}
        """,
    )
    process = project.start("run", "spec.yaml", "-j", "3")
    _, stderr = process.communicate()
    assert process.returncode == 1, stderr
    assert list(project.path.rglob("*.db")) == [project.path / path]
    runs = list_mlflow_runs(open_client(project.path / path), "spec")
    statuses = {run.data.params["ending"]: run.info.status for run in runs}
    assert statuses == {"success": "FINISHED", "exception": "FAILED", "kill": "FAILED"}
    assert len(list((project.path / "mlruns").rglob("model.txt"))) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("mlruns", "file:///a%20b/mlruns"),
        ("file:./runs", "file:///a%20b/runs"),
        ("sqlite+pysqlite:///../x.db?timeout=9", "sqlite+pysqlite:////x.db?timeout=9"),
        ("sqlite:////x.db", "sqlite:////x.db"),
        ("databricks", "databricks"),
        ("postgresql://host/runs", "postgresql://host/runs"),
    ],
)
def test_resolve_tracking_uri_changes_only_relative_paths(uri, expected):
    from tunecli.runner.callbacks.mlflow_store import resolve_tracking_uri

    assert resolve_tracking_uri(uri, "/a b") == expected


def test_run_record_omits_credentials(tmp_path):
    write_run_record(str(tmp_path), "run-id", "postgresql://user:hunter2@host/runs")
    text = (tmp_path / ".mlflow_run.json").read_text()
    assert "run-id" in text and "hunter2" not in text


@pytest.mark.slow
def test_mlflow_callback_keeps_its_database_on_a_resume_elsewhere(tmp_path, monkeypatch):
    def train(config):
        yield from ({"loss": loss, "timesteps_total": 5} for loss in (3, 2, 1))

    monkeypatch.chdir(tmp_path)
    logger = tune.MLflowLoggerCallback("sqlite:///runs.db")
    path = tune.run(train, name="moved", callbacks=[logger]).experiment_path
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path / "other")
    tune.Tuner.restore(path, num_samples=2).fit()
    assert list(tmp_path.rglob("*.db")) == [tmp_path / "runs.db"]
    client = open_client(tmp_path / "runs.db")
    histories = [
        read_mlflow_history(client, run, "loss") for run in list_mlflow_runs(client, "moved")
    ]
    assert histories == [[(5, 3), (6, 2), (7, 1)]] * 2


def run_with_mlflow(uri):
    tune.run(lambda _: 3, name="logged", callbacks=[tune.MLflowLoggerCallback(uri)])


@pytest.mark.slow
@pytest.mark.parametrize("uri", ["typo://store", "sqlite:///text.db", "mlruns", "http://"])
def test_mlflow_callback_reports_an_unusable_store_as_permanent(uri, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.db").write_text("not a database " * 20)
    run_with_mlflow(uri)
    stderr = capsys.readouterr().err
    assert "will not be retried" in stderr and "tunecli resume" in stderr
    assert "catch up" not in stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "error_code", "is_permanent"),
    [(401, "UNAUTHENTICATED", True), (404, None, True), (503, None, False)],
)
def test_mlflow_callback_classifies_http_errors(
    status, error_code, is_permanent, monkeypatch, capsys
):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            if error_code and self.command != "HEAD":
                self.wfile.write(json.dumps({"error_code": error_code}).encode())

        do_POST = do_HEAD = do_GET

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            run_with_mlflow(f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()
    stderr = capsys.readouterr().err
    assert ("will not be retried" in stderr) == is_permanent
    assert ("is behind" in stderr) != is_permanent


@pytest.mark.slow
def test_tensorboard_steps_increase_when_timesteps_total_repeats():
    def train(config):
        for index, timesteps in enumerate([100, 100, 200, 200, 50]):
            yield {"loss": index, "timesteps_total": timesteps}

    (trial,) = tune.run(train, callbacks=["tensorboard"]).trials
    assert read_tensorboard_scalars(trial.path)["loss"] == [
        (100, 0),
        (101, 1),
        (200, 2),
        (201, 3),
        (202, 4),
    ]


POSITIONS = st.sampled_from([None, 0, -1, 1, 7, 7.5, 100, 1e30, math.nan, math.inf])


@given(st.lists(st.tuples(POSITIONS, st.integers(0, 2))))
def test_step_sequence_increases_and_ignores_results_that_a_restore_discarded(reports):
    def assign_step(sequence, result_count, position):
        result = {"timesteps_total": position}
        trial = SimpleNamespace(
            index=0, rows=result_count, iteration=result_count, last_result=result
        )
        return sequence.assign_step(trial)

    sequence = StepSequence()
    kept = []
    for position, discarded_count in reports:
        del kept[max(0, len(kept) - discarded_count) :]
        kept.append((position, assign_step(sequence, len(kept) + 1, position)))
    steps = [step for _, step in kept]
    assert all(earlier < later for earlier, later in pairwise(steps))
    fresh = StepSequence()
    assert steps == [assign_step(fresh, count, item[0]) for count, item in enumerate(kept, 1)]
