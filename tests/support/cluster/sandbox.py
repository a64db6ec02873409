"""A real Ray cluster that reaches nothing but its own loopback, and cannot see the runner's files.

The cluster and its clients share a network namespace that has no other interface.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

import tunecli
from tests.support.cluster.offline import make_offline_environment
from tests.support.processes import signal_all
from tunecli.worker.bootstrap import PROCESS_TAG_VARIABLE

NEW_NAMESPACES = ["unshare", "--map-root-user", "--net", "--mount"]


def get_skip_reason():
    """Return why this machine cannot run the cluster, or None."""
    if not find_spec("ray"):
        return "ray is not installed"
    if not all(map(shutil.which, ("unshare", "nsenter", "mount"))):
        return "isolating Ray needs Linux's unshare, nsenter and mount"
    command = [*NEW_NAMESPACES, "mount", "-t", "tmpfs", "test", tempfile.gettempdir()]
    if subprocess.run(command, capture_output=True).returncode:
        return "this user may not create the namespaces that keep Ray off the network"
    return None


class Cluster:
    """A head with `head_options` and no CPUs. `hidden_directories` and tunecli are hidden."""

    def __init__(self, *hidden_directories, **head_options):
        self.directory = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # Socket paths are short.
        #: The nodes' temporary directory.
        self.scratch = self.directory / "scratch"
        self.scratch.mkdir()
        #: For its clients too.
        self.env = make_offline_environment(self.directory)
        self.env |= {"RAY_TMPDIR": str(self.directory), "RAY_AUTH_MODE": "token"}
        self.nodes = {}
        script = [sys.executable, "-P", Path(__file__).with_name("host.py")]
        excluded = ("RAY_", "AWS_", "CUDA_VISIBLE_DEVICES", "PYTHONDONTWRITEBYTECODE")
        env = {key: value for key, value in os.environ.items() if not key.startswith(excluded)}
        env["TEST_HEAD_OPTIONS"] = json.dumps(head_options)
        self._host = subprocess.Popen(
            [*NEW_NAMESPACES, *script, *hidden_directories, Path(tunecli.__file__).parent],
            cwd=self.directory,
            env={**env, **self.env, "TMPDIR": str(self.scratch)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.address = self._read_response()
        self.run_options = ("--ray-address", self.address)
        #: Runs a command on the cluster's network.
        self.command_prefix = ["nsenter", f"--target={self._host.pid}", "--user", "--net"]
        self.command_prefix.append("--preserve-credentials")

    def add_node(self, name, **options):
        self._send_request(name, options)
        self.nodes[name] = options

    def kill_node(self, name):
        self._send_request(name, None)
        self.nodes.pop(name, None)

    def set_nodes(self, **nodes):
        """Add and kill nodes so that exactly `nodes` remain, each with its options."""
        for name, options in list(self.nodes.items()):
            if nodes.get(name) != options:
                self.kill_node(name)
        for name, options in nodes.items():
            if name not in self.nodes:
                self.add_node(name, **options)

    def list_remaining_resources(self):
        """Return tunecli's directories and processes on the nodes."""
        resources = list(self.scratch.glob("tunecli_node_*"))
        for process in psutil.process_iter(["environ"]):
            environment = process.info["environ"] or {}
            is_on_node = environment.get("TMPDIR") == str(self.scratch)
            if is_on_node and PROCESS_TAG_VARIABLE in environment:
                resources.append(process)
        return resources

    def close(self):
        processes = psutil.Process(self._host.pid).children(recursive=True)
        self._host.communicate()
        signal_all(psutil.wait_procs(processes, timeout=1)[1], signal.SIGKILL)
        shutil.rmtree(self.directory, ignore_errors=True)

    def _send_request(self, *request):
        print(json.dumps(request), file=self._host.stdin, flush=True)
        self._read_response()

    def _read_response(self):
        line = self._host.stdout.readline()
        assert line, "the cluster's host has died"
        return json.loads(line)


@contextmanager
def start_cluster(tmp_path_factory, *hidden_directories, **head_options):
    """Yield a cluster that sees none of pytest's temporary directories."""
    reason = get_skip_reason()
    if reason:
        pytest.skip(reason)
    hidden_directories += (tmp_path_factory.getbasetemp(),)
    with closing(Cluster(*hidden_directories, **head_options)) as cluster:
        yield cluster
