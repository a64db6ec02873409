"""Groups and ranks the trials for which a query has been evaluated, and selects the best."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from tunecli.analysis.groups import Group as Group
from tunecli.analysis.groups import ScoredTrial as ScoredTrial
from tunecli.analysis.groups import build_group
from tunecli.analysis.pooling import PooledConfig, pool_config
from tunecli.analysis.query import Query
from tunecli.analysis.records import ExperimentRecord, TrialRecord
from tunecli.model.eligibility import Eligibility, describe_basis
from tunecli.model.keys import ABSENT
from tunecli.model.objectives import Objective, find_best_indices, is_number
from tunecli.model.serialization import format_value
from tunecli.model.tasks import (
    ScoreScale,
    encode_settings,
    format_task_label,
    get_config_id,
    get_task_id,
    get_task_values,
    remove_task_keys,
)

#: How a setting of None is displayed. An empty table cell means that the setting is absent.
NULL_TEXT = "null"


class Ranking:
    """Ranks `scored_trials`, which belong to `experiments`, by the objectives of `query`.

    Trials are grouped by the keys in `group_by` or, without keys, by search point if there are
    repeats. A group never spans tasks. `task` is the task's values, for an item of `tasks`.

    Attributes:
        task_keys: The config keys that define tasks.
        tasks: If there are `task_keys`, a ranking of each task's trials.
        trials, groups: Best first by the first objective, which is normalised if there are
            several tasks; in the given order if there is no objective.
        best_trial, best_group: None unless the query has exactly one objective. With several
            tasks, they belong to `best_config`.
        pareto_trials, pareto_groups: Empty unless the query has several objectives.
    """

    def __init__(
        self,
        experiments: Sequence[ExperimentRecord],
        query: Query,
        scored_trials: Sequence[ScoredTrial],
        group_by: Sequence[str] = (),
        task: dict[str, Any] | None = None,
    ) -> None:
        self.experiments = experiments
        self.query = query
        self.task = task or {}
        self.is_single_trial = len(experiments) == 1 and experiments[0].is_single_trial
        specifies_repeats = any(experiment.repeats > 1 for experiment in experiments)
        self.has_repeats = specifies_repeats and not self.is_single_trial
        self.task_keys = get_task_keys(experiments, query)
        self._group_by = group_by
        self._unsorted_trials = scored_trials
        for scored_trial in scored_trials:
            scored_trial.eligibility = _get_eligibility(scored_trial.trial, query)

        self.tasks: list[Ranking] = []
        if self.task_keys and task is None:
            self.tasks = self._rank_tasks(scored_trials)
        self.trials: list[ScoredTrial] = []
        self.groups: list[Group] = []
        self.best_group: Group | None = None
        self.best_trial: ScoredTrial | None = None
        self.pareto_groups: list[Group] = []
        self.pareto_trials: list[ScoredTrial] = []
        if self.has_multiple_tasks:
            self._rank_across_tasks()
        else:
            self._rank_within_task()

    @property
    def has_multiple_tasks(self) -> bool:
        """Whether the raw values of `trials` have different scales, and so are not comparable."""
        return len(self.tasks) > 1

    @property
    def task_label(self) -> str:
        """The values of `task`, as `env=CartPole-v1`."""
        return format_task_label(self.task)

    @cached_property
    def scales(self) -> list[ScoreScale]:
        """For each objective, the scale that normalises the values of this one task's `trials`."""
        return [
            ScoreScale.from_values((trial.values[index] for trial in self.trials), objective)
            for index, objective in enumerate(self.query.objectives)
        ]

    @cached_property
    def configs(self) -> list[PooledConfig]:
        """Each config's normalised scores over all tasks, best first. Empty without a mode."""
        if not self.query.modes:
            return []
        task_rankings = self.split_by_task()
        members_by_config: dict[tuple[str, str], dict[int, list[ScoredTrial]]] = {}
        for task_index, task_ranking in enumerate(task_rankings):
            for scored_trial in task_ranking._unsorted_trials:
                members_by_task = members_by_config.setdefault(
                    self._get_config_id(scored_trial), {}
                )
                members_by_task.setdefault(task_index, []).append(scored_trial)
        scales = [task_ranking.scales for task_ranking in task_rankings]
        configs = []
        for members_by_task in members_by_config.values():
            groups = {
                index: self._build_group(members) for index, members in members_by_task.items()
            }
            key = remove_task_keys(_get_common_settings(list(groups.values())), self.task_keys)
            configs.append(pool_config(key, groups, scales, self.query.aggregate))
        return _sort_best_first(configs, self._normalised_objectives)

    @property
    def best_config(self) -> PooledConfig | None:
        """The best of `configs`, if there is exactly one objective. It may lack some tasks."""
        if self.query.objective is None:
            return None
        return next(iter(self.pareto_configs), None)

    @cached_property
    def pareto_configs(self) -> list[PooledConfig]:
        """The Pareto front of `configs` or, with one objective, the best."""
        return _select_optimal(self.configs, self._normalised_objectives)

    def describe_basis(self) -> list[str]:
        """Return a line that says among which trials the best was chosen, unless all competed."""
        eligibilities = [trial.eligibility for trial in self.trials if is_number(trial.value)]
        if set(eligibilities) == {Eligibility.INFEASIBLE}:
            return ["No best trial: none meets the constraints"]
        return describe_basis(eligibilities, self.has_repeats)

    def split_by_task(self) -> list[Ranking]:
        """Return rankings within which raw values are comparable: `tasks`, or just this one."""
        if self.has_multiple_tasks:
            return self.tasks
        return [self]

    def build_point_groups(self) -> list[Group]:
        """Return `groups` as it would be with repeats or `group_by`, for one task's ranking."""
        members_by_group: dict[tuple[str, str], list[ScoredTrial]] = {}
        for scored_trial in self._unsorted_trials:
            trial = scored_trial.trial
            group_id = trial.point_key
            if self._group_by:
                group_id = encode_settings(_get_group_settings(trial, self._group_by))
            members_by_group.setdefault((trial.experiment, group_id), []).append(scored_trial)
        groups = [self._build_group(members) for members in members_by_group.values()]
        return _sort_best_first(groups, self.query.objectives)

    @property
    def has_multiple_experiments(self) -> bool:
        """Whether labels must include the experiment name to be unique."""
        return len(self.experiments) > 1

    def format_group_label(self, group: Group | PooledConfig) -> str:
        """Return the settings of `group` as `key=value` pairs. A single string omits its key.

        The ranking of one task omits the task's keys.
        """
        settings = remove_task_keys(group.key, list(self.task))
        values = list(settings.values())
        if len(values) == 1 and isinstance(values[0], str) and values[0]:
            parts = [format_value(values[0])]
        else:
            parts = format_settings(settings)
        if self.has_multiple_experiments or not parts:
            parts.insert(0, format_value(group.experiment))
        return ", ".join(parts)

    def format_group_label_with_missing(self, group: Group | PooledConfig) -> str:
        """Return the label of `group` and its missing count, since missing trials bias the mean."""
        label = self.format_group_label(group)
        if group.missing_count:
            label += f" ({group.missing_count} missing)"
        return label

    def format_trial_name(self, trial: TrialRecord) -> str:
        """Return the id of `trial`, prefixed with its experiment's name if there are several."""
        if self.has_multiple_experiments:
            return format_value(f"{trial.experiment}/{trial.id}")
        return format_value(trial.id)

    def format_trial_legend(self, trial: TrialRecord) -> str:
        """Return the name of `trial` followed by its varied settings."""
        settings = format_settings(get_varied_settings(trial))
        return " ".join([self.format_trial_name(trial), *settings])

    @property
    def _normalised_objectives(self) -> list[Objective]:
        return [Objective(objective.metric, "max") for objective in self.query.objectives]

    def _rank_tasks(self, scored_trials: Sequence[ScoredTrial]) -> list[Ranking]:
        trials_by_task: dict[str, list[ScoredTrial]] = {}
        for scored_trial in scored_trials:
            task_id = get_task_id(scored_trial.trial.config, self.task_keys)
            trials_by_task.setdefault(task_id, []).append(scored_trial)
        rankings = []
        for members in trials_by_task.values():
            task = get_task_values(members[0].trial.config, self.task_keys)
            rankings.append(Ranking(self.experiments, self.query, members, self._group_by, task))
        return rankings

    def _rank_within_task(self) -> None:
        objectives = self.query.objectives
        self.trials = _sort_best_first(self._unsorted_trials, objectives)
        if self.query.metrics and (self._group_by or self.has_repeats):
            self.groups = self.build_point_groups()
        if self.has_repeats and not self._group_by:
            self._count_unstarted_repeats()
        optimal_groups = _select_optimal(self.groups, objectives)
        if self.query.objective is not None:
            self.best_group = next(iter(optimal_groups), None)
            candidates = self._unsorted_trials
            if self.has_repeats and self.best_group:
                # One lucky seed must not beat a config that is better on average.
                candidates = self.best_group.members
            self.best_trial = next(iter(_select_optimal(candidates, objectives)), None)
            return
        self.pareto_groups = optimal_groups
        if self.has_repeats:
            for group in optimal_groups:
                self.pareto_trials.extend(group.valid_members)
        else:
            self.pareto_trials = _select_optimal(self.trials, objectives)

    def _rank_across_tasks(self) -> None:
        self.trials = list(self._unsorted_trials)
        self.groups = [group for task in self.tasks for group in task.groups]
        if not self.query.modes:
            return
        sort_keys = {}
        for task in self.tasks:
            items: list[ScoredTrial | Group] = [*task.trials, *task.groups]
            for item in items:
                score = task.scales[0].normalise_value(item.values[0])
                sort_keys[item] = _get_sort_key(item, score, self._normalised_objectives[0])
        self.trials.sort(key=sort_keys.__getitem__)
        self.groups.sort(key=sort_keys.__getitem__)

        groups_by_member = {member: group for group in self.groups for member in group.members}
        optimal_groups = [
            group for config in self.pareto_configs for group in config.groups.values()
        ]
        if self.query.objective is None:
            self.pareto_trials = [
                member for group in optimal_groups for member in group.valid_members
            ]
            if self.groups:
                groups = [groups_by_member[member] for member in self.pareto_trials]
                self.pareto_groups = list(dict.fromkeys(groups))
        elif optimal_groups:
            members = min(
                (group.members for group in optimal_groups if group.valid_members),
                key=lambda members: members[0].trial.stopped_early,
            )
            for best_trial in _select_optimal(members, self.query.objectives):
                self.best_trial = best_trial
                self.best_group = groups_by_member.get(best_trial)

    def _get_config_id(self, scored_trial: ScoredTrial) -> tuple[str, str]:
        trial = scored_trial.trial
        if self._group_by:
            settings = _get_group_settings(trial, self._group_by)
            config_id = encode_settings(remove_task_keys(settings, self.task_keys))
        else:
            config_id = get_config_id(trial.config_key, trial.variant, trial.varied, self.task_keys)
        return trial.experiment, config_id

    def _build_group(self, members: list[ScoredTrial]) -> Group:
        settings = get_varied_settings(members[0].trial)
        if self._group_by:
            settings = _get_group_settings(members[0].trial, self._group_by)
        return build_group(self.task | settings, members, self.query)

    def _count_unstarted_repeats(self) -> None:
        # The experiments' trials are counted, not the members, which a filter may have reduced.
        expected_counts = {}
        created_counts: Counter[tuple[str, str]] = Counter()
        for experiment in self.experiments:
            expected_counts[experiment.name] = experiment.repeats
            for trial in experiment.trials:
                created_counts[trial.experiment, trial.point_key] += 1
        for group in self.groups:
            trial = group.members[0].trial
            created_count = created_counts[trial.experiment, trial.point_key]
            group.unstarted_count = max(0, expected_counts[trial.experiment] - created_count)


def get_task_keys(experiments: Sequence[ExperimentRecord], query: Query) -> tuple[str, ...]:
    """Return the task keys of `query` or, by default, those of any of `experiments`."""
    if query.task_keys is not None:
        return query.task_keys
    return tuple(dict.fromkeys(key for experiment in experiments for key in experiment.task_keys))


def get_varied_settings(trial: TrialRecord) -> dict[str, Any]:
    """Return the config values that the search varied for `trial`, and its variant, if any."""
    if trial.variant is None:
        return trial.varied
    return {"variant": trial.variant, **trial.varied}


def format_settings(settings: dict[str, Any]) -> list[str]:
    """Return a `key=value` string for each item of `settings`."""
    return [
        f"{format_value(key)}={format_value(replace_none(value))}"
        for key, value in settings.items()
    ]


def replace_none(value: Any, null_text: str | None = NULL_TEXT) -> Any:
    """Return `null_text` if `value` is None, otherwise `value`."""
    if value is None:
        return null_text
    return value


def _get_eligibility(trial: TrialRecord, query: Query) -> Eligibility:
    """A trial need not have reached the full length unless `query` asks for its final value."""
    if trial.eligibility is Eligibility.PARTIAL and (query.at or query.scope != "last"):
        return Eligibility.ELIGIBLE
    return trial.eligibility


def _get_penalty(item: ScoredTrial | Group | PooledConfig) -> tuple[int, float]:
    if isinstance(item, ScoredTrial):
        return 0, 0.0
    return item.penalty


def _get_sort_key(
    item: ScoredTrial | Group | PooledConfig, value: float | None, objective: Objective
) -> tuple[bool, int, tuple[int, float], float]:
    """Return a key that sorts `item`, whose value is `value`, after the better items."""
    has_value, score = objective.rank(value)
    return not has_value, -item.eligibility, _get_penalty(item), -score


def _sort_best_first[Item: (ScoredTrial, Group, PooledConfig)](
    items: Iterable[Item], objectives: Sequence[Objective]
) -> list[Item]:
    if not objectives:
        return list(items)
    return sorted(items, key=lambda item: _get_sort_key(item, item.values[0], objectives[0]))


def _select_optimal[Item: (ScoredTrial, Group, PooledConfig)](
    items: Sequence[Item], objectives: Sequence[Objective]
) -> list[Item]:
    rows = [item.values for item in items]
    penalties = [_get_penalty(item) for item in items]
    eligibilities = [item.eligibility for item in items]
    return [items[index] for index in find_best_indices(rows, objectives, penalties, eligibilities)]


def _get_common_settings(groups: list[Group]) -> dict[str, Any]:
    """Omit the settings that an `eval` computed from the task, and so differ among `groups`."""
    return {
        key: value
        for key, value in groups[0].key.items()
        if len({encode_settings({key: group.key.get(key)}) for group in groups}) == 1
    }


def _get_group_settings(trial: TrialRecord, group_by: Sequence[str]) -> dict[str, Any]:
    settings = {}
    for key in group_by:
        value = trial.get_setting(key)
        if value is ABSENT:
            value = None
        settings[key] = value
    return settings
