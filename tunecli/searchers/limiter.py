"""Ray's `ConcurrencyLimiter`."""

from tunecli.model import events
from tunecli.model.plan import Plan
from tunecli.plugins import validate_boolean, validate_integer
from tunecli.schedulers.ranking_scheduler import has_ended
from tunecli.searchers.base import NoPoint, Searcher, Suggestion
from tunecli.searchers.wrapper import SearcherWrapper
from tunecli.spec.search_space import SearchSpace


class ConcurrencyLimiter(SearcherWrapper):
    """Limits the number of a searcher's points that train at once.

    Args:
        searcher: The searcher to wrap.
        max_concurrent: The maximum number of points. Paused trials do not count.
        batch: Whether, once `max_concurrent` points have started, all must end before more start.
    """

    def __init__(self, searcher: Searcher, max_concurrent: int, batch: bool = False) -> None:
        self.searcher = searcher
        self.metric = getattr(searcher, "metric", None)
        self.mode = getattr(searcher, "mode", None)
        self._limit = validate_integer("max_concurrent", max_concurrent)
        self._batch = validate_boolean("batch", batch)

    def begin(self, space: SearchSpace, plan: Plan) -> None:
        self.searcher.begin(space, plan)
        self._point_keys_by_trial: dict[int, str] = {}
        self._active_trials: set[int] = set()
        self._batch_point_keys: set[str] = set()

    def observe(self, event: events.TrialEvent) -> None:
        self.searcher.observe(event)
        if isinstance(event, events.Created):
            self._point_keys_by_trial[event.trial] = event.point.key
        if has_ended(event) or isinstance(event, events.Paused):
            self._active_trials.discard(event.trial)
            if not self._active_trials:
                self._batch_point_keys.clear()
        elif isinstance(event, events.Created | events.Decided | events.Requeued):
            self._active_trials.add(event.trial)
            self._batch_point_keys.add(self._point_keys_by_trial[event.trial])

    def suggest(self) -> Suggestion:
        if self._batch:
            point_keys = self._batch_point_keys
        else:
            point_keys = {self._point_keys_by_trial[index] for index in self._active_trials}
        if len(point_keys) >= self._limit:
            return NoPoint.WAIT
        return self.searcher.suggest()
