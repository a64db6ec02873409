"""`tunecli convert`."""

import click


@click.command("convert")
@click.argument("path", metavar="FILE", type=click.Path())
def command(path: str) -> None:
    """Print a W&B sweep file as the equivalent spec.

    \b
    Example:
      tunecli convert sweep.yaml > spec.yaml
    """
    from tunecli.display.dry_run import print_notes
    from tunecli.spec.conversion import format_spec, load_sweep

    experiment = load_sweep(path)
    print_notes(experiment.notes)
    click.echo(format_spec({"name": experiment.name} | experiment.spec), nl=False)
