"""The status table's contents: which trials and which columns it shows. This imports no rich."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any

from msgspec import Struct

from tunecli.model import leaderboard
from tunecli.model.column_titles import shorten_titles
from tunecli.model.keys import flatten_dict, get_nested
from tunecli.model.serialization import escape_control_characters, format_value
from tunecli.model.state import ExperimentState
from tunecli.model.tasks import is_task_key
from tunecli.model.trial import Cause, Status, Trial

#: Ray's well-known metrics, and the column titles that Ray gives them.
_METRIC_TITLES = {"episode_reward_mean": "reward", "mean_accuracy": "acc", "mean_loss": "loss"}
_AUTOMATIC_FIELD = (
    r"done|should_checkpoint|training_iteration|date|timestamp|pid|hostname|node_ip|trial_id"
    r"|(time|timesteps|episodes|iterations)_(this_iter|total|since_restore)(_s)?"
)
#: The maximum number of metric columns besides the objectives.
_MAX_OTHER_METRICS = 3
_MAX_PARAMETERS = 12
_ROW_STATUSES = (Status.RUNNING, Status.PAUSED, Status.PENDING, Status.TERMINATED, Status.ERROR)


class Column(Struct):
    """One column of the status table, with a raw value, or None, for each trial."""

    title: str
    values: list[Any]
    #: In a narrow terminal, the column with the highest priority is dropped first.
    drop_priority: int
    is_numeric: bool = False
    #: Converts a value to its text in a terminal.
    formatter: Callable[[Any], str] = format_value
    #: Whether it names the task, which is kept readable in a narrow terminal.
    is_task: bool = False


class StatusTable:
    """The status of one experiment at the time of construction.

    Args:
        name: The experiment's name.
        state: The experiment's state.
        is_live: Whether a runner is executing the experiment.
    """

    def __init__(self, name: str, state: ExperimentState, is_live: bool = True) -> None:
        self.name = escape_control_characters(name)
        self.state = state
        self.is_live = is_live
        self.points_by_task = leaderboard.group_points_by_task(state)
        #: The index of each task's best trial, or of each trial on its Pareto front.
        self.best_indices = {
            leaderboard.find_best_trial(state, leader.trials).index
            for points in self.points_by_task.values()
            for leader in leaderboard.find_task_leaders(state, points)
        }
        now = None
        if is_live and not state.closed_event:
            now = time.time()
        self._elapsed_s = state.get_elapsed_s(now)

    @cached_property
    def leaders(self) -> list[leaderboard.LeaderboardEntry]:
        """The best point over all tasks, or the Pareto front."""
        return leaderboard.find_leaders(self.state)

    def format_counts(self) -> str:
        """Return the number of trials of each status, as `2 RUNNING, 5 TERMINATED`."""
        counts = self.state.count_by_status(self.is_live)
        statuses = [status for status in (Status.INTERRUPTED, *_ROW_STATUSES) if status in counts]
        texts = []
        for status in statuses:
            text = f"{counts[status]:,} {status}"
            if status is Status.TERMINATED:
                text += self._format_early_stop_counts()
            texts.append(text)
        return ", ".join(texts) or "no trials yet"

    def format_elapsed(self) -> str:
        """Return the experiment's running time, summed over resumes."""
        return format_duration(self._elapsed_s)

    def select_trials(self, limit: int) -> list[Trial]:
        """Return at most `limit` trials, sorted by status and index.

        The best trials have priority, then recent failures, running trials and the latest others.
        """
        trials_by_status = self.state.trials_by_status
        best_indices = sorted(self.best_indices)[: max(1, limit // 4)]
        candidates = chain(
            (self.state.trials[index] for index in best_indices),
            islice(reversed(trials_by_status[Status.ERROR].values()), limit // 5),
            trials_by_status[Status.RUNNING].values(),
            *(reversed(trials_by_status[status].values()) for status in _ROW_STATUSES[1:]),
        )
        selected: dict[int, Trial] = {}
        for trial in candidates:
            if len(selected) == limit:
                break
            selected[trial.index] = trial
        return sorted(
            selected.values(), key=lambda trial: (_ROW_STATUSES.index(trial.status), trial.index)
        )

    def build_columns(
        self, trials: Sequence[Trial], full_names: bool = False, raw_status: bool = False
    ) -> list[Column]:
        """Return the columns for `trials`, omitting those in which every value is None.

        With `full_names`, titles are not abbreviated and every parameter has a column. With
        `raw_status`, a trial that ended early is TERMINATED, and not PRUNED or STOPPED.
        """
        statuses = [trial.get_status_label(self.is_live) for trial in trials]
        if raw_status:
            statuses = [trial.get_displayed_status(self.is_live).value for trial in trials]
        iterations = [trial.iteration if trial.rows else None for trial in trials]
        durations = [trial.last_result.get("time_total_s") for trial in trials]
        timesteps = [trial.last_result.get("timesteps_total") for trial in trials]
        throughputs = [_compute_throughput(trial) for trial in trials]
        reason_priority = 3 if any(map(_has_unusual_reason, trials)) else 7
        columns = [
            Column("trial", [trial.id for trial in trials], drop_priority=0),
            Column("status", statuses, drop_priority=0),
            Column("node", [trial.node or None for trial in trials], drop_priority=6),
            *self.build_parameter_columns(trials, full_names),
            Column("iter", iterations, drop_priority=1, is_numeric=True),
            Column("time", durations, drop_priority=5, is_numeric=True, formatter=format_duration),
            Column("ts", timesteps, drop_priority=4, is_numeric=True, formatter=_format_count),
            Column("ts/s", throughputs, drop_priority=5, is_numeric=True, formatter=_format_count),
            *self._build_metric_columns(trials, full_names),
            Column("why", [_get_reason(trial) for trial in trials], reason_priority),
        ]
        return [column for column in columns if any(value is not None for value in column.values)]

    def _format_early_stop_counts(self) -> str:
        trials = self.state.trials_by_status[Status.TERMINATED].values()
        labels = Counter(
            trial.get_status_label(self.is_live)
            for trial in trials
            if not trial.reached_full_length
        )
        if not labels:
            return ""
        return f" ({', '.join(f'{count:,} {label.lower()}' for label, count in labels.items())})"

    def build_parameter_columns(
        self, trials: Sequence[Trial], full_names: bool = False
    ) -> Iterator[Column]:
        """Yield a column for each parameter that varies in `trials`, starting with the task's."""
        task_keys = self.state.task_keys
        yield Column("variant", [trial.point.variant for trial in trials], drop_priority=2)
        keys = sorted({key for trial in trials for key in _list_varied_keys(trial)})
        keys.sort(key=lambda key: not is_task_key(key, task_keys))
        titles = keys
        if not full_names:
            titles = shorten_titles(keys)
            keys = keys[:_MAX_PARAMETERS]
        for index, key in enumerate(keys):
            title = titles[index]
            is_task = is_task_key(key, task_keys)
            if is_task:
                drop_priority = 1
            elif index < 2:
                drop_priority = 2
            elif index == 2:
                drop_priority = 3
            else:
                drop_priority = 5 + index
            values = [_get_parameter(trial, key) for trial in trials]
            yield Column(title, values, drop_priority, is_task=is_task)

    def _build_metric_columns(self, trials: Sequence[Trial], full_names: bool) -> Iterator[Column]:
        objective_keys = [objective.metric for objective in self.state.objectives]
        results = [flatten_dict(trial.last_result) for trial in trials]
        reported_keys = _find_numeric_keys(results)
        titles = {}
        if not full_names:
            titles = {
                key: title for key, title in _METRIC_TITLES.items() if title not in reported_keys
            }
        for index, key in enumerate(objective_keys):
            values = [trial.tracked_values[index] for trial in trials]
            yield Column(titles.get(key, key), values, drop_priority=1, is_numeric=True)

        other_keys = [key for key in reported_keys if key not in objective_keys]
        other_keys.sort(key=lambda key: key not in _METRIC_TITLES)
        for index, key in enumerate(other_keys[:_MAX_OTHER_METRICS]):
            drop_priority = 9 + index
            if index == 0 and not objective_keys:
                drop_priority = 1
            values = [result.get(key) for result in results]
            yield Column(titles.get(key, key), values, drop_priority, is_numeric=True)


def format_duration(seconds: float) -> str:
    """Return `seconds` as `4.2s`, `3m05s` or `1h20m`."""
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, remaining_s = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{remaining_s:02d}s"
    return f"{minutes // 60}h{minutes % 60:02d}m"


def format_assignments(trial: Trial, task_keys: Sequence[str] = ()) -> str:
    """Return the variant and varied parameters of `trial`, except `task_keys`, as `lr=0.1, n=2`."""
    assignments = []
    if trial.point.variant is not None:
        assignments.append(f"variant={format_value(trial.point.variant)}")
    keys = [key for key in _list_varied_keys(trial) if not is_task_key(key, task_keys)]
    for key in keys[:_MAX_PARAMETERS]:
        assignments.append(f"{format_value(key)}={format_value(_get_parameter(trial, key))}")
    return ", ".join(assignments)


def _list_varied_keys(trial: Trial) -> list[str]:
    """Return the config keys that the search space varies, and those that a scheduler changed."""
    if trial.config is trial.point.config:
        return list(trial.point.varied)
    initial_config = flatten_dict(trial.point.config)
    changed_keys = [
        key
        for key, value in flatten_dict(trial.config).items()
        if format_value(initial_config.get(key)) != format_value(value)
    ]
    return list(dict.fromkeys([*trial.point.varied, *changed_keys]))


def _get_parameter(trial: Trial, key: str) -> Any:
    varied = trial.point.varied
    if trial.config is trial.point.config and key in varied:
        return "null" if varied[key] is None else varied[key]
    return get_nested(trial.config, key, varied.get(key))


def _find_numeric_keys(results: Sequence[dict[str, Any]]) -> dict[str, None]:
    """Return the numeric metrics of the flattened `results`, as an ordered set."""
    keys: dict[str, None] = {}
    for result in results:
        for key, value in result.items():
            if type(value) in (int, float) and not re.fullmatch(_AUTOMATIC_FIELD, key):
                keys[key] = None
    return keys


def _compute_throughput(trial: Trial) -> float | None:
    timesteps = trial.last_result.get("timesteps_total")
    seconds = trial.last_result.get("time_total_s")
    if not (timesteps and seconds):
        return None
    return float(timesteps / seconds)


def _has_unusual_reason(trial: Trial) -> bool:
    """Return whether `trial` ended other than by completing or by a stop rule."""
    return bool(trial.reason) and trial.cause not in (Cause.DONE, Cause.RULE)


def _get_reason(trial: Trial) -> str | None:
    if trial.reason in ("", "done"):
        return None
    return trial.reason


def _format_count(number: float) -> str:
    for scale, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= scale * 0.9995:
            return f"{number / scale:.3g}{suffix}"
    return f"{number:.3g}"
