"""Population-based training (Jaderberg and others, 2017)."""

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Any, NamedTuple

from msgspec import Struct

from tunecli import plugins
from tunecli.model import events
from tunecli.model.decisions import CONTINUE, Action, Decision, Exploit
from tunecli.model.errors import TuneError
from tunecli.model.objectives import Mode
from tunecli.model.plan import Plan
from tunecli.model.seeds import derive
from tunecli.model.stopping import Threshold
from tunecli.model.trial import Trial
from tunecli.schedulers.base import Population
from tunecli.schedulers.mutations import (
    PERTURBATION_FACTORS,
    RESAMPLE_PROBABILITY,
    Config,
    Explorer,
)
from tunecli.schedulers.ranking_scheduler import (
    RankingScheduler,
    are_all_paused,
    format_time,
    has_ended,
    has_waiting_trials,
)

#: The memo of an asynchronous decision on a trial's score.
RANKED_MEMO = "ranked"
#: The memo of the first decision of a synchronous round.
ROUND_START_MEMO = "round"


class _Rank(NamedTuple):
    """A sort key, of which greater is better. NaN ranks lowest, and a tie goes to the earlier."""

    is_number: bool
    score: float
    negated_index: int

    @property
    def trial_index(self) -> int:
        return -self.negated_index


class _TrialState(Struct):
    next_ranking_time: float
    rank: _Rank | None = None
    #: The time of the score that awaits a decision.
    score_time: float | None = None
    #: Whether the trial has copied another's checkpoint since `rank` was set.
    is_rank_stale: bool = False


class PopulationBasedTraining(RankingScheduler):
    """Continues the worst trials from the best trials' checkpoints, with mutated configs.

    Args:
        time_attr: The result key that measures progress.
        metric: The result key to rank by. The default is the spec's.
        mode: "max" or "min". The default is the spec's.
        perturbation_interval: How far a trial trains between rankings.
        burn_in_period: The time before which no trial is ranked.
        hyperparam_mutations: For each config key to mutate, a list, distribution or function.
        quantile_fraction: The fraction of trials that counts as worst, and as best; at most 0.5.
        resample_probability: The probability that a value is resampled instead of perturbed.
        perturbation_factors: The two factors, of which a perturbation multiplies by one.
        custom_explore_fn: A function from config to config, called after the mutations.
        log_config: Whether the trial's reason shows the changed values.
        require_attrs: Ray's option. True is rejected.
        synch: Whether to wait for every trial at each interval.
        reward_attr: The same as `metric` with mode "max".
    """

    label = "pbt"
    needs_checkpoints = True

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: Mode | None = None,
        perturbation_interval: float = 60.0,
        burn_in_period: float = 0.0,
        hyperparam_mutations: Mapping[Any, Any] | None = None,
        quantile_fraction: float = 0.25,
        resample_probability: float = RESAMPLE_PROBABILITY,
        perturbation_factors: Sequence[float] = PERTURBATION_FACTORS,
        custom_explore_fn: Callable[[Config], Config] | str | None = None,
        log_config: bool = True,
        require_attrs: bool = False,
        synch: bool = False,
        *,
        reward_attr: str | None = None,
    ) -> None:
        super().__init__(time_attr, metric, mode, reward_attr)
        if plugins.validate_boolean("require_attrs", require_attrs):
            raise TuneError(
                "pbt: require_attrs: true is not supported. A result that lacks the metric is "
                "skipped, so that a metric can be reported intermittently. Remove the option."
            )
        self.perturbation_interval = plugins.validate_number(
            "perturbation_interval", perturbation_interval, greater_than=0
        )
        self.burn_in_period = plugins.validate_number("burn_in_period", burn_in_period, minimum=0)
        self.quantile_fraction = plugins.validate_number(
            "quantile_fraction", quantile_fraction, minimum=0, maximum=0.5
        )
        self.log_config = plugins.validate_boolean("log_config", log_config)
        self.synch = plugins.validate_boolean("synch", synch)
        self._explorer = Explorer(
            hyperparam_mutations, resample_probability, perturbation_factors, custom_explore_fn
        )
        self.config_keys = self._explorer.get_config_keys()

    def begin(self, plan: Plan) -> None:
        super().begin(plan)
        if plan.repeats > 1:
            raise TuneError(
                "pbt cannot be used with 'repeats': it changes configs during training, so there "
                "is no fixed config to average over. Use 'num_samples' for a larger population."
            )
        if plan.num_samples is None:
            raise TuneError(
                "pbt needs a population of a fixed size: set 'num_samples', for example to 8"
            )
        self._explorer.set_base_dir(self.base_dir)
        #: By trial index.
        self._trial_states: dict[int, _TrialState] = {}
        #: The ranks of the trials that have a score and have not ended, worst first.
        self._ranking: list[_Rank] = []
        #: `_ranking` at the start of the current synchronous round.
        self._round_ranking: list[_Rank] = []
        #: The indices of that round's trials that are still paused, as an ordered set, worst last.
        self._round_queue: dict[int, None] = {}

    def _get_first_comparison(self) -> tuple[float, str]:
        if self.burn_in_period > self.perturbation_interval:
            return self.burn_in_period, "burn_in_period"
        return self.perturbation_interval, "perturbation_interval"

    def get_ignored_option_warnings(self) -> list[str]:
        return self._explorer.get_ignored_option_warnings()

    def initial_config(self, config: Config, trial_index: int) -> Config:
        rng = Random(derive(self._seed, "pbt", trial_index))
        return self._explorer.fill_missing_keys(config, rng)

    def observe(self, event: events.TrialEvent, trial: Trial) -> None:
        if isinstance(event, events.Created):
            first_time, _ = self._get_first_comparison()
            self._trial_states[trial.index] = _TrialState(next_ranking_time=first_time)
        state = self._trial_states[trial.index]
        if isinstance(event, events.Reported):
            time_and_score = self._get_time_and_score(event.result)
            if time_and_score:
                self._record_score(state, trial.index, *time_and_score)
        elif isinstance(event, events.Decided):
            self._record_decision(state, event.decision)
            self._round_queue.pop(trial.index, None)
        elif isinstance(event, events.Paused):
            self._start_interval(state)
        elif has_ended(event):
            self._set_rank(state, None)
            state.score_time = None
            self._round_queue.pop(trial.index, None)

    def _record_score(
        self, state: _TrialState, trial_index: int, time: float, score: float
    ) -> None:
        if time < state.next_ranking_time:
            return
        if math.isnan(score):
            self._set_rank(state, _Rank(False, 0.0, -trial_index))
        else:
            self._set_rank(state, _Rank(True, score, -trial_index))
        state.score_time = time
        state.is_rank_stale = False

    def _record_decision(self, state: _TrialState, decision: Decision) -> None:
        if decision.memo == ROUND_START_MEMO:
            self._round_ranking = self._ranking.copy()
            self._round_queue = dict.fromkeys(rank.trial_index for rank in reversed(self._ranking))
        elif decision.memo == RANKED_MEMO and decision.action is Action.CONTINUE:
            self._start_interval(state)
        if decision.exploit is not None:
            state.is_rank_stale = True

    def _set_rank(self, state: _TrialState, rank: _Rank | None) -> None:
        if state.rank is not None:
            del self._ranking[bisect_left(self._ranking, state.rank)]
        if rank is not None:
            insort(self._ranking, rank)
        state.rank = rank

    def _start_interval(self, state: _TrialState) -> None:
        if state.score_time is not None:
            state.next_ranking_time = state.score_time + self.perturbation_interval
            state.score_time = None

    def milestone(self, trial: Trial) -> Threshold | None:
        return Threshold(self.time_attr, self._trial_states[trial.index].next_ranking_time)

    def decide(self, trial: Trial, population: Population) -> Decision:
        score_time = self._trial_states[trial.index].score_time
        if score_time is None:
            return CONTINUE
        if self.synch:
            return Decision(Action.PAUSE, f"pbt: waits for the others at {format_time(score_time)}")
        exploit, reason = self._build_exploit(trial, self._ranking, population)
        if has_waiting_trials(population):
            reason = reason or f"pbt: gives others a turn at {format_time(score_time)}"
            return Decision(Action.PAUSE, reason, exploit=exploit, memo=RANKED_MEMO)
        # A trial that keeps its model may become a source trial before its next interval.
        needs_checkpoint = exploit is None
        return Decision(Action.CONTINUE, reason, needs_checkpoint, exploit, memo=RANKED_MEMO)

    def review(self, population: Population) -> tuple[Trial, Decision] | None:
        if not self.synch:
            if population.can_add_trials:
                return None
            return _get_first_paused_trial(population), CONTINUE
        # The worst trial resumes first, so that every copy is made before its source continues.
        if self._round_queue:
            trial = population.trials[next(reversed(self._round_queue))]
            exploit, reason = self._build_exploit(trial, self._round_ranking, population)
            return trial, Decision(Action.CONTINUE, reason, exploit=exploit)
        if not self._ranking:  # A journal of format 1 may have paused trials on a placeholder.
            return _get_first_paused_trial(population), CONTINUE
        if not are_all_paused(population):
            return None
        trial = population.trials[self._ranking[0].trial_index]
        exploit, reason = self._build_exploit(trial, self._ranking, population)
        return trial, Decision(Action.CONTINUE, reason, exploit=exploit, memo=ROUND_START_MEMO)

    def _build_exploit(
        self, trial: Trial, ranking: list[_Rank], population: Population
    ) -> tuple[Exploit | None, str]:
        """Return the exploit for `trial` and its reason, or `(None, "")` if it keeps its model."""
        state = self._trial_states[trial.index]
        quantile_size = math.ceil(round(len(ranking) * self.quantile_fraction, 9))
        quantile_size = min(quantile_size, len(ranking) // 2)
        if state.is_rank_stale or state.rank is None or quantile_size == 0:
            return None, ""
        if state.rank.is_number and state.rank > ranking[quantile_size - 1]:
            return None, ""
        rng = Random(derive(self._seed, "pbt", trial.index, trial.max_result_count))
        start = rng.randrange(quantile_size)
        for offset in range(quantile_size):
            source_rank = ranking[-1 - (start + offset) % quantile_size]
            source = population.trials[source_rank.trial_index]
            checkpoint = source.newest_checkpoint
            if not (source_rank.is_number and checkpoint and self._has_consistent_state(source)):
                continue
            config = self._explorer.mutate_config(source.config, rng)
            reason_parts = [f"pbt: copied {source.id}"]
            if self.log_config:
                reason_parts += self._explorer.describe_changes(source.config, config)
            return Exploit(source.index, checkpoint.name, config), ", ".join(reason_parts)
        return None, ""

    def _has_consistent_state(self, trial: Trial) -> bool:
        """Return whether the score, config and newest checkpoint of `trial` are of one model."""
        return not (self._trial_states[trial.index].is_rank_stale or trial.inherited_checkpoint)


def _get_first_paused_trial(population: Population) -> Trial:
    return next(iter(population.paused.values()))
