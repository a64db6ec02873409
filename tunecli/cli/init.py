"""`tunecli init`."""

import os
import shlex

import click

from tunecli.model.errors import TuneError

_STARTER_DIRECTORY = os.path.join(os.path.dirname(__file__), "starter")
#: The name of each file to write, and of its source in `_STARTER_DIRECTORY`.
_STARTER_FILES = {"spec.yaml": "spec.yaml", "train.py": "train.py.txt"}


@click.command("init")
@click.argument("directory", default=".", metavar="[DIR]", type=click.Path(file_okay=False))
def command(directory: str) -> None:
    """Write a starter spec and trainable, which need nothing else installed.

    \b
    Example:
      tunecli init my_study && tunecli run my_study/spec.yaml
    """
    import shutil

    source_paths = {}
    for name, source_name in _STARTER_FILES.items():
        target_path = os.path.normpath(os.path.join(directory, name))
        source_paths[target_path] = os.path.join(_STARTER_DIRECTORY, source_name)
    existing_paths = [path for path in source_paths if os.path.lexists(path)]
    if existing_paths:
        raise TuneError(
            f"nothing was written, to avoid overwriting {' and '.join(existing_paths)}. "
            "Name another directory: tunecli init DIR"
        )
    os.makedirs(directory, exist_ok=True)
    for target_path, source_path in source_paths.items():
        shutil.copyfile(source_path, target_path)
    spec_path, trainable_path = source_paths
    click.echo(f"Wrote {spec_path} and {trainable_path}.")
    click.echo(f"Next: tunecli run {shlex.quote(spec_path)}")
