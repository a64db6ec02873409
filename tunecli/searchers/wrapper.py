"""The base class of searchers that add a rule to another searcher."""

from collections.abc import Sequence

from tunecli.model import events
from tunecli.schedulers.base import Scheduler
from tunecli.searchers.base import Searcher
from tunecli.searchers.warm_start import EarlierRun


class SearcherWrapper(Searcher):
    """Forwards to `searcher` the calls that a subclass has no reason to change."""

    searcher: Searcher

    def learn_from(self, runs: Sequence[EarlierRun]) -> None:
        self.searcher.learn_from(runs)

    def planned(self) -> int | None:
        return self.searcher.planned()

    def scheduler(self, can_pause: bool) -> Scheduler | None:
        return self.searcher.scheduler(can_pause)

    def get_ignored_option_warnings(self) -> list[str]:
        return self.searcher.get_ignored_option_warnings()

    def on_opened(self, event: events.Opened) -> None:
        self.searcher.on_opened(event)
