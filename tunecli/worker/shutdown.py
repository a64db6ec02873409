"""The observable steps of an interpreter's exit, without its slow teardown of every module."""

import atexit
import gc
import io
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NoReturn

from tunecli.worker.processes import libc

#: An interrupted trial may have threads and children that wait for work that never arrives.
_INTERRUPTED_THREAD_TIMEOUT_S = 30
_INTERRUPTED_CHILD_TIMEOUT_S = 3
#: The C base class of every file. A test for the abstract `io.IOBase` is many times slower.
_IO_BASE = io.IOBase.__mro__[1]


def exit_process(
    user_modules: Iterable[str],
    status: int = 0,
    is_interrupted: bool = False,
    before_exit: Callable[[], None] | None = None,
    service_pids: set[int] | None = None,
) -> NoReturn:
    """Join threads, run `atexit` handlers and the user's finalisers, close files, and exit.

    Args:
        user_modules: The modules to release, so that the `__del__` methods of their objects run.
        status: The exit status.
        is_interrupted: The trainable did not return, so threads and children get a timeout.
        before_exit: Called after all other steps.
        service_pids: If given, only these children are killed at the timeout. The others may be
            saving a model.
    """
    try:
        _join_threads(is_interrupted)
        if is_interrupted:
            _stop_multiprocessing_children(service_pids)
        skip_torch_teardown()
        atexit._run_exitfuncs()
        _release_user_objects(user_modules)
        if before_exit:
            before_exit()
    finally:
        os._exit(status)


def skip_torch_teardown() -> None:
    """Cancel the finalisers that unregister torch's operators at exit.

    They take tens of milliseconds in every trial, and have no effect outside the process.
    """
    if "torch.library" not in sys.modules:
        return
    for finalizer, call in list(sys.modules["weakref"].finalize._registry.items()):
        if getattr(call.func, "__module__", None) == "torch.library":
            finalizer.detach()


def _join_threads(has_timeout: bool) -> None:
    threading = sys.modules.get("threading")
    if not threading:
        return
    if has_timeout and threading.active_count() > 1:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(_INTERRUPTED_THREAD_TIMEOUT_S)
    with suppress(KeyboardInterrupt):
        threading._shutdown()
    signal.alarm(0)


def _stop_multiprocessing_children(service_pids: set[int] | None) -> None:
    """Join children with a timeout and kill them. multiprocessing's exit handler has no timeout."""
    process_module = sys.modules.get("multiprocessing.process")
    if not process_module:
        return
    deadline = time.monotonic() + _INTERRUPTED_CHILD_TIMEOUT_S
    for child in process_module.active_children():
        if not child.daemon and (service_pids is None or child.pid in service_pids):
            child.join(max(0.0, deadline - time.monotonic()))
            child.kill()


def _release_user_objects(user_modules: Iterable[str]) -> None:
    """Collect the objects of `user_modules`, and flush and close the trial's files."""
    # Referenced during the collection, which would close a file's layers in any order. The fork
    # server has frozen its objects, so `gc.get_objects` returns only the trial's.
    files = [item for item in gc.get_objects() if _IO_BASE in type(item).__mro__]
    for name in user_modules:
        sys.modules.pop(name, None)
    gc.collect()
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    libc.fflush(None)
    for file in sorted(files, key=_get_layer_depth):
        with suppress(Exception):
            file.close()


def _get_layer_depth(file: object) -> int:
    """Return a sort key that puts wrappers first, since closing one writes to the wrapped file."""
    if isinstance(file, io.TextIOBase):
        return 0
    if isinstance(file, io.RawIOBase):
        return 3
    if isinstance(getattr(file, "raw", None), io.FileIO):
        return 2
    return 1  # A compressed file, for example.
