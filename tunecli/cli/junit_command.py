"""Rewriting the file of `--junit-xml` however the command ends, so that it is never stale."""

import os
from contextlib import suppress
from typing import Any

import click

from tunecli.model.errors import TuneError

#: The key in `click.Context.meta` that is set once the report has the run's results.
REPORT_WRITTEN = "tunecli.junit_report_written"


class JUnitCommand(click.Command):
    """A command with a `junit_xml` parameter. An error that ends it is written to that file."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse `args`, and write a usage error to the report if `args` names one."""
        path = _find_report_path(args)
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            if path and not _is_other_file(path):
                _write_error(path, error.format_message())
            raise

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command, and write an error that ends it to the report."""
        path = ctx.params["junit_xml"]
        if not path:
            return super().invoke(ctx)
        if _is_other_file(path):
            raise click.UsageError(f"--junit-xml: {path} exists and is not an XML file", ctx)
        if _is_regular_file(path):  # A fatal signal would otherwise leave the earlier report.
            _write_error(path, "tunecli is still running, or was killed before the run ended")
        try:
            return super().invoke(ctx)
        except (Exception, KeyboardInterrupt) as error:
            if not ctx.meta.get(REPORT_WRITTEN) and not _is_in_lost_directory(path, error):
                _write_error(path, _describe_error(error))
            raise


def _find_report_path(args: list[str]) -> str | None:
    """Return the value of `--junit-xml` in `args`, which click may be unable to parse."""
    path = None
    for index, argument in enumerate(args):
        if argument.startswith("--junit-xml="):
            path = argument.partition("=")[2]
        elif argument == "--junit-xml" and index + 1 < len(args):
            path = args[index + 1]
    if path and path.startswith("-"):  # The value is missing, and this is the next option.
        return None
    return path


def _is_regular_file(path: str) -> bool:
    return os.path.isfile(path) and not path.startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/"))


def _is_other_file(path: str) -> bool:
    """Return whether `path` is a file other than a report, as in `run --junit-xml spec.yaml`."""
    if path.lower().endswith(".xml") or not _is_regular_file(path):
        return False
    with suppress(OSError), open(path, "rb") as file:
        return file.read(1) not in (b"", b"<")
    return False


def _is_in_lost_directory(path: str, error: BaseException | None) -> bool:
    """Return whether `error` or its context forbids writes to a directory that has `path`."""
    from pathlib import Path

    from tunecli.store.directory_guard import DirectoryLostError

    while error is not None:
        if isinstance(error, DirectoryLostError):
            with suppress(OSError):  # The working directory may have been deleted too.
                if Path(path).resolve().is_relative_to(Path(error.directory).resolve()):
                    return True
        error = error.__context__
    return False


def _describe_error(error: BaseException) -> str:
    if isinstance(error, click.ClickException):
        return error.format_message()
    if isinstance(error, TuneError | OSError):
        return str(error)
    return f"tunecli was stopped by {type(error).__name__}"


def _write_error(path: str, message: str) -> None:
    from tunecli.display.junit import write_junit

    with suppress(OSError):  # The original error is the one to show.
        write_junit([], path, message)
