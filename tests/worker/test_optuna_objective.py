import json
import statistics

import pytest

pytestmark = pytest.mark.slow

OBJECTIVE = """
import os, signal
import optuna

def objective(trial):
    assert isinstance(trial, optuna.Trial)
    x = trial.suggest_float("x", -10, 10)
    if trial.suggest_categorical("kind", ["plain", "deep"]) == "deep":
        trial.suggest_int("depth", 1, 4)
    trial.set_user_attr("drawn_x", x)
    if trial.number == 14 and os.environ.get("INTERRUPT"):
        print("drawn", x, flush=True)
        raise RuntimeError("interrupted")
    for step in range(4):
        trial.report((x - 2) ** 2 + 1 / (step + 1), step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return (x - 2) ** 2

def reporting(trial):
    loss = trial.suggest_int("n", 0, 9) + trial.suggest_float("rate", 0, 1)
    trial.report(loss, 0)
    if loss < 3:
        raise optuna.TrialPruned
    return loss

def rejecting(trial):
    if trial.suggest_int("n", 0, 9) != 3:
        raise optuna.TrialPruned
    return 1.0, 2.0
"""


def test_objective_learns_records_and_resumes(project):
    project.write("o.py", OBJECTIVE)
    spec = "{run: 'o.py:objective', metric: loss, mode: min, seed: 1, num_samples: 30}"
    project.write("spec.yaml", spec)
    project.write("full.yaml", spec)
    project.run_cli("run", "full.yaml", "-j", 1)
    project.run_cli("run", "spec.yaml", "-j", 1, "--set", "num_samples=13")
    resume = ("resume", "tune_results/spec", "-j", 1, "--set", "num_samples=30")
    best = project.run_cli_json(*resume)["experiments"][0]["best"]

    last_results = [results[-1] for results in project.read_results()]
    configs = [result["config"] for result in last_results]
    assert configs == [results[-1]["config"] for results in project.read_results("full")]
    for result, directory in zip(last_results, project.list_trial_directories(), strict=True):
        config = json.loads((directory / "params.json").read_text())
        assert config["x"] == result["drawn_x"]
        assert ("depth" in config) == (config["kind"] == "deep")
    losses = [result["loss"] for result in last_results]
    assert statistics.median(losses[15:]) < 12  # Random search has a median of 25.
    assert best["config"] == configs[losses.index(min(losses))]


def test_objective_is_pruned_by_scheduler_and_retried_with_its_values(project):
    project.write("o.py", OBJECTIVE)
    spec = "{run: 'o.py:objective', metric: loss, mode: min, seed: 1, num_samples: 16, "
    project.write("spec.yaml", spec + "scheduler: {type: asha, max_t: 4}}")
    project.run_cli("run", "spec.yaml", "-j", 1, env={"INTERRUPT": "1"}, status=1)
    project.run_cli("resume", "tune_results/spec", "--retry-errored")
    all_results = project.read_results()
    assert {len(results) for results in all_results} == {1, 5}
    log = (project.list_trial_directories()[14] / "output.log").read_text()
    assert f"drawn {all_results[14][-1]['config']['x']}" in log


def test_objective_takes_config_values_and_may_prune_itself(project):
    project.write("o.py", OBJECTIVE)
    spec = "{run: 'o.py:rejecting', metric: [a, b], mode: min, config: {n: {grid_search: [2, 3]}}}"
    project.write("spec.yaml", spec)
    project.run_cli("run", "spec.yaml")
    [pruned], [complete] = project.read_results()
    assert pruned["optuna_pruned"] is True
    assert (complete["a"], complete["b"]) == (1, 2)
    assert "'gp'" in project.run_cli("run", "spec.yaml", "--set", "search_alg=gp", status=2).stderr


def test_self_pruned_trial_is_not_best_and_add_takes_drawn_parameters(project):
    project.write("o.py", OBJECTIVE)
    spec = "{run: 'o.py:reporting', metric: loss, mode: min, config: {n: {grid_search: [2, 3]}}}"
    project.write("spec.yaml", spec)
    assert project.run_cli_json("run", "spec.yaml")["experiments"][0]["best"]["config"]["n"] == 3
    assert "PRUNED" in project.run_cli("analyze", "tune_results/spec").stdout

    add = ("add", "tune_results/spec", "--config")
    assert "'rates'" in project.run_cli(*add, "{rates: 0.25}", status=2).stderr
    project.run_cli(*add, "{n: 3, rate: 0.25}")
    project.run_cli("resume", "tune_results/spec")
    assert project.read_results()[2][-1]["loss"] == 3.25
