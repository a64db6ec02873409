"""`tunecli update`."""

import click

from tunecli.model.serialization import escape_multiline_text


@click.command("update")
@click.argument("path", required=False, metavar="[DIR]", type=click.Path())
@click.option(
    "-j", "--jobs", type=click.IntRange(1, 10**6), help="Maximum number of concurrent trials."
)
@click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a value of the spec, as resume does. The value is YAML.",
)
def command(path: str | None, jobs: int | None, overrides: tuple[str, ...]) -> None:
    """Change a live run without restarting its trials.

    DIR defaults to the newest experiment.

    \b
    Example:
      tunecli update -j 8 --set num_samples=100 --set stop.training_iteration=50
    """
    from tunecli.runner.control_client import request_update

    click.echo(escape_multiline_text(request_update(path, overrides, jobs)))
