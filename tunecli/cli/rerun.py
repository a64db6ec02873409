"""`tunecli rerun`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from tunecli.model.serialization import escape_control_characters, format_value

if TYPE_CHECKING:
    from tunecli.runner.rerun import RerunResult

_MAX_PRINTED_METRICS = 8


@click.command("rerun")
@click.argument("trial")
@click.argument("path", required=False, metavar="[DIR]", type=click.Path())
@click.option("--pdb", "post_mortem", is_flag=True, help="Start the debugger at an exception.")
@click.option("--current-code", is_flag=True, help="Run the files on disk, not the stored source.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "json"], case_sensitive=False),
    default="table",
    help="With json, the trial's own output goes to standard error.",
)
def command(
    trial: str, path: str | None, post_mortem: bool, current_code: bool, output_format: str
) -> None:
    """Run one trial again in this terminal, where breakpoint() works.

    TRIAL is a number, name or directory. DIR defaults to the newest experiment, and is not changed.

    \b
    Example:
      tunecli rerun 3 --pdb
    """
    from tunecli.display.tables import print_json
    from tunecli.model.trial import Status
    from tunecli.runner.rerun import RerunOptions, rerun_trial
    from tunecli.store.discovery import resolve_trial_argument

    directory, identifier = resolve_trial_argument(trial, path)
    options = RerunOptions(
        post_mortem=post_mortem,
        uses_current_code=current_code,
        output_descriptor=2 if output_format == "json" else 1,
        on_note=lambda text: _print_line(f"note: {text}"),
        on_result=_print_result,
    )
    result = rerun_trial(directory, identifier, options)
    has_failed = result.rerun.status is Status.ERROR
    if output_format == "json":
        error = result.rerun.reason if has_failed else None
        print_json({"last_result": result.rerun.last_result, "error": error})
    if has_failed:
        _print_line(f"trial {result.rerun.id} failed: {result.rerun.reason}")
        sys.exit(1)
    if output_format == "table":
        _print_comparison(result)


def _print_line(line: str) -> None:
    click.echo(escape_control_characters(line), err=True)


def _print_result(result: dict[str, Any]) -> None:
    from tunecli.analysis.differences import select_metrics

    metrics = list(select_metrics(result).items())[:_MAX_PRINTED_METRICS]
    text = ", ".join(f"{key}={format_value(value)}" for key, value in metrics)
    _print_line(f"iteration {result.get('training_iteration')}: {text}")


def _print_comparison(result: RerunResult) -> None:
    from tunecli.analysis.differences import compare_values, select_metrics
    from tunecli.display.differences import print_value_differences

    rerun = result.rerun
    differences = compare_values(
        {"iterations": result.original.iteration, **select_metrics(result.original.last_result)},
        {"iterations": rerun.iteration, **select_metrics(rerun.last_result)},
    )
    summary = f"trial {rerun.id} finished at iteration {rerun.iteration}"
    if not differences:
        click.echo(f"{summary}, with the same last result as the original")
        return
    click.echo(f"{summary}, and its last result differs from the original")
    print_value_differences(differences, ["result", "original", "rerun"], "table")
