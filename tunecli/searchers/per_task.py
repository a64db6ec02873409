"""Runs one searcher for each task, for searchers that model all grid combinations together."""

from collections.abc import Sequence
from copy import deepcopy

from msgspec.structs import replace

from tunecli.model import events
from tunecli.model.plan import Plan
from tunecli.model.tasks import get_task_id
from tunecli.model.trial import Point
from tunecli.schedulers.base import Scheduler
from tunecli.searchers.base import NoPoint, Revisit, Searcher, Suggestion
from tunecli.searchers.limiter import ConcurrencyLimiter
from tunecli.searchers.warm_start import EarlierRun
from tunecli.spec.search_space import SearchSpace

_ATTEMPT_END_EVENTS = (events.Paused, events.Finished, events.Failed, events.Requeued)


class _TaskSearch:
    """One task's searcher, with the part of the budgets in `plan` that it has used."""

    def __init__(self, searcher: Searcher, plan: Plan) -> None:
        self.searcher = searcher
        self._plan = plan
        #: The experiment's index of each trial. The searcher numbers its trials from 0.
        self.trial_indices: list[int] = []
        self.running_trials: set[int] = set()
        self.result_count = 0
        #: The task's part of the elapsed time, which is the clock that its searcher sees.
        self.charged_s = 0.0

    def get_used_fraction(self) -> float:
        """Return the greatest used fraction of the task's budgets, or 0 if it has none."""
        fractions = [0.0]
        if self._plan.iteration_budget:
            fractions.append(self.result_count / self._plan.iteration_budget)
        if self._plan.time_budget_s:
            fractions.append(self.charged_s / self._plan.time_budget_s)
        return max(fractions)

    def get_priority(self) -> tuple[int, float, int]:
        """Return a sort key that is lowest for the task that should get the next free worker."""
        return len(self.running_trials), self.get_used_fraction(), self.result_count


class PerTaskSearcher(Searcher):
    """Searches each task with a copy of `prototype`, and an equal part of each budget."""

    def __init__(self, prototype: Searcher) -> None:
        self._prototype = prototype

    def begin(self, space: SearchSpace, plan: Plan) -> None:
        self._task_keys = plan.task_keys
        spaces = space.split_by_task()
        if plan.iteration_budget is not None:
            plan = replace(plan, iteration_budget=max(1, plan.iteration_budget // len(spaces)))
        if plan.time_budget_s is not None:
            plan = replace(plan, time_budget_s=plan.time_budget_s / len(spaces))
        self._tasks: dict[str, _TaskSearch] = {}
        for task_id, task_space in spaces.items():
            searcher = deepcopy(self._prototype)
            searcher.begin(task_space, plan)
            self._tasks[task_id] = _TaskSearch(searcher, plan)
        #: By trial index: the trial's task, and its index within that task.
        self._trial_locations: dict[int, tuple[_TaskSearch, int]] = {}
        self._latest_time = 0.0

    def get_task_searcher(self, point: Point) -> Searcher | None:
        """Return the searcher for the task of `point`, or None if the space has no such task."""
        task = self._tasks.get(get_task_id(point.config, self._task_keys))
        return task.searcher if task else None

    def learn_from(self, runs: Sequence[EarlierRun]) -> None:
        for task in self._tasks.values():
            task.searcher.learn_from(runs)

    def planned(self) -> int | None:
        total = 0
        for task in self._tasks.values():
            point_count = task.searcher.planned()
            if point_count is None:
                return None
            total += point_count
        return total

    def scheduler(self, can_pause: bool) -> Scheduler | None:
        # Every searcher must learn `can_pause`. The scheduler reads only the memos of the points
        # and decisions, so any one of them serves all tasks.
        schedulers = [task.searcher.scheduler(can_pause) for task in self._tasks.values()]
        return schedulers[0]

    def get_ignored_option_warnings(self) -> list[str]:
        warnings = []
        for task in self._tasks.values():
            warnings += task.searcher.get_ignored_option_warnings()
        return list(dict.fromkeys(warnings))

    def on_opened(self, event: events.Opened) -> None:
        self._latest_time = event.time
        for task in self._tasks.values():
            task.running_trials.clear()
            task.searcher.on_opened(replace(event, time=task.charged_s))

    def observe(self, event: events.TrialEvent) -> None:
        self._charge_time(event.time)
        if isinstance(event, events.Created):
            new_task = self._tasks.get(get_task_id(event.point.config, self._task_keys))
            if new_task is not None:
                self._trial_locations[event.trial] = (new_task, len(new_task.trial_indices))
                new_task.trial_indices.append(event.trial)
        if event.trial not in self._trial_locations:  # Its config is outside the search space.
            return
        task, local_index = self._trial_locations[event.trial]
        if isinstance(event, events.Started):
            task.running_trials.add(event.trial)
        elif isinstance(event, events.Reported):
            task.result_count += 1
        elif isinstance(event, _ATTEMPT_END_EVENTS):
            task.running_trials.discard(event.trial)
        task.searcher.observe(replace(event, trial=local_index, time=task.charged_s))

    def suggest(self) -> Suggestion:
        tasks = sorted(self._tasks.values(), key=_TaskSearch.get_priority)
        is_budget_needed = any(
            task.running_trials and task.get_used_fraction() < 1 for task in tasks
        )
        no_point = NoPoint.EXHAUSTED
        for task in tasks:
            if is_budget_needed and task.get_used_fraction() >= 1:
                no_point = NoPoint.WAIT  # More trials would use another task's budget.
                continue
            suggestion = task.searcher.suggest()
            if isinstance(suggestion, Revisit):
                return replace(suggestion, trial=task.trial_indices[suggestion.trial])
            if not isinstance(suggestion, NoPoint):
                return suggestion
            if suggestion is not NoPoint.EXHAUSTED:
                no_point = suggestion
        return no_point

    def _charge_time(self, now: float) -> None:
        """Divide the time up to `now` among the tasks, in proportion to their running trials."""
        interval_s = max(0.0, now - self._latest_time)
        self._latest_time = max(now, self._latest_time)
        running_count = sum(len(task.running_trials) for task in self._tasks.values())
        for task in self._tasks.values():
            if running_count:
                task.charged_s += interval_s * len(task.running_trials) / running_count
            else:
                task.charged_s += interval_s / len(self._tasks)


def separate_tasks(searcher: Searcher) -> Searcher:
    """Return `searcher`, before `begin`, wrapped if it would compare scores of different tasks."""
    if isinstance(searcher, ConcurrencyLimiter):
        searcher.searcher = separate_tasks(searcher.searcher)
    elif searcher.pools_grid_combinations:
        return PerTaskSearcher(searcher)
    return searcher
