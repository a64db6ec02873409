"""`tunecli clean`."""

from functools import partial
from typing import TYPE_CHECKING

import click

from tunecli.model.serialization import escape_control_characters

if TYPE_CHECKING:
    from tunecli.store.cleaning import CleaningPlan

_MAX_LISTED_TRIALS = 10


@click.command("clean")
@click.argument("path", required=False, metavar="[DIR]", type=click.Path())
@click.option(
    "--keep-best",
    "keep_count",
    required=True,
    metavar="K",
    type=click.IntRange(min=0),
    help="The number of best trials, or configs with repeats, whose checkpoints stay.",
)
@click.option("--dry-run", is_flag=True, help="Show what would be freed, and delete nothing.")
def command(path: str | None, keep_count: int, dry_run: bool) -> None:
    """Delete the checkpoints of all but the best trials.

    DIR defaults to the newest experiment, and must not be running. Results and logs stay.

    \b
    Example:
      tunecli clean --keep-best 3 --dry-run
    """
    from tunecli.store.cleaning import clean_experiment
    from tunecli.store.discovery import find_newest_experiment

    directory = find_newest_experiment(path)
    clean_experiment(directory, keep_count, dry_run, partial(_print_plan, directory, dry_run))


def _print_plan(directory: str, is_dry_run: bool, plan: CleaningPlan) -> None:
    from tunecli.store.disk_usage import format_size

    if plan.best_trials:
        click.echo(f"Keeping the best: {_format_trials(plan.best_trials)}")
    if plan.unfinished_trials:
        click.echo(f"Keeping the unfinished: {_format_trials(plan.unfinished_trials)}")
    directory = escape_control_characters(directory)
    if not plan.deletions:
        click.echo(f"There is nothing to delete in {directory}")
        return
    verb = "Would free" if is_dry_run else "Freeing"
    count = len(plan.deletions)
    trials = _format_trials(sorted({deletion.trial for deletion in plan.deletions}))
    click.echo(
        f"{verb} {format_size(plan.size_bytes)} in {directory}: "
        f"{count:,} checkpoint{'s' * (count != 1)} of {trials}"
    )


def _format_trials(indices: list[int]) -> str:
    from tunecli.model.trial import format_trial_id

    text = ", ".join(map(format_trial_id, indices[:_MAX_LISTED_TRIALS]))
    if len(indices) > _MAX_LISTED_TRIALS:
        text += f" and {len(indices) - _MAX_LISTED_TRIALS:,} more"
    return f"trial{'s' * (len(indices) != 1)} {text}"
