import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.search_jobs import (
    CONDITIONAL_SPACE,
    compute_distance,
    compute_result,
    get_best_trial,
    get_configs,
    run_until,
    simulate_search,
)
from tests.support.simulation import CHECKPOINTING_FUNCTION, CLASS, NON_CHECKPOINTING_FUNCTION
from tunecli.model.errors import TuneError
from tunecli.model.events import Paused

both_modes = pytest.mark.parametrize(
    "capabilities", [CLASS, NON_CHECKPOINTING_FUNCTION], ids=["pause", "stop"]
)


def get_result_counts(simulation):
    return [trial.rows for trial in simulation.state.trials]


@both_modes
@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("budget", ["iteration_budget", "time_budget_s"])
def test_auto_uses_budget_and_completes_good_config(capabilities, workers, budget):
    limit = 150 if (budget, workers) != ("time_budget_s", 4) else 60
    simulation = simulate_search(
        "auto",
        iterations=24,
        simulation_options={"capabilities": capabilities, "workers": workers},
        **{budget: limit},
    )
    simulation.run()
    assert (
        simulation.state.iteration_count == 150
        if budget == "iteration_budget"
        else simulation.now >= limit
    )
    assert len(get_result_counts(simulation)) > 12
    assert (
        get_best_trial(simulation).rows == 24
        and compute_distance(get_best_trial(simulation).config) < 0.5
    )
    assert any(isinstance(event, Paused) for event in simulation.journal) == (capabilities is CLASS)
    assert simulation.computed_result_count <= simulation.state.iteration_count + workers


@both_modes
def test_auto_meets_num_samples_with_partial_training(capabilities):
    simulation = simulate_search(
        "auto", iterations=24, num_samples=20, simulation_options={"capabilities": capabilities}
    ).run()
    assert (
        len(get_result_counts(simulation)) == 20
        and sum(get_result_counts(simulation)) < 0.7 * 20 * 24
    )
    assert get_best_trial(simulation).rows == 24


@both_modes
def test_auto_meets_num_samples_within_budget(capabilities):
    simulation = simulate_search(
        "auto",
        iterations=40,
        num_samples=14,
        iteration_budget=170,
        simulation_options={"capabilities": capabilities},
    )
    assert len(get_result_counts(simulation.run())) == 14 and get_best_trial(simulation).rows == 40


def test_auto_respects_explicit_single_sample():
    assert get_result_counts(
        simulate_search("auto", iterations=8, num_samples=1, iteration_budget=99).run()
    ) == [8]


@both_modes
def test_auto_gives_budget_of_one_training_to_one_trial(capabilities):
    assert get_result_counts(
        simulate_search(
            "auto",
            iterations=20,
            iteration_budget=20,
            simulation_options={"capabilities": capabilities},
        ).run()
    ) == [20]


def test_auto_finds_best_config_when_curves_cross():
    def train(trial, iteration):
        speed = (trial.config["x"] + 5) / 10  # The fastest start has the highest final loss.
        return {"loss": speed + 4 * (1.5 - speed) * (1 / math.sqrt(iteration) - 1 / 6)}

    simulation = simulate_search("auto", train, iterations=36, iteration_budget=360).run()
    assert get_best_trial(simulation).tracked_values[0] < 0.15


@both_modes
def test_auto_infers_time_attr_from_stop_rule(capabilities):
    def train(trial, iteration):
        return compute_result(trial, iteration) | {"timesteps_total": 512 * iteration}

    stop = {"timesteps_total": 10_000, "reward": 200}
    simulation = simulate_search(
        "auto",
        train,
        stop=stop,
        iteration_budget=120,
        simulation_options={"capabilities": capabilities},
    ).run()
    assert get_best_trial(simulation).rows == 20 and len(get_result_counts(simulation)) > 12
    assert (
        any("timesteps_total" in getattr(event, "reason", "") for event in simulation.journal)
        or capabilities is CLASS
    )


@pytest.mark.parametrize("length", [None, 1000])
def test_auto_infers_full_length_from_completed_trial(length):
    def train(trial, iteration):
        return compute_result(trial, iteration) if iteration <= 16 else None

    simulation = simulate_search(
        "auto",
        train,
        iterations=length,
        iteration_budget=150,
        simulation_options={"capabilities": NON_CHECKPOINTING_FUNCTION},
    )
    assert (
        get_result_counts(simulation.run())[0] == 16
        and len(get_result_counts(simulation)) > 12
        and get_best_trial(simulation).rows == 16
    )


def test_auto_initial_length_follows_time_attr_and_grace_period():
    def train(trial, iteration):
        return compute_result(trial, iteration) | {"seen": 10 * iteration}

    options = {"type": "auto", "time_attr": "seen", "grace_period": 90}
    simulation = simulate_search(options, train, stop={"seen": 300}, num_samples=9).run()
    assert min(get_result_counts(simulation)) == 9 and max(get_result_counts(simulation)) == 30


def test_auto_compares_only_results_with_metric():
    def train(trial, iteration):
        return {} if iteration % 5 else compute_result(trial, iteration)

    simulation = simulate_search("auto", train, iterations=30, iteration_budget=150).run()
    assert min(get_result_counts(simulation)[:-1]) == 5 and get_best_trial(simulation).rows == 30


def test_auto_stops_function_that_checkpoints_only_at_end():
    simulation_options = {"capabilities": CHECKPOINTING_FUNCTION, "save_every": 20}
    simulation = simulate_search(
        "auto", iterations=20, iteration_budget=120, simulation_options=simulation_options
    ).run()
    assert (
        min(get_result_counts(simulation)) < 5 < len(get_result_counts(simulation)) - 2
        and get_best_trial(simulation).rows == 20
    )


def test_auto_stops_nan_trial_at_first_milestone():
    def train(trial, iteration):
        return {"loss": math.nan} if trial.index == 1 else compute_result(trial, iteration)

    trial = simulate_search("auto", train, iterations=20, num_samples=8).run().state.trials[1]
    assert (trial.rows, trial.reason) == (4, "auto: loss is nan")


@both_modes
def test_auto_does_not_repeat_configs_of_small_space(capabilities):
    config = {"x": {"choice": [0, 2, 4]}, "y": {"grid_search": [0.01, 1]}}
    simulation = simulate_search(
        "auto",
        config=config,
        iterations=12,
        iteration_budget=999,
        simulation_options={"capabilities": capabilities},
    )
    assert 6 <= len(get_result_counts(simulation.run())) <= (6 if capabilities is CLASS else 8)
    assert (get_best_trial(simulation).config, get_best_trial(simulation).rows) == (
        {"x": 2, "y": 0.01},
        12,
    )


def test_auto_finds_best_branch():
    simulation = simulate_search(
        "auto", config=CONDITIONAL_SPACE, iterations=20, iteration_budget=160
    ).run()
    assert compute_distance(get_best_trial(simulation).config) < 1


@pytest.mark.parametrize("spec", [{"scheduler": "fifo"}, {"repeats": 2}])
def test_auto_trains_every_trial_to_end_with_fifo_or_repeats(spec):
    assert (
        get_result_counts(simulate_search("auto", iterations=6, iteration_budget=60, **spec).run())
        == [6] * 10
    )


def test_auto_rejects_options_without_effect():
    with pytest.raises(TuneError, match="grace_period"):
        simulate_search({"type": "auto", "grace_period": 3}, iterations=6, repeats=2)
    with pytest.raises(TuneError, match="scheduler"):
        simulate_search("auto", iterations=6, scheduler="asha")


@both_modes
def test_auto_does_not_charge_time_between_runs(capabilities):
    simulation = simulate_search(
        "auto", iterations=20, time_budget_s=140, simulation_options={"capabilities": capabilities}
    )
    run_until(simulation, lambda simulation: simulation.now > 30).now += 10_000
    simulation.kill_and_resume()
    assert len(get_result_counts(simulation.run())) > 14 and get_best_trial(simulation).rows == 20


@both_modes
def test_auto_continues_after_raised_budget(capabilities):
    simulation = simulate_search(
        "auto",
        iterations=16,
        iteration_budget=70,
        simulation_options={"capabilities": capabilities},
    ).run()
    trial_count = len(get_result_counts(simulation))
    simulation.spec["iteration_budget"] = 160
    simulation.kill_and_resume()
    assert (
        simulation.run().state.iteration_count == 160
        and len(get_result_counts(simulation)) > trial_count
    )
    assert (
        get_best_trial(simulation).rows == 16
        and compute_distance(get_best_trial(simulation).config) < 0.5
    )


@pytest.mark.slow
def test_auto_limits_paused_trials():
    simulation, max_paused_count = (
        simulate_search("auto", config=CONDITIONAL_SPACE, iterations=16, num_samples=270),
        0,
    )
    while simulation.run_step():
        max_paused_count = max(
            max_paused_count, simulation.state.count_by_status().get("PAUSED", 0)
        )
    assert (
        max_paused_count in (60, 61)
        and len(get_configs(simulation)) == 270
        and compute_distance(get_best_trial(simulation).config) < 0.05
    )


@settings(max_examples=30)
@given(
    capabilities=st.sampled_from([CLASS, NON_CHECKPOINTING_FUNCTION, CHECKPOINTING_FUNCTION]),
    workers=st.integers(1, 5),
    length=st.integers(1, 12),
    budget=st.dictionaries(
        st.sampled_from(["iteration_budget", "time_budget_s", "num_samples"]),
        st.integers(1, 30),
        min_size=1,
    ),
    actions=st.lists(st.sampled_from(["step"] * 9 + ["kill", "fail", "lose"]), max_size=80),
)
def test_auto_finishes_within_budget_despite_faults(capabilities, workers, length, budget, actions):
    simulation_options = {"capabilities": capabilities, "workers": workers, "save_every": 2}
    simulation = simulate_search(
        "auto", iterations=length, simulation_options=simulation_options, **budget
    )
    for action in actions:
        if action == "kill":
            simulation.kill_and_resume()
        elif action != "step" and simulation.processes:
            simulation.fail_trial(min(simulation.processes), lost=action == "lose")
        simulation.run_step()
    simulation.run(max_steps=5000)
    assert simulation.state.iteration_count <= budget.get("iteration_budget", math.inf)
    assert len(get_result_counts(simulation)) <= budget.get("num_samples", math.inf)
    assert (
        simulation.state.closed_event.reason
        or len(get_result_counts(simulation)) == budget["num_samples"]
    )
