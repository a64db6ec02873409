"""Creating trials: their seeds, their names, and the repeats of each point."""

from collections import deque
from collections.abc import Callable

from tunecli.engine.history import History
from tunecli.model import events
from tunecli.model.plan import Resources
from tunecli.model.seeds import derive
from tunecli.model.trial import Point, Trial

#: Returns the name and the directory name for a trial that has neither yet.
TrialNamer = Callable[[Trial], tuple[str, str]]

_TRIAL_SEED_RANGE = 2**31


class TrialFactory:
    """Creates the trials that follow those already in `history`, and names them with `namer`."""

    def __init__(self, history: History, namer: TrialNamer) -> None:
        self._history = history
        self._state = history.state
        self._plan = history.plan
        self._namer = namer
        #: The trials of each point for which some repeats are still to be created.
        self._incomplete_points: deque[list[Trial]] = deque()
        for repeats in self._state.trials_by_point.values():
            if len(repeats) < self._plan.repeats:
                self._incomplete_points.append(repeats)
        #: What the next trial probably needs. A trial is created only when this much is free, so
        #: that the searcher can use as many results as possible.
        self.expected_resources: Resources = {}
        if self._state.trials:
            self._update_expected_resources(self._state.trials[-1])

    def get_incomplete_point(self) -> Point | None:
        """Return the oldest point that lacks some of its repeats, if there is one."""
        if not self._incomplete_points:
            return None
        return self._incomplete_points[0][0].point

    def create_trial(self, point: Point, now: float) -> None:
        """Record the creation at `now` of the next repeat of `point`."""
        index = len(self._state.trials)
        repeat = len(self._state.trials_by_point.get(point.key, ()))
        seed = derive(self._plan.seed, "trial", point.key, repeat) % _TRIAL_SEED_RANGE
        while seed in self._history.used_seeds:
            seed = (seed + 1) % _TRIAL_SEED_RANGE
        unnamed_trial = Trial(
            index=index,
            point=point,
            repeat=repeat,
            seed=seed,
            name="",
            directory_name="",
            config=point.config,
        )
        name, directory_name = self._namer(unnamed_trial)
        created = events.Created(index, now, point, seed, name, directory_name, repeat)
        self._history.record_event(created)
        if repeat == 0 and self._plan.repeats > 1:
            self._incomplete_points.append(self._state.trials_by_point[point.key])
        elif repeat and repeat + 1 == self._plan.repeats:
            self._incomplete_points.popleft()
        self._update_expected_resources(self._state.trials[index])

    def _update_expected_resources(self, latest_trial: Trial) -> None:
        if "resources_per_trial" in latest_trial.point.overrides:
            self.expected_resources = {}
        else:
            self.expected_resources = self._history.get_settings(latest_trial).resources
