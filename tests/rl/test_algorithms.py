import json
import math
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from tunecli.model.errors import TuneError
from tunecli.model.stopping import StopRules, Threshold
from tunecli.registry import SB3_ALGORITHMS
from tunecli.trainable import context

pytestmark = pytest.mark.slow

REPLAY_CONFIG = {"learning_starts": 20, "batch_size": 8, "train_freq": 10, "n_step": 2}
SMALL_CONFIGS = {
    "PPO": {"env": "CartPole-v1", "train_batch_size": 60, "batch_size": 30, "n_epochs": 1},
    "A2C": {"env": "CartPole-v1", "train_batch_size": 30},
    "DQN": {"env": "CartPole-v1", **REPLAY_CONFIG},
    **{name: {"env": "Pendulum-v1", **REPLAY_CONFIG} for name in ("SAC", "TD3", "DDPG")},
}
COMMON_CONFIG = {"model": {"fcnet_hiddens": [8]}, "timesteps_per_iteration": 60, "horizon": 25}


@pytest.fixture
def build_trainable(tmp_path, monkeypatch):
    pytest.importorskip("stable_baselines3")
    import_module("torch").set_num_threads(1)

    def build_trainable(name, trial_seed=1, **config):
        stop = StopRules((Threshold("timesteps_total", 600),))
        trial = context.TrialContext(trial_dir=str(tmp_path), seed=trial_seed, stop=stop)
        monkeypatch.setattr(context, "current", trial)
        algorithm = getattr(import_module("tunecli.rl.algorithms"), name)
        return algorithm({**COMMON_CONFIG, **SMALL_CONFIGS[name], **config})

    return build_trainable


def get_learner_statistics(result):
    return result["info"]["learner"]["default_policy"]


def get_learned_values(trainable):
    """Return every weight and optimiser moment of `trainable`."""
    tensors = []
    for state in trainable.model.get_parameters().values():
        parts = [state]
        if "param_groups" in state:
            parts = state["state"].values()
        for part in parts:
            tensors += [tensor.tolist() for tensor in part.values()]
    return tensors


@pytest.mark.parametrize("name", SB3_ALGORITHMS)
def test_checkpoint_restores_training_state_but_not_hyperparameters(build_trainable, name):
    shared = {"observation_filter": "MeanStdFilter", "num_workers": 2}
    source = build_trainable(name, lr="lin_0.01", **shared)
    last = [source.train() for _ in range(2)][-1]
    target = build_trainable(name, trial_seed=2, lr="lin_0.1", gamma=0.5, **shared)
    assert get_learned_values(target) != get_learned_values(source)
    target.restore(source.save())

    assert get_learned_values(target) == get_learned_values(source)
    actual, expected = (
        trainable.model.get_vec_normalize_env().obs_rms for trainable in (target, source)
    )
    assert (actual.mean.tolist(), actual.count) == (expected.mean.tolist(), expected.count)
    if name not in ("PPO", "A2C"):
        actual = target.model.replay_buffer
        expected = source.model.replay_buffer
        assert actual.size() == 60
        assert np.array_equal(actual.observations[:60], expected.observations[:60])
        assert actual.gamma == 0.5
        assert actual.dones[59].all() and actual.timeouts[59].any()
    if name == "SAC":
        assert target.model.log_ent_coef.item() == source.model.log_ent_coef.item() != 0
    result = target.train()
    assert (result["timesteps_total"], result["timesteps_this_iter"]) == (180, 60)
    assert result["episodes_total"] == last["episodes_total"] + result["episodes_this_iter"]
    assert result["episode_reward_max"] >= last["episode_reward_max"]
    assert get_learner_statistics(result)["cur_lr"] == pytest.approx(0.07)
    assert (
        get_learner_statistics(result)["n_updates"]
        == get_learner_statistics(source.train())["n_updates"]
    )


def test_iterations_equal_single_sb3_learn_call(build_trainable):
    from stable_baselines3 import PPO

    trainable = build_trainable("PPO", seed=5, lr="lin_0.01", horizon=None)
    for _ in range(10):
        trainable.train()
    options = {"n_steps": 60, "batch_size": 30, "n_epochs": 1, "policy_kwargs": {"net_arch": [8]}}
    reference_model = PPO(
        "MlpPolicy", "CartPole-v1", lambda remaining: 0.01 * remaining, seed=5, **options
    )
    reference_model.set_logger(trainable.model.logger)
    reference_model.learn(600)
    actual, expected = (
        model.policy.parameters_to_vector() for model in (trainable.model, reference_model)
    )
    assert actual == pytest.approx(expected, abs=1e-6)


def test_epsilon_decays_across_iterations_without_temporary_files(
    build_trainable, tmp_path, monkeypatch
):
    trainable = build_trainable("DQN", exploration_fraction=0.5, exploration_final_eps=0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    epsilons = [get_learner_statistics(trainable.train())["cur_epsilon"] for _ in range(6)]
    assert epsilons == pytest.approx([0.8, 0.6, 0.4, 0.2, 0, 0])
    assert list(tmp_path.iterdir()) == []


def test_trial_seed_determines_weights(build_trainable):
    def get_weights(seed):
        trainable = build_trainable("TD3", trial_seed=seed)
        trainable.train()
        return get_learned_values(trainable)

    assert get_weights(1) == get_weights(1) != get_weights(2)


def test_reset_config_updates_hyperparameters_and_rejects_structural_change(build_trainable):
    trainable = build_trainable("PPO")
    trainable.train()
    model = trainable.model
    config = trainable.config
    rates = {"lr": 0.5, "clip_param": 0.3, "entropy_coeff": 0.2, "lambda": 0.1, "n_epochs": 3}
    assert trainable.reset_config({**config, **rates})
    statistics = get_learner_statistics(trainable.train())
    assert trainable.model is model
    assert model.policy.optimizer.param_groups[0]["lr"] == 0.5
    assert model.rollout_buffer.gae_lambda == 0.1
    assert [statistics[key] for key in ("clip_range", "entropy_coeff", "n_updates")] == [
        0.3,
        0.2,
        4,
    ]
    for change in [{"train_batch_size": 90}, {"model": {"fcnet_hiddens": [4]}}, {"n_envs": 2}]:
        assert not trainable.reset_config({**config, **rates, **change})


def test_reset_config_rejects_another_trial(build_trainable):
    trainable = build_trainable("PPO")
    next_trial = build_trainable("PPO", trial_seed=2)
    trainable._begin_trial(next_trial.config)  # As reuse_actors does.
    assert not trainable.reset_config(next_trial.config)


def test_per_network_learning_rates_are_applied(build_trainable):
    trainable = build_trainable(
        "SAC", actor_lr=0, lr=0.01, optimization={"entropy_learning_rate": 0}
    )
    model = trainable.model
    actor = model.actor.parameters_to_vector()
    critic = [weights.tolist() for weights in model.critic.parameters()]
    trainable.train()
    assert np.array_equal(actor, model.actor.parameters_to_vector())
    assert model.log_ent_coef.item() == 0
    assert critic != [weights.tolist() for weights in model.critic.parameters()]


@pytest.mark.parametrize(("env_count", "capacity"), [(2, 100), (2, 40), (1, 500), (3, 500)])
def test_wrapped_replay_buffer_restores_into_different_shape(build_trainable, env_count, capacity):
    source = build_trainable("DQN", n_envs=2, buffer_size=100)
    source.train()
    source.train()
    target = build_trainable("DQN", n_envs=env_count, buffer_size=capacity)
    target.restore(source.save())

    def get_transitions(buffer):
        pairs = np.concatenate([buffer.observations, buffer.next_observations], axis=2)
        return {tuple(row) for row in pairs[: buffer.size()].reshape(-1, 8)}

    actual = target.model.replay_buffer
    expected = source.model.replay_buffer
    assert get_transitions(actual) <= get_transitions(expected)
    assert len(get_transitions(actual)) == min(100, capacity) // env_count * env_count
    if env_count == 2:
        assert np.array_equal(
            actual.observations[actual.pos - 1], expected.observations[expected.pos - 1]
        )
    target.train()


def test_nonstandard_replay_buffer_is_restored(build_trainable):
    options = {"optimize_memory_usage": True, "n_step": 1, "buffer_size": 100}
    options["replay_buffer_kwargs"] = {"handle_timeout_termination": False}
    source = build_trainable("DQN", **options)
    target = build_trainable("DQN", **options)
    source.train()
    target.restore(source.save())
    assert target.model.replay_buffer.size() == 60


@pytest.mark.parametrize(
    "change", [{"model": {"fcnet_hiddens": [4]}}, {"observation_filter": "MeanStdFilter"}]
)
def test_restore_rejects_incompatible_checkpoint(build_trainable, change):
    checkpoint = build_trainable("PPO").save()
    with pytest.raises(TuneError, match="saved with a different"):
        build_trainable("PPO", **change).restore(checkpoint)


def test_checkpoint_history_keeps_released_field_names(build_trainable):
    trainable = build_trainable("PPO")
    checkpoint = Path(trainable.save())
    episode = {"reward": 999.0, "length": 3, "numbers": {"height": 2.0}}
    history = {"episodes_total": 40, "recent": [episode]}
    (checkpoint / "history.json").write_text(json.dumps(history))
    trainable.load_checkpoint(checkpoint)
    result = trainable.train()
    assert result["episodes_total"] == 40 + result["episodes_this_iter"]
    assert (result["episode_reward_max"], result["custom_metrics"]["height_max"]) == (999, 2)


class ConstantRewardEnv(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, reward=5, space=action_space):
        self.reward = reward
        self.observation_space = space

    def reset(self, **_):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert {0: True, 1: True}[action]
        return self.observation_space.sample(), self.reward, False, False, {"height": 3}


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_divergence_raises_floating_point_error(build_trainable, name):
    with pytest.raises(FloatingPointError, match="training diverged"):
        build_trainable(name, env=ConstantRewardEnv, env_config={"reward": math.nan}).train()


def test_result_has_unclipped_rewards_custom_metrics_and_periodic_evaluation(build_trainable):
    evaluation = {"evaluation_interval": 2, "evaluation_num_episodes": 3}
    evaluation["evaluation_config"] = {"env_config": {"reward": 2}}
    trainable = build_trainable("DQN", env=ConstantRewardEnv, clip_rewards=True, **evaluation)
    results = [trainable.train() for _ in range(3)]
    assert [result["episodes_total"] for result in results] == [2, 4, 7]
    assert results[0]["episode_reward_mean"] == 125
    assert results[0]["custom_metrics"]["height_mean"] == 3
    assert trainable.model.replay_buffer.rewards.max() == 1
    assert ["evaluation" in result for result in results] == [False, True, False]
    measured = results[1]["evaluation"]
    assert measured["episode_reward_mean"] == measured["env_runners"]["episode_return_mean"] == 50
    assert measured["episodes_this_iter"] == 3


@pytest.mark.parametrize("observation_filter", ["NoFilter", "MeanStdFilter"])
@pytest.mark.parametrize(
    "space",
    [
        gymnasium.spaces.Discrete(3),
        gymnasium.spaces.Box(0, 255, (36, 36, 3), np.uint8),
        gymnasium.spaces.Dict(a=gymnasium.spaces.Box(0, 255, (5, 5, 3), np.uint8)),
        gymnasium.spaces.Dict(a=gymnasium.spaces.Box(0, 1, (2,))),
        gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(2)] * 2),
    ],
    ids=["discrete", "image", "grid", "dict", "tuple"],
)
def test_observation_space_trains_evaluates_and_restores(
    build_trainable, space, observation_filter
):
    config = {
        "env": ConstantRewardEnv,
        "env_config": {"space": space},
        "n_step": 1,
        "buffer_size": 99,
    }
    config |= {"evaluation_interval": 1, "evaluation_duration": 1}
    config["observation_filter"] = observation_filter
    if space.shape == (36, 36, 3) and observation_filter == "MeanStdFilter":
        with pytest.raises(TuneError, match="observes images"):
            build_trainable("DQN", **config)
        return
    trainable = build_trainable("DQN", **config)
    assert trainable.train()["evaluation"]["episode_len_mean"] == 25
    trainable.restore(trainable.save())
    assert trainable.model.replay_buffer.size() == 60


def test_exported_model_loads_without_tunecli(build_trainable, tmp_path):
    expected = []
    for name in SB3_ALGORITHMS:
        trainable = build_trainable(name, lr="lin_0.1")
        trainable.train()
        (tmp_path / name).mkdir()
        paths = trainable._export_model(["model", "checkpoint"], str(tmp_path / name))
        assert Path(paths["checkpoint"], "model.zip").exists()
        ones = np.ones(trainable.model.observation_space.shape)
        expected.append(f"{trainable.model.predict(ones, deterministic=True)[0].item():.4f}")
    code = f"""
import sys, warnings, numpy, stable_baselines3
sys.modules["tunecli"] = None
warnings.filterwarnings("error", "Could not deserialize")
for name in {list(SB3_ALGORITHMS)}:
    model = getattr(stable_baselines3, name).load(name + "/model.zip")
    action, _ = model.predict(numpy.ones(model.observation_space.shape), deterministic=True)
    print(format(action.item(), ".4f"))
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output.split() == expected
