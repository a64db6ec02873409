"""`tunecli schema`."""

import click


@click.command("schema")
def command() -> None:
    """Print the JSON Schema of a spec, for editors.

    \b
    Example:
      tunecli schema > tunecli.schema.json
    """
    import json

    from tunecli.spec.schema import load_schema

    click.echo(json.dumps(load_schema(), indent=2))
