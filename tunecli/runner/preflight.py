"""Loads and checks an experiment's trainables before any file is written."""

from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct

from tunecli.engine.resources import ResourceAllocator
from tunecli.executors.base import Executor, PreparedJob
from tunecli.model.errors import TuneError
from tunecli.model.plan import Plan, TrainableCapabilities, TrialSettings
from tunecli.model.trial import Point
from tunecli.runner.components import build_preview_scheduler
from tunecli.runner.environment_checks import find_environment_problems
from tunecli.runner.jobs import build_job
from tunecli.spec.diagnostics import SpecError, map_collecting_errors
from tunecli.spec.experiment import Experiment
from tunecli.trainable.base import SpecReview
from tunecli.worker.protocol import Job

_MAX_REVIEWED_CONFIGS = 200
#: The spec keys that can end a trial which never reports `done`.
_LIMIT_KEYS = ("stop", "time_budget_s", "iteration_budget", "scheduler", "trial_timeout_s")


class PreflightResult(Struct, frozen=True):
    """What `run_preflight` found out about an experiment's trainables."""

    job: Job
    get_capabilities: Callable[[TrialSettings], TrainableCapabilities]
    #: Whether every trainable of the experiment can be paused.
    can_pause: bool
    #: A digest of each source file, by absolute path.
    source_digests: dict[str, str]
    notes: list[str]
    has_optuna_objective: bool


def run_preflight(
    experiment: Experiment,
    plan: Plan,
    points: Sequence[Point],
    executor: Executor,
    allocator: ResourceAllocator,
    python_path: Sequence[str],
) -> PreflightResult:
    """Check the environment, then load each trainable once and let it review the spec.

    Args:
        experiment: The experiment to check.
        plan: The plan of `experiment`.
        points: Sample points that together cover every grid value.
        executor: Loads the trainables, outside this process.
        allocator: Gives the available resources.
        python_path: The import path for trials, if the Python API started the run.

    Raises:
        TuneError: With the location of each problem in the spec.
    """
    problems = find_environment_problems(experiment, allocator)
    if problems:
        raise SpecError(experiment.format_error(path, message) for path, message in problems)
    job = build_job(experiment, python_path)
    reviews = _build_reviews(experiment, plan, points, job)
    prepare_job = partial(_prepare_job, experiment, executor, job)
    prepared_jobs = map_collecting_errors(prepare_job, reviews.values())
    prepared_by_trainable = dict(zip(reviews, prepared_jobs, strict=True))

    def get_capabilities(settings: TrialSettings) -> TrainableCapabilities:
        # A trainable that is sampled or computed by an expression may not be among `points`.
        if settings.run not in prepared_by_trainable:
            review = SpecReview([], [], settings, job.spec_dir)
            prepared_by_trainable[settings.run] = prepare_job(review)
        return prepared_by_trainable[settings.run].capabilities

    notes: list[str] = []
    source_digests: dict[str, str] = {}
    kinds = set()
    can_pause = True
    for prepared in prepared_by_trainable.values():
        notes += prepared.notes
        source_digests.update(prepared.source_digests)
        kinds.add(prepared.capabilities.kind)
        if not prepared.capabilities.can_checkpoint:
            can_pause = False
    if "class" in kinds and not any(experiment.spec.get(key) for key in _LIMIT_KEYS):
        notes.append("there is no stop rule, so a trial runs until it reports done: true")
    unique_notes = list(dict.fromkeys(notes))
    has_optuna_objective = any(
        prepared.capabilities.is_optuna_objective for prepared in prepared_by_trainable.values()
    )
    return PreflightResult(
        job, get_capabilities, can_pause, source_digests, unique_notes, has_optuna_objective
    )


def _build_reviews(
    experiment: Experiment, plan: Plan, points: Sequence[Point], job: Job
) -> dict[object, SpecReview]:
    """Group the configs of `points` by trainable."""
    reviews: dict[object, SpecReview] = {}
    scheduler = build_preview_scheduler(experiment, plan)
    for point in points:
        settings = plan.get_settings(point.overrides)
        if settings.run not in reviews:
            reviews[settings.run] = SpecReview([], [*scheduler.config_keys], settings, job.spec_dir)
        review = reviews[settings.run]
        if len(review.configs) < _MAX_REVIEWED_CONFIGS:
            review.configs.append(scheduler.initial_config(point.config, 0))
        review.varied.extend(path for path in point.varied if path not in review.varied)
    return reviews


def _prepare_job(
    experiment: Experiment, executor: Executor, job: Job, review: SpecReview
) -> PreparedJob:
    try:
        return executor.prepare_job(job, review)
    except TuneError as error:
        if error.exit_status != TuneError.exit_status:  # The spec is not the cause.
            raise
        key = "command" if "command" in experiment.spec else "run"
        message = str(error)
        if message.startswith(("Traceback", "  File")):
            message = f"cannot load {review.settings.run}\n{message}"
        raise TuneError(experiment.format_error((key,), message)) from None
