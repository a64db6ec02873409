"""The sending side of `stop`, `add` and `update`, for the command line and the Python API."""

import shlex
from collections.abc import Sequence

from tunecli.model.errors import TuneError
from tunecli.store.control_requests import Add, Stop, Update, send_request
from tunecli.store.discovery import find_newest_experiment


def request_stop(path: str | None, trials: Sequence[str]) -> str:
    """Stop `trials` of the live run in `path`, or without any the run. Return a message."""
    directory = find_newest_experiment(path)
    message = send_request(directory, Stop(tuple(trials)))
    if message is None:
        raise TuneError(f"{directory} is not running, so there is nothing to stop")
    return message


def request_add(path: str | None, config_text: str) -> str:
    """Queue the YAML mapping `config_text` in the experiment in `path`. Return a message."""
    directory = find_newest_experiment(path)
    message = send_request(directory, Add(config_text))
    if message is not None:
        return message
    from tunecli.runner.control import queue_config

    message = queue_config(directory, config_text)
    return f"{message}\nThe experiment is not running. Run it with: {_format_resume(directory)}"


def request_update(path: str | None, overrides: Sequence[str], jobs: int | None) -> str:
    """Apply the `KEY=VALUE` strings `overrides` and `jobs` to the live run in `path`."""
    if not overrides and jobs is None:
        raise TuneError("there is nothing to update: give --jobs or --set KEY=VALUE")
    directory = find_newest_experiment(path)
    message = send_request(directory, Update(tuple(overrides), jobs))
    if message is not None:
        return message
    options = [word for override in overrides for word in ("--set", override)]
    if jobs:
        options += ["-j", str(jobs)]
    raise TuneError(f"{directory} is not running. Use: {_format_resume(directory, options)}")


def _format_resume(directory: str, options: Sequence[str] = ()) -> str:
    return shlex.join(["tunecli", "resume", directory, *options])
