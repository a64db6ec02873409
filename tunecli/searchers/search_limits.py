"""The spec keys `max_trials` and `metric_target`, which apply to any searcher."""

from tunecli.model import events
from tunecli.model.errors import TuneError
from tunecli.model.plan import Plan
from tunecli.model.stopping import Threshold
from tunecli.searchers.base import NoPoint, Searcher, Suggestion
from tunecli.searchers.wrapper import SearcherWrapper
from tunecli.spec.search_space import SearchSpace


class LimitedSearch(SearcherWrapper):
    """Suggests nothing more from `searcher` once a limit is reached. Running trials continue."""

    def __init__(self, searcher: Searcher) -> None:
        self.searcher = searcher
        self.is_adaptive = searcher.is_adaptive
        self._point_keys: set[str] = set()
        self._max_point_count: int | None = None
        self._target: Threshold | None = None
        self._has_reached_target = False

    def begin(self, space: SearchSpace, plan: Plan) -> None:
        if plan.max_trials is not None:
            self._max_point_count = plan.max_trials // plan.repeats
            if not self._max_point_count:
                raise TuneError(f"max_trials {plan.max_trials} is below repeats {plan.repeats}")
        if plan.metric_target is not None:
            objective = plan.objective
            if objective is None:
                raise TuneError("metric_target needs exactly one metric")
            self._target = Threshold(objective.metric, plan.metric_target, objective.mode == "min")
        self.searcher.begin(space, plan)

    def planned(self) -> int | None:
        if self._target:
            return None
        counts = (self.searcher.planned(), self._max_point_count)
        return min((count for count in counts if count is not None), default=None)

    def observe(self, event: events.TrialEvent) -> None:
        self.searcher.observe(event)
        if isinstance(event, events.Created) and not event.point.is_added:
            self._point_keys.add(event.point.key)
        elif isinstance(event, events.Reported) and self._target:
            self._has_reached_target |= self._target.is_met(event.result)

    def suggest(self) -> Suggestion:
        limit = self._max_point_count
        if self._has_reached_target or (limit is not None and len(self._point_keys) >= limit):
            return NoPoint.EXHAUSTED
        return self.searcher.suggest()
