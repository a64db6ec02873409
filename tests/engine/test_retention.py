"""Which checkpoints remain after a given sequence of events."""

import math

import pytest

from tunecli.engine.history import History
from tunecli.model import events
from tunecli.model.decisions import Action, Decision, Exploit
from tunecli.model.trial import Cause, CheckpointRecord, Point
from tunecli.runner.components import build_components
from tunecli.spec.experiment import Experiment


class RetentionHarness:
    """Records events, and discards the checkpoints that retention selects after each."""

    def __init__(self, **spec):
        experiment = Experiment.from_json("retention", {"run": "simulated", **spec})
        plan = experiment.build_plan(0)
        self.history = History(plan, *build_components(experiment, plan, True))
        self.trials = self.history.state.trials

    def start_trial(self, point_key):
        index = len(self.trials)
        self.record_event(events.Created(index, 0, Point(point_key, {}), index, "t", f"t{index}"))
        self.record_event(events.Started(index, 0, 1))
        return index

    def save_checkpoint(self, index, score=None, uncertain=False):
        count = self.trials[index].rows + 1
        record = CheckpointRecord(str(count), count, count, uncertain)
        result = {"training_iteration": count, "score": score}
        self.record_event(events.Reported(index, 0, 1, result, checkpoint=record))

    def finish_trial(self, index, cause=Cause.DONE):
        self.record_event(events.Finished(index, 0, cause, ""))

    def record_event(self, event):
        self.history.record_event(event)
        for trial, name in self.history.retention.pop_discardable_checkpoints():
            self.history.record_event(events.Discarded(trial.index, 0, name))

    def get_iterations(self, index):
        return [record.iteration for record in self.trials[index].checkpoints.values()]


@pytest.mark.parametrize(
    ("limit", "score_attr", "scores", "expected_iterations"),
    [
        (None, None, [1, 2, 3], [1, 2, 3]),
        (2, None, [9, 1, 1, 1], [3, 4]),
        (1, "score", [1, 2, 3], [3]),
        pytest.param(1, "score", [1, 9, 2, 3], [2, 4], id="newest_is_also_kept"),
        (2, "min-score", [5, 1, 4, 2, 3], [2, 4, 5]),
        pytest.param(1, "score", [7, 7, 7, 0], [3, 4], id="newer_wins_a_tie"),
        pytest.param(1, "score", [math.nan, -5, None, math.nan], [2, 4], id="number_beats_nan"),
        pytest.param(1, "misspelled", [1, 2, 3], [1, 2, 3], id="no_score_keeps_all"),
    ],
)
def test_retention_keeps_best_checkpoints_of_trial(limit, score_attr, scores, expected_iterations):
    harness = RetentionHarness(keep_checkpoints_num=limit, checkpoint_score_attr=score_attr)
    index = harness.start_trial("a")
    for score in scores:
        harness.save_checkpoint(index, score)
    assert harness.get_iterations(index) == expected_iterations


def test_retention_keeps_uncertain_checkpoint():
    harness = RetentionHarness(keep_checkpoints_num=1, checkpoint_score_attr="score")
    index = harness.start_trial("a")
    harness.save_checkpoint(index, 0, uncertain=True)
    harness.save_checkpoint(index, 1)
    harness.save_checkpoint(index, 2)
    assert harness.get_iterations(index) == [1, 3]


@pytest.mark.parametrize(
    ("limit", "scores_by_point", "expected_trials"),
    [
        (1, [[1], [3], [2]], [1]),
        (2, [[1], [3], [2]], [1, 2]),
        pytest.param(1, [[2], [2]], [0], id="earlier_wins_a_tie"),
        pytest.param(1, [[math.nan], [-1]], [1], id="number_beats_nan"),
        pytest.param(1, [[None], [1], [0]], [0, 1], id="unscored_is_kept"),
        pytest.param(1, [[9, 0], [5, 5]], [2, 3], id="repeats_rank_by_mean"),
    ],
)
def test_retention_keeps_checkpoints_of_best_points(limit, scores_by_point, expected_trials):
    repeats = len(scores_by_point[0])
    harness = RetentionHarness(
        keep_checkpoints_of_best=limit, metric="score", mode="max", repeats=repeats
    )
    for point_index, scores in enumerate(scores_by_point):
        for score in scores:
            index = harness.start_trial(str(point_index))
            harness.save_checkpoint(index, score)
            harness.finish_trial(index)
    assert [trial.index for trial in harness.trials if trial.checkpoints] == expected_trials


@pytest.mark.parametrize(
    ("target_event", "expected_iterations"),
    [
        (events.Saved(1, 0, 1, CheckpointRecord("saved", 0, 0)), [3]),
        (events.Finished(1, 0, Cause.SCHEDULER, ""), [3]),
        (events.Finished(1, 0, Cause.BUDGET, ""), [1, 3]),
        (events.Failed(1, 0, "", "", final=True), [1, 3]),
        (events.Requeued(1, 0, ""), [1, 3]),
    ],
)
def test_retention_pins_inherited_checkpoint_while_needed(target_event, expected_iterations):
    harness = RetentionHarness(keep_checkpoints_num=1)
    source = harness.start_trial("source")
    target = harness.start_trial("target")
    harness.save_checkpoint(source)
    decision = Decision(Action.CONTINUE, exploit=Exploit(source, "1", {}))
    harness.record_event(events.Decided(target, 0, decision))
    harness.save_checkpoint(source)
    harness.save_checkpoint(source)
    assert harness.get_iterations(source) == [1, 3]
    harness.record_event(target_event)
    assert harness.get_iterations(source) == expected_iterations
