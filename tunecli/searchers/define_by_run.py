"""The searcher for an Optuna `objective(trial)`, whose space is known only from its trials."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from tunecli.model import events
from tunecli.model.decisions import SELF_PRUNED_KEY
from tunecli.model.errors import TuneError, import_extra
from tunecli.model.plan import Plan
from tunecli.model.seeds import derive
from tunecli.model.trial import Cause, Point, Trial
from tunecli.searchers.base import Searcher, Suggestion
from tunecli.searchers.evaluated_points import TrialScores, compute_infeasible_score
from tunecli.searchers.random_search import RandomSearch
from tunecli.spec.search_space import SearchSpace

_TPE_OPTIONS = ("n_startup_trials", "n_ei_candidates", "multivariate", "seed")


class DefineByRunSearch(Searcher):
    """Proposes a value for every parameter that an earlier trial has asked for.

    The proposals are in each point's memo. A trial uses those that it needs, and reports them in
    `Suggested` events, from which a resume rebuilds the history.

    Args:
        search_alg: The value of that spec key: None, `tpe` or `random`, with or without options.
    """

    pools_grid_combinations = True

    def __init__(self, search_alg: Any) -> None:
        options = dict(search_alg) if isinstance(search_alg, dict) else {"type": search_alg}
        self._type = options.pop("type", None) or "tpe"
        self._base_searcher = RandomSearch(options.pop("points_to_evaluate", None))
        self._options = {name: options[name] for name in _TPE_OPTIONS if name in options}
        if self._type not in ("tpe", "random"):
            raise TuneError(
                f"an Optuna objective is searched by 'tpe' or 'random', not by {self._type!r}. "
                "For another search_alg, take a config and declare the space in the spec"
            )

    def begin(self, space: SearchSpace, plan: Plan) -> None:
        self._optuna = import_extra("optuna", "search", "an Optuna objective")
        self._base_searcher.begin(space, plan)
        self._plan = plan
        self._seed = self._options.pop("seed", plan.seed)
        #: None before the first proposal, and after a trial in it was revived: a study cannot
        #: change a finished trial, so it is then built again.
        self._study: Any = None
        #: Optuna's record of each TERMINATED trial, by trial index.
        self._finished_trials: dict[int, Any] = {}
        #: The latest distribution of each parameter, as Optuna's JSON.
        self._descriptions: dict[str, str] = {}
        #: By trial index.
        self._suggestions: defaultdict[int, dict[str, events.Suggested]] = defaultdict(dict)
        self._scores: dict[int, TrialScores] = {}
        self._steps: dict[int, int] = {}
        #: The trials whose latest decision ends them at their full length.
        self._completing_trials: set[int] = set()

    def planned(self) -> int | None:
        return self._base_searcher.planned()

    def get_ignored_option_warnings(self) -> list[str]:
        if self._plan.objectives:
            return []
        return [
            "the spec has no metric, so the objective's values are sampled at random. "
            "Add 'metric: value', and 'mode: min' or 'mode: max'"
        ]

    def observe(self, event: events.TrialEvent) -> None:
        self._base_searcher.observe(event)
        if self._type != "tpe" or not self._plan.objectives:
            return
        if isinstance(event, events.Created):
            self._scores[event.trial] = TrialScores([None] * len(self._plan.objectives))
        elif isinstance(event, events.Suggested):
            self._descriptions[event.name] = event.distribution
            self._suggestions[event.trial][event.name] = event
        elif event.trial in self._scores:
            self._scores[event.trial].on_event(event, self._plan)
            if isinstance(event, events.Reported) and SELF_PRUNED_KEY not in event.result:
                self._steps[event.trial] = event.result["training_iteration"]
            elif isinstance(event, events.Decided) and event.decision.complete:
                self._completing_trials.add(event.trial)
            elif isinstance(event, events.Requeued | events.Failed):
                self._completing_trials.discard(event.trial)
                if self._finished_trials.pop(event.trial, None):
                    self._study = None
            elif isinstance(event, events.Finished):
                self._add_finished_trial(event)

    def suggest(self) -> Suggestion:
        point = self._base_searcher.suggest()
        if not isinstance(point, Point):
            return point
        seed = derive(self._seed, "objective", point.config_key or point.key)
        positions = {}
        if self._descriptions:
            if self._study is None:
                self._study = self._build_study()
            self._study.sampler = self._optuna.samplers.TPESampler(
                seed=seed % 2**32, **self._options
            )
            parse = self._optuna.distributions.json_to_distribution
            trial = self._study.ask({key: parse(text) for key, text in self._descriptions.items()})
            # The real trial may use only some of the parameters, and is added when it ends.
            self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)
            for name, position in trial.params.items():
                positions[name] = [self._descriptions[name], position]
        # Only the values that trials draw can show that two tasks ran the same config.
        return replace(point, memo=_build_memo(seed, positions), config_key=None)

    def build_added_memo(self, point: Point) -> dict[str, Any]:
        """Return the memo of the added `point`, whose other parameters are drawn at random."""
        return _build_memo(derive(self._seed, "objective", point.key), {})

    def _build_study(self) -> Any:
        verbosity = self._optuna.logging.get_verbosity()
        self._optuna.logging.set_verbosity(self._optuna.logging.WARNING)
        study = self._optuna.create_study(directions=["maximize"] * len(self._plan.objectives))
        self._optuna.logging.set_verbosity(verbosity)
        study.add_trials(self._finished_trials.values())
        return study

    def _add_finished_trial(self, event: events.Finished) -> None:
        trial_scores = self._scores[event.trial]
        scores = trial_scores.scores
        margin = trial_scores.margin
        if margin is not None and margin < 0:
            scores = [compute_infeasible_score(margin)] * len(scores)
        suggestions = self._suggestions[event.trial].values()
        step = self._steps.get(event.trial, 0)
        states = self._optuna.trial.TrialState
        is_complete = (
            event.cause in (Cause.DONE, Cause.RULE) or event.trial in self._completing_trials
        )
        outcome: dict[str, Any] = {"state": states.PRUNED}
        if is_complete and None not in scores:
            outcome = {"state": states.COMPLETE, "values": list(scores)}
        elif len(scores) == 1 and scores[0] is not None:
            outcome["intermediate_values"] = {step: scores[0]}
        parse = self._optuna.distributions.json_to_distribution
        with suppress(ValueError):  # A value that the config fixed is outside its distribution.
            trial = self._optuna.trial.create_trial(
                params={item.name: item.position for item in suggestions},
                distributions={item.name: parse(item.distribution) for item in suggestions},
                **outcome,
            )
            self._finished_trials[event.trial] = trial
            if self._study is not None:
                self._study.add_trial(trial)


def list_drawn_parameters(trials: Iterable[Trial]) -> set[str]:
    """Return the varied keys of those of `trials` that ran an Optuna objective."""
    names: set[str] = set()
    for trial in trials:
        if isinstance(trial.point.memo, dict) and "proposals" in trial.point.memo:
            names.update(trial.point.varied)
    return names


def _build_memo(seed: int, positions: dict[str, Any]) -> dict[str, Any]:
    return {"proposals": {"seed": seed, "positions": positions}}
