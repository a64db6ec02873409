"""`tunecli run`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from tunecli.cli.junit_command import JUnitCommand
from tunecli.cli.running import RunInvocation, add_run_options
from tunecli.store.file_tree import remove_tree

if TYPE_CHECKING:
    from tunecli.spec.experiment import Experiment


@click.command("run", cls=JUnitCommand)
@click.argument("specs", nargs=-1, required=True, metavar="SPEC...", type=click.Path())
@click.option("--only", multiple=True, metavar="NAME", help="Run only this experiment of a file.")
@click.option(
    "--local-dir",
    type=click.Path(file_okay=False),
    help="Results directory. Default: the spec's local_dir, $TUNE_RESULT_DIR or ./tune_results.",
)
@click.option("--dry-run", is_flag=True, help="List the trials; run and write nothing.")
@click.option("--smoke", is_flag=True, help="Check that the spec runs: few trials, 2 iterations.")
@click.option("--resume", is_flag=True, help="Resume the newest run of this name, if any.")
@click.option(
    "--from-best",
    metavar="DIR",
    type=click.Path(),
    help="Run the best config of this earlier experiment.",
)
@add_run_options
def command(
    specs: tuple[str, ...],
    only: tuple[str, ...],
    local_dir: str | None,
    dry_run: bool,
    smoke: bool,
    resume: bool,
    from_best: str | None,
    **options: Any,
) -> None:
    """Run the experiments in spec files.

    \b
    Examples:
      tunecli run spec.yaml
      tunecli run spec.yaml --set config.lr=0.01 -j 4
      tunecli run spec.yaml --from-best tune_results/spec --set repeats=5
    """
    if smoke and (resume or dry_run):
        raise click.UsageError("--smoke cannot be used with --resume or --dry-run")
    if options["baseline"] is not None and (smoke or dry_run):
        raise click.UsageError("--baseline cannot be used with --smoke or --dry-run")
    if options["retry_errored"] and not resume:
        raise click.UsageError("--retry-errored needs --resume")
    invocation = RunInvocation(options, starts_trials=not dry_run)
    from tunecli.spec.loader import load_experiments

    overrides = options["overrides"]
    experiments = load_experiments(specs, overrides, only)
    if from_best:
        from tunecli.runner.resume_requests import apply_best_config

        experiments = [
            apply_best_config(experiment, from_best, overrides) for experiment in experiments
        ]
    if dry_run:
        _print_dry_run(invocation, experiments)
        invocation.write_junit_report([], None)
    elif smoke and not local_dir:
        sys.exit(_run_temporary_smoke_test(invocation, experiments))
    else:
        from tunecli.runner.resume_requests import resume_latest_or_start
        from tunecli.runner.run import RunRequest

        requests = [
            RunRequest(experiment, local_dir, smoke, retry_errored=options["retry_errored"])
            for experiment in experiments
        ]
        if resume:
            requests = [resume_latest_or_start(request) for request in requests]
        summary = invocation.run_requests(requests)
        sys.exit(invocation.report_summary(summary))


def _print_dry_run(invocation: RunInvocation, experiments: list[Experiment]) -> None:
    from tunecli.display.dry_run import print_dry_run
    from tunecli.engine.resources import ResourceAllocator
    from tunecli.runner.environment_checks import format_environment_notes

    uses_cluster = invocation.uses_cluster
    allocator = ResourceAllocator({"": invocation.build_machine().capacity}, elastic=uses_cluster)
    notes = format_environment_notes(experiments, allocator)
    print_dry_run(experiments, invocation.options["output_format"], notes)


def _run_temporary_smoke_test(invocation: RunInvocation, experiments: list[Experiment]) -> int:
    """Run in a temporary directory, which is kept only after a failure. Return the exit status."""
    import tempfile

    from tunecli.display.summary import get_exit_status
    from tunecli.runner.run import RunRequest

    directory = tempfile.mkdtemp(prefix="tunecli_smoke_")
    has_failed = False
    try:
        requests = [RunRequest(experiment, directory, smoke=True) for experiment in experiments]
        summary = invocation.run_requests(requests)
        has_failed = get_exit_status(summary) == 1
        return invocation.report_summary(summary, keeps_results=has_failed)
    finally:
        if not has_failed:
            remove_tree(directory)
