"""`tunecli diff`."""

import click

from tunecli.cli import options
from tunecli.model.serialization import escape_control_characters


@click.command("diff")
@click.argument("first", metavar="A", type=click.Path())
@click.argument("second", metavar="B", type=click.Path())
@options.output_format
def command(first: str, second: str, output_format: str) -> None:
    """Show how two trials or experiments differ: config, results, source, packages.

    A and B are directories, or the numbers or names of trials in the newest experiment.

    \b
    Examples:
      tunecli diff 3 7
      tunecli diff tune_results/spec tune_results/spec_best
    """
    from tunecli.analysis.differences import build_differences_json, find_differences
    from tunecli.display.differences import print_differences
    from tunecli.display.tables import print_json

    differences = find_differences(first, second)
    for note in differences.notes:
        click.echo(escape_control_characters(f"note: {note}"), err=True)
    if output_format == "json":
        print_json(build_differences_json(differences))
    else:
        print_differences(differences, output_format)
