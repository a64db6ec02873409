import inspect
import json
import math
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.support.project import REPOSITORY_ROOT
from tunecli.model.errors import TuneError
from tunecli.model.stopping import StopRules, Threshold
from tunecli.registry import SB3_ALGORITHMS
from tunecli.rl import config_keys
from tunecli.rl.algorithm_config import NoiseConfig
from tunecli.rl.translation import translate_config


def translate_snippet(algorithm, config, spec_dir=".", **stop):
    if isinstance(config, str):
        config = yaml.safe_load(f"{{{config}}}")
    rules = StopRules(tuple(Threshold(key, limit) for key, limit in stop.items()))
    return translate_config(algorithm, {"env": "CartPole-v1", **config}, rules, str(spec_dir))


@pytest.mark.parametrize(
    ("algorithm", "rllib_config", "sb3_config"),
    [
        (
            "PPO",
            "lr: 0.1, lambda: 0.9, num_sgd_iter: 3, sgd_minibatch_size: 50, train_batch_size: 600, "
            "num_workers: 2, num_envs_per_worker: 3, clip_param: 0.3, entropy_coeff: 0.01, "
            "vf_loss_coeff: 1, grad_clip: 5, model: {fcnet_hiddens: [8], fcnet_activation: relu}",
            "learning_rate: 0.1, gae_lambda: 0.9, n_epochs: 3, batch_size: 50, n_steps: 100, "
            "n_envs: 6, clip_range: 0.3, ent_coef: 0.01, vf_coef: 1, max_grad_norm: 5, "
            "policy_kwargs: {net_arch: [8], activation_fn: nn.ReLU}",
        ),
        (
            "PPO",
            "sgd_stepsize: 0.1, sgd_batchsize: 50, timesteps_per_batch: 100, num_workers: 0",
            "learning_rate: 0.1, batch_size: 50, n_steps: 100",
        ),
        ("PPO", "model.fcnet_hiddens: [8], lr_schedule: null", "policy_kwargs: {net_arch: [8]}"),
        ("A2C", "sample_batch_size: 20, num_workers: 5", "n_steps: 20, n_envs: 5"),
        (
            "DQN",
            "train_batch_size: 8, replay_buffer_config: {capacity: 1.0e+4}, n_step: 3, "
            "rollout_fragment_length: 2, training_intensity: 12, target_network_update_freq: 9, "
            "exploration_config: {type: EpsilonGreedy, epsilon_timesteps: 500, final_epsilon: 0}, "
            "model: {fcnet_hiddens: [8]}, hiddens: [4]",
            "batch_size: 8, buffer_size: 10000, n_steps: 3, train_freq: [2, step], "
            "gradient_steps: 3, target_update_interval: 9, exploration_fraction: 0.5, "
            "exploration_final_eps: 0, policy_kwargs: {net_arch: [8, 4]}",
        ),
        (
            "SAC",
            "initial_alpha: 0.5, twin_q: false, Q_model: {fcnet_hiddens: [4]}, "
            "policy_model_config: {fcnet_hiddens: [2]}",
            "ent_coef: auto_0.5, policy_kwargs: {n_critics: 1, net_arch: {pi: [2], qf: [4]}}",
        ),
        (
            "TD3",
            "target_noise: 0.3, exploration_config: {stddev: 0.2}",
            "target_policy_noise: 0.3, action_noise: 0.2",
        ),
    ],
)
def test_rllib_keys_translate_to_same_config_as_sb3_keys(algorithm, rllib_config, sb3_config):
    translated = translate_snippet(algorithm, rllib_config)
    assert (
        translated
        == translate_snippet(algorithm, sb3_config, timesteps_total=1000)
        != translate_snippet(algorithm, "")
    )
    assert translated.unapplied_keys == translated.warnings == []


@pytest.mark.parametrize(
    ("algorithm", "config", "unapplied"),
    [
        ("PPO", "vf_clip_param: 1, kl_target: 0.1, tau: 1", "vf_clip_param kl_target tau"),
        ("PPO", "framework: tf, model: {use_lstm: true}", "framework model/use_lstm"),
        ("PPO", "rollout_fragment_length: 4", "rollout_fragment_length"),
        ("PPO", "evaluation_duration: 3", "evaluation_duration"),
        ("SAC", "target_network_update_freq: 9", "target_network_update_freq"),
        ("DQN", "exploration_config: {type: SoftQ}", "exploration_config/type"),
        ("TD3", "exploration_config: {random_timesteps: 7}", "exploration_config/random_timesteps"),
    ],
)
def test_unapplied_key_has_no_effect(algorithm, config, unapplied):
    translated = translate_snippet(algorithm, config)
    default_config = translate_snippet(algorithm, "")
    assert translated.unapplied_keys == unapplied.split()
    translated.unapplied_keys.clear()
    assert translated == default_config


def test_overridden_learning_rate_is_unapplied():
    assert translate_snippet("PPO", "lr: 0.1, lr_schedule: [[0, 1]]").unapplied_keys == ["lr"]
    assert translate_snippet("TD3", "lr: 0.1, actor_lr: 0.2, critic_lr: 0.3").unapplied_keys == [
        "lr"
    ]
    assert translate_snippet("TD3", "lr: 0.1, actor_lr: 0.2").unapplied_keys == []


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("gama: 0.9", "PPO has no config key 'gama'. Did you mean 'gamma'"),
        ("kl_coef: 0.9", "Did you mean 'kl_coeff'"),
        ("fcnet_hiddens: [8]", "Did you mean 'model/fcnet_hiddens'"),
        ("model: {fcnet_hidden: [8]}", "Did you mean 'model/fcnet_hiddens'"),
        ("modle: {fcnet_hiddens: [8]}", "Did you mean 'model'"),
        ("policy_kwargs: {ortho: true}", "Did you mean 'policy_kwargs/ortho_init'"),
        ("model: 3", "'model' must be a mapping"),
        ("gamma: 1.5", "'gamma' of PPO must be a number from 0 to 1, not 1.5"),
        ("gamma: .nan", "must be a number"),
        ("lr: fast", "'lr' of PPO must be a number .* not 'fast'"),
        ("lr: true", "must be a number"),
        ("num_sgd_iter: 2.5", "'num_sgd_iter' .*an integer"),
        ("model: {fcnet_hiddens: 64}", "a list of layer sizes"),
        ("lr_schedule: [[9, 1], [0, 1]]", "'lr_schedule' .*increasing timesteps"),
        ("lr_schedule: [0.1, 0.2]", "pairs"),
        ("lr: 0.1, learning_rate: 0.2", "'lr' and 'learning_rate'"),
        ("n_steps: 8, timesteps_per_batch: 8", "'n_steps' and 'timesteps_per_batch'"),
        ("lr: lin_0.1", "'lr' .*length of the run"),
        ("num_workers: 1000, num_envs_per_worker: 1000", "1000000 environments.*10000"),
        ("env: null", "needs an environment"),
    ],
)
def test_translate_config_rejects_invalid_config(config, message):
    with pytest.raises(TuneError, match=message):
        translate_snippet("PPO", config)


@pytest.mark.parametrize(
    ("algorithm", "config", "warning"),
    [
        (
            "PPO",
            "train_batch_size: 1000, sgd_minibatch_size: 300",
            "sgd_minibatch_size 300 .*only 100 steps",
        ),
        (
            "PPO",
            "train_batch_size: 100, sgd_minibatch_size: 300",
            "sgd_minibatch_size 300 exceeds .* 100",
        ),
        ("A2C", "train_batch_size: 100, num_workers: 3", "train_batch_size 100 .* 102"),
        (
            "A2C",
            "train_batch_size: 20, num_workers: 2, sample_batch_size: 50",
            "sample_batch_size 50 .*discard 80",
        ),
        ("DQN", "buffer_size: 300, learning_starts: 1000", "buffer_size 300 .* 700 sampled"),
        ("SAC", "buffer_size: 300, train_freq: 100, n_envs: 4", "buffer_size 300 .* 100 sampled"),
    ],
)
def test_uneven_batch_settings_give_warning(algorithm, config, warning):
    (message,) = translate_snippet(algorithm, config).warnings
    assert re.search(warning, message)


@given(st.integers(1, 5000), st.integers(0, 20), st.integers(0, 9000))
def test_steps_per_iteration_is_smallest_sufficient_multiple_of_batch_size(
    batch, workers, min_steps
):
    config = {
        "train_batch_size": batch,
        "num_workers": workers,
        "timesteps_per_iteration": min_steps,
    }
    translated = translate_snippet("A2C", config)
    actual = translated.arguments["n_steps"] * translated.env.count
    assert batch <= actual < batch + translated.env.count
    assert translated.steps_per_iteration == actual * max(1, math.ceil(min_steps / actual))


def test_schedules_span_entire_trial(tmp_path):
    (tmp_path / "rates.py").write_text("def square(remaining): return remaining**2")
    config = "lr: lin_0.1, clip_param: 'rates.py:square', entropy_coeff: [[10, 4], [30, 2]]"
    for stop in [{"timesteps_total": 40}, {"training_iteration": 5, "timesteps_total": 99}]:
        schedules = translate_snippet("PPO", f"{config}, n_steps: 8", tmp_path, **stop).schedules
        assert {
            name: [schedule(step) for step in (0, 20, 80)] for name, schedule in schedules.items()
        } == {
            "learning_rate": [0.1, 0.05, 0],
            "clip_range": [1, 0.25, 0],
            "ent_coef": [4, 3, 2],
        }


def test_linear_dqn_gets_rllib_relu_head():
    linear = translate_snippet("DQN", "model: {fcnet_hiddens: [64], fcnet_activation: linear}")
    head = translate_snippet("DQN", "policy_kwargs: {net_arch: [64, 256], activation_fn: relu}")
    assert linear.arguments == head.arguments
    assert "use ReLU" in linear.warnings[0]


@pytest.mark.parametrize(
    ("algorithm", "config", "equivalent_config"),
    [
        ("PPO", "model_config: {fcnet_hiddens: [8]}", "model: {fcnet_hiddens: [8]}"),
        ("PPO", "model: {fcnet_activation: null}", "model: {fcnet_activation: linear}"),
        ("DQN", "rollout_fragment_length: auto, n_step: 3", "train_freq: 3, n_step: 3"),
        ("DQN", "rollout_fragment_length: auto", "train_freq: 1"),
        ("SAC", "rollout_fragment_length: auto, n_step: 2", "train_freq: 2, n_step: 2"),
    ],
)
def test_keys_have_current_rllib_meanings(algorithm, config, equivalent_config):
    translated = translate_snippet(algorithm, config)
    assert translated == translate_snippet(algorithm, equivalent_config)
    assert translated != translate_snippet(algorithm, "")


def test_null_grad_clip_disables_clipping():
    assert translate_snippet("PPO", "grad_clip: null").arguments["max_grad_norm"] == math.inf


def test_deterministic_policies_get_action_noise():
    assert translate_snippet("DDPG", "").arguments["action_noise"] == NoiseConfig(0.1)
    noise = translate_snippet("TD3", "exploration_config: {ou_theta: 0.5}").arguments[
        "action_noise"
    ]
    assert noise == NoiseConfig(pytest.approx(0.04), 0.5)


def test_docs_mention_every_translated_key():
    manual = (REPOSITORY_ROOT / "docs/reinforcement-learning.md").read_text()
    renamed = [key for setting in config_keys.ARGUMENT_SETTINGS for key in setting.keys[1:]]
    translated_keys = [key for setting in config_keys.TRANSLATED_SETTINGS for key in setting.keys]
    assert [key for key in renamed + translated_keys if key.split("/")[-1] not in manual] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", SB3_ALGORITHMS)
def test_settings_match_sb3_constructor_arguments(name):
    algorithm = getattr(pytest.importorskip("stable_baselines3"), name)
    policy = algorithm.policy_aliases["MlpPolicy"]
    sb3_arguments = {*inspect.signature(algorithm).parameters}
    sb3_arguments |= {f"policy_kwargs/{key}" for key in inspect.signature(policy).parameters}
    forwarded_arguments = {
        setting.name for setting in config_keys.ARGUMENT_SETTINGS if name in setting.algorithms
    }
    assert forwarded_arguments <= sb3_arguments
    set_by_sb3 = {"observation_space", "action_space", "lr_schedule", "use_sde"}
    assert sb3_arguments - {
        f"policy_kwargs/{key}" for key in set_by_sb3
    } - config_keys.get_settings_by_key(name).keys() == {
        "_init_setup_model",
        "policy_kwargs",
        "tensorboard_log",
        "verbose",
    }


def test_real_specs_of_built_in_algorithms_translate(test_data):
    translated = set()
    for file, expected in json.loads((test_data / "specs.expected.json").read_text()).items():
        text = (test_data / "specs" / file).read_text()
        for name, experiment in expected.get("experiments", {}).items():
            run = yaml.load(text, yaml.CBaseLoader)[name].get("run")
            if isinstance(run, str) and run in SB3_ALGORITHMS:
                for config in experiment["configs"]:
                    assert translate_snippet(run, config).env.source == config["env"]
                translated.add(file)
    assert len(translated) >= 40
