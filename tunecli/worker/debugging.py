"""The worker's side of `tunecli rerun`: the user's terminal, and the debugger."""

import os
import socket
import sys
from functools import partial
from typing import NoReturn

from tunecli.model.errors import TuneError
from tunecli.worker.streams import reopen_streams

#: The path of a Unix socket that sends the descriptors for a trial's three standard streams.
TERMINAL_VARIABLE = "TUNECLI_TERMINAL"
#: If set, an exception that ends the trial starts the debugger.
POST_MORTEM_VARIABLE = "TUNECLI_PDB"


def configure_breakpoints(trial_index: int | None) -> None:
    """Attach the terminal in a rerun. Otherwise make `breakpoint()` explain how to get one.

    `trial_index` is None while the trainable is only being checked, which skips breakpoints.
    """
    if trial_index is None:
        sys.breakpointhook = lambda *arguments, **options: None
    elif TERMINAL_VARIABLE in os.environ:
        _attach_terminal()
    elif not os.environ.get("PYTHONBREAKPOINT") and _has_default_hook():
        sys.breakpointhook = partial(_reject_breakpoint, trial_index)


def debug_exception(error: BaseException, is_probe: bool = False) -> None:
    """With `rerun --pdb`, run the debugger at the frame that raised `error`.

    `is_probe` is whether the trainable was only being checked, without a terminal.
    """
    if not os.environ.get(POST_MORTEM_VARIABLE) or not isinstance(error, Exception):
        return
    import bdb
    import pdb

    if isinstance(error, bdb.BdbQuit):
        return
    if is_probe and TERMINAL_VARIABLE in os.environ:
        import traceback

        _attach_terminal()
        traceback.print_exception(error, limit=-1)
    pdb.post_mortem(error)  # type: ignore[arg-type]  # The stub lacks exceptions.


def _has_default_hook() -> bool:
    hook = sys.breakpointhook
    return hook is sys.__breakpointhook__ or getattr(hook, "func", None) is _reject_breakpoint


def _reject_breakpoint(trial_index: int, *arguments: object, **options: object) -> NoReturn:
    raise TuneError(f"breakpoint() needs a terminal. Debug this with: tunecli rerun {trial_index}")


def _attach_terminal() -> None:
    """The variable is removed, so that the trial's descendants do not inherit it."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ.pop(TERMINAL_VARIABLE))
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
    for standard_descriptor, descriptor in enumerate(descriptors):
        os.dup2(descriptor, standard_descriptor)
        os.close(descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    reopen_streams(unbuffered=False)
