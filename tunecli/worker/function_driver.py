"""Running a function as a trial, with Ray Tune's current or legacy function API."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FrameType, GeneratorType
from typing import Any, NoReturn

from tunecli.model.commands import TrialDirective
from tunecli.model.decisions import Action
from tunecli.model.errors import TuneError
from tunecli.store import checkpoints
from tunecli.store.file_tree import remove_tree
from tunecli.trainable import context
from tunecli.trainable.base import validate_declared_spec
from tunecli.trainable.checkpoint import Checkpoint
from tunecli.trainable.results import ResultCounters, to_metrics, to_result_value
from tunecli.worker.call_sites import CallSite, LoopGuard, get_call_site, get_generator_frames
from tunecli.worker.checkpoint_blocks import CheckpointBlocks
from tunecli.worker.function_signature import get_second_parameter
from tunecli.worker.function_suspension import suspend_function
from tunecli.worker.late_results import DROPPED_RESULTS_NOTE, LateResult, LateResultClassifier
from tunecli.worker.optuna_detection import is_optuna_objective
from tunecli.worker.randomness import streams
from tunecli.worker.session import CheckpointWriter, Session

#: The process exits if the function catches `TrialStopped` this many times.
_MAX_CAUGHT_STOPS = 3
#: In the trial's directory: the only model of a function that saved after its last result.
_UNSCORED_MODEL = "unscored_model"


class TrialStopped(SystemExit):
    """Unwinds the function, so that its `finally` blocks run."""


class FunctionDriver:
    """Runs one attempt of a function, and handles its calls of `report` and the checkpoint API.

    Args:
        session: The attempt's session.
        function: The trainable, which may be a generator function.
        abort_attempt: Exits the process if the function keeps catching `TrialStopped`. Its argument
            is whether the trial must restart.
    """

    def __init__(
        self,
        session: Session,
        function: Callable[..., Any],
        abort_attempt: Callable[[bool], None],
    ) -> None:
        self._session = session
        self._function = function
        self._abort_attempt = abort_attempt
        self._pid = os.getpid()
        self._thread_id = threading.get_ident()
        self._lock = threading.Lock()
        self._counters = ResultCounters(session.context)
        self._start_point = session.find_start_point()
        self._has_begun = False
        self._has_validated_result = False
        self._needs_restart = False
        #: How often `TrialStopped` has been raised.
        self._stop_count = 0
        self._iteration_started_at = time.perf_counter()
        self._blocks = CheckpointBlocks(session)
        self._root_frame: FrameType | None = None
        self._report_sites: set[CallSite] = set()
        #: The runner will pause the trial once its latest result has a checkpoint.
        self._is_pause_pending = False
        self._late_sites: set[CallSite] = set()
        self._loop_guard: LoopGuard | None = None
        self._late_results: LateResultClassifier | None = None
        #: What the code after the loop has reported. It is sent if the function then returns.
        self._final_metrics: dict[str, Any] = {}
        self._final_checkpoint: str | None = None
        #: The weights may have been trained past the last accepted result.
        self._has_overrun = False
        self._return_hook: Callable[[], None] | None = None

    def run(self, config: dict[Any, Any]) -> bool:
        """Call the function with `config`, until it returns or the runner ends the attempt.

        Returns whether the trial must restart to load another trial's checkpoint.
        """
        context.function_driver = self
        try:
            self._call_function(config)
        except TrialStopped:
            pass
        except KeyboardInterrupt:
            if not self._stop_count:
                raise
        except SystemExit as error:
            if type(error) is not SystemExit or error.code not in (None, 0):
                raise
        except Exception:
            with suppress(OSError):  # A failed save must not hide the function's error.
                self._blocks.save_previous()
            raise
        finally:
            context.function_driver = None
            self._root_frame = None
            self._close_loop_guard()
        if not self._stop_count:
            self._handle_return()
        elif not self._needs_restart:
            self._save_remaining_checkpoints()
        return self._needs_restart

    def track_training_loop(self) -> None:
        """Record the loop that the caller is in, for the random state of the next checkpoint."""
        streams.track_training_loop()

    def set_return_hook(self, hook: Callable[[], None] | None) -> None:
        """Call `hook` when the function returns, instead of the hook that was set before."""
        self._return_hook = hook

    def is_finishing(self) -> bool:
        """Return whether the trial has reached its full length."""
        return self._session.is_finishing

    def peek_checkpoint(self) -> Checkpoint | None:
        """Return what `get_checkpoint` would, without counting it as loaded."""
        return Checkpoint(self._start_point.directory) if self._start_point else None

    def get_checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint from which the attempt continues, or None if it has none."""
        with self._lock:
            self._begin_attempt(is_restoring=True)
        start = self._start_point
        if start is None:
            return None
        streams.restore_streams_at_training_loop(start.metadata, start.result)
        return Checkpoint(start.directory)

    def _create_checkpoint_directory(self) -> str:
        self._session.check_experiment_directory()
        return checkpoints.create_partial_checkpoint(self._session.assignment.trial_dir)

    @contextmanager
    def open_checkpoint_block(self, step: int | None, caller: FrameType) -> Iterator[str]:
        """Yield the directory for a `checkpoint_dir(step)` block in the frame `caller`."""
        with self._lock:
            pending = self._blocks.open_block(step, get_call_site(caller, self._root_frame))
        try:
            yield pending.directory
        except BaseException:
            self._blocks.abort_block(pending)
            raise
        with self._lock:
            can_commit = not (self._stop_count or self._has_overrun) and os.getpid() == self._pid
            directive = self._blocks.close_block(pending, can_commit, self._is_pause_pending)
            if self._apply_directive_at(directive, pending.site):
                self._blocks = CheckpointBlocks(self._session)  # As in a new process.

    def report(
        self,
        metrics: Mapping[str, Any],
        checkpoint: Checkpoint | None = None,
        caller: FrameType | None = None,
        site: CallSite | None = None,
    ) -> None:
        """Handle a result from the frame `caller`, or the function's return value if that is None.

        `site` defaults to the stack of `caller`.
        """
        if os.getpid() != self._pid:
            raise TuneError(
                "report() works only in the trial's own process, not in its child processes"
            )
        if caller is not None and site is None:
            site = get_call_site(caller, self._root_frame)
        with self._lock:
            if self._stop_count:
                # A call from a `finally` block. Its checkpoint is saved, but not its result.
                if checkpoint is not None:
                    pending = self._blocks.open_block(None, site or ())
                    checkpoint.to_directory(pending.directory)
                    self._blocks.close_block(pending, can_commit=False, wait=False)
                self._stop_function()
            self._begin_attempt(is_restoring=False)
            streams.finish_pending_restore()
            if self._session.is_finishing:
                self._handle_late_result(to_result_value(metrics), checkpoint, site)
            else:
                self._publish_result(metrics, checkpoint, site)
                if self._session.is_finishing and caller is not None:
                    self._loop_guard = LoopGuard(caller, self._stop_function)
            self._iteration_started_at = time.perf_counter()

    def _publish_result(
        self, metrics: Mapping[str, Any], checkpoint: Checkpoint | None, site: CallSite | None
    ) -> None:
        result = self._counters.add_automatic_fields(
            metrics, time.perf_counter() - self._iteration_started_at
        )
        if not self._has_validated_result:
            validate_declared_spec(self._function, "result_spec", result)
            self._has_validated_result = True
        if site is None:
            result["done"] = True
        else:
            self._report_sites.add(site)
        attached = self._blocks.resolve_for_result(site)
        directory = None
        is_uncertain = False
        if attached:
            directory = attached.directory
            is_uncertain = attached.is_uncertain
        write_checkpoint = self._make_checkpoint_writer(checkpoint, directory)
        self._is_pause_pending = False
        directive = self._session.publish_result(
            result, write_checkpoint, is_last=site is None, is_uncertain=is_uncertain
        )
        self._blocks.record_result(site)
        if self._apply_directive_at(directive, site or ()):
            self._blocks.record_result(site)  # Its timing must exclude the pause.

    def _handle_late_result(
        self, metrics: dict[str, Any], checkpoint: Checkpoint | None, site: CallSite | None
    ) -> None:
        """Buffer a result from the code after the loop; stop the function if it still trains."""
        session = self._session
        self._close_loop_guard()
        if self._late_results is None:
            self._late_results = LateResultClassifier(session.last_result, session.context.stop)
        if site is None:
            kind = LateResult.FINAL
        elif site in self._report_sites:
            kind = LateResult.TRAINING
        else:
            duration_s = time.perf_counter() - self._iteration_started_at
            is_after_loop = bool(self._report_sites) and site not in self._late_sites
            kind = self._late_results.classify(metrics, duration_s, is_after_loop=is_after_loop)
            self._late_sites.add(site)
        if kind is not LateResult.FINAL and not self._has_overrun:
            self._has_overrun = True
            self._blocks.save_previous()
        if kind is LateResult.TRAINING:
            self._blocks.delete_remaining()
            self._stop_function()
        self._final_metrics |= metrics
        if checkpoint is not None:
            self._final_checkpoint = checkpoint.to_directory(
                self._final_checkpoint or self._create_checkpoint_directory()
            )

    def _close_loop_guard(self) -> None:
        if self._loop_guard:
            self._loop_guard.close()
            self._loop_guard = None

    def _call_function(self, config: dict[Any, Any]) -> None:
        validate_declared_spec(self._function, "config_spec", config)
        keywords: dict[str, Any] = {}
        parameter = get_second_parameter(self._function)
        if parameter == "checkpoint_dir":
            checkpoint = self.get_checkpoint()
            keywords[parameter] = checkpoint.path if checkpoint else None
        elif parameter == "reporter":
            keywords[parameter] = lambda **metrics: self.report(metrics, None, sys._getframe(1))
        self._iteration_started_at = time.perf_counter()
        self._root_frame = sys._getframe()
        if is_optuna_objective(self._function):
            from tunecli.worker.optuna_objective import call_objective

            self._begin_attempt(is_restoring=False)
            returned: Any = call_objective(self._function, self._session, config)
        else:
            returned = self._function(config, **keywords)
        if isinstance(returned, GeneratorType):
            returned = self._run_generator(returned)
        if self._return_hook and not self._stop_count:
            self._return_hook()
        if returned is None or self._stop_count:
            return
        if self._session.is_finishing:
            try:
                metrics = to_result_value(to_metrics(returned, "the function returned"))
            except TuneError as error:  # A returned model, for example, must not fail the trial.
                self._session.send_note(f"the return value is not recorded: {error}")
                return
            self.report(metrics)
        else:
            self.report(to_metrics(returned, "the function returned"))

    def _run_generator(self, generator: Generator[Any, None, Any]) -> Any:
        """Report each value that `generator` yields, and return its return value."""
        self._root_frame = sys._getframe()
        try:
            while True:
                try:
                    yielded = next(generator)
                except StopIteration as stop_iteration:
                    return stop_iteration.value
                frames = get_generator_frames(generator)
                site = tuple((frame.f_code, frame.f_lasti) for frame in frames)
                self.report(to_metrics(yielded, "the function yielded"), None, frames[-1], site)
        finally:
            generator.close()

    def _handle_return(self) -> None:
        try:
            self._begin_attempt(is_restoring=False)
        except TrialStopped:
            return
        if self._session.is_finishing:
            self._send_final_result()
        else:
            self._save_remaining_checkpoints()
        if not self._session.result_count and self._session.job.has_objective:
            raise TuneError(
                "the function ended without a result. Yield or return a dict of metrics, "
                "or call tunecli.report"
            )

    def _send_final_result(self) -> None:
        session = self._session
        session.is_interrupted = False
        if self._has_overrun:
            session.send_note(DROPPED_RESULTS_NOTE)
            self._save_remaining_checkpoints()
            return
        self._blocks.save_remaining()
        if not self._final_metrics.items() <= session.last_result.items():
            session.publish_final_result(self._final_metrics)
        write_checkpoint = self._make_checkpoint_writer(None, self._final_checkpoint)
        if write_checkpoint:
            session.save_checkpoint(write_checkpoint)

    def _save_remaining_checkpoints(self) -> None:
        """Add what was saved after the last result to that result, unless training continued."""
        if not self._has_overrun:
            self._blocks.save_remaining()
        elif not self._session.last_checkpoint_directory and not self._start_point:
            if self._final_checkpoint:
                pending = self._blocks.open_block(None, ())
                Checkpoint(self._final_checkpoint).to_directory(pending.directory)
            if self._blocks.move_remaining(_UNSCORED_MODEL):
                self._session.send_note(
                    "a function saved its only checkpoint after it had trained past its last "
                    f"result. The files have no score, and are in the trial's {_UNSCORED_MODEL}/"
                )
        self._blocks.delete_remaining()
        if self._final_checkpoint:
            remove_tree(self._final_checkpoint)

    def _begin_attempt(self, is_restoring: bool) -> None:
        """Report the start point once. It is discarded unless the function `is_restoring` it."""
        if self._has_begun:
            return
        self._has_begun = True
        if self._start_point and not is_restoring:
            self._session.send_note(
                "the function did not load its checkpoint (with get_checkpoint(), or a "
                "checkpoint_dir parameter) before it reported, so it starts again from iteration 1"
            )
            self._start_point = None
        start = self._start_point
        if start:
            self._counters.restore_from_result(start.result)
            directive = self._session.begin_attempt(start.result_count, start.result)
        else:
            directive = self._session.begin_attempt()
        self._apply_directive(directive)

    def _make_checkpoint_writer(
        self, checkpoint: Checkpoint | None, directory: str | None
    ) -> CheckpointWriter | None:
        """Return a writer of the files of both `checkpoint` and the uncommitted `directory`."""
        if checkpoint is None and not directory:
            return None

        def write_checkpoint() -> tuple[str, None]:
            destination = directory or self._create_checkpoint_directory()
            if checkpoint is not None:
                destination = checkpoint.to_directory(destination)
            return destination, None

        return write_checkpoint

    def _apply_directive_at(self, directive: TrialDirective | None, site: CallSite) -> bool:
        """Apply `directive` at `site`. Return whether a new attempt continues in this process."""
        session = self._session
        is_continued = False
        while directive and self._blocks.is_empty() and threading.get_ident() == self._thread_id:
            start = suspend_function(session, directive, site)
            if start is None:
                break
            is_continued = True
            self._start_point = start
            self._counters.restore_from_result(start.result)
            directive = session.begin_attempt(start.result_count, start.result)
            if directive and directive.action is Action.CONTINUE:
                streams.restore_streams_at_next_iteration(start.metadata, start.result)
            self._iteration_started_at = time.perf_counter()
        self._apply_directive(directive)
        return is_continued

    def _apply_directive(self, directive: TrialDirective | None) -> None:
        if directive is None:
            return
        self._is_pause_pending = directive.action is Action.CONTINUE and directive.checkpoint
        if self._session.is_finishing:
            return
        if directive.action is not Action.CONTINUE or directive.exploit:
            self._needs_restart = directive.exploit is not None
            self._stop_function()

    def _stop_function(self) -> NoReturn:
        self._stop_count += 1
        if self._stop_count > _MAX_CAUGHT_STOPS:
            self._abort_attempt(self._needs_restart)
        is_other_thread = threading.get_ident() != self._thread_id
        if is_other_thread and self._stop_count == 1 and context.function_driver is self:
            # `TrialStopped` ends only the reporting thread, so interrupt the function's too.
            signal.pthread_kill(self._thread_id, signal.SIGINT)
        raise TrialStopped(0)
