"""The report of `tunecli analyze` on a single trial."""

import sys
from collections.abc import Iterator

from tunecli.analysis import tables
from tunecli.analysis.checkpoint_discovery import (
    find_checkpoints,
    find_script_checkpoint_directory,
    select_best_checkpoint,
)
from tunecli.analysis.curves import build_curve, render_sparkline
from tunecli.analysis.ranking import Ranking, ScoredTrial, replace_none
from tunecli.analysis.ray_reader import read_error_text
from tunecli.analysis.records import TrialRecord
from tunecli.analysis.results import list_metric_names, read_trial_results
from tunecli.display.blocks import Block, get_terminal_width, supports_unicode
from tunecli.model.keys import flatten_dict, normalize_key
from tunecli.model.objectives import get_number
from tunecli.model.serialization import format_value
from tunecli.model.trial import Status

_MAX_METRICS = 15
_MAX_ERROR_LINES = 25


def build_trial_report(ranking: Ranking, scored: ScoredTrial) -> Iterator[Block]:
    """Yield the status, config, metrics, checkpoints and error of `scored` in `ranking`."""
    trial = scored.trial
    yield _format_details(ranking, scored)
    if trial.config:
        config = flatten_dict(trial.config)
        rows = [[key, format_value(replace_none(value))] for key, value in config.items()]
        yield ["config", "value"], rows
    yield from _build_metric_blocks(ranking, trial)
    yield from _build_checkpoint_blocks(ranking, trial)
    yield from build_schedule_blocks(trial)
    error_text = read_error_text(trial.directory)
    if error_text:
        yield "Error:" if trial.status is Status.ERROR else "An earlier attempt failed:"
        yield error_text.splitlines()[-_MAX_ERROR_LINES:]


def describe_script_checkpoints(trial: TrialRecord) -> list[str]:
    """Return a line with the `{checkpoint_dir}` of `trial`, if its script saved files there."""
    directory = find_script_checkpoint_directory(trial)
    if not directory:
        return []
    return [f"Saved in its {{checkpoint_dir}}: {directory}"]


def build_schedule_blocks(trial: TrialRecord) -> Iterator[Block]:
    """Yield the configs that trained the model of `trial`, if a scheduler changed its config."""
    if trial.schedule:
        yield f"The schedule that trained the model of trial {trial.id}:"
        yield tables.build_schedule_table(trial)


def _format_details(ranking: Ranking, scored: ScoredTrial) -> list[str]:
    trial = scored.trial
    title = f"Trial {trial.id} of {trial.experiment}: {trial.status_label}"
    if trial.reason:
        title += f" ({trial.reason})"
    lines = [title, f"Directory: {trial.path}", f"Iterations: {trial.iterations}"]
    if trial.variant is not None:
        lines.append(f"Variant: {trial.variant}")
    if trial.seed is not None:
        lines.append(f"Seed: {trial.seed}, repeat {trial.repeat}")
    for metric, value in zip(ranking.query.metrics, scored.values, strict=True):
        text = "missing" if value is None else format_value(value)
        lines.append(f"{ranking.query.describe_metric(metric)}: {text}")
    return lines


def _build_metric_blocks(ranking: Ranking, trial: TrialRecord) -> Iterator[Block]:
    results = []
    for result in read_trial_results(trial):
        metrics = {key: value for key, value in result.items() if key != "config"}
        results.append(flatten_dict(metrics))
    queried_keys = set(map(normalize_key, ranking.query.metrics))
    names = sorted(
        list_metric_names(results), key=lambda name: normalize_key(name) not in queried_keys
    )
    sparkline_width = max(12, get_terminal_width() // 4)
    rows = []
    for name in names[:_MAX_METRICS]:
        metric_results = [result for result in results if name in result]
        values = build_curve(metric_results, name).y
        last_value = get_number(metric_results[-1], name)
        sparkline = render_sparkline(values, sparkline_width, supports_unicode(sys.stdout))
        rows.append(
            [name, last_value, min(values, default=None), max(values, default=None), sparkline]
        )
    if rows:
        yield ["metric", "last", "min", "max", "learning curve"], rows
    if len(names) > _MAX_METRICS:
        yield f"Also reported, for --metric: {', '.join(names[_MAX_METRICS:])}"


def _build_checkpoint_blocks(ranking: Ranking, trial: TrialRecord) -> Iterator[Block]:
    query = ranking.query
    checkpoints = find_checkpoints(trial)
    if not checkpoints:
        yield describe_script_checkpoints(trial) or "No checkpoints."
        return
    metrics = query.metrics or list_metric_names([checkpoints[-1].result])[:3]
    best = None
    if query.objective:
        best = select_best_checkpoint(checkpoints, query.objective)
    rows = []
    for checkpoint in checkpoints:
        name = checkpoint.path.removeprefix(f"{trial.path}/")
        values = [get_number(checkpoint.result, metric) for metric in metrics]
        label = "best" if checkpoint is best else ""
        rows.append([name, checkpoint.iteration, *values, label])
    yield ["checkpoint", "iteration", *metrics, ""], rows
    if best:
        yield [f"Best checkpoint: {best.path}"]
