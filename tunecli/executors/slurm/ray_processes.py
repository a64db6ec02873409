"""The programs that own Ray's processes: the head on the runner's machine, and a job's node.

    python -m tunecli.executors.slurm.ray_processes head JOB_NAME IP_ADDRESS
    python -m tunecli.executors.slurm.ray_processes node HEAD_ADDRESS

Both get the cluster's token from RAY_AUTH_TOKEN, and keep Ray's files in a private directory.
"""

import json
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tunecli.executors.cluster import ray_internals
from tunecli.executors.cluster.connection import KILL_CHILDREN_VARIABLE
from tunecli.executors.machine import get_usable_memory
from tunecli.executors.slurm.commands import SlurmClient, SlurmError
from tunecli.store.file_tree import remove_tree
from tunecli.store.slurm_jobs import write_slurm_jobs
from tunecli.worker import processes

#: Precedes the job's id in the name of its node.
NODE_NAME_PREFIX = "job"
_OBJECT_STORE_BYTES = 256 << 20
#: Ray puts Unix sockets, whose paths have at most 107 bytes, about 85 bytes below this one.
_MAX_TEMPORARY_PATH_LENGTH = 12
_HEAD_CHECK_INTERVAL_S = 2.0
_HEAD_TIMEOUT_S = 60.0
_CANCEL_ATTEMPTS = 60
_CANCEL_RETRY_DELAY_S = 5.0
_EXIT_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_SYSTEM_CONFIG = {
    # Ray's monitor measures the whole machine, which other users share. SLURM limits each job.
    "memory_monitor_refresh_ms": 0,
    # Otherwise each node would start one unused Ray worker for each CPU.
    "prestart_worker_first_driver": False,
    "enable_worker_prestart": False,
    "enable_metrics_collection": False,
}


def find_local_address(host: str) -> str:
    """Return the address of the interface that leads to `host`. No packet is sent to `host`."""
    family, _, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as connection:
        connection.connect(address)
        return str(connection.getsockname()[0])


def run_head(job_name: str, ip_address: str) -> None:
    """Run the head until standard input closes, and then cancel the jobs named `job_name`.

    The input closes however the runner ends. Its lines are the JSON paths of the experiment
    directories in which the jobs are published. The head's address is printed once it is ready.
    """
    address_stream = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    experiment_directories = []
    try:
        with _supervise_ray_processes() as directory:
            node = ray_internals.start_node(
                None,
                node_ip_address=ip_address or None,
                node_name="head",
                num_cpus=0,
                num_gpus=0,
                object_store_memory=_OBJECT_STORE_BYTES,
                temp_dir=directory,
                _system_config=_SYSTEM_CONFIG,
            )
            with address_stream:
                print(node.gcs_address, file=address_stream)
            for line in sys.stdin:
                experiment_directories.append(json.loads(line))
    finally:
        _cancel_jobs(SlurmClient({}, job_name))
        for experiment_directory in experiment_directories:
            with suppress(OSError):
                write_slurm_jobs(experiment_directory, [])


def run_node(head_address: str) -> None:
    """Offer this job's resources to the head at `head_address`, for as long as that exists."""
    host, _, port = head_address.rpartition(":")
    host = host.strip("[]")
    try:
        _connect_to_head(host, int(port))
    except OSError as error:
        sys.exit(f"cannot connect to the runner at {head_address}: {error}")
    cpu_count = int(os.environ.get("SLURM_CPUS_ON_NODE") or os.environ["SLURM_CPUS_PER_TASK"])
    with _supervise_ray_processes() as directory:
        node = ray_internals.start_node(
            head_address,
            node_ip_address=find_local_address(host),
            node_name=NODE_NAME_PREFIX + os.environ["SLURM_JOB_ID"],
            num_cpus=cpu_count,
            num_gpus=_count_allocated_gpus(),
            memory=get_usable_memory(),
            object_store_memory=_OBJECT_STORE_BYTES,
            temp_dir=directory,
        )
        contact_time = time.monotonic()
        while not node.dead_processes() and time.monotonic() < contact_time + _HEAD_TIMEOUT_S:
            time.sleep(_HEAD_CHECK_INTERVAL_S)
            try:
                _connect_to_head(host, int(port))
                contact_time = time.monotonic()
            except ConnectionRefusedError:
                break
            except OSError:
                continue
    sys.exit(f"the runner at {head_address} or this job's Ray node has exited")


@contextmanager
def _supervise_ray_processes() -> Iterator[str]:
    """Yield a private path for Ray. On exit or a signal, kill all descendants and delete it."""
    processes.become_subreaper()
    os.environ[KILL_CHILDREN_VARIABLE] = "0"
    parent_directory = tempfile.gettempdir()
    if len(parent_directory) > _MAX_TEMPORARY_PATH_LENGTH:
        parent_directory = "/tmp"
    ray_directory = tempfile.mkdtemp(prefix="tunecli", dir=parent_directory)
    # The actor's own cleanup process is killed below, so its files must be in a known directory.
    os.environ["TMPDIR"] = trial_directory = tempfile.mkdtemp(prefix="tunecli_job_")
    for signal_number in _EXIT_SIGNALS:
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    try:
        yield os.path.join(ray_directory, "ray")  # Ray makes its own directory world-writable.
    finally:
        for signal_number in _EXIT_SIGNALS:
            signal.signal(signal_number, signal.SIG_IGN)
        # Parents die first, so the runner sees a lost node, and never a trial that SLURM ended.
        processes.kill_children()
        remove_tree(ray_directory)
        remove_tree(trial_directory)


def _connect_to_head(host: str, port: int) -> None:
    socket.create_connection((host, port), _HEAD_TIMEOUT_S / 4).close()


def _count_allocated_gpus() -> int:
    """SLURM may not hide a machine's other GPUs, so only its variables are trusted."""
    if os.environ.get("SLURM_GPUS_ON_NODE"):
        return int(os.environ["SLURM_GPUS_ON_NODE"])
    return len([device for device in os.environ.get("SLURM_JOB_GPUS", "").split(",") if device])


def _cancel_jobs(client: SlurmClient) -> None:
    for _ in range(_CANCEL_ATTEMPTS):
        with suppress(SlurmError):
            client.cancel_jobs()
            return
        time.sleep(_CANCEL_RETRY_DELAY_S)


if __name__ == "__main__":
    if sys.argv[1] == "head":
        run_head(*sys.argv[2:])
    else:
        run_node(*sys.argv[2:])
