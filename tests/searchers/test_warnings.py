"""Warnings about a searcher or an option that can have no effect."""

import pytest

from tests.support.search_jobs import make_optuna_param, simulate_search
from tunecli import searchers


def get_warnings(search_alg, **spec):
    return simulate_search(
        search_alg, iterations=6, **spec
    ).engine.history.searcher.get_ignored_option_warnings()


@pytest.mark.parametrize(
    "case",
    [
        ("gp", 5, "lower n_startup_trials"),
        ("genetic", 10, "lower population_size"),
        ("auto", 8, "Raise num_samples"),
        (searchers.ConcurrencyLimiter(searchers.GPSearch(n_startup_trials=2), 1), 2, "first 2"),
        make_optuna_param(("tpe", 10, "lower n_startup_trials")),
        make_optuna_param(({"type": "cmaes", "popsize": 6}, 7, "lower popsize")),
        make_optuna_param(("nsga2", 50, "lower population_size")),
    ],
)
def test_adaptive_searcher_warns_of_too_few_samples(case):
    search_alg, startup_count, expected_text = case
    (warning,) = get_warnings(search_alg, num_samples=startup_count)
    assert expected_text in warning
    assert not get_warnings(search_alg, num_samples=startup_count + 1)


@pytest.mark.parametrize("option", [{"grace_period": 3}, {"time_attr": "time_total_s"}])
def test_auto_warns_of_length_options_with_fifo(option):
    (warning,) = get_warnings({"type": "auto", **option}, scheduler="fifo", iteration_budget=60)
    assert f"{next(iter(option))} has no effect" in warning
    assert not get_warnings({"type": "auto", **option}, iteration_budget=60)
    assert not get_warnings("auto", scheduler="fifo", iteration_budget=60)


@pytest.mark.slow
def test_optuna_search_warns_of_seed_with_sampler():
    import optuna

    (warning,) = get_warnings(
        searchers.OptunaSearch(sampler=optuna.samplers.RandomSampler(), seed=1)
    )
    assert "seed has no effect" in warning


def test_commands_print_searcher_warning_once(project):
    project.write("t.py", "def train(config):\n    yield {'score': config['x']}")
    project.write(
        "spec.yaml",
        """
        run: t.py:train
        config: {x: {uniform: [0, 1]}}
        metric: score
        mode: max
        search_alg: {type: auto, grace_period: 2}
        scheduler: fifo
        """,
    )
    for command in ("run", "validate"):
        assert project.run_cli(command, "spec.yaml").stderr.count("grace_period has no effect") == 1
