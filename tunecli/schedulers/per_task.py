"""Applies a scheduler within each task, so that trials of different tasks are never compared."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from tunecli.model.decisions import Decision
from tunecli.model.errors import TuneError
from tunecli.model.events import TrialEvent
from tunecli.model.plan import Plan
from tunecli.model.stopping import Threshold
from tunecli.model.tasks import format_task_label, get_task_values, is_task_key
from tunecli.model.trial import Status, Trial
from tunecli.schedulers.base import Population, Scheduler


class _Task:
    """One task's scheduler, and its trials by status and index."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.trials_by_status: dict[Status, dict[int, Trial]] = {
            status: {} for status in (Status.RUNNING, Status.PAUSED, Status.PENDING)
        }

    def update_status(self, trial: Trial) -> bool:
        """List `trial` under its current status. Return whether it was added to that list."""
        is_added = False
        for status, trials in self.trials_by_status.items():
            if status is not trial.status:
                trials.pop(trial.index, None)
            elif trial.index not in trials:
                trials[trial.index] = trial
                is_added = True
        return is_added

    def restrict_population(self, population: Population) -> Population:
        """Return `population` with only this task's running, paused and pending trials."""
        return Population(
            population.trials,
            self.trials_by_status[Status.RUNNING],
            self.trials_by_status[Status.PAUSED],
            self.trials_by_status[Status.PENDING],
            population.can_add_trials,
        )


class PerTaskScheduler(Scheduler):
    """Gives each task a scheduler that observes and decides on only that task's trials.

    Args:
        prototype: A scheduler on which `begin` has been called. It observes no trial, and answers
            the calls that do not depend on results.
        build_scheduler: Returns a new scheduler with the options of `prototype`.
    """

    def __init__(self, prototype: Scheduler, build_scheduler: Callable[[], Scheduler]) -> None:
        self._prototype = prototype
        self._build_scheduler = build_scheduler
        self.needs_checkpoints = prototype.needs_checkpoints
        self.stops_early = prototype.stops_early
        self.result_keys = prototype.result_keys
        self.config_keys = prototype.config_keys

    def begin(self, plan: Plan) -> None:
        for key in self.config_keys:
            if is_task_key(key, plan.task_keys):
                raise TuneError(
                    f"the scheduler changes {key!r}, which defines the tasks. "
                    "To tune it as a hyperparameter, set tasks: []"
                )
        self._plan = plan
        #: By `Trial.task`.
        self._tasks: dict[str, _Task] = {}
        #: By trial index, a number that increases with the time of the trial's latest pause.
        self._pause_numbers: dict[int, int] = {}
        self._pause_counter = count()

    def initial_config(self, config: dict[Any, Any], trial_index: int) -> dict[Any, Any]:
        return self._prototype.initial_config(config, trial_index)

    def observe(self, event: TrialEvent, trial: Trial) -> None:
        if trial.task not in self._tasks:
            scheduler = self._build_scheduler()
            scheduler.begin(self._plan)
            self._tasks[trial.task] = _Task(scheduler)
        task = self._tasks[trial.task]
        if task.update_status(trial) and trial.status is Status.PAUSED:
            self._pause_numbers[trial.index] = next(self._pause_counter)
        task.scheduler.observe(event, trial)

    def get_full_length(self, trial: Trial) -> Threshold | None:
        return self._prototype.get_full_length(trial)

    def milestone(self, trial: Trial) -> Threshold | None:
        return self._tasks[trial.task].scheduler.milestone(trial)

    def decide(self, trial: Trial, population: Population) -> Decision:
        task = self._tasks[trial.task]
        return task.scheduler.decide(trial, task.restrict_population(population))

    def review(self, population: Population) -> tuple[Trial, Decision] | None:
        tasks = [task for task in self._tasks.values() if task.trials_by_status[Status.PAUSED]]
        # The task whose trial has waited longest is first, so that no task is starved.
        for task in sorted(tasks, key=self._get_first_pause_number):
            choice = task.scheduler.review(task.restrict_population(population))
            if choice is not None:
                return choice
        return None

    def get_ignored_option_warnings(self) -> list[str]:
        return self._prototype.get_ignored_option_warnings()

    def get_final_warnings(self, trials: Sequence[Trial]) -> list[str]:
        trials_by_task: dict[str, list[Trial]] = {}
        for trial in trials:
            trials_by_task.setdefault(trial.task, []).append(trial)
        labels_by_warning: dict[str, list[str]] = {}
        for task_id, task_trials in trials_by_task.items():
            task_values = get_task_values(task_trials[0].point.config, self._plan.task_keys)
            for warning in self._tasks[task_id].scheduler.get_final_warnings(task_trials):
                labels_by_warning.setdefault(warning, []).append(format_task_label(task_values))
        warnings = []
        for warning, labels in labels_by_warning.items():
            subject = "each task" if len(labels) == len(trials_by_task) else "; ".join(labels)
            warnings.append(f"in {subject}: {warning}")
        return warnings

    def _get_first_pause_number(self, task: _Task) -> int:
        return self._pause_numbers[next(iter(task.trials_by_status[Status.PAUSED]))]
