"""`--log-level`: showing the diagnostics of tunecli's loggers on standard error."""

import logging

import click

from tunecli.model.serialization import escape_multiline_text

_package_logger = logging.getLogger("tunecli")


class _EscapingFormatter(logging.Formatter):
    """Escapes control characters, since a record may contain a trial's error or a config value."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_multiline_text(super().format(record))


def install_log_handler() -> None:
    """Send tunecli's records to standard error, at the default level of `warning`.

    They do not reach the root logger, which a user's callback or stop function may configure.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    _package_logger.addHandler(handler)
    _package_logger.setLevel(logging.WARNING)
    _package_logger.propagate = False


def shows_diagnostics() -> bool:
    """Return whether `--log-level` is below `warning`."""
    return _package_logger.level in (logging.DEBUG, logging.INFO)


def _set_log_level(ctx: click.Context, param: click.Parameter, level: str | None) -> None:
    if level is not None:
        _package_logger.setLevel(level.upper())


#: The group and every command have this option. If both get it, the command's value applies.
LOG_LEVEL_OPTION = click.Option(
    ["--log-level"],
    type=click.Choice(["debug", "info", "warning"], case_sensitive=False),
    callback=_set_log_level,
    expose_value=False,
    help="The level of tunecli's diagnostics on standard error. Default: warning.",
)
