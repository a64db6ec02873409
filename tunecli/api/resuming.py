"""Translates Ray's `resume` and `Tuner.restore` arguments into a run request."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from tunecli.api.session import Session
from tunecli.api.stoppers import get_stop_keys
from tunecli.model.errors import TuneError
from tunecli.model.trial import Status
from tunecli.runner.resume_requests import resume_latest_or_start
from tunecli.runner.run import RunRequest, resolve_local_dir
from tunecli.spec.diagnostics import Diagnostics
from tunecli.spec.experiment import Experiment
from tunecli.spec.key_aliases import translate_aliases
from tunecli.spec.trees import copy_tree
from tunecli.store.reader import read_snapshot

#: What may follow the `+` in a `resume` string.
_RETRY_MODES = ("", "ERRORED", "RESTART_ERRORED")


def build_run_request(
    session: Session, experiment: Experiment, resume: bool | str | None
) -> RunRequest:
    """Return the request that starts `experiment`, or resumes it as the argument `resume` says.

    `session` owns the lock on a resumed directory. Raises TuneError for an unsupported `resume`,
    or if `resume` requires an earlier run and there is none.
    """
    if not resume:
        return RunRequest(experiment)
    mode = "LOCAL" if resume is True else str(resume).upper()
    source, _, retry_mode = mode.replace("ERRORED_ONLY", "ERRORED").partition("+")
    if source == "ERRORED":  # Ray 1's ERRORED_ONLY.
        source = "LOCAL"
        retry_mode = "ERRORED"
    if source not in ("LOCAL", "AUTO") or retry_mode not in _RETRY_MODES:
        raise TuneError(
            f"resume={resume!r} is not supported. Pass True, 'AUTO' (which starts a new run if "
            "there is no earlier one) or 'AUTO+ERRORED'; for a URL, use Tuner.restore"
        )
    request = session.open_request(partial(resume_latest_or_start, RunRequest(experiment)))
    if request.writer is None and source != "AUTO":
        raise TuneError(
            f"resume={resume!r}, but {resolve_local_dir(experiment, None)} has no run named "
            f"{experiment.name!r}. Pass resume='AUTO' to start one in that case"
        )
    argument = f"resume={resume!r}"
    is_errored_only = "+" in mode and mode.endswith("_ONLY")
    check_retry_options(
        request,
        restart_argument=argument if retry_mode == "RESTART_ERRORED" else None,
        errored_only_argument=argument if is_errored_only else None,
    )
    return replace(request, retry_errored=bool(retry_mode))


def convert_to_spec_keys(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return `keywords` in the form that a recorded spec has. Nothing is validated."""
    sections = {}
    for key, value in keywords.items():
        sections[key] = dict(value) if isinstance(value, Mapping) else value
    spec = translate_aliases(copy_tree(sections), Diagnostics("experiment"))
    return spec | get_stop_keys(spec)


def check_retry_options(
    request: RunRequest, restart_argument: str | None, errored_only_argument: str | None
) -> None:
    """Raise TuneError if a retry option would behave differently from an ordinary retry.

    Args:
        request: The request to resume a run.
        restart_argument: The text of the argument, if any, that restarts failed trials from
            iteration 1.
        errored_only_argument: The text of the argument, if any, that runs only failed trials.
    """
    if not request.writer or not (restart_argument or errored_only_argument):
        return
    state = read_snapshot(request.writer.path, "none").state
    failed_trials = state.trials_by_status[Status.ERROR].values()
    if restart_argument and any(trial.checkpoints for trial in failed_trials):
        raise TuneError(
            f"{restart_argument} is not supported where failed trials have checkpoints: a retry "
            "restores them. Pass resume_errored=True or resume='AUTO+ERRORED', or start a new run"
        )
    if errored_only_argument and not state.finished:
        raise TuneError(
            f"{errored_only_argument} is not supported for a run that was interrupted: "
            "a resume always continues the unfinished trials"
        )
