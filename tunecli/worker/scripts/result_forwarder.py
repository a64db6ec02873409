"""Forwarding a script's results to the runner, from the correct position in the trial's history."""

import os
import time
from contextlib import suppress
from typing import Any

from tunecli.model import file_names, json_lines
from tunecli.model.commands import TrialDirective
from tunecli.model.decisions import Action
from tunecli.model.keys import get_nested
from tunecli.model.objectives import get_number
from tunecli.trainable.results import ResultCounters
from tunecli.worker.late_results import DROPPED_RESULTS_NOTE, LateResult, LateResultClassifier
from tunecli.worker.scripts.checkpoint_recorder import CheckpointRecorder
from tunecli.worker.session import Session, StartPoint

#: The script's own iteration number, where it differs because the trial has copied another.
_REPORTED_ITERATION = "reported_training_iteration"


class ScriptResultForwarder:
    """Adds the automatic fields to a script's metrics, and publishes them through `session`.

    Args:
        session: The attempt that the script runs.
        is_resuming: Whether the script was started with `resume_args`.
        recorder: Handles the script's saves, if they matter.
    """

    def __init__(
        self, session: Session, is_resuming: bool, recorder: CheckpointRecorder | None
    ) -> None:
        #: The script's process id, which each result records.
        self.pid = 0
        #: Whether the script is blocked at the results that are being forwarded.
        self.is_script_waiting = False
        #: The script must start again, from the checkpoint of another trial.
        self.needs_restart = False
        #: The runner needs no more results. The script may still print some.
        self.is_stopped = False
        self._session = session
        self._is_resuming = is_resuming
        self._recorder = recorder
        self._is_saved: bool | None = None
        self._waits_at_checkpoint = False
        #: The start point, until the script has reported an iteration after it.
        self._start: StartPoint | None = None
        #: The trial's iteration minus the script's.
        self._iteration_offset = 0
        self._counters = ResultCounters(session.context)
        self._has_begun = False
        self._late_results: LateResultClassifier | None = None
        #: What the script has printed after its loop. It is sent if the script then succeeds.
        self._final_metrics: dict[str, Any] = {}
        self._has_overrun = False
        self._saves_in_loop = False
        #: A resumed script's first output, deferred until its first iteration is known.
        self._preamble: dict[str, Any] | None = None
        self._last_result_at = time.perf_counter()

    def begin_at_checkpoint(self, start: StartPoint) -> None:
        """Begin the attempt at `start`, whose files are in `{checkpoint_dir}`."""
        self._has_begun = True
        self._start = start
        saved_iteration = start.metadata.result.get(_REPORTED_ITERATION, start.metadata.iteration)
        self._iteration_offset = start.result.get("training_iteration", 0) - saved_iteration
        self._counters.restore_from_result(start.result)
        self._apply_directive(self._session.begin_attempt(start.result_count, start.result))

    def open_result(self, is_saved: bool | None = None) -> None:
        """Note that the script is at a result, which `close_result` will complete."""
        self._is_saved = is_saved
        if self._recorder and not (self.is_stopped or self._session.is_finishing):
            wait = self._waits_at_checkpoint
            self._apply_directive(
                self._recorder.open_result(self.is_script_waiting, is_saved, wait)
            )

    def close_result(self, metrics: dict[str, Any]) -> None:
        """Publish `metrics` as the next result. The first call begins the attempt."""
        if not self._has_begun:
            iteration = get_number(metrics, "training_iteration")
            if self._is_resuming and iteration is None and self._is_preamble(metrics):
                self._preamble = metrics
                return
            self._warn_about_numbering(iteration)
            self.begin_attempt(iteration)
        if self.is_stopped:
            return
        metrics = self._shift_iteration(metrics)
        if self._is_repeated(metrics):
            if self._recorder:
                self._recorder.restart_tracking()
            return
        if self._session.is_finishing:
            self._handle_late_result(metrics)
            return
        self._saves_in_loop = self._saves_in_loop or self._has_checkpoint_files()
        duration_s = time.perf_counter() - self._last_result_at
        result = self._counters.add_automatic_fields(metrics, duration_s)
        write_checkpoint = None
        if self._recorder:
            write_checkpoint = self._recorder.take_checkpoint_writer()
        directive = self._session.publish_result(result | {"pid": self.pid}, write_checkpoint)
        self._apply_directive(directive)
        if self._recorder:
            self._recorder.on_result_published(write_checkpoint is not None)
            if self._lists_settings(metrics):
                self._recorder.restart_tracking()
        self._last_result_at = time.perf_counter()

    def add_final_metrics(self, metrics: dict[str, Any]) -> None:
        """Keep those of `metrics`, from outside the training loop, that the last result lacks."""
        if self._has_overrun:
            return
        for key, value in metrics.items():
            if key not in self._session.last_result:
                self._final_metrics[key] = value

    def send_final_result(self) -> None:
        """Send what the script reported after its loop. Call this once it has exited with 0."""
        if not self._session.result_count:
            required_keys = self._session.job.numeric_keys[:1]
            has_metric = all(
                get_nested(self._final_metrics, key) is not None for key in required_keys
            )
            if self._final_metrics and has_metric:
                self.close_result(self._final_metrics)
            return
        is_new = not self._final_metrics.items() <= self._session.last_result.items()
        if is_new and not self.is_stopped:
            self._session.publish_final_result(self._final_metrics)

    def begin_attempt(self, first_iteration: float | None = None) -> None:
        """Report where the attempt starts. Later calls do nothing.

        A resumed script keeps the earlier results before `first_iteration`, or all if that is None.
        """
        if self._has_begun:
            return
        self._has_begun = True
        result_count = 0
        last_result: dict[str, Any] = {}
        if self._is_resuming:
            result_count, last_result = self._read_history(first_iteration)
        self._counters.restore_from_result(last_result)
        self._apply_directive(self._session.begin_attempt(result_count, last_result))
        if self._preamble:
            self.close_result(self._preamble)

    def _lists_settings(self, metrics: dict[str, Any]) -> bool:
        """Return whether `metrics`, just published, are a first result without any metric."""
        keys = self._session.job.numeric_keys
        if self._session.result_count > 1 or self._session.is_finishing or not keys:
            return False
        return all(get_nested(metrics, key) is None for key in keys)

    def _shift_iteration(self, metrics: dict[str, Any]) -> dict[str, Any]:
        iteration = get_number(metrics, "training_iteration")
        if iteration is None or not self._iteration_offset:
            return metrics
        shifted_iteration = iteration + self._iteration_offset
        return metrics | {"training_iteration": shifted_iteration, _REPORTED_ITERATION: iteration}

    def _is_repeated(self, metrics: dict[str, Any]) -> bool:
        """Return whether `metrics` precede the restored checkpoint, or list the settings again."""
        if self._start is None or self._session.is_finishing:
            return False
        last_result = self._start.result
        iteration = get_number(metrics, "training_iteration")
        if iteration is None and metrics.keys().isdisjoint(self._session.job.numeric_keys):
            is_preamble = not self._preamble and not metrics.keys() <= last_result.keys()
            self._preamble = metrics
            if is_preamble:
                return True
        if iteration is not None and iteration <= last_result.get("training_iteration", 0):
            self._session.send_note(
                "a resumed script repeats iterations that precede its checkpoint, and their "
                "results are dropped. Check that resume_args makes it continue"
            )
            return True
        self._start = None
        return False

    def _warn_about_numbering(self, first_iteration: float | None) -> None:
        if self._is_resuming and first_iteration is None:
            self._session.send_note(
                "a resumed script reports no training_iteration, so numbering continues from "
                "the last result, and any results that it repeats appear twice"
            )
        if not self._is_resuming and first_iteration == 0:
            self._session.send_note(
                "the script counts training_iteration from 0, so a stop rule, max_t or rung "
                "of N is reached after N + 1 of its iterations"
            )

    def _handle_late_result(self, metrics: dict[str, Any]) -> None:
        session = self._session
        if self._late_results is None:
            self._late_results = LateResultClassifier(session.last_result, session.context.stop)
        now = time.perf_counter()
        kind = self._late_results.classify(metrics, now - self._last_result_at, self._saves_in_loop)
        self._last_result_at = now
        self.is_stopped = kind is LateResult.TRAINING
        self._has_overrun = self._has_overrun or kind is not LateResult.FINAL
        if self._recorder and kind is not LateResult.FINAL:
            self._recorder.on_overrun(self.is_script_waiting, self._is_saved)
        if kind is LateResult.AMBIGUOUS:
            session.send_note(DROPPED_RESULTS_NOTE)
        if not self._has_overrun:
            self._final_metrics |= metrics

    def _has_checkpoint_files(self) -> bool:
        directory = os.path.join(self._session.assignment.trial_dir, file_names.SCRIPT_CHECKPOINTS)
        return any(names for _, _, names in os.walk(directory))

    def _is_preamble(self, metrics: dict[str, Any]) -> bool:
        """Return whether `metrics` is not a training result, such as settings printed as JSON."""
        if self._preamble:
            return False
        _, last_result = self._read_history(None)
        return not metrics.keys() <= last_result.keys()

    def _read_history(self, end_iteration: float | None) -> tuple[int, dict[str, Any]]:
        """Return the number of recorded results before `end_iteration`, and the last of them."""
        result_count = 0
        last_result = {}
        path = os.path.join(self._session.assignment.trial_dir, file_names.RESULTS)
        with suppress(FileNotFoundError), open(path, "rb") as file:
            for result in map(json_lines.loads, file):
                if end_iteration is not None and result["training_iteration"] >= end_iteration:
                    break
                result_count += 1
                last_result = result
        last_result.pop("config", None)
        return result_count, last_result

    def _apply_directive(self, directive: TrialDirective | None) -> None:
        if directive is None:
            return
        self._waits_at_checkpoint = directive.checkpoint
        self.needs_restart = directive.exploit is not None
        must_exit = directive.action is not Action.CONTINUE or self.needs_restart
        self.is_stopped = must_exit and not self._session.is_finishing
