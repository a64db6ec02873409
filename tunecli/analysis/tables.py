"""Converts a ranking to tables of unformatted values, for the terminal, CSV and the HTML report."""

from collections.abc import Sequence
from typing import Any

from tunecli.analysis.code_versions import count_code_versions
from tunecli.analysis.ranking import (
    NULL_TEXT,
    Group,
    Ranking,
    ScoredTrial,
    format_settings,
    get_varied_settings,
    replace_none,
)
from tunecli.analysis.records import TrialRecord, find_differing_keys
from tunecli.analysis.results import list_metric_names
from tunecli.analysis.rl_settings import is_ignored_setting
from tunecli.model.keys import ABSENT, flatten_dict, get_nested
from tunecli.model.objectives import get_number
from tunecli.model.serialization import format_value, to_json_value
from tunecli.model.tasks import remove_task_keys

#: The headers and the rows. None is an empty table cell.
Table = tuple[list[str], list[list[Any]]]

#: If the query has no metric, the trials table shows the last values of this many metrics.
_MAX_UNRANKED_METRICS = 4


def list_parameter_names(ranking: Ranking) -> list[str]:
    """Return the keys that were varied in `ranking`, then those that differ between experiments."""
    names: list[str] = []
    for scored_trial in ranking.trials:
        names.extend(get_varied_settings(scored_trial.trial))
    first_configs = [
        flatten_dict(to_json_value(experiment.trials[0].config))
        for experiment in ranking.experiments
        if experiment.trials
    ]
    backends = {experiment.rl_backend for experiment in ranking.experiments}
    for key in find_differing_keys(first_configs):
        if not all(is_ignored_setting(key, backend) for backend in backends):
            names.append(key)
    return list(remove_task_keys(dict.fromkeys(names), list(ranking.task)))


def get_setting_cell(trial: TrialRecord, name: str, null_text: str | None = NULL_TEXT) -> Any:
    """Return the setting `name` of `trial`: None if it is absent, and `null_text` if it is None."""
    varied_settings = get_varied_settings(trial)
    if name in varied_settings:
        return replace_none(varied_settings[name], null_text)
    return _to_table_value(trial.get_setting(name), null_text)


def build_trials_table(
    ranking: Ranking, scored_trials: Sequence[ScoredTrial], labels_early_stops: bool = False
) -> Table:
    """Return a table with a row for each of `scored_trials`, which are trials of `ranking`.

    With `labels_early_stops`, the status can be PRUNED or STOPPED instead of TERMINATED.
    """
    metrics = ranking.query.metrics
    unranked_metrics = []
    if not metrics:
        last_results = [scored_trial.trial.last_result for scored_trial in scored_trials]
        unranked_metrics = list_metric_names(last_results)[:_MAX_UNRANKED_METRICS]
    labels = _list_label_columns(ranking)
    parameters = list_parameter_names(ranking)
    rows = []
    for scored_trial in scored_trials:
        trial = scored_trial.trial
        row = [trial.get_label(label) for label in labels]
        if labels_early_stops:
            row[labels.index("status")] = trial.status_label
        row += [get_setting_cell(trial, name) for name in parameters]
        row += [trial.iterations, *scored_trial.values]
        row += [get_number(trial.last_result, metric) for metric in unranked_metrics]
        rows.append(row)
    metric_headers = ["iterations", *metrics, *unranked_metrics]
    # The CSV output appends a `path` column.
    parameter_headers = disambiguate_headers(parameters, [*labels, *metric_headers, "path"])
    return [*labels, *parameter_headers, *metric_headers], rows


def build_groups_table(
    ranking: Ranking,
    groups: Sequence[Group],
    machine_readable: bool = False,
    null_text: str | None = NULL_TEXT,
) -> Table:
    """Return a table with the settings and statistics of each group.

    Args:
        ranking: The ranking that `groups` belong to.
        groups: The groups to include.
        machine_readable: Whether to give the confidence interval as two numbers instead of text,
            and to add the minimum, the maximum and the list of values.
        null_text: The value for a setting that is None.
    """
    from tunecli.analysis.statistics import compute_group_interval, summarize_values

    all_keys = dict.fromkeys(key for group in groups for key in group.key)
    keys = list(remove_task_keys(all_keys, list(ranking.task)))
    shows_experiment = "experiment" not in keys and (ranking.has_multiple_experiments or not keys)
    statistic_headers = ["n", "missing", "mean", "std", "median"]
    aggregate = ranking.query.aggregate
    if aggregate == "iqm":
        statistic_headers.append("iqm")
    if machine_readable:
        statistic_headers += ["ci95_low", "ci95_high", "min", "max", "values"]
    elif aggregate == "mean":
        statistic_headers.append("95% interval")
    else:
        statistic_headers.append(f"95% interval of {aggregate}")
    statistic_headers += [f"{aggregate} {metric}" for metric in ranking.query.metrics[1:]]
    headers = disambiguate_headers(keys, statistic_headers) + statistic_headers
    if shows_experiment:
        headers.insert(0, "experiment")

    rows = []
    for group in groups:
        summary = summarize_values(group.valid_values)
        row = [_get_group_setting(group, key, null_text) for key in keys]
        row += [summary.n, group.missing_count, summary.mean, summary.std, summary.median]
        if aggregate == "iqm":
            row.append(group.values[0])
        interval = compute_group_interval(group, aggregate)
        if machine_readable:
            low, high = interval or (None, None)
            row += [low, high, summary.min, summary.max, group.valid_values]
        else:
            row.append(format_interval(interval))
        row += group.values[1:]
        if shows_experiment:
            row.insert(0, group.experiment)
        rows.append(row)
    return headers, rows


def build_differences_table(ranking: Ranking) -> Table:
    """Return a table with the significance test of each compared pair of groups in `ranking`."""
    from tunecli.analysis.statistics import compare_groups

    rows: list[list[Any]] = []
    for comparison in compare_groups(ranking):
        if not comparison.has_variance:
            conclusion = "identical runs: is the seed used?"
        elif comparison.is_significant:
            conclusion = "larger than noise"
        else:
            conclusion = "could be noise"
        rows.append(
            [
                ranking.format_group_label_with_missing(comparison.first),
                ranking.format_group_label_with_missing(comparison.second),
                comparison.difference,
                float(f"{comparison.p_adjusted:.2g}"),
                conclusion,
                "paired" if comparison.is_paired else "Welch",
                round(comparison.probability_of_improvement, 3),
            ]
        )
    return ["group", "against", "difference", "adjusted p", "verdict", "test", "P(better)"], rows


def build_experiments_table(ranking: Ranking) -> Table:
    """Return a table with the best value of each experiment in `ranking`, and its settings."""
    trials_by_experiment: dict[str, list[ScoredTrial]] = {
        experiment.name: [] for experiment in ranking.experiments
    }
    for scored_trial in ranking.trials:
        trials_by_experiment[scored_trial.trial.experiment].append(scored_trial)
    parameters = list_parameter_names(ranking)
    rows: list[list[Any]] = []
    for experiment in ranking.experiments:
        scored_trials = trials_by_experiment[experiment.name]
        experiment_ranking = Ranking([experiment], ranking.query, scored_trials, task=ranking.task)
        best = experiment_ranking.best_group or experiment_ranking.best_trial
        if best is None:
            rows.append([experiment.name, len(scored_trials), None, None])
            continue
        settings = ""
        if experiment_ranking.best_trial:
            settings = _format_parameters(experiment_ranking.best_trial.trial, parameters)
        rows.append([experiment.name, len(scored_trials), best.values[0], settings])
    return ["experiment", "trials", f"best {ranking.query.metric}", "with"], rows


def build_schedule_table(trial: TrialRecord) -> Table:
    """Return a table of the PBT phases of `trial`, with a column for each varied or mutated key."""
    configs = [flatten_dict(to_json_value(phase.config)) for phase in trial.schedule]
    changed_keys = {*trial.varied, *find_differing_keys(configs)}
    keys = [key for key in configs[-1] if key in changed_keys]
    rows = []
    for phase, config in zip(trial.schedule, configs, strict=True):
        values = [replace_none(config.get(key, "")) for key in keys]
        rows.append([phase.trial, f"{phase.first}-{phase.last}", *values])
    return ["trained in", "iterations", *keys], rows


def _list_label_columns(ranking: Ranking) -> list[str]:
    labels = ["id"]
    if ranking.has_multiple_experiments:
        labels.append("experiment")
    labels.append("status")
    if ranking.has_repeats:
        labels.append("repeat")
    if len(count_code_versions(scored_trial.trial for scored_trial in ranking.trials)) > 1:
        labels.append("code_version")
    return labels


def disambiguate_headers(config_keys: Sequence[str], other_headers: Sequence[str]) -> list[str]:
    """Prefix with `config/` each of `config_keys` that is also another header, such as `loss`."""
    return [f"config/{key}" if key in other_headers else key for key in config_keys]


def _to_table_value(value: Any, null_text: str | None) -> Any:
    if value is ABSENT:
        return None
    return replace_none(value, null_text)


def _get_group_setting(group: Group, key: str, null_text: str | None) -> Any:
    if key in group.key:
        return replace_none(group.key[key], null_text)
    # Only another experiment or branch varies `key`, so the members have a constant or no value.
    config = group.members[0].trial.config
    return _to_table_value(get_nested(config, key, ABSENT), null_text)


def format_interval(interval: tuple[float, float] | None) -> str | None:
    """Return `interval` as `LOW to HIGH`, or None for None."""
    if interval is None:
        return None
    low, high = interval
    return f"{format_value(low)} to {format_value(high)}"


def _format_parameters(trial: TrialRecord, keys: Sequence[str]) -> str:
    """Return the config values of `trial` at `keys`, and its varied settings, as `key=value`."""
    settings = {}
    for key in keys:
        value = get_nested(trial.config, key, ABSENT)
        if value is not ABSENT:
            settings[key] = value
    settings.update(get_varied_settings(trial))
    return ", ".join(format_settings(settings))
