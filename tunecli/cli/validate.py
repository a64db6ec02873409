"""`tunecli validate`."""

from typing import TYPE_CHECKING

import click

from tunecli.cli import options
from tunecli.model.errors import TuneError

if TYPE_CHECKING:
    from tunecli.spec.experiment import Experiment


@click.command("validate")
@click.argument("specs", nargs=-1, required=True, metavar="SPEC...", type=click.Path())
@click.option(
    "--strict",
    is_flag=True,
    help="Also load your code, and fail on whatever would stop or weaken a run on this machine.",
)
@click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Replace a value of the spec, as for run.",
)
@options.output_format
def command(
    specs: tuple[str, ...], strict: bool, overrides: tuple[str, ...], output_format: str
) -> None:
    """Check spec files. Without --strict, none of your code is imported.

    \b
    Examples:
      tunecli validate spec.yaml
      tunecli validate spec.yaml --strict --set repeats=5
    """
    from tunecli.display import dry_run
    from tunecli.display.tables import print_json, print_table
    from tunecli.engine.resources import ResourceAllocator
    from tunecli.executors.machine import Machine
    from tunecli.model.serialization import escape_control_characters
    from tunecli.runner.environment_checks import format_environment_notes
    from tunecli.spec.diagnostics import map_collecting_errors
    from tunecli.spec.loader import load_experiments

    # Each file is loaded separately: unlike in a run, two files may use the same experiment name.
    previews_by_file = map_collecting_errors(
        lambda path: dry_run.build_previews(load_experiments([path], overrides)), specs
    )
    checked = []
    notes = []
    for path, previews in zip(specs, previews_by_file, strict=True):
        for preview in previews:
            checked.append((path, preview))
            notes += preview.notes
    if strict:
        _check_strictly([preview.experiment for _, preview in checked], notes)
    else:
        allocator = ResourceAllocator({"": Machine().capacity})
        notes += format_environment_notes([preview.experiment for _, preview in checked], allocator)
    dry_run.print_notes(notes)
    headers = ("file", "name", "trial_count")
    rows = [(path, preview.experiment.name, preview.trial_count) for path, preview in checked]
    if output_format == "json":
        experiments = [dict(zip(headers, row, strict=True)) for row in rows]
        print_json({"experiments": experiments, "notes": notes})
    elif output_format == "table":
        for path, preview in checked:
            click.echo(escape_control_characters(f"{path} is valid: {preview.format_title()}"))
    else:
        print_table(headers, rows, output_format)


def _check_strictly(experiments: list[Experiment], notes: list[str]) -> None:
    """Raise TuneError if a run would reject `experiments` or warn, or if there are `notes`."""
    from tunecli.runner.strict_validation import check_experiments

    warnings = dict.fromkeys([*notes, *check_experiments(experiments)])
    if warnings:
        raise TuneError("\n".join(["--strict fails on a run's notes:", *warnings]))
