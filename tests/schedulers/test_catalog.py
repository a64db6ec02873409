import json
import subprocess
import sys
from inspect import signature

import pytest

from tests.support.learning_curves import MUTATIONS, build_spec
from tests.support.project import REPOSITORY_ROOT
from tests.support.simulation import Simulation
from tunecli import schedulers
from tunecli.model.errors import TuneError
from tunecli.plugins import import_object
from tunecli.schedulers.catalog import BUILT_IN, RAY_ALIASES, build_scheduler

SCHEMA = json.loads((REPOSITORY_ROOT / "schemas/scheduler.schema.json").read_text())
PBT = {"type": "pbt", "hyperparam_mutations": MUTATIONS}


@pytest.mark.parametrize("name", [*BUILT_IN, *RAY_ALIASES])
def test_scheduler_names_are_case_insensitive(name):
    value = PBT | {"type": "PBT"} if name == "pbt" else name.title()
    scheduler = Simulation(build_spec(value, 1), lambda *_: {}).engine.history.scheduler
    assert type(scheduler) is import_object(BUILT_IN[RAY_ALIASES.get(name, name)])
    assert getattr(schedulers, type(scheduler).__name__) is type(scheduler)


@pytest.mark.parametrize("name", BUILT_IN)
def test_scheduler_options_match_schema_and_docs(name):
    from jsonschema import Draft202012Validator

    *_, rule = (
        rule
        for rule in SCHEMA["allOf"]
        if Draft202012Validator(rule["if"]).is_valid({"type": name})
    )
    schema_options = {
        key: value for key, value in rule["then"]["properties"].items() if key != "type"
    }
    parameters = signature(import_object(BUILT_IN[name])).parameters
    docs = (REPOSITORY_ROOT / "docs/schedulers.md").read_text()
    assert schema_options.keys() == parameters.keys()
    for key, option in schema_options.items():
        assert option["description"] and f"`{key}" in docs
        assert option.get("default") == json.loads(json.dumps(parameters[key].default))


@pytest.mark.parametrize(
    ("value", "pattern"),
    [
        ("ahsa", "asha"),
        ({"max_t": 3}, "type"),
        ({"type": "asha", "maxt": 3}, "max_t"),
        ({"type": "fifo", "max_t": 3}, "max_t"),
        ({"type": "hyperband", "grace_period": 3}, "grace_period"),
        ({"type": "asha", "max_t": 0}, "max_t"),
        ({"type": "asha", "max_t": float("inf")}, "max_t"),
        ({"type": "asha", "reduction_factor": 1}, "reduction_factor"),
        ({"type": "asha", "brackets": 1.5}, "brackets"),
        ({"type": "asha", "promotion": "maybe"}, "promotion"),
        ({"type": "asha", "mode": "most"}, "mode"),
        ({"type": "asha", "reward_attr": "score", "mode": "min"}, "reward_attr"),
        ({"type": "median", "min_samples_required": 0}, "min_samples_required"),
        (PBT | {"quantile_fraction": 0.6}, "quantile_fraction"),
        (PBT | {"perturbation_factors": [1.2]}, "perturbation_factors"),
        (PBT | {"require_attrs": True}, "require_attrs"),
        ("json:JSONDecoder", "must extend"),
    ],
)
def test_build_scheduler_rejects_invalid_option(value, pattern):
    with pytest.raises(TuneError, match=pattern):
        build_scheduler(value, ".")
    with pytest.raises(TuneError, match=pattern):
        Simulation(build_spec(value, 1), None)


@pytest.mark.parametrize(
    ("value", "pattern"),
    [
        ({"type": "asha", "max_t": 3, "grace_period": 4}, "grace_period 4 .* max_t 3"),
        ({"type": "asha", "reduction_factor": 1.0000001}, "reduction_factor 1.0000001 .* 200"),
        ({"type": "hyperband", "reduction_factor": 1.0000001}, "reduction_factor 1.0000001 .* 200"),
    ],
)
def test_scheduler_rejects_incompatible_options(value, pattern):
    with pytest.raises(TuneError, match=pattern):
        Simulation(build_spec(value, 1), None)


def test_reward_attr_sets_metric_and_max_mode():
    scheduler = schedulers.AsyncHyperBandScheduler(reward_attr="reward")
    assert (scheduler.metric, scheduler.mode) == ("reward", "max")


def test_built_in_schedulers_do_not_import_numpy():
    code = "from tunecli.schedulers import *; import sys; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
