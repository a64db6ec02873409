"""Trials get the CPUs, GPUs and other resources that they request, and no more."""

import json
import os

import pytest

from tunecli.executors import machine

#: Each trial waits until `concurrency` trials have started, and reports how many are running.
BARRIER_CODE = """
import os, time, tunecli
def train(config):
    running = os.path.dirname(__file__) + "/running"
    trial_id = tunecli.get_trial_id()
    os.makedirs(running + "/" + trial_id)
    open(f"{running}/../started_{trial_id}", "w").close()
    expected_count = (int(trial_id) // config["concurrency"] + 1) * config["concurrency"]
    while sum(name.startswith("started_") for name in os.listdir(running + "/..")) < expected_count:
        time.sleep(0.005)
    running_count = len(os.listdir(running))
    os.rmdir(running + "/" + trial_id)
    names = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
    return {"running_count": running_count, **{name: os.environ.get(name) for name in names}}
"""


def run_concurrent_trials(project, resources, concurrency, *options, env=None):
    project.write("t.py", BARRIER_CODE)
    spec = {"run": "t.py:train", "resources_per_trial": resources, "num_samples": 2 * concurrency}
    project.write("spec.json", json.dumps({**spec, "config": {"concurrency": concurrency}}))
    project.run_cli("run", "spec.json", *options, env=env)
    rows = [rows[0] for rows in project.read_results()]
    assert max(row["running_count"] for row in rows) <= concurrency
    return rows[:concurrency]


@pytest.mark.parametrize(
    ("gpu", "devices"),
    [(2, ["4,GPU-ab"]), (1, ["4", "GPU-ab"]), (0.4, ["4", "4", "GPU-ab", "GPU-ab"])],
)
def test_gpus_are_assigned_from_inherited_devices(project, gpu, devices):
    env = {"CUDA_VISIBLE_DEVICES": "4,GPU-ab"}
    rows = run_concurrent_trials(project, {"gpu": gpu}, len(devices), "--cpus", 16, env=env)
    assert [row["CUDA_VISIBLE_DEVICES"] for row in rows] == devices


def test_thread_variables_match_cpu_request(project):
    rows = run_concurrent_trials(project, {"cpu": 3}, 2, "--cpus", 7, env={"MKL_NUM_THREADS": "9"})
    assert (rows[0]["OMP_NUM_THREADS"], rows[0]["MKL_NUM_THREADS"]) == ("3", "9")


@pytest.mark.parametrize(
    ("name", "resources"),
    [("memory", {"memory": 10}), ("licence", {"custom_resources": {"licence": 10}})],
)
def test_memory_and_custom_resources_limit_concurrency(project, name, resources):
    assert (
        len(run_concurrent_trials(project, resources, 3, "--cpus", 16, "--resource", f"{name}=35"))
        == 3
    )


def test_count_usable_cpus_respects_quota_and_slurm(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(machine, "_iter_cgroup_directories", lambda root, _: [root])
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    monkeypatch.delenv("SLURM_CPUS_ON_NODE", raising=False)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert machine.count_usable_cpus(str(tmp_path)) == 64
    (tmp_path / "cpu.max").write_text("650000 100000\n")
    assert machine.count_usable_cpus(str(tmp_path)) == 6
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    assert machine.count_usable_cpus(str(tmp_path)) == 3
