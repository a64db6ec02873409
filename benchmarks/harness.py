"""Times complete processes, each in a separate directory and with one BLAS thread."""

import compileall
import os
import subprocess
import sys
import time
from pathlib import Path

import tunecli

sys.path.append(str(Path(__file__).resolve().parents[1]))  # Benchmarks import `tests.support`.
from tests.support.cluster.offline import make_offline_environment

TUNECLI = [str(Path(sys.executable).with_name("tunecli"))]
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
ENVIRONMENT.pop("PYTHONDONTWRITEBYTECODE", None)


def compile_bytecode():
    """Compile tunecli, so that no measurement includes compilation."""
    compileall.compile_dir(Path(tunecli.__file__).parent, quiet=1)


def time_command(command, directory, env=None, **options):
    """Return the seconds that `command` takes in `directory`, or exit if it fails.

    `env` holds additional environment variables, and `options` go to `subprocess.run`.
    """
    os.sync()  # The write-back of one command's files must not slow down the next command.
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **options}
    start_time = time.perf_counter()
    process = subprocess.run(command, cwd=directory, env=ENVIRONMENT | (env or {}), **options)
    elapsed_s = time.perf_counter() - start_time
    if process.returncode:
        sys.exit(f"{command} failed:\n{(process.stdout or b'').decode()[-3000:]}")
    return elapsed_s


def isolate_network(command, home_directory):
    """Return a command and environment that run `command` with only the loopback interface.

    Ray would otherwise call cloud metadata addresses. `home_directory` becomes its HOME.
    """
    enable_loopback = ["sh", "-c", 'ip link set lo up && exec "$@"', "offline"]
    isolated_command = ["unshare", "--map-root-user", "--net", *enable_loopback, *command]
    return isolated_command, make_offline_environment(home_directory)
