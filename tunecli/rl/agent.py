"""Trains an SB3 model one iteration at a time, with the same result as one call of `learn`."""

import warnings
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
import torch

# The first optimiser imports this module, which takes seconds. Here, the fork server preloads it.
import torch._dynamo
from stable_baselines3.common import noise
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from tunecli.model.seeds import derive
from tunecli.registry import is_reference, load_reference
from tunecli.rl.algorithm_config import AlgorithmConfig, EvaluationConfig, NoiseConfig
from tunecli.rl.environments import (
    add_training_wrappers,
    check_action_space,
    make_env,
    select_policy,
)
from tunecli.rl.episodes import Episode, EpisodeRecorder
from tunecli.rl.overheads import fuse_optimizers, reduce_torch_overhead
from tunecli.rl.sb3_internals import RolloutEndCallback
from tunecli.rl.value_parsers import ACTIVATIONS

#: The arguments that SB3 reads from the model at every update, so they can change in place.
_MUTABLE_ARGUMENTS = {
    "batch_size",
    "gae_lambda",
    "gamma",
    "gradient_steps",
    "learning_starts",
    "max_grad_norm",
    "n_epochs",
    "policy_delay",
    "target_kl",
    "target_noise_clip",
    "target_policy_noise",
    "target_update_interval",
    "tau",
    "vf_coef",
}
#: The schedules that set the learning rate of a single optimiser.
_PER_OPTIMIZER_RATES = {"actor_lr", "critic_lr", "alpha_lr"}
#: RLlib's name for each statistic that SB3 logs under another name.
_RLLIB_STATISTIC_NAMES = {
    "learning_rate": "cur_lr",
    "exploration_rate": "cur_epsilon",
    "policy_gradient_loss": "policy_loss",
    "value_loss": "vf_loss",
    "loss": "total_loss",
    "approx_kl": "kl",
    "explained_variance": "vf_explained_var",
    "ent_coef": "alpha_value",
    "ent_coef_loss": "alpha_loss",
}


class Agent:
    """Owns an SB3 model and its training environments.

    Args:
        algorithm: The name of the algorithm's class in SB3.
        config: The translated config.
        spec_directory: The directory against which references are resolved.
        trial_seed: The seed to use unless `config` has one.
        use_gpu: Whether to train on a GPU, unless `config` names a device.
    """

    def __init__(
        self,
        algorithm: str,
        config: AlgorithmConfig,
        spec_directory: str,
        trial_seed: int,
        use_gpu: bool,
    ) -> None:
        self.algorithm = algorithm
        self.config = config
        self.seed: int = config.arguments.get("seed", trial_seed % 2**32)
        self._spec_directory = spec_directory
        self._finished_episodes: list[Episode] = []
        env_factories = [partial(self._make_training_env, i) for i in range(config.env.count)]
        vector_env = DummyVecEnv(env_factories)
        arguments = {
            "policy": select_policy(vector_env.observation_space),
            "device": "cuda" if use_gpu else "cpu",
            **self._resolve_arguments(vector_env.action_space),
            "seed": self.seed,
        }
        if config.env.normalize:
            vector_env = VecNormalize(vector_env, norm_reward=False)
        with warnings.catch_warnings():
            # `batches.configure_rollout` has already warned about this, with the spec's keys.
            warnings.filterwarnings("ignore", "You have specified a mini-batch")
            self.model = getattr(stable_baselines3, algorithm)(env=vector_env, **arguments)
        # The default logger creates a temporary directory in each call of `learn`.
        self.model.set_logger(Logger(None, []))
        fuse_optimizers(self.model.policy)
        self._install_schedules()

    def train_iteration(self) -> list[Episode]:
        """Sample and train for one iteration, and return the episodes that ended in it."""
        self.apply_schedules()
        with reduce_torch_overhead(self.model.policy):
            self.model.learn(
                self.config.steps_per_iteration,
                callback=RolloutEndCallback(self.apply_schedules),
                log_interval=None,
                reset_num_timesteps=False,
            )
        episodes = self._finished_episodes.copy()
        self._finished_episodes.clear()  # The recorders keep appending to this same list.
        return episodes

    def evaluate_policy(self, evaluation: EvaluationConfig) -> list[Episode]:
        """Run complete episodes in a new environment for `evaluation.duration`, and return them."""
        episodes: list[Episode] = []
        env = make_env(evaluation.env, self._spec_directory)
        env = gymnasium.wrappers.TimeLimit(env, evaluation.env.evaluation_horizon)
        base_seed = derive(self.seed, "evaluation", self.model.num_timesteps) % 2**32
        duration = 0
        with EpisodeRecorder(env, episodes) as env:
            while duration < evaluation.duration:
                self._run_episode(env, base_seed + len(episodes), evaluation.explore)
                if evaluation.in_timesteps:
                    duration += episodes[-1].length
                else:
                    duration += 1
        return episodes

    def get_learner_statistics(self) -> dict[str, float]:
        """Return the losses and rates of the latest update, under RLlib's names."""
        statistics = {}
        for key, value in self.model.logger.name_to_value.items():
            _, _, name = key.partition("/")
            statistics[name] = float(value)
        if "entropy_loss" in statistics:
            statistics["entropy"] = -statistics.pop("entropy_loss")
            statistics["entropy_coeff"] = self.model.ent_coef
        for name in self.config.schedules.keys() & _PER_OPTIMIZER_RATES:
            statistics[name] = self._get_scheduled_value(name)
        return {_RLLIB_STATISTIC_NAMES.get(name, name): value for name, value in statistics.items()}

    def update_config(self, config: AlgorithmConfig) -> bool:
        """Apply `config` to the existing model.

        Returns:
            False, with nothing changed, if `config` needs a new model.
        """
        old_arguments = self.config.arguments
        new_arguments = config.arguments
        changed_names = {
            name
            for name in old_arguments.keys() | new_arguments.keys()
            if old_arguments.get(name) != new_arguments.get(name)
        }
        # A removed argument needs a new model, because only the constructor knows its default.
        updatable_names = _MUTABLE_ARGUMENTS & new_arguments.keys()
        if (
            config.env != self.config.env
            or config.schedules.keys() != self.config.schedules.keys()
            or not changed_names <= updatable_names
        ):
            return False
        buffer = getattr(self.model, "rollout_buffer", None) or self.model.replay_buffer
        for name in changed_names:
            setattr(self.model, name, new_arguments[name])
            if name in ("gamma", "gae_lambda"):  # The buffer has a copy for computing returns.
                setattr(buffer, name, new_arguments[name])
        self.config = config
        self.apply_schedules()
        return True

    def apply_schedules(self) -> None:
        """Set the model's scheduled hyperparameters to their values at the current timestep."""
        # SB3 measures progress within one call of `learn`, so it is only given constant schedules.
        model = self.model
        schedules = self.config.schedules
        model.learning_rate = self._get_scheduled_value("learning_rate")
        model.lr_schedule = FloatSchedule(model.learning_rate)
        for name in schedules.keys() & {"clip_range", "clip_range_vf"}:
            setattr(model, name, FloatSchedule(self._get_scheduled_value(name)))
        if "ent_coef" in schedules:
            model.ent_coef = self._get_scheduled_value("ent_coef")
        if "epsilon" in schedules:
            model.exploration_rate = self._get_scheduled_value("epsilon")

    def close(self) -> None:
        """Close the training environments."""
        self.model.env.close()

    def _get_scheduled_value(self, name: str) -> float:
        return self.config.schedules[name](self.model.num_timesteps)

    def _install_schedules(self) -> None:
        model = self.model
        self.apply_schedules()
        if self.algorithm == "DQN":
            model.exploration_schedule = lambda _progress: self._get_scheduled_value("epsilon")
        # SB3 sets one learning rate on all optimisers, so a hook overrides it before each step.
        for name in self.config.schedules.keys() & _PER_OPTIMIZER_RATES:
            if name == "alpha_lr":
                optimizer = model.ent_coef_optimizer
            else:
                optimizer = getattr(model, name.removesuffix("_lr")).optimizer
            optimizer.register_step_pre_hook(partial(self._set_learning_rate, name))

    def _set_learning_rate(self, schedule_name: str, optimizer: Any, *_step_arguments: Any) -> None:
        update_learning_rate(optimizer, self._get_scheduled_value(schedule_name))

    def _run_episode(self, env: Any, seed: int, explore: bool) -> None:
        normalizer = self.model.get_vec_normalize_env()
        observation, _ = env.reset(seed=seed)
        while True:
            if normalizer:
                observation = normalizer.normalize_obs(observation)
            action, _ = self.model.predict(observation, deterministic=not explore)
            # Indexing with () converts a discrete action, which is a 0-d array, to a scalar.
            observation, _, terminated, truncated, _ = env.step(action[()])
            if terminated or truncated:
                return

    def _make_training_env(self, vector_index: int) -> Any:
        env = make_env(self.config.env, self._spec_directory, vector_index)
        check_action_space(self.algorithm, env, self.config.env)
        return add_training_wrappers(env, self.config.env, self._finished_episodes)

    def _resolve_arguments(self, action_space: Any) -> dict[str, Any]:
        """Return the constructor's arguments, with references loaded and `a/b` keys nested."""
        arguments: dict[str, Any] = {"policy_kwargs": {}}
        for key, value in deepcopy(self.config.arguments).items():
            group, _, name = key.rpartition("/")
            if isinstance(value, NoiseConfig):
                value = _make_action_noise(value, action_space.shape)
            elif name == "activation_fn" and value in ACTIVATIONS:
                value = getattr(torch.nn, ACTIVATIONS[value])
            elif name != "device" and is_reference(value):  # A device such as `cuda:0` has a colon.
                value = load_reference(value, self._spec_directory)
            if group:
                arguments[group][name] = value
            else:
                arguments[name] = value
        return arguments


def _make_action_noise(config: NoiseConfig, shape: tuple[int, ...]) -> Any:
    mean = np.zeros(shape)
    sigma = np.full(shape, config.sigma)
    if config.theta is None:
        return noise.NormalActionNoise(mean, sigma)
    return noise.OrnsteinUhlenbeckActionNoise(mean, sigma, config.theta, dt=1)
