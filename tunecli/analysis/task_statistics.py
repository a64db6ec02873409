"""The statistics of pooled configs, as tables and as JSON."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from tunecli.analysis import bootstrap
from tunecli.analysis.bootstrap import Estimate
from tunecli.analysis.pooling import PooledConfig
from tunecli.analysis.query import AGGREGATES, Aggregate
from tunecli.analysis.ranking import Ranking, replace_none
from tunecli.analysis.tables import Table, disambiguate_headers, format_interval

#: The normalised scores at which performance profiles are evaluated.
PROFILE_THRESHOLDS = tuple(step / 50 for step in range(51))
#: Each bootstrap takes milliseconds, so only this many of the best configs get intervals.
_MAX_CONFIGS_WITH_INTERVALS = 100
#: Only this many of the best configs get a profile and a probability of improvement.
_MAX_COMPARED_CONFIGS = 10


class Improvement(Struct, frozen=True):
    """Holds the probability that a run of `first` beats a run of `second` on a random task."""

    first: PooledConfig
    second: PooledConfig
    probability: Estimate


def estimate_configs(configs: Sequence[PooledConfig]) -> list[dict[Aggregate, Estimate]]:
    """Return every aggregate of each of `configs`, or an empty dict for one without scores."""
    estimates: list[dict[Aggregate, Estimate]] = []
    for index, config in enumerate(configs):
        scores = list(config.scores.values())
        if scores:
            has_intervals = index < _MAX_CONFIGS_WITH_INTERVALS
            estimates.append(bootstrap.estimate_aggregates(scores, has_intervals))
        else:
            estimates.append({})
    return estimates


def estimate_improvements(ranking: Ranking) -> list[Improvement]:
    """Compare the best of `ranking.configs` with each of the next, on the tasks that both have."""
    improvements = []
    for other in ranking.configs[1:_MAX_COMPARED_CONFIGS]:
        best = ranking.configs[0]
        task_indices = [index for index in best.scores if index in other.scores]
        if task_indices:
            probability = bootstrap.estimate_improvement(
                [best.scores[index] for index in task_indices],
                [other.scores[index] for index in task_indices],
            )
            improvements.append(Improvement(best, other, probability))
    return improvements


def estimate_config_profile(config: PooledConfig) -> list[Estimate]:
    """Return the fraction of the runs of `config` above each of `PROFILE_THRESHOLDS`."""
    if not config.scores:
        return []
    return bootstrap.estimate_profile(list(config.scores.values()), PROFILE_THRESHOLDS)


def build_configs_table(
    ranking: Ranking, configs: Sequence[PooledConfig], machine_readable: bool = False
) -> Table:
    """Return a table of the normalised scores of `configs`, which belong to `ranking`.

    If `machine_readable`, every aggregate has its interval, as two numbers. Otherwise only the
    query's aggregate has one, as text.
    """
    aggregate = ranking.query.aggregate
    keys = list(dict.fromkeys(key for config in configs for key in config.key))
    statistic_headers = ["tasks", "n", "missing", *AGGREGATES]
    if machine_readable:
        statistic_headers += [f"{name}_{bound}" for name in AGGREGATES for bound in ("low", "high")]
    else:
        statistic_headers.append(f"95% interval of {aggregate}")
    statistic_headers += [f"{aggregate} {metric}" for metric in ranking.query.metrics[1:]]
    shows_experiment = "experiment" not in keys and (ranking.has_multiple_experiments or not keys)
    headers = disambiguate_headers(keys, statistic_headers) + statistic_headers
    if shows_experiment:
        headers.insert(0, "experiment")

    rows = []
    for config, estimates in zip(configs, estimate_configs(configs), strict=True):
        row: list[Any] = [config.experiment] if shows_experiment else []
        row += [replace_none(config.key[key]) if key in config.key else None for key in keys]
        row += [len(config.scores), _count_runs(config), config.missing_count]
        row += [estimates[name].value if estimates else None for name in AGGREGATES]
        intervals = {name: estimate.ci95 for name, estimate in estimates.items()}
        if machine_readable:
            for name in AGGREGATES:
                row += intervals.get(name) or (None, None)
        else:
            row.append(format_interval(intervals.get(aggregate)))
        rows.append([*row, *config.values[1:]])
    return headers, rows


def build_improvements_table(ranking: Ranking) -> Table:
    """Return a table with a row for each item of `estimate_improvements(ranking)`."""
    rows = [
        [
            ranking.format_group_label(improvement.first),
            ranking.format_group_label(improvement.second),
            improvement.probability.value,
            format_interval(improvement.probability.ci95),
        ]
        for improvement in estimate_improvements(ranking)
    ]
    return ["config", "against", "P(better)", "95% interval"], rows


def build_pooled_json(ranking: Ranking, max_count: int | None) -> dict[str, Any]:
    """Return the JSON keys `configs`, with at most `max_count` items, and `improvements`."""
    configs = ranking.configs[:max_count]
    objects = []
    for index, estimates in enumerate(estimate_configs(configs)):
        config = configs[index]
        config_json = _identify_config(config)
        config_json["tasks"] = len(config.scores)
        config_json["n"] = _count_runs(config)
        config_json["missing"] = config.missing_count
        for name in AGGREGATES:
            config_json[name] = asdict(estimates[name]) if estimates else None
        if index < _MAX_COMPARED_CONFIGS:
            profile = zip(PROFILE_THRESHOLDS, estimate_config_profile(config), strict=False)
            config_json["profile"] = [
                {"threshold": threshold, **asdict(estimate)} for threshold, estimate in profile
            ]
        objects.append(config_json)
    improvements = [
        {
            "a": _identify_config(improvement.first),
            "b": _identify_config(improvement.second),
            **asdict(improvement.probability),
        }
        for improvement in estimate_improvements(ranking)
    ]
    return {"configs": objects, "improvements": improvements}


def _identify_config(config: PooledConfig) -> dict[str, Any]:
    return {"experiment": config.experiment, "key": config.key}


def _count_runs(config: PooledConfig) -> int:
    return sum(map(len, config.scores.values()))
