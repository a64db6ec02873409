"""Runs SLURM's daemons for a one-node cluster, until standard input closes.

The argument is a directory with `slurm.conf`. `slurm.SlurmCluster` starts this in a new network
namespace. It prints one line when the node is idle.
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.support.processes import wait_until


def read_output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def start_daemon(exit_stack, directory, *command):
    with open(directory / f"{command[0]}.log", "w") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    exit_stack.callback(process.wait)
    exit_stack.callback(process.terminate)


def main(directory):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # SLURM's name lookups fail on a machine whose only address is 127.0.0.1.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    key_path = directory / "munge.key"
    key_path.touch(0o600)
    key_path.write_bytes(os.urandom(128))
    munge_options = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
    munge_options += [f"--socket={directory}/munge.socket", "--foreground", "--force"]
    with ExitStack() as exit_stack:
        start_daemon(exit_stack, directory, "munged", *munge_options)
        wait_until((directory / "munge.socket").exists)
        start_daemon(exit_stack, directory, "slurmctld", "-D")
        start_daemon(exit_stack, directory, "slurmd", "-D", "-N", "compute")
        wait_until(lambda: read_output("sinfo", "--noheader", "--format=%t") == "idle")
        print("ready", flush=True)
        sys.stdin.read()
        subprocess.run(["scancel", "--partition=main"])
        wait_until(lambda: not read_output("squeue", "--noheader"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
