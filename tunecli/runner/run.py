"""One experiment within a runner: its request, engine, writer and observers."""

import errno
import logging
import os
import time
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from tunecli.engine.engine import Engine
from tunecli.engine.history import History
from tunecli.engine.resources import ResourceAllocator
from tunecli.executors.base import Executor
from tunecli.model import events
from tunecli.model.errors import TuneError
from tunecli.model.plan import Plan
from tunecli.model.state import ExperimentState
from tunecli.model.trial import Point, Trial
from tunecli.runner import preflight, provenance, rl_backends, smoke, source_versions
from tunecli.runner.background import BackgroundSearcher
from tunecli.runner.callbacks.mlflow_status import MLflowStatusObserver
from tunecli.runner.components import build_components
from tunecli.runner.environment_checks import restrict_to_selected_gpus
from tunecli.runner.naming import TrialNamer
from tunecli.runner.observer import Observer
from tunecli.runner.user_code import load_stop_functions
from tunecli.runner.warm_start import apply_warm_start
from tunecli.schedulers.base import Scheduler
from tunecli.searchers.base import Searcher
from tunecli.searchers.random_search import FixedPoints
from tunecli.spec.experiment import Experiment
from tunecli.store import journal, paths
from tunecli.store.manifest import Manifest, read_manifest, write_manifest
from tunecli.store.writer import ExperimentWriter

logger = logging.getLogger(__name__)

#: After an update of one of these keys, the trainables review the spec again.
_TRAINABLE_KEYS = frozenset(
    {"run", "command", "config", "variants", "resources_per_trial", "export_formats"}
    | {"checkpoint_freq", "checkpoint_at_end"}
)


class RunRequest(Struct, frozen=True):
    """An experiment to start or, with `writer` and `manifest`, to resume."""

    experiment: Experiment
    #: Overrides the spec's `local_dir`.
    local_dir: str | None = None
    smoke: bool = False
    #: The import path for trials, from a program that calls the Python API.
    python_path: Sequence[str] = ()
    writer: ExperimentWriter | None = None
    manifest: Manifest | None = None
    #: Keys that differ from the manifest's spec.
    changed_keys: Sequence[str] = ()
    retry_errored: bool = False


class RunResult(Struct, frozen=True):
    """The state of an experiment when its runner returns."""

    experiment: Experiment
    plan: Plan
    #: The experiment directory.
    path: str
    state: ExperimentState
    smoke: bool = False


class Run:
    """Connects one experiment's engine to its writer and the executor. It is a `RunContext`.

    The constructor loads and checks the user's code, and writes nothing. `open` starts writing.

    Args:
        request: The experiment to start or resume.
        executor: Runs the trials. It is shared with the runner's other runs.
        allocator: Allocates the executor's resources. It is also shared.
        grace_period_s: How long an interrupted trial gets to checkpoint.
        fail_fast: Whether a trial's final failure stops the run, whatever the spec sets.
    """

    #: Set by `open`.
    writer: ExperimentWriter

    def __init__(
        self,
        request: RunRequest,
        executor: Executor,
        allocator: ResourceAllocator,
        grace_period_s: float,
        fail_fast: bool,
    ) -> None:
        self._request = request
        self._executor = executor
        self._fail_fast = fail_fast
        self.experiment = request.experiment
        if request.smoke:
            self.experiment = smoke.reduce_for_smoke_test(request.experiment)
        self._rl_backends = rl_backends.get_recorded_backends(self.experiment, request.manifest)
        self.plan = self._build_plan(self.experiment, self._get_default_seed())
        points = self.experiment.space.get_smoke_points(self.plan.seed)
        allocator = restrict_to_selected_gpus(self.experiment, executor, allocator)
        self._allocator = allocator
        checked = preflight.run_preflight(
            self.experiment, self.plan, points, executor, allocator, request.python_path
        )
        self._rl_backends = rl_backends.collect_backends(self.experiment, checked.get_capabilities)
        self.plan = rl_backends.apply_backends(self.plan, self._rl_backends)
        # A smoke test must show that a new process can restore the checkpoint.
        self.job = replace(checked.job, keeps_paused_processes=not request.smoke)
        self._has_optuna_objective = checked.has_optuna_objective
        self._can_pause = checked.can_pause
        self._source_digests = checked.source_digests
        self._notes = self.experiment.notes + checked.notes + self._describe_ignored_sync_keys()

        self._background_searcher: BackgroundSearcher | None = None
        searcher, scheduler = self._build_components(points, checked.can_pause)
        history = History(self.plan, searcher, scheduler)
        self.state = history.state
        namer = TrialNamer(self.experiment, self.plan, self.state.trials)
        if points:
            check_namer(namer, points[0], scheduler)
        self.engine = Engine(history, allocator, checked.get_capabilities, namer, grace_period_s)
        #: The observers of this run alone, as opposed to those of the runner.
        self.observers = self._build_observers()

    @property
    def is_resumed(self) -> bool:
        """Whether the experiment directory existed before this runner started."""
        return self._request.writer is not None

    @property
    def has_writer(self) -> bool:
        """Whether `open` has set `writer`."""
        return hasattr(self, "writer")

    def add_note(self, text: str) -> None:
        """Queue the note `text` for the user, and wake the runner. Safe on any thread."""
        self._notes.append(text)
        self._executor.wake_up()

    def pop_notes(self) -> Iterator[str]:
        """Remove and yield the queued notes of the run, its engine and its writer.

        This is how every note about a run reaches the runner. Call it on the runner's thread.
        """
        writer_notes = self.writer.notes if self.has_writer else []
        for notes in (self._notes, self.engine.notes, writer_notes):
            while notes:  # Popped individually, since other threads may be appending.
                yield notes.pop(0)

    def open(self) -> None:
        """Create or recover the experiment directory, store the source and start the engine."""
        request = self._request
        history = self.engine.history
        self.writer = request.writer or self._create_writer()
        directory = self.writer.path
        source = self._executor.get_source(self.job)
        snapshot = source_versions.store_source(directory, self.job, source.files)
        self.engine.code_version = snapshot.code_version
        self._notes += source.notes
        manifest = provenance.build_manifest(
            self.experiment,
            self.plan,
            self.writer,
            self._source_digests,
            snapshot,
            request.python_path,
            request.smoke,
            request.manifest,
        )
        self.writer.recover_state(history.apply_event, self.state.trials)
        logger.debug("opened %s with %d recorded trials", directory, len(self.state.trials))
        if request.changed_keys:
            history.record_event(events.Amended(time.time(), manifest.spec))
            self.commit_events()
            self.add_note(f"extending the run: {', '.join(request.changed_keys)} changed")
        if request.manifest:
            self._notes += source_versions.describe_source_changes(
                directory, request.manifest, snapshot
            )
        write_manifest(directory, replace(manifest, rl_backends=self._rl_backends))
        self._executor.open_job(self.job, directory, self.writer.trials_lock)
        self.engine.open(time.time(), request.retry_errored)

    def commit_events(self) -> list[events.Event]:
        """Journal the engine's new events, and only then send its commands. Return the events."""
        history = self.engine.history
        batch = history.unjournaled_events
        history.unjournaled_events = []
        if batch:
            self.writer.record_events(batch)
        for event in batch:
            if isinstance(event, events.Finished | events.Failed):
                self._executor.release_paused_trials(self.job, event.trial)
            elif isinstance(event, events.Amended | events.Closed):
                self._executor.release_paused_trials(self.job)
        for command in self.engine.commands:
            self._executor.send_command(self.job, command)
        self.engine.commands.clear()
        return batch

    def update_experiment(self, experiment: Experiment, changed_keys: Sequence[str]) -> None:
        """Continue with `experiment`, which extends the current one in `changed_keys`.

        As on a resume, a new searcher and scheduler replay the journal, so call `commit_events`
        first. Raises TuneError, and changes nothing, if `experiment` cannot run.
        """
        if self._request.smoke:
            raise TuneError("a smoke test cannot be updated")
        plan = self._build_plan(experiment, self.plan.seed)
        if _TRAINABLE_KEYS.intersection(changed_keys):
            self._check_updated_trainables(experiment, plan)
        searcher, scheduler = build_components(
            experiment, plan, self._can_pause, self._has_optuna_objective
        )
        self._notes += apply_warm_start(experiment, plan, searcher, self.writer.path)
        history = History(plan, searcher, scheduler)
        namer = TrialNamer(experiment, plan, history.state.trials)
        for point in experiment.space.get_smoke_points(plan.seed)[:1]:
            check_namer(namer, point, scheduler)
        self._replay_history(history, changed_keys)
        pickle_store = self.writer.pickle_store
        spec = provenance.pack_spec(experiment, plan, pickle_store)

        if self._background_searcher:
            self._background_searcher.close()
            self._background_searcher = BackgroundSearcher(searcher, self._executor.wake_up)
            history.searcher = self._background_searcher
        self.experiment = experiment
        self.plan = plan
        self.state = history.state
        self.writer.replace_trials(history.state.trials)
        manifest = read_manifest(self.writer.path)
        pickle_store.record_successors(manifest.spec, spec)
        write_manifest(
            self.writer.path,
            replace(manifest, spec=spec, repeats=plan.repeats, task_keys=plan.task_keys),
        )
        now = time.time()
        history.record_event(events.Amended(now, spec, history.count_planned_trials()))
        self.engine.replace_history(history, namer, now)

    def get_result(self) -> RunResult:
        """Return the current state of the run, which must have been opened."""
        return RunResult(
            self.experiment, self.plan, self.writer.path, self.state, self._request.smoke
        )

    def close(self) -> None:
        """Stop the searcher's thread and close the writer. Safe without `open`."""
        if self._background_searcher:
            self._background_searcher.close()
        if self.has_writer:
            self.writer.close()

    def _get_default_seed(self) -> int:
        manifest = self._request.manifest
        return manifest.seed if manifest else int.from_bytes(os.urandom(4))

    def _build_plan(self, experiment: Experiment, default_seed: int) -> Plan:
        plan = experiment.build_plan(experiment.spec.get("seed", default_seed))
        plan = rl_backends.apply_backends(plan, self._rl_backends)
        plan = load_stop_functions(experiment, plan)
        return replace(plan, fail_fast=plan.fail_fast or self._fail_fast)

    def _check_updated_trainables(self, experiment: Experiment, plan: Plan) -> None:
        points = experiment.space.get_smoke_points(plan.seed)
        checked = preflight.run_preflight(
            experiment, plan, points, self._executor, self._allocator, self._request.python_path
        )
        self._notes += checked.notes
        self._can_pause &= checked.can_pause

    def _replay_history(self, history: History, changed_keys: Sequence[str]) -> None:
        """Apply the journal to the new `history`, in which `changed_keys` have other values."""
        if "stop" not in changed_keys:  # A Stopper has state, and must see each result only once.
            history.stop_rule_evaluator.is_observing = False
        load_object = self.writer.pickle_store.load_object
        journal.replay_journal(self.writer.path, history.apply_event, load_object=load_object)
        if "stop" not in changed_keys:
            history.stop_rule_evaluator = self.engine.history.stop_rule_evaluator

    def _describe_ignored_sync_keys(self) -> list[str]:
        spec = self.experiment.spec
        if spec.get("upload_dir"):
            return []
        notes = []
        if "sync_on_checkpoint" in spec:
            notes.append("sync_on_checkpoint has no effect without upload_dir")
        if "sync_to_driver" in spec and not self._executor.is_elastic:
            notes.append("sync_to_driver has no effect without upload_dir or a cluster")
        return notes

    def _build_components(
        self, smoke_points: list[Point], can_pause: bool
    ) -> tuple[Searcher, Scheduler]:
        searcher, scheduler = build_components(
            self.experiment, self.plan, can_pause, self._has_optuna_objective
        )
        resumed_directory = self._request.writer.path if self._request.writer else None
        self._notes += apply_warm_start(self.experiment, self.plan, searcher, resumed_directory)
        if self._request.smoke:
            return FixedPoints(smoke_points), smoke.SmokeScheduler(scheduler, can_pause)
        self._notes += searcher.get_ignored_option_warnings()
        self._notes += scheduler.get_ignored_option_warnings()
        if searcher.is_adaptive:
            self._background_searcher = BackgroundSearcher(searcher, self._executor.wake_up)
            return self._background_searcher, scheduler
        return searcher, scheduler

    def _build_observers(self) -> list[Observer]:
        observers: list[Observer] = []
        # Observers finish in reverse order, so the files that callbacks write last are uploaded.
        if self.experiment.spec.get("upload_dir"):
            from tunecli.runner.upload_observer import UploadObserver

            observers.append(UploadObserver(self))
        observers.append(MLflowStatusObserver(self))
        if self.experiment.spec.get("callbacks"):
            from tunecli.runner.callbacks.observer import CallbackObserver

            observers.append(CallbackObserver(self))
        return observers

    def _create_writer(self) -> ExperimentWriter:
        experiment = self.experiment
        local_dir = resolve_local_dir(experiment, self._request.local_dir)
        try:
            path = paths.create_experiment_directory(
                local_dir, experiment.name, experiment.has_dated_directory
            )
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise TuneError(f"results cannot be written to {local_dir}: {error.strerror}") from None
        return ExperimentWriter(path)


def check_namer(namer: TrialNamer, point: Point, scheduler: Scheduler) -> None:
    """Name a sample trial, so that a broken name creator is reported as an error in the spec."""
    config = scheduler.initial_config(point.config, 0)
    namer(Trial(index=0, point=point, repeat=0, seed=0, name="", directory_name="", config=config))


def resolve_local_dir(experiment: Experiment, override: str | None) -> str:
    """Return the results directory: `override`, else that of `experiment`, else the default."""
    local_dir = override or experiment.spec.get("local_dir") or paths.get_default_local_dir()
    return os.path.expanduser(local_dir)
