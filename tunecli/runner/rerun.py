"""Runs one recorded trial again, in the foreground, without writing to its experiment."""

import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tunecli.analysis.schedules import read_schedules
from tunecli.engine.engine import Engine
from tunecli.engine.history import History
from tunecli.engine.resources import ResourceAllocator
from tunecli.engine.stop_rules import StopRuleEvaluator
from tunecli.executors.base import Executor, NodesChanged
from tunecli.executors.local import LocalExecutor
from tunecli.executors.machine import Machine
from tunecli.model import events, file_names
from tunecli.model.commands import Note
from tunecli.model.decisions import Action, Decision
from tunecli.model.errors import RunnerError, TuneError
from tunecli.model.plan import Plan, Script
from tunecli.model.serialization import unpack_value
from tunecli.model.stopping import StopRules, Threshold
from tunecli.model.trial import Cause, Point, Status, Trial
from tunecli.model.trial_lookup import find_trial
from tunecli.runner import components, preflight, provenance
from tunecli.runner.jobs import build_job
from tunecli.runner.replacements import find_foreign_objects
from tunecli.runner.rerun_environment import build_source_tree, find_edited_files, serve_terminal
from tunecli.runner.user_code import load_stop_functions
from tunecli.schedulers.base import EVERY_RESULT, Population, Scheduler
from tunecli.schedulers.replay import ScheduleReplay
from tunecli.searchers.random_search import FixedPoints
from tunecli.spec.experiment import Experiment
from tunecli.spec.pinning import pin_to_point
from tunecli.store.manifest import Manifest
from tunecli.store.pickles import PickleStore
from tunecli.store.reader import read_snapshot
from tunecli.store.source_snapshot import SourceStore
from tunecli.store.trial_files import TrialFiles
from tunecli.worker.debugging import POST_MORTEM_VARIABLE, TERMINAL_VARIABLE
from tunecli.worker.protocol import Job
from tunecli.worker.scripts.command_line import get_constant_prefix
from tunecli.worker.scripts.program import CommandResolver

#: These would write outside the temporary directory, repeat the trial, or interrupt a debugger.
_DROPPED_KEYS = (
    *("callbacks", "upload_dir", "sync_to_driver", "sync_on_checkpoint", "local_dir"),
    *("repeats", "max_failures", "reuse_actors", "keep_checkpoints_of_best", "trial_timeout_s"),
)
_FINISH_TIMEOUT_S = 1e9
_MAX_WAIT_S = 60.0


class RerunOptions(Struct, frozen=True, kw_only=True):
    """Specifies how `rerun_trial` runs a trial and reports its progress."""

    #: Whether an exception starts the debugger.
    post_mortem: bool = False
    #: Whether to run the files on disk instead of the stored source.
    uses_current_code: bool = False
    #: Becomes the trial's standard output.
    output_descriptor: int = 1
    on_note: Callable[[str], None]
    #: Receives each result of a function or class. A script prints its own.
    on_result: Callable[[dict[str, Any]], None]


class RerunResult(Struct, frozen=True):
    """Holds the recorded trial, and the same trial as it ended in the rerun."""

    original: Trial
    rerun: Trial


class _RerunScheduler(ScheduleReplay):
    """Replays `schedule`, and stops the trial with `decision` at `length`, if there is one."""

    def __init__(
        self, schedule: Sequence[Mapping[str, Any]], length: Threshold | None, decision: Decision
    ) -> None:
        super().__init__(schedule)
        self._length = length
        self._decision = decision

    def milestone(self, trial: Trial) -> Threshold:
        return EVERY_RESULT  # A result is then shown before the trial's next output.

    def decide(self, trial: Trial, population: Population) -> Decision:
        if self._length and self._length.is_met(trial.last_result):
            return self._decision
        return super().decide(trial, population)


class _IgnoredStopRules(StopRuleEvaluator):
    """A rule may depend on the time or on other trials, and may have been changed since."""

    def observe_result(self, trial: Trial, rules: StopRules) -> None:
        pass

    def get_stop_reason(self, trial: Trial, rules: StopRules) -> None:
        return None


def rerun_trial(directory: str, identifier: str, options: RerunOptions) -> RerunResult:
    """Run the trial `identifier` of the experiment in `directory` again, from its first iteration.

    It has its recorded id, config, seed and length. Raises TuneError if it cannot be started.
    """
    directory = os.path.abspath(directory)
    snapshot = read_snapshot(directory, "none")
    manifest = snapshot.manifest
    trial = find_trial(snapshot.state.trials, identifier, directory)
    with ExitStack() as stack:
        temporary_directory = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="tunecli_rerun_", ignore_cleanup_errors=True)
        )
        spec_directory = provenance.locate_spec_directory(manifest, directory)
        stored_files = {}
        if not options.uses_current_code:
            stored_files = _read_edited_source(directory, manifest, trial, spec_directory, options)
        if len(trial.code_versions) > 1:
            options.on_note(f"the trial ran {len(trial.code_versions)} versions of the source")
        if stored_files:
            root = os.path.join(temporary_directory, "source")
            spec_directory = build_source_tree(stored_files, spec_directory, root)
        python_path = provenance.relocate_python_path(manifest, spec_directory)
        stack.callback(sys.path.__setitem__, slice(None), sys.path.copy())
        sys.path += [entry for entry in python_path if entry not in sys.path]

        pickle_store = PickleStore(directory)
        spec = unpack_value(manifest.spec, pickle_store.load_object)
        for foreign in find_foreign_objects(spec).values():
            raise TuneError(
                f"rerun needs Python {foreign.python_version}, which pickled {foreign!r}"
            )
        recorded = provenance.restore_experiment(
            manifest, spec, directory, pickle_store, spec_directory
        )
        original = read_snapshot(directory, load_objects=True).state.trials[trial.index]
        point, scheduler, has_recorded_length = _plan_length(directory, recorded, original, options)

        socket_path = os.path.join(temporary_directory, "terminal")
        experiment = _build_experiment(recorded, point, socket_path, options)
        plan = experiment.build_plan(manifest.seed)
        if not has_recorded_length:
            plan = load_stop_functions(experiment, plan)
        _check_debugger_support(experiment, plan, options)
        point = replace(point, overrides={})  # They are in the spec of `experiment`.
        history = _build_history(plan, scheduler, original, point)
        if has_recorded_length:
            history.stop_rule_evaluator = _IgnoredStopRules()
        stack.enter_context(serve_terminal(socket_path, options.output_descriptor))
        results_directory = os.path.join(temporary_directory, "results")
        _run_trial(experiment, history, results_directory, stored_files, python_path, options)
        return RerunResult(original, history.state.trials[-1])


def _read_edited_source(
    directory: str, manifest: Manifest, trial: Trial, spec_directory: str, options: RerunOptions
) -> dict[str, bytes]:
    """Return the stored files of `trial` by absolute path, or none if all are unchanged."""
    code_version = manifest.code_version
    if trial.attempt:
        code_version = next(reversed(trial.code_versions), None)
    store = SourceStore(directory)
    snapshot = store.read_snapshot(code_version or "")
    if snapshot is None:
        # Before source was stored, the manifest had only the digests of the imported files.
        if not manifest.code_version and not find_edited_files(manifest.sources, spec_directory):
            return {}
        raise TuneError(
            f"{directory} has no stored source for this trial. "
            "To run the files on disk instead, add --current-code"
        )
    edited_paths = find_edited_files(snapshot.digests, spec_directory)
    for path in set(edited_paths).intersection(snapshot.omitted_files):
        options.on_note(f"{path} has changed, and was not stored because it may hold a secret")
    if not edited_paths:
        return {}
    options.on_note(
        f"running the stored source {snapshot.code_version}. To run your edits, add --current-code"
    )
    return {
        os.path.normpath(os.path.join(spec_directory, path)): content
        for path, content in store.read_files(snapshot).items()
    }


def _plan_length(
    directory: str, experiment: Experiment, trial: Trial, options: RerunOptions
) -> tuple[Point, Scheduler, bool]:
    """Return the first point and the scheduler of the rerun, and whether its length is recorded."""
    point = trial.point
    iteration_count = trial.iteration
    schedule = []
    if trial.config is not point.config:
        options.on_note(
            "the trial continued from other trials' checkpoints. Their configs are replayed with "
            "this trial's seed, so results that depend on the seed will differ"
        )
        phases = read_schedules(directory, PickleStore(directory).load_object)[trial.index]
        point = replace(point, config=phases[0].config)
        iteration_count = 0
        for phase in phases:
            if iteration_count:
                schedule.append({"after_iteration": iteration_count, "config": phase.config})
            iteration_count += phase.last - phase.first + 1
    if trial.status is Status.TERMINATED and trial.cause is not Cause.DONE and iteration_count:
        length = Threshold("training_iteration", iteration_count)
        decision = Decision(Action.STOP, trial.reason, complete=trial.reached_full_length)
        return point, _RerunScheduler(schedule, length, decision), True
    plan = replace(experiment.build_plan(0), repeats=1)
    full_length = components.build_preview_scheduler(experiment, plan).get_full_length(trial)
    decision = Decision(Action.STOP, "max_t", complete=True)
    return point, _RerunScheduler(schedule, full_length, decision), False


def _build_experiment(
    recorded: Experiment, point: Point, socket_path: str, options: RerunOptions
) -> Experiment:
    pinned = pin_to_point(recorded, point)
    spec = {key: value for key, value in pinned.spec.items() if key not in _DROPPED_KEYS}
    env_vars = {**spec.get("env_vars", {}), TERMINAL_VARIABLE: socket_path}
    if options.post_mortem:
        env_vars[POST_MORTEM_VARIABLE] = "1"
    spec |= {"name": recorded.name, "env_vars": env_vars, "finish_timeout_s": _FINISH_TIMEOUT_S}
    return pinned.with_spec(spec)


def _check_debugger_support(experiment: Experiment, plan: Plan, options: RerunOptions) -> None:
    run = plan.get_settings({}).run
    if not options.post_mortem or not isinstance(run, Script):
        return
    words = get_constant_prefix(run.words, experiment.base_dir)
    if not CommandResolver(build_job(experiment)).resolve_python_entry(words):
        options.on_note("--pdb needs a command that starts with tunecli's python. Use breakpoint()")


def _build_history(plan: Plan, scheduler: Scheduler, trial: Trial, point: Point) -> History:
    """Return a history whose last trial is pending, and has the identity of `trial`."""
    history = History(plan, FixedPoints([]), scheduler)
    now = time.time()
    for index in range(trial.index):  # Placeholders, so that the trial keeps its id.
        history.apply_event(events.Created(index, now, Point(str(index), {}), 0, "", "unused"))
        history.apply_event(events.Finished(index, now, Cause.DONE, ""))
    history.apply_event(
        events.Created(
            trial.index, now, point, trial.seed, trial.name, trial.directory_name, trial.repeat
        )
    )
    return history


def _run_trial(
    experiment: Experiment,
    history: History,
    directory: str,
    stored_files: Mapping[str, bytes],
    python_path: Sequence[str],
    options: RerunOptions,
) -> None:
    """Run the last trial of `history` in the new `directory`, until it has ended."""
    trial = history.state.trials[-1]
    resources = history.get_settings(trial).resources
    custom_resources = {name: resources[name] for name in resources.keys() - {"cpu", "gpu"}}
    machine = Machine(custom=custom_resources, jobs=math.ceil(resources.get("cpu", 1)))
    os.mkdir(directory)
    TrialFiles(os.path.join(directory, trial.directory_name)).create_directory(trial.config)
    with (
        open(os.path.join(directory, file_names.JOURNAL), "wb") as lock_file,
        closing(LocalExecutor(machine)) as executor,
    ):
        allocator = ResourceAllocator(executor.get_nodes())
        # For an import by absolute path, such as that of an editable installation.
        executor.get_source(build_job(experiment)).files.update(stored_files)
        checked = preflight.run_preflight(
            experiment, history.plan, [trial.point], executor, allocator, python_path
        )
        executor.open_job(checked.job, directory, lock_file.fileno())
        engine = Engine(history, allocator, checked.get_capabilities, lambda _: ("", ""))
        while not trial.ended:
            _advance_engine(engine, executor, checked.job, options)


def _advance_engine(engine: Engine, executor: Executor, job: Job, options: RerunOptions) -> None:
    """Send the commands of `engine`, and handle the next messages of `executor`."""
    now = time.time()
    engine.check_deadlines(now)
    engine.start_next_trial(now)
    if engine.interrupt_reason:
        raise RunnerError(f"the rerun cannot continue: {engine.interrupt_reason}")
    for command in engine.commands:
        executor.send_command(job, command)
    engine.commands.clear()
    engine.history.unjournaled_events.clear()
    if not engine.attempts:
        return
    prints_results = isinstance(engine.history.plan.get_settings({}).run, Script)
    timeout_s = max(0, min(engine.get_next_deadline(now) - now, _MAX_WAIT_S))
    for _, message in executor.wait_for_messages(timeout_s):
        if isinstance(message, Note):
            options.on_note(message.text)
        elif not isinstance(message, NodesChanged):
            if isinstance(message, events.Reported) and not prints_results:
                options.on_result(message.result)
            engine.handle_message(message, time.time())
