"""The Ray cluster of one run: its token, its head, and the script of the jobs that join it."""

import ipaddress
import json
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from tunecli.executors.cluster import ray_internals
from tunecli.executors.cluster.connection import PRIVATE_NAMES_VARIABLE, ClusterConnection
from tunecli.executors.slurm import ray_processes
from tunecli.executors.slurm.commands import SlurmClient, SlurmError
from tunecli.model.errors import RunnerError
from tunecli.store.slurm_jobs import SLURM_DIRECTORY

_PROGRAM = (sys.executable, "-P", "-m", ray_processes.__name__)
#: If SLURM does not respond for this long, the head process goes on cancelling in the background.
_HEAD_EXIT_TIMEOUT_S = 15
_MAX_PROBED_HOST_COUNT = 4
#: The log is not sbatch's --output, because a job fails if its node cannot open that.
_JOB_SCRIPT = """#!/bin/sh
if [ -w {log_directory} ]; then exec >>{log_directory}/"$SLURM_JOB_ID".log 2>&1; fi
exec {command}
"""


class PrivateCluster(ClusterConnection):
    """Starts a head that accepts only a new random token, and connects to it.

    The head's process cancels the jobs of `client` when this process closes it or dies. The token
    exists only in memory and in the environment of these processes and jobs.
    """

    def __init__(self, client: SlurmClient) -> None:
        self._client = client
        self._variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        # User code that logs its environment would otherwise write the token to a file. The head
        # needs this too, since it imports the trainable once.
        private_names = " ".join(self._variables)
        self._node_variables = {**self._variables, PRIVATE_NAMES_VARIABLE: private_names}
        self._published_directories: set[str] = set()
        with ExitStack() as exit_stack:
            exit_stack.enter_context(_use_authentication(self._variables))
            address = self._start_head(exit_stack)
            ip_address = address.rpartition(":")[0].strip("[]")
            super().__init__(address, uploads_package=False, _node_ip_address=ip_address)
            self._head_exit_stack = exit_stack.pop_all()

    def build_runtime_env(self) -> dict[str, Any]:
        """Return none, which starts an actor sooner. These nodes have tunecli and its variables."""
        return {}

    def submit_node_job(self, experiment_directories: list[str]) -> str:
        """Submit a job that joins the cluster, and return its id.

        Its log is in the first of `experiment_directories`, all of which publish the jobs.
        """
        assert self._head.stdin
        for directory in set(experiment_directories) - self._published_directories:
            self._published_directories.add(directory)
            print(json.dumps(directory), file=self._head.stdin, flush=True)
        log_directory = os.path.join(experiment_directories[0], SLURM_DIRECTORY)
        if "output" in self._client.options:
            log_directory = ""
        script = _JOB_SCRIPT.format(
            log_directory=shlex.quote(log_directory),
            command=shlex.join([*_PROGRAM, "node", self.address]),
        )
        # While `sbatch` holds the head's input open, the head waits before it cancels the jobs.
        return self._client.submit_job(script, self._node_variables, self._head.stdin.fileno())

    def close(self) -> None:
        """Disconnect, stop the head and cancel all jobs."""
        with self._head_exit_stack:
            super().close()

    def _start_head(self, exit_stack: ExitStack) -> str:
        """Return the address of a new head, whose shutdown is pushed on `exit_stack`."""
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            self._head = subprocess.Popen(
                [*_PROGRAM, "head", self._client.job_name, _choose_head_ip(self._client)],
                env={**os.environ, **self._node_variables},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,  # It must outlive a signal to the runner's process group.
            )
            exit_stack.callback(self._stop_head)
            assert self._head.stdout
            with self._head.stdout:
                address = self._head.stdout.readline().strip()
            if not address:
                self._stop_head()
                log.seek(0)
                cause = log.read().strip().rpartition("\n")[2]
                raise RunnerError(f"cannot start a Ray head on this machine: {cause}")
        return address

    def _stop_head(self) -> None:
        assert self._head.stdin
        with suppress(BrokenPipeError):
            self._head.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._head.wait(_HEAD_EXIT_TIMEOUT_S)


@contextmanager
def _use_authentication(variables: dict[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    ray_internals.reload_authentication()
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous_values)
        ray_internals.reload_authentication()


def _choose_head_ip(client: SlurmClient) -> str:
    """Return this machine's address on the compute nodes' network, or "" for Ray's default.

    That default is the address on the route to the internet, which nodes often cannot reach.
    """
    with suppress(SlurmError):
        for host in client.list_node_addresses()[:_MAX_PROBED_HOST_COUNT]:
            with suppress(OSError):
                address = ray_processes.find_local_address(host)
                if not ipaddress.ip_address(address).is_loopback:
                    return address
    return ""
