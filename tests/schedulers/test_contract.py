"""The contract of every scheduler. Add a new scheduler to SCHEDULERS."""

import math
from random import Random

import cloudpickle
import pytest

from tests.support.learning_curves import (
    ITERATION_TIME_ATTR,
    MUTATIONS,
    build_spec,
    get_events,
    get_exploits,
    get_iteration_counts,
    simulate_scheduler,
)
from tests.support.simulation import CHECKPOINTING_FUNCTION, NON_CHECKPOINTING_FUNCTION, Simulation
from tunecli.model import events
from tunecli.model.errors import TuneError
from tunecli.model.trial import Cause, Status
from tunecli.schedulers.catalog import build_scheduler

MEDIAN = {"type": "median", "grace_period": 2, **ITERATION_TIME_ATTR}
PBT = {
    "type": "pbt",
    "perturbation_interval": 2,
    "hyperparam_mutations": MUTATIONS,
    **ITERATION_TIME_ATTR,
}
RANKING_SCHEDULERS = {
    "asha": {"type": "asha", "reduction_factor": 3},
    "asha-brackets": {"type": "asha", "reduction_factor": 2, "brackets": 2},
    "asha-promotion": {"type": "asha", "reduction_factor": 3, "promotion": True},
    "hyperband": {"type": "hyperband"},
    "median": MEDIAN,
    "median-soft": MEDIAN | {"hard_stop": False},
    "median-sliced": MEDIAN | {"min_time_slice": 2},
    "pbt": PBT,
    "pbt-synch": PBT | {"synch": True},
}
SCHEDULERS = {"fifo": {"type": "fifo"}, **RANKING_SCHEDULERS}
SCORES = Random(0).sample(range(17), 17)

every_scheduler = pytest.mark.parametrize("scheduler", SCHEDULERS.values(), ids=SCHEDULERS)
every_ranking_scheduler = pytest.mark.parametrize(
    "scheduler", RANKING_SCHEDULERS.values(), ids=RANKING_SCHEDULERS
)


def get_decisions(simulation):
    return [(event.trial, event.decision) for event in get_events(simulation, events.Decided)]


@every_scheduler
@pytest.mark.parametrize("workers", [1, 4, 30])
def test_scheduler_trains_best_trial_to_end(scheduler, workers):
    simulation = simulate_scheduler(scheduler, SCORES, workers=workers)
    assert simulation.state.count_by_status() == {"TERMINATED": 17}
    assert (
        get_iteration_counts(simulation)[SCORES.index(16)]
        == 9
        == max(get_iteration_counts(simulation))
    )
    assert SCORES.index(16) not in dict(get_exploits(simulation))


@every_scheduler
def test_scheduler_attributes_match_behaviour(scheduler):
    instance = build_scheduler(scheduler, ".")
    simulation = simulate_scheduler(scheduler, SCORES)
    assert instance.needs_checkpoints == bool(get_events(simulation, events.Paused))
    assert instance.stops_early == (min(get_iteration_counts(simulation)) < 9)
    for trial in simulation.state.trials:
        if trial.cause is Cause.SCHEDULER:
            assert trial.reason.startswith(scheduler["type"] + ": ")


@every_scheduler
def test_scheduler_works_without_checkpoints_or_is_rejected(scheduler):
    if build_scheduler(scheduler, ".").needs_checkpoints:
        with pytest.raises(TuneError, match="checkpoints"):
            simulate_scheduler(scheduler, SCORES, capabilities=NON_CHECKPOINTING_FUNCTION)
    else:
        uncheckpointed = simulate_scheduler(
            scheduler, SCORES, capabilities=NON_CHECKPOINTING_FUNCTION
        )
        assert get_iteration_counts(uncheckpointed) == get_iteration_counts(
            simulate_scheduler(scheduler, SCORES)
        )


@every_scheduler
def test_scheduler_pauses_function_only_at_checkpoint(scheduler):
    simulation = simulate_scheduler(
        scheduler, SCORES, capabilities=CHECKPOINTING_FUNCTION, save_every=4
    )
    assert simulation.state.count_by_status() == {"TERMINATED": 17}
    assert simulation.computed_result_count == sum(get_iteration_counts(simulation))


@every_scheduler
def test_scheduler_decides_alike_for_min_and_max(scheduler):
    minimised = simulate_scheduler(
        scheduler, [-score for score in SCORES], spec={"mode": "min"}, workers=3
    )
    assert get_decisions(minimised) == get_decisions(
        simulate_scheduler(scheduler, SCORES, workers=3)
    )


@every_scheduler
def test_scheduler_skips_results_without_metric(scheduler):
    simulation = simulate_scheduler(scheduler, [None] * 17, workers=2)
    assert get_iteration_counts(simulation) == [9] * 17
    assert not get_events(simulation, events.Paused)


@every_ranking_scheduler
def test_scheduler_acts_on_intermittent_metric(scheduler):
    scores = [lambda step, score=score: score if step % 3 == 0 else None for score in SCORES]
    simulation = simulate_scheduler(scheduler, scores)
    assert min(get_iteration_counts(simulation)) < 9 or get_events(simulation, events.Paused)


@every_ranking_scheduler
def test_scheduler_ranks_nan_lowest(scheduler):
    simulation = simulate_scheduler(scheduler, [*SCORES[:8], math.nan, *SCORES[9:]])
    exploits = get_exploits(simulation)
    assert all(exploit.donor != 8 for _, exploit in exploits)
    if scheduler["type"] == "pbt":
        assert 8 in dict(exploits)
    else:
        reasons = [decision.reason for trial, decision in get_decisions(simulation) if trial == 8]
        assert "score is NaN" in reasons[0]


@every_scheduler
def test_scheduler_is_not_blocked_by_failed_trial(scheduler):
    spec = build_spec(scheduler, 17)
    simulation = Simulation(spec, lambda trial, _: {"score": SCORES[trial.index]}, workers=2)
    while simulation.run_step():
        for index in {4, 9, 16} & simulation.processes.keys():
            simulation.fail_trial(index)
    assert simulation.state.count_by_status() == {"TERMINATED": 14, "ERROR": 3}
    assert "not promoted" not in [trial.reason for trial in simulation.state.trials]


@every_scheduler
def test_scheduler_queries_do_not_change_state(scheduler):
    spec = build_spec(scheduler, 17)
    simulation = Simulation(spec, lambda trial, _: {"score": SCORES[trial.index]}, workers=3)
    history = simulation.engine.history
    while simulation.run_step():
        population = history.get_population()
        for trial in population.running.values():
            history.scheduler.milestone(trial)
            history.scheduler.decide(trial, population)
        if population.paused:
            history.scheduler.review(population)
    assert get_decisions(simulation) == get_decisions(
        simulate_scheduler(scheduler, SCORES, workers=3)
    )


@every_scheduler
def test_scheduler_instance_is_picklable_and_reusable(scheduler):
    instance = cloudpickle.loads(cloudpickle.dumps(build_scheduler(scheduler, ".")))
    expected = get_decisions(simulate_scheduler(scheduler, SCORES))
    assert (
        get_decisions(simulate_scheduler(instance, SCORES))
        == get_decisions(simulate_scheduler(instance, SCORES))
        == expected
    )


@every_scheduler
def test_scheduler_continues_trials_after_raised_stop_rule(scheduler):
    simulation = simulate_scheduler(scheduler, SCORES, spec={"checkpoint_at_end": True})
    simulation.spec["stop"] = {"training_iteration": 30}
    simulation.kill_and_resume()
    simulation.run()
    assert all(trial.status is Status.TERMINATED for trial in simulation.state.trials)
    assert get_iteration_counts(simulation)[SCORES.index(16)] == 30


@every_ranking_scheduler
def test_scheduler_requires_one_objective(scheduler):
    with pytest.raises(TuneError, match="'metric' and 'mode'"):
        Simulation({"scheduler": scheduler}, None)
    objectives = {"metric": ["size", "score"], "mode": ["min", "max"]}
    with pytest.raises(TuneError, match="one objective"):
        simulate_scheduler(scheduler, SCORES, spec=objectives)
    simulation = simulate_scheduler(scheduler | {"metric": "score"}, SCORES, spec=objectives)
    assert get_decisions(simulation) == get_decisions(simulate_scheduler(scheduler, SCORES))


@every_ranking_scheduler
@pytest.mark.parametrize(
    "options", [{"mode": "min"}, {"metric": "loss"}, {"reward_attr": "reward"}]
)
def test_scheduler_rejects_objective_that_contradicts_spec(scheduler, options):
    with pytest.raises(TuneError, match="contradict"):
        simulate_scheduler(scheduler | options, SCORES)


@every_ranking_scheduler
def test_scheduler_warns_of_missing_time_attr(scheduler):
    simulation = simulate_scheduler(scheduler | {"time_attr": "time_totl_s"}, SCORES[:2])
    assert any("'time_totl_s'" in note for note in simulation.engine.notes)
