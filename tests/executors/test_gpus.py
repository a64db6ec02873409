"""Finding GPUs and assigning them. The drivers' interfaces are simulated."""

import json

import pytest

from tunecli.executors import gpus, machine


@pytest.fixture(autouse=True)
def without_real_gpus(monkeypatch, tmp_path):
    for name in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "_list_nvidia_devices", list)
    monkeypatch.setattr(gpus, "_AMD_TOPOLOGY_PATTERN", f"{tmp_path}/node*")
    monkeypatch.setattr(gpus, "_AMD_RENDER_NODE_PREFIX", f"{tmp_path}/render")


class FakeNvml:
    """`cards` has "hidden", a UUID, or a list of MIG slots for each card."""

    NVMLError = LookupError
    NVML_DEVICE_MIG_ENABLE = 1

    def __init__(self, cards):
        self.nvmlDeviceGetCount = cards.__len__
        self.nvmlDeviceGetHandleByIndex = lambda index: self.get_handle(cards, index)
        self.nvmlDeviceGetMigMode = lambda card: (int(isinstance(card, list)), 0)
        self.nvmlDeviceGetMaxMigDeviceCount = len
        self.nvmlDeviceGetMigDeviceHandleByIndex = self.get_handle
        self.nvmlDeviceGetUUID = str

    def get_handle(self, handles, index):
        if handles[index] == "hidden":
            raise LookupError(index)
        return handles[index]


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        (["GPU-a", "hidden", "GPU-c"], ["0", "1"]),
        (["GPU-a", ["MIG-b", "hidden", "MIG-c"], ["hidden"]], ["GPU-a", "MIG-b", "MIG-c"]),
    ],
)
def test_nvml_listing_skips_hidden_cards_and_expands_mig(cards, expected):
    assert gpus.list_nvml_devices(FakeNvml(cards)) == expected


@pytest.mark.parametrize(
    ("inherited", "expected"),
    [
        ({}, ["0", "1"]),
        ({"HIP": "1"}, ["1"]),
        ({"ROCR": "4,6", "HIP": "1"}, ["6"]),
        ({"ROCR": "4,6", "CUDA": "4,6"}, ["4", "6"]),
    ],
)
def test_amd_pool_follows_topology_and_variables(monkeypatch, tmp_path, inherited, expected):
    for index, simd_count in enumerate([0, 440, 440, 440]):
        (tmp_path / f"node{index}").write_text(f"simd_count {simd_count}\ndrm_render_minor {index}")
    for index in range(3):
        (tmp_path / f"render{index}").touch()
    for name, value in inherited.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)
    assert gpus.find_gpus() == gpus.GpuPool(expected, is_amd=True)


def test_memory_limit_follows_slurm_memory_per_cpu(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "3")
    assert machine.get_usable_memory() == 300 << 20


def run_experiments(project, env, experiments, status=0):
    source = """
        import os
        def train(config):
            suffixes = ("_DEVICES", "_GROWTH", "_PREALLOCATE")
            names = [name for name in os.environ if name.endswith(suffixes)]
            return {"variables": {name.partition("_")[0]: os.environ[name] for name in names}}
    """
    project.write("t.py", source)
    specs = {name: {"run": "t.py:train", **keys} for name, keys in experiments.items()}
    project.write("spec.json", json.dumps(specs))
    return project.run_cli("run", "spec.json", "--cpus", 8, env=env, status=status)


def read_variables(project, name):
    return [results[0]["variables"] for results in project.read_results(name)]


def select_devices(devices, gpu=1, **keys):
    env_vars = {"CUDA_VISIBLE_DEVICES": devices}
    return {"env_vars": env_vars, "resources_per_trial": {"gpu": gpu}, **keys}


def test_env_vars_narrow_the_pool_of_each_experiment(project):
    experiments = {
        "first": select_devices("5,7", num_samples=4),
        "shared": select_devices("4", gpu=0.5),
        "unmanaged": select_devices("4,5", gpu=0),
    }
    run_experiments(project, {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, experiments)
    assert {variables["CUDA"] for variables in read_variables(project, "first")} == {"5", "7"}
    assert read_variables(project, "shared") == [{"CUDA": "4", "XLA": "false", "TF": "true"}]
    assert read_variables(project, "unmanaged") == [{"CUDA": "4,5"}]


@pytest.mark.parametrize(
    ("experiment", "expected"), [(select_devices("0"), "GPU 0"), (select_devices("4", 2), "gpu: 1")]
)
def test_run_rejects_selection_that_the_pool_cannot_serve(project, experiment, expected):
    env = {"CUDA_VISIBLE_DEVICES": "4,5"}
    assert expected in run_experiments(project, env, {"spec": experiment}, status=2).stderr


def test_amd_trial_gets_physical_and_relative_ids(project):
    experiment = {"resources_per_trial": {"gpu": 2}}
    run_experiments(project, {"ROCR_VISIBLE_DEVICES": "3,5"}, {"spec": experiment})
    assert read_variables(project, "spec") == [{"ROCR": "3,5", "HIP": "0,1", "CUDA": "0,1"}]
