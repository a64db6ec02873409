"""Translates journal events into calls to the hooks of user callbacks."""

import io
import os
import pickle
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from tunecli.model import events, pickling
from tunecli.model.errors import format_name_suggestion
from tunecli.runner.callbacks.base import SHOULD_CHECKPOINT, Callback, LoggerCallback
from tunecli.runner.callbacks.consumer import EventConsumer
from tunecli.runner.callbacks.trials import TrialInfo
from tunecli.runner.observer import RunContext
from tunecli.store import paths
from tunecli.store.bytecode import VERSION_TRAILER, ForeignBytecodeError
from tunecli.store.pickles import Unpickler
from tunecli.trainable.failures import build_failure

#: After a crash, callbacks receive again the events of about this many seconds.
_SAVE_INTERVAL_S = 1.0
#: The result keys through which Ray lets a callback control a trial.
_CONTROL_KEYS = (SHOULD_CHECKPOINT, "done")
_HOOK_PREFIXES = ("on_trial_", "on_experiment_", "log_trial_")


class HookDispatcher(EventConsumer):
    """Calls hooks. Each callback's journal offset is saved with its state, for a resume.

    Args:
        run: The run whose journal is read.
        callbacks: The user's callbacks.
        hook_lock: Held during each hook, since a callback may serve several experiments at once.
        state_path: The pickle file that maps each callback's label to its offset and state.
        journal_length: The size of the journal, in bytes, when the run was opened.
    """

    def __init__(
        self,
        run: RunContext,
        callbacks: Sequence[Callback],
        hook_lock: AbstractContextManager[Any],
        state_path: str,
        journal_length: int,
    ) -> None:
        super().__init__(run)
        self._callbacks = _label_callbacks(callbacks)
        self._hook_lock = hook_lock
        self._state_path = state_path
        self._trial_by_index: dict[int, TrialInfo] = {}
        #: Passed to hooks, which may reorder it.
        self._trials: list[TrialInfo] = []
        self._offset = 0
        self._step_count = 0
        self._is_in_step = False
        self._last_save_time = time.monotonic()
        self._noted_topics: set[tuple[str, str]] = set()
        #: By label, the offset up to which earlier runners delivered events to the callback.
        self._resume_offsets = dict.fromkeys(self._callbacks, 0)
        self._set_up_callbacks(journal_length)

    def handle_event(self, event: events.Event, offset: int) -> None:
        self._offset = offset
        if not self._is_in_step:
            self._is_in_step = self._dispatch_hook("on_step_begin")
        if isinstance(event, events.Created):
            trial = self.state.trials[event.trial]
            trial_info = TrialInfo(trial, self.run.writer.path, self.run.plan)
            self._trial_by_index[trial.index] = trial_info
            self._trials.append(trial_info)
        elif isinstance(event, events.TrialEvent) and self._is_in_step:
            self._dispatch_trial_event(event, self._trial_by_index[event.trial])
            if time.monotonic() - self._last_save_time > _SAVE_INTERVAL_S:
                self._save_states()

    def flush(self) -> None:
        if self._is_in_step:
            self._is_in_step = False
            self._step_count += 1
            self._dispatch_hook("on_step_end")

    def close(self) -> None:
        for label in self._callbacks:
            self._call_hook(label, "on_experiment_end", trials=self._trials)
        self._save_states()

    def _set_up_callbacks(self, journal_length: int) -> None:
        saved_states: dict[str, tuple[int, bytes]] = {}
        with suppress(FileNotFoundError), open(self._state_path, "rb") as file:
            saved_states = pickle.load(file)
        for label in self._callbacks:
            self._warn_unknown_hooks(label)
            self._call_hook(
                label,
                "setup",
                stop=self.run.experiment.spec.get("stop"),
                num_samples=self.run.plan.num_samples,
                total_num_samples=self.run.state.planned_trial_count,
            )
            if label in saved_states:
                offset, pickled_state = saved_states[label]
                # After a power cut, the journal can be shorter than the saved offset.
                self._restore_state(label, min(offset, journal_length), pickled_state)

    def _restore_state(self, label: str, offset: int, pickled_state: bytes) -> None:
        try:
            state = Unpickler(io.BytesIO(pickled_state)).load()
        except ForeignBytecodeError as error:
            self.run.add_note(
                f"the state of the callback {label} was pickled by Python {error.python_version} "
                "and cannot be loaded, so the callback receives every event again"
            )
            return
        self._resume_offsets[label] = offset
        if state is not None:
            self._call_hook(label, "set_state", state)

    def _save_states(self) -> None:
        saved_states = {}
        for label, resume_offset in self._resume_offsets.items():
            pickled_state = self._call_hook(label, "get_state") or pickle.dumps(None)
            saved_states[label] = (max(resume_offset, self._offset), pickled_state)
        try:
            os.makedirs(os.path.dirname(self._state_path), exist_ok=True)
            paths.write_atomically(self._state_path, pickle.dumps(saved_states))
        except OSError as error:  # Raising would restart the consumer and deliver events twice.
            self._add_note_once(("", "save"), f"the callbacks' state cannot be saved: {error}")
        self._last_save_time = time.monotonic()

    def _warn_unknown_hooks(self, label: str) -> None:
        """Add a note for each method that is named like a hook but is not one."""
        callback = self._callbacks[label]
        base_class = LoggerCallback if isinstance(callback, LoggerCallback) else Callback
        hook_names = dir(base_class)
        for name in dir(type(callback)):
            if not name.startswith(_HOOK_PREFIXES) or name in hook_names:
                continue
            if hasattr(LoggerCallback, name):
                hint = " Extend LoggerCallback."
            else:
                hint = format_name_suggestion(name, hook_names)
            note = f"{label}.{name} is not a callback hook and will never be called.{hint}"
            self._add_note_once((label, name), note)

    def _dispatch_trial_event(self, event: events.TrialEvent, trial: TrialInfo) -> None:
        if isinstance(event, events.Reported):
            self._dispatch_result(event, trial)
        elif isinstance(event, events.Started):
            self._dispatch_hook("on_trial_start", trial=trial)
        elif isinstance(event, events.Restored) and event.rows:
            self._dispatch_hook("on_trial_restore", trial=trial)
        elif isinstance(event, events.Finished):
            self._dispatch_hook("on_trial_complete", trial=trial)
        elif isinstance(event, events.Failed):
            hook_name = "on_trial_error" if event.final else "on_trial_recover"
            self._dispatch_hook(hook_name, trial=trial)
        if isinstance(event, events.Reported | events.Saved) and event.checkpoint:
            self._dispatch_hook("on_checkpoint", trial=trial, checkpoint=trial.checkpoint)
            self._dispatch_hook("on_trial_save", trial=trial)

    def _dispatch_result(self, event: events.Reported, trial: TrialInfo) -> None:
        result = trial.last_result
        self._dispatch_hook("on_trial_result", trial=trial, result=result)
        for key in _CONTROL_KEYS:
            if result.get(key) and not event.result.get(key):
                self._add_note_once(
                    ("", key),
                    f"a callback set {key!r} in a result, which has no effect: trials do not "
                    "wait for callbacks. Report that key from the trainable instead",
                )

    def _dispatch_hook(self, hook_name: str, **info: Any) -> bool:
        """Call the hook of each callback to which the current event is new. Return if any was."""
        labels = [label for label, offset in self._resume_offsets.items() if offset < self._offset]
        for label in labels:
            self._call_hook(
                label, hook_name, iteration=self._step_count, trials=self._trials, **info
            )
        return bool(labels)

    def _call_hook(self, label: str, hook_name: str, *arguments: Any, **info: Any) -> bytes | None:
        """Call one hook, and turn an exception into a note. Return `get_state`'s pickled value."""
        try:
            with self._hook_lock:
                value = getattr(self._callbacks[label], hook_name)(*arguments, **info)
                if hook_name == "get_state":  # Pickled before another hook can modify the value.
                    return pickling.dumps(value) + VERSION_TRAILER
        except BaseException as error:
            if (label, hook_name) not in self._noted_topics:
                details = build_failure(error, self.run.experiment.base_dir).details.rstrip()
                note = f"the callback {label} raised in {hook_name}; the run continues\n{details}"
                self._add_note_once((label, hook_name), note)
        return None

    def _add_note_once(self, topic: tuple[str, str], text: str) -> None:
        if topic not in self._noted_topics:
            self._noted_topics.add(topic)
            self.run.add_note(text)


def _label_callbacks(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Label by class name, not by position, so that a resume can add or remove a callback."""
    class_counts: Counter[str] = Counter()
    callback_by_label = {}
    for callback in callbacks:
        class_name = type(callback).__name__
        class_counts[class_name] += 1
        label = class_name
        if class_counts[class_name] > 1:
            label += f" #{class_counts[class_name]}"
        callback_by_label[label] = callback
    return callback_by_label
