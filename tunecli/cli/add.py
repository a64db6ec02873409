"""`tunecli add`."""

import click

from tunecli.model.serialization import escape_multiline_text


@click.command("add")
@click.argument("path", required=False, metavar="[DIR]", type=click.Path())
@click.option(
    "--config",
    "configs",
    required=True,
    multiple=True,
    metavar="MAPPING",
    help="Config values as YAML. Keys that are left out are sampled. May be repeated.",
)
def command(path: str | None, configs: tuple[str, ...]) -> None:
    """Queue a config, ahead of the searcher's.

    DIR defaults to the newest experiment. If it is not running, the next resume runs the config.

    \b
    Example:
      tunecli add --config '{lr: 0.1}'
    """
    from tunecli.runner.control_client import request_add

    for config_text in configs:
        click.echo(escape_multiline_text(request_add(path, config_text)))
