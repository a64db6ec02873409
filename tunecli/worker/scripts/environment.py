"""The environment variables of a script, including the settings of its adapters."""

import json
import os

from tunecli.model.plan import LIBRARY_READERS, Script
from tunecli.trainable import script_environment
from tunecli.worker.scripts import adapters
from tunecli.worker.scripts.adapters.connection import SETTINGS_VARIABLE
from tunecli.worker.session import Session
from tunecli.worker.snapshot_loader import ADAPTER_PATH_VARIABLE

#: These disable colours and pagers in a program whose standard output is a pseudo-terminal.
_NON_INTERACTIVE_VARIABLES = {"TERM": "dumb", "NO_COLOR": "1", "PAGER": "cat", "GIT_PAGER": "cat"}


def set_trial_variables(session: Session, working_directory: str, uses_terminal: bool) -> None:
    """Set the variables for the script of `session`. `uses_terminal` is as in `ScriptProcess`."""
    variables = {"PYTHONUNBUFFERED": "1", "PWD": working_directory}
    if uses_terminal:
        variables |= _NON_INTERACTIVE_VARIABLES
    variables |= session.job.env_vars
    variables |= script_environment.get_environment_variables(session.context)
    os.environ.update(variables)


def set_adapter_variables(
    script: Script, session: Session, channel_path: str, stdout_inode: int | None
) -> None:
    """Make every Python process of `script` install its adapters.

    Args:
        script: The command, with its `metrics_from`.
        session: The attempt.
        channel_path: `AdapterChannel.path`.
        stdout_inode: If not None, a process with this standard output waits after each line.
    """
    readers: tuple[str, ...] = ()
    if script.reader in LIBRARY_READERS:
        readers = (script.reader,)
    elif not (script.reader or script.metrics_from) and session.job.has_objective:
        readers = LIBRARY_READERS
    adapter_names = [*readers, "hydra"]
    if "wandb" in readers:
        adapter_names.append("tensorboard")  # For `sync_tensorboard`.
    settings = {
        "channel": channel_path,
        "readers": readers,
        "adapters": adapter_names,
        "metrics": session.job.numeric_keys,
        "has_wandb_mode": "WANDB_MODE" in os.environ,
        "synchronizes_output": stdout_inode is not None,
        "stdout_inode": stdout_inode,
    }
    os.environ[SETTINGS_VARIABLE] = json.dumps(settings)
    os.environ[ADAPTER_PATH_VARIABLE] = adapters.__file__
