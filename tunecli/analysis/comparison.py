"""The result of `ExperimentAnalysis.compare`."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tunecli.analysis import tables
from tunecli.analysis.filters import Condition
from tunecli.analysis.loader import read_experiments
from tunecli.analysis.query_execution import rank_trials
from tunecli.analysis.ranking import Ranking
from tunecli.analysis.time_to_threshold import build_threshold_table
from tunecli.analysis.trial_view import AnalysisError, PathLike, make_dataframe
from tunecli.model.errors import TuneError

if TYPE_CHECKING:
    from pandas import DataFrame


class Comparison:
    """Holds the tables of `ranking` as the pandas frames `trials`, `groups` and `differences`.

    `conditions` and `group_by` are those with which `ranking` was built.
    """

    def __init__(
        self, ranking: Ranking, conditions: Sequence[Condition] = (), group_by: Sequence[str] = ()
    ) -> None:
        self._conditions = conditions
        self._group_by = group_by
        self._ranking = ranking
        groups_table = tables.build_groups_table(
            ranking, ranking.groups, machine_readable=True, null_text=None
        )
        self.trials = _to_dataframe(tables.build_trials_table(ranking, ranking.trials))
        self.groups = _to_dataframe(groups_table)
        self.differences = _to_dataframe(tables.build_differences_table(ranking))

    @cached_property
    def tasks(self) -> DataFrame:
        """The row of `trials` for the best trial of each task."""
        best_trials = [task.best_trial for task in self._ranking.tasks if task.best_trial]
        return _to_dataframe(tables.build_trials_table(self._ranking, best_trials))

    @cached_property
    def configs(self) -> DataFrame:
        """Each config's normalised scores over all tasks, with intervals, best first."""
        from tunecli.analysis.task_statistics import build_configs_table

        ranking = self._ranking
        return _to_dataframe(build_configs_table(ranking, ranking.configs, machine_readable=True))

    @cached_property
    def improvements(self) -> DataFrame:
        """The probability that a run of the best config beats a run of each of the next."""
        from tunecli.analysis.task_statistics import build_improvements_table

        return _to_dataframe(build_improvements_table(self._ranking))

    @cached_property
    def time_to_threshold(self) -> DataFrame:
        """How many runs of each group reached the threshold, and their median time."""
        return _to_dataframe(build_threshold_table(self._ranking))

    def find_regressions(
        self, baseline: PathLike, tolerance: str | float | None = None
    ) -> list[dict[str, Any]]:
        """Return the `regressions` of `tunecli analyze --baseline`: an empty list is a pass.

        Args:
            baseline: The path or URL of an earlier run.
            tolerance: How much worse a config may be: an amount, or a percentage such as `"2%"`.

        Raises:
            ValueError: If the runs cannot be compared, for example because no config is in both.
        """
        from tunecli.analysis.baseline import Baseline

        try:
            earlier = Baseline(os.fspath(baseline), tolerance)
            report = earlier.compare_ranking(self._ranking, self._conditions, self._group_by)
        except TuneError as error:
            raise AnalysisError(str(error)) from None
        if report.errors and not report.regressions:
            raise AnalysisError(" ".join(report.errors))
        return [regression.to_json() for regression in report.regressions]

    def save_figure(self, path: PathLike, top: int | None = None) -> None:
        """Draw the best `top` configs, at most eight, to `path`: a PDF, SVG or PNG file."""
        from tunecli.analysis.figures import write_figure

        write_figure(self._ranking, os.fspath(path), top)

    def save_report(self, path: PathLike) -> None:
        """Write the HTML report to `path`, as `tunecli analyze --html` does."""
        from tunecli.analysis.html_report import write_report

        write_report(self._ranking, os.fspath(path), self._format_filters())

    def serve_report(self, port: int = 0) -> None:
        """Serve the HTML report on the loopback `port`, and keep it current, until Ctrl-C."""
        from tunecli.analysis.report_server import serve_report

        serve_report(self._reload_ranking, self._format_filters(), port)

    def to_latex(self, top: int | None = None) -> str:
        """Return a booktabs table of the best `top` configs."""
        from tunecli.analysis.latex import render_latex_table

        return render_latex_table(self._ranking, top)

    def _format_filters(self) -> list[str]:
        return [
            f"{condition.key}{condition.operator}{condition.text}" for condition in self._conditions
        ]

    def _reload_ranking(self) -> Ranking:
        paths = [experiment.path for experiment in self._ranking.experiments]
        if self._ranking.is_single_trial:
            paths = [trial.path for trial in self._ranking.experiments[0].trials]
        experiments = read_experiments(paths)
        return rank_trials(experiments, self._ranking.query, self._conditions, self._group_by)


def _to_dataframe(table: tables.Table) -> DataFrame:
    headers, rows = table
    return make_dataframe(rows, headers)
