"""Fails if Stable-Baselines3 no longer has a private name that `sb3_internals` uses."""

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def model():
    """A DQN, the only algorithm with every progress counter, that has trained for 20 steps."""
    stable_baselines3 = pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.logger import Logger

    model = stable_baselines3.DQN(
        "MlpPolicy", "CartPole-v1", buffer_size=100, learning_starts=0, train_freq=4, seed=0
    )
    model.set_logger(Logger(None, []))
    return model.learn(20)


def test_progress_counters_exist_and_increase_with_training(model):
    from tunecli.rl.sb3_internals import PROGRESS_COUNTERS

    before = {name: getattr(model, name) for name in PROGRESS_COUNTERS}
    model.learn(100, reset_num_timesteps=False)
    assert [name for name in PROGRESS_COUNTERS if getattr(model, name) <= before[name]] == []


def test_request_env_reset_resets_once_and_keeps_timestep_count(model, monkeypatch):
    from tunecli.rl.sb3_internals import request_env_reset

    reset_timesteps = []
    original_reset = model.env.reset

    def record_reset():
        reset_timesteps.append(model.num_timesteps)
        return original_reset()

    monkeypatch.setattr(model.env, "reset", record_reset)
    model.learn(4, reset_num_timesteps=False)
    request_env_reset(model)
    model.learn(4, reset_num_timesteps=False)
    model.learn(4, reset_num_timesteps=False)
    assert reset_timesteps == [24]


def test_rollout_end_callback_runs_after_each_rollout(model):
    from tunecli.rl.sb3_internals import RolloutEndCallback

    timesteps = []
    callback = RolloutEndCallback(lambda: timesteps.append(model.num_timesteps))
    model.learn(12, callback=callback, reset_num_timesteps=False)
    assert timesteps == [24, 28, 32]
