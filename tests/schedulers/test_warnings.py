"""Warnings about a scheduler or an option that has no effect."""

import pytest

from tests.support.learning_curves import (
    ITERATION_TIME_ATTR,
    MUTATIONS,
    build_spec,
    simulate_scheduler,
)
from tests.support.simulation import Simulation
from tunecli.schedulers import PopulationBasedTraining

PBT = {"type": "pbt", "hyperparam_mutations": MUTATIONS}


@pytest.mark.parametrize(
    ("scheduler", "trial_count", "iterations", "expected_text"),
    [
        ("median", 4, 9, "at time_total_s 60, and none trained beyond 9. Set a lower grace_period"),
        (PBT, 4, 9, "lower perturbation_interval. With time_attr: training_iteration"),
        (PBT | {"perturbation_interval": 2, "burn_in_period": 9}, 4, 9, "lower burn_in_period"),
        ({"type": "asha", "grace_period": 10}, 4, 9, "lower grace_period"),
        ({"type": "hyperband", "max_t": 81}, 9, 9, "at training_iteration 27"),
        ("asha", 4, 1, "report as they train"),
        ("asha", 1, 9, "at least 2 trials, and got 1. Raise num_samples"),
        ({"type": "median", "grace_period": 2}, 3, 9, "at least 4 trials"),
        ("hyperband", 3, 9, "at least 4 trials"),
    ],
)
def test_scheduler_without_effect_warns_with_option_name(
    scheduler, trial_count, iterations, expected_text
):
    (warning,) = simulate_scheduler(scheduler, range(trial_count), iterations).engine.notes
    assert "had no effect" in warning and expected_text in warning


@pytest.mark.parametrize(
    "scheduler",
    [
        *("fifo", "asha", "hyperband"),
        {"type": "median", "grace_period": 8},
        PBT | ITERATION_TIME_ATTR | {"perturbation_interval": 8},
    ],
)
def test_scheduler_with_effect_does_not_warn(scheduler):
    assert not simulate_scheduler(scheduler, range(4)).engine.notes


def test_interrupted_run_has_no_scheduler_warning():
    simulation = Simulation(build_spec("median", 4), lambda *_: {"score": 1})
    simulation.run_step()
    simulation.interrupt_run()
    assert not simulation.run().engine.notes


def test_run_command_prints_scheduler_warning_once(project):
    project.write("t.py", "def train(config):\n    yield from [{'score': 1}] * 3")
    project.write("spec.yaml", "{run: 't.py:train', metric: score, mode: max, num_samples: 4}")
    stderr = project.run_cli("run", "spec.yaml", "--set", "scheduler=median").stderr
    assert stderr.count("median had no effect") == 1


@pytest.mark.parametrize(
    ("options", "ignored_options"),
    [
        ({"custom_explore_fn": dict}, []),
        ({"custom_explore_fn": dict, "resample_probability": 0.5}, ["resample_probability"]),
        ({"hyperparam_mutations": {"lr": [1, 2]}}, []),
        ({"hyperparam_mutations": MUTATIONS, "perturbation_factors": [2, 0.5]}, []),
        (
            {"hyperparam_mutations": {"lr": [1, 2]}, "perturbation_factors": [2, 0.5]},
            ["perturbation_factors"],
        ),
    ],
)
def test_pbt_warns_of_options_that_mutations_ignore(options, ignored_options):
    assert [
        warning.split()[1]
        for warning in PopulationBasedTraining(**options).get_ignored_option_warnings()
    ] == ignored_options
