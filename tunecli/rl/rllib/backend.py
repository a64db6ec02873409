"""Trains one trial with an RLlib `Algorithm`."""

import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from ray.rllib.utils.debug import update_global_seed_if_necessary

from tunecli.model.keys import merge_dicts
from tunecli.model.seeds import derive
from tunecli.rl.algorithm_config import EnvConfig
from tunecli.rl.backends import IterationOutcome
from tunecli.rl.env_sources import create_env
from tunecli.rl.episodes import Episode
from tunecli.rl.overheads import fuse_optimizer, reduce_torch_overhead
from tunecli.rl.rllib import checkpoints, environments, internals, keys
from tunecli.rl.rllib.builder import build_rllib_config
from tunecli.rl.rllib.translation import translate_config
from tunecli.trainable.context import TrialContext

#: RLlib adds offsets to its seed, and numpy accepts only seeds below 2**32.
_SEED_LIMIT = 2**31
#: The parts of RLlib's result that are kept. The others are timers, the config and the host.
_RESULT_KEYS = ("env_runners", "learners", "evaluation", "info")
#: The names of RLlib's metrics that time its own code.
_TIMER_NAME = re.compile(r"timers?$|_connector$|_throughput|^sampler_perf|^time_between|_time_ms$")


class RLlibBackend:
    """Implements `Backend` for `algorithm`, with a trial's `config` and `context`."""

    def __init__(self, algorithm: str, config: dict[str, Any], context: TrialContext) -> None:
        internals.avoid_ray_instance()
        self._spec_directory = context.spec_dir
        self._settings = translate_config(algorithm, config, context.stop, context.spec_dir)
        self._training_episodes: list[Episode] = []
        self._evaluation_episodes: list[Episode] = []
        self.timesteps = 0
        rllib_config = self._build_config(context)
        self.episode_window = int(rllib_config.metrics_num_episodes_for_smoothing)
        self.model = internals.create_algorithm(rllib_config, context.get_trial_dir())
        for optimizer in internals.list_optimizers(self.model):
            fuse_optimizer(optimizer)
            if self._settings.adam_epsilon:  # The new API stack does not read it.
                for group in optimizer.param_groups:
                    group["eps"] = self._settings.adam_epsilon
        if algorithm in keys.ASYNCHRONOUS_ALGORITHMS:
            internals.propagate_learner_thread_errors(self.model)

    def train_iteration(self, iteration: int) -> IterationOutcome:
        self._anneal_replay_beta()
        with reduce_torch_overhead(self._collect_networks()):
            result = self.model.train()
        if self._settings.algorithm in keys.OFFLINE_ALGORITHMS:
            config = self.model.config
            self.timesteps += config.dataset_num_iters_per_learner * config.total_train_batch_size
        else:
            self.timesteps = int(result["num_env_steps_sampled_lifetime"])
        metrics = _select_numbers({key: result[key] for key in _RESULT_KEYS if key in result})
        if "learners" in metrics:
            by_policy = dict(metrics["learners"])
            by_policy.pop("__all_modules__", None)
            metrics["info"] = {"learner": by_policy}
        evaluation_episodes = None
        interval = self.model.config.evaluation_interval
        if interval and iteration % interval == 0:
            evaluation_episodes = _pop_episodes(self._evaluation_episodes)
        else:
            metrics.pop("evaluation", None)  # RLlib repeats the latest evaluation.
        return IterationOutcome(
            _pop_episodes(self._training_episodes), evaluation_episodes, metrics
        )

    def write_checkpoint(self, directory: Path) -> None:
        checkpoints.write_checkpoint(self.model, self.timesteps, directory)

    def read_checkpoint(self, directory: Path) -> None:
        self.timesteps = checkpoints.read_checkpoint(self.model, directory)
        # With the initial seed, every restore would repeat the random numbers of the trial's start.
        seed = derive(self.model.config.seed, "restore", self.timesteps) % _SEED_LIMIT
        update_global_seed_if_necessary("torch", seed)
        if self.model.env_runner:
            internals.set_env_seed(self.model.env_runner, seed)

    def export_model(self, directory: Path) -> Path:
        return checkpoints.write_model(self.model, directory)

    def update_config(self, config: dict[str, Any]) -> bool:
        return False  # RLlib freezes the config of a built algorithm.

    def close(self) -> None:
        self.model.stop()

    def _build_config(self, context: TrialContext) -> Any:
        settings = self._settings
        env = create_env(settings.env, self._spec_directory)
        env_spaces = environments.describe_spaces(env, settings.env)
        env.close()
        config = build_rllib_config(settings, env_spaces, self._spec_directory)
        if config.seed is None:
            config.seed = context.get_seed()
        config.seed %= _SEED_LIMIT
        if context.get_trial_resources().get("gpu"):
            if settings.uses_old_stack:
                config.resources(num_gpus=1)
            else:
                config.learners(num_gpus_per_learner=1)
        config.env_config = self._make_env_context(settings.env, self._training_episodes, True)
        options = merge_dicts(
            settings.env.config, settings.evaluation_overrides.get("env_config", {})
        )
        evaluation_env = replace(
            settings.env, config=options, horizon=settings.env.evaluation_horizon
        )
        env_context = self._make_env_context(evaluation_env, self._evaluation_episodes, False)
        config.evaluation(evaluation_config={"env_config": env_context})
        if settings.env.normalize and not settings.uses_old_stack:
            config.callbacks(on_evaluate_start=_copy_observation_filter)
        return config

    def _make_env_context(
        self, env_config: EnvConfig, finished_episodes: list[Episode], is_training: bool
    ) -> dict[str, Any]:
        spec_directory = self._spec_directory
        vector_indices = itertools.count()

        # RLlib copies its config deeply. Unlike a method, a function is not copied.
        def create_wrapped_env() -> Any:
            env = create_env(env_config, spec_directory, next(vector_indices))
            return environments.wrap_env(env, env_config, finished_episodes, is_training)

        return {environments.CREATOR_KEY: create_wrapped_env}

    def _collect_networks(self) -> Any:
        if self._settings.uses_old_stack:
            return self.model.get_policy().model
        return torch.nn.ModuleList(internals.get_learner(self.model).module.values())

    def _anneal_replay_beta(self) -> None:
        schedule = self._settings.beta_schedule
        if schedule is None:
            return
        if self._settings.uses_old_stack:
            options = self.model.local_replay_buffer.underlying_buffer_call_args
        else:
            options = self.model.config.replay_buffer_config
        options["beta"] = schedule(self.timesteps)


def _copy_observation_filter(*, algorithm: Any, **_: Any) -> None:
    """RLlib's `on_evaluate_start`. RLlib sends the filter's statistics only to remote workers."""
    state = internals.get_env_connector(algorithm.env_runner).get_state()
    internals.get_env_connector(algorithm.eval_env_runner).set_state(state)


def _pop_episodes(episodes: list[Episode]) -> list[Episode]:
    """Empty `episodes`, to which the recorders keep appending, and return what it held."""
    popped = episodes.copy()
    episodes.clear()
    return popped


def _select_numbers(metrics: dict[Any, Any]) -> dict[str, Any]:
    """Return the scalars in the nested `metrics` as built-in numbers, without RLlib's timers."""
    selected: dict[str, Any] = {}
    for key, value in metrics.items():
        if _TIMER_NAME.search(str(key)):
            continue
        if isinstance(value, dict):
            nested = _select_numbers(value)
            if nested:
                selected[str(key)] = nested
        elif isinstance(value, int | float | np.number | np.ndarray) and np.size(value) == 1:
            selected[str(key)] = np.asarray(value).item()
    return selected
