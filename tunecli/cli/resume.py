"""`tunecli resume`."""

import shlex
import sys
from typing import Any

import click

from tunecli.cli.junit_command import JUnitCommand
from tunecli.cli.running import RunInvocation, add_run_options
from tunecli.model.serialization import escape_control_characters


@click.command("resume", cls=JUnitCommand)
@click.argument("location", required=False, metavar="[DIR or URL]", type=click.Path())
@click.option(
    "--spec-dir",
    type=click.Path(exists=True, file_okay=False),
    help="The current directory of the spec's code, if it has moved relative to the results.",
)
@click.option(
    "--local-dir",
    type=click.Path(file_okay=False),
    help="The directory to download a URL's experiment into. Default: as for run.",
)
@add_run_options
def command(
    location: str | None, spec_dir: str | None, local_dir: str | None, **options: Any
) -> None:
    """Continue an experiment, by default the newest, or extend it.

    \b
    Examples:
      tunecli resume
      tunecli resume tune_results/spec --set num_samples=60
      tunecli resume --retry-errored
      tunecli resume s3://bucket/runs/spec
    """
    is_url = location is not None and "://" in location
    if local_dir and location and not is_url:
        raise click.UsageError(
            f"--local-dir applies only to a URL; the directory {location} is resumed in place"
        )
    invocation = RunInvocation(options)
    from tunecli.runner.resume_requests import build_resume_request
    from tunecli.spec.validation import import_jsonschema_without_formats
    from tunecli.store.discovery import find_newest_experiment, find_unfinished_siblings

    import_jsonschema_without_formats()
    if location and is_url:
        experiment_location = location
    else:
        experiment_location = find_newest_experiment(location or local_dir)
    request = build_resume_request(
        experiment_location,
        options["overrides"],
        spec_dir=spec_dir,
        retry_errored=options["retry_errored"],
        local_dir=local_dir,
    )
    summary = invocation.run_requests([request])
    exit_status = invocation.report_summary(summary)
    if request.writer and not location:
        for path in find_unfinished_siblings(request.writer.path):
            hint = f"Also unfinished: tunecli resume {shlex.quote(path)}"
            click.echo(escape_control_characters(hint), err=True)
    sys.exit(exit_status)
