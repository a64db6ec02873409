"""Running a `Trainable` class as a trial."""

import copy
import os
from contextlib import suppress
from typing import Any

from tunecli.model import file_names
from tunecli.model.commands import RestorePoint, TrialDirective
from tunecli.model.decisions import Action
from tunecli.model.errors import TuneError
from tunecli.store import checkpoints
from tunecli.trainable.base import Trainable, overrides_method, validate_declared_spec
from tunecli.worker.randomness import streams
from tunecli.worker.session import Session, StartPoint
from tunecli.worker.unsaved_state import hash_unsaved_state

_AUTOMATIC_KEYS = frozenset({"done", "training_iteration"})


class ClassDriver:
    """Runs attempts of `trainable_class`.

    With `reuse_actors`, consecutive trials use one instance as long as `reset_config` returns True.
    """

    def __init__(self, trainable_class: type[Trainable]) -> None:
        self._class = trainable_class
        self._instance: Trainable | None = None
        #: From `hash_unsaved_state`, before the instance trained. None if it cannot be kept.
        self._unsaved_state: dict[str, int] | None = None
        #: The instance has copied another trial, so its config is not the assignment's.
        self._has_exploited = False

    def run(self, session: Session, config: dict[Any, Any]) -> bool:
        """Train with `config` until the runner ends the attempt of `session`.

        Returns whether the trial must restart to load another trial's checkpoint.
        """
        try:
            needs_restart = self._run_training_loop(session, config)
        except Exception:
            with suppress(Exception):  # An error in `cleanup` must not hide the original error.
                self.close()
            raise
        if not (session.job.reuse_actors and overrides_method(self._class, "reset_config")):
            self.close()
        return needs_restart

    def close(self) -> None:
        """Stop and release the instance, if there is one."""
        instance = self._instance
        self._instance = None
        if instance:
            instance.stop()

    def _run_training_loop(self, session: Session, config: dict[Any, Any]) -> bool:
        start = session.find_start_point()
        instance = self._reset_or_create_instance(config)
        streams.track_instance(instance)
        self._record_unsaved_state(instance, session)
        if start:
            _restore_instance(instance, start)
            directive = session.begin_attempt(start.result_count, start.result)
        else:
            directive = session.begin_attempt()

        def write_checkpoint() -> tuple[str, object]:
            directory = checkpoints.create_partial_checkpoint(session.assignment.trial_dir)
            return directory, instance.save_checkpoint(directory)

        frequency = session.assignment.settings.checkpoint_freq
        is_first_result = True
        while True:
            if directive:
                if directive.checkpoint:
                    session.save_checkpoint(write_checkpoint)
                if self._can_suspend(instance, session, directive):
                    directive = self._suspend_instance(instance, session)
                    if directive is None:
                        return False
                    continue
                if directive.action is not Action.CONTINUE:
                    if directive.export:
                        _export_model(instance, session)
                    return False
                if directive.exploit:
                    is_unchanged = self._is_unsaved_state_unchanged(instance)
                    if not _try_exploit(instance, session, *directive.exploit):
                        return True
                    self._has_exploited = True
                    if is_unchanged:
                        self._record_unsaved_state(instance, session)
            previous_iteration = instance.iteration
            result = instance.train()
            if not (isinstance(result, dict) and result.keys() >= _AUTOMATIC_KEYS):
                raise TuneError(
                    f"{self._class.__name__}.train did not return the result of super().train(). "
                    "Override step instead: it trains for one iteration and returns the metrics"
                )
            if is_first_result:
                validate_declared_spec(instance, "result_spec", result)
                is_first_result = False
            # Not `% frequency`: a reported training_iteration may skip every multiple.
            is_due = frequency and instance.iteration // frequency > previous_iteration // frequency
            if is_due or result.get("should_checkpoint"):
                directive = session.publish_result(result, write_checkpoint)
            else:
                directive = session.publish_result(result)

    def _record_unsaved_state(self, instance: Trainable, session: Session) -> None:
        can_restore = overrides_method(self._class, "load_checkpoint")
        if session.assignment.may_suspend and can_restore and instance._can_keep_process:
            self._unsaved_state = hash_unsaved_state(instance)

    def _is_unsaved_state_unchanged(self, instance: Trainable) -> bool:
        if self._unsaved_state is None:
            return False
        return hash_unsaved_state(instance) == self._unsaved_state

    def _can_suspend(
        self, instance: Trainable, session: Session, directive: TrialDirective
    ) -> bool:
        return session.can_suspend(directive) and self._is_unsaved_state_unchanged(instance)

    def _suspend_instance(self, instance: Trainable, session: Session) -> TrialDirective | None:
        """Wait for the next attempt and return its first directive, or None to exit instead."""
        previous_config = session.assignment.config
        start = session.suspend_attempt()
        if start is None:
            return None
        if self._has_exploited or session.assignment.config != previous_config:
            if not _try_reset_config(instance, session.assignment.load_config()):
                return None
            self._has_exploited = False
            self._record_unsaved_state(instance, session)
        _restore_instance(instance, start)
        return session.begin_attempt(start.result_count, start.result)

    def _reset_or_create_instance(self, config: dict[Any, Any]) -> Trainable:
        instance = self._instance
        if instance:
            instance._begin_trial(config)
            validate_declared_spec(instance, "config_spec", config)
            if instance.reset_config(copy.deepcopy(config)):
                return instance
            self.close()
        self._instance = self._class(config)
        return self._instance


def _restore_instance(instance: Trainable, start: StartPoint) -> None:
    instance._resume_from(start.directory, start.metadata, start.result)
    streams.restore_streams(start.metadata, start.result)


def _try_reset_config(instance: Trainable, config: dict[Any, Any]) -> bool:
    if not instance.reset_config(copy.deepcopy(config)):
        return False
    instance.config = config
    return True


def _try_exploit(
    instance: Trainable, session: Session, config: dict[Any, Any], point: RestorePoint
) -> bool:
    """Load `config` and `point` into `instance`. Return False if `reset_config` rejects it."""
    if not _try_reset_config(instance, config):
        return False
    _restore_instance(instance, session.verify_restore_point(point))
    return True


def _export_model(instance: Trainable, session: Session) -> None:
    directory = os.path.join(session.assignment.trial_dir, file_names.EXPORTS)
    os.makedirs(directory, exist_ok=True)
    instance._export_model(list(session.assignment.settings.export_formats), directory)
