"""Finds experiment directories by name and creation time."""

import os
import shlex
from contextlib import suppress

from tunecli.model import file_names
from tunecli.model.errors import TuneError
from tunecli.store import journal, paths
from tunecli.store.manifest import is_experiment, read_manifest

#: Experiments that were created within this interval count as started by one command.
_SIBLING_INTERVAL_S = 2.0


def list_experiments(local_dir: str, name: str | None = None) -> list[str]:
    """Return the experiment directories in `local_dir`, oldest first; only `name`'s if given."""
    if not os.path.isdir(local_dir):
        return []
    dated_paths = []
    for entry in os.listdir(local_dir):
        path = os.path.join(local_dir, entry)
        if not is_experiment(path):
            continue
        try:
            manifest = read_manifest(path)
        except TuneError:
            # Skipping a damaged experiment would make an older one look like the newest.
            # The caller that opens it reports the error.
            if name is None or entry.startswith(paths.sanitise_name(name)):
                modified_time = os.path.getmtime(os.path.join(path, file_names.MANIFEST))
                dated_paths.append((modified_time, path))
        else:
            if name in (None, manifest.name):
                dated_paths.append((manifest.created, path))
    return [path for _, path in sorted(dated_paths)]


def find_newest_experiment(path: str | None = None) -> str:
    """Return `path` if it is an experiment directory, or else the newest experiment in it.

    Without `path`, use the current directory if it is an experiment, or else the default
    `local_dir`. Raises `TuneError` if there is no experiment.
    """
    if path is None:
        if is_experiment("."):
            return "."
        directory = paths.get_default_local_dir()
    elif "://" in path:
        raise TuneError("this command takes a local directory. For a URL, use analyze or resume")
    else:
        directory = os.path.expanduser(path)
    if is_experiment(directory):
        return directory
    experiments = list_experiments(directory)
    if experiments:
        return experiments[-1]
    message = f"there is no experiment in {directory}."
    if path:
        name = os.path.splitext(os.path.basename(directory))[0]
        suggestions = list_experiments(paths.get_default_local_dir(), name)
        if suggestions:
            raise TuneError(f"{message} Did you mean {suggestions[-1]}?")
    advice = "start one with: tunecli run SPEC"
    if os.path.isfile(directory):
        advice = f"resume a spec's newest run: tunecli run {shlex.quote(directory)} --resume"
    raise TuneError(f"{message} Give an experiment's directory, or {advice}")


def resolve_trial_argument(trial: str, path: str | None) -> tuple[str, str]:
    """Return the experiment directory and the trial identifier for the arguments `TRIAL [DIR]`.

    Without `path`, `trial` may be the path of a trial directory.
    """
    if path is None and os.path.isfile(os.path.join(trial, file_names.PARAMS)):
        path, trial = os.path.split(os.path.abspath(trial))
    return find_newest_experiment(path), trial


def find_unfinished_siblings(path: str) -> list[str]:
    """Return the unfinished experiments that were started together with the one at `path`."""
    created = read_manifest(path).created
    siblings = []
    for other_path in list_experiments(os.path.dirname(path)):
        with suppress(TuneError, OSError):
            is_sibling = abs(read_manifest(other_path).created - created) < _SIBLING_INTERVAL_S
            if other_path != path and is_sibling and not journal.is_finished(other_path):
                siblings.append(other_path)
    return siblings


def find_newer_run(path: str) -> str | None:
    """Return the newest run with the name and parent directory of `path`, if it is a later one."""
    with suppress(PermissionError):
        manifest = read_manifest(path)
        runs = list_experiments(os.path.dirname(os.path.abspath(path)), manifest.name)
        with suppress(TuneError):
            if runs and read_manifest(runs[-1]).created > manifest.created:
                return runs[-1]
    return None
