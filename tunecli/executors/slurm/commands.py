"""Calling SLURM's commands."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from tunecli.executors.gpus import VISIBILITY_VARIABLES
from tunecli.executors.slurm.options import SbatchOptions
from tunecli.model.errors import TuneError
from tunecli.store.slurm_jobs import SlurmJob

_COMMAND_TIMEOUT_S = 120
#: If the runner is itself in a job, these describe that job, and its own jobs would inherit them.
_JOB_VARIABLE_PREFIXES = ("SLURM_", "SLURMD_")
_CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
#: These would hide jobs from `squeue` and `scancel`.
_REMOVED_VARIABLE_PREFIXES = ("SQUEUE_", "SCANCEL_", "SBATCH_WAIT", "SBATCH_ARRAY_INX")


class SlurmError(TuneError):
    """A SLURM command failed."""


class SlurmClient:
    """Manages the jobs named `job_name`, which are submitted with the user's `options`."""

    def __init__(self, options: SbatchOptions, job_name: str) -> None:
        self.options = options
        self.job_name = job_name

    def check_submission(self) -> None:
        """Raise SlurmError if `sbatch` is missing or would reject a job. Nothing is submitted."""
        if not shutil.which("sbatch"):
            raise SlurmError("--slurm needs sbatch on the PATH: run tunecli on a login node")
        self._run_sbatch("#!/bin/sh\n", ["--test-only"])

    def submit_job(self, script: str, variables: Mapping[str, str], descriptor: int) -> str:
        """Submit `script` with the additional `variables`, and return the job's id.

        `descriptor` stays open until `sbatch` has exited, even if this process is killed.
        """
        output = self._run_sbatch(script, ["--parsable"], variables, [descriptor])
        return output.strip().rpartition("\n")[2].partition(";")[0]

    def list_jobs(self) -> dict[str, SlurmJob]:
        """Return the jobs that are in the queue, by id."""
        command = ["squeue", "--noheader", "--all", *self._get_filters(), "--format=%i|%T|%R"]
        jobs = {}
        for line in _run_command(command).splitlines():
            job_id, state, detail = line.strip().split("|", 2)
            jobs[job_id] = SlurmJob(job_id, state, detail.removeprefix("(").removesuffix(")"))
        return jobs

    def list_node_addresses(self) -> list[str]:
        """Return the host names or addresses of the compute nodes."""
        command = ["sinfo", "--noheader", "--Node", "--format=%o"]
        if self.options.get("partition"):
            command.append(f"--partition={self.options['partition']}")
        return list(dict.fromkeys(_run_command(command).split()))

    def cancel_jobs(self, job_ids: Sequence[str] = ()) -> None:
        """Cancel `job_ids`, or all jobs if it is empty."""
        _run_command(["scancel", "--quiet", *(job_ids or self._get_filters())])

    def _get_filters(self) -> list[str]:
        return [f"--user={os.getuid()}", f"--name={self.job_name}"]

    def _run_sbatch(
        self,
        script: str,
        arguments: list[str],
        variables: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> str:
        command = ["sbatch", "--output=/dev/null", "--nodes=1", "--ntasks=1"]
        for name, value in self.options.items():
            command.append(f"--{name}" if value is None else f"--{name}={value}")
        command += [f"--job-name={self.job_name}", "--no-requeue", "--export=ALL", *arguments]
        try:
            return _run_command(command, script, variables, descriptors)
        except SlurmError as error:
            raise SlurmError(f"SLURM rejected the job of --slurm. {error}") from None


def _run_command(
    command: list[str],
    input_text: str = "",
    variables: Mapping[str, str] | None = None,
    descriptors: Sequence[int] = (),
) -> str:
    environment = {name: value for name, value in os.environ.items() if _is_inherited(name)}
    try:
        process = subprocess.run(
            command,
            input=input_text,
            capture_output=True,
            text=True,
            errors="replace",
            env={**environment, **(variables or {})},
            pass_fds=descriptors,
            timeout=_COMMAND_TIMEOUT_S,
            start_new_session=True,  # So that the terminal's Ctrl-C does not signal it.
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]}: {error}") from None
    if process.returncode:
        message = "; ".join(line.strip() for line in process.stderr.splitlines() if line.strip())
        raise SlurmError(message or f"{command[0]} exited with status {process.returncode}")
    return process.stdout


def _is_inherited(variable: str) -> bool:
    if variable.startswith(_JOB_VARIABLE_PREFIXES):
        return variable in _CLIENT_VARIABLES
    return not (variable.startswith(_REMOVED_VARIABLE_PREFIXES) or variable in VISIBILITY_VARIABLES)
