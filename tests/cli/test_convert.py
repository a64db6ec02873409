import pytest

SCRIPT = """
import sys, wandb
wandb.init(config={"x": 0})
assert sys.argv[1:] == [f"--x={wandb.config.x}"]
for epoch in range(3):
    wandb.log({"score": wandb.config.x + epoch / 10})
open(f"model_{wandb.config.x}", "w").close()
"""
SWEEP = """
program: train.py
method: grid
metric: {name: score, goal: maximize, target: 5}
early_terminate: {type: hyperband, min_iter: 2}
parameters:
  x: {values: [2, 1, 5, 6]}
"""


def test_convert_prints_spec_with_same_trials(project):
    project.write("sweep.yaml", SWEEP)
    project.write("spec.yaml", project.run_cli("convert", "sweep.yaml").stdout)
    [sweep] = project.run_cli_json("run", "sweep.yaml", "--dry-run")["experiments"]
    [spec] = project.run_cli_json("run", "spec.yaml", "--dry-run")["experiments"]
    assert len(spec["trials"]) == 4
    assert spec == sweep


@pytest.mark.slow
def test_sweep_file_prunes_and_ends_at_target(project):
    project.write("configs/sweep.yaml", SWEEP)
    project.write("train.py", SCRIPT)
    project.run_cli("run", "configs/sweep.yaml", "-j", 1)
    project.run_cli("run", "configs/sweep.yaml", "--resume")
    assert [len(results) for results in project.read_results("sweep")] == [3, 2, 3]
    assert (project.path / "model_5").exists()
