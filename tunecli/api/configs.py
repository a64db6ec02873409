"""Ray's configuration classes. A field that is None takes the spec's default."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any


class _Settings(Mapping[str, Any]):
    """A mapping of the fields that are set, so that it can be a section of a spec."""

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return (key for key, value in vars(self).items() if value is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass
class CheckpointConfig(_Settings):
    """Sets when checkpoints are saved, and which are kept.

    Args:
        num_to_keep: How many of its best checkpoints each trial keeps, besides its newest.
        checkpoint_score_attribute: The result key that ranks checkpoints. Default: the
            experiment's `metric`, in the direction of its `mode`.
        checkpoint_score_order: "min" or "max", the better direction of that key.
        checkpoint_frequency: The number of iterations between checkpoints of a `Trainable` class.
        checkpoint_at_end: Whether a `Trainable` class saves a checkpoint when it ends.
    """

    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: str | None = None
    checkpoint_frequency: int | None = None
    checkpoint_at_end: bool | None = None


@dataclass
class FailureConfig(_Settings):
    """Sets what happens when a trial fails.

    Args:
        max_failures: How many times a trial is retried, or -1 for no limit.
        fail_fast: True ends the run at a trial's final failure. "raise" also raises TuneError.
    """

    max_failures: int | None = None
    fail_fast: bool | str | None = None


@dataclass
class TuneConfig(_Settings):
    """Sets how the search runs.

    Args:
        mode: "min" or "max", or one of them for each metric.
        metric: The result key to optimise, or several.
        search_alg: A searcher, or its name or options as in a spec.
        scheduler: A scheduler, or its name or options as in a spec.
        num_samples: How many times the search space, with all its grids, is sampled.
        max_concurrent_trials: The maximum number of trials that run at once.
        time_budget_s: The time limit of the experiment, over all resumes.
        reuse_actors: Whether a process may run several trials in sequence.
        trial_name_creator: A function from a trial to its name, or a format string.
        trial_dirname_creator: The same, for the name of the trial's directory.
        chdir_to_trial_dir: False runs trials in the current directory instead of their own.
    """

    mode: str | Sequence[str] | None = None
    metric: str | Sequence[str] | None = None
    search_alg: Any = None
    scheduler: Any = None
    num_samples: int | None = None
    max_concurrent_trials: int | None = None
    time_budget_s: float | timedelta | None = None
    reuse_actors: bool | None = None
    trial_name_creator: Callable[[Any], str] | str | None = None
    trial_dirname_creator: Callable[[Any], str] | str | None = None
    chdir_to_trial_dir: bool | None = None


@dataclass
class RunConfig(_Settings):
    """Sets where results are stored, when trials stop, and what is reported.

    Args:
        name: The name of the experiment and of its directory.
        storage_path: The parent of the experiment directory, or a URL to upload it to.
        storage_filesystem: Not supported: must be None.
        failure_config: How failed trials are handled.
        checkpoint_config: When checkpoints are saved, and which are kept.
        sync_config: Not supported: must be None.
        verbose: 0 shows only notes and failures, 1 and 2 the table, and 3 every result too.
        stop: Stop rules, a function of `(trial_id, result)`, a `Stopper`, or a list of
            functions and stoppers.
        callbacks: Callback instances, or their names or options as in a spec.
        progress_reporter: A `CLIReporter`, which has no effect, or None.
        log_to_file: The file for each trial's output, or separate files for stdout and stderr.
        local_dir: The parent of the experiment directory on this machine.
    """

    name: str | None = None
    storage_path: str | os.PathLike[str] | None = None
    storage_filesystem: None = None
    failure_config: FailureConfig | None = None
    checkpoint_config: CheckpointConfig | None = None
    sync_config: None = None
    verbose: int | None = None
    stop: Any = None
    callbacks: Sequence[Any] | None = None
    progress_reporter: Any = None
    log_to_file: bool | str | tuple[str, str] | None = None
    local_dir: str | os.PathLike[str] | None = None
