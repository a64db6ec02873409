"""`validate --strict`: the checks with which a real run begins, without trials or files."""

import os
from collections.abc import Sequence
from contextlib import closing

from tunecli.engine.resources import ResourceAllocator
from tunecli.executors.local import LocalExecutor
from tunecli.executors.machine import Machine
from tunecli.model.errors import TuneError
from tunecli.runner.loop import DEFAULT_GRACE_PERIOD_S
from tunecli.runner.run import Run, RunRequest, resolve_local_dir
from tunecli.spec.diagnostics import map_collecting_errors
from tunecli.spec.experiment import Experiment


def check_experiments(experiments: Sequence[Experiment]) -> list[str]:
    """Load the user's code for `experiments` as a run does, and return the run's opening notes.

    Raises:
        TuneError: With every problem that would stop one of `experiments` on this machine.
    """
    notes = []
    for experiment_notes in map_collecting_errors(_check_experiment, experiments):
        notes += experiment_notes
    return notes


def _check_experiment(experiment: Experiment) -> list[str]:
    _check_local_dir(experiment)
    # Each has its own executor, since experiments of different files may share a name.
    with closing(LocalExecutor(Machine(), None)) as executor:
        allocator = ResourceAllocator(executor.get_nodes())
        run = Run(RunRequest(experiment), executor, allocator, DEFAULT_GRACE_PERIOD_S, False)
        with closing(run):
            return list(run.pop_notes())


def _check_local_dir(experiment: Experiment) -> None:
    local_dir = resolve_local_dir(experiment, None)
    existing_path = os.path.abspath(local_dir)
    while not os.path.exists(existing_path):
        existing_path = os.path.dirname(existing_path)
    if not (os.path.isdir(existing_path) and os.access(existing_path, os.W_OK | os.X_OK)):
        raise TuneError(
            f"results cannot be written to {local_dir}: {existing_path} is not a writable directory"
        )
