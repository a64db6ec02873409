import math
import sys

import gymnasium
import numpy as np
import pytest

from tunecli import registry
from tunecli.model.errors import TuneError
from tunecli.rl.algorithm_config import EnvConfig
from tunecli.rl.environments import add_training_wrappers, check_action_space, make_env
from tunecli.rl.episodes import EpisodeRecorder, summarize_episodes

CORRIDORS = """
import gymnasium

class Corridor(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=1):
        self.length = length

class ForRLlib(Corridor):
    def __init__(self, env_config=None):
        self.length = env_config["length"] + env_config.worker_index

def create(options):
    return Corridor(options["length"])

def not_an_env():
    return object()

gymnasium.register("Corridor-v0", Corridor)
"""


@pytest.fixture(scope="module")
def spec_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("environments")
    (directory / "corridors.py").write_text(CORRIDORS)
    return str(directory)


@pytest.mark.parametrize(
    "source",
    [
        "corridors:Corridor-v0",
        "corridors.Corridor",
        "corridors:ForRLlib",
        "corridors.py:Corridor",
        "corridors.py:ForRLlib",
        "corridors.py:create",
    ],
)
def test_make_env_passes_env_config_for_every_source_form(source, spec_dir):
    assert make_env(EnvConfig(source, {"length": 7}), spec_dir).unwrapped.length == 7


def test_make_env_prefers_registered_name_to_id(monkeypatch):
    creator = lambda env_config: gymnasium.make("Pendulum-v1", g=env_config["gravity"])  # noqa: E731
    monkeypatch.setitem(registry.environments, "CartPole-v1", creator)
    assert make_env(EnvConfig("CartPole-v1", {"gravity": 3}), ".").unwrapped.g == 3


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(
    ("source", "config", "message"),
    [
        ("Pendulum-v0", {}, "deprecated.*'Pendulum-v1'"),
        ("HalfCheetah-v2", {}, "deprecated.*'HalfCheetah-v"),
        ("Cartpole-v1", {}, "Did you mean 'CartPole-v1'"),
        ("CartPole-v9", {}, "'CartPole-v9'.*v1"),
        ("not an id!", {}, "there is no env"),
        ("absent.module.Env", {}, "there is no module absent.module"),
        ("absent:Env-v0", {}, "No module named 'absent'"),
        ("absent.py:Env", {}, "there is no file"),
        ("CartPole-v1", {"size": 1}, "env_config .*'CartPole-v1'.*'size'"),
        ("corridors.py:Corridor", {"lenght": 1}, "Did you mean 'length'"),
        ("corridors.py:Corridor", {"width": 1}, "env_config .*Corridor.*'width'"),
        ("corridors.py:not_an_env", {}, "does not extend gymnasium.Env"),
    ],
)
def test_make_env_rejects_invalid_source_or_config(source, config, message, spec_dir):
    with pytest.raises(TuneError, match=message):
        make_env(EnvConfig(source, config), spec_dir)


@pytest.mark.parametrize(
    ("algorithm", "source", "advice"),
    [("SAC", "CartPole-v1", "PPO, A2C, DQN."), ("DQN", "Pendulum-v1", "PPO, A2C, SAC, TD3, DDPG.")],
)
def test_check_action_space_suggests_compatible_algorithms(algorithm, source, advice):
    with pytest.raises(TuneError, match=f"{algorithm} .*action space .*{source}.* Use {advice}"):
        check_action_space(algorithm, gymnasium.make(source), EnvConfig(source))


@pytest.mark.parametrize(
    ("source", "module", "command"),
    [
        ("ALE/Pong-v9", "ale_py", r"pip install '\.\[atari\]'"),
        ("classic/rps_v2", "pettingzoo", r"pip install '\.\[rllib\]'"),
        ("mpe2.simple_v3", "mpe2", "pip install mpe2"),
    ],
)
def test_make_env_names_missing_package(source, module, command, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(TuneError, match=f"needs {module}.*{command}"):
        make_env(EnvConfig(source), ".")


def test_no_done_at_end_turns_termination_into_truncation():
    config = EnvConfig("CartPole-v1", bootstraps_at_end=True)
    episodes = []
    env = add_training_wrappers(make_env(config, "."), config, episodes)
    env.reset(seed=0)
    while not episodes:
        _, _, terminated, truncated, _ = env.step(0)
    assert (terminated, truncated) == (False, True)


def test_make_env_flattens_structured_observations():
    assert make_env(EnvConfig("Blackjack-v1"), ".").observation_space.shape == (45,)


def test_episode_summary_includes_last_info_values():
    class ScriptedEnv(gymnasium.Env):
        def reset(self, **_):
            return 0, {}

        def step(self, terminated):
            info = {
                "is_success": np.bool_(terminated),
                "deep": {"x": np.float32(2)},
                "name": "text",
            }
            return 0, 1.5, terminated, False, info

    episodes = []
    env = EpisodeRecorder(ScriptedEnv(), episodes)
    for actions in ([False, False, True], [False], [True]):
        env.reset()
        for action in actions:
            env.step(action)
    summary = summarize_episodes(episodes, 2)
    assert [summary[f"episode_reward_{statistic}"] for statistic in ("min", "mean", "max")] == [
        1.5,
        3,
        4.5,
    ]
    assert summary["episode_len_mean"] == 2
    assert summary["env_runners"]["episode_return_mean"] == 3
    assert summary["sampler_results"]["episode_reward_mean"] == 3
    assert summary["custom_metrics"] == {
        f"{name}_{statistic}": value
        for name, value in [("is_success", 1), ("deep/x", 2)]
        for statistic in ("mean", "min", "max")
    }
    assert math.isnan(summarize_episodes([], 0)["episode_reward_mean"])


@pytest.mark.parametrize(
    "space",
    [gymnasium.spaces.Discrete(3, start=-1), gymnasium.spaces.MultiDiscrete([3], start=[-1])],
)
def test_make_env_shifts_spaces_with_nonzero_start(space, spec_dir):
    class EchoEnv(gymnasium.Env):
        observation_space = action_space = space

        def step(self, action):
            return action, float(np.sum(action)), False, False, {}

    env = make_env(EnvConfig(EchoEnv), spec_dir)
    assert not env.action_space.start.any()
    observation, reward, *_ = env.step(env.action_space.start)
    assert (observation.tolist(), reward) == ([1, 0, 0], -1)


def test_make_env_rejects_old_gym_interface(spec_dir):
    class OldGymEnv(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def reset(self):
            return 0

    with pytest.raises(TuneError, match="old Gym interface"):
        make_env(EnvConfig(OldGymEnv), spec_dir)
