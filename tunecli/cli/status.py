"""`tunecli status`."""

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from tunecli.cli import options

if TYPE_CHECKING:
    from tunecli.store.reader import ExperimentSnapshot

_POLL_INTERVAL_S = 0.5


@click.command("status")
@click.argument("path", required=False, metavar="[DIR]", type=click.Path())
@click.option("--watch", is_flag=True, help="Refresh the table until the runner exits.")
@options.output_format
def command(path: str | None, watch: bool, output_format: str) -> None:
    """Show the status of an experiment, by default the newest. It may be running.

    \b
    Example:
      tunecli status tune_results/spec --watch
    """
    from tunecli.display.status_table import StatusTable
    from tunecli.store.discovery import find_newest_experiment
    from tunecli.store.reader import read_snapshot

    snapshot = read_snapshot(find_newest_experiment(path), skip_damaged_results=True)
    _print_damage_warnings(snapshot)
    if watch and output_format == "table" and sys.stdout.isatty():
        from tunecli.display.status_view import watch_status

        watch_status(snapshot, _poll_snapshot(snapshot))
        return
    if watch:
        _print_count_changes(snapshot)
    if output_format == "table":
        from tunecli.display.status_view import print_status

        print_status(snapshot)
    elif output_format == "json":
        _print_json(snapshot)
    else:
        from tunecli.display.trial_table import print_trials

        table = StatusTable(snapshot.manifest.name, snapshot.state, snapshot.is_live)
        print_trials([table], output_format)


def _print_damage_warnings(snapshot: ExperimentSnapshot) -> None:
    from tunecli.model.serialization import escape_control_characters
    from tunecli.store.damage import describe_damage

    messages = describe_damage(
        snapshot.path, snapshot.manifest, snapshot.state, snapshot.journal_errors, snapshot.is_live
    )
    for message in messages:
        line = " ".join(message.splitlines())
        click.echo(f"Warning: {escape_control_characters(line)}", err=True)


def _print_count_changes(snapshot: ExperimentSnapshot) -> None:
    """Print the trial counts on standard error whenever they change, until the runner exits."""
    from tunecli.display.status_table import StatusTable

    previous_counts = ""
    for _ in _poll_snapshot(snapshot):
        counts = StatusTable("", snapshot.state, snapshot.is_live).format_counts()
        if counts != previous_counts:
            click.echo(counts, err=True)
            previous_counts = counts


def _poll_snapshot(snapshot: ExperimentSnapshot) -> Iterator[None]:
    """Yield now, and after each refresh of `snapshot`, until the runner exits."""
    yield
    while snapshot.is_live:
        time.sleep(_POLL_INTERVAL_S)
        snapshot.read_new_events()
        yield


def _print_json(snapshot: ExperimentSnapshot) -> None:
    import os

    from msgspec.structs import asdict

    from tunecli.display.tables import print_json
    from tunecli.store.slurm_jobs import SLURM_DIRECTORY, read_slurm_jobs

    state = snapshot.state
    path = os.path.abspath(snapshot.path)
    trials = [
        {
            "id": trial.id,
            "path": os.path.join(path, trial.directory_name),
            "status": trial.get_displayed_status(snapshot.is_live).value,
            "reason": trial.reason,
            "config": trial.config,
            "iterations": trial.iteration,
            "last_result": trial.last_result,
        }
        for trial in state.trials
    ]
    experiment = {
        "name": snapshot.manifest.name,
        "path": path,
        "live": snapshot.is_live,
        "finished": state.finished,
        "counts": state.count_by_status(snapshot.is_live),
        "trials": trials,
    }
    if os.path.isdir(os.path.join(path, SLURM_DIRECTORY)):
        jobs = read_slurm_jobs(path) if snapshot.is_live else []
        experiment["slurm_jobs"] = [asdict(job) for job in jobs]
    print_json({"experiments": [experiment]})
