"""`tunecli logs`."""

import os
import sys
import time

import click

from tunecli.model import file_names

_POLL_INTERVAL_S = 0.2
_CHUNK_BYTES = 1 << 20
#: The ASCII control characters, except tabs and line ends.
_CONTROL_BYTES = bytes(code for code in (*range(32), 127) if code not in b"\t\n\r")


@click.command("logs")
@click.argument("trial")
@click.argument("path", required=False, metavar="[DIR]", type=click.Path())
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the trial has ended.")
def command(trial: str, path: str | None, follow: bool) -> None:
    """Print a trial's output. TRIAL is a number, name or directory.

    DIR defaults to the newest experiment.

    \b
    Examples:
      tunecli logs 3 --follow
      tunecli logs tune_results/spec/00003_lr=0.1
    """
    from tunecli.model.trial_lookup import find_trial
    from tunecli.store.discovery import resolve_trial_argument
    from tunecli.store.logs import get_log_names
    from tunecli.store.reader import read_snapshot

    directory, identifier = resolve_trial_argument(trial, path)
    snapshot = read_snapshot(directory, "none")
    selected_trial = find_trial(snapshot.state.trials, identifier, directory)
    trial_directory = os.path.join(snapshot.path, selected_trial.directory_name)
    offsets = dict.fromkeys(get_log_names(snapshot.manifest.spec.get("log_to_file")), 0)
    while True:
        # Checked before printing, so that output written just before the end is not missed.
        expects_output = follow and snapshot.is_live and not selected_trial.ended
        for name, offset in offsets.items():
            offsets[name] = _print_log(os.path.join(trial_directory, name), offset)
        if not expects_output:
            break
        time.sleep(_POLL_INTERVAL_S)
        snapshot.read_new_events()
    error_path = os.path.join(trial_directory, file_names.ERROR)
    if os.path.exists(error_path):
        click.echo(f"note: the trial's failures are in {error_path}", err=True)


def _print_log(path: str, offset: int) -> int:
    """Print the file at `path` from byte `offset`, and return the offset of its end."""
    if not os.path.exists(path):
        return offset
    with open(path, "rb") as file:
        file.seek(offset)
        while chunk := file.read(_CHUNK_BYTES):
            if sys.stdout.isatty():
                chunk = _strip_control_sequences(chunk)
            sys.stdout.buffer.write(chunk)
        sys.stdout.flush()
        return file.tell()


def _strip_control_sequences(chunk: bytes) -> bytes:
    unstyled = click.unstyle(chunk.decode("latin-1")).encode("latin-1")
    return unstyled.translate(None, _CONTROL_BYTES)
