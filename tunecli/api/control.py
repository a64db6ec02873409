"""The Python counterparts of the commands that steer and inspect experiments.

In each function, a `path` of None selects the newest experiment, as on the command line.
"""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.plugins import validate_integer
from tunecli.runner import control_client
from tunecli.store import discovery

_Path = str | os.PathLike[str]


def stop_experiment(path: _Path | None = None, trials: Iterable[int | str] | None = None) -> None:
    """Stop `trials`, given by number or name, of the live run in `path`. None stops the run."""
    if isinstance(trials, int | str):
        trials = [trials]
    identifiers = [str(trial) for trial in trials or ()]
    if identifiers or trials is None:
        control_client.request_stop(_to_text(path), identifiers)


def add_config(config: Mapping[str, Any], path: _Path | None = None) -> None:
    """Queue `config`, of JSON values, in the experiment in `path`. Other keys are sampled."""
    control_client.request_add(_to_text(path), _format_yaml(dict(config)))


def update_experiment(
    path: _Path | None = None, changes: Mapping[str, Any] | None = None, jobs: int | None = None
) -> None:
    """Change the live run in `path`.

    Args:
        path: The experiment directory.
        changes: JSON values by spec key or by path, as in `{"stop.training_iteration": 50}`.
        jobs: The maximum number of concurrent trials.
    """
    if jobs is not None:
        jobs = validate_integer("jobs", jobs)
    overrides = [f"{key}={_format_yaml(value)}" for key, value in (changes or {}).items()]
    control_client.request_update(_to_text(path), overrides, jobs)


def rerun_trial(
    trial: int | _Path, path: _Path | None = None, pdb: bool = False, current_code: bool = False
) -> dict[str, Any]:
    """Run a trial again with this process's standard streams, and return its last result.

    Args:
        trial: The trial's number, name or directory.
        path: The experiment directory, which is not changed.
        pdb: Whether an exception starts the debugger.
        current_code: Whether to run the files on disk instead of the stored source.

    Raises:
        TuneError: If the trial fails.
    """
    from tunecli.model.trial import Status
    from tunecli.runner import rerun

    directory, identifier = discovery.resolve_trial_argument(str(trial), _to_text(path))
    options = rerun.RerunOptions(
        post_mortem=pdb,
        uses_current_code=current_code,
        on_note=lambda text: print(f"note: {text}", file=sys.stderr),
        on_result=lambda result: None,
    )
    ended_trial = rerun.rerun_trial(directory, identifier, options).rerun
    if ended_trial.status is Status.ERROR:
        raise TuneError(f"trial {ended_trial.id} failed: {ended_trial.reason}")
    return ended_trial.last_result


def list_experiments(local_dir: _Path | None = None) -> list[dict[str, Any]]:
    """Return the experiments in `local_dir`, as `tunecli ls --format json` lists them."""
    from tunecli.store.listing import summarize_experiments

    return summarize_experiments(_to_text(local_dir))


def find_differences(first: int | _Path, second: int | _Path) -> dict[str, Any]:
    """Compare the trials or experiments `first` and `second`, as `tunecli diff --format json`."""
    from tunecli.analysis import differences

    return differences.build_differences_json(differences.find_differences(str(first), str(second)))


def clean_checkpoints(path: _Path | None = None, *, keep_best: int, dry_run: bool = False) -> int:
    """Delete the checkpoints in `path` of all but the `keep_best` best trials.

    Returns their size in bytes. With `dry_run`, nothing is deleted.
    """
    from tunecli.store.cleaning import clean_experiment

    if type(keep_best) is not int or keep_best < 0:
        raise TuneError(f"keep_best must be an integer of at least 0, not {keep_best!r}")
    directory = discovery.find_newest_experiment(_to_text(path))
    return clean_experiment(directory, keep_best, dry_run, lambda plan: None).size_bytes


def _to_text(path: _Path | None) -> str | None:
    if path is None:
        return None
    return os.fspath(path)


def _format_yaml(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise TuneError(f"only JSON values can be sent to a run: {error}") from None
