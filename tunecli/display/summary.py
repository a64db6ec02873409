"""The summary that a run prints at its end, and its exit status."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tunecli.display.progress import shorten_path
from tunecli.display.status_table import StatusTable, format_assignments
from tunecli.display.tables import escape_markdown, print_json
from tunecli.display.trial_table import print_trials
from tunecli.model import leaderboard
from tunecli.model.serialization import escape_control_characters, format_value, to_json_value
from tunecli.model.state import ExperimentState
from tunecli.model.tasks import get_task_values
from tunecli.model.trial import Cause, Status, Trial, describe_killed_trials
from tunecli.runner.loop import RunSummary
from tunecli.runner.run import RunResult

if TYPE_CHECKING:
    from tunecli.analysis.baseline import BaselineReport

_MAX_MARKDOWN_ROWS = 50
#: The maximum number of Pareto-optimal trials, and of missed criteria, that are listed.
_MAX_LISTED = 10
_MAX_CONFIG_LENGTH = 2000


def get_missed_criteria(result: RunResult) -> list[str]:
    """Return a description of each of `pass_criteria` that `result` missed, if it finished."""
    if not result.state.finished:
        return []
    return leaderboard.describe_missed_criteria(result.state, result.plan.pass_criteria)


def get_missing_metric_error(result: RunResult) -> str | None:
    """Return an error message if `result` finished and no trial can be ranked."""
    state = result.state
    if not (state.finished and state.objectives) or leaderboard.find_leaders(state):
        return None
    if result.smoke and any(trial.cause is not Cause.DONE for trial in state.trials):
        return None  # The metric may be due in an iteration that a smoke test does not reach.
    return _describe_missing_metric(result)


def get_exit_status(summary: RunSummary) -> int:
    """Return the exit status for `summary`: 128 plus its signal, 1 after a failure, or 0."""
    if summary.signal:
        return 128 + summary.signal
    return int(any(map(_has_failed, summary.results)))


def print_summary(
    results: Sequence[RunResult],
    output_format: str,
    keeps_results: bool = True,
    baseline_reports: Mapping[str, BaselineReport] | None = None,
) -> list[str]:
    """Print `results` in `output_format`, and return the lines that belong on standard error.

    `keeps_results` is False if the experiment directories are about to be deleted.
    `baseline_reports` has the comparisons with `--baseline`, by experiment directory.
    """
    reports = baseline_reports or {}
    tables = [StatusTable(result.plan.name, result.state, is_live=False) for result in results]
    result_tables = list(zip(results, tables, strict=True))
    if output_format == "table":
        for result, table in result_tables:
            print("", *_format_findings(result, table), sep="\n")
            _print_baseline_report(reports.get(result.path), output_format)
            if keeps_results:
                print(*_format_next_steps(result), sep="\n")
        return []

    if output_format == "json":
        experiments = [
            _build_json(result, table, reports.get(result.path)) for result, table in result_tables
        ]
        print_json({"experiments": experiments})
    elif output_format == "csv":
        print_trials(tables, "csv")
    else:
        for result, table in result_tables:
            _print_markdown(result, table, reports.get(result.path))
    stderr_lines = []
    for result in results:
        stderr_lines += describe_killed_trials(result.state.trials)
        metric_error = get_missing_metric_error(result)
        if metric_error:
            stderr_lines.append(metric_error)
        stderr_lines += _format_missed_criteria(result)
        if result.path in reports:
            from tunecli.display.baseline_report import format_baseline_failures

            stderr_lines += format_baseline_failures(reports[result.path])
        if keeps_results:
            stderr_lines += _format_next_steps(result)
    return stderr_lines


def _has_failed(result: RunResult) -> bool:
    has_errors = bool(result.state.trials_by_status[Status.ERROR])
    return has_errors or bool(get_missed_criteria(result) or get_missing_metric_error(result))


def _describe_missing_metric(result: RunResult) -> str:
    cause = leaderboard.describe_infeasibility(result.state)
    if cause:
        return f"No best trial: {escape_control_characters(cause)}"
    metrics = " and ".join(format_value(objective.metric) for objective in result.state.objectives)
    return f"No best trial: none has a number for {metrics}"


def _print_baseline_report(report: BaselineReport | None, output_format: str) -> None:
    if report is not None:
        from tunecli.display.baseline_report import print_baseline_report

        print_baseline_report(report, output_format)


def _print_markdown(result: RunResult, table: StatusTable, report: BaselineReport | None) -> None:
    title, *findings = map(escape_markdown, _format_findings(result, table))
    print(f"### {title}\n")
    for line in findings:
        print(f"- {line}")
    _print_baseline_report(report, "markdown")
    print()
    print_trials([table], "markdown", _MAX_MARKDOWN_ROWS)
    print()


def _format_findings(result: RunResult, table: StatusTable) -> list[str]:
    """Return a title line, followed by lines on the best trials and on any failed checks."""
    state = result.state
    outcome = "finished" if state.finished else "stopped"
    if state.closed_event and state.closed_event.reason:
        outcome += f" ({state.closed_event.reason})"
    lines = [f"{table.name} {outcome} after {table.format_elapsed()}: {table.format_counts()}"]
    lines += _format_task_leaders(state)
    for leader in table.leaders[:_MAX_LISTED]:
        if leader.pooled_scores:
            lines += _format_overall_leader(state, leader)
        else:
            lines += _format_leader(state, leader)
    if len(table.leaders) > _MAX_LISTED:
        lines.append(f"Pareto front: {len(table.leaders) - _MAX_LISTED} more")
    if table.leaders:
        lines += leaderboard.describe_leader_basis(state)
    for points in leaderboard.group_points_by_task(state).values():
        lines += _describe_failed_rival(state, points)
    if state.objectives and not table.leaders:
        lines.append(_describe_missing_metric(result))
    lines = list(dict.fromkeys(lines))
    return lines + describe_killed_trials(state.trials) + _format_missed_criteria(result)


def _format_task_leaders(state: ExperimentState) -> list[str]:
    """Return a line on the best point of each task, if `state` has several."""
    points_by_task = leaderboard.group_points_by_task(state)
    if len(points_by_task) < 2 or not state.objectives:
        return []
    title = "Best" if len(state.objectives) == 1 else "Pareto front"
    lines = []
    for points in points_by_task.values():
        prefix = f"{title} for {leaderboard.format_trial_task(state, points[0][0])}"
        leaders = leaderboard.find_task_leaders(state, points)
        if not leaders:
            lines.append(f"{prefix}: no {'feasible ' * bool(state.constraints)}trial has a value")
        for leader in leaders[:_MAX_LISTED]:
            best = leaderboard.find_best_trial(state, leader.trials)
            subject = f"trial {best.id}"
            assignments = format_assignments(best, state.task_keys)
            if assignments:
                subject += f" ({assignments})"
            lines.append(f"{prefix}: {subject}, {_format_scores(state, leader, best)}")
    return lines


def _format_overall_leader(
    state: ExperimentState, leader: leaderboard.LeaderboardEntry
) -> list[str]:
    if leader.missing_task_count:
        return ["No config has a value on every task, so none is best overall"]
    best = leaderboard.find_best_trial(state, leader.trials)
    assignments = format_assignments(best, state.task_keys)
    if not assignments:  # There is only one config.
        return []
    scores = ", ".join(
        f"normalised {format_value(objective.metric)} = {format_value(score)}"
        for objective, score in zip(state.objectives, leader.pooled_scores, strict=True)
    )
    title = "Best overall" if len(state.objectives) == 1 else "Pareto front overall"
    return [f"{title}: the config of trial {best.id} ({assignments}), mean {scores}"]


def _describe_failed_rival(state: ExperimentState, points: list[list[Trial]]) -> list[str]:
    """Explain why the one of `points` with the best mean is not the best, if it is not."""
    if state.repeats_per_point == 1 or len(state.objectives) != 1:
        return []
    leaders = leaderboard.find_task_leaders(state, points)
    if not leaders:
        return []
    objective = state.objectives[0]
    feasible_points = filter(state.get_eligibility, points)
    entries = [leaderboard.build_entry(state, repeats) for repeats in feasible_points]
    rival = max(entries, key=lambda entry: objective.rank(entry.means[0]))
    if objective.rank(rival.means[0]) <= objective.rank(leaders[0].means[0]):
        return []
    fraction = leaderboard.compute_failure_fraction(rival.trials)
    return [
        f"Not best: {format_assignments(rival.trials[0])} has the mean "
        f"{format_value(rival.means[0])}, but {fraction:.0%} of its repeats failed"
    ]


def _format_scores(
    state: ExperimentState, leader: leaderboard.LeaderboardEntry, best: Trial
) -> str:
    scores = ", ".join(
        f"{format_value(objective.metric)} = {format_value(mean)}"
        for objective, mean in zip(state.objectives, leader.means, strict=True)
    )
    repeat_count = state.repeats_per_point
    scored_count = leader.scored_repeat_count
    if scored_count < repeat_count:
        scores += f" (from only {scored_count} of {repeat_count} repeats; the rest are missing)"
    elif repeat_count > 1:
        scores += f" (mean of {repeat_count} repeats)"
    if best.is_stopped_early(live=False):
        reason = escape_control_characters(best.reason or best.status.value)
        scores += f", stopped early at iteration {best.iteration} ({reason})"
    return scores


def _format_leader(state: ExperimentState, leader: leaderboard.LeaderboardEntry) -> list[str]:
    best = leaderboard.find_best_trial(state, leader.trials)
    scores = _format_scores(state, leader, best)
    if len(state.objectives) > 1:
        return [f"Pareto front: trial {best.id} ({format_assignments(best)}), {scores}"]

    subject = f"trial {best.id}"
    if state.repeats_per_point != 1:
        subject = f"the config of {subject}"
    lines = [f"Best: {subject}, {scores}", f"Best config: {_format_config(best)}"]
    if best.config is not best.point.config:
        lines.append("That config is the last of a schedule, which 'tunecli analyze' lists")
    if best.point.overrides or best.point.variant is not None:
        lines.append(f"Best choices: {format_assignments(best)}")
    return lines


def _format_config(trial: Trial) -> str:
    text = escape_control_characters(json.dumps(to_json_value(trial.config), ensure_ascii=False))
    if len(text) > _MAX_CONFIG_LENGTH:
        return f"{format_assignments(trial)} (all in params.json)"
    return text


def _format_missed_criteria(result: RunResult) -> list[str]:
    return [
        escape_control_characters(f"Missed pass_criteria: {description}")
        for description in get_missed_criteria(result)[:_MAX_LISTED]
    ]


def _format_next_steps(result: RunResult) -> list[str]:
    path = escape_control_characters(shorten_path(result.path))
    quoted_path = shlex.quote(path)
    lines = [f"Results: {path}"]
    if result.smoke:
        return lines
    if not result.state.finished:
        return [*lines, f"Resume: tunecli resume {quoted_path}"]
    if result.state.trials_by_status[Status.ERROR]:
        lines.append(f"Retry the failures: tunecli resume {quoted_path} --retry-errored")
    return [*lines, f"Next: tunecli analyze {quoted_path}"]


def _build_json(
    result: RunResult, table: StatusTable, report: BaselineReport | None
) -> dict[str, Any]:
    state = result.state
    objectives = state.objectives
    best_trials = _read_leaders_json(result, table.leaders)
    experiment: dict[str, Any] = {
        "name": result.plan.name,
        "path": result.path,
        "counts": state.count_by_status(live=False),
        "best": None,
    }
    if len(objectives) > 1:
        experiment["pareto"] = best_trials
    elif best_trials:
        experiment["best"] = best_trials[0]
    if state.task_keys:
        points_by_task = leaderboard.group_points_by_task(state)
        experiment["tasks"] = [
            _build_task_json(result, points) for points in points_by_task.values()
        ]
    experiment["missed_criteria"] = get_missed_criteria(result)
    if report is not None:
        experiment |= report.to_json()
    return experiment


def _build_task_json(result: RunResult, points: list[list[Trial]]) -> dict[str, Any]:
    state = result.state
    best_trials = _read_leaders_json(result, leaderboard.find_task_leaders(state, points))
    key = get_task_values(points[0][0].point.config, state.task_keys)
    if len(state.objectives) > 1:
        return {"key": key, "best": None, "pareto": best_trials}
    return {"key": key, "best": next(iter(best_trials), None)}


def _read_leaders_json(
    result: RunResult, leaders: list[leaderboard.LeaderboardEntry]
) -> list[dict[str, Any]]:
    """Return the TRIAL object of the best trial of each of `leaders`, ordered by index."""
    from tunecli.analysis.reports import read_trial_json

    state = result.state
    trials = [leaderboard.find_best_trial(state, leader.trials) for leader in leaders]
    objects = []
    for trial in sorted(trials, key=lambda trial: trial.index):
        directory = os.path.join(result.path, trial.directory_name)
        objective = state.objectives[0]
        objects.append(read_trial_json(directory, objective.metric, objective.mode))
    return objects
