"""`--baseline`: matches each config with the same config in an earlier run, and reports changes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from tunecli.analysis.filters import Condition
from tunecli.analysis.groups import SEED_KEY, Group, ScoredTrial, build_group
from tunecli.analysis.loader import read_experiments
from tunecli.analysis.query import Query
from tunecli.analysis.query_execution import check_metric_reported, rank_trials
from tunecli.analysis.ranking import Ranking, format_settings, get_task_keys, get_varied_settings
from tunecli.analysis.records import ExperimentRecord, join_truncated
from tunecli.analysis.tables import Table, format_interval
from tunecli.analysis.tolerance import parse_tolerance
from tunecli.model.errors import TuneError
from tunecli.model.keys import ABSENT
from tunecli.model.serialization import format_value
from tunecli.model.tasks import encode_settings

if TYPE_CHECKING:
    from tunecli.analysis.regressions import Change

_MAX_LISTED_CONFIGS = 5


class ConfigChange(Struct, frozen=True):
    """Holds how `metric` changed for the config with the settings `key` in `experiment`."""

    experiment: str
    key: dict[str, Any]
    metric: str
    change: Change

    @property
    def label(self) -> str:
        """The settings as `key=value` pairs or, if there are none, the experiment's name."""
        return ", ".join(format_settings(self.key)) or format_value(self.experiment)

    def describe_change(self) -> str:
        """Return one line with the config, both values, the interval and the status."""
        change = self.change
        value = "missing" if change.value is None else format_value(change.value)
        baseline = "missing" if change.baseline is None else format_value(change.baseline)
        text = f"{self.label}: {format_value(self.metric)} is {value}, and was {baseline}"
        if change.ci95 is not None:
            text += f" (95% interval of the change: {format_interval(change.ci95)})"
        return f"{text}: {change.status}"

    def to_json(self) -> dict[str, Any]:
        """Return the CHANGE object of docs/analyze.md."""
        change = self.change
        return {
            "experiment": self.experiment,
            "key": self.key,
            "metric": self.metric,
            "baseline": change.baseline,
            "value": change.value,
            "difference": change.difference,
            "ci95": change.ci95,
            "p": change.p,
            "paired": change.is_paired,
            "verdict": change.status.value,
        }


class BaselineReport(Struct):
    """Holds the result of a comparison with a baseline."""

    #: The directories of the earlier experiments.
    paths: list[str] = []
    #: The regressions are first.
    changes: list[ConfigChange] = []
    #: Messages on the configs that were not judged.
    notes: list[str] = []
    #: Why some experiment could not be judged at all. The gate must not pass then.
    errors: list[str] = []

    @property
    def regressions(self) -> list[ConfigChange]:
        """The items of `changes` that fail the gate."""
        return [item for item in self.changes if item.change.is_regression]

    @property
    def exit_status(self) -> int:
        """1 if there are `regressions`, else 2 if there are `errors`, else 0."""
        if self.regressions:
            return 1
        return TuneError.exit_status if self.errors else 0

    def build_table(self) -> Table:
        """Return a table with a row for each of `changes`."""
        headers = ["config", "baseline", "value", "95% interval of change", "p", "verdict"]
        has_several_experiments = len({item.experiment for item in self.changes}) > 1
        has_several_metrics = len({item.metric for item in self.changes}) > 1
        rows = []
        for item in self.changes:
            change = item.change
            label = item.label
            if has_several_experiments and item.key:
                label = f"{item.experiment}, {label}"
            if has_several_metrics:
                label += f": {item.metric}"
            p = None if change.p is None else float(f"{change.p:.2g}")
            interval = format_interval(change.ci95)
            rows.append([label, change.baseline, change.value, interval, p, change.status.value])
        return headers, rows

    def to_json(self) -> dict[str, Any]:
        """Return the keys `regressions` and `baseline` of the JSON output."""
        return {
            "regressions": [item.to_json() for item in self.regressions],
            "baseline": {
                "paths": self.paths,
                "changes": [item.to_json() for item in self.changes],
                "notes": self.notes,
                "errors": self.errors,
            },
        }


class Baseline:
    """The earlier experiments at `location`. Raises TuneError if an argument is invalid.

    Args:
        location: A path or URL of an experiment, or of a directory of experiments.
        tolerance: An amount such as `0.5`, a percentage such as `"2%"`, or None.
    """

    def __init__(self, location: str, tolerance: str | float | None = None) -> None:
        self._location = location
        self._tolerance = parse_tolerance(tolerance)
        self._experiments = read_experiments([location])

    def select_experiment(self, name: str, excluded_path: str | None = None) -> ExperimentRecord:
        """Return the newest run, except `excluded_path`; if there are several names, of `name`."""
        candidates = [item for item in self._experiments if item.path != excluded_path]
        if not candidates:
            raise TuneError(f"The baseline {self._location} has no run other than {excluded_path}.")
        names = dict.fromkeys(map(_get_recorded_name, candidates))
        if len(names) > 1:
            candidates = [item for item in candidates if _get_recorded_name(item) == name]
        if not candidates:
            raise TuneError(
                f"The baseline {self._location} has no experiment called {name!r}. "
                f"Pass the directory of one of: {', '.join(names)}"
            )
        return max(candidates, key=lambda item: item.created)

    def check_metrics(self, experiment: ExperimentRecord, metrics: Sequence[str]) -> None:
        """Raise TuneError unless the earlier `experiment` reported all `metrics`."""
        try:
            for metric in metrics:
                check_metric_reported(metric, "metric", experiment.trials)
        except TuneError as error:
            raise TuneError(f"In the baseline {experiment.path}: {error}") from None

    def compare_ranking(
        self, ranking: Ranking, conditions: Sequence[Condition] = (), group_by: Sequence[str] = ()
    ) -> BaselineReport:
        """Compare each experiment of `ranking` with its baseline, under the same query.

        `conditions` and `group_by` are those with which `ranking` was built.
        """
        from tunecli.analysis.regressions import ChangeStatus, Sample, judge_changes

        query = ranking.query
        if not query.objectives:
            raise TuneError("--baseline needs a metric and a direction: add --metric and --mode.")
        trials_by_experiment: dict[str, list[ScoredTrial]] = {}
        for scored_trial in ranking.trials:
            trials_by_experiment.setdefault(scored_trial.trial.experiment, []).append(scored_trial)
        report = BaselineReport()
        pairs = []
        for experiment in ranking.experiments:
            earlier = self.select_experiment(_get_recorded_name(experiment), experiment.path)
            self.check_metrics(earlier, query.metrics)
            report.paths.append(earlier.path)
            keys = _list_matching_keys([experiment, earlier], query, group_by)
            old_groups = _group_trials(
                rank_trials([earlier], query, conditions).trials, keys, query
            )
            new_groups = _group_trials(trials_by_experiment.get(experiment.name, []), keys, query)
            pairs += _match_groups(old_groups, new_groups, experiment.name, report)

        subjects = []
        cases = []
        for old, new in pairs:
            for index, objective in enumerate(query.objectives):
                subjects.append((new.experiment, new.key, objective.metric))
                old_sample = Sample(old.get_values_by_seed(index), old.failed_count)
                new_sample = Sample(new.get_values_by_seed(index), new.failed_count)
                cases.append((old_sample, new_sample, objective.mode))
        for subject, change in zip(subjects, judge_changes(cases, self._tolerance), strict=True):
            report.changes.append(ConfigChange(*subject, change))
        report.changes.sort(key=lambda item: not item.change.is_regression)

        statuses = {item.change.status for item in report.changes}
        if ChangeStatus.UNTESTABLE in statuses:
            report.errors.append(
                "A config is worse, but one run each, with different seeds, cannot show whether "
                "that is noise. Set repeats or seed in the spec, or pass --tolerance."
            )
        if statuses == {ChangeStatus.NO_VALUE}:
            report.errors.append("No config has a full-length value in both runs.")
        return report


def _get_recorded_name(experiment: ExperimentRecord) -> str:
    return experiment.recorded_name or experiment.name


def _list_matching_keys(
    experiments: list[ExperimentRecord], query: Query, group_by: Sequence[str]
) -> list[str]:
    """Return the keys that identify a config. A constant may differ: that is the tested change."""
    keys = dict.fromkeys([*get_task_keys(experiments, query), *group_by])
    if not group_by:
        for experiment in experiments:
            for trial in experiment.trials:
                keys |= dict.fromkeys(get_varied_settings(trial))
        keys.pop(SEED_KEY, None)  # The values of a grid over seeds are repeats.
    return list(keys)


def _group_trials(
    scored_trials: Sequence[ScoredTrial], keys: Sequence[str], query: Query
) -> dict[str, Group]:
    """Return the groups of `scored_trials` by their values of `keys`, encoded as text."""
    settings_by_id = {}
    members_by_id: dict[str, list[ScoredTrial]] = {}
    for scored_trial in scored_trials:
        trial = scored_trial.trial
        varied = get_varied_settings(trial)
        settings = {key: varied.get(key, trial.get_setting(key)) for key in keys}
        settings = {key: value for key, value in settings.items() if value is not ABSENT}
        if query.at is None and trial.stopped_early:
            # Its last value is from an earlier point in training than the other run's.
            scored_trial = ScoredTrial(trial, (None,) * len(query.metrics))
        config_id = encode_settings(settings)
        settings_by_id[config_id] = settings
        members_by_id.setdefault(config_id, []).append(scored_trial)
    return {
        config_id: build_group(settings_by_id[config_id], members, query)
        for config_id, members in members_by_id.items()
    }


def _match_groups(
    old_groups: dict[str, Group], new_groups: dict[str, Group], name: str, report: BaselineReport
) -> list[tuple[Group, Group]]:
    """Return the (old, new) pairs, and describe in `report` what experiment `name` cannot match."""
    pairs = [(old_groups[key], group) for key, group in new_groups.items() if key in old_groups]
    if not pairs:
        report.errors.append(
            f"No config of {name} is in the baseline. Sampled configs match only if both runs "
            "have the same seed."
        )
        return []
    for groups, other_groups, subject in (
        (new_groups, old_groups, f"Not in the baseline of {name}"),
        (old_groups, new_groups, f"Only in the baseline of {name}"),
    ):
        labels = [
            f"({', '.join(format_settings(group.key))})"
            for key, group in groups.items()
            if key not in other_groups
        ]
        if labels:
            report.notes.append(f"{subject}: {join_truncated(labels, _MAX_LISTED_CONFIGS)}")
    return pairs
