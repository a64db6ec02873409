"""The runner's main loop, which connects engines, an executor, writers and observers."""

import logging
import math
import shlex
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from msgspec import Struct

from tunecli.engine.fair_scheduling import start_trials_fairly
from tunecli.engine.resources import ResourceAllocator
from tunecli.executors.base import Executor, NodesChanged
from tunecli.model.commands import Exited, Note
from tunecli.model.errors import RunnerError, TuneError
from tunecli.model.events import Reason
from tunecli.runner.clock_monitor import ClockMonitor
from tunecli.runner.interrupts import SignalHandler
from tunecli.runner.observer import Observer
from tunecli.runner.resume_requests import load_finished_result
from tunecli.runner.run import Run, RunRequest, RunResult
from tunecli.runner.source_versions import describe_stale_results
from tunecli.spec.diagnostics import map_collecting_errors
from tunecli.store.control_requests import has_request
from tunecli.trainable.failures import build_failure

logger = logging.getLogger(__name__)

#: How long an interrupted trial gets to checkpoint. SLURM sends SIGKILL after 30 s by default.
DEFAULT_GRACE_PERIOD_S = 25.0
#: The maximum time between checks that each experiment directory is still at its path. It is
#: shorter than the start-up of another runner, which could create a directory at that path. It also
#: lets `ClockMonitor` distinguish a suspension from a wait.
_DIRECTORY_CHECK_INTERVAL_S = 0.1
#: The minimum time between checks for a request from `stop`, `add` or `update`.
_REQUEST_POLL_INTERVAL_S = 0.05
#: How often an elastic executor is told about waiting trials, and about how many at most.
_DEMAND_INTERVAL_S = 0.25
_MAX_DEMAND_COUNT = 4096


class RunSummary(Struct, frozen=True):
    """What `Runner.run` returns."""

    #: In the order of the requests.
    results: list[RunResult]
    #: The signal that interrupted the run, if one did.
    signal: int | None = None


class UploadError(RunnerError):
    """The final upload failed. The local results in `summary` are complete."""

    def __init__(self, message: str, summary: RunSummary) -> None:
        super().__init__(message)
        self.summary = summary


class Runner:
    """Runs experiments concurrently on one executor.

    Args:
        executor: Runs the trials. `run` closes it.
        observers: Receive the events and notes of all experiments.
        max_trials: The maximum number of concurrent trials, or None for what the resources allow.
        grace_period_s: How long an interrupted trial gets to checkpoint.
        fail_fast: Whether a trial's final failure stops all experiments.
        jobs_raise_cpus: Whether `update --jobs` raises the CPU count to the number of jobs.
    """

    def __init__(
        self,
        executor: Executor,
        observers: Sequence[Observer] = (),
        max_trials: int | None = None,
        grace_period_s: float = DEFAULT_GRACE_PERIOD_S,
        fail_fast: bool = False,
        jobs_raise_cpus: bool = False,
    ) -> None:
        self._has_trial_limit = max_trials is not None
        self._jobs_raise_cpus = jobs_raise_cpus
        self._last_request_poll_time = 0.0
        self._executor = executor
        self._observers = list(observers)
        self._allocator = ResourceAllocator(executor.get_nodes(), max_trials, executor.is_elastic)
        self._grace_period_s = grace_period_s
        self._fail_fast = fail_fast
        self._runs: dict[str, Run] = {}
        self._shown_notes: set[str] = set()
        self._upload_errors: list[str] = []
        #: The reason of the first trial failure that was attributed to a full disk.
        self._disk_full_reason = ""
        self._signal_handler = SignalHandler(executor.wakeup_pipe)
        self._clock_monitor = ClockMonitor()
        self._demand_time = -math.inf

    def run(self, requests: Sequence[RunRequest]) -> RunSummary:
        """Run `requests` until all have finished or been interrupted.

        Raises TuneError, before any trial starts, if a request is invalid. Raises RunnerError if
        the run cannot continue, and UploadError if only the final upload failed.
        """
        try:
            # These close in reverse order: trials exit, then writers close, then observers finish.
            with ExitStack() as observers, ExitStack() as writers, ExitStack() as trials:
                trials.callback(self._executor.close)
                for request in requests:
                    if request.writer:
                        writers.callback(request.writer.close)
                results = self._collect_finished_results(requests)
                pending = [
                    request for request in requests if request.experiment.name not in results
                ]
                for run in map_collecting_errors(self._build_run, pending):
                    self._runs[run.plan.name] = run
                    writers.callback(run.close)
                trials.enter_context(self._signal_handler)
                self._open_runs(observers)
                self._limit_trials()
                self._restore_jobs()
                self._run_loop()
        except OSError as error:
            self._check_directories()
            hint = self._format_resume_hint()
            raise RunnerError(f"the run cannot continue: {error}{hint}") from error
        self._raise_if_disk_full()
        for name, run in self._runs.items():
            results[name] = run.get_result()
        ordered_results = [results[request.experiment.name] for request in requests]
        summary = RunSummary(ordered_results, self._get_interrupting_signal())
        if self._upload_errors:
            raise UploadError("\n".join(self._upload_errors), summary)
        return summary

    def _collect_finished_results(self, requests: Sequence[RunRequest]) -> dict[str, RunResult]:
        """Close the `requests` that have nothing left to run, and return their results by name."""
        results = {}
        for request in requests:
            result = load_finished_result(request)
            if result:
                results[result.plan.name] = result
                self._close_finished_request(request)
        return results

    def _close_finished_request(self, request: RunRequest) -> None:
        assert request.writer
        assert request.manifest
        experiment = request.experiment
        directory = request.writer.path
        self._show_note(f"{experiment.name} has already finished; nothing to do")
        for note in describe_stale_results(directory, request.manifest, experiment.base_dir):
            self._show_note(note)
        if experiment.spec.get("upload_dir"):
            from tunecli.runner.upload_observer import complete_upload

            self._call_deferring_upload_error(partial(complete_upload, directory))
        request.writer.close()

    def _call_deferring_upload_error(self, function: Callable[[], None]) -> None:
        try:
            function()
        except RunnerError as error:
            self._upload_errors.append(str(error))

    def _build_run(self, request: RunRequest) -> Run:
        return Run(request, self._executor, self._allocator, self._grace_period_s, self._fail_fast)

    def _open_runs(self, exit_stack: ExitStack) -> None:
        """Open each run and start the observers, whose `on_finish` is pushed on `exit_stack`."""
        runs = list(self._runs.values())
        if not runs:
            return
        for run in runs:
            run.open()
            self._show_pending_notes(run)
        for observer in self._observers:
            exit_stack.callback(observer.on_finish)
            observer.on_start(runs, self._allocator)
        for run in runs:
            exit_stack.callback(self._show_pending_notes, run)
            for observer in run.observers:
                exit_stack.callback(self._call_deferring_upload_error, observer.on_finish)
                observer.on_start([run], self._allocator)

    def _limit_trials(self) -> None:
        # Limited here, because time spent queued in the executor would count as trial_timeout_s.
        limit = self._executor.get_trial_limit()
        if limit is not None and self._allocator.limit_trials(limit):
            noun = "trial" if limit == 1 else "trials"
            self._show_note(
                f"the limit on open files allows {limit} {noun} at once. "
                "To run more, raise the hard limit of 'ulimit -n'"
            )

    def _restore_jobs(self) -> None:
        """Apply a journaled `update --jobs`, unless this runner was given its own limit."""
        job_counts = [run.state.jobs for run in self._runs.values() if run.state.jobs]
        if job_counts and not self._has_trial_limit:
            self._set_jobs(min(job_counts))
            self._show_note(f"continuing with -j {min(job_counts)}, as set by 'tunecli update'")

    def _set_jobs(self, jobs: int) -> None:
        self._allocator.set_max_trials(jobs)
        if self._jobs_raise_cpus:
            nodes = self._executor.get_nodes()
            self._allocator.set_nodes(
                {name: node | {"cpu": max(node["cpu"], jobs)} for name, node in nodes.items()}
            )
        self._limit_trials()

    def _answer_requests(self, active_runs: list[Run], now: float) -> None:
        if abs(now - self._last_request_poll_time) < _REQUEST_POLL_INTERVAL_S:
            return
        self._last_request_poll_time = now
        for run in active_runs:
            if has_request(run.writer.path):
                from tunecli.runner.control import answer_request

                answer_request(run, partial(self._commit_events, run), self._set_jobs)

    def _run_loop(self) -> None:
        active_runs = list(self._runs.values())
        observers = list(self._observers)
        for run in active_runs:
            observers += run.observers
        handled_signal_count = 0
        self._clock_monitor.read_clock()
        while active_runs:
            self._answer_requests(active_runs, time.time())
            now = self._read_clock()
            if handled_signal_count < len(self._signal_handler.signals):
                handled_signal_count = len(self._signal_handler.signals)
                self._interrupt_runs(active_runs, now, is_immediate=handled_signal_count > 1)
            self._advance_engines(active_runs, now)
            deadline = math.inf
            for run in list(active_runs):
                if run.engine.is_done:
                    run.engine.close(now)
                    active_runs.remove(run)
                    if self._propagate_interruption(run, active_runs, now):
                        deadline = now
                self._commit_events(run)
                deadline = min(deadline, _flush_if_due(run, now), run.engine.get_next_deadline(now))
            for observer in observers:
                if now >= observer.next_tick_time:
                    observer.on_tick(now)
                deadline = min(deadline, observer.next_tick_time)
            if active_runs:
                timeout_s = max(deadline - now - self._clock_monitor.get_interval(), 0)
                self._dispatch_messages(min(timeout_s, _DIRECTORY_CHECK_INTERVAL_S))

    def _read_clock(self) -> float:
        """Return the wall time, after moving deadlines past any clock step or suspension."""
        now, step_s, stall_s = self._clock_monitor.read_clock()
        if not step_s and not stall_s:
            return now
        logger.debug("the clock stepped by %.1f s; the runner stalled for %.1f s", step_s, stall_s)
        for run in self._runs.values():
            if run.state.closed_event:
                continue
            run.engine.adjust_clock(now, step_s, stall_s)
            if step_s < 0:  # Otherwise flushes and ticks would wait for the clock to catch up.
                run.writer.flush()
                for observer in (*self._observers, *run.observers):
                    shifted_time = max(now, observer.next_tick_time + step_s)
                    observer.next_tick_time = min(observer.next_tick_time, shifted_time)
        return now

    def _advance_engines(self, active_runs: list[Run], now: float) -> None:
        engines = [run.engine for run in active_runs]
        try:
            for engine in engines:
                engine.check_deadlines(now)
            start_trials_fairly(engines, now)
        except Exception as error:
            raise self._handle_engine_error(error) from error
        if self._executor.is_elastic and abs(now - self._demand_time) >= _DEMAND_INTERVAL_S:
            self._demand_time = now
            self._request_resources(active_runs)

    def _request_resources(self, active_runs: list[Run]) -> None:
        max_count = self._allocator.clamp_trial_count(_MAX_DEMAND_COUNT)
        demand = []
        for run in active_runs:
            demand += run.engine.estimate_demand(max_count)
        self._executor.request_resources(demand[:max_count])

    def _dispatch_messages(self, timeout_s: float) -> None:
        """Wait up to `timeout_s` for the executor's messages, and pass each to its engine."""
        messages = self._executor.wait_for_messages(timeout_s)
        self._check_directories()
        now = self._read_clock()
        try:
            for experiment_name, message in messages:
                if isinstance(message, Note):
                    self._show_note(message.text)
                elif isinstance(message, NodesChanged):
                    self._allocator.set_nodes(self._executor.get_nodes())
                else:
                    self._runs[experiment_name].engine.handle_message(message, now)
                if isinstance(message, Exited) and message.failure and message.failure.disk_full:
                    self._disk_full_reason = self._disk_full_reason or message.failure.reason
        except Exception as error:
            raise self._handle_engine_error(error) from error

    def _check_directories(self) -> None:
        for run in self._runs.values():
            if run.has_writer:
                run.writer.guard.raise_if_lost()

    def _commit_events(self, run: Run) -> None:
        batch = run.commit_events()
        if batch:
            for observer in (*self._observers, *run.observers):
                observer.on_events(run, batch)
        self._show_pending_notes(run)

    def _interrupt_runs(self, active_runs: list[Run], now: float, is_immediate: bool) -> None:
        logger.debug("interrupting after the signals %s", self._signal_handler.signals)
        if not is_immediate:
            # Queued, so that it is shown after the stop requests have been sent to the trials.
            active_runs[0].add_note(
                f"stopping: trials have {self._grace_period_s:g} s to checkpoint. "
                "Interrupt again to end them at once"
            )
        for run in active_runs:
            run.engine.interrupt_run("interrupted", now, is_immediate)

    def _propagate_interruption(self, ended_run: Run, active_runs: list[Run], now: float) -> bool:
        """Interrupt `active_runs` if what ended `ended_run` applies to all. Return whether so."""
        reason = ended_run.engine.interrupt_reason
        if not reason or reason == Reason.USER:
            return False
        if not (self._fail_fast or reason == Reason.DISK_FULL):
            return False
        for run in active_runs:
            run.engine.interrupt_run(reason, now)
        return True

    def _get_interrupting_signal(self) -> int | None:
        """Return the first signal, unless every run finished in spite of it.

        `tunecli stop` counts as SIGINT.
        """
        signals = self._signal_handler.signals
        reasons = [run.engine.interrupt_reason for run in self._runs.values()]
        if signals and any(reasons):
            return signals[0]
        if Reason.USER in reasons:
            return signal.SIGINT
        return None

    def _raise_if_disk_full(self) -> None:
        if any(run.engine.interrupt_reason == Reason.DISK_FULL for run in self._runs.values()):
            message = (
                "the run cannot continue: the disk is full. Check the experiment directory and the "
                f"temporary directory. Cause: {self._disk_full_reason}{self._format_resume_hint()}"
            )
            raise RunnerError("\n".join([*self._upload_errors, message]))

    def _handle_engine_error(self, error: Exception) -> TuneError:
        """Journal the events that preceded `error`, and return the exception to raise.

        `error` usually comes from a user's searcher, scheduler or stop function.
        """
        for run in self._runs.values():
            run.engine.commands.clear()
            run.commit_events()
        details = build_failure(error, ".", self._redact_text).details.rstrip()
        message = details + self._format_resume_hint()
        if type(error) is TuneError:
            return TuneError(message)
        return RunnerError(message)

    def _format_resume_hint(self) -> str:
        hint = ""
        for run in self._runs.values():
            if run.has_writer:
                hint += f"\nContinue with: tunecli resume {shlex.quote(run.writer.path)}"
        return hint

    def _redact_text(self, text: str) -> str:
        for run in self._runs.values():
            text = run.job.redact_text(text)
        return text

    def _show_pending_notes(self, run: Run) -> None:
        for note in run.pop_notes():
            self._show_note(note)

    def _show_note(self, text: str) -> None:
        """Pass `text` to the observers with secrets redacted, unless it was shown before."""
        if text not in self._shown_notes:
            self._shown_notes.add(text)
            for observer in self._observers:
                observer.on_note(self._redact_text(text))


def _flush_if_due(run: Run, now: float) -> float:
    """Flush the trial files of `run` if that is due or it is done. Return the next flush time."""
    deadline = run.writer.flush_deadline
    if deadline is not None and (now >= deadline or run.engine.is_done):
        run.writer.flush()
    return run.writer.flush_deadline or math.inf
