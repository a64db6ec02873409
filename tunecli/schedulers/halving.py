"""The base class of ASHA and HyperBand, which prune trials at rungs up to `max_t`."""

import math
from abc import abstractmethod
from typing import Any, NamedTuple

from tunecli import plugins
from tunecli.model.decisions import CONTINUE, Action, Decision
from tunecli.model.errors import TuneError
from tunecli.model.keys import normalize_key
from tunecli.model.objectives import Mode
from tunecli.model.plan import Plan
from tunecli.model.stopping import Threshold
from tunecli.model.trial import Trial
from tunecli.schedulers.base import Population
from tunecli.schedulers.ranking_scheduler import RankingScheduler, format_time

MAX_RUNGS = 200


class RungDecision(NamedTuple):
    """The STOP or PAUSE that is due for a trial at the rung at `rung_time`."""

    rung_time: float
    decision: Decision


class HalvingScheduler(RankingScheduler):
    """Computes each rung's decision in `observe`, so that a crash cannot change it."""

    stops_early = True
    default_max_t: float

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: Mode | None = None,
        max_t: float | None = None,
        reduction_factor: float = 3,
        stop_last_trials: bool = True,
        *,
        reward_attr: str | None = None,
    ) -> None:
        super().__init__(time_attr, metric, mode, reward_attr)
        if max_t is not None:
            max_t = plugins.validate_number("max_t", max_t, greater_than=0)
        self.max_t = max_t
        self.reduction_factor = plugins.validate_number(
            "reduction_factor", reduction_factor, greater_than=1
        )
        self.stop_last_trials = plugins.validate_boolean("stop_last_trials", stop_last_trials)

    def begin(self, plan: Plan) -> None:
        super().begin(plan)
        self._get_settings = plan.get_settings
        stop_rule_limit = self._get_stop_rule_limit({})
        #: The upper limit for rungs.
        self._max_time = self.max_t or stop_rule_limit or self.default_max_t
        #: When this scheduler stops unpruned trials. It is infinite if a stop rule sets the limit,
        #: since the engine enforces that rule and a resume may raise it.
        self._stop_time = math.inf
        if self.stop_last_trials and not stop_rule_limit:
            self._stop_time = self._max_time
        #: By trial index.
        self._pending_decisions: dict[int, RungDecision] = {}

    def _get_stop_rule_limit(self, overrides: dict[str, Any]) -> float | None:
        """Return the stop rule's limit on `time_attr`, or None if it has none or `max_t` is set."""
        if self.max_t:
            return None
        limits = [
            threshold.limit
            for threshold in self._get_settings(overrides).stop.thresholds
            if normalize_key(threshold.key) == normalize_key(self.time_attr)
            and not threshold.below
            and 0 < threshold.limit < math.inf
        ]
        return min(limits, default=None)

    def _get_stop_time(self, trial: Trial) -> float:
        overrides = trial.point.overrides
        if "stop" in overrides and self._get_stop_rule_limit(overrides):
            return math.inf
        return self._stop_time

    def _count_rungs_above(self, first_time: float) -> float:
        """Return how many multiplications by `reduction_factor` take `first_time` to the limit."""
        log_ratio = math.log(self._max_time) - math.log(first_time)
        rung_count = log_ratio / math.log(self.reduction_factor)
        if rung_count > MAX_RUNGS:
            raise TuneError(
                f"{self.label}: reduction_factor {self.reduction_factor:.10g} makes more than "
                f"{MAX_RUNGS} rungs up to {format_time(self._max_time)}. "
                "Use a larger one, such as 3."
            )
        return rung_count

    @abstractmethod
    def _get_next_rung_time(self, trial: Trial) -> float:
        """Return the time at which `trial` is next compared, or infinity if it never is."""

    def get_full_length(self, trial: Trial) -> Threshold | None:
        return self._build_threshold(self._get_stop_time(trial))

    def milestone(self, trial: Trial) -> Threshold | None:
        if trial.index in self._pending_decisions:
            rung_time = self._pending_decisions[trial.index].rung_time
        else:
            rung_time = self._get_next_rung_time(trial)
        return self._build_threshold(min(rung_time, self._get_stop_time(trial)))

    def _build_threshold(self, time: float) -> Threshold | None:
        if time == math.inf:
            return None
        return Threshold(self.time_attr, time)

    def _has_reached_stop_time(self, trial: Trial) -> bool:
        return Threshold(self.time_attr, self._get_stop_time(trial)).is_met(trial.last_result)

    def decide(self, trial: Trial, population: Population) -> Decision:
        if self._has_reached_stop_time(trial):
            reason = f"{self.label}: reached max_t {format_time(self._stop_time)}"
            return Decision(Action.STOP, reason, complete=True)
        pending = self._pending_decisions.get(trial.index)
        if pending is None:
            return CONTINUE
        return pending.decision
