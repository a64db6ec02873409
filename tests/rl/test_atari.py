import numpy as np
import pytest

from tunecli.rl.algorithm_config import EnvConfig
from tunecli.rl.environments import add_training_wrappers, make_env

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def require_atari():
    for module in ("ale_py", "cv2", "stable_baselines3"):
        pytest.importorskip(module)


@pytest.mark.parametrize("env_id", ["PongNoFrameskip-v4", "PongDeterministic-v4", "ALE/Pong-v5"])
def test_make_env_stacks_four_frames_and_skips_four(env_id):
    env = make_env(EnvConfig(env_id), ".")
    _, before = env.reset(seed=0)
    observation, *_, after = env.step(0)
    assert (observation.shape, observation.dtype) == ((4, 84, 84), np.uint8)
    assert after["episode_frame_number"] - before["episode_frame_number"] == 4


def test_make_env_leaves_a_game_from_a_function_unchanged():
    def create_game():
        return make_env(EnvConfig("PongNoFrameskip-v4", atari_size=42), ".")

    assert make_env(EnvConfig(create_game), ".").observation_space.shape == (4, 42, 42)


def test_training_sees_lives_and_signs_but_results_have_game_scores():
    config = EnvConfig("SpaceInvadersNoFrameskip-v4")
    episodes = []
    env = add_training_wrappers(make_env(config, "."), config, episodes)
    env.reset(seed=0)
    rewards = []
    life_count = 0
    while not episodes:
        _, reward, terminated, *_ = env.step(1)
        rewards.append(reward)
        if terminated:
            life_count += 1
            env.reset()
    assert life_count == 3
    assert set(rewards) == {0, 1}
    assert episodes[0].reward >= 5 * sum(rewards)
