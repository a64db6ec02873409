import json

import pytest

import tunecli as tune
from tunecli.searchers import BasicVariantGenerator


def test_ray_program_runs_with_reporter_constant_grid_and_metric_analysis(tmp_path):
    def train(config):
        for value in (3, 1, 2):
            tune.report(acc=value)

    with pytest.warns(UserWarning, match="metric_columns"):
        analysis = tune.run(
            train,
            config={"a": tune.grid_search([1, 2]), "x": tune.uniform(0, 1)},
            num_samples=2,
            search_alg=BasicVariantGenerator(constant_grid_search=True),
            progress_reporter=tune.CLIReporter(metric_columns=["acc"]),
            local_dir=tmp_path,
            verbose=0,
        )
    values = [trial.config["x"] for trial in analysis.trials]
    assert values[0] == values[1] != values[2] == values[3]
    expected = {"max": 3, "min": 1, "last": 2, "avg": 2, "last-5-avg": 2, "last-10-avg": 2}
    assert analysis.trials[0].metric_analysis["acc"] == expected


@pytest.mark.parametrize(
    ("statement", "replacement"),
    [
        ("from tunecli.searchers import Repeater", "repeats="),
        ("import tunecli; tunecli.track.log(acc=1)", "tunecli.report"),
    ],
)
def test_missing_ray_name_error_has_replacement(statement, replacement):
    with pytest.raises(ImportError, match=replacement):
        exec(statement)


def test_object_address_in_ray_config_is_not_varied(tmp_path):
    for index in range(2):
        directory = tmp_path / f"PPO_{index}"
        directory.mkdir()
        config = {"lr": index, "policy": f"<function pick at 0x7f0{index}a0>"}
        (directory / "params.json").write_text(json.dumps(config))
        (directory / "result.json").write_text('{"reward": 1, "done": true}\n')
    trials = tune.ExperimentAnalysis(tmp_path).trials
    assert [trial.evaluated_params for trial in trials] == [{"lr": 0}, {"lr": 1}]
