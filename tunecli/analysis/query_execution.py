"""Builds a query from the user's options, validates its keys, and filters and sorts the ranking."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from tunecli.analysis.code_versions import warn_of_mixed_code_versions
from tunecli.analysis.filters import Condition
from tunecli.analysis.goals import restore_goal_values
from tunecli.analysis.groups import warn_of_equal_seeds
from tunecli.analysis.query import Query, TrainingPoint, is_number, parse_scope
from tunecli.analysis.ranking import Group, Ranking, ScoredTrial, get_task_keys, get_varied_settings
from tunecli.analysis.records import (
    LABEL_NAMES,
    ExperimentRecord,
    ProgressTracker,
    TrialRecord,
    emit_warning,
    join_truncated,
)
from tunecli.analysis.results import ResultRow, list_metric_names, read_trial_results
from tunecli.model.column_titles import find_key_for_title
from tunecli.model.errors import TuneError, format_name_suggestion
from tunecli.model.keys import ABSENT, flatten_dict, get_nested, normalize_key
from tunecli.model.objectives import Mode, get_number
from tunecli.model.serialization import NUMERIC_TEXT_PATTERN, format_value, to_json_value
from tunecli.model.trial import PRUNED_LABEL, STOPPED_LABEL, Status

#: The metrics that Ray's progress table shows first, in order of preference.
_RAY_DEFAULT_METRICS = (
    "episode_reward_mean",
    "env_runners/episode_return_mean",
    "mean_accuracy",
    "mean_loss",
)
#: The `--sort` keys that exist only for groups.
_GROUP_STATISTICS = ("mean", "std", "n", "missing")
_MAX_LISTED_NAME_COUNT = 60
#: The number of trials that are scanned for the names of metrics and config keys.
_SCANNED_TRIAL_COUNT = 50


def list_trials(experiments: Sequence[ExperimentRecord]) -> list[TrialRecord]:
    """Return the trials of all `experiments`, in order."""
    return [trial for experiment in experiments for trial in experiment.trials]


def build_query(
    experiments: Sequence[ExperimentRecord],
    metrics: Sequence[str] = (),
    modes: Sequence[Mode] = (),
    scope: str = "last",
    at: TrainingPoint | None = None,
) -> Query:
    """Return the query for `metrics`, `modes`, `scope` and `at`, with defaults from `experiments`.

    `metrics` defaults to the spec's metrics. The spec's mode applies only to the spec's metric.

    Raises:
        TuneError: If no trial reported a metric or the key of `at`, or the options are incomplete.
    """
    trials = list_trials(experiments)
    for metric in metrics:
        check_metric_reported(metric, "metric", trials)
    if at:
        check_metric_reported(at.key, "--at key", trials)
    if not metrics:
        metrics = _get_default_metrics(experiments, trials)
    if not metrics and (modes or at or scope != "last"):
        raise make_missing_metric_error(trials)
    if modes and len(modes) != len(metrics):
        raise TuneError(f"Pass one --mode for each metric: {', '.join(metrics)}.")
    spec_modes = [get_spec_mode(experiments, metric) for metric in metrics]
    if not modes and all(spec_modes):
        modes = [mode for mode in spec_modes if mode]
    reduction, window = parse_scope(scope)
    return Query(tuple(metrics), tuple(modes), reduction, at, window)


def make_missing_metric_error(trials: Sequence[TrialRecord]) -> TuneError:
    """Return the error that asks for `--metric` and lists the metrics that `trials` reported."""
    listing = _format_names("metrics", list_reported_metrics(trials))
    return TuneError(f"Select a metric with --metric. {listing}")


def rank_trials(
    experiments: Sequence[ExperimentRecord],
    query: Query,
    conditions: Sequence[Condition] = (),
    group_by: Sequence[str] = (),
    track_progress: ProgressTracker = iter,
) -> Ranking:
    """Evaluate `query` on the trials of `experiments`, and rank those that satisfy `conditions`.

    Trials are grouped by the keys in `group_by`. `track_progress` wraps the loop over the trials.

    Raises:
        TuneError: If no trial has a key of `conditions` or `group_by`.
    """
    trials = list_trials(experiments)
    if group_by and not query.metrics:
        raise make_missing_metric_error(trials)
    group_by = [_resolve_group_key(key, trials) for key in group_by]
    for key in query.task_keys or ():
        if trials and all(get_nested(trial.config, key, ABSENT) is ABSENT for trial in trials):
            known_keys = [name for name in _list_setting_names(trials) if name not in LABEL_NAMES]
            raise _make_unknown_key_error(key, "--tasks key", "keys", known_keys)
    scored_trials = [
        ScoredTrial(trial, query.compute_values(trial)) for trial in track_progress(trials)
    ]
    restore_goal_values(scored_trials, query, get_task_keys(experiments, query))
    conditions = [_disambiguate_key(condition, trials) for condition in conditions]
    conditions = [_resolve_status_label(condition) for condition in conditions]
    for condition in conditions:
        _check_column_exists(condition.key, "--filter key", scored_trials, query)
        _warn_if_string_unmatched(condition, scored_trials, query)
        _warn_if_number_is_string(condition, scored_trials, query)
    for condition in conditions:
        scored_trials = [
            scored_trial
            for scored_trial in scored_trials
            if condition.is_satisfied_by(_get_column_value(scored_trial, condition.key, query))
        ]
    if "code_version" not in group_by:
        warn_of_mixed_code_versions([scored_trial.trial for scored_trial in scored_trials])
    ranking = Ranking(experiments, query, scored_trials, group_by)
    warn_of_equal_seeds(ranking.groups)
    return ranking


def sort_ranking(ranking: Ranking, sort_option: str) -> None:
    """Reorder the trials and groups of `ranking` by the `--sort` value `sort_option`.

    `-key` is descending and `+key` is ascending. Without a sign, an objective is sorted best first
    and any other key ascending. Missing values are always last.
    """
    query = ranking.query
    sign = ""
    if sort_option.startswith(("+", "-")):
        sign = sort_option[0]
    key = sort_option.removeprefix(sign)
    is_group_statistic = bool(ranking.groups) and key in _GROUP_STATISTICS
    if not is_group_statistic:
        _check_column_exists(key, "--sort key", ranking.trials, query)
    if not ranking.trials:
        return

    metric_index = _find_metric_index(key, query, ranking.trials[0].trial)
    if is_group_statistic and key == "mean":
        metric_index = 0
    is_descending = sign == "-"
    if not sign and query.modes and metric_index is not None:
        is_descending = query.modes[metric_index] == "max"

    def get_trial_value(scored_trial: ScoredTrial) -> Any:
        return _get_column_value(scored_trial, key, query)

    def get_group_value(group: Group) -> Any:
        if metric_index is not None:
            return group.values[metric_index]
        if is_group_statistic:
            return _compute_group_statistic(group, key)
        return get_trial_value(group.members[0])

    for part in (ranking, *ranking.tasks):
        part.groups = _sort_with_missing_last(part.groups, get_group_value, is_descending)
        part.trials = _sort_with_missing_last(part.trials, get_trial_value, is_descending)


def list_reported_metrics(
    trials: Sequence[TrialRecord], include_automatic: bool = False
) -> list[str]:
    """Return the metrics in the last results of `trials` and in all results of a sample of them.

    `include_automatic` adds the keys that the runner fills in, such as `training_iteration`.
    """

    def iterate_results() -> Iterator[ResultRow]:
        for trial in trials:
            yield trial.last_result
        stride = 1 + len(trials) // _SCANNED_TRIAL_COUNT
        for trial in trials[::stride]:
            yield from read_trial_results(trial)

    return list_metric_names(iterate_results(), include_automatic)


def get_spec_metric(experiments: Sequence[ExperimentRecord]) -> str | None:
    """Return the metric of the specs of `experiments` if they have exactly one, otherwise None."""
    names = [metric for metrics in _get_spec_metrics(experiments) for metric in metrics]
    if len(names) != 1:
        return None
    return names[0]


def get_spec_mode(experiments: Sequence[ExperimentRecord], metric: str) -> Mode | None:
    """Return the mode for `metric` in the specs of `experiments`. None if absent or conflicting."""
    modes: set[Mode] = set()
    for experiment in experiments:
        for objective in experiment.objectives:
            if normalize_key(objective.metric) == normalize_key(metric):
                modes.add(objective.mode)
    if len(modes) != 1:
        return None
    return modes.pop()


def check_metric_reported(key: str, option_name: str, trials: Sequence[TrialRecord]) -> None:
    """Raise `TuneError` if `trials` have results but none has a number at `key`.

    `option_name` is what the message calls `key`, such as `metric` or `--at key`.
    """
    if not any(trial.last_result for trial in trials):
        return  # Without results, a wrong key cannot be detected.
    if any(get_number(trial.last_result, key) is not None for trial in trials):
        return
    for trial in trials:
        if any(get_number(result, key) is not None for result in read_trial_results(trial, [key])):
            return
    known_metrics = list_reported_metrics(trials, include_automatic=option_name != "metric")
    raise _make_unknown_key_error(key, option_name, "metrics", known_metrics)


def _get_spec_metrics(experiments: Sequence[ExperimentRecord]) -> set[tuple[str, ...]]:
    return {experiment.metrics for experiment in experiments if experiment.metrics}


def _get_default_metrics(
    experiments: Sequence[ExperimentRecord], trials: Sequence[TrialRecord]
) -> Sequence[str]:
    """Return the specs' metrics, else the only reported metric, else one of Ray's defaults."""
    spec_metrics = _get_spec_metrics(experiments)
    if len(spec_metrics) > 1:
        hint = make_missing_metric_error(trials)
        raise TuneError(f"These experiments have different metrics. {hint}")
    if spec_metrics:
        return spec_metrics.pop()
    names = list_metric_names(trial.last_result for trial in trials[:_SCANNED_TRIAL_COUNT])
    if len(names) == 1:
        return names
    for name in _RAY_DEFAULT_METRICS:
        if name in names:
            return [name]
    return []


def _compute_group_statistic(group: Group, name: str) -> float | None:
    """Return the statistic `name` of `group`: `n`, `missing` or `std`."""
    if name == "n":
        return len(group.valid_values)
    if name == "missing":
        return group.missing_count
    from tunecli.analysis.statistics import summarize_values

    return summarize_values(group.valid_values).std


def _find_metric_index(key: str, query: Query, trial: TrialRecord) -> int | None:
    """Return the index of `key` in `query.metrics`. `value` is an alias for the first metric."""
    metrics = [normalize_key(metric) for metric in query.metrics]
    if normalize_key(key) in metrics:
        return metrics.index(normalize_key(key))
    if key == "value" and metrics and trial.get_setting(key) is ABSENT:
        return 0
    return None


def _disambiguate_key(condition: Condition, trials: Sequence[TrialRecord]) -> Condition:
    """Make `loss==huber` refer to the config key `loss`, even if `loss` is also the metric."""
    config_key = f"config/{condition.key}"
    if condition.is_numeric or all(trial.get_setting(config_key) is ABSENT for trial in trials):
        return condition
    return replace(condition, key=config_key)


def _get_column_value(scored_trial: ScoredTrial, key: str, query: Query) -> Any:
    """Return the value of `key` for filtering and sorting, or `ABSENT`.

    In order of precedence, `key` is a metric of `query`, a setting, a field of the last result,
    or a metric in an earlier result.
    """
    trial = scored_trial.trial
    metric_index = _find_metric_index(key, query, trial)
    if metric_index is not None:
        return scored_trial.values[metric_index]
    value = trial.get_setting(key)
    if value is ABSENT:
        value = get_nested(trial.last_result, key, ABSENT)
    if value is not ABSENT:
        return value
    (earlier_value,) = Query(metrics=(key,)).compute_values(trial)
    if earlier_value is None:
        return ABSENT
    return earlier_value


def _iterate_column(scored_trials: Sequence[ScoredTrial], key: str, query: Query) -> Iterator[Any]:
    for scored_trial in scored_trials:
        yield _get_column_value(scored_trial, key, query)


def _check_column_exists(
    key: str, option_name: str, scored_trials: Sequence[ScoredTrial], query: Query
) -> None:
    values = _iterate_column(scored_trials, key, query)
    if scored_trials and all(value is ABSENT for value in values):
        trials = [scored_trial.trial for scored_trial in scored_trials]
        known_keys = [*_list_setting_names(trials), *list_reported_metrics(trials)]
        raise _make_unknown_key_error(key, option_name, "keys", known_keys)


def _warn_if_string_unmatched(
    condition: Condition, scored_trials: Sequence[ScoredTrial], query: Query
) -> None:
    """With `!=`, a misspelt value would silently keep the trials that it was meant to exclude."""
    requested = condition.value
    if not isinstance(requested, str):
        return
    if condition.key == "status" and requested in Status.__members__:
        return
    values = _iterate_column(scored_trials, condition.key, query)
    texts = [str(to_json_value(value)) for value in values if value is not ABSENT]
    known_values = list(dict.fromkeys(texts))
    if not known_values or requested in known_values:
        return
    case_variants = [value for value in known_values if value.lower() == requested.lower()]
    if case_variants:
        hint = f" Did you mean {case_variants[0]!r}?"
    else:
        hint = format_name_suggestion(requested, known_values)
    key = condition.key.removeprefix("config/")
    listing = _format_names("values", known_values)
    emit_warning(f"No trial's {key} is {requested!r}.{hint} {listing}")


def _warn_if_number_is_string(
    condition: Condition, scored_trials: Sequence[ScoredTrial], query: Query
) -> None:
    """Ray parses an unquoted `1e-4` as a string, which looks like a number in a table."""
    if not condition.is_numeric or condition.key == "id":
        return
    numeric_strings = [
        value
        for value in _iterate_column(scored_trials, condition.key, query)
        if isinstance(value, str) and re.fullmatch(NUMERIC_TEXT_PATTERN, value)
    ]
    matches_as_string = (
        condition.operator in ("=", "==", "!=") and condition.text in numeric_strings
    )
    if numeric_strings and not matches_as_string:
        emit_warning(
            f"{condition.key} has string values such as {numeric_strings[0]!r}, "
            "which are not compared as numbers."
        )


def _resolve_status_label(condition: Condition) -> Condition:
    """Make `status=PRUNED` select the trials that a table shows as PRUNED."""
    if condition.key == "status" and condition.value in (PRUNED_LABEL, STOPPED_LABEL):
        return replace(condition, key="status_label")
    return condition


def _resolve_group_key(key: str, trials: Sequence[TrialRecord]) -> str:
    """Return the setting of `trials` that `key` names, directly or as a column's title."""
    if not trials or any(trial.get_setting(key) is not ABSENT for trial in trials):
        return key
    varied_keys = [name for trial in trials for name in get_varied_settings(trial)]
    known_keys = _list_setting_names(trials)
    resolved_key = find_key_for_title(key, varied_keys) or find_key_for_title(key, known_keys)
    if resolved_key is None:
        raise _make_unknown_key_error(key, "--group-by key", "keys", known_keys)
    return resolved_key


def _list_setting_names(trials: Sequence[TrialRecord]) -> list[str]:
    names: list[str] = []
    for trial in trials:
        names.extend(get_varied_settings(trial))
    for trial in trials[:_SCANNED_TRIAL_COUNT]:
        names.extend(flatten_dict(trial.config))
    names.extend(LABEL_NAMES)
    return list(dict.fromkeys(names))


def _sort_with_missing_last[Item](
    items: list[Item], get_value: Callable[[Item], Any], is_descending: bool
) -> list[Item]:
    """Sort `items` by `get_value`. Numbers are less than other values, which sort as text."""
    keyed_items: list[tuple[tuple[int, Any], Item]] = []
    missing_items = []
    for item in items:
        value = get_value(item)
        if value is None or value is ABSENT or (isinstance(value, float) and not is_number(value)):
            missing_items.append(item)
        elif isinstance(value, int | float):
            keyed_items.append(((0, value), item))
        else:
            keyed_items.append(((1, format_value(value)), item))
    keyed_items.sort(key=lambda keyed_item: keyed_item[0], reverse=is_descending)
    return [item for _, item in keyed_items] + missing_items


def _make_unknown_key_error(
    key: str, option_name: str, plural_noun: str, known_keys: list[str]
) -> TuneError:
    hint = format_name_suggestion(key, known_keys)
    listing = _format_names(plural_noun, known_keys)
    return TuneError(f"Unknown {option_name} {key!r}.{hint}\n{listing}")


def _format_names(plural_noun: str, names: list[str]) -> str:
    if not names:
        return f"No trial has reported any {plural_noun}."
    return f"The {plural_noun} are: {join_truncated(names, _MAX_LISTED_NAME_COUNT)}"
