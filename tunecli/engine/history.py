"""Applying an event to the state and its observers. New and replayed events use one path."""

from tunecli.engine.retention import CheckpointRetention
from tunecli.engine.stop_rules import StopRuleEvaluator
from tunecli.model import events
from tunecli.model.decisions import Decision
from tunecli.model.errors import TuneError, find_similar_names
from tunecli.model.keys import flatten_dict, get_nested
from tunecli.model.plan import Plan, TrialSettings
from tunecli.model.state import ExperimentState
from tunecli.model.trial import Cause, Status, Trial
from tunecli.schedulers.base import Population, Scheduler
from tunecli.searchers.base import Searcher


class History:
    """Holds everything that derives from the events of the experiment that `plan` describes.

    That is the state, stop rules and retention, and what `searcher` and `scheduler` observe.
    """

    def __init__(self, plan: Plan, searcher: Searcher, scheduler: Scheduler) -> None:
        self.plan = plan
        self.searcher = searcher
        self.scheduler = scheduler
        self.state = ExperimentState(
            plan.objectives, plan.pass_criteria, plan.repeats, plan.task_keys
        )
        self.stop_rule_evaluator = StopRuleEvaluator()
        self.retention = CheckpointRetention(plan, self.state)
        #: Messages for the user, until the runner displays them.
        self.notes: list[str] = []
        self.used_seeds: set[int] = set()
        #: New events, until the runner writes them to the journal.
        self.unjournaled_events: list[events.Event] = []
        #: Paused trials that a budget ended. Raising the budget must not count as a promotion.
        self.ended_while_paused: set[int] = set()
        #: Trials that reported `done`. A revived trial's last result has `done` too, but only
        #: because the trial had ended, so that trial is not included.
        self.reported_done: set[int] = set()
        self._planned_point_count = searcher.planned()
        #: The purpose of each key that the spec names and that no result has contained yet.
        self._unreported_keys = dict.fromkeys(scheduler.result_keys, "the scheduler's key")
        self._unreported_keys |= {bound.key: "the constraint key" for bound in plan.constraints}
        self._unreported_keys |= {objective.metric: "the metric" for objective in plan.objectives}

    def get_settings(self, trial: Trial) -> TrialSettings:
        """Return the settings of `trial`, including those that its point overrides."""
        return self.plan.get_settings(trial.point.overrides)

    def count_planned_trials(self) -> int | None:
        """Return how many trials the experiment will have, or None if that is unknown."""
        if self._planned_point_count is None:
            return None
        point_count = self._planned_point_count + self.state.added_point_count
        return max(point_count, len(self.state.trials_by_point)) * self.plan.repeats

    def build_opened_event(self, now: float) -> events.Opened:
        """Return the event for a start or a resume at `now`."""
        return events.Opened(
            now,
            self.count_planned_trials(),
            self.plan.constraints,
            self.scheduler.prefers_full_length,
        )

    def get_population(self, is_searcher_exhausted: bool = False) -> Population:
        """Return the scheduler's view of the trials.

        `is_searcher_exhausted` is true if the searcher has just declined to suggest a point.
        """
        planned_count = self.count_planned_trials()
        is_below_plan = planned_count is None or len(self.state.trials) < planned_count
        trials_by_status = self.state.trials_by_status
        return Population(
            self.state.trials,
            trials_by_status[Status.RUNNING],
            trials_by_status[Status.PAUSED],
            trials_by_status[Status.PENDING],
            can_add_trials=is_below_plan and not is_searcher_exhausted,
        )

    def record_event(self, event: events.Event) -> None:
        """Apply the new `event`, and queue it for the journal."""
        self.unjournaled_events.append(event)
        self.apply_event(event)

    def apply_event(self, event: events.Event) -> None:
        """Apply `event`, which is new or replayed, to the state, and then notify the observers."""
        if type(event) is events.Reported:
            self._apply_result(event)
            return
        self._update_ending_flags(event)
        self.state.apply_event(event)
        if type(event) is events.Opened:
            self.searcher.on_opened(event)
        if not isinstance(event, events.TrialEvent) or type(event) is events.Sealed:
            return
        trial = self.state.trials[event.trial]
        if type(event) is events.Saved:
            self.retention.on_checkpoint_saved(
                trial, event.checkpoint.name, self.get_settings(trial)
            )
        elif type(event) is events.Created:
            self._on_trial_created(trial)
        self.retention.on_trial_updated(trial)
        self._notify_components(event, trial)

    def validate_decision(self, decision: Decision) -> None:
        """Raise TuneError if `decision` cannot be executed. Call this before journaling it."""
        if not isinstance(decision, Decision):
            raise TuneError(f"a scheduler must return a Decision, not {decision!r}")
        exploit = decision.exploit
        if exploit and exploit.checkpoint not in self.state.trials[exploit.donor].checkpoints:
            raise TuneError(f"the scheduler chose a checkpoint that does not exist: {exploit}")

    def pop_missing_key_warnings(self, trial: Trial) -> list[str]:
        """Return a warning for each key that the spec names and that no result has contained.

        The warnings suggest keys from the last result of `trial`. Each is returned only once.
        """
        warnings = []
        for key, purpose in self._unreported_keys.items():
            reported_keys = flatten_dict(trial.last_result)
            suggested_keys = find_similar_names(key, reported_keys) or list(reported_keys)[:8]
            warnings.append(
                f"{purpose} {key!r} is not among the first {trial.rows} results of trial "
                f"{trial.id}. Reported keys include: {', '.join(suggested_keys)}"
            )
        self._unreported_keys = {}
        return warnings

    def _apply_result(self, event: events.Reported) -> None:
        previous_iteration_count = self.state.iteration_count
        self.state.apply_event(event)
        trial = self.state.trials[event.trial]
        self.ended_while_paused.discard(event.trial)
        if event.result.get("done"):
            self.reported_done.add(event.trial)
        if event.checkpoint:
            self.retention.on_checkpoint_saved(
                trial, event.checkpoint.name, self.get_settings(trial)
            )
            self.retention.on_trial_updated(trial)
        # A result that is recomputed after a restore is not counted, and not observed again.
        if self.state.iteration_count > previous_iteration_count:
            self._on_new_result(trial)
            self._notify_components(event, trial)

    def _notify_components(self, event: events.TrialEvent, trial: Trial) -> None:
        self.scheduler.observe(event, trial)
        # An added point has a memo only if the searcher can use points that it did not suggest.
        if trial.point.memo is not None or not trial.point.is_added:
            self.searcher.observe(event)

    def _update_ending_flags(self, event: events.Event) -> None:
        """Record the facts about the trial that applying `event` to the state will erase."""
        if type(event) is events.Finished:
            self.reported_done.discard(event.trial)
            if (
                event.cause is Cause.BUDGET
                and event.trial in self.state.trials_by_status[Status.PAUSED]
            ):
                self.ended_while_paused.add(event.trial)
        elif type(event) is events.Restored:
            self.reported_done.discard(event.trial)
        elif type(event) is events.Paused:
            self.ended_while_paused.discard(event.trial)

    def _on_trial_created(self, trial: Trial) -> None:
        self.used_seeds.add(trial.seed)
        if trial.index == 0:
            settings = self.get_settings(trial)
            if settings.checkpoint_score:
                self._unreported_keys.setdefault(
                    settings.checkpoint_score.metric, "the checkpoint score"
                )
            self._unreported_keys |= dict.fromkeys(settings.stop.get_keys(), "the stop key")
            for stopper in settings.stop.functions:
                stopper_keys = getattr(stopper, "result_keys", ())
                self._unreported_keys |= dict.fromkeys(stopper_keys, "the stop key")

    def _on_new_result(self, trial: Trial) -> None:
        for key in list(self._unreported_keys):
            value = get_nested(trial.last_result, key)
            if value is None:
                continue
            purpose = self._unreported_keys.pop(key)
            if not isinstance(value, int | float):
                self.notes.append(
                    f"{purpose} {key!r} must be a number, but trial {trial.id} reported "
                    f"{value!r:.60}, which counts as missing"
                )
        rules = self.get_settings(trial).stop
        if rules.plateaus or rules.functions:
            self.stop_rule_evaluator.observe_result(trial, rules)
