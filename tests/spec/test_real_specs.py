"""Specs that other people wrote for Ray."""

import json

import pytest

from tunecli.spec.diagnostics import SpecError
from tunecli.spec.experiment import Experiment
from tunecli.spec.loader import load_experiments


def test_real_specs_match_ray_and_round_trip(test_data):
    expected = json.loads((test_data / "specs.expected.json").read_text())
    assert len(expected) == len(list((test_data / "specs").iterdir()))
    for file, outcome in expected.items():
        if "refused" in outcome:
            with pytest.raises(SpecError, match=outcome["refused"]):
                load_experiments([test_data / "specs" / file])
            continue
        experiments = load_experiments([test_data / "specs" / file])
        assert [experiment.name for experiment in experiments] == list(outcome["experiments"])
        for experiment in experiments:
            expected_experiment = outcome["experiments"][experiment.name]
            configs = [point.config for point in experiment.space.iterate_points(0, 0)]
            assert (
                len(configs) * experiment.build_plan(0).num_samples
                == expected_experiment["trial_count"]
            ), file
            assert json.loads(json.dumps(configs)) == expected_experiment.get("configs", configs), (
                file
            )
            again = Experiment.from_json(experiment.name, experiment.spec, experiment.base_dir)
            assert (again, again.notes) == (experiment, []), file
