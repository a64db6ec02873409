"""Reading `wandb.log`, and filling `wandb.config` as a sweep agent does, without a server."""

from __future__ import annotations

import atexit
import functools
import json
import os
from contextlib import suppress
from typing import Any

from . import connection, tensorboard


def install_hooks(wandb: Any) -> None:
    """Hook the functions of the module `wandb` that would contact a server."""
    connection.wrap_attribute(wandb, "init", functools.partial(_start_run, wandb))
    connection.wrap_attribute(wandb, "login", functools.partial(_log_in, wandb))
    connection.wrap_attribute(wandb, "sweep", _create_sweep)
    connection.wrap_attribute(wandb, "agent", _run_agent)


def _disable_service(is_logged_out: bool = False) -> bool:
    """Put wandb in its disabled mode and return True, unless the user has set WANDB_MODE.

    A script that may print its results keeps the service, unless `is_logged_out`.
    """
    if connection.load_settings()["has_wandb_mode"]:
        return False
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    is_disabled = is_logged_out or os.environ.get("WANDB_MODE") == "disabled"
    if not is_disabled and connection.send_request("query") == connection.OBSERVE_ONLY:
        return False
    os.environ["WANDB_MODE"] = "disabled"
    return True


def _log_in(wandb: Any, login: Any, *arguments: Any, **keywords: Any) -> Any:
    try:
        return _disable_service() or login(*arguments, **keywords)
    except wandb.errors.UsageError:
        if not _disable_service(is_logged_out=True):
            raise
        return True


def _create_sweep(sweep: Any, *arguments: Any, **keywords: Any) -> Any:
    if _disable_service():
        return os.environ["TUNE_EXPERIMENT_NAME"]
    return sweep(*arguments, **keywords)


def _run_agent(agent: Any, sweep_id: str, function: Any = None, *others: Any, **named: Any) -> Any:
    if function and _disable_service():
        return function()  # A trial is one run of the sweep.
    return agent(sweep_id, function, *others, **named)


def _start_run(wandb: Any, init: Any, *arguments: Any, **keywords: Any) -> Any:
    is_disabled = _disable_service()
    if is_disabled:
        keywords["mode"] = "disabled"
    try:
        run = init(*arguments, **keywords)
    except wandb.errors.UsageError:
        if is_disabled or not _disable_service(is_logged_out=True):
            raise
        return _start_run(wandb, init, *arguments, **keywords)
    if "log" in vars(run):  # `init` has returned the active run again.
        return run
    if is_disabled:  # Scripts save models in `run.dir`, which the disabled mode does not create.
        run._settings.root_dir = os.environ["TUNE_TRIAL_DIR"]
        os.makedirs(run.dir, exist_ok=True)
    with open(os.environ["TUNE_CONFIG_FILE"], encoding="utf-8") as file:
        # Locked, so that a later `wandb.config.update(args)` does not restore the defaults.
        run.config.merge_locked(json.load(file), user="sweep", _allow_val_change=True)
    if keywords.get("sync_tensorboard") or keywords.get("tensorboard"):
        tensorboard.forward_to_reader("wandb")
    connection.wrap_attribute(run, "log", _log_values)
    if wandb.run is run:
        wandb.log = run.log

    def finish_run(finish: Any, *arguments: Any, **keywords: Any) -> Any:
        atexit.unregister(send_summary)
        send_summary()
        return finish(*arguments, **keywords)

    def send_summary() -> None:
        with suppress(wandb.Error):  # The run has finished.
            summary = {key: value for key, value in dict(run.summary).items() if key[:1] != "_"}
            connection.send_metrics("final", "wandb", summary)

    connection.wrap_attribute(run, "finish", finish_run)
    atexit.register(send_summary)
    return run


def _log_values(log: Any, data: Any, step: Any = None, *others: Any, **named: Any) -> None:
    log(data, step, *others, **named)
    connection.send_metrics("log", "wandb", data, step=None if step is None else int(step))
