"""Continuing a trial's random streams after a restore.

A checkpoint records the state of the global generators, of those that libraries created on import,
and of those in the trainable's variables. The trial that wrote it continues from these states.
Another trial, such as a PBT copy, and any trial whose checkpoint has no states, starts new streams
that are derived from its seed and iteration.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from types import FrameType
from typing import Any

from tunecli.model.seeds import derive
from tunecli.store.checkpoints import CheckpointMetadata, RandomState
from tunecli.trainable import context
from tunecli.worker.call_sites import CallSite
from tunecli.worker.randomness import generators, library_generators
from tunecli.worker.randomness.training_loop import (
    LoopEntryWatcher,
    find_running_loop,
    list_enclosing_loops,
)

_VARIABLE_PREFIX = "variable "


class _TrialStreams:
    """The state of this module for one trial."""

    def __init__(self) -> None:
        #: Returns the generators in the trainable's variables, by variable name.
        self.find_user_generators: Callable[[], dict[str, Any]] = dict
        self.training_loop: str | None = None
        self.watcher: LoopEntryWatcher | None = None
        #: The restore that waits for a function to enter its training loop.
        self.pending_restore: tuple[CheckpointMetadata, Mapping[str, Any]] | None = None


_streams = _TrialStreams()


def reset_streams() -> None:
    """Discard what is known about the previous trial of this process."""
    global _streams
    if _streams.watcher:
        _streams.watcher.stop()
    _streams = _TrialStreams()


def track_instance(instance: object) -> None:
    """Record the generators in the attributes and the module of `instance`, a `Trainable`."""
    import weakref

    reference = weakref.ref(instance)

    def find_user_generators() -> dict[str, Any]:
        trainable: Any = reference()
        if trainable is None:
            return {}
        found = generators.find_generators(getattr(trainable.step, "__globals__", {}))
        for name, generator in generators.find_generators(vars(trainable)).items():
            found[f"self.{name}"] = generator
        return found

    _streams.find_user_generators = find_user_generators


def track_training_loop() -> None:
    """Record the loop that the calling function is in, and the generators in its variables."""
    running = find_running_loop(sys._getframe())
    if running:
        _streams.training_loop = running[0]
        _track_frame(running[1])


def capture_streams() -> RandomState | None:
    """Return the present state of the trial's generators, or None outside a trial."""
    if context.current is None:
        return None
    states = {name: generators.dump_state(item) for name, item in _get_generators().items()}
    return RandomState(context.current.seed, states, _streams.training_loop)


def restore_streams(metadata: CheckpointMetadata, result: Mapping[str, Any]) -> None:
    """Continue from the checkpoint with `metadata`, at the trial's own last `result`."""
    assert context.current
    saved = metadata.random_state or RandomState(trial_seed=-1, states={})
    iteration = str(result.get("training_iteration"))
    seed = derive(context.current.seed, "restore", iteration, metadata.iteration)
    is_same_trial = saved.trial_seed == context.current.seed
    library_generators.import_seed = seed % 2**32
    for module_name in ("random", "numpy.random", "torch"):
        if module_name in saved.states:
            with suppress(ImportError):
                import_module(module_name)  # The trainable may import it only while it trains.
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "cuda"):
        if "torch.cuda:0" in saved.states and torch.cuda.is_available():
            torch.cuda.init()  # Creates its generators, and applies the seed that it has queued.
        torch.manual_seed(seed)  # For the devices whose state is not recorded.
    for name, generator in _get_generators().items():
        if name.startswith(_VARIABLE_PREFIX) and name not in saved.states:
            continue  # Its owner has seeded or restored it.
        if not (is_same_trial and _try_load_state(generator, saved.states.get(name))):
            generators.seed_generator(generator, derive(seed, name))


def restore_streams_at_training_loop(
    metadata: CheckpointMetadata, result: Mapping[str, Any]
) -> None:
    """Call `restore_streams(metadata, result)` when the caller enters its training loop."""
    if _streams.watcher:
        return
    _streams.pending_restore = (metadata, result)
    _streams.training_loop = None
    if metadata.random_state:
        _streams.training_loop = metadata.random_state.training_loop
    _streams.watcher = LoopEntryWatcher(_streams.training_loop, _on_loop_entry)
    _streams.watcher.start()


def is_directly_in_training_loop(site: CallSite) -> bool:
    """Return whether the training loop is the only loop around `site`."""
    return list_enclosing_loops(site) == [_streams.training_loop]


def restore_streams_at_next_iteration(
    metadata: CheckpointMetadata, result: Mapping[str, Any]
) -> None:
    """Call `restore_streams(metadata, result)` when the running training loop repeats.

    A new process skips the rest of the current iteration, so its draws must not count here either.
    """
    _streams.pending_restore = (metadata, result)
    _streams.watcher = LoopEntryWatcher(_streams.training_loop, _on_loop_entry)
    _streams.watcher.watch_lines()


def finish_pending_restore() -> None:
    """Apply a restore whose training loop was not recognised. Call it at each result."""
    pending = _streams.pending_restore
    _streams.pending_restore = None
    if pending and _streams.watcher:
        _streams.watcher.stop()
        restore_streams(*pending)


def _on_loop_entry(frame: FrameType) -> None:
    _track_frame(frame)
    finish_pending_restore()


def _track_frame(frame: FrameType) -> None:
    found = generators.find_generators({**frame.f_globals, **frame.f_locals})
    _streams.find_user_generators = found.copy


def _get_generators() -> dict[str, Any]:
    found = generators.get_global_generators() | library_generators.get_generators()
    variables = library_generators.get_constant_seed_generators() | _streams.find_user_generators()
    for name, generator in variables.items():
        found[f"{_VARIABLE_PREFIX}{name}"] = generator
    return found


def _try_load_state(generator: Any, state: Any) -> bool:
    if state is None:
        return False
    try:
        generators.load_state(generator, state)
    except ValueError, TypeError, KeyError, RuntimeError:
        return False  # The code or the library has changed since the checkpoint.
    return True
