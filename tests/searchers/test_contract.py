"""The contract of every searcher."""

import math
import statistics
from collections import Counter

import cloudpickle
import pytest

from tests.support.search_jobs import (
    CONDITIONAL_SPACE,
    compute_distance,
    compute_result,
    get_configs,
    make_optuna_param,
    run_until,
    simulate_search,
)
from tunecli.model.errors import TuneError
from tunecli.model.trial import Status
from tunecli.searchers.catalog import BUILT_IN, build_searcher

OPTIONS = {"nsga2": {"population_size": 8}}
OPTUNA_SEARCHERS = ("tpe", "cmaes", "nsga2")


def parametrize_searchers(*excluded_names):
    values = {name: {"type": name, **OPTIONS.get(name, {})} for name in BUILT_IN}
    return pytest.mark.parametrize(
        "searcher",
        [
            make_optuna_param(value, name)
            if name in OPTUNA_SEARCHERS
            else pytest.param(value, id=name)
            for name, value in values.items()
            if name not in excluded_names
        ],
    )


every_searcher = parametrize_searchers()
every_adaptive_searcher = parametrize_searchers("random", "qmc")
# A genetic mutation resamples a gene from its full range.
every_model_based_searcher = parametrize_searchers("random", "qmc", "genetic")


def compute_late_median_loss(simulation, loss=compute_distance):
    return statistics.median(map(loss, get_configs(simulation)[-15:]))


@every_searcher
def test_searcher_gives_each_combination_num_samples(searcher):
    config = CONDITIONAL_SPACE | {"g": {"grid_search": [1, 2]}}
    variants = {"base": {}, "shifted": {"x": {"uniform": [10, 11]}}}
    simulation = simulate_search(
        searcher, config=config, variants=variants, num_samples=7, simulation_options={"workers": 3}
    )
    assert simulation.state.planned_trial_count == 28
    combination_counts = Counter(
        (trial.point.variant, trial.config["g"]) for trial in simulation.run().state.trials
    )
    assert combination_counts == {(variant, g): 7 for variant in variants for g in (1, 2)}
    assert all(
        (trial.config["x"] >= 10) == (trial.point.variant == "shifted")
        for trial in simulation.state.trials
    )


@every_searcher
def test_searcher_keeps_bounds_types_and_branches(searcher):
    config = CONDITIONAL_SPACE | {
        "q": {"quniform": [0, 1, 0.25]},
        "n": {"qlograndint": [2, 64, 2]},
        "z": {"randn": [0, 1]},
        "twice": {"eval": "spec.config.x * 2"},
    }
    for resolved in get_configs(simulate_search(searcher, config=config, num_samples=16).run()):
        assert -5 <= resolved["x"] < 5 and resolved["twice"] == resolved["x"] * 2
        assert resolved["q"] in (0, 0.25, 0.5, 0.75, 1) and abs(resolved["z"]) < 5
        assert type(resolved["n"]) is int and resolved["n"] in range(2, 65, 2)
        assert set(resolved["model"]) in ({"kind", "depth"}, {"kind", "y", "act"})


@every_searcher
@pytest.mark.parametrize(
    "config", [{"x": 1}, {"x": {"choice": [1, 2]}}, {"x": {"eval": "random.random()"}}]
)
def test_searcher_meets_num_samples_in_degenerate_space(searcher, config):
    simulation = simulate_search(
        searcher, lambda trial, _: {"loss": trial.config["x"]}, config, num_samples=12
    ).run()
    assert simulation.state.count_by_status() == {"TERMINATED": 12}


@every_searcher
def test_searcher_configs_depend_on_seed(searcher):
    first, repeated, other = (
        get_configs(
            simulate_search(searcher, num_samples=12, simulation_options={"seed": seed}).run()
        )
        for seed in (1, 1, 2)
    )
    assert first == repeated != other


@every_searcher
def test_searcher_runs_points_to_evaluate_first(searcher):
    initial_points = [
        {"x": 2, "model": {"kind": "tree", "depth": 3}},
        {"x": 40.0},
        {"model": {"y": 1}},
    ]
    simulation = simulate_search(
        searcher | {"points_to_evaluate": initial_points}, config=CONDITIONAL_SPACE, num_samples=13
    ).run()
    configs = get_configs(simulation)
    assert len(configs) == 13
    assert (configs[0], configs[1]["x"], configs[2]["model"]) == (initial_points[0], 40, {"y": 1})
    assert all(-5 <= config["x"] <= 5 or config == configs[1] for config in configs)


@every_searcher
def test_searcher_repeats_no_startup_config_after_resume(searcher):
    simulation = simulate_search(searcher, num_samples=9, simulation_options={"workers": 2})
    for count in (2, 4, 7):
        run_until(
            simulation, lambda simulation, count=count: len(simulation.state.trials) >= count
        ).kill_and_resume()
    assert len({(config["x"], config["y"]) for config in get_configs(simulation.run())[:7]}) == 7
    assert simulation.state.count_by_status() == {"TERMINATED": 9}


@every_searcher
def test_searcher_runs_only_missing_points_after_extension(searcher):
    config = CONDITIONAL_SPACE | {"g": {"grid_search": [1]}}
    simulation = simulate_search(searcher, config=config, num_samples=3).run()
    initial_configs = get_configs(simulation)
    simulation.spec |= {"num_samples": 5, "config": config | {"g": {"grid_search": [0, 1]}}}
    simulation.kill_and_resume()
    assert get_configs(simulation.run())[:3] == initial_configs
    assert Counter(config["g"] for config in get_configs(simulation)) == {0: 5, 1: 5}


@every_searcher
@pytest.mark.parametrize("loss", [math.nan, math.inf, -1e308, 1.0, None])
def test_searcher_tolerates_degenerate_results(searcher, loss):
    def train(trial, _):
        return {} if loss is None else {"loss": loss if trial.index % 5 or loss == 1 else 1e308}

    assert simulate_search(searcher, train, num_samples=13).run().state.count_by_status() == {
        "TERMINATED": 13
    }


@every_searcher
def test_searcher_finishes_when_every_trial_fails(searcher):
    simulation = simulate_search(searcher, num_samples=12)
    while simulation.processes:
        simulation.fail_trial(next(iter(simulation.processes)))
    assert simulation.run().state.count_by_status() == {"ERROR": 12}


@every_searcher
def test_searcher_instance_is_picklable_and_reusable(searcher):
    instance = cloudpickle.loads(cloudpickle.dumps(build_searcher(searcher, ".")))
    simulations = [
        simulate_search(value, num_samples=4).run() for value in (instance, instance, searcher)
    ]
    assert get_configs(simulations[0]) == get_configs(simulations[1]) == get_configs(simulations[2])


@every_adaptive_searcher
def test_adaptive_searcher_requires_metric(searcher):
    simulation = simulate_search("random")
    simulation.spec = {"run": "simulated", "search_alg": searcher}
    with pytest.raises(TuneError, match="metric"):
        simulation.kill_and_resume()


@every_adaptive_searcher
@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_adaptive_searcher_converges_across_kills(searcher, mode, sign):
    def train(trial, _):
        return {"loss": sign * compute_distance(trial.config)}

    count = 25 if searcher["type"] in ("gp", "auto") else 50
    simulation = simulate_search(searcher, train, mode=mode, num_samples=count)
    for fraction in (0.4, 0.7):
        run_until(
            simulation,
            lambda simulation, fraction=fraction: len(simulation.state.trials) >= count * fraction,
        ).kill_and_resume()
    assert compute_late_median_loss(simulation.run()) < 2.5  # Random configs: about 8.


@every_model_based_searcher
def test_model_based_searcher_avoids_failing_region(searcher):
    simulation = simulate_search(searcher, num_samples=40)
    while simulation.run_step():
        for index in [
            index
            for index, process in simulation.processes.items()
            if process.trial.config["x"] < 0
        ]:
            simulation.fail_trial(index)
    assert sum(trial.status is Status.ERROR for trial in simulation.state.trials[-20:]) <= 5


@every_model_based_searcher
def test_model_based_searcher_avoids_nan_region(searcher):
    def train(trial, iteration):
        return {"loss": math.nan} if trial.config["x"] < 0 else compute_result(trial, iteration)

    simulation = simulate_search(searcher, train, num_samples=35).run()
    assert (
        sum(config["x"] < 0 for config in get_configs(simulation)[-25:]) <= 8
    )  # Random configs: about 12.


@every_adaptive_searcher
def test_adaptive_searcher_uses_mean_of_repeats(searcher):
    def train(trial, _):
        noise = 100 * trial.config["x"] * (1 if trial.repeat else -1)
        return {"loss": round(compute_distance(trial.config)) + round(noise)}

    def train_without_noise(trial, _):
        return {"loss": round(compute_distance(trial.config))}

    simulations = [
        simulate_search(searcher, function, num_samples=14, repeats=2).run()
        for function in (train, train_without_noise)
    ]
    assert len(get_configs(simulations[0])) == 28
    assert get_configs(simulations[0]) == get_configs(simulations[1])


@parametrize_searchers("genetic")
def test_searcher_gives_concurrent_trials_distinct_configs(searcher):
    simulation = simulate_search(searcher, num_samples=24, simulation_options={"workers": 6}).run()
    assert len({(config["x"], config["y"]) for config in get_configs(simulation)[-6:]}) >= 4


@parametrize_searchers("auto")
@pytest.mark.parametrize("scheduler", ["asha", "hyperband"])
def test_searcher_works_with_scheduler(searcher, scheduler):
    scheduler_options = {"type": scheduler, "max_t": 9}
    simulation = simulate_search(
        searcher,
        iterations=9,
        scheduler=scheduler_options,
        num_samples=14,
        simulation_options={"workers": 2},
    )
    assert simulation.run().state.count_by_status() == {"TERMINATED": 14}
    assert min(trial.rows for trial in simulation.state.trials) < 9


@parametrize_searchers("random", "qmc", "genetic", "cmaes")
def test_searcher_spreads_along_pareto_front(searcher):
    def train(trial, _):
        x = trial.config["x"]
        penalty = (math.log10(trial.config["y"]) + 2) ** 2
        return {"a": abs(x) + penalty, "b": -abs(x - 2) - penalty}

    simulation = simulate_search(
        searcher, train, metric=["a", "b"], mode=["min", "max"], num_samples=45
    ).run()
    on_front = [config["x"] for config in get_configs(simulation)[-20:] if -0.5 < config["x"] < 2.5]
    assert len(on_front) >= 11  # Random configs: about 6.
    assert max(on_front) - min(on_front) > 0.8
