"""Scored trials, and groups of them in which runs with equal seeds count once."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from tunecli.analysis.query import Aggregate, Query
from tunecli.analysis.records import TrialRecord, emit_warning
from tunecli.model.eligibility import Eligibility
from tunecli.model.objectives import Penalty, compute_mean, is_number
from tunecli.model.serialization import format_value
from tunecli.model.trial import Status

#: The config key that overrides a trial's seed, in the RL algorithms and the `{seed}` placeholder.
SEED_KEY = "seed"


class ScoredTrial(Struct, eq=False):
    """Pairs a trial with its values for a query."""

    trial: TrialRecord
    #: One value for each metric of the query.
    values: tuple[float | None, ...]
    #: Set by `Ranking`.
    eligibility: Eligibility = Eligibility.ELIGIBLE

    @property
    def value(self) -> float | None:
        """The value of the first metric, or None if the query has no metric."""
        if not self.values:
            return None
        return self.values[0]


class Group(Struct, eq=False):
    """Holds the trials of one experiment that share a search point or the `--group-by` values."""

    experiment: str
    #: The settings that the members share.
    key: dict[str, Any]
    members: list[ScoredTrial]
    #: For each metric, the query's aggregate of the members that have a value other than NaN.
    values: tuple[float | None, ...] = ()
    #: The number of repeats for which no trial was created, for example because a budget ran out.
    unstarted_count: int = 0
    #: The number of missing members that failed or diverged, and were not merely cut short.
    failed_count: int = 0

    @property
    def valid_members(self) -> list[ScoredTrial]:
        """The members whose value of the first metric is neither None nor NaN."""
        return [member for member in self.members if is_number(member.value)]

    @property
    def independent_members(self) -> list[ScoredTrial]:
        """The first of `valid_members` with each seed."""
        return [members[0] for members in group_by_seed(self.valid_members).values()]

    @property
    def valid_values(self) -> list[float]:
        """The first metric's value for each seed, in the order of `independent_members`."""
        return list(self.get_values_by_seed().values())

    @property
    def missing_members(self) -> list[ScoredTrial]:
        """The members whose value of the first metric is None or NaN."""
        return [member for member in self.members if not is_number(member.value)]

    @property
    def missing_count(self) -> int:
        """The number of missing members and unstarted repeats."""
        return len(self.missing_members) + self.unstarted_count

    @property
    def eligibility(self) -> Eligibility:
        """The highest eligibility of `members`."""
        return max(member.eligibility for member in self.members)

    @property
    def penalty(self) -> Penalty:
        """Ranks the group below those with a smaller fraction of failed runs."""
        return 0, self.failed_count / len(self.members)

    def get_values_by_seed(self, metric_index: int = 0) -> dict[str, float]:
        """Return each seed's mean of the metric at `metric_index`, without None and NaN."""
        scored_members = [
            member for member in self.members if is_number(member.values[metric_index])
        ]
        values = {}
        for seed, members in group_by_seed(scored_members).items():
            value = members[0].values[metric_index]
            if len(members) > 1:
                value = compute_mean(member.values[metric_index] for member in members)
            if value is not None:
                values[seed] = value
        return values


def build_group(key: dict[str, Any], members: list[ScoredTrial], query: Query) -> Group:
    """Return the group of `members`, which share the settings `key` and were scored by `query`."""
    group = Group(members[0].trial.experiment, key, members)
    group.failed_count = sum(_has_failed(member, query) for member in members)
    group.values = tuple(
        aggregate_values(list(group.get_values_by_seed(index).values()), query.aggregate)
        for index in range(len(query.metrics))
    )
    return group


def aggregate_values(values: Sequence[float], aggregate: Aggregate) -> float | None:
    """Return the mean, median or interquartile mean of `values`, or None if there are none."""
    if aggregate == "mean" or not values:
        return compute_mean(values)
    if aggregate == "median":
        from statistics import median

        return median(values)
    from scipy.stats import trim_mean

    return float(trim_mean(values, 0.25))


def group_by_seed(scored_trials: Iterable[ScoredTrial]) -> dict[str, list[ScoredTrial]]:
    """Return `scored_trials` by an id that is equal for runs with the same seed."""
    trials_by_seed: dict[str, list[ScoredTrial]] = {}
    for scored_trial in scored_trials:
        trials_by_seed.setdefault(_get_seed_id(scored_trial.trial), []).append(scored_trial)
    return trials_by_seed


def warn_of_equal_seeds(groups: Iterable[Group]) -> None:
    """Warn if any of `groups` has several runs with one seed, since its `n` is then lower."""
    if any(len(group.independent_members) < len(group.valid_members) for group in groups):
        emit_warning(
            f"Runs of a group with the same {SEED_KEY!r} in their config are not independent, so "
            "they are averaged and counted once. For independent repeats, remove that key."
        )


def _get_seed_id(trial: TrialRecord) -> str:
    config_seed = trial.config.get(SEED_KEY)
    if config_seed is None:
        if trial.seed is None:
            return f"unknown:{trial.directory}"
        return f"trial:{trial.seed}"
    if SEED_KEY in trial.varied:
        return f"config:{format_value(config_seed)}"
    # With one seed for the entire search, only the repeats of one config are duplicates.
    return f"config:{format_value(config_seed)}:{trial.point_key}"


def _has_failed(scored_trial: ScoredTrial, query: Query) -> bool:
    if is_number(scored_trial.value):
        return False
    trial = scored_trial.trial
    if trial.status is Status.ERROR:
        return True
    if trial.status is not Status.TERMINATED or trial.stopped_early:
        return False
    # A run that was too short to reach `--at` has not failed, but one that reported NaN has.
    return query.at is None or scored_trial.value is not None
