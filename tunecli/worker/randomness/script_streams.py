"""New random streams for a Python script that continues from its own checkpoint.

tunecli does not know which iteration that checkpoint holds, so it cannot restore a recorded state.
The generators are seeded again when the script enters its training loop, except those whose state
the script has restored itself.
"""

import functools
import os
import sys
from contextlib import suppress
from types import FrameType
from typing import Any

from tunecli.model.seeds import derive
from tunecli.worker.randomness import generators, library_generators
from tunecli.worker.randomness.training_loop import LoopEntryWatcher, find_running_loop

#: Set for a script with `resume_args`: its attempt number if it resumes, and otherwise 0.
RESUME_VARIABLE = "_TUNE_RESUMED_ATTEMPT"
#: In the trial's directory; holds the identifier of the loop that writes checkpoints.
_LOOP_FILE = ".tune_training_loop"
#: The module and function that set the state of each global generator.
_STATE_SETTERS = {
    "random": [("random", "setstate")],
    "numpy.random": [("numpy.random", "set_state")],
    "torch": [("torch", "set_rng_state"), ("torch.random", "set_rng_state")],
}


def watch_script_checkpoints(seed: int) -> None:
    """Call this in the script's process before its code runs. `seed` is the trial's."""
    attempt = os.environ.pop(RESUME_VARIABLE, None)
    if attempt is not None:
        sys.addaudithook(_CheckpointAuditor(seed, int(attempt)).on_audit_event)


class _CheckpointAuditor:
    def __init__(self, seed: int, attempt: int) -> None:
        self._seed = derive(seed, "restart", attempt)
        directory = os.environ["TUNE_CHECKPOINT_DIR"]
        self._checkpoint_prefixes = (directory + os.sep, os.path.realpath(directory) + os.sep)
        self._loop_path = os.path.join(os.environ["TUNE_TRIAL_DIR"], _LOOP_FILE)
        self._loop: str | None = None
        self._is_resume_pending = attempt > 0
        self._restored_names: set[str] = set()
        if self._is_resume_pending:
            with suppress(OSError, ValueError), open(self._loop_path, encoding="utf-8") as file:
                self._loop = file.read() or None

    def on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and self._is_checkpoint_path(arguments[0]):
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._record_loop()
            elif self._is_resume_pending:
                self._is_resume_pending = False
                self._watch_state_setters()
                LoopEntryWatcher(self._loop, self._seed_generators).start()
        elif event == "os.rename" and self._is_checkpoint_path(arguments[1]):
            self._record_loop()

    def _is_checkpoint_path(self, path: Any) -> bool:
        try:
            return os.path.abspath(os.fsdecode(path)).startswith(self._checkpoint_prefixes)
        except TypeError, OSError:  # A file descriptor, or a deleted working directory.
            return False

    def _record_loop(self) -> None:
        running = find_running_loop(sys._getframe())
        if running and running[0] != self._loop:
            self._loop = running[0]
            # An exception from an audit hook would fail the script's own `open`.
            with suppress(OSError), open(self._loop_path, "w", encoding="utf-8") as file:
                file.write(self._loop)

    def _watch_state_setters(self) -> None:
        for name, setters in _STATE_SETTERS.items():
            for module_name, function_name in setters:
                if hasattr(sys.modules.get(module_name), function_name):
                    self._watch_state_setter(name, sys.modules[module_name], function_name)

    def _watch_state_setter(self, name: str, module: Any, function_name: str) -> None:
        original = getattr(module, function_name)

        @functools.wraps(original)
        def set_state(*arguments: Any, **keywords: Any) -> Any:
            self._restored_names.add(name)
            return original(*arguments, **keywords)

        setattr(module, function_name, set_state)

    def _seed_generators(self, _: FrameType) -> None:
        library_generators.import_seed = self._seed % 2**32
        found = generators.get_global_generators() | library_generators.get_generators()
        for name, generator in found.items():
            if name.partition(".cuda:")[0] not in self._restored_names:
                generators.seed_generator(generator, derive(self._seed, name))
