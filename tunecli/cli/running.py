"""What `run` and `resume` share: their options, and running requests to get an exit status."""

import math
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from tunecli.cli.baseline import (
    add_baseline_options,
    check_requests,
    compare_results,
    load_baseline,
)
from tunecli.cli.junit_command import REPORT_WRITTEN
from tunecli.cli.log_level import shows_diagnostics
from tunecli.cli.options import output_format
from tunecli.cli.standard_streams import ignore_stdout_disconnect
from tunecli.worker.bootstrap import ForkServerProcess

if TYPE_CHECKING:
    from tunecli.analysis.baseline import BaselineReport
    from tunecli.executors.machine import Machine
    from tunecli.runner.loop import RunSummary
    from tunecli.runner.run import RunRequest, RunResult


class _FiniteFloatRange(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number", param, ctx)
        return number


def _parse_resources(
    ctx: click.Context, param: click.Parameter, values: Sequence[str]
) -> dict[str, float]:
    resources = {}
    for value in values:
        name, equals_sign, amount = value.partition("=")
        if not (name and equals_sign):
            raise click.BadParameter(f"{value!r} is not of the form NAME=AMOUNT")
        if name in ("cpu", "gpu"):
            raise click.BadParameter(f"{name!r} is not a custom resource; use --{name}s")
        resources[name] = _FiniteFloatRange(min=0).convert(amount, param, ctx)
    return resources


_OPTIONS: list[Callable[[Any], Any]] = [
    click.option(
        "--set",
        "overrides",
        multiple=True,
        metavar="KEY=VALUE",
        help="Replace a value of the spec, such as config.lr=0.1. The value is YAML.",
    ),
    click.option("--retry-errored", is_flag=True, help="When resuming, run failed trials again."),
    click.option(
        "-j", "--jobs", type=click.IntRange(min=1), help="Maximum number of concurrent trials."
    ),
    click.option(
        "--cpus",
        type=_FiniteFloatRange(min=0),
        help="CPUs to use. Default: all, or --jobs if that is more.",
    ),
    click.option("--gpus", type=click.IntRange(0, 4096), help="GPUs to use. Default: all visible."),
    click.option(
        "--resource",
        "resources",
        multiple=True,
        metavar="NAME=AMOUNT",
        callback=_parse_resources,
        help="A custom resource that this machine has, or its memory in bytes.",
    ),
    click.option("--ray-address", metavar="ADDRESS", help="Run the trials on this Ray cluster."),
    click.option(
        "--slurm",
        metavar="OPTIONS",
        help="Run the trials in SLURM jobs with these sbatch options, as in time=4:00:00,mem=8G.",
    ),
    click.option(
        "--slurm-jobs",
        type=click.IntRange(min=1),
        help="Maximum number of SLURM jobs at once. Default: 1.",
    ),
    click.option("--fail-fast", is_flag=True, help="Stop when a trial fails with no retries left."),
    click.option(
        "--grace-period",
        type=_FiniteFloatRange(min=0),
        metavar="SECONDS",
        help="Time for trials to checkpoint after Ctrl-C or SIGTERM. Default: 25.",
    ),
    click.option("--junit-xml", type=click.Path(dir_okay=False), help="Write a JUnit report."),
    add_baseline_options,
    output_format,
    click.option("-q", "--quiet", is_flag=True, help="Show only notes, failures and the summary."),
    click.option("-v", "--verbose", is_flag=True, help="Show every result."),
]


def add_run_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Decorate `command` with the options that `RunInvocation` reads."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


class RunInvocation:
    """One `run` or `resume` command. Raises `click.UsageError` if its options conflict.

    Args:
        options: The values of the options that `add_run_options` declares.
        starts_trials: Whether the command runs trials, and so needs a fork server.
    """

    def __init__(self, options: dict[str, Any], starts_trials: bool = True) -> None:
        _check_options(options)
        self.options = options
        self._baseline = load_baseline(options["baseline"], options["tolerance"])
        self._baseline_reports: dict[str, BaselineReport] = {}
        self.uses_cluster = options["ray_address"] is not None or options["slurm"] is not None
        self._upload_error: Exception | None = None
        self._fork_server: ForkServerProcess | None = None
        if starts_trials and not self.uses_cluster:
            # Started first, so that its interpreter starts up while the spec is being read.
            self._fork_server = ForkServerProcess()

    def build_machine(self) -> Machine:
        """Return the local machine's resources, as limited by the options."""
        from tunecli.executors.machine import Machine

        options = self.options
        return Machine(options["cpus"], options["gpus"], options["resources"], options["jobs"])

    def run_requests(self, requests: Sequence[RunRequest]) -> RunSummary:
        """Run the experiments of `requests` on one executor, and display their progress."""
        from tunecli.display.selection import choose_display
        from tunecli.runner.factory import build_runner
        from tunecli.runner.loop import UploadError

        if self._baseline:
            check_requests(self._baseline, requests)
        ignore_stdout_disconnect()
        options = self.options
        runner = build_runner(
            choose_display(
                options["quiet"], options["verbose"], can_redraw=not shows_diagnostics()
            ),
            fork_server=self._fork_server,
            ray_address=options["ray_address"],
            slurm=options["slurm"],
            slurm_jobs=options["slurm_jobs"],
            cpus=options["cpus"],
            gpus=options["gpus"],
            custom_resources=options["resources"],
            jobs=options["jobs"],
            grace_period_s=options["grace_period"],
            fail_fast=options["fail_fast"],
        )
        try:
            return runner.run(requests)
        except UploadError as error:  # `report_summary` raises it after printing the summary.
            self._upload_error = error
            return error.summary

    def report_summary(self, summary: RunSummary, keeps_results: bool = True) -> int:
        """Print `summary`, write the JUnit report, and return the exit status.

        `keeps_results` is False if the experiment directories are about to be deleted.
        """
        from tunecli.display.summary import get_exit_status, print_summary

        if self._baseline:
            self._baseline_reports = compare_results(self._baseline, summary.results)
        error_message = None
        if self._upload_error:
            error_message = str(self._upload_error)
        elif summary.signal:
            error_message = f"the run was interrupted by {signal.Signals(summary.signal).name}"
        self.write_junit_report(summary.results, error_message)
        try:
            for line in print_summary(
                summary.results,
                self.options["output_format"],
                keeps_results,
                self._baseline_reports,
            ):
                click.echo(line, err=True)
            sys.stdout.flush()
        except OSError as error:
            self.write_junit_report(summary.results, f"the summary cannot be written: {error}")
            raise
        if self._upload_error:
            raise self._upload_error
        baseline_statuses = [report.exit_status for report in self._baseline_reports.values()]
        return get_exit_status(summary) or min(filter(None, baseline_statuses), default=0)

    def write_junit_report(self, results: Sequence[RunResult], error_message: str | None) -> None:
        """Write `results`, and the `error_message` that ended the run, if `--junit-xml` is set."""
        if self.options["junit_xml"]:
            from tunecli.display.junit import write_junit

            write_junit(results, self.options["junit_xml"], error_message, self._baseline_reports)
            click.get_current_context().meta[REPORT_WRITTEN] = True


def _check_options(options: dict[str, Any]) -> None:
    if options["quiet"] and options["verbose"]:
        raise click.UsageError("--quiet cannot be used with --verbose")
    sets_resources = (
        options["cpus"] is not None or options["gpus"] is not None or options["resources"]
    )
    for name, flag in (("ray_address", "--ray-address"), ("slurm", "--slurm")):
        if options[name] is not None and sets_resources:
            raise click.UsageError(f"with {flag}, resources come from the cluster; use --jobs")
    if options["slurm"] is not None and options["ray_address"] is not None:
        raise click.UsageError("--slurm cannot be used with --ray-address")
    if options["slurm"] is None and options["slurm_jobs"] is not None:
        raise click.UsageError("--slurm-jobs needs --slurm")
    if options["junit_xml"]:
        _check_report_path(os.path.abspath(options["junit_xml"]))


def _check_report_path(path: str) -> None:
    existing_path = path
    while not os.path.exists(existing_path):
        existing_path = os.path.dirname(existing_path)
    if existing_path != path and not os.path.isdir(existing_path):
        raise click.UsageError(f"--junit-xml: {existing_path} is not a directory")
    if not os.access(existing_path, os.W_OK):
        raise click.UsageError(f"--junit-xml: {existing_path} is not writable")
