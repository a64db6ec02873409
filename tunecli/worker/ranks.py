"""Running a function trainable in the further processes, or ranks, of distributed training."""

import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

from msgspec import Struct

from tunecli.trainable import calls, context
from tunecli.trainable.checkpoint import Checkpoint
from tunecli.trainable.results import to_result_value
from tunecli.worker.protocol import Assignment, WorkerConfig


class RankTask(Struct, frozen=True):
    """What a new interpreter needs to call the trial's function as the trial's process did."""

    config: WorkerConfig
    assignment: Assignment
    trial_context: context.TrialContext
    checkpoint: Checkpoint | None


#: Describes the function that this worker is running.
current_task: RankTask | None = None
#: Whether this process has joined a process group, after which it cannot run another trial.
has_started_ranks = False


class RankCalls:
    """Implements `context.FunctionCalls` in a rank's process.

    Args:
        checkpoint: The checkpoint from which the attempt continues.
        connection: Leads to `serve_report` in the trial's process. If None, results are dropped.
    """

    def __init__(self, checkpoint: Checkpoint | None, connection: Any = None) -> None:
        self._checkpoint = checkpoint
        self._connection = connection
        self._is_finishing = False

    def track_training_loop(self) -> None:
        pass  # A checkpoint stores only the random state of the trial's own process.

    def set_return_hook(self, hook: Callable[[], None] | None) -> None:
        pass  # The function returns in the trial's own process.

    def is_finishing(self) -> bool:
        return self._is_finishing

    def get_checkpoint(self) -> Checkpoint | None:
        return self._checkpoint

    @contextmanager
    def open_checkpoint_block(self, step: int | None, caller: FrameType) -> Iterator[str]:
        import tempfile

        with tempfile.TemporaryDirectory() as directory:
            yield directory
            self._send_request(None, Checkpoint(directory), step)

    def report(
        self, metrics: Mapping[str, Any], checkpoint: Checkpoint | None, caller: FrameType
    ) -> None:
        self._send_request(to_result_value(metrics), checkpoint, None)

    def _send_request(self, metrics: Any, checkpoint: Checkpoint | None, step: int | None) -> None:
        if self._connection:
            self._connection.send((metrics, checkpoint, step))
            self._is_finishing = self._connection.recv()


def serve_report(connection: Any) -> None:
    """Handle one request of a `RankCalls` on `connection`. Raises as `report` does."""
    metrics, checkpoint, step = connection.recv()
    if metrics is None:
        with calls.checkpoint_dir(step) as directory:
            checkpoint.to_directory(directory)
    else:
        calls.report(metrics, checkpoint=checkpoint)
    assert context.function_driver
    connection.send(context.function_driver.is_finishing())


def run_spawned_rank(
    function: Callable[..., Any],
    trial_context: context.TrialContext,
    checkpoint: Checkpoint | None,
    connection: Any,
    rank: int,
    *args: Any,
) -> None:
    """Call `function(rank, *args)` in a `multiprocessing` child. Rank 0 reports on `connection`."""
    context.current = trial_context
    context.function_driver = RankCalls(checkpoint, connection if rank == 0 else None)
    function(rank, *args)


def build_rank_command(task: RankTask) -> list[str]:
    """Return a command that runs `task` once, and records none of its results."""
    import tempfile

    global has_started_ranks
    has_started_ranks = True
    with tempfile.NamedTemporaryFile(prefix="tunecli_rank_", delete=False) as file:
        pickle.dump(task, file)
    code = (
        f"import sys; sys.path[:] = {sys.path!r}; "
        f"from tunecli.worker.rank_main import main; main({file.name!r})"
    )
    return [sys.executable, "-c", code]


def load_rank_task(path: str) -> RankTask:
    """Return the task that `build_rank_command` stored in `path`, and delete that file."""
    with open(path, "rb") as file:
        os.unlink(path)
        task: RankTask = pickle.load(file)
    return task
