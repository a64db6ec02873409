"""`tunecli analyze`."""

import sys
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from tunecli.cli.analysis_warnings import print_warnings_at_end
from tunecli.cli.baseline import add_baseline_options, load_baseline

if TYPE_CHECKING:
    from tunecli.analysis.ranking import Ranking
    from tunecli.analysis.records import ProgressTracker

#: Fewer trials than this are read too quickly to need a progress bar.
_MIN_TRIALS_FOR_PROGRESS_BAR = 500
_ERASE_PREVIOUS_LINE = "\x1b[A\x1b[K"


@click.command("analyze")
@click.argument("paths", nargs=-1, metavar="[PATH]...", type=click.Path())
@click.option(
    "--metric",
    "metrics",
    multiple=True,
    metavar="KEY",
    help="The metric to rank by; the spec's by default. Repeat it for a Pareto front.",
)
@click.option(
    "--mode",
    "modes",
    multiple=True,
    type=click.Choice(["max", "min"], case_sensitive=False),
    help="Whether to maximise or minimise; one for each metric.",
)
@click.option(
    "--scope",
    metavar="[last|best|mean|last-K]",
    default="last",
    show_default=True,
    help="Which of a trial's values is compared. last-10 is the mean of its last 10.",
)
@click.option(
    "--aggregate",
    type=click.Choice(["mean", "median", "iqm"], case_sensitive=False),
    default="mean",
    show_default=True,
    help="How repeats and tasks are pooled. iqm is the interquartile mean.",
)
@click.option(
    "--tasks",
    metavar="KEYS",
    help="The config keys that define tasks, with commas; '' for none. Default: the spec's.",
)
@click.option(
    "--threshold", type=float, metavar="VALUE", help="Report the time to reach this value."
)
@click.option(
    "--at", metavar="[KEY=]N", help="Compare at a point of training: 200, or timesteps_total=1e7."
)
@click.option(
    "--group-by",
    multiple=True,
    metavar="KEY",
    help="Pool the trials that share this setting. Repeat it, or use commas.",
)
@click.option(
    "--filter",
    "filters",
    multiple=True,
    metavar="EXPR",
    help="Keep only matching trials: 'lr<0.01 and optimizer==adam'.",
)
@click.option("--sort", metavar="KEY", help="Order by this column; -KEY is descending.")
@click.option("--top", type=click.IntRange(min=1), metavar="N", help="List only the first N.")
@click.option("--plot", is_flag=True, help="Draw learning curves and, for groups, histograms.")
@click.option(
    "--smooth",
    type=click.IntRange(1, 10**9),
    default=1,
    metavar="N",
    help="Draw curves as the mean of the latest N results.",
)
@click.option(
    "--html",
    type=click.Path(dir_okay=False),
    metavar="FILE",
    help="Write a report: one file that works offline.",
)
@click.option("--serve", is_flag=True, help="Serve the report on loopback, and keep it current.")
@click.option(
    "--port", type=click.IntRange(0, 65535), metavar="N", help="For --serve; a free one by default."
)
@click.option(
    "--figure",
    type=click.Path(dir_okay=False),
    metavar="FILE",
    help="Draw curves, distributions and profiles to a .pdf, .svg or .png file.",
)
@add_baseline_options
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "json", "csv", "markdown", "latex"], case_sensitive=False),
    default="table",
    show_default=True,
    help="The format of standard output.",
)
def command(
    paths: tuple[str, ...],
    metrics: tuple[str, ...],
    modes: tuple[Any, ...],
    scope: str,
    aggregate: Any,
    tasks: str | None,
    threshold: float | None,
    at: str | None,
    group_by: tuple[str, ...],
    filters: tuple[str, ...],
    sort: str | None,
    top: int | None,
    plot: bool,
    smooth: int,
    html: str | None,
    serve: bool,
    port: int | None,
    figure: str | None,
    baseline: str | None,
    tolerance: str | None,
    output_format: str,
) -> None:
    """Find the best trial and checkpoint, and compare settings.

    PATH is a trial directory, an experiment directory (Ray Tune's too), a directory of
    experiments or a URL. Without one, the newest experiment is read.

    \b
    Examples:
      tunecli analyze
      tunecli analyze --metric reward --at 200 --group-by arrangement --plot
      tunecli analyze tune_results/old tune_results/new --html report.html
      tunecli analyze tune_results/new --baseline tune_results/old --tolerance 2%
    """
    from msgspec.structs import replace

    from tunecli.analysis import query_execution
    from tunecli.analysis.filters import parse_filter
    from tunecli.analysis.loader import read_experiments
    from tunecli.analysis.query import parse_training_point
    from tunecli.display import analysis_report

    conditions = []
    for expression in filters:
        conditions += parse_filter(expression)
    training_point = None if at is None else parse_training_point(at)
    group_keys = []
    for value in group_by:
        group_keys += [key.strip() for key in value.split(",")]
    task_keys = None
    if tasks is not None:
        task_keys = tuple(key.strip() for key in tasks.split(",") if key.strip())
    if figure is not None:
        from tunecli.analysis import figures

        figures.get_figure_format(figure)
    if html:
        from tunecli.analysis.html_report import check_report_path

        check_report_path(html)
    if port is not None and not serve:
        raise click.UsageError("--port needs --serve.")

    earlier = load_baseline(baseline, tolerance)
    report = None

    def load_ranking(locations: Sequence[str], track_progress: ProgressTracker) -> Ranking:
        experiments = read_experiments(locations, track_progress)
        query = query_execution.build_query(experiments, metrics, modes, scope, training_point)
        query = replace(
            query, aggregate=aggregate, smoothing=smooth, threshold=threshold, task_keys=task_keys
        )
        if (plot or html or serve or figure) and not query.metrics:
            trials = [trial for experiment in experiments for trial in experiment.trials]
            raise query_execution.make_missing_metric_error(trials)
        ranking = query_execution.rank_trials(
            experiments, query, conditions, group_keys, track_progress
        )
        if sort is not None:
            query_execution.sort_ranking(ranking, sort)
        return ranking

    with print_warnings_at_end():
        ranking = load_ranking(paths, _track_progress)
        if html:
            from tunecli.analysis.html_report import write_report

            write_report(ranking, html, filters, _track_progress)
        if figure is not None:
            figures.write_figure(ranking, figure, top)
        if earlier is not None:
            report = earlier.compare_ranking(ranking, conditions, group_keys)
        is_grouped = bool(group_keys)
        analysis_report.print_ranking(
            ranking, output_format, top, is_grouped, _track_progress, report
        )
        if plot:
            analysis_report.print_plots(ranking, output_format, top)
        analysis_report.print_notes(ranking, [path for path in (html, figure) if path])
    if serve:
        from tunecli.analysis.report_server import serve_report

        # Without this, a newer run would replace the default experiment in the open page.
        if not paths and not ranking.is_single_trial:
            paths = tuple(experiment.path for experiment in ranking.experiments)
        serve_report(lambda: load_ranking(paths, iter), filters, port or 0)
    if report is not None:
        sys.exit(report.exit_status)


def _track_progress(trials: Collection[Any]) -> Iterator[Any]:
    is_hidden = len(trials) < _MIN_TRIALS_FOR_PROGRESS_BAR or not sys.stderr.isatty()
    with click.progressbar(
        trials,
        label="Reading trials",
        file=sys.stderr,
        hidden=is_hidden,
        width=0,
        update_min_steps=50,
    ) as progress_bar:
        yield from progress_bar
    if not is_hidden:
        click.echo(_ERASE_PREVIOUS_LINE, nl=False, err=True)
