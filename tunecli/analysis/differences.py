"""What differs between two trials or two experiments, for `tunecli diff`."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from tunecli.model import file_names, leaderboard
from tunecli.model.errors import TuneError
from tunecli.model.keys import ABSENT, flatten_dict
from tunecli.model.serialization import to_json_value, to_strict_json, unpack_value
from tunecli.model.trial import Trial
from tunecli.model.trial_lookup import find_trial
from tunecli.store import discovery
from tunecli.store.reader import ExperimentSnapshot, read_snapshot
from tunecli.store.source_snapshot import SourceSnapshot, SourceStore, find_changed_files

#: Result fields that describe the process or the time, and so differ between any two trials.
_INCIDENTAL_FIELD = re.compile(
    r"done|should_checkpoint|training_iteration|date|timestamp|pid|hostname|node_ip|trial_id"
    r"|time_(this_iter|total)_s|\w+_since_restore(_s)?"
)

#: By key, the first and the second value. ABSENT stands for a missing key.
ValueDifferences = dict[str, tuple[Any, Any]]


class Differences(Struct, frozen=True):
    """Holds what differs between the trials or experiments in the two `paths`."""

    paths: tuple[str, str]
    #: For experiments, the whole spec.
    config: ValueDifferences
    #: For experiments, the trial counts and the best trial's.
    results: ValueDifferences
    #: By file, a unified diff, or None if a version of the file is not stored.
    source: dict[str, str | None]
    packages: ValueDifferences
    notes: list[str]


class _Subject(Struct, frozen=True):
    path: str
    is_trial: bool
    config: dict[str, Any]
    results: dict[str, Any]
    store: SourceStore
    source: SourceSnapshot | None


def find_differences(first: str, second: str) -> Differences:
    """Compare `first` and `second`, which are two trials or two experiments.

    Each is a directory, or the number or name of a trial in the newest experiment.
    """
    subjects = (_load_subject(first), _load_subject(second))
    old, new = subjects
    if old.is_trial != new.is_trial:
        raise TuneError(f"{first} and {second} must be two trials or two experiments")
    source = {}
    packages = {}
    if old.source and new.source:
        source = _compare_source(old, new)
        packages = compare_values(_get_packages(old.source), _get_packages(new.source))
    notes = [
        f"{subject.path} has no stored source, so source and packages are not compared"
        for subject in subjects
        if subject.source is None
    ]
    config = compare_values(old.config, new.config)
    results = compare_values(old.results, new.results)
    return Differences((old.path, new.path), config, results, source, packages, notes)


def compare_values(first: Mapping[str, Any], second: Mapping[str, Any]) -> ValueDifferences:
    """Return the keys whose values differ between `first` and `second`. NaN equals NaN."""
    differences = {}
    for key in {**first, **second}:
        values = (first.get(key, ABSENT), second.get(key, ABSENT))
        if key not in first or key not in second or not _are_equal(*values):
            differences[key] = values
    return differences


def select_metrics(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flattened `result` without the fields that describe its process or its time."""
    fields = flatten_dict(result).items()
    return {key: value for key, value in fields if not _INCIDENTAL_FIELD.fullmatch(key)}


def build_differences_json(differences: Differences) -> dict[str, Any]:
    """Return `differences` as JSON. A changed value is `{"a", "b"}`, without a missing side."""

    def convert(values: ValueDifferences) -> dict[str, Any]:
        return {
            key: {
                side: value for side, value in zip("ab", pair, strict=True) if value is not ABSENT
            }
            for key, pair in values.items()
        }

    return {
        "a": differences.paths[0],
        "b": differences.paths[1],
        "config": convert(differences.config),
        "results": convert(differences.results),
        "source": differences.source,
        "packages": convert(differences.packages),
        "notes": differences.notes,
    }


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, bool) != isinstance(second, bool):
        return False
    return bool(to_strict_json(first) == to_strict_json(second))


def _load_subject(argument: str) -> _Subject:
    is_trial_directory = os.path.isfile(os.path.join(argument, file_names.PARAMS))
    is_path = os.sep in argument or (os.path.exists(argument) and not argument.isdecimal())
    if is_path and not is_trial_directory:
        return _describe_experiment(read_snapshot(discovery.find_newest_experiment(argument)))
    directory, identifier = discovery.resolve_trial_argument(argument, None)
    snapshot = read_snapshot(directory)
    return _describe_trial(snapshot, find_trial(snapshot.state.trials, identifier, directory))


def _describe_trial(snapshot: ExperimentSnapshot, trial: Trial) -> _Subject:
    settings = {"seed": trial.seed, "variant": trial.point.variant, **trial.point.overrides}
    config = flatten_dict(to_json_value(trial.config))
    config |= flatten_dict(to_json_value(settings), "trial/")
    results = {
        "trial/status": trial.get_status_label(snapshot.is_live),
        "trial/reason": trial.reason,
        "trial/iterations": trial.iteration,
        **_get_latest_metrics(snapshot, trial),
    }
    store = SourceStore(snapshot.path)
    source = store.read_snapshot(next(reversed(trial.code_versions), ""))
    path = os.path.join(snapshot.path, trial.directory_name)
    return _Subject(path, True, config, results, store, source)


def _describe_experiment(snapshot: ExperimentSnapshot) -> _Subject:
    state = snapshot.state
    results: dict[str, Any] = {"trials": state.count_by_status(snapshot.is_live)}
    leaders = leaderboard.find_leaders(state)
    if len(leaders) == 1:
        best_trial = leaderboard.find_best_trial(state, leaders[0].trials)
        means = dict(zip(state.tracked_keys, leaders[0].means, strict=False))
        results["best"] = {**means, "config": to_json_value(best_trial.point.varied)}
    elif leaders:
        results["pareto"] = [leader.means for leader in leaders]
    spec = flatten_dict(to_json_value(unpack_value(snapshot.manifest.spec)))
    store = SourceStore(snapshot.path)
    source = store.read_snapshot(snapshot.manifest.code_version or "")
    return _Subject(snapshot.path, False, spec, flatten_dict(results), store, source)


def _get_latest_metrics(snapshot: ExperimentSnapshot, trial: Trial) -> dict[str, Any]:
    metrics = select_metrics(trial.last_result)
    for key, value in zip(snapshot.state.tracked_keys, trial.tracked_values, strict=True):
        if value is not None:  # The last result may lack an objective.
            metrics.setdefault(key, value)
    return metrics


def _get_packages(source: SourceSnapshot) -> dict[str, str]:
    if not source.environments:
        return {}
    environment = source.environments[-1]
    return {"python": environment.python, **environment.packages}


def _compare_source(old: _Subject, new: _Subject) -> dict[str, str | None]:
    assert old.source and new.source
    changed_paths = find_changed_files(old.source.digests, new.source.digests)
    if not changed_paths:
        return {}
    old_files = old.store.read_files(old.source)
    new_files = new.store.read_files(new.source)
    diffs: dict[str, str | None] = {}
    for path in changed_paths:
        if path in old.source.omitted_files or path in new.source.omitted_files:
            diffs[path] = None
            continue
        old_lines = old_files.get(path, b"").decode(errors="replace").splitlines()
        new_lines = new_files.get(path, b"").decode(errors="replace").splitlines()
        lines = difflib.unified_diff(old_lines, new_lines, f"a/{path}", f"b/{path}", lineterm="")
        diffs[path] = "\n".join(lines)
    return diffs
