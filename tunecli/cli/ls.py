"""`tunecli ls`."""

import os
from typing import Any

import click

from tunecli.cli import options
from tunecli.model.serialization import escape_control_characters, format_value


@click.command("ls")
@click.argument("local_dir", required=False, metavar="[LOCAL_DIR]", type=click.Path())
@options.output_format
def command(local_dir: str | None, output_format: str) -> None:
    """List the experiments in a results directory, oldest first.

    \b
    Example:
      tunecli ls tune_results
    """
    from tunecli.display.tables import print_json, print_records
    from tunecli.store.listing import summarize_experiments

    summaries = summarize_experiments(local_dir)
    for summary in summaries:
        if "error" in summary:
            line = summary["error"].partition("\n")[0]
            click.echo(escape_control_characters(f"Warning: {line}"), err=True)
    if output_format == "json":
        print_json({"experiments": summaries})
    elif not summaries:
        click.echo("There are no experiments. Start one with: tunecli run SPEC", err=True)
    elif output_format == "csv":
        print_records(summaries, "csv")
    else:
        print_records([_format_summary(summary) for summary in summaries], output_format)


def _format_summary(summary: dict[str, Any]) -> dict[str, Any]:
    from tunecli.store.disk_usage import format_size

    best = None
    if summary["best_value"] is not None:
        best = f"{summary['metric']}={format_value(summary['best_value'])}"
    return {
        # Unlike the experiment's name, its directory's name is unique.
        "name": os.path.basename(summary["path"]),
        "state": summary["state"],
        "trials": ", ".join(f"{count:,} {status}" for status, count in summary["counts"].items()),
        "best": best,
        "started": (summary["started"] or "")[:16].replace("T", " "),
        "size": format_size(summary["size_bytes"]),
    }
