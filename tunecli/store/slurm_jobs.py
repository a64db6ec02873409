"""The file in which a live run publishes its SLURM jobs, for `tunecli status`."""

import os

import msgspec

from tunecli.store import paths

#: In an experiment directory. It also holds each job's log.
SLURM_DIRECTORY = "slurm"
_JOBS_FILE = "jobs.json"


class SlurmJob(msgspec.Struct, frozen=True):
    """One job in SLURM's queue."""

    id: str
    #: SLURM's name of the state, such as PENDING or RUNNING.
    state: str
    #: The host of a running job, or the reason why a pending one waits.
    detail: str = ""


def write_slurm_jobs(experiment_directory: str, jobs: list[SlurmJob]) -> None:
    """Publish `jobs`, replacing the earlier ones."""
    path = os.path.join(experiment_directory, SLURM_DIRECTORY, _JOBS_FILE)
    paths.write_atomically(path, msgspec.json.encode(jobs))


def read_slurm_jobs(experiment_directory: str) -> list[SlurmJob]:
    """Return the published jobs, if any. They are out of date unless the run is live."""
    try:
        with open(os.path.join(experiment_directory, SLURM_DIRECTORY, _JOBS_FILE), "rb") as file:
            return msgspec.json.decode(file.read(), type=list[SlurmJob])
    except OSError, msgspec.DecodeError:
        return []
