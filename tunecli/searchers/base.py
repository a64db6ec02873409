"""The searcher interface."""

from collections.abc import Sequence
from enum import Enum
from typing import TYPE_CHECKING

from msgspec import Struct

from tunecli.model.decisions import Decision
from tunecli.model.errors import TuneError
from tunecli.model.events import Opened, TrialEvent
from tunecli.model.plan import Plan
from tunecli.model.trial import Point

if TYPE_CHECKING:
    from tunecli.schedulers.base import Scheduler
    from tunecli.searchers.warm_start import EarlierRun
    from tunecli.spec.search_space import SearchSpace


class NoPoint(Enum):
    """The reason why `Searcher.suggest` has no point."""

    #: There is none until a trial ends or pauses.
    WAIT = "wait"
    #: The suggestion is being computed on another thread.
    COMPUTING = "thinking"
    #: There are no more, unless a trial's end or pause changes that.
    EXHAUSTED = "exhausted"


class Revisit(Struct, frozen=True):
    """A suggestion to continue or stop a paused trial instead of starting a new one.

    Args:
        trial: The paused trial's index.
        decision: A decision with the action CONTINUE or STOP.
    """

    trial: int
    decision: Decision


Suggestion = Point | Revisit | NoPoint


class Searcher:
    """Chooses the next config to run. The engine runs each point `plan.repeats` times.

    A resume rebuilds the searcher by calling `begin` and `observe`, and not `suggest`, so
    persistent state belongs in the `memo` of a point or a decision. Derive random numbers from
    `plan.seed` with `tunecli.model.seeds.derive`.
    """

    #: Whether its points depend on results. If so, `observe` and `suggest` are called, in order, on
    #: a separate thread, and `--dry-run` lists no trials.
    is_adaptive = True
    #: Whether it compares scores across grid combinations. If so, each task gets a copy of it.
    pools_grid_combinations = False

    def begin(self, space: SearchSpace, plan: Plan) -> None:
        """Initialise the state. Called once, before any other method.

        Args:
            space: The search space.
            plan: The experiment's objectives, seed, budgets and trial settings.

        Raises:
            TuneError: If the searcher is incompatible with `space` or `plan`.
        """

    def learn_from(self, runs: Sequence[EarlierRun]) -> None:
        """Use the trials of `runs`, from `warm_start`. Called after `begin`, also on a resume.

        Raises:
            TuneError: If the searcher cannot learn from `runs`.
        """
        raise TuneError("this search_alg does not learn from earlier runs. Use auto, gp or tpe")

    def planned(self) -> int | None:
        """Return the total number of points, or None if it is unknown."""
        return None

    def scheduler(self, can_pause: bool) -> Scheduler | None:
        """Return a scheduler if this searcher also decides how long trials train.

        Called once, before any `observe`. The scheduler runs on the engine's thread.

        Args:
            can_pause: Whether the trainable saves checkpoints, which a pause needs.
        """
        return None

    def get_ignored_option_warnings(self) -> list[str]:
        """Return a warning for each option without effect. Called after `begin` and `scheduler`."""
        return []

    def on_opened(self, event: Opened) -> None:
        """Handle a start or a resume. Nothing ran between the previous event and `event`."""

    def observe(self, event: TrialEvent) -> None:
        """Update the state. Each result is delivered once, even if a restored trial repeats it.

        Args:
            event: A live event, or one that is replayed from the journal. The `Created` event of
                a suggested point arrives before the next call of `suggest`.
        """

    def suggest(self) -> Suggestion:
        """Return what to run on free resources. Each returned `Point` must have a new `key`."""
        raise NotImplementedError
