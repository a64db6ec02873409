"""`run --from-best`, mostly on a trainable that only a stop rule ends."""

import json

import pytest

CODE = """
    import tunecli

    def report_forever(config):
        while True:
            tunecli.report({"acc": config["x"]})

    def never_stop(trial_id, result):
        return False
"""
FROM_BEST_ARGUMENTS = ("run", "spec.json", "--from-best", "tune_results/spec")


def run_search(project, **keys):
    project.write("code_.py", CODE)
    config = {"x": {"grid_search": [2, 1]}, "depth": None}
    spec = {
        "run": "code_.py:report_forever",
        "config": config,
        "metric": "acc",
        "mode": "max",
        **keys,
    }
    project.write("spec.json", json.dumps(spec))
    project.run_cli("run", "spec.json", "-j", "1")


@pytest.mark.parametrize(
    ("keys", "override", "length"),
    [
        ({"scheduler": "asha"}, "stop={acc: 9}", 100),
        ({"scheduler": {"type": "asha", "max_t": 4}}, "stop.training_iteration=6", 6),
        ({"scheduler": {"type": "asha", "max_t": 4}, "stop": "code_.py:never_stop"}, "seed=1", 4),
        ({"iteration_budget": 7}, "seed=1", 7),
        ({"iteration_budget": 7, "stop": {"acc": 1}}, "stop.acc=9", 7),
        ({"iteration_budget": 3, "stop": {"training_iteration": 5}}, "seed=1", 3),
        (
            {"iteration_budget": 3, "stop": {"training_iteration": 5}},
            "stop.training_iteration=5",
            5,
        ),
    ],
)
def test_from_best_gives_every_repeat_same_length(project, keys, override, length):
    run_search(project, **keys)
    project.run_cli(*FROM_BEST_ARGUMENTS, "--set", "repeats=2", "--set", override)
    ends = [rows[-1] for rows in project.read_results("spec_best")]
    assert [(end["acc"], end["training_iteration"]) for end in ends] == [(2, length)] * 2


def test_from_best_uses_new_name_and_drops_time_budget(project):
    run_search(project, stop={"training_iteration": 2}, time_budget_s=500)
    listed = project.run_cli(*FROM_BEST_ARGUMENTS, "--dry-run").stdout.split()
    assert listed == ["spec_best,", "1", "trial", "id", "x", "depth", "00000", "2", "null"]
    project.run_cli(*FROM_BEST_ARGUMENTS)
    manifest = project.path / "tune_results/spec_best/experiment.json"
    assert "time_budget_s" not in json.loads(manifest.read_text())["spec"]
    project.run_cli("run", "spec.json", "--resume")
    rejected = project.run_cli("run", "spec.json", "--resume", "--set", "config.x=3", status=2)
    assert "tune_results/spec." in rejected.stderr


def test_from_best_reproduces_value_of_pruned_trial(project):
    code = """
        def train(config):
            for loss in config["curve"]:
                yield {"loss": loss}
    """
    project.write("t.py", code)
    spec = {
        "run": "t.py:train",
        "config": {"curve": {"grid_search": [[1, 1, 5, 6, 7], [2, 2, 8, 9, 9]]}},
        "metric": "loss",
        "mode": "min",
        "scheduler": {"type": "asha", "max_t": 4, "grace_period": 2, "reduction_factor": 2},
    }
    project.write("spec.json", json.dumps(spec))
    assert "stopped early at iteration 2" in project.run_cli("run", "spec.json", "-j", "1").stdout
    assert "stopped early, at iteration 2" in project.run_cli("analyze").stdout
    trials = project.run_cli_json("analyze")["trials"]
    assert [(trial["value"], trial["stopped_early"]) for trial in trials] == [(2, True), (6, False)]
    best = project.run_cli_json(*FROM_BEST_ARGUMENTS)["experiments"][0]["best"]
    assert (best["value"], best["iterations"], best["stopped_early"]) == (2, 2, False)


@pytest.mark.slow
def test_from_best_replays_pbt_schedule(project):
    code = """
        import tunecli

        class Model(tunecli.Trainable):
            def setup(self, config):
                self.total = 0
            def step(self):
                self.total += self.config["rate"]
                return {"total": self.total}
            def save_checkpoint(self, directory):
                return {"total": self.total}
            def load_checkpoint(self, state):
                self.total = state["total"]

        def explore(config):
            return config | {"rate": config["rate"] * 10}
    """
    project.write("t.py", code)
    scheduler = {
        "type": "pbt",
        "time_attr": "training_iteration",
        "perturbation_interval": 2,
        "synch": True,
        "custom_explore_fn": "t.py:explore",
    }
    spec = {
        "run": "t.py:Model",
        "config": {"rate": {"grid_search": [1, 2]}},
        "metric": "total",
        "mode": "max",
        "stop": {"training_iteration": 5},
        "scheduler": scheduler,
    }
    project.write("spec.json", json.dumps(spec))
    assert project.run_cli_json("run", "spec.json")["experiments"][0]["best"]["value"] == 244
    project.run_cli(*FROM_BEST_ARGUMENTS, "--set", "repeats=2")
    totals = [[row["total"] for row in rows] for rows in project.read_results("spec_best")]
    assert totals == [[2, 4, 24, 44, 244]] * 2
    fixed = project.run_cli_json(
        *FROM_BEST_ARGUMENTS, "--set", "config.rate=3", "--set", "name=fixed"
    )
    assert fixed["experiments"][0]["best"]["value"] == 15
    spec["run"] = "f.py:train"
    code = """
        import pathlib, tunecli

        def train(config):
            checkpoint = tunecli.get_checkpoint()
            total = int(pathlib.Path(checkpoint.path, "total").read_text()) if checkpoint else 0
            while True:
                total += config["rate"]
                pathlib.Path("state").mkdir(exist_ok=True)
                pathlib.Path("state/total").write_text(str(total))
                checkpoint = tunecli.Checkpoint.from_directory("state")
                tunecli.report({"total": total}, checkpoint=checkpoint)
    """
    project.write("f.py", code)
    project.write("spec.json", json.dumps(spec))
    replayed = project.run_cli_json(*FROM_BEST_ARGUMENTS, "--set", "name=function")
    assert replayed["experiments"][0]["best"]["value"] == 244
