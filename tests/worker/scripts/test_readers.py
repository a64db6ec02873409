"""`metrics_from` readers, each with its real library."""

import json
import sys

import pytest

from tests.support.project import REPOSITORY_ROOT

MINIMIZE = {"metric": "val_loss", "mode": "min"}
#: Three trials. The best is not the last, so it is paused before it is promoted.
SMALL_GRIDS = {
    "lightning": ["width=16", "lr={grid_search: [0.03, 1e-5, 1e-6]}"],
    "transformers": [
        "per_device_train_batch_size=8",
        "learning_rate={grid_search: [1e-3, 30, 90]}",
    ],
}

WANDB_SCRIPT = """
    import argparse, os, sys, wandb

    def reject_connection(event, arguments):
        if event in ("socket.connect", "socket.getaddrinfo"):
            os._exit(99)

    sys.addaudithook(reject_connection)
    wandb.login()
    run = wandb.init(project="p", config={"lr": 9, "batch": 4}, mode="online")
    wandb.config.update(argparse.Namespace(lr=9, epochs=5))
    open(os.path.join(wandb.run.dir, "model"), "w").close()
    for epoch in range(1, wandb.config.epochs + 1):
        for step in range(4):
            wandb.log({"loss": step, "note": "text"})
        wandb.log({"val_loss": wandb.config.lr / epoch})
        run.log({"val_acc": epoch * wandb.config.batch})
    run.summary["test_loss"] = 7
    run.finish()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "spec"),
    [
        ("python t.py", {"metrics_from": "wandb"}),
        ("python t.py", {"start_method": "spawn"}),
        (["sh", "-c", "python t.py > /dev/null"], {"metrics_from": "wandb"}),
    ],
)
def test_wandb_reader_fills_config_and_reports_evaluations(
    project, run_script, read_column, command, spec
):
    project.write("t.py", WANDB_SCRIPT)
    process = run_script(command, config={"lr": 60}, **MINIMIZE, **spec)
    assert read_column("val_loss") == [60, 30, 20, 15, 12, 12]
    assert read_column("val_acc") == [4, 8, 12, 16, 20, 20]
    assert read_column("training_iteration") == [1, 2, 3, 4, 5, 5]
    assert read_column("test_loss")[-1] == 7
    assert ("read through wandb" in process.stderr) == ("metrics_from" not in spec)
    assert not (project.path / "wandb").exists()


@pytest.mark.slow
def test_tensorboard_reader_stops_running_script(project, run_script, read_column):
    script = """
        import itertools, sys
        from tensorboard.summary import Writer
        writer = Writer(sys.argv[1])
        for epoch in itertools.count(1):
            writer.add_scalar("loss", 5, epoch * 100)
            writer.add_scalar("val/acc", epoch / 10, epoch)
            writer.add_scalar("val/loss", -epoch, epoch)
    """
    project.write("t.py", script)
    run_script("python t.py {trial_dir}", metric="val/acc", mode="max", stop={"val/acc": 0.3})
    assert read_column("val/acc") == [0.1, 0.2, 0.3]
    assert read_column("val/loss") == [-1, -2, -3]


@pytest.mark.slow
def test_tensorboard_reader_follows_file_of_other_writer(project, run_script, read_column):
    script = """
        import time
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
        writer = RecordWriter(open("events.out.tfevents.1", "wb"))
        for step in (1, 2, 3):
            summary = {"value": [{"tag": "val_loss", "simple_value": step}]}
            writer.write(Event(step=step, summary=summary).SerializeToString())
        writer.flush()
        time.sleep(600)
    """
    project.write("t.py", script)
    scheduler = {"type": "asha", "max_t": 2}
    spec = {"metrics_from": "tensorboard", "scheduler": scheduler, "finish_timeout_s": 0.5}
    run_script("python t.py", **spec, **MINIMIZE)
    assert read_column("val_loss") == [1, 2]


@pytest.mark.slow
def test_mlflow_reader_reads_single_and_batched_metrics(project, run_script, read_column):
    script = """
        import sys, mlflow
        mlflow.set_tracking_uri(f"sqlite:///{sys.argv[1]}/mlflow.db")
        for epoch in (1, 2):
            mlflow.log_metric("loss", epoch * 10, step=epoch)
            mlflow.log_metrics({"val_loss": 1 / epoch, "acc": epoch}, step=epoch)
    """
    project.write("t.py", script)
    run_script("python t.py {trial_dir}", metrics_from="mlflow", **MINIMIZE)
    assert read_column("val_loss") == [1, 0.5]
    assert read_column("loss") == [10, 20]


@pytest.mark.slow
def test_hydra_reader_reads_return_value_and_separates_outputs(project, run_script):
    script = """
        import argparse, hydra
        argparse.ArgumentParser._check_help = lambda *_: None  # Hydra 1.3 fails on Python 3.14.

        @hydra.main(version_base=None, config_path=".", config_name="config")
        def main(config):
            open("model", "w").close()
            return config.lr * 2

        main()
    """
    project.write("t.py", script)
    project.write("config.yaml", "{lr: 0, hydra: {run: {dir: runs}, job: {chdir: true}}}")
    config = {"lr": {"grid_search": [1, 2]}}
    run_script("python t.py {overrides}", config=config, metrics_from="hydra", **MINIMIZE)
    assert [rows[0]["val_loss"] for rows in project.read_results()] == [2, 4]
    assert len(list(project.path.glob("runs/*/model"))) == 2


@pytest.mark.slow
def test_keras_reader_ends_fit_at_stop_rule(project, run_script, read_column):
    script = """
        import sys, keras, numpy
        x = numpy.random.rand(8, 2)
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        history = model.fit(x, x[:, :1], epochs=50, validation_split=0.5)
        open(sys.argv[1] + "/losses", "w").write(str(history.history["val_loss"]))
    """
    project.write("t.py", script)
    spec = {"env_vars": {"KERAS_BACKEND": "torch"}, "stop": {"training_iteration": 3}}
    run_script("python t.py {trial_dir}", **spec, **MINIMIZE)
    losses = json.loads((project.list_trial_directories()[0] / "losses").read_text())
    assert read_column("val_loss") == losses
    assert len(losses) == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lightning", "transformers"])
def test_trainer_example_is_paused_and_promoted(project, name):
    options = ["-j1", "--set", "scheduler.max_t=3"]
    for setting in SMALL_GRIDS[name]:
        options += ["--set", f"config.{setting}"]
    project.run_cli("run", REPOSITORY_ROOT / f"experiments/{name}/spec.yaml", *options)
    trials = project.read_results(name)
    for rows in trials:
        assert [row["epoch"] for row in rows] == [row["training_iteration"] for row in rows]
    promoted_rows = max(trials, key=len)
    assert promoted_rows[-1]["training_iteration"] == 3
    assert len({row["pid"] for row in promoted_rows}) > 1
    assert min(map(len, trials)) == 1


@pytest.mark.slow
def test_reader_reads_first_rank_below_torchrun(project, run_script, read_column):
    script = """
        import os
        from torch.utils.tensorboard import SummaryWriter
        writer = SummaryWriter(os.environ["TUNE_TRIAL_DIR"])
        for epoch in (1, 2):
            writer.add_scalar("val_loss", epoch + 10 * int(os.environ["RANK"]), epoch)
    """
    project.write("t.py", script)
    launcher = f"{sys.executable} -m torch.distributed.run --nproc-per-node 2"
    command = launcher + " --master-addr 127.0.0.1 --master-port {port} t.py"
    run_script(command, metrics_from="tensorboard", **MINIMIZE)
    assert read_column("val_loss") == [1, 2]
