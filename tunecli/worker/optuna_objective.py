"""Running an Optuna `objective(trial)` as a function trainable.

The objective gets a real Optuna trial of a study that exists only in its process. That study's
sampler takes values from the trial's config and the searcher's proposals, and journals each one.
Its pruner passes on the scheduler's decision.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from tunecli.model.decisions import SELF_PRUNED_KEY
from tunecli.model.errors import TuneError, import_extra
from tunecli.model.seeds import derive
from tunecli.model.serialization import to_json_value
from tunecli.trainable import context
from tunecli.worker.session import Session

optuna = import_extra("optuna", "search", "an Optuna objective")
_BaseSampler: Any = optuna.samplers.BaseSampler
_Trial: Any = optuna.trial.Trial

#: The result key of the objective's value if the spec has no `metric`.
_DEFAULT_METRIC = "value"
_DIRECTIONS = {"min": "minimize", "max": "maximize"}


class _ProposalSampler(_BaseSampler):  # type: ignore[misc]
    """Returns the value in `config`, else the searcher's proposal, else a seeded random value."""

    def __init__(self, session: Session, config: dict[Any, Any]) -> None:
        self._session = session
        self._config = config
        memo = session.assignment.proposals or {}
        self._positions = memo.get("positions", {})
        self._seed = memo.get("seed", session.assignment.seed)

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, Any]:
        return {}

    def sample_relative(self, study: Any, trial: Any, search_space: Any) -> dict[str, Any]:
        return {}

    def sample_independent(self, study: Any, trial: Any, name: str, distribution: Any) -> Any:
        # Choices may be any objects, so the journal and the searcher get their indices.
        choices = getattr(distribution, "choices", None)
        indexed = distribution
        if choices is not None:
            indexed = optuna.distributions.CategoricalDistribution(range(len(choices)))
        description = optuna.distributions.distribution_to_json(indexed)
        if name in self._config:
            position = self._locate_config_value(name, choices)
        elif self._positions.get(name, [None])[0] == description:
            position = self._positions[name][1]
        else:
            sampler = optuna.samplers.RandomSampler(derive(self._seed, name) % 2**32)
            position = sampler.sample_independent(study, trial, name, indexed)
        value = position if choices is None else choices[position]
        self._session.publish_suggestion(name, to_json_value(value), description, position)
        return value

    def _locate_config_value(self, name: str, choices: Sequence[Any] | None) -> Any:
        value = self._config[name]
        if choices is None:
            return value
        json_choices = [to_json_value(choice) for choice in choices]
        if to_json_value(value) not in json_choices:
            raise TuneError(f"config key {name!r} is {value!r}, which is not among {choices!r}")
        return json_choices.index(to_json_value(value))


class _ScheduledTrial(_Trial):  # type: ignore[misc]
    """A trial of `study` whose `report` reaches the scheduler, under the result key `metric`."""

    def __init__(self, study: Any, session: Session, metric: str) -> None:
        super().__init__(study, study.ask().number)  # In memory, a trial's id is its number.
        self._session = session
        self._metric = metric
        self._is_stopped = False
        self._has_sent_note = False

    @property
    def number(self) -> int:
        return self._session.assignment.trial

    def report(self, value: float, step: int) -> None:
        super().report(value, step)
        assert context.function_driver
        metrics = {self._metric: float(value), "step": step}
        try:
            context.function_driver.report(metrics, None, sys._getframe())
        except SystemExit:
            if self._is_stopped:  # The objective has ignored `should_prune`.
                raise
            self._is_stopped = True

    def should_prune(self) -> bool:
        if not self._session.job.has_scheduler and not self._has_sent_note:
            self._has_sent_note = True
            self._session.send_note(
                "should_prune() is always False without a scheduler. Add 'scheduler: asha'"
            )
        return self._is_stopped


def call_objective(
    objective: Callable[..., Any], session: Session, config: dict[Any, Any]
) -> dict[str, Any]:
    """Call `objective` for the attempt of `session`, and return the last result's metrics.

    A value in `config` replaces the suggestion of the same name.
    """
    modes = session.job.modes or ("min",)
    metrics = session.job.numeric_keys[: len(session.job.modes)] or (_DEFAULT_METRIC,)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        sampler=_ProposalSampler(session, config), directions=[_DIRECTIONS[mode] for mode in modes]
    )
    trial = _ScheduledTrial(study, session, metrics[0])
    try:
        returned = objective(trial)
    except optuna.TrialPruned:
        return {SELF_PRUNED_KEY: True}
    values = returned if isinstance(returned, Sequence) else [returned]
    if returned is None or len(values) != len(metrics):
        raise TuneError(
            f"the objective returned {returned!r}, but needs one number for each of "
            f"the metrics {list(metrics)}"
        )
    attributes = {key: to_json_value(value) for key, value in trial.user_attrs.items()}
    return attributes | dict(zip(metrics, map(float, values), strict=True))
