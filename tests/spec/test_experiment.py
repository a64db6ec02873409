import copy
import functools
from collections import OrderedDict
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tunecli.model import file_names
from tunecli.model.errors import TuneError
from tunecli.model.objectives import Objective
from tunecli.model.plan import Script
from tunecli.model.stopping import Plateau, Threshold
from tunecli.spec.diagnostics import SpecError
from tunecli.spec.domains import grid_search, uniform
from tunecli.spec.experiment import Experiment, convert_to_experiment_list
from tunecli.spec.loader import apply_resume_overrides, load_experiments
from tunecli.store import paths


def train(config):
    yield config


def make_settings(**keys):
    return Experiment("e", **keys).build_plan(0).get_settings({})


def test_spec_error_has_location_source_line_and_hint(get_spec_error):
    assert get_spec_error("cartpole:\n  run: f\n  num_sample: 4") == (
        "spec.yaml:3:3: unknown key 'num_sample' in experiment 'cartpole'\n"
        "  3 |   num_sample: 4\n"
        "Did you mean 'num_samples'?"
    )


def test_load_reports_all_errors_together(get_spec_error):
    message = get_spec_error("""
        a:
          run: f
          repeat: 0
          scheduler: {type: asha, grace: 2}
          search_alg: tep
          stop: {loss: 0.1}
          config:
            lr: {loguniform: [0, 1]}
        b:
          config: {x: {eval: 1 / 0}}
    """)
    locations = sorted(paragraph.split(": ")[0] for paragraph in message.split("\n\n"))
    lines = ["3:3", "4:27", "5:3", "6:10", "8:5", "9:1", "10:16"]
    assert locations == sorted(f"spec.yaml:{line}" for line in lines)
    assert "'grace_period'?" in message
    assert "'tpe'?" in message


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("num_trials: 2", "Use 'num_samples'"),
        ("loggers: [a]", "Use 'callbacks'"),
        ("repeat: 2, num_samples: 3", "one setting, but they differ"),
        ("checkpoint_config: {num_to_kep: 1}", "Did you mean 'num_to_keep'?"),
        ("command: x", "not both"),
        ("metrics_from: x", "only to an experiment with a 'command'"),
        ("metric: a", "needs a direction"),
        ("mode: max", "needs a metric"),
        ("metric: [a, b, c], mode: [max, min]", "3 metrics but 2 modes"),
        ("keep_checkpoints_of_best: 1", "needs one metric"),
        ("num_samples: 0", "-1 for unlimited"),
        ("num_samples: true", "an integer, not true"),
        ("repeats: {grid_search: [1, 2]}", "cannot be searched"),
        ("fail_fast: true, max_failures: 1", "no retry could happen"),
        ("local_dir: 's3://b'", "upload_dir"),
        ("stop: {a: .nan}", "must be a number"),
        ("stop: {a: {bellow: 1}}", "Did you mean 'below'?"),
        ("stop: {a: {plateau: {metric_threshold: 1}}}", "needs a mode"),
        ("stop: {repeats: 2, b: {seed: 1}}", "check its indentation"),
        ("stop: training_iteration", "file.py:name"),
        ("stop: {t: 1}, metric: t, mode: min", "is minimised"),
        ("pass_criteria: {val/rmse: 1}", "{below: 1} or {above: 1}"),
        ("checkpoint_score_attr: valLoss", "'min-valLoss' or 'max-valLoss'"),
        ("checkpoint_score_attr: a.b, metric: a/b, mode: min", "ranks by max, but mode is min"),
        ("checkpoint_freq: {grid_search: [1, -2]}", "at least 0, not -2"),
        ("resources_per_trial: {cpu: {uniform: [-1, 1]}}", "at least 0"),
        ("config: {a: {grid_search: []}}", "at least one value"),
        ("config: {a: {grid_search: 3}}", "a list of values"),
        ("config: {a: {Grid-Search: [3]}}", "Did you mean 'grid_search'?"),
        ("config: {a: {eval: true}}", "{literal: ...}"),
        ("variants: {a: {grid_search: [{x: 1}]}}", "must give config keys"),
        ("callbacks: [tensorbord]", "Did you mean 'tensorboard'?"),
        ("env_vars: {V: 3.10}", "put it in quotes"),
        ("name: ' '", "cannot name an experiment"),
    ],
)
def test_load_rejects_invalid_keys(get_spec_error, keys, cause):
    assert cause in get_spec_error(f"{{run: f, {keys}}}")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"command": "a 'b"}, "no closing quotation"),
        ({"command": "a && b"}, "without a shell"),
        ({"command": "X=1 a"}, "env_vars"),
        ({"command": " "}, "command must be"),
        ({"command": "a", "metrics_from": "(?P<a>"}, "not a valid pattern"),
        ({"command": "a", "metrics_from": r"loss (\S+)"}, "no named group"),
    ],
)
def test_experiment_rejects_invalid_script_keys(keys, cause):
    with pytest.raises(SpecError, match=cause):
        Experiment("e", **keys)


def test_command_is_split_before_placeholder_substitution(load_spec):
    script = make_settings(
        command="a '|' \\\n --n 'b {c}'", metrics_from="(?P<x>.)", resume_args="-r 1"
    )
    assert script.run == Script(("a", "|", "--n", "b {c}"), ("(?P<x>.)",), None, ("-r", "1"))
    assert load_spec("command: [a, 3, {lr}]").get_distinct_settings()[0].run.words == (
        "a",
        "3",
        "{lr}",
    )


def test_from_json_translates_aliases_without_modifying_input():
    spec = {
        "alg": "PPO",
        "env": "A",
        "param_space": {"env": "B"},
        "repeat": 2,
        "resources": {"cpu": 2, "driver_cpu_limit": 1},
        "storage_path": "s3://bucket",
        "stop": {"use_pytorch": False, "t": 1},
        "checkpoint_config": {
            "num_to_keep": 2,
            "checkpoint_score_attribute": "loss",
            "checkpoint_score_order": "min",
        },
        "failure_config": {"max_failures": 3},
    }
    before = copy.deepcopy(spec)
    experiment = Experiment.from_json("e", spec)
    assert spec == before
    assert experiment.spec == {
        "run": "PPO",
        "config": {"env": "A"},
        "num_samples": 2,
        "resources_per_trial": {"cpu": 2},
        "upload_dir": "s3://bucket",
        "stop": {"t": 1},
        "keep_checkpoints_num": 2,
        "checkpoint_score_attr": "min-loss",
        "max_failures": 3,
    }
    subjects = ["'run'", "'repeats'", "'resources_per_trial'", "driver_cpu", "env 'A'", "use_pyt"]
    assert all(word in note for word, note in zip(subjects, experiment.notes, strict=True))


def test_trial_settings_derive_from_spec():
    found = make_settings(
        run="f",
        metric="loss",
        mode="min",
        stop={"n": 3, "done": True, "neg_mean_loss": 0, "loss": {"below": 0.1, "plateau": {}}},
        resources_per_trial={"extra_cpu": 2, "gpu": 0, "custom_resources": {"tpu": 0.5}},
        max_failures=-5,
    )
    assert found.stop.thresholds == (
        Threshold("n", 3),
        Threshold("done", 1),
        Threshold("neg_mean_loss", 0),
        Threshold("loss", 0.1, below=True),
    )
    assert found.stop.plateaus == (Plateau("loss", mode="min"),)
    assert found.resources == {"cpu": 3, "tpu": 0.5}
    assert (found.checkpoint_score, found.max_failures) == (Objective("loss", "min"), -1)


def test_trial_settings_follow_grid_values():
    experiment = Experiment(
        "e",
        grid_search(["f", "g"]),
        config={"workers": grid_search([1, 4])},
        stop={"n": grid_search([5, 6]), "t": 9},
        resources_per_trial={"cpu": {"eval": "1 + spec.config.workers"}, "gpu": uniform(0.25, 1)},
    )
    all_settings = experiment.get_distinct_settings()
    assert {(item.run, item.resources["cpu"]) for item in all_settings} == {("f", 2), ("g", 5)}
    assert {round(item.resources["gpu"], 6) for item in all_settings} == {0.25, 1}
    plan, point = experiment.build_plan(0), next(experiment.space.iterate_points(0, 0))
    assert point.overrides["stop"] == {"n": 5}
    assert plan.get_settings(point.overrides) is plan.get_settings(copy.deepcopy(point.overrides))
    assert plan.get_settings(point.overrides).stop.get_keys() == ["n", "t"]
    assert plan.get_settings({}).stop.get_keys() == ["t"]


def test_get_setting_falls_back_to_schema_default():
    experiment = Experiment("e", "f", sync_on_checkpoint=False)
    assert experiment.get_setting("sync_on_checkpoint") is False
    assert experiment.get_setting("sync_to_driver") is True
    assert experiment.get_setting("upload_dir") is None
    experiment.get_setting("env_vars")["A"] = "1"
    assert experiment.get_setting("env_vars") == {}
    with pytest.raises(KeyError):
        experiment.get_setting("unknown_key")


def test_build_plan_sets_seed_samples_and_objectives():
    plan = Experiment("e", "f", num_samples=-1, metric=["a", "b"], mode="max").build_plan(7)
    assert (plan.seed, plan.num_samples, plan.has_explicit_num_samples) == (7, None, True)
    assert plan.objectives == (Objective("a", "max"), Objective("b", "max"))
    assert not Experiment("e", "f").build_plan(0).has_explicit_num_samples


@pytest.mark.parametrize(
    "keys",
    [
        {"scheduler": {"type": "asha", "reward_attr": "a"}},
        {"scheduler": {"type": "asha", "mode": "Max"}, "metric": "a"},
        {"search_alg": SimpleNamespace(metric="a", mode="max")},
    ],
)
def test_objective_is_inferred_from_scheduler_or_searcher(keys):
    assert Experiment("e", "f", **keys).build_plan(0).objective == Objective("a", "max")


def test_experiment_preserves_python_object_identity():
    array, table, callback = np.zeros(3), OrderedDict(a=1), object()
    experiment = Experiment(
        run=train,
        config={"array": array, "table": table, "pick": grid_search([array, train])},
        stop=[train],
        callbacks=(callback,),
        trial_name_creator=train,
        time_budget_s=timedelta(minutes=1),
        num_samples=np.int64(2),
        local_dir=Path("out"),
    )
    first, second = (point.config for point in experiment.space.iterate_points(0, 0))
    assert first["array"] is first["pick"] is array
    assert first["table"] is table
    assert second["pick"] is train
    assert experiment.spec["callbacks"] == [callback]
    assert [experiment.spec[k] for k in ("time_budget_s", "num_samples", "local_dir")] == [
        60,
        2,
        "out",
    ]
    assert experiment.get_distinct_settings()[0].stop.functions == (train,)
    assert Experiment.from_json("train", experiment.spec) == experiment


def test_experiment_rejects_cyclic_config():
    config = {}
    config["again"] = config
    with pytest.raises(SpecError, match="contain themselves"):
        Experiment("e", "f", config=config)


def test_experiment_directory_is_dated_only_for_unnamed_callable():
    runs = [train, lambda config: 0, functools.partial(train), "a.py:fit"]
    named = [
        (item.name, item.has_dated_directory)
        for item in [*(Experiment(run=r) for r in runs), Experiment("e", train)]
    ]
    assert named == [
        ("train", True),
        ("lambda", True),
        ("train", True),
        ("fit", False),
        ("e", False),
    ]


def test_convert_to_experiment_list_accepts_only_documented_forms():
    experiment = Experiment("a", "f")
    assert convert_to_experiment_list(None) == []
    for form in (experiment, [experiment], {"a": {"run": "f"}}):
        assert convert_to_experiment_list(form) == [experiment]
    for invalid in ("a", [{"run": "f"}], {"a": {}}, {"a": 3}):
        with pytest.raises(TuneError):
            convert_to_experiment_list(invalid)


def test_format_error_locates_original_key(load_spec):
    experiment = load_spec("e:\n  alg: f\n  env: A", "seed=1")
    assert experiment.format_error(("run",), "no") == "spec.yaml:2:3: no\n  2 |   alg: f"
    assert experiment.format_error(("config", "env"), "no").startswith("spec.yaml:3:3")
    assert apply_resume_overrides(experiment, []).format_error(("seed",), "no") == "--set seed: no"


def test_only_option_skips_errors_of_other_experiments(tmp_path):
    path = tmp_path / "s.yaml"
    path.write_text("first: {run: f}\nrun: {run: g}\nbroken: {}")
    assert [item.name for item in load_experiments([path], only=["run", "first"])] == [
        "first",
        "run",
    ]
    with pytest.raises(SpecError, match="Did you mean 'first'"):
        load_experiments([path], only=["frist"])
    with pytest.raises(SpecError, match="two experiments are named 'first'"):
        load_experiments([path, path], only=["first"])


SET_BASE = """
    run: f
    env: A
    repeat: 2
    scheduler: asha
    stop: {eval/acc: 1}
    config: {lr: {uniform: [0, 1]}, model: {depth: 1, sizes: [1, 2]}, a.b: 1}
"""


@pytest.mark.parametrize(
    ("override", "path", "value"),
    [
        ("config.lr=1e-4", ["config", "lr"], 1e-4),
        ("config.lr=''", ["config", "lr"], ""),
        ("config.lr=a=b", ["config", "lr"], "a=b"),
        ("config.lr=null", ["config", "lr"], None),
        ("config.lr={grid_search: [1]}", ["config", "lr"], {"grid_search": [1]}),
        ("config/model={depth: 2}", ["config", "model"], {"depth": 2}),
        ("config.model/sizes.1=5", ["config", "model", "sizes"], [1, 5]),
        ("config.a.b=2", ["config", "a.b"], 2),
        ("config.new.key=2", ["config", "new"], {"key": 2}),
        ("config.env=B", ["config", "env"], "B"),
        ("env=B", ["config", "env"], "B"),
        ("num_samples=3", ["num_samples"], 3),
        ("resources.gpu=1", ["resources_per_trial"], {"gpu": 1}),
        ("checkpoint_config.num_to_keep=4", ["keep_checkpoints_num"], 4),
        ("scheduler.max_t=9", ["scheduler"], {"type": "asha", "max_t": 9}),
        ("stop.eval.acc=2", ["stop"], {"eval/acc": 2}),
        ("stop.eval.acc=null", ["stop"], {}),
        ("stop.val/loss.below=2", ["stop", "val/loss"], {"below": 2}),
    ],
)
def test_set_replaces_the_value_at_a_path(load_spec, override, path, value):
    for experiment in (
        load_spec(SET_BASE, override),
        apply_resume_overrides(load_spec(SET_BASE), [override]),
    ):
        assert functools.reduce(dict.get, path, experiment.spec) == value


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("lr=1", "Did you mean 'config.lr'?"),
        ("config.lr", "PATH=VALUE"),
        ("config..lr=1", "PATH=VALUE"),
        ("config.lr=[1", "--set config.lr: "),
        ("config.lr=#1", "Put quotes"),
        ("config.lr.x=1", "has no 'x'"),
        ("config.model.sizes.2=1", "has no '2'"),
        ("repeats=0", "--set repeats: repeats must be at least 1"),
    ],
)
def test_set_rejects_invalid_override(get_spec_error, override, cause):
    assert cause in get_spec_error(SET_BASE, override)


def test_set_warns_of_likely_mistake(load_spec):
    assert "Did you mean 'depth'?" in load_spec(SET_BASE, "config.model.dept=3").notes[-1]
    shadowed = load_spec("run: f\nvariants: {big: {n: 2}}", "config.n=3")
    assert "keep their own n: ['big']" in shadowed.notes[-1]


@pytest.mark.parametrize(
    ("spec", "overrides", "config"),
    [
        ("env: A\nconfig: {x: 1}", ["config={y: 2}"], {"y": 2, "env": "A"}),
        ("env: A\nconfig: {grid_search: [{x: 1}]}", ["config={y: 2}"], {"y": 2, "env": "A"}),
        ("env: A", ["config={env: B}"], {"env": "B"}),
        ("env: A", ["param_space={y: 2}"], {"y": 2, "env": "A"}),
        ("env: A", ["config={choice: [{}, {env: B}]}"], {"choice": [{"env": "A"}, {"env": "B"}]}),
        ("env: A", ["config=null"], {"env": "A"}),
        ("config: {x: 1}", ["env=B", "config={y: 2}"], {"y": 2, "env": "B"}),
        ("config: {env: A}", ["config={y: 2}"], {"y": 2}),
    ],
)
def test_set_config_inherits_top_level_env(load_spec, spec, overrides, config):
    assert load_spec(f"run: f\n{spec}", *overrides).spec["config"] == config


def test_set_rejects_computed_config_with_top_level_env(get_spec_error):
    assert "env cannot be moved" in get_spec_error("run: f\nenv: A", "config={eval: '{}'}")


@pytest.mark.parametrize(
    "name",
    [
        *(
            file_names.PARAMS,
            file_names.RESULTS,
            file_names.PROGRESS,
            file_names.REWOUND,
            file_names.ERROR,
            file_names.EXPORTS,
        ),
        *(
            file_names.QUARANTINE_DIRECTORY,
            paths.format_checkpoint_name(3),
            "Result.JSON",
            "./result.json",
        ),
        *("trial_config.json", "checkpoint/log", "checkpoint_000003_2", ".partial_log"),
        *("../journal.jsonl", "..", "/tmp/log", "a/../../log"),
    ],
)
def test_log_to_file_rejects_reserved_and_escaping_paths(load_spec, get_spec_error, name):
    assert "log_to_file" in get_spec_error("run: f", f"log_to_file={name}")
    assert name in get_spec_error("run: f", f"log_to_file=[out.txt, {name}]")
    assert load_spec("run: f", f"log_to_file=[{file_names.OUTPUT}, logs/result.json]")


def test_trial_settings_distinguish_lambdas_in_grid():
    rules = [[lambda *_: True], [lambda *_: False]]
    experiment = Experiment("e", "f", stop=grid_search(rules))
    settings_for = experiment.build_plan(0).get_settings
    found = [settings_for(point.overrides) for point in experiment.space.iterate_points(0, 0)]
    assert [list(item.stop.functions) for item in found] == rules
