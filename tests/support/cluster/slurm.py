"""A real one-node SLURM cluster, in a network namespace that has only the loopback interface."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.cluster.offline import make_offline_environment
from tests.support.project import REPOSITORY_ROOT

#: Debian installs the daemons in /usr/sbin.
SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")


def get_skip_reason():
    """Return why this machine cannot run the cluster, or None."""
    for program in PROGRAMS:
        if not shutil.which(program, path=SEARCH_PATH):
            return f"{program} is not installed (Debian: slurmctld slurmd slurm-client munge)"
    if os.geteuid():
        return "slurmd needs root"
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "this machine does not allow the network namespace that isolates SLURM and Ray"
    return None


class SlurmCluster:
    """The partition "main", with one node that has `cpu_count` nominal CPUs.

    `settings` are further entries of slurm.conf.
    """

    def __init__(self, cpu_count=4, **settings):
        self.directory = Path(tempfile.mkdtemp(prefix="slurm", dir="/tmp"))
        self.directory.chmod(0o755)  # munged requires it for the directory of its socket.
        self._write_configuration(cpu_count, settings)
        #: For its clients too.
        self.env = make_offline_environment(self.directory)
        self.env |= {"SLURM_CONF": str(self.directory / "slurm.conf"), "PATH": SEARCH_PATH}
        #: The options with which `Scenario` runs tunecli. Tests may replace them.
        self.run_options = ("--slurm", "partition=main")
        program = [sys.executable, "-m", "tests.support.cluster.slurm_host", self.directory]
        self._host = subprocess.Popen(
            ["unshare", "--net", *program],
            cwd=REPOSITORY_ROOT,
            env=os.environ | self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._host.stdout.readline(), f"SLURM did not start; see {self.directory}"
        #: Runs a command on the cluster's network.
        self.command_prefix = ["nsenter", f"--target={self._host.pid}", "--net"]

    def run_command(self, *command, **options):
        """Return the output of one of SLURM's commands."""
        options = {"env": os.environ | self.env, **options}
        return subprocess.check_output([*self.command_prefix, *command], text=True, **options)

    def list_jobs(self):
        """Return the state of each job in the queue, by id."""
        lines = self.run_command("squeue", "--noheader", "--format=%i %T").splitlines()
        return dict(line.split() for line in lines)

    def kill_node(self, name):
        """Cancel the job that is tunecli's node `name`."""
        self.run_command("scancel", name.removeprefix("job"))

    def close(self):
        self._host.communicate()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _write_configuration(self, cpu_count, extra_settings):
        directory = self.directory
        settings = {
            "ClusterName": "tests",
            "SlurmctldHost": f"{socket.gethostname().partition('.')[0]}(127.0.0.1)",
            "SlurmUser": "root",
            "AuthInfo": f"socket={directory}/munge.socket",
            "StateSaveLocation": tempfile.mkdtemp(dir=directory),
            "SlurmdSpoolDir": tempfile.mkdtemp(dir=directory),
            "SlurmctldPidFile": directory / "slurmctld.pid",
            "SlurmdPidFile": directory / "slurmd.pid",
            "ProctrackType": "proctrack/linuxproc",  # A container may not allow cgroups.
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SlurmdParameters": "config_overrides",  # The machine may have fewer CPUs.
            "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0",
            "NodeName": f"compute NodeAddr=127.0.0.1 CPUs={cpu_count}",
            "PartitionName": "main Nodes=compute Default=YES",
            **extra_settings,
        }
        lines = [f"{name}={value}\n" for name, value in settings.items()]
        (directory / "slurm.conf").write_text("".join(lines))
