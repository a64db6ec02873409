"""The scheduler interface. The base class never stops a trial, and is the `fifo` scheduler."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from tunecli.model.decisions import CONTINUE, Decision
from tunecli.model.events import TrialEvent
from tunecli.model.plan import Plan
from tunecli.model.stopping import Threshold
from tunecli.model.trial import Trial

#: A return value of `milestone` that every result meets.
EVERY_RESULT = Threshold("training_iteration", float("-inf"))


class Population(Struct, frozen=True):
    """A scheduler's view of the experiment's trials. A scheduler must not modify it."""

    #: Every trial so far, of all tasks. This and the mappings below, which have only the trials of
    #: the scheduler's task, are indexed by `trial.index`.
    trials: Sequence[Trial]
    running: Mapping[int, Trial]
    #: In the order in which they paused.
    paused: Mapping[int, Trial]
    pending: Mapping[int, Trial]
    #: Whether the searcher could still supply a new trial before any trial ends.
    can_add_trials: bool


class Scheduler:
    """Decides which trials continue, pause or stop.

    After `begin`, only `observe` may change the state on which other methods depend: a resume
    rebuilds the scheduler by calling only those two. Derive random numbers from `plan.seed` with
    `tunecli.model.seeds.derive`.
    """

    #: Whether it pauses trials or copies their checkpoints, so that the trainable must checkpoint.
    needs_checkpoints = False
    #: Whether it ends trials before their stop rule, so that it cannot be used with `repeats`.
    stops_early = False
    #: Whether the best trial is one that reached the full length, if any did.
    prefers_full_length = False
    #: The result keys that it reads. The user is warned about a key that no result has.
    result_keys: tuple[str, ...] = ()
    #: The config paths that it changes, as "a/b".
    config_keys: tuple[str, ...] = ()
    #: The spec's directory, from which references in the options are resolved.
    base_dir = "."

    def begin(self, plan: Plan) -> None:
        """Initialise the state. Called once, before any other method.

        Args:
            plan: The experiment's objectives, seed, budgets and trial settings.

        Raises:
            TuneError: If the scheduler is incompatible with `plan`.
        """

    def initial_config(self, config: dict[Any, Any], trial_index: int) -> dict[Any, Any]:
        """Return the config with which a new point starts.

        Args:
            config: The searcher's config. To change it, return a new dict.
            trial_index: The index of the point's first trial.
        """
        return config

    def observe(self, event: TrialEvent, trial: Trial) -> None:
        """Update the state. Each result is delivered once, even if a restored trial repeats it.

        Args:
            event: A live event, or one that is replayed from the journal.
            trial: The event's trial, to which `event` has already been applied.
        """

    def get_full_length(self, trial: Trial) -> Threshold | None:
        """Return where this scheduler ends `trial` if it is never pruned, or None for no limit.

        `--from-best` trains up to this threshold.
        """
        return None

    def milestone(self, trial: Trial) -> Threshold | None:
        """Return the threshold at which a trial next waits for `decide`, or None for never.

        The default is `EVERY_RESULT` if the class overrides `decide`.

        Args:
            trial: A trial that is running or about to start.
        """
        if type(self).decide is Scheduler.decide:
            return None
        return EVERY_RESULT

    def decide(self, trial: Trial, population: Population) -> Decision:
        """Return whether a running trial continues, pauses or stops.

        It may be called before the milestone, and again for the same result after a crash. A
        function trainable pauses only on a result with a checkpoint, so after a PAUSE it is called
        for each result until one has a checkpoint.

        Args:
            trial: The trial, whose `last_result` has been passed to `observe`.
            population: All trials.
        """
        return CONTINUE

    def review(self, population: Population) -> tuple[Trial, Decision] | None:
        """Return a paused trial with CONTINUE or STOP, or None to let a new trial start.

        While resources are free, it is called until it returns None. Trials that are still paused
        when nothing else can run are stopped.

        Args:
            population: All trials, of which at least one is paused.
        """
        return None

    def get_ignored_option_warnings(self) -> list[str]:
        """Return a warning for each option that can have no effect. Called after `begin`."""
        return []

    def get_final_warnings(self, trials: Sequence[Trial]) -> list[str]:
        """Return warnings about the finished experiment's `trials`, such as why none was pruned."""
        return []
