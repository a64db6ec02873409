"""Builds and validates RLlib's `AlgorithmConfig` from `RLlibSettings`."""

import dataclasses
import logging
from importlib import import_module
from typing import Any

from gymnasium import spaces
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.models.catalog import MODEL_DEFAULTS

from tunecli.model.errors import TuneError, format_name_suggestion
from tunecli.registry import is_reference, load_reference
from tunecli.rl.rllib import internals, keys, offline
from tunecli.rl.rllib.environments import CreatedEnv, EnvSpaces, record_policies
from tunecli.rl.rllib.policies import configure_policies
from tunecli.rl.rllib.settings import RLlibSettings

_MODEL_FIELDS = tuple(field.name for field in dataclasses.fields(DefaultModelConfig))
#: The fields that do nothing unless the user's connectors add the inputs that they expect.
_UNUSED_MODEL_FIELDS = ("lstm_use_prev_action", "lstm_use_prev_reward")
#: RLlib keeps a removed attribute, with this value.
_DEPRECATED_VALUE = -1
_OFFLINE_UPDATES_PER_ITERATION = 100
_ACTION_SPACES = {
    "DQN": (spaces.Discrete,),
    "SAC": (spaces.Box, spaces.Discrete),
    "TQC": (spaces.Box,),
    "CQL": (spaces.Box,),
    "IQL": (spaces.Box,),
}


def build_rllib_config(settings: RLlibSettings, env_spaces: EnvSpaces, spec_directory: str) -> Any:
    """Return the config for `settings`, without `env_config`, the default seed and the device.

    `env_spaces` describes the environment. References are resolved against `spec_directory`.

    Raises:
        TuneError: If RLlib does not have a key, would ignore it, or rejects its value.
    """
    name = settings.algorithm
    # RLlib's warnings are about its API stacks, which the user does not choose.
    logging.getLogger("ray.rllib").setLevel(logging.ERROR)
    config = getattr(import_module(f"ray.rllib.algorithms.{name.lower()}"), f"{name}Config")()
    _check_spaces(settings, env_spaces)
    if settings.uses_old_stack:
        config.api_stack(
            enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
        )
    config.environment(CreatedEnv, disable_env_checking=True)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=settings.env.count)
    config.learners(num_learners=0)
    config.resources(num_gpus=0)
    config.debugging(log_level="ERROR", log_sys_usage=False)
    try:
        if name in keys.OFFLINE_ALGORITHMS:
            _configure_offline_data(config, settings, env_spaces, spec_directory)
        _set_attributes(config, settings, spec_directory)
        _configure_model(config, settings, env_spaces)
        _configure_replay_buffer(config, settings, env_spaces)
        _configure_evaluation(config, settings)
        if env_spaces.is_multi_agent:
            configure_policies(config, settings.multi_agent, env_spaces, spec_directory)
            user_callbacks = config.callbacks_on_episode_end or []
            if callable(user_callbacks):
                user_callbacks = [user_callbacks]
            config.callbacks(on_episode_end=[record_policies, *user_callbacks])
        if settings.uses_old_stack:
            _convert_to_old_stack(config, settings)
        elif settings.env.normalize:
            _add_observation_filter(config, settings, env_spaces)
        config.copy().validate()
    except (ValueError, AssertionError, TypeError) as error:
        reason = str(error).partition("\nTo suppress all validation errors")[0]
        raise TuneError(f"RLlib rejects the config of {name}: {reason}") from None
    return config


def _check_spaces(settings: RLlibSettings, env_spaces: EnvSpaces) -> None:
    name = settings.algorithm
    env_name = settings.env.name
    if env_spaces.is_multi_agent and name not in keys.MULTI_AGENT_ALGORITHMS:
        raise TuneError(
            f"{name} does not support the multi-agent env {env_name}. Use "
            f"{', '.join(keys.MULTI_AGENT_ALGORITHMS)}."
        )
    if env_spaces.is_multi_agent and settings.uses_old_stack:
        raise TuneError(
            f"the multi-agent env {env_name} takes neither noisy nor exploration_config/type"
        )
    if settings.multi_agent and not env_spaces.is_multi_agent:
        raise TuneError(f"config key 'multiagent' is set, but env {env_name} has a single agent")
    for _, action_space in env_spaces.by_agent.values():
        if not isinstance(action_space, _ACTION_SPACES.get(name, spaces.Space)):
            raise TuneError(
                f"{name} does not support the action space {action_space} of env {env_name}. "
                "Use PPO."
            )


def _set_attributes(config: Any, settings: RLlibSettings, spec_directory: str) -> None:
    unused_attributes = keys.list_unused_attributes(settings.algorithm)
    for attribute, value in settings.attributes.items():
        user_key = settings.user_keys.get(attribute, attribute)
        default = getattr(config, attribute, _DEPRECATED_VALUE)
        if isinstance(default, int) and default == _DEPRECATED_VALUE:
            known_keys = [key for key in vars(config) if key != attribute]
            raise TuneError(
                f"RLlib's {settings.algorithm} has no config key {user_key!r}."
                f"{format_name_suggestion(user_key, known_keys)}"
            )
        is_read = settings.uses_old_stack and attribute in keys.OLD_STACK_ATTRIBUTES
        if attribute in unused_attributes and not is_read and value != default:
            raise TuneError(
                f"RLlib's {settings.algorithm} cannot apply config key {user_key!r}. Remove it."
            )
        if isinstance(default, bool) and not isinstance(value, bool):
            raise TuneError(f"config key {user_key!r} must be true or false, not {value!r}")
        if isinstance(default, int | float) and isinstance(value, str) and value != "auto":
            raise TuneError(f"config key {user_key!r} must be a number, not {value!r}")
        if is_reference(value):
            value = load_reference(value, spec_directory)
        setattr(config, attribute, value)
    if "train_batch_size_per_learner" in settings.attributes:
        config.train_batch_size = config.train_batch_size_per_learner
    if config.is_offline and settings.algorithm not in keys.OFFLINE_ALGORITHMS:
        raise TuneError(
            f"{settings.algorithm} cannot apply config key 'input'. To learn from recorded data, "
            f"use {', '.join(keys.OFFLINE_ALGORITHMS)}."
        )


def _configure_model(config: Any, settings: RLlibSettings, env_spaces: EnvSpaces) -> None:
    model = dict(settings.model)
    observes_images = all(len(space.shape) == 3 for space, _ in env_spaces.by_agent.values())
    if observes_images and "fcnet_hiddens" in model:
        # RLlib would ignore these layers. As with SB3, they follow the convolutions.
        head_layers = model.get("head_fcnet_hiddens", [])
        model["head_fcnet_hiddens"] = [*model.pop("fcnet_hiddens"), *head_layers]
        model.setdefault("head_fcnet_activation", model.pop("fcnet_activation", "relu"))
    if model.get("conv_filters") and not observes_images:
        raise TuneError(
            f"config key 'model/conv_filters' needs images, but env {settings.env.name} has none"
        )
    if model.get("use_lstm"):  # RLlib does not apply this default to a dict.
        model.setdefault("max_seq_len", DefaultModelConfig.max_seq_len)
    is_custom_module = "_rl_module_spec" in settings.attributes
    for key, value in model.items():
        if key not in _MODEL_FIELDS and not is_custom_module:
            raise TuneError(
                f"RLlib's {settings.algorithm} cannot apply config key 'model/{key}'."
                f"{format_name_suggestion(key, _MODEL_FIELDS)}"
            )
        is_unused = key in _UNUSED_MODEL_FIELDS and value and not settings.uses_old_stack
        if is_unused or settings.algorithm == "DreamerV3":
            raise TuneError(
                f"RLlib's {settings.algorithm} cannot apply config key 'model/{key}'. Remove it."
            )
    if settings.uses_old_stack:
        if "head_fcnet_hiddens" in model:
            config.hiddens = model.pop("head_fcnet_hiddens")
        for key in model.keys() - MODEL_DEFAULTS.keys():
            raise TuneError(f"with noisy or exploration_config, DQN cannot apply 'model/{key}'")
        config.training(model=model)
    elif model:
        config.rl_module(model_config=model)


def _configure_replay_buffer(config: Any, settings: RLlibSettings, env_spaces: EnvSpaces) -> None:
    options = dict(settings.replay_buffer)
    supported_keys = ["capacity"]
    buffer = dict(getattr(config, "replay_buffer_config", {}))
    if settings.algorithm in keys.REPLAY_ALGORITHMS:
        is_recurrent = settings.model.get("use_lstm")
        is_prioritized = options.pop("is_prioritized", not is_recurrent)
        if is_recurrent:
            _check_recurrent_replay(config, settings, env_spaces, is_prioritized)
        prefix = "MultiAgent" if env_spaces.is_multi_agent or settings.uses_old_stack else ""
        if is_prioritized:
            prefix += "Prioritized"
            supported_keys += ["alpha", "beta"]
        else:
            del buffer["alpha"], buffer["beta"]
        suffix = "ReplayBuffer" if settings.uses_old_stack else "EpisodeReplayBuffer"
        buffer["type"] = prefix + suffix
    for key in options:
        if key not in supported_keys:
            raise TuneError(
                f"the replay buffer of RLlib's {settings.algorithm} cannot apply {key!r}. With "
                f"this config, its options are {', '.join(supported_keys)}."
            )
    if buffer:
        config.replay_buffer_config = buffer | options


def _check_recurrent_replay(
    config: Any, settings: RLlibSettings, env_spaces: EnvSpaces, is_prioritized: bool
) -> None:
    """Reject the combinations with `use_lstm` in which RLlib 2.61 fails at its first update."""
    if settings.algorithm != "DQN":
        raise TuneError(f"RLlib's {settings.algorithm} cannot apply config key 'model/use_lstm'")
    conflicts = {
        "num_atoms above 1": config.num_atoms > 1,
        "prioritised replay": is_prioritized,
        "noisy or exploration_config/type": settings.uses_old_stack,
        "a multi-agent env": env_spaces.is_multi_agent,
    }
    names = [name for name, is_present in conflicts.items() if is_present]
    if names:
        conflict_text = ", or with ".join(names)
        raise TuneError(f"RLlib's DQN cannot combine 'model/use_lstm' with {conflict_text}")


def _configure_evaluation(config: Any, settings: RLlibSettings) -> None:
    overrides = dict(settings.evaluation_overrides)
    overrides.pop("env_config", None)  # The back end creates the environments.
    for key in overrides:
        if key != "explore":
            raise TuneError(f"evaluation_config takes env_config and explore, not {key!r}")
    config.evaluation(evaluation_config={**overrides, "num_envs_per_env_runner": 1})


def _configure_offline_data(
    config: Any, settings: RLlibSettings, env_spaces: EnvSpaces, spec_directory: str
) -> None:
    files = offline.find_files(settings.input_paths, spec_directory)
    observation_space, action_space = env_spaces.by_agent[None]
    config.environment(observation_space=observation_space, action_space=action_space)
    config.offline_data(
        input_=files,
        offline_data_class=offline.LocalOfflineData,
        dataset_num_iters_per_learner=_OFFLINE_UPDATES_PER_ITERATION,
        **offline.detect_layout(files[0]),
    )
    config.reporting(min_time_s_per_iteration=None, min_train_timesteps_per_iteration=0)
    config.evaluation(evaluation_config={"input_": "sampler"})
    if settings.algorithm == "CQL":
        # RLlib's validation rejects its own defaults for these, which CQL does not use.
        config.lr = None
        config.replay_buffer_config = {"type": "EpisodeReplayBuffer"}


def _add_observation_filter(config: Any, settings: RLlibSettings, env_spaces: EnvSpaces) -> None:
    """The new API stack ignores `observation_filter`, and has a connector instead."""
    if settings.algorithm in keys.OFFLINE_ALGORITHMS or internals.has_env_connector(config):
        raise TuneError(
            "observation_filter cannot be combined with recorded data or env_to_module_connector"
        )
    is_multi_agent = env_spaces.is_multi_agent
    config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter(multi_agent=is_multi_agent))


def _convert_to_old_stack(config: Any, settings: RLlibSettings) -> None:
    """Move the values of DQN's `config` to the attributes that the old API stack reads."""
    if isinstance(config.lr, list):
        config.lr_schedule = config.lr
        config.lr = config.lr_schedule[0][1]
    if config.exploration_config["type"] == "EpsilonGreedy":
        points = config.epsilon
        if not isinstance(points, list):
            points = [(0, points), (1, points)]
        if len(points) > 2:
            raise TuneError("with noisy: true, config key 'epsilon' must have at most two points")
        (_, initial_epsilon), (timesteps, final_epsilon) = points
        config.exploration_config = {
            "type": "EpsilonGreedy",
            "initial_epsilon": initial_epsilon,
            "final_epsilon": final_epsilon,
            "epsilon_timesteps": timesteps,
        }
    buffer = config.replay_buffer_config
    for name in ("alpha", "beta"):
        if name in buffer:
            buffer[f"prioritized_replay_{name}"] = buffer.pop(name)
    if settings.env.normalize:
        config.observation_filter = "MeanStdFilter"
