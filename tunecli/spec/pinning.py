"""`--from-best`: replaces an experiment's search with one point."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from msgspec import Struct

from tunecli.model.keys import normalize_key
from tunecli.model.stopping import Threshold
from tunecli.model.tasks import is_task_key
from tunecli.model.trial import Cause, Point, Trial
from tunecli.spec.domains import get_operator_name
from tunecli.spec.experiment import Experiment
from tunecli.spec.foreign_spaces import escape_foreign_ranges
from tunecli.spec.key_checks import MAX_NAME_LENGTH, STRATEGY_KEYS
from tunecli.spec.overrides import parse_overrides
from tunecli.spec.settings import apply_point_overrides
from tunecli.spec.trees import (
    as_list,
    compute_fingerprint,
    escape_operators,
    get_children,
    get_value_at,
    is_mapping,
    parse_key_path,
    replace_value_at,
)

#: For each budget, the result key that measures how much of it one trial uses.
_BUDGETS = {"iteration_budget": "training_iteration", "time_budget_s": "time_total_s"}
_SEARCH_KEYS = ("variants", "zip", "num_samples", "warm_start", *_BUDGETS, *STRATEGY_KEYS)
#: Result keys that increase monotonically, so a stop rule on any of them bounds a trial's length.
_PROGRESS_KEYS = (*_BUDGETS.values(), "timesteps_total", "episodes_total")
_NAME_SUFFIX = "_best"


class _ThresholdStopFunction(Struct, frozen=True):
    """Adapts `threshold` to a `stop` that is a list of functions."""

    threshold: Threshold

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return self.threshold.is_met(result)


def pin_to_point(
    experiment: Experiment,
    point: Point,
    overrides: Iterable[str] = (),
    task_points: Sequence[Point] = (),
) -> Experiment:
    """Return `experiment` with `point` as its only config, and then `overrides` (`--set`).

    `task_points` are the points that ran this config on each task. If there are several, the new
    experiment runs it on each of those tasks.
    """
    spec = apply_point_overrides(experiment.spec, point.overrides)
    spec = {key: value for key, value in spec.items() if key not in _SEARCH_KEYS}
    spec["name"] = experiment.name[: MAX_NAME_LENGTH - len(_NAME_SUFFIX)] + _NAME_SUFFIX
    spec["config"] = escape_foreign_ranges(escape_operators(point.config))
    if point.variant is not None:
        spec["variants"] = {point.variant: {}}
    if len(task_points) > 1:
        spec = _restore_tasks(spec, experiment, task_points)
    return experiment.with_spec(spec, parse_overrides(overrides))


def _restore_tasks(
    pinned_spec: dict[str, Any], experiment: Experiment, task_points: Sequence[Point]
) -> dict[str, Any]:
    """Return `pinned_spec` with the operators of `experiment` that differ among `task_points`.

    Those are the task grids, and the values that are computed from them.
    """
    first_values = task_points[0].varied
    spec = pinned_spec
    for key in first_values:
        if len({compute_fingerprint(point.varied.get(key)) for point in task_points}) == 1:
            continue
        for path in (
            ("config", *parse_key_path(experiment.spec.get("config", {}), key)),
            parse_key_path(experiment.spec, key),
        ):
            operator = get_value_at(experiment.spec, path)
            if get_operator_name(operator):
                spec = replace_value_at(spec, path, operator)
                break
    zipped_groups = [
        keys
        for keys in experiment.spec.get("zip", ())
        if any(is_task_key(key, experiment.space.task_keys) for key in keys)
    ]
    if zipped_groups:
        for key in chain(*zipped_groups):  # Even a grid whose values are all equal.
            path = ("config", *parse_key_path(experiment.spec["config"], key))
            spec = replace_value_at(spec, path, get_value_at(experiment.spec, path))
        spec = spec | {"zip": zipped_groups}
    return spec


def add_stop_rule(
    rerun: Experiment,
    search: Experiment,
    best: Trial,
    max_t: Threshold | None,
    overrides: Iterable[str] = (),
) -> Experiment:
    """Return `rerun` with a stop rule that replaces the budget or scheduler `max_t` of `search`.

    If the trial `best` was stopped early, its score belongs to that length, so the rerun gets that
    length unless the `--set` strings in `overrides` give another.
    """
    if _has_budget(rerun):
        return rerun
    if best.is_stopped_early(live=False) and not _overrides_length(overrides, max_t):
        length = Threshold("training_iteration", best.iteration)
        return _add_threshold(
            rerun, length, "the length of the best trial, which was stopped early"
        )
    thresholds = rerun.build_plan(0).get_settings({}).stop.thresholds
    bounded_keys = {threshold.key for threshold in thresholds if not threshold.below}
    if max_t:
        if max_t.key in bounded_keys:
            return rerun
        return _add_threshold(rerun, max_t, "the scheduler's max_t")
    if bounded_keys.intersection(_PROGRESS_KEYS) or best.cause is Cause.DONE:
        return rerun
    for budget_key, result_key in _BUDGETS.items():
        if budget_key in search.spec:
            length = Threshold(result_key, search.spec[budget_key])
            return _add_threshold(rerun, length, f"the search's {budget_key}")
    return rerun


def add_schedule_replay(
    rerun: Experiment, phases: Sequence[tuple[int, dict[Any, Any]]], overrides: Sequence[str]
) -> Experiment:
    """Return `rerun`, which has the first config of `phases`, with a replay of the others.

    Each phase is an iteration count and a config. The `--set` strings in `overrides` take
    precedence over the schedule.
    """
    schedule = []
    iteration_count = 0
    for length, config in phases:
        if iteration_count:
            schedule.append({"after_iteration": iteration_count, "config": config})
        iteration_count += length
    keys = [normalize_key(override.key) for override in parse_overrides(overrides)]
    if schedule and "scheduler" not in rerun.spec and "config" not in keys:
        fixed_keys = [key.removeprefix("config/") for key in keys if key.startswith("config/")]
        scheduler = {"type": "pbt_replay", "schedule": schedule, "fixed_keys": fixed_keys}
        rerun = rerun.with_spec(rerun.spec | {"scheduler": scheduler})
    if _has_budget(rerun) or _overrides_length(overrides, None):
        return rerun
    # A copied checkpoint may be older or newer than the trial, so this is not `best.iteration`.
    threshold = Threshold("training_iteration", iteration_count)
    return _add_threshold(rerun, threshold, "the length of the best trial's schedule")


def _has_budget(rerun: Experiment) -> bool:
    """`pin_to_point` removes the budgets, so any that `rerun` has came from `--set`."""
    return any(key in rerun.spec for key in _BUDGETS)


def _overrides_length(overrides: Iterable[str], max_t: Threshold | None) -> bool:
    """Return whether a `--set` string gives a stop rule that bounds a trial's length."""
    length_keys = set(_PROGRESS_KEYS)
    if max_t:
        length_keys.add(max_t.key)
    for override in parse_overrides(overrides):
        section, *path = normalize_key(override.key).split("/")
        if section != "stop":
            continue
        rule_keys = path[:1] or [key for key, _ in get_children(override.value)]
        if length_keys.intersection(rule_keys):
            return True
    return False


def _add_threshold(experiment: Experiment, threshold: Threshold, source: str) -> Experiment:
    """Return `experiment` with `threshold` in `stop`, and with a note that names its `source`."""
    stop = experiment.spec.get("stop", {})
    if not is_mapping(stop):
        stop = [*as_list(stop), _ThresholdStopFunction(threshold)]
    elif is_mapping(stop.get(threshold.key)):
        stop = stop | {threshold.key: stop[threshold.key] | {"above": threshold.limit}}
    else:
        stop = stop | {threshold.key: threshold.limit}
    bounded = experiment.with_spec(experiment.spec | {"stop": stop})
    bounded.notes.append(
        f"{bounded.name}: trials stop once {threshold}, {source}. "
        f"Change that with --set stop.{threshold.key}=N"
    )
    return bounded
