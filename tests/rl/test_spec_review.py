import re

import pytest

from tunecli.model.errors import TuneError
from tunecli.model.plan import RELEASED_RL_BACKEND, TrialSettings
from tunecli.rl.spec_review import review_spec
from tunecli.trainable.base import SpecReview


def run_review(configs, varied=(), algorithm="PPO", **settings):
    configs = [{"env": "CartPole-v1", **config} for config in configs]
    return review_spec(
        algorithm, SpecReview(configs, varied, TrialSettings(run=algorithm, **settings), ".")
    )


def test_review_lists_keys_without_effect_once():
    configs = [{"lr": lr, "framework": "tf", "model": {"lstm_cell_size": 8}} for lr in (0.1, 0.2)]
    outcome = run_review(configs, ["lr"])
    (note,) = outcome.notes
    assert note.endswith("not applied: framework, model/lstm_cell_size")
    assert outcome.backend == "sb3"
    assert run_review([{"lr": 0.1}], export_formats=("model", "checkpoint")).notes == []


def test_review_keeps_sb3_for_values_that_describe_it():
    config = {"dueling": False, "double_q": False, "num_atoms": 1, "prioritized_replay": False}
    outcome = run_review([config], algorithm="DQN")
    assert (outcome.backend, outcome.notes) == ("sb3", [])


@pytest.mark.parametrize(
    ("algorithm", "config", "key"),
    [
        ("DQN", {"dueling": True}, "dueling"),
        ("DQN", {"num_atoms": 51}, "num_atoms"),
        ("DQN", {"n_step": [1, 3]}, "n_step"),
        ("DQN", {"exploration_config": {"type": "SoftQ"}}, "exploration_config/type"),
        ("PPO", {"model": {"use_lstm": True}}, "model/use_lstm"),
        ("PPO", {"model_config": {"vf_share_layers": True}}, "model_config/vf_share_layers"),
        ("PPO", {"kl_target": 0.1}, "kl_target"),
        ("PPO", {"tau": 0.1}, "tau"),
        ("PPO", {"train_batch_size_per_learner": 64, "num_learners": 2}, "num_learners"),
    ],
)
def test_review_rejects_key_that_sb3_cannot_apply(algorithm, config, key):
    with pytest.raises(TuneError, match=f"'{key}'.*rl_backend"):
        run_review([config], algorithm=algorithm, rl_backend="sb3")


def test_review_rejects_key_that_neither_library_applies():
    with pytest.raises(TuneError, match=r"'use_huber'.*RLlib has no TD3"):
        run_review([{"env": "Pendulum-v1", "use_huber": True}], algorithm="TD3")
    with pytest.raises(TuneError, match="RLlib has no A2C"):
        run_review([{}], algorithm="A2C", rl_backend="rllib")


def test_review_keeps_meanings_of_released_experiment():
    config = {"dueling": True, "model_config": {"fcnet_hiddens": [8]}}
    outcome = run_review([config], algorithm="DQN", rl_backend=RELEASED_RL_BACKEND)
    assert outcome.backend == RELEASED_RL_BACKEND
    assert outcome.notes[0].endswith("not applied: dueling, model_config/fcnet_hiddens")


def test_review_rejects_varied_overridden_key():
    with pytest.raises(TuneError, match="does not apply 'lr'"):
        run_review([{"lr": 0.1, "lr_schedule": [[0, 1]]}], ["lr"])


def test_review_notes_varied_framework():
    outcome = run_review([{"framework": "tf"}, {"framework": "torch"}], ["framework"])
    assert "differ only in framework" in outcome.notes[1]


def test_review_accepts_constant_unapplied_key_in_varied_group():
    configs = [{"model": {"fcnet_hiddens": [size], "use_lstm": False}} for size in (8, 16)]
    assert run_review(configs, ["model"]).backend == "sb3"


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(
    ("env_ids", "option"),
    [
        (["Pendulum-v0"], "--set env=Pendulum-v1"),
        (["CartPole-v1", "Pendulum-v0"], "--set 'env={grid_search: [CartPole-v1, Pendulum-v1]}'"),
    ],
)
def test_review_gives_one_option_for_all_retired_ids(env_ids, option):
    with pytest.raises(TuneError, match=re.escape(option)):
        run_review([{"env": env_id} for env_id in env_ids])


def test_review_notes_fixed_seed_and_uneven_minibatch_once():
    config = {"seed": 1, "train_batch_size": 100, "sgd_minibatch_size": 30}
    batch_note, seed_note = run_review([config, config]).notes
    assert re.search("sgd_minibatch_size 30 .* 100 steps.* 10 steps", batch_note)
    assert "same seed" in seed_note
    assert run_review([{"seed": 1}, {"seed": 2}], ["seed"]).notes == []


def test_review_checks_every_env_and_export_format():
    with pytest.raises(TuneError, match=r"DQN .*action space .*'Pendulum-v1'"):
        run_review([{}, {"env": "Pendulum-v1"}], ["env"], "DQN")
    with pytest.raises(TuneError, match="exports model and checkpoint, not 'h5'"):
        run_review([{}], export_formats=("h5",))
