"""Building searchers, and tests of qmc, points_to_evaluate and ConcurrencyLimiter."""

import inspect
import json
import subprocess
import sys

import pytest

from tests.support.project import REPOSITORY_ROOT
from tests.support.search_jobs import (
    CONDITIONAL_SPACE,
    FLAT_SPACE,
    compute_distance,
    get_configs,
    simulate_search,
)
from tunecli import searchers
from tunecli.model.errors import TuneError
from tunecli.searchers.catalog import BUILT_IN, build_searcher

SCHEMA = json.loads((REPOSITORY_ROOT / "schemas/search_alg.schema.json").read_text())
OPTIONS = {
    rule["if"]["properties"]["type"]["const"]: rule["then"]["properties"]
    for rule in SCHEMA["else"]["allOf"]
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_searcher_options_match_schema(name):
    searcher_class = getattr(searchers, BUILT_IN[name].partition(":")[2])
    parameters = {}
    for base in reversed(searcher_class.__mro__[:-1]):
        parameters |= inspect.signature(base.__init__).parameters
    declared = set(inspect.signature(searcher_class).parameters) - {"common"}
    assert declared <= set(OPTIONS[name]) <= {*parameters, "type"}
    for option, schema in OPTIONS[name].items():
        assert schema["description"]
        assert "default" not in schema or schema["default"] == parameters[option].default


@pytest.mark.parametrize(
    ("value", "pattern"),
    [
        ("geneti", "genetic"),
        ({"type": "gp", "n_startup_trial": 3}, "n_startup_trials"),
        ({"type": "qmc", "qmc_type": "grid"}, "sobol"),
        ({"type": "gp", "points_to_evaluate": [{"xx": 1}]}, "points_to_evaluate: .*'xx'"),
        ({"type": "gp", "metric": "accuracy"}, "metric 'accuracy'.*loss"),
        ("json:dumps", "must extend tunecli.searchers.Searcher"),
    ],
)
def test_build_searcher_rejects_invalid_value(value, pattern):
    with pytest.raises(TuneError, match=pattern):
        simulate_search(value)


def test_searcher_constructor_rejects_invalid_option():
    with pytest.raises(TuneError, match="popsize"):
        searchers.CmaEsSearch(popsize=1)
    with pytest.raises(TuneError, match="param_space"):
        searchers.OptunaSearch(space=print)


def test_adaptive_search_rejects_too_many_combinations():
    config = {name: {"grid_search": list(range(100))} for name in "abcde"}
    with pytest.raises(TuneError, match="at most 10,000"):
        simulate_search("auto", config=config)


def test_missing_optuna_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(TuneError, match=r"\[search\]"):
        simulate_search("tpe")


def test_spec_validation_imports_no_heavy_library():
    code = f"""if True:
        import sys
        from importlib.util import find_spec
        from tunecli.runner.components import build_preview_components
        from tunecli.spec.experiment import Experiment
        for name in ["genetic", "gp", "qmc", "auto"] + ["tpe"] * bool(find_spec("optuna")):
            spec = dict(run="f", metric="loss", mode="min", search_alg=name, config={FLAT_SPACE})
            experiment = Experiment.from_json("example", spec)
            build_preview_components(experiment, experiment.build_plan(0))
        assert not {{"numpy", "scipy", "optuna"}} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("qmc_type", ["sobol", "halton"])
def test_qmc_is_stratified_and_independent_of_workers_and_kills(qmc_type):
    options = {"type": "qmc", "qmc_type": qmc_type}
    serial_configs = get_configs(simulate_search(options, num_samples=16).run())
    assert sorted(int((config["x"] + 5) / 10 * 16) for config in serial_configs) == list(range(16))
    parallel_simulation = simulate_search(
        options, num_samples=16, simulation_options={"workers": 5}
    )
    parallel_simulation.kill_and_resume()
    assert get_configs(parallel_simulation.run()) == serial_configs


def test_initial_point_is_located_in_its_combination():
    best = {"x": 2, "g": "b", "model": {"kind": "net", "y": 0.01, "act": "relu"}}
    options = {"type": "gp", "points_to_evaluate": [best]}
    simulation = simulate_search(
        options, config=CONDITIONAL_SPACE | {"g": {"grid_search": ["a", "b"]}}, num_samples=3
    )
    initial_trial, *others = simulation.run().state.trials
    assert {
        trial.config["g"]
        for trial in others
        if trial.point.memo["cell"] == initial_trial.point.memo["cell"]
    } == {"b"}
    assert sorted(initial_trial.point.memo["shares"].values()) == pytest.approx(
        [0.25, 0.5, 0.7, 0.75]
    )


@pytest.mark.parametrize(("batch", "seconds"), [(False, 6), (True, 9)])
def test_concurrency_limiter_limits_running_points(batch, seconds):
    def train(trial, _):
        return {
            "loss": compute_distance(trial.config),
            "time_this_iter_s": 1 + 2 * (trial.index % 2 == 0),
        }

    limiter = searchers.ConcurrencyLimiter(searchers.BasicVariantGenerator(), 2, batch)
    simulation = simulate_search(limiter, train, num_samples=6, simulation_options={"workers": 8})
    while simulation.run_step():
        assert len(simulation.processes) <= 2
    assert len(get_configs(simulation)) == 6 and seconds <= simulation.now <= seconds + 1


def test_build_searcher_does_not_modify_mapping():
    value = {"type": "gp", "n_startup_trials": 3}
    assert build_searcher(value, ".").n_startup_trials == 3
    assert value == {"type": "gp", "n_startup_trials": 3}


@pytest.mark.slow
def test_user_sampler_repeats_no_config_after_resume():
    import optuna

    searcher = searchers.OptunaSearch(sampler=optuna.samplers.RandomSampler(seed=1))
    simulation = simulate_search(searcher, num_samples=3).run()
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=1))
    assert get_configs(simulation)[0]["x"] == pytest.approx(study.ask().suggest_float("x", -5, 5))
    simulation.spec["num_samples"] = 6
    simulation.kill_and_resume()
    assert len({config["x"] for config in get_configs(simulation.run())}) == 6
