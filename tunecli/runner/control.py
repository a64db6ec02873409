"""Carries out the requests of `tunecli stop`, `add` and `update`."""

import json
import time
from collections.abc import Callable
from contextlib import closing

from msgspec.structs import replace

from tunecli.model import events
from tunecli.model.errors import TuneError
from tunecli.model.serialization import to_json_value
from tunecli.model.state import ExperimentState
from tunecli.model.trial import Point
from tunecli.model.trial_lookup import find_trial
from tunecli.runner.components import build_preview_scheduler
from tunecli.runner.naming import TrialNamer
from tunecli.runner.resume_requests import build_resume_request
from tunecli.runner.run import Run, check_namer
from tunecli.searchers.added_points import build_added_point
from tunecli.spec.changes import check_extension, keep_base_variant
from tunecli.spec.diagnostics import format_for_message
from tunecli.spec.experiment import Experiment
from tunecli.spec.loader import apply_resume_overrides
from tunecli.spec.trees import find_operators
from tunecli.store.control_requests import Add, Reply, Stop, Update, receive_request, send_reply

#: A resume can change these keys, but a runner uses them only while it starts.
_START_UP_KEYS = (
    *("start_method", "callbacks", "local_dir"),
    *("upload_dir", "sync_to_driver", "sync_on_checkpoint"),
)
#: Running trials keep their values of these keys until they next start.
_PROCESS_KEYS = ("resources_per_trial", "checkpoint_freq")


def answer_request(
    run: Run, commit_events: Callable[[], None], set_jobs: Callable[[int], None]
) -> None:
    """Carry out the request in the directory of `run`, and reply once it is journaled.

    Args:
        run: The run that the request controls.
        commit_events: Journals the events of `run` and sends its commands.
        set_jobs: Changes the runner's maximum number of concurrent trials.
    """
    envelope = receive_request(run.writer.path)
    if envelope is None:
        return
    commit_events()
    request = envelope.request
    try:
        if isinstance(request, Stop) and request.trials:
            message = _stop_trials(run, request.trials)
        elif isinstance(request, Stop):
            message = _stop_run(run)
        elif isinstance(request, Add):
            message = _add_config(run, request.config)
        else:
            message = _update_run(run, request, set_jobs)
    except TuneError as error:
        reply = Reply(run.job.redact_text(str(error)), is_rejected=True)
    else:
        run.add_note(message)
        commit_events()
        reply = Reply(run.job.redact_text(message))
    send_reply(run.writer.path, envelope.id, reply)


def queue_config(directory: str, config_text: str) -> str:
    """Journal the YAML mapping `config_text` for the next resume of `directory`. Return a message.

    Raises RunnerError if the experiment has a runner.
    """
    request = build_resume_request(directory)
    assert request.writer and request.manifest
    with closing(request.writer) as writer:
        state = ExperimentState()
        writer.recover_state(state.apply_event, state.trials)
        point = _build_point(request.experiment, request.manifest.seed, state, config_text)
        writer.record_events([events.Queued(time.time(), point)])
    return _describe_queued_point(point)


def _stop_trials(run: Run, identifiers: tuple[str, ...]) -> str:
    trials = [find_trial(run.state.trials, name, run.writer.path) for name in identifiers]
    lines = []
    for trial in dict.fromkeys(trials):
        if trial.ended:
            lines.append(f"trial {trial.id} has already ended as {trial.status}")
            continue
        if not trial.is_stop_requested:
            run.engine.stop_trial(trial, time.time())
        verb = "stopped" if trial.ended else "stopping"
        lines.append(f"{verb} trial {trial.id}")
    return "\n".join(lines)


def _stop_run(run: Run) -> str:
    now = time.time()
    run.engine.history.record_event(events.RunStopRequested(now))
    run.engine.interrupt_run(events.Reason.USER.value, now)
    return f"stopping {run.plan.name}: its trials checkpoint if they can, and it can be resumed"


def _add_config(run: Run, config_text: str) -> str:
    point = _build_point(run.experiment, run.plan.seed, run.state, config_text)
    run.engine.queue_point(point, time.time())
    message = _describe_queued_point(point)
    if not run.engine.may_start_trials():
        message += "\nThe run is ending, so the config stays queued for a resume"
    return message


def _build_point(
    experiment: Experiment, seed: int, state: ExperimentState, config_text: str
) -> Point:
    from tunecli.spec.parser import Document  # Imports PyYAML.

    values = Document("--config", config_text, is_file=False).value
    if not isinstance(values, dict):
        raise TuneError(
            f"--config must be a mapping such as '{{lr: 0.1}}', not {format_for_message(values)}"
        )
    if find_operators(values):
        raise TuneError("--config takes values, not operators. Leave a key out to have it sampled")
    try:
        point = build_added_point(
            experiment.space, values, seed, state.added_point_count, state.trials
        )
    except TuneError as error:
        raise TuneError(f"--config: {error}") from None
    # A journaled point whose trial cannot be created would end every resume too.
    plan = experiment.build_plan(seed)
    scheduler = build_preview_scheduler(experiment, replace(plan, repeats=1))
    check_namer(TrialNamer(experiment, plan, ()), point, scheduler)
    return point


def _describe_queued_point(point: Point) -> str:
    values = to_json_value(point.varied)
    if point.variant is not None:
        values = {"variant": point.variant, **values}
    return f"queued {json.dumps(values, ensure_ascii=False)}"


def _update_run(run: Run, request: Update, set_jobs: Callable[[int], None]) -> str:
    changes = []
    notes = []
    if request.overrides:
        experiment = apply_resume_overrides(run.experiment, request.overrides)
        experiment = keep_base_variant(run.experiment, experiment)
        changed_keys = _check_update(run, experiment)
        notes = [note for note in experiment.notes if note not in run.experiment.notes]
        if changed_keys:
            run.update_experiment(experiment, changed_keys)
        changes += changed_keys
        for key in changed_keys:
            if key in _PROCESS_KEYS and run.engine.attempts:
                notes.append(f"The trials that are running keep their {key} until they restart")
    if request.jobs:
        run.engine.history.record_event(events.JobsChanged(time.time(), request.jobs))
        set_jobs(request.jobs)
        changes.append(f"-j {request.jobs}")
    if not changes:
        return "the run already has these values"
    return "\n".join([f"updated {', '.join(changes)}", *notes])


def _check_update(run: Run, experiment: Experiment) -> list[str]:
    """Return the keys that `experiment` changes. Raise TuneError if `run` cannot change them."""
    # The spec has no seed unless the user gave one, but a resume would compare the recorded one.
    current = run.experiment.with_spec(run.experiment.spec | {"seed": run.plan.seed})
    changed_keys = check_extension(current, experiment)
    for key in changed_keys:
        if key in _START_UP_KEYS:
            raise TuneError(
                f"{key} cannot change while the run is live. "
                f"Use 'tunecli stop', and then 'tunecli resume --set {key}=...'"
            )
    return changed_keys
