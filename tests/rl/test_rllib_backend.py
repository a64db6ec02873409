"""Trains with the real RLlib, in this process. Starting Ray or connecting a socket fails a test."""

import json
import math
import socket
from importlib import import_module
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from tests.support.project import REPOSITORY_ROOT
from tunecli.model.errors import TuneError
from tunecli.model.plan import TrialSettings
from tunecli.model.stopping import StopRules, Threshold
from tunecli.rl.spec_review import review_spec
from tunecli.trainable import context
from tunecli.trainable.base import SpecReview

pytestmark = pytest.mark.slow

DOORS = f"{REPOSITORY_ROOT}/experiments/rl/doors/game.py:Doors"
TWO_CART_POLES = {
    "env": "ray.rllib.examples.envs.classes.multi_agent.MultiAgentCartPole",
    "env_config": {"num_agents": 2},
}
COMMON_CONFIG = {"env": "CartPole-v1", "model": {"fcnet_hiddens": [8]}, "horizon": 12}
REPLAY_CONFIG = {
    "learning_starts": 20,
    "train_batch_size": 8,
    "rollout_fragment_length": 12,
    "timesteps_per_iteration": 48,
    "buffer_size": 500,
}
ASYNCHRONOUS_CONFIG = {
    "train_batch_size": 24,
    "rollout_fragment_length": 12,
    "timesteps_per_iteration": 96,
}
OFFLINE_CONFIG = {"train_batch_size": 16, "dataset_num_iters_per_learner": 3}
SMALL_CONFIGS = {
    "PPO": {"train_batch_size": 48, "minibatch_size": 24, "num_epochs": 1},
    "APPO": ASYNCHRONOUS_CONFIG,
    "IMPALA": ASYNCHRONOUS_CONFIG,
    "DQN": REPLAY_CONFIG,
    "SAC": REPLAY_CONFIG,
    "TQC": {**REPLAY_CONFIG, "env": "Pendulum-v1"},
    "DreamerV3": {
        "model": None,
        "model_size": "nano",
        "batch_size_B": 2,
        "batch_length_T": 4,
        "horizon_H": 2,
        "training_ratio": 4,
    },
    "BC": OFFLINE_CONFIG,
    "MARWIL": OFFLINE_CONFIG,
    "CQL": {**OFFLINE_CONFIG, "env": "Pendulum-v1"},
    "IQL": {**OFFLINE_CONFIG, "env": "Pendulum-v1"},
}


@pytest.fixture(autouse=True)
def forbid_ray_instance_and_network(monkeypatch):
    ray = pytest.importorskip("ray")
    pytest.importorskip("ray.rllib")

    def fail_test(*arguments, **_):
        pytest.fail(f"RLlib started Ray or opened a connection: {arguments}")

    monkeypatch.setattr(ray, "init", fail_test)
    monkeypatch.setattr(socket.socket, "connect", fail_test)
    # The back end replaces these. Other tests in this process need the originals.
    hook = import_module("ray._private.auto_init_hook")
    for module, names in [
        (ray, ["put", "get", "get_gpu_ids"]),
        (ray.util, ["get_node_ip_address"]),
        (hook, ["enable_auto_connect"]),
        (import_module("threading"), ["excepthook"]),
    ]:
        for name in names:
            monkeypatch.setattr(module, name, getattr(module, name))


@pytest.fixture
def build_trainable(tmp_path, monkeypatch):
    import_module("torch").set_num_threads(1)
    trainables = []

    def build_trainable(name, trial_seed=1, **config):
        trial = context.TrialContext(trial_dir=str(tmp_path), seed=trial_seed, rl_backend="rllib")
        monkeypatch.setattr(context, "current", trial)
        algorithm = getattr(import_module("tunecli.rl.algorithms"), name)
        trainables.append(algorithm({**COMMON_CONFIG, **SMALL_CONFIGS[name], **config}))
        return trainables[-1]

    yield build_trainable
    for trainable in trainables:
        trainable.cleanup()


def run_review(algorithm, *configs, varied=(), **settings):
    stop = StopRules((Threshold("timesteps_total", 1000),))
    configs = [{"env": "CartPole-v1", **config} for config in configs]
    trial_settings = TrialSettings(run=algorithm, stop=stop, **settings)
    return review_spec(algorithm, SpecReview(configs, list(varied), trial_settings, "."))


def get_learner(trainable):
    return import_module("tunecli.rl.rllib.internals").get_learner(trainable.model)


def list_optimizers(trainable):
    return import_module("tunecli.rl.rllib.internals").list_optimizers(trainable.model)


def get_weights(trainable, policy="default_policy"):
    if trainable.model.learner_group is None:
        network = trainable.model.get_policy().model
    else:
        network = get_learner(trainable).module[policy]
    return [tensor.tolist() for tensor in network.state_dict().values()]


def record_steps(env_id, choose_action, step_count):
    env = gymnasium.make(env_id)
    observation, _ = env.reset(seed=0)
    rows = []
    for _ in range(step_count):
        action = choose_action(observation)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        rows.append(
            {
                "obs": observation.tolist(),
                "actions": action,
                "rewards": float(reward),
                "new_obs": next_observation.tolist(),
                "terminateds": bool(terminated),
                "truncateds": bool(truncated),
            }
        )
        observation = next_observation
        if terminated or truncated:
            observation, _ = env.reset()
    return rows


def write_parquet(rows, path):
    table = import_module("pyarrow").Table.from_pylist(rows)
    import_module("pyarrow.parquet").write_table(table, path)
    return str(path)


def balance_pole(observation):
    return int(observation[2] + observation[3] > 0)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("PPO", {"observation_filter": "MeanStdFilter", "evaluation_interval": 1}),
        ("PPO", {"model": {"fcnet_hiddens": [8], "use_lstm": True, "lstm_cell_size": 4}}),
        ("DQN", {"num_atoms": 5, "n_step": [1, 3], "rollout_fragment_length": "auto"}),
        ("DQN", {"noisy": True, "final_prioritized_replay_beta": 1, "schedule_max_timesteps": 99}),
        ("DQN", {"exploration_config": {"type": "SoftQ", "temperature": 0.5}}),
        ("DQN", {"model": {"fcnet_hiddens": [8], "use_lstm": True, "max_seq_len": 4}}),
        ("SAC", {}),
        ("TQC", {}),
        ("DreamerV3", {}),
    ],
)
def test_checkpoint_restores_weights_and_counters(build_trainable, name, config):
    source = build_trainable(name, **config)
    initial_weights = get_weights(source)
    first = source.train()
    assert get_weights(source) != initial_weights
    target = build_trainable(name, trial_seed=2, **config)
    target.restore(source.save())
    assert get_weights(target) == get_weights(source)
    second = target.train()
    assert second["timesteps_total"] == first["timesteps_total"] + second["timesteps_this_iter"]
    assert 0 < second["timesteps_this_iter"] <= first["timesteps_this_iter"]
    json.dumps(second)


@pytest.mark.parametrize("name", ["IMPALA", "APPO"])
def test_asynchronous_algorithm_updates_its_sampling_policy(build_trainable, name):
    source = build_trainable(name, num_workers=8)
    assert source.model.env_runner.num_envs == 2
    initial_state = str(source.model.env_runner.module.get_state())
    for _ in range(2):
        result = source.train()
    assert str(source.model.env_runner.module.get_state()) != initial_state
    target = build_trainable(name)
    target.restore(source.save())
    assert target.train()["timesteps_total"] == result["timesteps_total"] + 96


@pytest.mark.timeout(60)
def test_learner_thread_error_fails_the_iteration(build_trainable, monkeypatch):
    trainable = build_trainable("IMPALA")
    monkeypatch.setattr(get_learner(trainable), "compute_losses", lambda **_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainable.train()


def test_restore_keeps_training_state_but_not_hyperparameters(build_trainable):
    source = build_trainable("SAC", lr=0.01)
    source.train()
    checkpoint = source.save()
    for capacity in (500, 1000):
        target = build_trainable("SAC", lr=0.5, buffer_size=capacity)
        target.restore(checkpoint)
        assert {optimizer.param_groups[0]["lr"] for optimizer in list_optimizers(target)} == {0.5}
        assert target.model.local_replay_buffer.get_num_timesteps() == 48
        actual, expected = (
            get_learner(trainable).curr_log_alpha["default_policy"].item()
            for trainable in (target, source)
        )
        assert actual == expected != 0
        target.train()


def test_restore_keeps_observation_statistics(build_trainable):
    def get_sample_count(env_runner):
        connector = import_module("tunecli.rl.rllib.internals").get_env_connector(env_runner)
        (state,) = connector.get_state()["MeanStdFilter"].values()
        return state["running_stats"][0]["num_pushes"]

    config = {"observation_filter": "MeanStdFilter", "evaluation_interval": 1}
    source = build_trainable("PPO", **config, evaluation_duration=1)
    source.train()
    target = build_trainable("PPO", **config)
    target.restore(source.save())
    count = get_sample_count(source.model.env_runner)
    assert get_sample_count(target.model.env_runner) == count >= 48
    assert get_sample_count(source.model.eval_env_runner) > count


def test_restore_rejects_other_network_or_back_end(build_trainable):
    checkpoint = build_trainable("PPO").save()
    with pytest.raises(TuneError, match="saved with a different"):
        build_trainable("PPO", model={"fcnet_hiddens": [8, 8]}).restore(checkpoint)
    Path(checkpoint, "rllib_state.pkl").unlink()
    with pytest.raises(TuneError, match="rl_backend: sb3"):
        build_trainable("PPO").load_checkpoint(checkpoint)


def test_trial_seed_determines_weights(build_trainable):
    def train_weights(seed):
        trainable = build_trainable("PPO", trial_seed=seed, env=DOORS)
        trainable.train()
        return get_weights(trainable, "row")

    assert train_weights(1) == train_weights(1) != train_weights(2)


def test_dqn_keys_change_the_network_and_buffer(build_trainable):
    basic = build_trainable("DQN", dueling=False, prioritized_replay=False, adam_epsilon=0.5)
    rainbow = build_trainable("DQN", dueling=True, num_atoms=51, hiddens=[4])
    assert "Prioritized" not in type(basic.model.local_replay_buffer).__name__
    assert "Prioritized" in type(rainbow.model.local_replay_buffer).__name__
    assert list_optimizers(basic)[0].param_groups[0]["eps"] == 0.5
    assert not hasattr(get_learner(basic).module["default_policy"], "vf")
    head = get_learner(rainbow).module["default_policy"].af
    assert [tuple(weights.shape) for weights in head.parameters()][::2] == [(4, 8), (102, 4)]


def test_evaluation_has_own_environment_and_interval(build_trainable):
    evaluation = {"evaluation_interval": 2, "evaluation_duration": 3}
    evaluation["evaluation_config"] = {"env_config": {"round_count": 2}}
    trainable = build_trainable("PPO", env=DOORS, **evaluation)
    results = [trainable.train() for _ in range(3)]
    assert ["evaluation" in result for result in results] == [False, True, False]
    measured = results[1]["evaluation"]
    assert (measured["episodes_this_iter"], measured["episode_len_mean"]) == (3, 2)
    assert results[1]["episode_len_mean"] == 12


@pytest.mark.parametrize(
    ("name", "config", "policies"),
    [
        ("PPO", {"env": DOORS, "observation_filter": "MeanStdFilter"}, {"row", "column"}),
        ("PPO", {"env": DOORS, "multiagent": {"policies": ["shared"]}}, {"shared"}),
        ("PPO", {"env": DOORS, "multiagent": {"policy_mapping": {"r*": "a"}}}, {"a", "column"}),
        ("PPO", {"env": "classic/tictactoe_v3", "horizon": 4}, {"player_1", "player_2"}),
        ("PPO", {"env": "pettingzoo.classic.tictactoe_v3"}, {"player_1", "player_2"}),
        ("PPO", {"env": "classic/rps-v2", "num_envs": 2}, {"player_0", "player_1"}),
        ("PPO", TWO_CART_POLES, {"0", "1"}),
        ("APPO", {"env": DOORS}, {"row", "column"}),
        ("DQN", {"env": DOORS}, {"row", "column"}),
        ("SAC", {"env": DOORS}, {"row", "column"}),
    ],
)
def test_multi_agent_env_trains_and_restores_each_policy(build_trainable, name, config, policies):
    source = build_trainable(name, **config)
    first = source.train()
    assert first["policy_reward_mean"].keys() == policies
    agents_per_policy = 2 / len(policies)
    total_reward = sum(first["policy_reward_mean"].values()) * agents_per_policy
    assert total_reward == pytest.approx(first["episode_reward_mean"])
    target = build_trainable(name, trial_seed=2, **config)
    target.restore(source.save())
    second = target.train()
    assert second["timesteps_total"] == 2 * first["timesteps_total"]
    assert second["episodes_total"] > first["episodes_total"]


def test_policy_options_select_what_trains(build_trainable, tmp_path):
    options = {
        "policies": {"learner": {"lr": 0.25}, "frozen": None},
        "policy_mapping_fn": lambda agent, *_, **__: "learner" if agent == "row" else "frozen",
        "policies_to_train": ["learner"],
    }
    trainable = build_trainable("PPO", env=DOORS, multiagent=options)
    before = {policy: get_weights(trainable, policy) for policy in options["policies"]}
    result = trainable.train()
    assert get_weights(trainable, "frozen") == before["frozen"]
    assert get_weights(trainable, "learner") != before["learner"]
    assert result["learners"]["learner"]["default_optimizer_learning_rate"] == 0.25
    assert 0 <= result["custom_metrics"]["coordination_mean"] <= 1
    path = trainable._export_model(["model"], str(tmp_path))["model"]
    module_class = import_module("ray.rllib.core.rl_module").RLModule
    exported = module_class.from_checkpoint(f"{path}/learner")
    assert [tensor.tolist() for tensor in exported.state_dict().values()] == get_weights(
        trainable, "learner"
    )


@pytest.mark.parametrize("name", ["MARWIL", "CQL", "IQL"])
def test_offline_algorithm_trains_and_restores(build_trainable, tmp_path, name):
    rows = record_steps("Pendulum-v1", lambda observation: [float(observation[0])], 50)
    config = {"env": "Pendulum-v1", "input": write_parquet(rows, tmp_path / "steps.parquet")}
    source = build_trainable(name, **config)
    initial_weights = get_weights(source)
    source.train()
    target = build_trainable(name, trial_seed=2, **config)
    target.restore(source.save())
    assert get_weights(target) == get_weights(source) != initial_weights
    assert target.train()["timesteps_total"] == 2 * 3 * 16


@pytest.mark.parametrize("layout", ["steps", "sample_batches", "episodes"])
def test_behaviour_cloning_imitates_recorded_policy(build_trainable, tmp_path, layout):
    rows = record_steps("CartPole-v1", balance_pole, 200)
    rows[-1]["terminateds"] = True
    directory = tmp_path / "data"
    directory.mkdir()
    if layout == "steps":
        write_parquet(rows, directory / "steps.parquet")
    elif layout == "sample_batches":
        batch = {column: [row[column] for row in rows] for column in rows[0]}
        batch |= {"type": "SampleBatch", "eps_id": [1] * len(rows)}
        (directory / "output.json").write_text(json.dumps(batch))
    else:
        episode = import_module("ray.rllib.env.single_agent_episode").SingleAgentEpisode(
            observations=list(np.float32([rows[0]["obs"], *(row["new_obs"] for row in rows)])),
            actions=[row["actions"] for row in rows],
            rewards=[row["rewards"] for row in rows],
            len_lookback_buffer=0,
            terminated=True,
        )
        encode = import_module("msgpack_numpy").encode
        item = import_module("msgpack").packb(episode.get_state(), default=encode)
        write_parquet([{"item": item}], directory / "episodes.parquet")
    config = {"input": str(directory), "lr": 0.05, "dataset_num_iters_per_learner": 40}
    config |= {"evaluation_interval": 1, "evaluation_duration": 2, "horizon": 80}
    config |= {"evaluation_config": {"explore": False}}
    trainable = build_trainable("BC", **config)
    result = trainable.train()
    assert not trainable.model.evaluation_config.explore
    assert result["evaluation"]["episode_reward_mean"] > 50  # Acting at random scores about 22.
    assert math.isnan(result["episode_reward_mean"])


@pytest.mark.parametrize(
    ("algorithm", "configs", "cause"),
    [
        ("DQN", [{"dueling": False}, {"dueling": True}], "'dueling'"),
        ("DQN", [{"n_step": [1, 3]}], "'n_step'"),
        ("PPO", [{"kl_coeff": 0.5}], "'kl_coeff'"),
        ("PPO", [{"model_config": {"use_lstm": True}}], "'model_config/use_lstm'"),
        ("PPO", [{"env": DOORS}], "multi-agent"),
        ("SAC", [{}], "discrete actions"),
    ],
)
def test_review_selects_rllib_and_names_the_cause(algorithm, configs, cause):
    outcome = run_review(algorithm, *configs)
    assert outcome.backend == "rllib"
    assert cause in outcome.notes[0]


def test_review_selects_rllib_for_sampled_key_whose_samples_sb3_supports():
    assert run_review("DQN", {"dueling": False}, varied=["dueling"]).backend == "rllib"


@pytest.mark.parametrize(
    ("algorithm", "config", "message"),
    [
        ("PPO", {"dueling": True}, "no config key 'dueling'"),
        ("PPO", {"kl_coeff": 1, "use_sde": True}, "cannot apply config key 'use_sde'"),
        ("PPO", {"model": {"custom_model": "mine"}}, "'model/custom_model'"),
        ("PPO", {"model": {"use_attention": True}}, "'model/use_attention'"),
        ("PPO", {"multiagent": {"policies": ["a"]}}, "single agent"),
        ("PPO", {"kl_coeff": "high"}, "'kl_coeff' must be a number"),
        ("PPO", {"model": {"conv_filters": [[4, 2, 1]]}}, "needs images"),
        ("PPO", {"input": "data"}, "'input'"),
        ("PPO", {"env": DOORS, "multiagent": {"policies": ["a", "b"]}}, "needs policy_mapping"),
        ("PPO", {"env": DOORS, "multiagent": {"policy_mapping": {"x": "a"}}}, "'x' matches none"),
        ("PPO", {"env": DOORS, "policies_to_train": ["colum"]}, "Did you mean 'column'"),
        ("PPO", {"env": DOORS, "multiagent": {"polices": ["a"]}}, "'multiagent/polices'"),
        ("IMPALA", {"opt_type": "rmsprop"}, "cannot apply config key 'opt_type'"),
        ("IMPALA", {"vtrace_clip_rho": 1}, "Did you mean 'vtrace_clip_rho_threshold'"),
        ("IMPALA", {"vtrace": False}, "vtrace"),
        ("DQN", {"dueling": True, "num_epochs": 3}, "'num_epochs'"),
        ("DQN", {"num_atoms": 51, "model": {"use_lstm": True}}, "use_lstm.*num_atoms"),
        ("SAC", {"model": {"use_lstm": True}}, "'model/use_lstm'"),
        ("BC", {}, "'input'"),
        ("BC", {"input": "absent"}, "input 'absent'"),
    ],
)
def test_review_rejects_what_rllib_cannot_apply(algorithm, config, message):
    with pytest.raises(TuneError, match=message):
        run_review(algorithm, config)
