"""What TensorBoard and MLflow themselves read back."""

import json
import math
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.request import Request, urlopen

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tunecli as tune
from tests.support.processes import wait_until
from tests.support.trackers import list_mlflow_runs, read_mlflow_history, read_tensorboard_scalars
from tunecli.model import events
from tunecli.model.trial import Point

pytestmark = pytest.mark.slow

#: The second trial hangs after its fifth result, until the file `go` exists.
TRAINABLE = """
    import os, threading, tunecli

    GO = os.path.join(os.path.dirname(__file__), "go")

    class Model(tunecli.Trainable):
        def step(self):
            if self.config["lr"] == 2 and self.iteration == 5 and not os.path.exists(GO):
                threading.Event().wait()
            step = self.iteration + 1
            return {"val": {"loss": self.config["lr"] * step}, "go": os.path.exists(GO), "t": "x"}
        def save_checkpoint(self, directory):
            return {}
        def load_checkpoint(self, state):
            pass
"""


def kill_and_resume(project, callback, has_fifth_result):
    project.write("model.py", TRAINABLE)
    project.write(
        "spec.yaml",
        f"""
        run: model.py:Model
        config: {{lr: {{grid_search: [1, 2]}}, net: {{sizes: [8, 8], bias: true}}}}
        stop: {{training_iteration: 8}}
        checkpoint_freq: 3
        callbacks: [{callback}]
        """,
    )
    process = project.start("run", "spec.yaml", "-j", "1")
    try:
        wait_until(lambda: len(project.list_trial_directories()) == 2 and has_fifth_result())
    finally:
        process.kill()
        process.communicate()
    project.write("go", "")
    assert "failed" not in project.run_cli("resume").stderr


def test_tensorboard_matches_result_json_after_kill(project):
    def has_fifth_result():
        scalars = map(read_tensorboard_scalars, project.list_trial_directories())
        if [len(trial_scalars.get("go", ())) for trial_scalars in scalars] != [8, 5]:
            return False
        (finished,) = project.list_trial_directories()[0].glob("events.out*")
        finished.write_bytes(finished.read_bytes()[:-7])  # A torn record, as after a power cut.
        return True

    kill_and_resume(project, "tensorboard", has_fifth_result)
    first, second = map(read_tensorboard_scalars, project.list_trial_directories())
    assert first["val/loss"] == [(step, step) for step in range(1, 9)]
    assert second["go"] == [(step, step > 3) for step in range(1, 9)]
    assert "t" not in second and "pid" not in second

    command = [sys.executable, "-m", "tensorboard.main", "--logdir", "tune_results/spec"]
    command += ["--host", "127.0.0.1", "--port", "0", "--load_fast", "false"]
    with subprocess.Popen(command, cwd=project.path, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if "http://127.0.0.1" in line)
            url = next(word for word in line.split() if word.startswith("http"))
            query = {"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 9}

            def fetch_session_groups():
                request = Request(
                    f"{url}data/plugin/hparams/session_groups",
                    json.dumps(query).encode(),
                    {"Content-Type": "application/json"},
                )
                found = json.load(urlopen(request))["sessionGroups"]
                values = [value for group in found for value in group["metricValues"]]
                steps = [v["trainingStep"] for v in values if v["name"]["tag"] == "val/loss"]
                return steps == [8, 8] and found  # It answers while it is still loading.

            table = wait_until(fetch_session_groups)
        finally:
            server.kill()
    assert table[1]["hparams"] == {"lr": 2, "net/sizes": "[8, 8]", "net/bias": True}
    assert {m["name"]["tag"]: m["value"] for m in table[1]["metricValues"]}["val/loss"] == 16


@settings(max_examples=40)
@given(st.lists(st.sampled_from(["result", "result", "flush", "crash", 0, 1, 2]), max_size=20))
def test_event_file_matches_results_after_restores_and_crashes(tmp_path_factory, operations):
    directory = tmp_path_factory.mktemp("trial")
    run = SimpleNamespace(
        plan=SimpleNamespace(objectives=()),
        writer=SimpleNamespace(get_trial_directory=lambda _: directory),
    )
    journal = [events.Created(0, 0, Point("p", {}), 0, "t", "t"), events.Started(0, 0, 1)]
    expected = []
    delivered_count = 0
    writer = tune.TBXLoggerCallback().create_consumer(run)
    for number, step in enumerate([*operations, "flush"]):
        if step == "result":
            expected.append((len(expected) + 1, number))
            result = {"training_iteration": len(expected), "x": number}
            journal.append(events.Reported(0, 0, 1, result))
        elif step == "crash":
            writer = tune.TBXLoggerCallback().create_consumer(run)
            delivered_count = 0
        elif step == "flush":
            for event in journal[delivered_count:]:
                writer.state.apply_event(event)
                writer.handle_event(event, 0)
            writer.flush()
            delivered_count = len(journal)
        else:
            del expected[step:]
            journal.append(events.Restored(0, 0, 1, len(expected), {}))
    assert read_tensorboard_scalars(directory).get("x", []) == expected


def test_mlflow_continues_each_run_after_a_kill(project, tmp_path):
    from mlflow import MlflowClient

    uri = f"sqlite:///{tmp_path}/store"
    client = MlflowClient(uri)

    def has_fifth_result():
        runs = list_mlflow_runs(client, "spec")
        return len(runs) == 2 and (len(read_mlflow_history(client, runs[1], "val/loss")) == 5)

    kill_and_resume(project, f"{{type: mlflow, tracking_uri: '{uri}'}}", has_fifth_result)
    runs = list_mlflow_runs(client, "spec")
    assert [run.info.status for run in runs] == ["FINISHED"] * 2
    for lr, run in enumerate(runs, 1):
        assert read_mlflow_history(client, run, "val/loss") == [
            (step, lr * step) for step in range(1, 9)
        ]
        assert run.data.params == {"lr": str(lr), "net/sizes": "[8, 8]", "net/bias": "True"}


def test_mlflow_sanitises_keys_and_recovers_from_outage(tmp_path, monkeypatch, capsys):
    from mlflow import MlflowClient

    def train(config):
        yield {"acc@1": 1, "acc_1": 2, "../up//": 3, "lost": math.nan, "timesteps_this_iter": 9}
        Path("model.txt").write_text("weights")
        raise ValueError

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    store = tmp_path / "down/store"
    store.parent.write_text("a file where the store's directory should be")
    logger = tune.MLflowLoggerCallback(store.as_uri(), tags={"team": 1}, save_artifact=True)
    run_config = tune.RunConfig(name="odd", callbacks=[logger])
    grid = tune.Tuner(train, param_space={"a(b)": "x" * 7000}, run_config=run_config).fit()
    assert grid[0].metrics["acc@1"] == 1
    stderr = capsys.readouterr().err
    assert "mlflow is behind" in stderr and "tunecli resume" in stderr
    store.parent.unlink()
    tune.Tuner.restore("tune_results/odd").fit()
    client = MlflowClient(store.as_uri())
    (run,) = list_mlflow_runs(client, "odd")
    assert (run.info.status, run.data.tags["team"]) == ("FAILED", "1")
    values = [value for key, value in run.data.metrics.items() if "acc" in key or "up" in key]
    assert sorted(values) == [1, 2, 3]
    assert read_mlflow_history(client, run, "acc_1") == [(9, 2)] and math.isnan(
        run.data.metrics["lost"]
    )
    assert run.data.params == {"a_b_": "x" * 6000}
    assert "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT" not in os.environ
    assert "model.txt" in [artifact.path for artifact in client.list_artifacts(run.info.run_id)]


def test_setup_mlflow_logs_from_trainable(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    uri = (tmp_path / "store").as_uri()
    tune.run(lambda c: tune.setup_mlflow(c, uri).log_metric("m", 4), name="own", config={"a": 1})
    (run,) = list_mlflow_runs(MlflowClient(uri), "own")
    assert (run.data.params, run.data.metrics) == ({"a": "1"}, {"m": 4})
    assert run.info.status == "FINISHED"


def test_mlflow_server_outage_does_not_block_run(capsys):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        uri = f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        analysis = tune.run(lambda _: 3, mode="max", callbacks=[tune.MLflowLoggerCallback(uri)])
    assert analysis.best_result["_metric"] == 3
    stderr = capsys.readouterr().err
    assert "mlflow failed" in stderr and "ConnectionError" in stderr
