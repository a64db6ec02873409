"""Options that several commands share."""

import click

output_format = click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "json", "csv", "markdown"], case_sensitive=False),
    default="table",
    show_default=True,
    help="The format of standard output.",
)
