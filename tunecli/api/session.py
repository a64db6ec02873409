"""Runs one call of the Python API, and restores the calling process's state afterwards."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, Self

from tunecli import registry
from tunecli.model.errors import TuneError
from tunecli.plugins import validate_integer, validate_number
from tunecli.worker.bootstrap import ForkServerProcess
from tunecli.worker.streams import open_missing_streams

if TYPE_CHECKING:
    from tunecli.analysis.experiment_analysis import ExperimentAnalysis
    from tunecli.runner.loop import Runner, RunSummary
    from tunecli.runner.observer import Observer
    from tunecli.runner.run import RunRequest, RunResult

#: The arguments that set where and how to run. They are not part of a spec.
_OPTION_NAMES = (
    "verbose",
    "cpus",
    "gpus",
    "custom_resources",
    "jobs",
    "ray_address",
    "slurm",
    "slurm_jobs",
    "grace_period",
)
_MAX_LISTED_FAILURES = 10


def pop_session_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Remove the options of a `Session` from `arguments`, validate them and return them.

    An option that `arguments` lacks is None in the result.
    """
    options = {name: arguments.pop(name, None) for name in _OPTION_NAMES}
    if options["verbose"] not in (None, 0, 1, 2, 3):
        raise TuneError(f"verbose must be 0, 1, 2 or 3, not {options['verbose']!r}")
    for name, minimum in (("gpus", 0), ("jobs", 1), ("slurm_jobs", 1)):
        if options[name] is not None:
            options[name] = validate_integer(name, options[name], minimum=minimum)
    for name in ("cpus", "grace_period"):
        if options[name] is not None:
            options[name] = validate_number(name, options[name], minimum=0)
    if options["custom_resources"] is not None:
        options["custom_resources"] = {
            name: validate_number(name, amount, minimum=0)
            for name, amount in options["custom_resources"].items()
        }
    has_resources = any(options[name] is not None for name in ("cpus", "gpus", "custom_resources"))
    for name in ("ray_address", "slurm"):
        if options[name] is not None and has_resources:
            raise TuneError(f"with {name}, resources come from the cluster; use jobs")
    if options["slurm"] is not None and options["ray_address"] is not None:
        raise TuneError("slurm cannot be used with ray_address")
    if options["slurm"] is None and options["slurm_jobs"] is not None:
        raise TuneError("slurm_jobs needs slurm")
    return options


class Session:
    """A context manager for one call, with the `options` that `pop_session_options` returned.

    On exit it releases locks and undoes the call's additions to `sys.path` and to the registry.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._exit_stack = ExitStack()
        #: Owned by the session until an executor receives it.
        self._fork_server: ForkServerProcess | None = None
        #: Whether a signal interrupted `run`.
        self.interrupted = False

    def __enter__(self) -> Self:
        _reject_run_during_trial_import()
        open_missing_streams()
        if self._options["ray_address"] is None and self._options["slurm"] is None:
            # Started first, so that its start-up overlaps with this process's imports.
            self._fork_server = ForkServerProcess()
        # Loading a `file.py:name` reference or resuming a run adds entries to `sys.path`.
        self._exit_stack.callback(_remove_added_entries, sys.path, list(sys.path), list.remove)
        self._exit_stack.callback(self._close_fork_server)
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def open_request(self, build_request: Callable[[], RunRequest]) -> RunRequest:
        """Return `build_request()`. On exit, release its lock and the names that it registered."""
        for table in (registry.trainables, registry.environments):
            self._exit_stack.callback(_remove_added_entries, table, list(table), dict.pop)
        request = build_request()
        if request.writer:
            self._exit_stack.callback(request.writer.close)
        return request

    def run(
        self, requests: Sequence[RunRequest], raise_on_failure: bool
    ) -> list[ExperimentAnalysis]:
        """Run `requests` concurrently, print the summary, and return an analysis of each.

        With `raise_on_failure`, a failed trial or a missed pass criterion raises TuneError.
        """
        from msgspec.structs import replace

        from tunecli.analysis.experiment_analysis import ExperimentAnalysis
        from tunecli.display.selection import choose_display

        self._check_picklable(requests)
        python_path = _get_python_path()
        verbose = self._options["verbose"]
        display = choose_display(quiet=verbose == 0, verbose=verbose == 3)
        runner = self._build_runner(display)
        summary = runner.run([replace(request, python_path=python_path) for request in requests])
        self.interrupted = summary.signal is not None
        self._report_summary(summary, raise_on_failure)

        # The run's pickle stores return the program's original objects, not unpickled copies.
        writers = [run.writer for run in display.runs]
        writers += [request.writer for request in requests if request.writer]
        store_by_path = {writer.path: writer.pickle_store for writer in writers}
        return [
            ExperimentAnalysis(result.path, fetch=store_by_path[result.path].load_object)
            for result in summary.results
        ]

    def _report_summary(self, summary: RunSummary, raise_on_failure: bool) -> None:
        from tunecli.display.summary import print_summary

        if self._options["verbose"] != 0 or self.interrupted:
            with suppress(OSError):  # A closed terminal or pipe must not lose the results.
                print_summary(summary.results, "table")
        if summary.signal and summary.signal != signal.SIGINT:
            with suppress(OSError):
                sys.stdout.flush()
            signal.raise_signal(summary.signal)  # SIGTERM and SIGHUP apply to the program too.
        if raise_on_failure:
            lines = []
            for result in summary.results:
                lines += _describe_failures(result)
            if lines:
                raise TuneError("\n".join(lines))

    def _check_picklable(self, requests: Sequence[RunRequest]) -> None:
        from tunecli.api.serialization import PickleByValueContext

        context = self._exit_stack.enter_context(PickleByValueContext())
        for request in requests:
            for key, value in request.experiment.spec.items():
                label = "the trainable" if key == "run" else repr(key)
                context.check_picklable(label, value)
            trainables = [settings.run for settings in request.experiment.get_distinct_settings()]
            for kind, table in registry.export_registrations(trainables).items():
                for name, value in table.items():
                    context.check_picklable(f"the registered {kind} {name!r}", value)

    def _build_runner(self, display: Observer) -> Runner:
        from tunecli.runner.factory import build_runner

        options = self._options
        runner = build_runner(
            display,
            fork_server=self._fork_server,
            ray_address=options["ray_address"],
            slurm=options["slurm"],
            slurm_jobs=options["slurm_jobs"],
            cpus=options["cpus"],
            gpus=options["gpus"],
            custom_resources=options["custom_resources"],
            jobs=options["jobs"],
            grace_period_s=options["grace_period"],
        )
        self._fork_server = None
        return runner

    def _close_fork_server(self) -> None:
        if self._fork_server:
            self._fork_server.close()


def _get_python_path() -> list[str]:
    entries = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    return list(dict.fromkeys(entries))


def _remove_added_entries(
    collection: Any, original_entries: list[Any], remove_entry: Callable[[Any, Any], object]
) -> None:
    added_entries = [entry for entry in collection if entry not in original_entries]
    for entry in added_entries:
        remove_entry(collection, entry)


def _reject_run_during_trial_import() -> None:
    """Otherwise each trial would start the run again, recursively."""
    loading_module = sys.modules.get("tunecli.worker.loading")
    if loading_module is None:
        return
    frame = sys._getframe().f_back
    while frame:
        if frame.f_code is loading_module.load_trainable.__code__:
            raise TuneError(
                "a trial imported a file that starts a run when it is imported. "
                'Put that call under: if __name__ == "__main__":'
            )
        frame = frame.f_back


def _describe_failures(result: RunResult) -> list[str]:
    from tunecli.display.summary import get_missed_criteria
    from tunecli.model.trial import Status

    lines = []
    failed_trials = list(result.state.trials_by_status[Status.ERROR].values())
    if failed_trials:
        count = f"{len(failed_trials)} of {len(result.state.trials)}"
        lines.append(f"Trials did not complete: {count} failed. See error.txt in {result.path}")
    for trial in failed_trials[:_MAX_LISTED_FAILURES]:
        lines.append(f"  trial {trial.id}: {trial.reason}")
    for criterion in get_missed_criteria(result):
        lines.append(f"Missed pass_criteria: {criterion}")
    return lines
