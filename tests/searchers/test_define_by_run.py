"""What the searcher of an Optuna objective learns from each kind of trial."""

import pytest

from tunecli.model import events
from tunecli.model.decisions import Action, Decision
from tunecli.model.trial import Cause
from tunecli.runner.components import build_components
from tunecli.spec.experiment import Experiment

pytestmark = pytest.mark.slow

SPEC = {"run": "objective", "metric": "score", "mode": "max", "num_samples": 4}
DISTRIBUTION = '{"name": "FloatDistribution", "attributes": {"low": 0, "high": 1}}'


def build_searcher(spec):
    experiment = Experiment.from_json("test", spec)
    return build_components(experiment, experiment.build_plan(0), False, True)[0]


def start_trial(searcher, index, score):
    point = searcher.suggest()
    searcher.observe(events.Created(index, 0, point, 0, 0, "name", "directory"))
    searcher.observe(events.Suggested(index, 0, 1, "x", 0.5, DISTRIBUTION, 0.5))
    searcher.observe(events.Reported(index, 0, 1, {"score": score, "training_iteration": 1}))
    return point


def list_outcomes(searcher):
    searcher.suggest()
    trials = [trial for trial in searcher._study.trials if trial.state.name != "FAIL"]
    return [(trial.state.name, trial.value) for trial in trials]


@pytest.mark.parametrize(
    ("cause", "is_complete", "expected_state"),
    [
        (Cause.USER, False, "PRUNED"),
        (Cause.BUDGET, False, "PRUNED"),
        (Cause.SCHEDULER, False, "PRUNED"),
        (Cause.SCHEDULER, True, "COMPLETE"),
        (Cause.RULE, True, "COMPLETE"),
    ],
)
def test_study_trial_is_complete_only_at_full_length(cause, is_complete, expected_state):
    searcher = build_searcher(SPEC)
    start_trial(searcher, 0, 1.0)
    searcher.observe(events.Decided(0, 0, Decision(Action.STOP, complete=is_complete), cause))
    searcher.observe(events.Finished(0, 0, cause, ""))
    assert [state for state, _ in list_outcomes(searcher)] == [expected_state]


def test_revived_trial_replaces_its_score():
    searcher = build_searcher(SPEC)
    start_trial(searcher, 0, 1.0)
    searcher.observe(events.Finished(0, 0, Cause.RULE, ""))
    assert list_outcomes(searcher) == [("COMPLETE", 1.0)]
    searcher.observe(events.Requeued(0, 0, "its limit was raised"))
    searcher.observe(events.Reported(0, 0, 2, {"score": 2.0, "training_iteration": 2}))
    searcher.observe(events.Finished(0, 0, Cause.RULE, ""))
    assert list_outcomes(searcher) == [("COMPLETE", 2.0)]


def test_each_task_has_its_own_study_and_no_shared_config_key():
    searcher = build_searcher(SPEC | {"config": {"env": {"grid_search": ["a", "b"]}}})
    for index, score in enumerate([1.0, 100.0]):
        assert start_trial(searcher, index, score).config_key is None
        searcher.observe(events.Finished(index, 0, Cause.DONE, ""))
    outcomes = [list_outcomes(task.searcher) for task in searcher._tasks.values()]
    assert outcomes == [[("COMPLETE", 1.0)], [("COMPLETE", 100.0)]]
