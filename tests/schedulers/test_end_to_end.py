"""Schedulers through the real command, with real process_count."""

import json
import re

import pytest

from tests.support.processes import wait_until
from tests.support.project import REPOSITORY_ROOT

TRAINABLES = """
    import os, pathlib, tempfile, threading
    import tunecli

    PROJECT_DIRECTORY = pathlib.Path(__file__).parent

    def block_if_requested(config, step):
        trigger_file = PROJECT_DIRECTORY / f"hang_{config['id']}_{step}"
        if trigger_file.exists():
            trigger_file.unlink()
            threading.Event().wait()

    class Accumulator(tunecli.Trainable):
        def setup(self, config):
            self.total = 0

        def step(self):
            block_if_requested(self.config, self.iteration + 1)
            self.total += self.config["rate"]
            return {"total": self.total, "rate": self.config["rate"]}

        def save_checkpoint(self, directory):
            return {"total": self.total}

        def load_checkpoint(self, saved):
            self.total = saved["total"]

        def reset_config(self, config):
            self.config = config
            return True

    def accumulate(config):
        total = 0
        if checkpoint := tunecli.get_checkpoint():
            total = int(pathlib.Path(checkpoint.path, "total").read_text())
        while True:
            total += config["rate"]
            with tempfile.TemporaryDirectory() as directory:
                pathlib.Path(directory, "total").write_text(str(total))
                saved = tunecli.Checkpoint.from_directory(directory)
                tunecli.report({"total": total, "rate": config["rate"]}, checkpoint=saved)

    def report_constant(config):
        while True:
            yield {"total": config["rate"]}
"""
PROMOTING_ASHA = {"type": "asha", "reduction_factor": 2, "promotion": True}
PBT = {
    "type": "pbt",
    "time_attr": "training_iteration",
    "perturbation_interval": 2,
    "hyperparam_mutations": {"rate": {"randint": [1, 100]}},
    "resample_probability": 0,
    "perturbation_factors": [2, 2],
}


def write_spec(project, run, scheduler, rates, name="spec", **spec_keys):
    project.write("code.py", TRAINABLES)
    config = {"rate": {"grid_search": rates}, "id": {"eval": "spec.config.rate"}}
    spec = {"run": f"code.py:{run}", "config": config, "scheduler": scheduler, "seed": 0}
    spec |= {"metric": "total", "mode": "max", "stop": {"training_iteration": 4}, **spec_keys}
    return project.write(f"{name}.json", json.dumps(spec))


def read_totals(project, name="spec"):
    return [[row["total"] for row in rows] for rows in project.read_results(name)]


def test_asha_stops_function_without_checkpoints(project):
    project.run_cli("run", write_spec(project, "report_constant", "asha", [2, 1, 3]), "-j", 1)
    assert read_totals(project) == [[2] * 4, [1], [3] * 4]
    assert project.read_results()[1][-1]["done"]


def test_pausing_scheduler_is_rejected_without_checkpoints(project):
    spec = write_spec(project, "report_constant", "hyperband", [1])
    project.write("code.py", "def report_constant(config): yield {'total': 1}")
    stderr = project.run_cli("run", spec, status=2).stderr
    assert "checkpoints" in stderr and "asha" in stderr
    assert not project.list_trial_directories()


@pytest.mark.parametrize("run", ["Accumulator", "accumulate"])
def test_promoted_trial_continues_from_checkpoint(project, run):
    project.run_cli("run", write_spec(project, run, PROMOTING_ASHA, [4, 3, 2, 1]), "-j", 1)
    assert read_totals(project) == [[4, 8, 12, 16], [3, 6], [2], [1]]


@pytest.mark.parametrize(
    ("run", "jobs", "synch"), [("Accumulator", 1, False), ("accumulate", 2, True)]
)
def test_pbt_copies_model_and_mutates_config(project, run, jobs, synch):
    spec = write_spec(project, run, PBT | {"synch": synch}, [10, 1], keep_checkpoints_num=1)
    project.run_cli("run", spec, "-j", jobs, "--cpus", jobs)
    assert read_totals(project) == [[10, 20, 30, 40], [1, 2, 40, 60]]
    assert [row["training_iteration"] for row in project.read_results()[1]] == [1, 2, 3, 4]
    assert [row["config"]["rate"] for row in project.read_results()[1]] == [1, 1, 20, 20]


@pytest.mark.parametrize(("run", "process_count"), [("Accumulator", 1), ("accumulate", 2)])
def test_exploit_restarts_trial_only_without_reset_config(project, run, process_count):
    project.write(
        "copying.py",
        """
        from tunecli.schedulers import *

        class CopyFirstTrial(Scheduler):
            def milestone(self, trial):
                return Threshold("training_iteration", 2) if trial.rows < 2 else None

            def decide(self, trial, population):
                if trial.index == 0:
                    return CONTINUE
                saved = population.trials[0].newest_checkpoint.name
                return Decision(Action.CONTINUE, exploit=Exploit(0, saved, {"rate": 5, "id": 1}))
        """,
    )
    spec_keys = {"checkpoint_at_end": True} if run == "Accumulator" else {}
    project.run_cli(
        "run", write_spec(project, run, "copying.py:CopyFirstTrial", [10, 1], **spec_keys), "-j", 1
    )
    assert read_totals(project)[1] == [1, 2, 45, 50]
    assert len({row["pid"] for row in project.read_results()[1]}) == process_count


@pytest.mark.parametrize(
    "scheduler",
    [
        PBT,
        pytest.param(PROMOTING_ASHA, marks=pytest.mark.slow),
        pytest.param({"type": "hyperband", "reduction_factor": 2}, marks=pytest.mark.slow),
    ],
    ids=lambda scheduler: scheduler["type"],
)
def test_scheduler_decisions_survive_sigkill(project, scheduler):
    rates = [5, 7, 3, 6, 9, 1]
    project.run_cli(
        "run", write_spec(project, "Accumulator", scheduler, rates, "baseline"), "-j", 1
    )
    spec = write_spec(project, "Accumulator", scheduler, rates)
    for trigger_file in (project.write("hang_7_2", ""), project.write("hang_9_4", "")):
        runner = project.start("run", spec, "--resume", "-j", 1)
        wait_until(lambda: not trigger_file.exists() or runner.poll() is not None)  # noqa: B023
        runner.kill()
        assert not trigger_file.exists(), runner.communicate()
        runner.communicate()
        wait_until(lambda: not project.list_processes())
    project.run_cli("run", spec, "--resume", "-j", 1)
    assert read_totals(project) == read_totals(project, "baseline")


def test_documented_scheduler_stops_trial(project):
    [code] = re.findall(
        r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/schedulers.md").read_text(), re.S
    )
    project.write("patience.py", code)
    spec = write_spec(
        project, "report_constant", {"type": "patience.py:Patience", "results": 2}, [1]
    )
    [experiment] = project.run_cli_json("run", spec)["experiments"]
    assert read_totals(project) == [[1, 1, 1]]
    assert experiment["best"]["reason"] == "no better for 2 results"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["asha", "pbt"])
def test_scheduler_example_reaches_target_accuracy(project, name):
    [experiment] = project.run_cli_json("run", REPOSITORY_ROOT / f"experiments/{name}/spec.yaml")[
        "experiments"
    ]
    assert experiment["best"]["value"] >= 0.9
