"""The output of `tunecli analyze`: the ranking, plots and notes."""

import os
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from tunecli.analysis import tables
from tunecli.analysis.baseline import BaselineReport
from tunecli.analysis.checkpoint_discovery import find_checkpoints, select_best_checkpoint
from tunecli.analysis.query import is_number
from tunecli.analysis.ranking import Group, Ranking, format_settings, get_varied_settings
from tunecli.analysis.records import ProgressTracker, TrialRecord
from tunecli.analysis.reports import build_ranking_json
from tunecli.analysis.results import list_metric_names
from tunecli.analysis.time_to_threshold import build_threshold_table
from tunecli.display.baseline_report import print_baseline_report
from tunecli.display.blocks import Block, get_terminal_width, print_blocks, supports_unicode
from tunecli.display.tables import print_json, print_table
from tunecli.display.trial_report import (
    build_schedule_blocks,
    build_trial_report,
    describe_script_checkpoints,
)
from tunecli.model.objectives import Objective
from tunecli.model.serialization import escape_control_characters, format_value
from tunecli.model.trial import Status

#: The number of rows in a terminal without `--top`.
_DEFAULT_MAX_ROWS = 25
#: At least this many comparisons are shown: every pair of eight groups.
_MIN_COMPARISON_ROWS = 28
_MAX_EXPERIMENT_NAMES = 5
_MAX_LISTED_VALUES = 100
_MAX_PLOT_WIDTH = 120


def print_ranking(
    ranking: Ranking,
    output_format: str,
    top: int | None,
    is_grouped: bool,
    track: ProgressTracker,
    baseline_report: BaselineReport | None = None,
) -> None:
    """Print `ranking` on standard output.

    Args:
        ranking: The ranked trials and groups.
        output_format: `table`, `json`, `csv`, `markdown` or `latex`.
        top: The maximum number of rows, or None for the format's default.
        is_grouped: Whether `--group-by` was given.
        track: Wraps the iteration over trials, to show progress.
        baseline_report: The comparison with `--baseline`, if any.
    """
    if output_format == "json":
        baseline_json = baseline_report.to_json() if baseline_report else {}
        print_json(build_ranking_json(ranking, top, track) | baseline_json)
    elif output_format == "latex":
        from tunecli.analysis.latex import render_latex_table

        print(render_latex_table(ranking, top))
    elif output_format == "csv" and is_grouped:
        groups = ranking.groups[:top]
        headers, rows = tables.build_groups_table(ranking, groups, machine_readable=True)
        print_table(headers, rows, "csv")
    elif output_format == "csv":
        trials = ranking.trials[:top]
        headers, rows = tables.build_trials_table(ranking, trials)
        rows = [[*row, scored.trial.path] for row, scored in zip(rows, trials, strict=True)]
        print_table([*headers, "path"], rows, "csv")
    elif ranking.is_single_trial and ranking.trials and not is_grouped:
        print_blocks(build_trial_report(ranking, ranking.trials[0]), output_format)
    else:
        max_rows = top
        if max_rows is None and output_format == "table":
            max_rows = _DEFAULT_MAX_ROWS
        print_blocks(_build_overview(ranking, max_rows, is_grouped), output_format)
    if baseline_report is not None:
        print_baseline_report(baseline_report, output_format)


def print_plots(ranking: Ranking, output_format: str, top: int | None) -> None:
    """Plot the first `top` entries of `ranking`.

    Unless `output_format` is `table`, plots go to standard error, to keep the output parsable.
    """
    from tunecli.analysis.terminal_plots import TerminalCapabilities, render_plots

    stream = sys.stdout if output_format == "table" else sys.stderr
    uses_colour = (
        stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )
    width = min(get_terminal_width(), _MAX_PLOT_WIDTH)
    terminal = TerminalCapabilities(width, uses_colour, supports_unicode(stream))
    for plot in render_plots(ranking, terminal, top):
        print(f"\n{plot}", file=stream)


def print_notes(ranking: Ranking, written_paths: Sequence[str]) -> None:
    """Print hints about `ranking`, and the `written_paths` of files, on standard error."""
    sys.stdout.flush()
    notes = list(_iter_notes(ranking))
    notes += [f"Wrote {path}" for path in written_paths]
    for note in notes:
        print(escape_control_characters(note), file=sys.stderr)


def _iter_notes(ranking: Ranking) -> Iterator[str]:
    query = ranking.query
    paths = {experiment.path for experiment in ranking.experiments}
    for experiment in ranking.experiments:
        if experiment.newer_run_path and experiment.newer_run_path not in paths:
            yield f"Note: a newer run of {experiment.name} exists: {experiment.newer_run_path}"
    if not ranking.trials:
        if any(experiment.trials for experiment in ranking.experiments):
            yield "No trial matches the filter."
        else:
            yield "No trial has started yet."
        return
    if query.task_keys is None and not ranking.task_keys:
        envs = {format_value(scored.trial.varied.get("env")) for scored in ranking.trials}
        if len(envs) > 1:
            yield "Trials of different envs are ranked together. To separate them, add --tasks env."
    if not query.metrics:
        names = list_metric_names(scored.trial.last_result for scored in ranking.trials[:50])
        if names:
            yield f"To rank, add --mode max or min and --metric, one of: {', '.join(names[:20])}"
    elif not query.modes:
        yield f"To rank by {', '.join(query.metrics)}, add --mode max or --mode min."
    if query.metric and not any(is_number(scored.value) for scored in ranking.trials):
        yield f"No trial has a value for {query.describe_metric(query.metric)}."


def _build_overview(ranking: Ranking, max_rows: int | None, is_grouped: bool) -> Iterator[Block]:
    yield _format_title(ranking)
    for task in ranking.split_by_task():
        if ranking.has_multiple_tasks:
            yield f"Task {task.task_label}:"
        yield from _build_task_blocks(task, max_rows, is_grouped)
    if ranking.has_multiple_tasks and ranking.query.modes:
        yield from _build_overall_blocks(ranking, max_rows)


def _build_overall_blocks(ranking: Ranking, max_rows: int | None) -> Iterator[Block]:
    from tunecli.analysis import task_statistics

    configs = ranking.pareto_configs
    if not configs or configs[0].missing_task_count:
        yield "No config has a value on every task, so none is best overall."
        return
    if len(ranking.configs) == 1:
        return
    yield (
        f"Over all {len(ranking.tasks)} tasks, with {ranking.query.metric} normalised from 0 for "
        "each task's worst run to 1 for its best:"
    )
    yield task_statistics.build_configs_table(ranking, ranking.configs[:max_rows])
    yield from _describe_truncation(len(ranking.configs), max_rows, "configs")
    if ranking.best_config is None:
        labels = "; ".join(map(ranking.format_group_label, configs))
        yield f"Pareto front overall: {labels}"
        return
    if ranking.groups:
        yield "The probability that a run beats another on a random task:"
        yield task_statistics.build_improvements_table(ranking)
    label = ranking.format_group_label_with_missing(ranking.best_config)
    score = format_value(ranking.best_config.values[0])
    yield f"Best overall: {label}, {ranking.query.aggregate} normalised score {score}"


def _build_task_blocks(ranking: Ranking, max_rows: int | None, is_grouped: bool) -> Iterator[Block]:
    if ranking.has_multiple_experiments and ranking.query.objective and not is_grouped:
        yield tables.build_experiments_table(ranking)
    if ranking.groups:
        yield from _build_group_blocks(ranking, max_rows)
    elif ranking.trials:
        yield tables.build_trials_table(ranking, ranking.trials[:max_rows], labels_early_stops=True)
        yield from _describe_truncation(len(ranking.trials), max_rows, "trials")

    headers, threshold_rows = build_threshold_table(ranking)
    if threshold_rows:
        yield "Time to reach the threshold; a run that never does counts as the slowest:"
        yield headers, threshold_rows[:max_rows]

    if ranking.pareto_groups and ranking.has_repeats:
        yield "Pareto front, by the means: no other config is better in every objective."
        yield tables.build_groups_table(ranking, ranking.pareto_groups)
    elif ranking.pareto_trials:
        yield "Pareto front: no other trial is better in every objective."
        yield tables.build_trials_table(ranking, ranking.pareto_trials, labels_early_stops=True)

    failed = [scored.trial for scored in ranking.trials if scored.trial.status is Status.ERROR]
    if failed:
        rows = [[ranking.format_trial_name(trial), trial.reason] for trial in failed[:max_rows]]
        yield ["failed", "reason"], rows
        yield from _describe_truncation(len(failed), max_rows, "failures")
    yield from _build_best_blocks(ranking)
    if ranking.query.modes:
        yield from ranking.describe_basis()


def _format_title(ranking: Ranking) -> str:
    names = [experiment.name for experiment in ranking.experiments]
    if len(names) > _MAX_EXPERIMENT_NAMES:
        names[_MAX_EXPERIMENT_NAMES:] = ["..."]
    trial_count = len(ranking.trials)
    title = f"{', '.join(names)}: {trial_count} trial{'s' * (trial_count != 1)}"
    status_counts = Counter(scored.trial.status.value for scored in ranking.trials)
    if status_counts:
        counts = ", ".join(f"{count} {status}" for status, count in status_counts.items())
        title += f" ({counts})"
    query = ranking.query
    metrics = [query.describe_metric(metric) for metric in query.metrics]
    for index, mode in enumerate(query.modes):
        metrics[index] += f" ({mode})"
    if metrics:
        title += f"; {', '.join(metrics)}"
    return title


def _build_group_blocks(ranking: Ranking, max_rows: int | None) -> Iterator[Block]:
    groups = ranking.groups[:max_rows]
    yield tables.build_groups_table(ranking, groups)
    yield from _describe_truncation(len(ranking.groups), max_rows, "groups")

    lines = []
    for group in groups:
        values = [format_value(value) for value in group.valid_values[:_MAX_LISTED_VALUES]]
        omitted_count = len(group.valid_values) - len(values)
        if omitted_count:
            values.append(f"and {omitted_count} more")
        text = f"{ranking.format_group_label_with_missing(group)}: {' '.join(values)}"
        lines += textwrap.wrap(text, get_terminal_width(), subsequent_indent="  ")
    yield "Each run's value:"
    yield lines

    headers, comparisons = tables.build_differences_table(ranking)
    if comparisons:
        if max_rows is not None:
            max_rows = max(max_rows, _MIN_COMPARISON_ROWS)
        yield "Differences between means (t-test, Holm's correction, 5% level):"
        yield headers, comparisons[:max_rows]
        yield from _describe_truncation(len(comparisons), max_rows, "comparisons")


def _describe_truncation(row_count: int, max_rows: int | None, noun: str) -> Iterator[Block]:
    if max_rows is not None and row_count > max_rows:
        yield f"{max_rows} of {row_count} {noun} shown; --top {row_count} shows them all."


def _build_best_blocks(ranking: Ranking) -> Iterator[Block]:
    group = ranking.best_group
    if group:
        label = ranking.format_group_label_with_missing(group)
        yield f"Best group: {label}, {ranking.query.aggregate} {format_value(group.values[0])}"
        yield from _describe_failed_rival(ranking, group)
    best = ranking.best_trial
    objective = ranking.query.objective
    if not best or not objective:
        return
    trial = best.trial
    subject = "Best trial of that group" if ranking.has_repeats else "Best trial"
    score = f"{objective.metric} {format_value(best.value)}"
    lines = [f"{subject}: {ranking.format_trial_name(trial)}, {score}"]
    settings = ", ".join(format_settings(get_varied_settings(trial)))
    if settings:
        lines[0] += f", with {settings}"
    if trial.stopped_early:
        reason = trial.reason or trial.status.value
        lines.append(f"It was stopped early, at iteration {trial.iterations} ({reason}).")
    lines.append(f"Directory: {trial.path}")
    lines += _describe_best_checkpoint(trial, objective)
    lines += describe_script_checkpoints(trial)
    yield lines
    yield from build_schedule_blocks(trial)


def _describe_failed_rival(ranking: Ranking, best_group: Group) -> Iterator[Block]:
    """Explain why the group with the best value is not `best_group`, if it is not."""
    objective = ranking.query.objectives[0]
    feasible_groups = [group for group in ranking.groups if group.eligibility]
    rival = max(feasible_groups, key=lambda group: objective.rank(group.values[0]))
    if objective.rank(rival.values[0]) > objective.rank(best_group.values[0]):
        yield (
            f"Not best: {ranking.format_group_label(rival)} has the {ranking.query.aggregate} "
            f"{format_value(rival.values[0])}, but {rival.failed_count} of its "
            f"{len(rival.members)} runs failed."
        )


def _describe_best_checkpoint(trial: TrialRecord, objective: Objective) -> list[str]:
    checkpoints = find_checkpoints(trial, [objective.metric])
    best = select_best_checkpoint(checkpoints, objective)
    if best:
        score = format_value(objective.value(best.result))
        return [f"Best checkpoint ({score} at iteration {best.iteration}): {best.path}"]
    if checkpoints:
        return [
            f"Newest checkpoint (none was taken at a result with a number for {objective.metric}): "
            f"{checkpoints[-1].path}"
        ]
    return []
