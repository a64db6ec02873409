"""Finds and reads the experiments at the paths and URLs that a user gives."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from tunecli.analysis.journal_reader import read_journaled_experiment
from tunecli.analysis.ray_reader import read_trials_without_journal
from tunecli.analysis.records import ExperimentRecord, ObjectLoader, ProgressTracker, emit_warning
from tunecli.model import file_names
from tunecli.model.errors import TuneError
from tunecli.store import discovery, paths
from tunecli.store.manifest import Manifest, is_experiment, read_manifest

logger = logging.getLogger(__name__)

#: A directory that has one of these files, and no manifest, is a trial directory.
_TRIAL_FILES = (file_names.PARAMS, file_names.RESULTS, file_names.PROGRESS)
#: The path of one of these files is accepted for its parent directory.
_RECOGNISED_FILES = (*_TRIAL_FILES, file_names.MANIFEST, file_names.JOURNAL)
#: The number of directory levels below a given path that are searched for experiments.
_MAX_SEARCH_DEPTH = 4


def read_experiments(
    locations: Sequence[str],
    track_progress: ProgressTracker = iter,
    load_object: ObjectLoader = None,
) -> list[ExperimentRecord]:
    """Read the experiments at or under `locations`, and give each a unique name.

    Args:
        locations: Paths or URLs of trial directories, experiment directories or their ancestors.
            If empty: the working directory if it is a trial directory, else the newest experiment.
        track_progress: Wraps the loop over each experiment's trials.
        load_object: Loads the pickled objects in configs. If None, nothing is unpickled.

    Raises:
        TuneError: If a location does not exist or contains no results.
    """
    # By experiment directory, the names of the trial directories to read. None means all.
    selections: dict[Path, set[str] | None] = {}
    urls_by_local_copy: dict[Path, str] = {}
    for location in locations or [_get_default_location()]:
        directory = _get_local_directory(location)
        if "://" in location:
            urls_by_local_copy[directory] = location.rstrip("/")
        if _is_trial_directory(directory):
            trial_names = selections.setdefault(directory.parent, set())
            if trial_names is not None:
                trial_names.add(directory.name)
            continue
        experiment_directories = list(_find_experiment_directories(directory, _MAX_SEARCH_DEPTH))
        if not experiment_directories:
            raise TuneError(
                f"There are no results in {location}: no {file_names.MANIFEST}, and no trial "
                f"directory with {file_names.RESULTS} or {file_names.PROGRESS}."
            )
        for experiment_directory in experiment_directories:
            selections[experiment_directory] = None

    experiments = [
        _read_experiment(directory, trial_names, track_progress, load_object)
        for directory, trial_names in selections.items()
    ]
    _assign_newer_runs(experiments)
    _assign_unique_names(experiments)
    for local_copy, url in urls_by_local_copy.items():
        _assign_urls(experiments, local_copy, url)
    return experiments


def resolve_location(location: str | os.PathLike[str]) -> str:
    """Return `location` as an absolute path, or unchanged if it is a URL.

    Programs build the path by joining the storage path and the experiment name, but the directory
    name is sanitised: `my run` is stored in `my_run`. Such a path resolves to the real directory.
    """
    text = os.fspath(location)
    if "://" in text:
        return text
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if os.path.exists(path):
        return str(path)
    for parent in path.parents:
        experiment_name = str(path.relative_to(parent))
        directory = str(parent / paths.sanitise_name(experiment_name))
        if is_experiment(directory) and read_manifest(directory).name == experiment_name:
            return directory
    return str(path)


def warn_if_superseded(path: str) -> None:
    """Warn if the experiment at `path` has a newer run with the same name.

    Ray writes a second run of a name into the same directory, so programs expect to find it there.
    """
    if not is_experiment(path):
        return
    newer_run_path = discovery.find_newer_run(path)
    if newer_run_path:
        emit_warning(f"{path} is an earlier run of its experiment. The newest is {newer_run_path}")


def _get_default_location() -> str:
    if _is_trial_directory(Path()):
        return "."
    return discovery.find_newest_experiment()


def _get_local_directory(location: str) -> Path:
    """Return the directory that `location` refers to. A URL is downloaded first."""
    if "://" in location:
        from tunecli.store.remote.local_copies import fetch_for_analysis

        location = fetch_for_analysis(location)
    path = Path(resolve_location(location)).resolve()
    if path.is_dir():
        return path
    if not path.exists():
        raise TuneError(f"{location} does not exist. Pass a trial or experiment directory.")
    if path.name in _RECOGNISED_FILES or path.match("*state*.json"):
        return path.parent
    raise TuneError(f"{location} is a file. Pass a trial or experiment directory.")


def _is_trial_directory(directory: Path) -> bool:
    has_trial_file = any(os.path.isfile(f"{directory}/{name}") for name in _TRIAL_FILES)
    return has_trial_file and not is_experiment(str(directory))


def _list_subdirectories(directory: Path) -> list[Path]:
    """Return the subdirectories of `directory` that are not hidden, sorted by name."""
    try:
        with os.scandir(directory) as entries:
            names = [entry.name for entry in entries if entry.is_dir()]
    except PermissionError as error:
        logger.debug("Not searching %s for experiments: %s", directory, error)
        return []
    return [directory / name for name in sorted(names) if not name.startswith(".")]


def _find_experiment_directories(directory: Path, max_depth: int) -> Iterator[Path]:
    """Yield each directory at or under `directory` that has a manifest or trial directories."""
    if is_experiment(str(directory)):
        yield directory
        return
    children = _list_subdirectories(directory)
    non_trial_children = [child for child in children if not _is_trial_directory(child)]
    if len(non_trial_children) < len(children):
        yield directory
    if max_depth > 0:
        for child in non_trial_children:
            yield from _find_experiment_directories(child, max_depth - 1)


def _read_experiment(
    directory: Path,
    trial_names: set[str] | None,
    track_progress: ProgressTracker,
    load_object: ObjectLoader,
) -> ExperimentRecord:
    """Read the journal of `directory` or, if that is missing or damaged, the trials' files."""
    if is_experiment(str(directory)):
        manifest = read_manifest(str(directory))
        try:
            experiment = read_journaled_experiment(
                directory, manifest, trial_names, track_progress, load_object
            )
        except TuneError as error:
            first_line = str(error).partition("\n")[0]
            emit_warning(f"{first_line}. Results and statuses come from the trials' files instead")
            experiment = _read_trial_directories(directory, trial_names, track_progress)
            _apply_manifest(experiment, manifest)
        else:
            if trial_names and not experiment.trials:  # The journal has no trial of these names.
                experiment = _read_trial_directories(directory, trial_names, track_progress)
    else:
        experiment = _read_trial_directories(directory, trial_names, track_progress)
    experiment.is_single_trial = trial_names is not None and len(trial_names) == 1
    return experiment


def _read_trial_directories(
    directory: Path, trial_names: set[str] | None, track_progress: ProgressTracker
) -> ExperimentRecord:
    if trial_names is None:
        children = _list_subdirectories(directory)
        trial_names = {child.name for child in children if _is_trial_directory(child)}
    return read_trials_without_journal(directory, track_progress(sorted(trial_names)))


def _apply_manifest(experiment: ExperimentRecord, manifest: Manifest) -> None:
    """Complete `experiment`, which was read without its journal, from `manifest`."""
    experiment.name = manifest.name
    experiment.recorded_name = manifest.name
    experiment.created = manifest.created
    experiment.task_keys = manifest.task_keys
    experiment.repeats = manifest.repeats
    experiment.objectives = manifest.objectives
    experiment.metrics = tuple(objective.metric for objective in manifest.objectives)
    if manifest.repeats > 1:
        repeat_counts: Counter[str] = Counter()
        for trial in experiment.trials:
            trial.repeat = repeat_counts[trial.point_key]
            repeat_counts[trial.point_key] += 1


def _assign_newer_runs(experiments: list[ExperimentRecord]) -> None:
    """Set each `newer_run_path`. Each parent directory is listed once, to keep this linear."""
    find_newest_runs = cache(_find_newest_runs)
    for experiment in experiments:
        if experiment.recorded_name is None:
            continue
        newest_runs = find_newest_runs(os.path.dirname(experiment.path))
        created, path = newest_runs.get(experiment.recorded_name, (0.0, None))
        if created > experiment.created:
            experiment.newer_run_path = path


def _find_newest_runs(local_dir: str) -> dict[str, tuple[float, str]]:
    """Return, by experiment name, the creation time and path of the newest run in `local_dir`."""
    newest_runs = {}
    with suppress(PermissionError):
        for path in discovery.list_experiments(local_dir):  # Oldest first.
            with suppress(TuneError):
                manifest = read_manifest(path)
                newest_runs[manifest.name] = (manifest.created, path)
    return newest_runs


def _assign_unique_names(experiments: list[ExperimentRecord]) -> None:
    """Replace each duplicate name with the shortest suffix of the path that is unique."""
    max_part_count = max(len(Path(experiment.path).parts) for experiment in experiments)
    for part_count in range(1, max_part_count + 1):
        name_counts = Counter(experiment.name for experiment in experiments)
        for experiment in experiments:
            if name_counts[experiment.name] > 1:
                experiment.name = os.path.join(*Path(experiment.path).parts[-part_count:])
    for experiment in experiments:
        for trial in experiment.trials:
            trial.experiment = experiment.name


def _assign_urls(experiments: list[ExperimentRecord], local_copy: Path, url: str) -> None:
    """Make the records under `local_copy`, which was downloaded from `url`, report their URLs."""

    def to_url(path: Path) -> str:
        return "/".join([url, *path.relative_to(local_copy).parts])

    for experiment in experiments:
        experiment_path = Path(experiment.path)
        if experiment_path.is_relative_to(local_copy):
            experiment.path = to_url(experiment_path)
        elif experiment_path == local_copy.parent:  # `url` refers to a trial directory.
            experiment.path = url.rpartition("/")[0]
        newer_run_path = experiment.newer_run_path
        if newer_run_path and Path(newer_run_path).is_relative_to(local_copy):
            experiment.newer_run_path = to_url(Path(newer_run_path))
        for trial in experiment.trials:
            if trial.directory.is_relative_to(local_copy):
                trial.url = to_url(trial.directory)
