"""Builds requests from an earlier run: to resume it, extend it, or rerun its best config."""

import logging
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from tunecli.analysis.schedules import read_schedules
from tunecli.model import leaderboard
from tunecli.model.errors import TuneError
from tunecli.model.serialization import unpack_value
from tunecli.model.state import ExperimentState
from tunecli.model.trial import Status, Trial
from tunecli.runner import components, provenance
from tunecli.runner.replacements import find_foreign_objects, replace_foreign_objects
from tunecli.runner.run import RunRequest, RunResult, resolve_local_dir
from tunecli.spec import overrides as spec_overrides
from tunecli.spec.changes import check_extension, keep_base_variant
from tunecli.spec.diagnostics import Diagnostics
from tunecli.spec.experiment import Experiment
from tunecli.spec.loader import apply_resume_overrides
from tunecli.spec.pinning import add_schedule_replay, add_stop_rule, pin_to_point
from tunecli.store import discovery, journal
from tunecli.store.manifest import Manifest, read_manifest
from tunecli.store.pickles import PickleStore
from tunecli.store.reader import read_snapshot
from tunecli.store.remote.location import SEGMENTS_DIRECTORY, read_remote_location
from tunecli.store.writer import ExperimentWriter

logger = logging.getLogger(__name__)


def build_resume_request(
    path: str,
    overrides: Sequence[str] = (),
    *,
    updated_experiment: Experiment | None = None,
    spec_dir: str | None = None,
    retry_errored: bool = False,
    local_dir: str | None = None,
    get_given_keys: Callable[[], dict[str, Any]] = dict,
) -> RunRequest:
    """Lock the experiment directory `path` and return a request to resume its run.

    The caller must close the request's `writer`. Objects that another Python version pickled by
    value are replaced from `updated_experiment`, `overrides` or `get_given_keys`.

    Args:
        path: An experiment directory, or the URL of an uploaded one.
        overrides: `KEY=VALUE` strings that extend the recorded spec.
        updated_experiment: An extension of the recorded spec, used instead of `overrides`.
        spec_dir: The directory of the user's code. By default it is searched for.
        retry_errored: Whether failed trials run again.
        local_dir: Where the run at a URL is downloaded.
        get_given_keys: Returns the spec keys that the caller of the Python API passed.
    """
    if "://" in path:
        from tunecli.store.remote.local_copies import download_experiment

        path = download_experiment(path, local_dir)
    _check_resumable(path)
    writer = ExperimentWriter(path)
    try:
        manifest = read_manifest(path)  # Read again, now that the lock prevents changes.
        if updated_experiment:
            spec_dir = updated_experiment.base_dir
        if not spec_dir:
            spec_dir = provenance.locate_spec_directory(manifest, writer.path)
        spec_dir = os.path.abspath(spec_dir)
        logger.debug("resuming %s with the code in %s", writer.path, spec_dir)
        python_path = provenance.relocate_python_path(manifest, spec_dir)
        sys.path += [entry for entry in python_path if entry not in sys.path]

        spec = unpack_value(manifest.spec, writer.pickle_store.load_object)
        replaced_keys = [key for key in spec if find_foreign_objects(spec[key])]
        if replaced_keys:
            if updated_experiment:
                requested_spec = updated_experiment.spec
            else:
                requested_spec = _apply_unvalidated_overrides(spec, overrides, manifest.name)
            spec = replace_foreign_objects(spec, requested_spec | get_given_keys(), writer)
        recorded_experiment = provenance.restore_experiment(
            manifest, spec, writer.path, writer.pickle_store, spec_dir
        )
        recorded_experiment = _disable_default_tasks(recorded_experiment, manifest)

        experiment = recorded_experiment
        if updated_experiment:
            experiment = _disable_default_tasks(updated_experiment, manifest)
        elif overrides:
            experiment = apply_resume_overrides(recorded_experiment, overrides)
        changed_keys = []
        if experiment is not recorded_experiment:
            experiment = keep_base_variant(recorded_experiment, experiment)
            changed_keys = check_extension(recorded_experiment, experiment, path)
        changed_keys += [key for key in replaced_keys if key not in changed_keys]
        _download_checkpoints(writer.path, experiment)
    except BaseException:
        writer.close()
        raise
    return RunRequest(
        experiment,
        python_path=python_path,
        writer=writer,
        manifest=manifest,
        changed_keys=changed_keys,
        retry_errored=retry_errored,
    )


def _disable_default_tasks(experiment: Experiment, manifest: Manifest) -> Experiment:
    """Keep a run that began without tasks as it was: tasks change the sampled configs."""
    if manifest.task_keys or "tasks" in experiment.spec or not experiment.space.task_keys:
        return experiment
    return experiment.with_spec(experiment.spec | {"tasks": []})


def _check_resumable(path: str) -> None:
    if os.path.isdir(os.path.join(path, SEGMENTS_DIRECTORY)):
        url = shlex.quote(f"file://{os.path.abspath(path)}")
        raise TuneError(f"{path} is an uploaded copy. Resume it with: tunecli resume {url}")
    if read_manifest(path).smoke:
        raise TuneError(f"{path} is a smoke test. Start the real run with: tunecli run SPEC")


def _apply_unvalidated_overrides(
    spec: dict[str, Any], overrides: Sequence[str], name: str
) -> dict[str, Any]:
    """`spec` cannot pass validation while it has foreign objects."""
    parsed_overrides = spec_overrides.parse_overrides(overrides)
    return spec_overrides.apply_overrides(spec, parsed_overrides, Diagnostics(name))


def _download_checkpoints(experiment_directory: str, experiment: Experiment) -> None:
    """Download the checkpoints that exist only remotely, unless cluster nodes may download them."""
    location = read_remote_location(experiment_directory)
    if not location:
        return
    upload_dir = experiment.get_setting("upload_dir")
    if experiment.get_setting("sync_to_driver") or location.upload_dir != upload_dir:
        from tunecli.store.remote.local_copies import download_missing_checkpoints

        download_missing_checkpoints(experiment_directory)


def resume_latest_or_start(request: RunRequest) -> RunRequest:
    """Return a request to resume the newest run named as in `request`, or else `request` itself.

    Smoke tests are ignored. An uploaded run that is newer than the local one is downloaded.
    """
    experiment = request.experiment
    local_dir = resolve_local_dir(experiment, request.local_dir)
    newest_first = reversed(discovery.list_experiments(local_dir, experiment.name))
    path = next((path for path in newest_first if not read_manifest(path).smoke), None)
    upload_dir = experiment.spec.get("upload_dir")
    if upload_dir:
        from tunecli.store.remote.local_copies import download_if_newer

        path = download_if_newer(upload_dir, experiment.name, local_dir, path)
    if path is None:
        return request
    resume_request = build_resume_request(
        path, updated_experiment=experiment, retry_errored=request.retry_errored
    )
    return replace(resume_request, python_path=request.python_path or resume_request.python_path)


def load_finished_result(request: RunRequest) -> RunResult | None:
    """Return the result of `request` if it has nothing left to run, and otherwise None.

    Loading the result also repairs the run's trial files.
    """
    writer = request.writer
    if not writer or not request.manifest:
        return None
    if request.changed_keys or not journal.is_finished(writer.path):
        return None
    if request.retry_errored:
        recorded_state = read_snapshot(writer.path, "none").state
        if recorded_state.trials_by_status[Status.ERROR]:
            return None
    if request.experiment.spec.get("callbacks"):
        from tunecli.runner.callbacks.observer import has_undelivered_events

        if has_undelivered_events(writer.path):
            return None
    plan = request.experiment.build_plan(request.manifest.seed)
    state = ExperimentState(plan.objectives, plan.pass_criteria, plan.repeats, plan.task_keys)
    writer.recover_state(state.apply_event, state.trials)
    return RunResult(request.experiment, plan, writer.path, state)


def apply_best_config(experiment: Experiment, path: str, overrides: Sequence[str]) -> Experiment:
    """Return `experiment` with its search replaced by the best config of the run in `path`.

    `path` is a directory or a URL. The `KEY=VALUE` strings `overrides` take precedence.
    """
    if "://" in path:
        from tunecli.store.remote.local_copies import fetch_journal

        directory = fetch_journal(path)
    else:
        path = discovery.find_newest_experiment(path)
        directory = path
    state = read_snapshot(directory, load_objects=True).state
    best_trial = _find_best_trial(state, path)
    if best_trial.config is not best_trial.point.config:  # It inherited another's checkpoint.
        schedule = read_schedules(directory, PickleStore(directory).load_object)[best_trial.index]
        phases = [(phase.last - phase.first + 1, phase.config) for phase in schedule]
        first_point = replace(best_trial.point, config=schedule[0].config)
        rerun = pin_to_point(experiment, first_point, overrides)
        return add_schedule_replay(rerun, phases, overrides)
    # `repeats` applies to the new run, which has no scheduler that could conflict with it.
    plan = replace(experiment.build_plan(0), repeats=1)
    full_length = components.build_preview_scheduler(experiment, plan).get_full_length(best_trial)
    all_tasks = leaderboard.list_config_points(state, best_trial)
    rerun = pin_to_point(experiment, best_trial.point, overrides, all_tasks)
    if len(all_tasks) < len(leaderboard.group_points_by_task(state)):
        rerun.notes.append(
            f"no config in {path} ran on every task, so this is the config of trial "
            f"{best_trial.id}, which ran on {leaderboard.format_trial_task(state, best_trial)}"
        )
    for line in leaderboard.describe_leader_basis(state):
        rerun.notes.append(f"--from-best takes trial {best_trial.id}. {line}")
    return add_stop_rule(rerun, experiment, best_trial, full_length, overrides)


def _find_best_trial(state: ExperimentState, path: str) -> Trial:
    if len(state.objectives) != 1:
        raise TuneError(f"--from-best needs a run with one metric and mode, which {path} is not")
    leaders = leaderboard.find_leaders(state)
    if not leaders:
        cause = leaderboard.describe_infeasibility(state)
        if cause:
            raise TuneError(f"{path} has no best trial: {cause}")
        raise TuneError(f"no trial in {path} has a value of {state.objectives[0].metric!r}")
    best_trial = leaderboard.find_best_trial(state, leaders[0].trials)
    for foreign in find_foreign_objects(best_trial.config).values():
        raise TuneError(
            f"--from-best needs Python {foreign.python_version}, which pickled the value "
            f"{foreign!r} in the best config of {path}"
        )
    return best_trial
