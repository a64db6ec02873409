"""Finding this machine's GPUs, and the environment variables that assign them to a trial."""

import ctypes
import glob
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec import Struct

from tunecli.model.errors import TuneError

CUDA_VARIABLE = "CUDA_VISIBLE_DEVICES"
_HIP_VARIABLE = "HIP_VISIBLE_DEVICES"
_ROCR_VARIABLE = "ROCR_VISIBLE_DEVICES"
VISIBILITY_VARIABLES = (CUDA_VARIABLE, _HIP_VARIABLE, _ROCR_VARIABLE)
_AMD_TOPOLOGY_PATTERN = "/sys/class/kfd/kfd/topology/nodes/*/properties"
_AMD_RENDER_NODE_PREFIX = "/dev/dri/renderD"


class GpuPool(Struct, frozen=True):
    """The GPUs that trials may be given."""

    #: Their ids, or None if the machine shows no sign of a GPU.
    devices: list[str] | None = None
    is_amd: bool = False

    def select_indices(self, env_vars: Mapping[str, str]) -> frozenset[int] | None:
        """Return the indices in `devices` that a spec's `env_vars` allow, or None for all.

        Raises:
            TuneError: `env_vars` lists a device that is not in the pool.
        """
        selected = _read_visible_devices(env_vars, self.is_amd)
        if selected is None:
            return None
        devices = self.devices or []
        for device in selected:
            if device not in devices:
                raise TuneError(
                    f"env_vars selects GPU {device}, but the GPUs available to this run are: "
                    f"{', '.join(devices) or 'none'}"
                )
        return frozenset(map(devices.index, selected))

    def build_variables(self, visible_devices: str) -> dict[str, str]:
        """Return the variables with which a process sees only the ids in `visible_devices`."""
        if not self.is_amd:
            return {CUDA_VARIABLE: visible_devices}
        # ROCR filters first, and the other two variables index what remains.
        indices = ",".join(map(str, range(len(_parse_devices(visible_devices)))))
        return {_ROCR_VARIABLE: visible_devices, _HIP_VARIABLE: indices, CUDA_VARIABLE: indices}


def find_gpus(count: int | None = None) -> GpuPool:
    """Return a pool of `count` GPUs, or of all that this process may use if `count` is None.

    Raises:
        TuneError: An inherited variable lists fewer than `count` devices.
    """
    detected = _list_nvidia_devices()
    is_amd = False
    if not detected:
        detected = _list_amd_devices()
        has_amd_variable = _HIP_VARIABLE in os.environ or _ROCR_VARIABLE in os.environ
        # SLURM can set all three variables, so an AMD one alone is evidence only without CUDA's.
        is_amd = bool(detected) or (has_amd_variable and CUDA_VARIABLE not in os.environ)
    inherited = _read_visible_devices(os.environ, is_amd)
    if inherited is not None:
        if count is not None and count > len(inherited):
            names = " and ".join(name for name in VISIBILITY_VARIABLES if name in os.environ)
            raise TuneError(f"--gpus is {count}, but {names} lists only {len(inherited)}")
        return GpuPool(inherited[:count], is_amd)
    if count is not None and count > len(detected):
        return GpuPool([str(index) for index in range(count)], is_amd)
    if not detected:
        return GpuPool()
    return GpuPool(detected[:count], is_amd)


def selects_gpus(env_vars: Mapping[str, str]) -> bool:
    """Return whether `env_vars` sets a variable that selects GPUs."""
    return any(name in env_vars for name in VISIBILITY_VARIABLES)


def get_sharing_variables(gpu_amount: float, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that keep JAX and TensorFlow from reserving all of a shared GPU.

    There are none unless `gpu_amount` is a fraction, or for what `environment` already sets.
    """
    variables: dict[str, str] = {}
    if not 0 < gpu_amount < 1:
        return variables
    if not any(name.startswith(("XLA_PYTHON_CLIENT_", "XLA_CLIENT_")) for name in environment):
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if "TF_FORCE_GPU_ALLOW_GROWTH" not in environment:
        variables["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    return variables


def _read_visible_devices(variables: Mapping[str, str], is_amd: bool) -> list[str] | None:
    """Return the ids that `variables` make visible, or None if they do not restrict them."""
    selection = variables.get(CUDA_VARIABLE)
    if is_amd:
        selection = variables.get(_HIP_VARIABLE, selection)
    if not is_amd or _ROCR_VARIABLE not in variables:
        return None if selection is None else _parse_devices(selection)
    devices = _parse_devices(variables[_ROCR_VARIABLE])
    if selection is None or _parse_devices(selection) == devices:
        return devices
    indices = [int(index) for index in _parse_devices(selection) if index.isdigit()]
    return [devices[index] for index in indices if index < len(devices)]


def _parse_devices(text: str) -> list[str]:
    """Read the list up to the first entry that is not a device, as the drivers do."""
    devices = []
    for device in map(str.strip, text.split(",")):
        if not (device.isdigit() or device.startswith(("GPU-", "MIG-"))):
            break
        devices.append(device)
    return devices


def _list_nvidia_devices() -> list[str]:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # Without a driver, importing the bindings is time lost.
    except OSError:
        return []
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        return list_nvml_devices(pynvml)
    finally:
        pynvml.nvmlShutdown()


def list_nvml_devices(nvml: Any) -> list[str]:
    """Return an id for each accessible card or MIG instance, through the bindings `nvml`."""
    handles = []
    has_mig = False
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            card = nvml.nvmlDeviceGetHandleByIndex(index)
        except nvml.NVMLError:  # A cgroup hides the card. CUDA does not count it either.
            continue
        instances = _list_mig_instances(nvml, card)
        if instances is None:
            handles.append(card)
        else:
            handles += instances
            has_mig = True
    if has_mig:  # A MIG instance has no index.
        return [nvml.nvmlDeviceGetUUID(handle) for handle in handles]
    return [str(index) for index in range(len(handles))]


def _list_mig_instances(nvml: Any, card: object) -> list[object] | None:
    """Return None if `card` is not partitioned."""
    try:
        current_mode, _ = nvml.nvmlDeviceGetMigMode(card)
    except nvml.NVMLError:
        return None
    if current_mode != nvml.NVML_DEVICE_MIG_ENABLE:
        return None
    instances = []
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with suppress(nvml.NVMLError):  # The slot is empty.
            instances.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))
    return instances


def _list_amd_devices() -> list[str]:
    count = 0
    for path in glob.glob(_AMD_TOPOLOGY_PATTERN):
        with suppress(OSError), open(path) as file:  # A cgroup can hide a card's properties.
            words = file.read().split()
            properties = dict(zip(words[::2], words[1::2], strict=False))
            is_gpu = properties.get("simd_count", "0") != "0"  # CPUs are nodes too.
            render_node = _AMD_RENDER_NODE_PREFIX + properties.get("drm_render_minor", "")
            if is_gpu and os.access(render_node, os.R_OK | os.W_OK):
                count += 1
    return [str(index) for index in range(count)]
