"""`warm_start`: reads earlier runs, tunecli's or Ray's, and passes their trials to the searcher."""

import os
import warnings
from typing import TYPE_CHECKING

from tunecli.model.errors import TuneError
from tunecli.model.objectives import get_number
from tunecli.model.plan import Plan
from tunecli.model.trial import Status
from tunecli.runner.components import attach_spec_location
from tunecli.searchers.base import Searcher
from tunecli.spec.experiment import Experiment
from tunecli.store.manifest import is_experiment

if TYPE_CHECKING:
    from tunecli.analysis.records import ExperimentRecord, TrialRecord
    from tunecli.searchers.warm_start import EarlierRun, EarlierTrial

#: A learning curve is represented by its results at these fractions of its own length.
_SAMPLED_FRACTIONS = (0.25, 0.5, 1.0)


def apply_warm_start(
    experiment: Experiment, plan: Plan, searcher: Searcher, resumed_directory: str | None = None
) -> list[str]:
    """Pass the runs in the `warm_start` of `experiment` to `searcher`, and return notes.

    Raises TuneError if they cannot be used. A resumed run, which is in `resumed_directory`, has
    results of its own by then, so it continues without them.
    """
    if not plan.warm_start:
        return []
    try:
        with warnings.catch_warnings(record=True) as caught_warnings:
            runs = []
            for location in plan.warm_start:
                runs += _read_runs(location, experiment.base_dir, plan, resumed_directory)
        searcher.learn_from(runs)
    except TuneError as error:
        if resumed_directory is None:
            raise attach_spec_location(experiment, ("warm_start",), error) from None
        return [f"continuing without warm_start: {error}"]
    return [f"warm_start: {warning.message}" for warning in caught_warnings]


def _read_runs(
    location: str, base_dir: str, plan: Plan, excluded_directory: str | None
) -> list[EarlierRun]:
    from tunecli.analysis.loader import read_experiments

    if "://" not in location:
        location = os.path.normpath(os.path.join(base_dir, os.path.expanduser(location)))
    excluded_path = excluded_directory and os.path.realpath(excluded_directory)
    runs = [
        _convert_experiment(record, plan)
        for record in read_experiments([location])
        if record.path != excluded_path
    ]
    if not any(trial.results for run in runs for trial in run):
        raise TuneError(f"no trial in {location} reported {plan.objectives[0].metric!r}")
    return runs


def _convert_experiment(record: ExperimentRecord, plan: Plan) -> EarlierRun:
    # Only a journal says whether a trial was stopped early. In Ray's runs, the length tells.
    has_journal = is_experiment(record.path)
    max_iterations = max((trial.iterations for trial in record.trials), default=0)
    trials = []
    for trial in record.trials:
        trained_fraction = 1.0
        is_complete = has_journal and trial.status is Status.TERMINATED and not trial.stopped_early
        if max_iterations and not is_complete:
            trained_fraction = trial.iterations / max_iterations
        trials.append(_convert_trial(trial, trained_fraction, plan))
    return trials


def _convert_trial(trial: TrialRecord, trained_fraction: float, plan: Plan) -> EarlierTrial:
    from tunecli.analysis.results import read_trial_results
    from tunecli.searchers.warm_start import EarlierTrial

    keys = [objective.metric for objective in plan.objectives]
    keys += [constraint.key for constraint in plan.constraints]
    # Each row has the latest value of every key, since a result may omit some.
    rows: list[dict[str, float]] = []
    latest_values: dict[str, float] = {}
    for result in read_trial_results(trial, keys):
        values = {key: get_number(result, key) for key in keys}
        latest_values = latest_values | {
            key: value for key, value in values.items() if value is not None
        }
        rows.append(latest_values)
    result_counts = sorted({int(len(rows) * fraction) for fraction in _SAMPLED_FRACTIONS})
    results = [
        (trained_fraction * count / len(rows), rows[count - 1])
        # The first of several results often precedes any training.
        for count in result_counts
        if count >= min(2, max(len(rows), 1)) and keys[0] in rows[count - 1]
    ]
    failed = trial.status is Status.ERROR
    return EarlierTrial(trial.config, trial.varied, trial.variant, results, failed)
