"""`tunecli stop`."""

import click

from tunecli.model.serialization import escape_multiline_text


@click.command("stop")
@click.argument("path", required=False, metavar="[DIR]", type=click.Path())
@click.option(
    "--trial",
    "trials",
    multiple=True,
    metavar="ID",
    help="End this trial, given by number or name, and let the run continue.",
)
def command(path: str | None, trials: tuple[str, ...]) -> None:
    """Stop some trials of a live run, or interrupt the run as Ctrl-C does.

    DIR defaults to the newest experiment. Trials save a checkpoint if they can.

    \b
    Examples:
      tunecli stop --trial 3 --trial 7
      tunecli stop tune_results/spec
    """
    from tunecli.runner.control_client import request_stop

    click.echo(escape_multiline_text(request_stop(path, trials)))
