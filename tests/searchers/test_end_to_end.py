"""Searchers under the real command."""

import re
import subprocess
import sys

import pytest

from tests.support.project import REPOSITORY_ROOT

TRAIN = """
    import tunecli

    class Resumable(tunecli.Trainable):
        def step(self):
            return {"loss": (self.config["x"] - 2) ** 2 + 1 / (self.iteration + 1)}

        def save_checkpoint(self, directory):
            return {}

        def load_checkpoint(self, saved):
            pass

    def train(config):
        for epoch in range(1, 99):
            yield {"loss": (config["x"] - 2) ** 2 + 1 / epoch}
"""
SPEC = """
    run: train.py:{run}
    config: {{x: {{uniform: [-5, 5]}}}}
    stop: {{training_iteration: 12}}
    metric: loss
    mode: min
    seed: 0
"""


@pytest.mark.slow
@pytest.mark.parametrize("run", ["Resumable", "train"])
def test_auto_uses_budget_and_completes_best_trial(project, run):
    project.write("train.py", TRAIN)
    project.write(
        "spec.yaml", SPEC.format(run=run) + "    search_alg: auto\n    iteration_budget: 90"
    )
    [experiment] = project.run_cli_json("run", "spec.yaml", "-j", 2)["experiments"]
    assert experiment["best"]["iterations"] == 12
    assert experiment["best"]["config"]["x"] == pytest.approx(2, abs=0.5)
    result_counts = [len(rows) for rows in project.read_results()]
    assert sum(result_counts) == 90 and len(result_counts) > 10


@pytest.mark.slow
def test_auto_meets_documented_regret_on_lcbench(test_data):
    script = REPOSITORY_ROOT / "benchmarks/search_quality.py"
    options = ["--methods", "auto", "random", "--trainings", "10", "--runs", "24"]
    table = subprocess.check_output([sys.executable, script, "lcbench", *options], text=True)
    auto, random = map(float, re.findall(r"([\d.]+) ±", table))
    assert auto <= 0.09 and random > 0.3


def test_user_searcher_receives_options(project):
    project.write("train.py", TRAIN)
    project.write(
        "searcher.py",
        """
        from tunecli.searchers import AdaptiveSearch

        class Halving(AdaptiveSearch):
            def __init__(self, ratio, **common):
                super().__init__(**common)
                self.ratio = ratio

            def propose(self, cell, sample):
                return self.build_point(cell, sample, lambda *_: self.ratio ** (sample + 1))
        """,
    )
    extra_lines = "    search_alg: {type: searcher.py:Halving, ratio: 0.5}\n    num_samples: 3"
    project.write("spec.yaml", SPEC.format(run="train") + extra_lines)
    project.run_cli("run", "spec.yaml")
    assert [rows[0]["config"]["x"] for rows in project.read_results()] == [0, -2.5, -3.75]
