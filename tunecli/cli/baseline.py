"""`--baseline` and `--tolerance`, which `run`, `resume` and `analyze` share."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from tunecli.cli.analysis_warnings import print_warnings_at_end
from tunecli.model.errors import TuneError

if TYPE_CHECKING:
    from tunecli.analysis.baseline import Baseline, BaselineReport
    from tunecli.runner.run import RunRequest, RunResult


def add_baseline_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Decorate `command` with the options `baseline` and `tolerance`."""
    command = click.option(
        "--tolerance",
        metavar="AMOUNT",
        help="How much worse than the baseline a config may be: 0.5, or 2%. Default: 0.",
    )(command)
    return click.option(
        "--baseline",
        metavar="DIR",
        type=click.Path(),
        help="Compare each config with this earlier run, and exit 1 if one is worse.",
    )(command)


def load_baseline(location: str | None, tolerance: str | None) -> Baseline | None:
    """Read the experiments at `location`, or return None if `--baseline` was not given."""
    if location is None:
        if tolerance is not None:
            raise click.UsageError("--tolerance needs --baseline")
        return None
    if not location:
        raise click.UsageError("--baseline is empty; it needs the directory of an earlier run")
    from tunecli.analysis.baseline import Baseline

    with print_warnings_at_end():
        return Baseline(location, tolerance)


def check_requests(baseline: Baseline, requests: Sequence[RunRequest]) -> None:
    """Raise TuneError, before any trial runs, if `baseline` cannot judge one of `requests`."""
    for request in requests:
        experiment = request.experiment
        metrics = [objective.metric for objective in experiment.build_plan(0).objectives]
        if not metrics:
            raise TuneError(
                f"--baseline needs 'metric' and 'mode' in the spec of {experiment.name}"
            )
        excluded_path = os.path.realpath(request.writer.path) if request.writer else None
        baseline.check_metrics(baseline.select_experiment(experiment.name, excluded_path), metrics)


def compare_results(baseline: Baseline, results: Sequence[RunResult]) -> dict[str, BaselineReport]:
    """Compare those of `results` that finished with `baseline`. Return the reports by path."""
    from tunecli.analysis.loader import read_experiments
    from tunecli.analysis.query import Query
    from tunecli.analysis.query_execution import rank_trials

    reports = {}
    for result in results:
        if result.state.finished:
            metrics = tuple(objective.metric for objective in result.plan.objectives)
            modes = tuple(objective.mode for objective in result.plan.objectives)
            with print_warnings_at_end():
                ranking = rank_trials(read_experiments([result.path]), Query(metrics, modes))
                reports[result.path] = baseline.compare_ranking(ranking)
    return reports
