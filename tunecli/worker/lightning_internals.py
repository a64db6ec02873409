"""Making Lightning's process launchers work inside a function. It uses Lightning's private names.

`ddp` starts its other ranks by repeating the command line, which in a trial is the fork server's.
`ddp_spawn` trains in child processes, which have no connection to the runner.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from tunecli.worker import ranks

_PACKAGES = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
LAUNCHER_MODULES = tuple(
    f"{package}.strategies.launchers.{name}"
    for package in _PACKAGES
    for name in ("subprocess_script", "multiprocessing")
)


def patch_launcher(module: Any) -> None:
    """Adapt `module`, one of `LAUNCHER_MODULES`. Outside a function it behaves as before."""
    if hasattr(module, "_basic_subprocess_cmd"):
        if not isinstance(module._basic_subprocess_cmd, partial):
            module._basic_subprocess_cmd = partial(_build_command, module._basic_subprocess_cmd)
    elif hasattr(module, "mp") and not isinstance(module.mp, _TorchMultiprocessing):
        module.mp = _TorchMultiprocessing(module.mp)


def _build_command(build_original: Callable[[], list[str]]) -> list[str]:
    if ranks.current_task is None:
        return build_original()
    return ranks.build_rank_command(ranks.current_task)


class _TorchMultiprocessing:
    """A proxy of `module`, which is `torch.multiprocessing`, whose children can report."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def start_processes(self, function: Callable[..., Any], **options: Any) -> Any:
        task = ranks.current_task
        if task is None:
            return self._module.start_processes(function, **options)
        parent_connection, child_connection = self._module.Pipe()
        run_rank = partial(
            ranks.run_spawned_rank, function, task.trial_context, task.checkpoint, child_connection
        )
        process_context = self._module.start_processes(run_rank, **options)
        return _ReportingProcessContext(process_context, parent_connection, child_connection)


class _ReportingProcessContext:
    """A proxy of torch's `ProcessContext` that handles rank 0's reports while it joins."""

    def __init__(self, process_context: Any, parent_connection: Any, child_connection: Any) -> None:
        self.processes = process_context.processes
        self._process_context = process_context
        self._parent_connection = parent_connection
        #: Kept open, so that the parent's end is readable only if there is a request.
        self._child_connection = child_connection

    def join(self) -> bool:
        from multiprocessing.connection import wait

        ready = wait([self._parent_connection, *self._process_context.sentinels])
        if self._parent_connection not in ready:
            return bool(self._process_context.join())
        try:
            ranks.serve_report(self._parent_connection)
        except BaseException:
            for process in self.processes:
                process.kill()
            raise
        return False
