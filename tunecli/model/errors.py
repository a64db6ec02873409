"""Errors that reach the user as a message and an exit status, never as a traceback."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any


class TuneError(Exception):
    """Raised for an invalid spec or usage. The message gives the location, cause and remedy."""

    exit_status = 2


class RunnerError(TuneError):
    """Raised if the runner cannot continue: a full disk, a locked directory, a failed upload."""

    exit_status = 3


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import the optional `module`, or raise a TuneError saying that `purpose` needs `extra`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise TuneError(
            f"{purpose} needs {error.name}, which is not installed. "
            f"In your clone of tunecli, run: pip install '.[{extra}]'"
        ) from error


def find_similar_names(name: str, known: Iterable[str], limit: int = 3) -> list[str]:
    """Return up to `limit` of the `known` names that resemble `name`, most similar first."""
    from difflib import get_close_matches

    names_by_lowercase = {candidate.lower(): candidate for candidate in known}
    matches = get_close_matches(name.lower(), names_by_lowercase, limit)
    return [names_by_lowercase[match] for match in matches]


def format_name_suggestion(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the `known` name closest to `name`, or "" if none is."""
    matches = find_similar_names(name, known, limit=1)
    if not matches:
        return ""
    return f" Did you mean {matches[0]!r}?"
