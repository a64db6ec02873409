"""Evaluating stop rules: thresholds, plateaus, and users' functions and Stoppers."""

from collections import defaultdict, deque
from typing import Any

from tunecli.model.errors import TuneError
from tunecli.model.serialization import describe_object
from tunecli.model.stopping import Plateau, StopRules
from tunecli.model.trial import Trial


class StopRuleEvaluator:
    """Determines which stop rule a trial has met.

    It observes each result exactly once, also on a resume, so a restore cannot change the outcome.
    """

    def __init__(self) -> None:
        #: A Stopper has requested the end of the experiment.
        self.stop_all = False
        #: If false, `observe_result` calls no rule.
        self.is_observing = True
        #: By trial index and rule: the latest values of the rule's key.
        self._plateau_windows: defaultdict[tuple[int, Plateau], deque[float]] = defaultdict(deque)
        #: By trial index: the result count at which a stateful rule was first met, and the reason.
        self._first_stops: dict[int, tuple[int, str]] = {}

    def observe_result(self, trial: Trial, rules: StopRules) -> None:
        """Pass the last result of `trial` to every plateau rule and function in `rules`."""
        if not self.is_observing:
            return
        reasons = []
        for rule in rules.plateaus:
            window = self._plateau_windows[trial.index, rule]
            if rule.observe_result(window, trial.last_result, trial.rows):
                reasons.append(f"{rule.key} plateaued")
        for function in rules.functions:
            if self._call_stop_function(trial, function):
                reasons.append("stop function")
        if reasons:
            self._first_stops.setdefault(trial.index, (trial.rows, reasons[0]))

    def get_stop_reason(self, trial: Trial, rules: StopRules) -> str | None:
        """Return which of `rules` stops `trial` at its last result, or None if none does."""
        for threshold in rules.thresholds:
            if threshold.is_met(trial.result_at_stop or trial.last_result):
                return str(threshold)
        if trial.index not in self._first_stops:
            return None
        result_count, reason = self._first_stops[trial.index]
        if trial.rows < result_count:  # It was restored, and has not reached that result again.
            return None
        return reason

    def _call_stop_function(self, trial: Trial, function: Any) -> bool:
        assert callable(function), "the runner loads references"
        try:
            should_stop = bool(function(trial.id, {**trial.last_result, "config": trial.config}))
            if hasattr(function, "stop_all") and function.stop_all():
                self.stop_all = True
        except Exception as error:
            name = describe_object(function)
            raise TuneError(
                f"the stop function {name} raised {error!r} on trial {trial.id}"
            ) from error
        return should_stop
