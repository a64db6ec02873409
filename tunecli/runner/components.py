"""Builds an experiment's searcher and scheduler, and checks that they are compatible."""

from functools import partial
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.model.plan import Plan
from tunecli.registry import is_reference
from tunecli.runner.jobs import build_job
from tunecli.schedulers.base import Scheduler
from tunecli.schedulers.catalog import build_scheduler
from tunecli.schedulers.per_task import PerTaskScheduler
from tunecli.searchers.base import Searcher
from tunecli.searchers.catalog import build_searcher
from tunecli.searchers.per_task import separate_tasks
from tunecli.searchers.search_limits import LimitedSearch
from tunecli.spec.experiment import Experiment
from tunecli.trainable.failures import build_failure


def build_components(
    experiment: Experiment, plan: Plan, can_pause: bool, is_define_by_run: bool = False
) -> tuple[Searcher, Scheduler]:
    """Return the searcher and scheduler of `experiment`, after calling their `begin` with `plan`.

    `can_pause` is whether every trainable supports checkpoints. Raises TuneError, with the location
    in the spec, if a component cannot be built or is incompatible with the rest of the spec.
    `is_define_by_run` is whether the trainable is an Optuna objective.
    """
    spec = experiment.spec
    searcher_spec = spec.get("search_alg")
    if is_define_by_run:
        from tunecli.searchers.define_by_run import DefineByRunSearch

        try:
            searcher_spec = DefineByRunSearch(searcher_spec)
        except TuneError as error:
            raise attach_spec_location(experiment, ("search_alg",), error) from None
    scheduler_spec = spec.get("scheduler")
    searcher, scheduler = _build_pair(experiment, plan, searcher_spec, scheduler_spec, can_pause)
    if is_define_by_run:  # As in Optuna, a pruned trial does not compete with complete ones.
        scheduler.prefers_full_length = True
    return searcher, scheduler


def build_preview_components(experiment: Experiment, plan: Plan) -> tuple[Searcher, Scheduler]:
    """Return the components of `experiment` for `plan`, with defaults instead of user classes."""
    searcher_spec = _get_built_in_spec(experiment, "search_alg")
    scheduler_spec = _get_built_in_spec(experiment, "scheduler")
    return _build_pair(experiment, plan, searcher_spec, scheduler_spec, can_pause=True)


def build_preview_scheduler(experiment: Experiment, plan: Plan) -> Scheduler:
    """Return the built-in scheduler of `experiment` for `plan`, without loading user code.

    It shows what the scheduler adds to configs before the trainable's capabilities are known.
    """
    scheduler_spec = _get_built_in_spec(experiment, "scheduler")
    _, scheduler = _build_pair(experiment, plan, None, scheduler_spec, can_pause=True)
    return scheduler


def get_user_class_reference(experiment: Experiment, key: str) -> str | None:
    """Return the `file.py:Class` that the spec's `key` names, or None for a built-in component."""
    component_type = experiment.spec.get(key)
    if isinstance(component_type, dict):
        component_type = component_type.get("type")
    return component_type if is_reference(component_type) else None


def attach_spec_location(
    experiment: Experiment, path: tuple[str | int, ...], error: BaseException
) -> TuneError:
    """Return a TuneError that reports `error` at the key `path` of the spec of `experiment`.

    Any `error` other than a TuneError comes from user code, and is shown with its traceback.
    """
    if isinstance(error, TuneError):
        message = str(error)
    else:
        message = build_failure(error, experiment.base_dir).details.rstrip()
    return TuneError(experiment.format_error(path, build_job(experiment).redact_text(message)))


def _get_built_in_spec(experiment: Experiment, key: str) -> Any:
    if get_user_class_reference(experiment, key):
        return None
    return experiment.spec.get(key)


def _build_pair(
    experiment: Experiment, plan: Plan, searcher_spec: Any, scheduler_spec: Any, can_pause: bool
) -> tuple[Searcher, Scheduler]:
    current_key = "search_alg"
    try:
        searcher = build_searcher(searcher_spec, experiment.base_dir)
        if plan.task_keys:
            searcher = separate_tasks(searcher)
        if plan.max_trials is not None or plan.metric_target is not None:
            searcher = LimitedSearch(searcher)
        searcher.begin(experiment.space, plan)
        current_key = "scheduler"
        scheduler = build_scheduler(scheduler_spec, experiment.base_dir)
        # A searcher may provide a scheduler. An explicit `fifo` overrides it, and any other
        # scheduler conflicts with it.
        if scheduler_spec is None:
            scheduler = searcher.scheduler(can_pause) or scheduler
        elif type(scheduler) is not Scheduler and searcher.scheduler(can_pause):
            raise TuneError(
                "this search_alg decides by itself how long each trial trains. Remove 'scheduler'"
            )
        scheduler.begin(plan)
        if plan.task_keys and scheduler_spec is not None and type(scheduler) is not Scheduler:
            build_copy = partial(build_scheduler, scheduler_spec, experiment.base_dir)
            scheduler = PerTaskScheduler(scheduler, build_copy)
            scheduler.begin(plan)
        _check_scheduler(scheduler, plan, can_pause)
    except (Exception, SystemExit) as error:
        raise attach_spec_location(experiment, (current_key,), error) from None
    return searcher, scheduler


def _check_scheduler(scheduler: Scheduler, plan: Plan, can_pause: bool) -> None:
    if scheduler.stops_early and plan.repeats > 1:
        raise TuneError(
            "'repeats' cannot be used with a scheduler that stops trials early, which would "
            "bias the mean. Search first, then repeat the best config: tunecli run --from-best"
        )
    if scheduler.needs_checkpoints and not can_pause:
        raise TuneError(
            "this scheduler pauses trials, but the trainable takes no checkpoints. Give a "
            "class save_checkpoint and load_checkpoint, have a function report a checkpoint "
            "and call get_checkpoint(), or give a command resume_args. Without checkpoints, "
            "'asha' (without promotion), 'median' and 'search_alg: auto' work"
        )
