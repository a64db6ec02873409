"""Analyses experiments that the real runner wrote."""

from pathlib import Path

import tunecli
from tests.support.analysis_builders import run_analyze, run_analyze_json
from tests.support.project import REPOSITORY_ROOT

EXPERIMENTS = REPOSITORY_ROOT / "experiments"

PEAKED_TRAINABLE = """
    from pathlib import Path

    import tunecli

    class Peaked(tunecli.Trainable):
        def setup(self, config):
            self.steps = 0

        def step(self):
            self.steps += 1
            return {"loss": abs(self.steps - 4)}

        def save_checkpoint(self, directory):
            path = Path(directory, "steps")
            path.write_text(str(self.steps))
            return str(path)

        def load_checkpoint(self, path):
            self.steps = int(Path(path).read_text())
"""


def test_analyze_finds_worst_arrangement_in_observations_example(project):
    spec = EXPERIMENTS / "observations/spec.yaml"
    run_summary = project.run_cli_json("run", spec, "--set", "repeats=4")["experiments"][0]
    report = run_analyze_json(run_summary["path"], "--at", "200", "--group-by", "arrangement")
    assert report["best"]["id"] == run_summary["best"]["id"]
    assert [group["n"] for group in report["groups"]] == [4] * 4
    assert report["groups"][-1]["key"] == {"arrangement": "A"}
    assert report["best_group"]["mean"] > 0.7
    assert any(comparison["significant"] for comparison in report["comparisons"])
    episodes = Path(report["best"]["path"], "episodes.csv").read_text().split()
    assert sum(map(int, episodes[-100:])) / 100 == report["best"]["value"]


def test_best_checkpoint_of_trial_directory_restores(project):
    source_path = project.write("peaked.py", PEAKED_TRAINABLE)
    project.write(
        "spec.yaml",
        """
        run: peaked.py:Peaked
        stop: {training_iteration: 8}
        checkpoint_freq: 2
        checkpoint_score_attr: min-loss
        """,
    )
    project.run_cli("run", "spec.yaml")
    (trial,) = project.list_trial_directories()
    assert "checkpoint_000004 4 0 best" in " ".join(run_analyze(trial).stdout.split())
    checkpoint = tunecli.ExperimentAnalysis(trial.parent).get_best_checkpoint(trial, "loss", "min")
    namespace = {}
    exec(source_path.read_text(), namespace)
    trainable = namespace["Peaked"]({})
    trainable.restore(checkpoint)
    assert (trainable.steps, trainable.iteration) == (4, 4)


def test_analyze_reports_checkpoint_dir_of_zero_based_script(project):
    project.write(
        "spec.yaml",
        r"""
        command: [sh, -c, 'echo epoch 0 1; echo epoch 1 2; touch $0/model', '{checkpoint_dir}']
        metrics_from: 'epoch (?P<training_iteration>\d+) (?P<acc>\d+)'
        metric: acc
        mode: max
        """,
    )
    assert "counts training_iteration from 0" in project.run_cli("run", "spec.yaml").stderr
    [trial] = project.list_trial_directories()
    checkpoint_directory = Path(run_analyze_json(trial.parent)["best"]["checkpoint_dir"])
    assert (checkpoint_directory / "model").exists()
    assert (
        str(checkpoint_directory) in run_analyze(trial).stdout
        and str(checkpoint_directory) in run_analyze(trial.parent).stdout
    )
