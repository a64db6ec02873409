import os

import pytest

from tests.support.analysis_builders import ExperimentBuilder
from tunecli.analysis.experiment_analysis import ExperimentAnalysis
from tunecli.analysis.result_grid import Result, ResultGrid
from tunecli.model.errors import TuneError


@pytest.fixture(scope="module")
def experiment_directory(tmp_path_factory):
    with ExperimentBuilder(
        tmp_path_factory.mktemp("results") / "sweep", [("eval/loss", "min")]
    ) as builder:
        curves = [[5, 1, 4], [4, 3, 2], [9, 9, float("-inf")], [0]]
        for number, curve in enumerate(curves):
            builder.add_trial(
                {"net": {"sizes": (number, 8)}, "odd": number % 2},
                [{"eval": {"loss": loss}, "acc": -loss} for loss in curve],
                error="ValueError: boom" if number == 3 else None,
                checkpoints=(2, 3),
            )
    return builder.path


def test_result_grid_reads_lazily(tmp_path):
    grid = ResultGrid(ExperimentAnalysis(tmp_path / "not yet"))
    with pytest.raises(TuneError, match="does not exist"):
        len(grid)


def test_experiment_analysis_ranks_by_spec_metric(experiment_directory):
    analysis = ExperimentAnalysis(experiment_directory)
    assert analysis.best_config == {"net": {"sizes": (1, 8)}, "odd": 1}
    assert analysis.best_result["eval"]["loss"] == analysis.best_result["eval/loss"] == 2
    assert os.fspath(analysis.best_checkpoint) == str(
        experiment_directory / "00001_trial/checkpoint_000003"
    )
    assert analysis.best_dataframe["eval/loss"].tolist() == [4, 3, 2]
    assert analysis.get_best_trial(scope="all").trial_id == "00000"
    assert analysis.get_best_trial(scope="last-5-avg").trial_id == "00001"
    assert analysis.get_best_trial(filter_nan_and_inf=False).trial_id == "00002"


def test_default_mode_applies_only_to_default_metric(experiment_directory):
    analysis = ExperimentAnalysis(
        experiment_directory, default_metric="eval/loss", default_mode="min"
    )
    with pytest.raises(ValueError, match="mode="):
        analysis.get_best_config("acc")
    with pytest.raises(TuneError, match="The metrics are: eval/loss, acc"):
        analysis.get_best_config("accuracy", "max")
    assert analysis.get_best_config("acc", "min")["net"]["sizes"] == (0, 8)


def test_checkpoint_methods_accept_trial_or_directory(experiment_directory):
    analysis = ExperimentAnalysis(experiment_directory)
    trial = experiment_directory / "00000_trial"
    second = str(trial / "checkpoint_000002")
    third = str(trial / "checkpoint_000003")
    for trial_argument in (analysis.trials[0], trial, str(trial)):
        assert analysis.get_best_checkpoint(trial_argument, "acc", "max").path == second
        assert analysis.get_last_checkpoint(trial_argument).path == third
        assert analysis.get_trial_checkpoints_paths(trial_argument) == [(second, 1), (third, 4)]
    assert analysis.get_best_checkpoint(analysis.trials[3]) is None
    assert ExperimentAnalysis(trial).best_checkpoint.path == second


def test_experiment_analysis_builds_dataframes(experiment_directory):
    analysis = ExperimentAnalysis(experiment_directory)
    assert analysis.dataframe()["training_iteration"].tolist() == [3, 3, 3, 1]
    assert analysis.dataframe("acc", "max")["training_iteration"].tolist() == [2, 3, 3, 1]
    assert analysis.results_df.loc["00001", "config/net/sizes"] == (1, 8)
    assert analysis.trial_dataframes["00000"]["acc"].tolist() == [-5, -1, -4]
    comparison = analysis.compare(at=1, group_by="odd")
    assert comparison.groups[["odd", "mean"]].values.tolist() == [[1, 2], [0, 7]]
    assert comparison.differences["difference"].tolist() == [-5]
    assert analysis.compare(filter="odd==0").trials["id"].tolist() == ["00002", "00000"]


def test_result_grid_exposes_results_errors_and_checkpoints(experiment_directory):
    grid = ResultGrid(ExperimentAnalysis(experiment_directory))
    assert (len(grid), grid.num_errors, grid.num_terminated) == (4, 1, 3)
    assert "ValueError: boom" in str(grid.errors[0]) and grid[0].error is None
    best = grid.get_best_result()
    assert best is grid[1] and best.metrics["config"] == best.config
    assert len(grid.get_dataframe()) == 4
    result = Result.from_path(grid[0].path)
    assert result.checkpoint.path.endswith("checkpoint_000003")
    assert result.get_best_checkpoint("eval/loss", "min").path.endswith("checkpoint_000002")
    assert [metrics["acc"] for _, metrics in result.best_checkpoints] == [-1, -4]
    assert len(result.metrics_dataframe) == 3
