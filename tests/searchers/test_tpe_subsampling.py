"""A long TPE search subsamples its study."""

import pytest

from tests.support.search_jobs import (
    compute_distance,
    get_best_trial,
    get_configs,
    run_until,
    simulate_search,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def study_snapshots(monkeypatch):
    """For each point, the scores in the study that it came from: None for a running trial."""
    optuna = pytest.importorskip("optuna")
    snapshots = []
    ask = optuna.Study.ask

    def record_and_ask(study):
        if not study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.WAITING]):
            snapshots.append([trial.values for trial in study.get_trials(deepcopy=False)])
        return ask(study)

    monkeypatch.setattr(optuna.Study, "ask", record_and_ask)
    return snapshots


def test_tpe_subsample_keeps_best_and_running_trials(study_snapshots):
    simulation = simulate_search("tpe", num_samples=600, simulation_options={"workers": 3})
    run_until(simulation, lambda simulation: len(simulation.state.trials) >= 570).kill_and_resume()
    assert simulation.run().state.count_by_status() == {"TERMINATED": 600}
    assert 400 <= max(map(len, study_snapshots)) <= 403
    subsampled_indices = [index for index in range(300, 600) if len(study_snapshots[index]) < 260]
    before, after = (
        study_snapshots[subsampled_indices[0] - 1],
        study_snapshots[subsampled_indices[0]],
    )
    best = sorted(filter(None, before))[-10:]
    assert all(scores in after for scores in best) and None in after
    assert len({(config["x"], config["y"]) for config in get_configs(simulation)}) == 600
    assert compute_distance(get_best_trial(simulation).config) < 0.01


def test_tpe_keeps_all_points_with_several_objectives(study_snapshots):
    def train(trial, _):
        return {"loss": compute_distance(trial.config), "size": trial.config["x"]}

    simulate_search(
        "tpe", train, num_samples=410, metric=["loss", "size"], mode=["min", "min"]
    ).run()
    assert list(map(len, study_snapshots)) == list(range(410))
