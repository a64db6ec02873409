import math
import threading
from datetime import timedelta

import pytest

import tunecli as tune


def get_decisions(stopper, values, trial="a"):
    return [bool(stopper(trial, {"loss": value})) for value in values]


def test_trial_plateau_stopper_respects_grace_period_and_threshold():
    assert get_decisions(
        tune.TrialPlateauStopper("loss", num_results=2, grace_period=3), [1] * 3
    ) == [*(False, False, True)]
    stopper = tune.TrialPlateauStopper("loss", 0.1, 2, 0, metric_threshold=0, mode="min")
    assert get_decisions(stopper, [1, 1, math.nan, 0, 0]) == [False] * 4 + [True]
    assert get_decisions(stopper, [0], trial="b") == [False]


def test_experiment_plateau_stopper_uses_best_values():
    stopper = tune.ExperimentPlateauStopper("loss", top=2, mode="max", patience=2)
    assert get_decisions(stopper, [1, 5, math.nan, 5, 0]) == [False] * 4 + [True]
    assert stopper.stop_all()


def test_combined_stopper_passes_results_to_every_member():
    first, second = tune.MaximumIterationStopper(1), tune.MaximumIterationStopper(3)
    assert get_decisions(tune.CombinedStopper(first, second), [0, 0]) == [True, True]
    assert get_decisions(second, [0]) == [True]


def test_stoppers_reject_invalid_arguments():
    with pytest.raises(tune.TuneError, match="max_iter"):
        tune.MaximumIterationStopper("3")
    with pytest.raises(tune.TuneError, match="mode"):
        tune.TrialPlateauStopper("loss", metric_threshold=0)


def yield_forever(config):
    while True:
        yield {"loss": 1}


def test_built_in_stopper_is_copied_per_experiment():
    stopper = tune.CombinedStopper(tune.MaximumIterationStopper(3))
    trials = tune.run_experiments(
        {"a": {"run": yield_forever}, "b": {"run": yield_forever}}, stop=stopper
    )
    assert [trial.last_result["training_iteration"] for trial in trials] == [3, 3]


def test_user_stopper_ends_experiment_and_is_not_copied():
    class ResultLimitStopper(tune.Stopper):
        result_count = 0

        def __call__(self, trial_id, result):
            self.result_count += 1
            return False

        def stop_all(self):
            return self.result_count >= 5

    stopper = ResultLimitStopper()
    assert len(tune.run(yield_forever, stop=stopper, num_samples=9, jobs=1).trials) == 1
    assert stopper.result_count == 5


def test_timeout_stopper_stops_trial_without_results():
    stop = tune.TimeoutStopper(timedelta(seconds=0.1))
    (trial,) = tune.run(lambda config: threading.Event().wait(), stop=stop, grace_period=0).trials
    assert trial.status == "TERMINATED"
