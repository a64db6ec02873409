"""Selecting checkpoints for deletion: `keep_checkpoints_num` and `keep_checkpoints_of_best`."""

from collections import defaultdict
from collections.abc import Iterator

from tunecli.model.leaderboard import compute_failure_fraction, get_repeat_values
from tunecli.model.objectives import compute_mean
from tunecli.model.plan import Plan, TrialSettings
from tunecli.model.state import ExperimentState
from tunecli.model.trial import Cause, InheritedCheckpoint, Status, Trial


class CheckpointRetention:
    """Determines which checkpoints in `state` exceed the limits of `plan`.

    A checkpoint that another trial has inherited is pinned: it is never selected.
    """

    def __init__(self, plan: Plan, state: ExperimentState) -> None:
        self._plan = plan
        self._state = state
        #: By trial index and checkpoint name: the value of `checkpoint_score_attr`.
        self._scores: dict[int, dict[str, float]] = {}
        #: By the index of the target trial.
        self._pinned_checkpoints: dict[int, InheritedCheckpoint] = {}
        #: By task and point key: the sort keys of the points within `keep_checkpoints_of_best`.
        self._best_points: defaultdict[str, dict[str, tuple[float, ...]]] = defaultdict(dict)
        #: The keys of the ended points that are not within `keep_checkpoints_of_best`.
        self._outranked_points: set[str] = set()
        #: The indices of the trials that may have a discardable checkpoint.
        self.dirty_trials: set[int] = set()

    def on_checkpoint_saved(self, trial: Trial, name: str, settings: TrialSettings) -> None:
        """Record the score of the checkpoint `name`, saved at the last result of `trial`."""
        if settings.keep_checkpoints_num is None:
            return
        self.dirty_trials.add(trial.index)
        if settings.checkpoint_score:
            scores = self._scores.setdefault(trial.index, {})
            scores.pop(name, None)
            score = settings.checkpoint_score.value(trial.last_result)
            if score is not None:
                scores[name] = score

    def on_trial_updated(self, trial: Trial) -> None:
        """Account for a change in the status or the inherited checkpoint of `trial`."""
        self._update_pin(trial)
        limit = self._plan.keep_checkpoints_of_best
        if limit is None or not self._plan.objectives:
            return
        key = trial.point.key
        repeats = self._state.trials_by_point[key]
        has_point_ended = (
            trial.ended
            and len(repeats) >= self._plan.repeats
            and all(repeat.ended for repeat in repeats)
        )
        if not has_point_ended:
            self._best_points[trial.task].pop(key, None)
            self._outranked_points.discard(key)
        elif key not in self._outranked_points:
            self._rank_point(repeats, limit)

    def pop_discardable_checkpoints(self) -> Iterator[tuple[Trial, str]]:
        """Yield (trial, checkpoint name) for each checkpoint to delete. Clear `dirty_trials`."""
        dirty_indices = sorted(self.dirty_trials)
        self.dirty_trials = set()
        pinned = {(pin.source_trial, pin.checkpoint) for pin in self._pinned_checkpoints.values()}
        for index in dirty_indices:
            trial = self._state.trials[index]
            if self._is_outranked(trial):
                names = list(trial.checkpoints)
            else:
                names = self._find_excess_checkpoints(trial)
            for name in names:
                if (index, name) not in pinned:
                    yield trial, name

    def _update_pin(self, trial: Trial) -> None:
        # A trial that a budget or an error ended needs its inherited checkpoint if it is revived.
        is_complete = trial.status is Status.TERMINATED and trial.cause is not Cause.BUDGET
        previous_pin = self._pinned_checkpoints.pop(trial.index, None)
        if trial.inherited_checkpoint and not is_complete:
            self._pinned_checkpoints[trial.index] = trial.inherited_checkpoint
        if previous_pin and previous_pin is not self._pinned_checkpoints.get(trial.index):
            self.dirty_trials.add(previous_pin.source_trial)

    def _is_outranked(self, trial: Trial) -> bool:
        return trial.point.key in self._outranked_points and trial.status is Status.TERMINATED

    def _rank_point(self, repeats: list[Trial], limit: int) -> None:
        """Rank the point of `repeats` as the leaderboard does, and keep its task's best `limit`."""
        best_points = self._best_points[repeats[0].task]
        values = get_repeat_values(repeats)
        has_value = any(value is not None for value in values)
        if has_value and any(trial.checkpoints for trial in repeats):
            is_number, score = self._plan.objectives[0].rank(compute_mean(values))
            # In a tie, the earlier point is better.
            sort_key = (
                is_number,
                self._state.get_eligibility(repeats),
                -compute_failure_fraction(repeats),
                score,
                -repeats[0].index,
            )
            best_points[repeats[0].point.key] = sort_key
        if len(best_points) > limit:
            worst_key = min(best_points, key=best_points.__getitem__)
            del best_points[worst_key]
            self._outranked_points.add(worst_key)
            for trial in self._state.trials_by_point[worst_key]:
                self.dirty_trials.add(trial.index)

    def _find_excess_checkpoints(self, trial: Trial) -> list[str]:
        """Return the checkpoints of `trial` beyond `keep_checkpoints_num`, except the newest."""
        settings = self._plan.get_settings(trial.point.overrides)
        limit = settings.keep_checkpoints_num
        objective = settings.checkpoint_score
        if limit is None or len(trial.checkpoints) <= limit:
            return []
        if objective is None:
            return list(trial.checkpoints)[:-limit]
        scores = self._scores.get(trial.index)
        if not scores:  # Any checkpoint could be the best, and the key may be misspelled.
            return []
        names = [name for name, record in trial.checkpoints.items() if not record.uncertain]
        self._scores[trial.index] = {name: scores[name] for name in names if name in scores}
        newest_name = next(reversed(trial.checkpoints))
        worst_first = sorted(names, key=lambda name: objective.rank(scores.get(name)))
        return [name for name in worst_first[:-limit] if name != newest_name]
