"""The `tunecli` command. Each subcommand is the `command` of the module of its name."""

import atexit
import gc
import os
import sys
from importlib import import_module
from typing import Any

import click

from tunecli import __version__
from tunecli.cli.log_level import LOG_LEVEL_OPTION, install_log_handler
from tunecli.cli.standard_streams import install_streams
from tunecli.model.errors import RunnerError, TuneError
from tunecli.model.serialization import escape_control_characters, escape_multiline_text

COMMANDS = [
    *("init", "run", "resume", "status", "logs", "analyze", "validate", "convert", "schema"),
    *("stop", "add", "update", "rerun", "ls", "diff", "clean"),
]


class _LazyGroup(click.Group):
    """Imports a subcommand's module only when it is needed, to keep start-up fast."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"tunecli.cli.{cmd_name}").command
        if LOG_LEVEL_OPTION not in command.params:
            command.params.append(LOG_LEVEL_OPTION)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(130)


@click.group(
    cls=_LazyGroup,
    params=[LOG_LEVEL_OPTION],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="tunecli")
def cli() -> None:
    """Run experiments from a YAML or JSON spec.

    \b
    Example:
      tunecli init && tunecli run spec.yaml && tunecli analyze
    """


def main() -> None:
    """Run the command in `sys.argv`, and print an expected error without a traceback."""
    # Almost every object lives until exit, so frequent or final garbage collection only costs time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    install_streams()
    install_log_handler()
    try:
        try:
            cli(prog_name="tunecli")
        finally:
            sys.stdout.flush()  # At interpreter shutdown, a failure would be exit status 120.
    except TuneError as error:
        click.echo(escape_multiline_text(str(error)), err=True)
        sys.exit(error.exit_status)
    except OSError as error:
        click.echo(escape_control_characters(f"tunecli could not continue: {error}"), err=True)
        os._exit(RunnerError.exit_status)
