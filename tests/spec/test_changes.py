import pytest

from tunecli.spec.changes import check_extension
from tunecli.spec.diagnostics import SpecError
from tunecli.spec.loader import apply_resume_overrides
from tunecli.spec.pinning import pin_to_point

SPEC = """
    run: {grid_search: [f, g]}
    seed: 1
    num_samples: 2
    repeats: 3
    metric: score
    mode: max
    search_alg: random
    stop: {n: 5, t: {grid_search: [1, 2]}}
    variants: {small: {}, big: {width: {grid_search: [8]}}}
    config:
      lr: {uniform: [0, 1]}
      model: {depth: {grid_search: [1, 2]}, bias: true}
      opt: {choice: [sgd, {grid_search: [adam]}]}
      raw: {literal: {eval: as it is}}
"""


@pytest.mark.parametrize(
    ("override", "changed"),
    [
        ("seed=null", []),
        ("search_alg=null", []),
        ("search_alg={type: random}", []),
        ("num_samples=3", ["num_samples"]),
        ("num_samples=-1", ["num_samples"]),
        ("repeats=4", ["repeats"]),
        ("stop.n=9", ["stop"]),
        ("stop.other=9", ["stop"]),
        ("stop.t={grid_search: [1, 2, 3]}", ["stop"]),
        ("time_budget_s=9", ["time_budget_s"]),
        ("resources_per_trial.cpu=2", ["resources_per_trial"]),
        ("max_failures=2", ["max_failures"]),
        ("run={grid_search: [f, g, h]}", ["run"]),
        ("config.model.depth={grid_search: [3, 2, 1]}", ["config"]),
        ("config.opt={choice: [sgd, {grid_search: [lion, adam]}]}", ["config"]),
        ("variants.new={width: 1}", ["variants"]),
        ("variants.big.width={grid_search: [8, 9]}", ["variants"]),
    ],
)
def test_extension_keeps_every_point(load_spec, override, changed):
    old = load_spec(SPEC)
    new = apply_resume_overrides(old, [override])
    assert check_extension(old, new) == changed
    points = {point.key: point for point in new.space.iterate_points(1, 0)}
    assert all(points[point.key] == point for point in old.space.iterate_points(1, 0))


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("seed=2", "seed changed from 1 to 2"),
        ("num_samples=1", "num_samples fell"),
        ("repeats=null", "repeats fell"),
        ("metric=other", "metric changed"),
        ("search_alg=tpe", "search_alg.type changed"),
        ("env_vars.A=b", "env_vars.A was added"),
        ("run=f", "run changed"),
        ("config.lr={uniform: [0, 2]}", "config.lr changed"),
        ("config.new=1", "config.new was added"),
        ("config.model.bias=1", "config.model.bias changed from true to 1"),
        ("config.model.bias={grid_search: [true, false]}", "config.model.bias changed"),
        ("config.model.depth={grid_search: [1, 3]}", "config.model.depth lost the grid value 2"),
        ("config.opt={choice: [sgd, {grid_search: [adam]}, lion]}", "config.opt changed"),
        ("variants={small: {}}", "variants.big was removed"),
        ("variants.small.width=1", "variants.small.width was added"),
        ("stop.t=3", "stop.t is no longer searched"),
        ("stop.n={grid_search: [5, 6]}", "stop.n is newly searched"),
    ],
)
def test_check_extension_names_invalid_change(load_spec, override, named):
    with pytest.raises(SpecError, match=named):
        check_extension(load_spec(SPEC), load_spec(SPEC, override))


def test_resume_keeps_env_in_new_config(project):
    project.write("t.py", "def train(config): return {}")
    project.write("spec.yaml", "run: t.py:train\nenv: E\nconfig: {x: {grid_search: [1]}}")
    project.run_cli("run", "spec.yaml")
    project.run_cli("resume", "--set", "config={x: {grid_search: [1, 2]}}")
    trials = project.run_cli_json("status")["experiments"][0]["trials"]
    assert [trial["config"] for trial in trials] == [{"x": 1, "env": "E"}, {"x": 2, "env": "E"}]


def test_resume_inherits_no_env_when_configs_differ(load_spec):
    old = load_spec("run: f\nconfig: {grid_search: [{env: A}, {env: B}]}")
    new = apply_resume_overrides(old, ["config={grid_search: [{env: A}, {env: B}, {}]}"])
    assert new.spec["config"] == {"grid_search": [{"env": "A"}, {"env": "B"}, {}]}


def test_resume_rejects_new_name(load_spec):
    with pytest.raises(SpecError, match="keeps its name"):
        apply_resume_overrides(load_spec(SPEC), ["name=other"])


def test_pin_to_point_runs_only_that_point(load_spec):
    experiment = load_spec(SPEC, "scheduler={type: asha, max_t: 27}", "iteration_budget=9")
    best = list(experiment.space.iterate_points(1, 0))[-1]
    again = pin_to_point(experiment, best, ["config.model.bias=false", "repeats=5"])
    [point] = again.space.iterate_points(2, 0)
    assert point.config == best.config | {"model": {"depth": 2, "bias": False}}
    assert (point.variant, point.config["raw"]) == ("big", {"eval": "as it is"})
    assert again.spec["stop"] == {"n": 5, "t": 2}
    assert (again.spec["run"], again.build_plan(0).repeats, again.build_plan(0).num_samples) == (
        "g",
        5,
        1,
    )
    assert again.spec.keys().isdisjoint({"scheduler", "search_alg", "iteration_budget"})
