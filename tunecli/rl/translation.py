"""Translates a trial's config, with RLlib's keys or SB3's, to an `AlgorithmConfig`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from tunecli.model.errors import TuneError
from tunecli.model.keys import merge_dicts
from tunecli.model.stopping import StopRules
from tunecli.rl import batches
from tunecli.rl.algorithm_config import AlgorithmConfig, EnvConfig, EvaluationConfig, NoiseConfig
from tunecli.rl.config import ConfigReader, flatten_groups
from tunecli.rl.config_keys import ACTOR_CRITIC, ARGUMENT_SETTINGS, ON_POLICY
from tunecli.rl.schedules import PiecewiseLinearSchedule, Schedule, build_schedule, compute_horizon

MAX_ENV_COUNT = 10_000

_LAYERS_KEY = "policy_kwargs/net_arch"
_ACTIVATION_KEY = "policy_kwargs/activation_fn"
_EPSILON_TIMESTEPS_KEY = "exploration_config/epsilon_timesteps"
#: The parameters of Ornstein-Uhlenbeck noise, with RLlib's defaults.
_OU_NOISE_DEFAULTS = {
    "exploration_config/ou_theta": 0.15,
    "exploration_config/ou_sigma": 0.2,
    "exploration_config/ou_base_scale": 0.1,
}
_DEFAULT_REPLAY_ARGUMENTS = {"buffer_size": 1_000_000, "learning_starts": 100, "batch_size": 256}
#: SB3's defaults, where the translation depends on them. DQN has Ray 1.1's defaults instead,
#: because SB3's are tuned for Atari and learn nothing in a short run.
_DEFAULT_ARGUMENTS: dict[str, dict[str, Any]] = {
    "DQN": {
        "buffer_size": 50_000,
        "learning_starts": 1000,
        "batch_size": 32,
        "target_update_interval": 500,
    },
    "SAC": _DEFAULT_REPLAY_ARGUMENTS,
    "TD3": _DEFAULT_REPLAY_ARGUMENTS,
    "DDPG": _DEFAULT_REPLAY_ARGUMENTS,
}
_DEFAULT_LEARNING_RATES = {
    "PPO": 3e-4,
    "A2C": 7e-4,
    "DQN": 5e-4,
    "SAC": 3e-4,
    "TD3": 1e-3,
    "DDPG": 1e-3,
}
_DEFAULT_LAYERS = {"DQN": [256, 256], "SAC": [256, 256], "TD3": [400, 300], "DDPG": [400, 300]}
_DEFAULT_EVALUATION_EPISODES = 10
#: The values of `exploration_config/type` that each algorithm implements.
_EXPLORATION_TYPES = {
    "PPO": ("StochasticSampling",),
    "A2C": ("StochasticSampling",),
    "DQN": ("EpsilonGreedy",),
    "SAC": ("StochasticSampling",),
    "TD3": ("GaussianNoise", "OrnsteinUhlenbeckNoise"),
    "DDPG": ("GaussianNoise", "OrnsteinUhlenbeckNoise"),
}

#: Returns the run's length in timesteps, given the name of the setting that needs it.
HorizonGetter = Callable[[str], float]


def translate_config(
    algorithm: str, config: dict[str, Any], stop_rules: StopRules, spec_directory: str
) -> AlgorithmConfig:
    """Translate a trial's config.

    Args:
        algorithm: The name of a built-in algorithm.
        config: The trial's config.
        stop_rules: The trial's stop rules, which give schedules the length of the run.
        spec_directory: The directory against which references are resolved.

    Raises:
        TuneError: If a key is unknown, a value is invalid, or two keys conflict.
    """
    reader = ConfigReader(algorithm, config)
    env = build_env_config(reader)
    arguments = _read_arguments(reader)
    if algorithm in ON_POLICY:
        warnings = batches.configure_rollout(reader, arguments, env.count)
    else:
        warnings = batches.configure_replay(reader, arguments, env.count)
    steps_per_iteration = batches.compute_steps_per_iteration(reader, arguments, env.count)
    if algorithm == "DQN":
        warnings += _configure_q_network(reader, arguments)
    elif algorithm in ACTOR_CRITIC:
        _configure_actor_and_critic(reader, arguments)
    _configure_exploration(reader, arguments)

    def get_horizon(setting_name: str) -> float:
        explicit_horizon = reader.consume_value("schedule_max_timesteps")
        user_key = reader.get_user_key(setting_name)
        return explicit_horizon or compute_horizon(stop_rules, steps_per_iteration, user_key)

    return AlgorithmConfig(
        env=env,
        arguments=arguments,
        schedules=_build_schedules(reader, arguments, get_horizon, spec_directory),
        steps_per_iteration=steps_per_iteration,
        episode_window=reader.consume_value("stats_window_size", 100),
        evaluation=_build_evaluation_config(reader, env),
        unapplied_keys=reader.get_unapplied_keys(),  # This must follow every `consume_value`.
        warnings=warnings,
    )


def _read_arguments(reader: ConfigReader) -> dict[str, Any]:
    """Return the settings that are passed to SB3's constructor without translation."""
    arguments = dict(_DEFAULT_ARGUMENTS.get(reader.algorithm, {}))
    for setting in ARGUMENT_SETTINGS:
        if setting.name == "n_steps" and isinstance(reader.peek_value("n_steps"), tuple):
            continue  # Only RLlib samples n_step from a range.
        if reader.algorithm in setting.algorithms:
            value = reader.consume_value(setting.name)
            if value is not None:
                arguments[setting.name] = value
    return arguments


def translate_env_config(algorithm: str, config: dict[str, Any]) -> EnvConfig:
    """Return the source and options of the environment in a trial's `config` for `algorithm`."""
    keys = ("env", "env_config", "env_kwargs", "model/dim")
    values = {key: value for key, value in flatten_groups(config) if key in keys}
    return build_env_config(ConfigReader(algorithm, values, similar_algorithm="PPO"))


def build_env_config(reader: ConfigReader) -> EnvConfig:
    """Consume the settings in `reader` that concern the training environments."""
    if reader.peek_value("env") is None:
        raise TuneError(f"{reader.algorithm} needs an environment, such as env: CartPole-v1")
    reader.reject_combination("n_envs", "num_env_runners", "num_envs_per_env_runner")
    runner_count = max(1, reader.consume_value("num_env_runners", 0))
    envs_per_runner = reader.consume_value("num_envs_per_env_runner", 1)
    env_count = reader.consume_value("n_envs", runner_count * envs_per_runner)
    if env_count > MAX_ENV_COUNT:
        raise TuneError(
            f"the config has {env_count} environments for one trial, but the maximum is "
            f"{MAX_ENV_COUNT}"
        )
    return EnvConfig(
        source=reader.consume_value("env"),
        config=reader.consume_value("env_config", {}),
        count=env_count,
        horizon=reader.consume_value("horizon"),
        clip_rewards=reader.consume_value("clip_rewards"),
        normalize=reader.consume_value("observation_filter", "NoFilter") != "NoFilter",
        atari_size=reader.consume_value("model/dim", 84),
        bootstraps_at_end=reader.consume_value("no_done_at_end", False),
    )


def _build_evaluation_config(reader: ConfigReader, env: EnvConfig) -> EvaluationConfig | None:
    interval = reader.consume_value("evaluation_interval")
    if not interval:
        return None
    duration = _DEFAULT_EVALUATION_EPISODES
    in_timesteps = False
    # RLlib's "auto" evaluates for as long as an iteration trains. That has no equivalent here, so
    # the duration and its unit stay unapplied.
    if reader.peek_value("evaluation_duration") != "auto":
        duration = reader.consume_value("evaluation_duration", duration)
        in_timesteps = reader.consume_value("evaluation_duration_unit") == "timesteps"
    overrides = reader.consume_value("evaluation_config/env_config", {})
    has_stochastic_policy = reader.algorithm in ("PPO", "A2C", "SAC")
    return EvaluationConfig(
        env=replace(env, config=merge_dicts(env.config, overrides)),
        interval=interval,
        duration=duration,
        in_timesteps=in_timesteps,
        explore=reader.consume_value("evaluation_config/explore", has_stochastic_policy),
    )


def _configure_q_network(reader: ConfigReader, arguments: dict[str, Any]) -> list[str]:
    """Set DQN's layers, activation and optimiser in `arguments`, and return warnings."""
    layers = arguments.get(_LAYERS_KEY, _DEFAULT_LAYERS["DQN"])
    if isinstance(layers, dict):
        key = reader.get_user_key(_LAYERS_KEY)
        raise TuneError(f"DQN has one network, so config key {key!r} must be a list of sizes")
    adam_epsilon = reader.consume_value("adam_epsilon")
    if adam_epsilon:
        optimizer_options = arguments.get("policy_kwargs/optimizer_kwargs", {})
        arguments["policy_kwargs/optimizer_kwargs"] = {**optimizer_options, "eps": adam_epsilon}

    # RLlib adds a ReLU head after linear layers. Without one, the Q-function would be linear.
    uses_rllib_key = reader.get_user_key(_ACTIVATION_KEY) != _ACTIVATION_KEY
    has_linear_layers = uses_rllib_key and arguments.get(_ACTIVATION_KEY) == "linear"
    default_head_layers = [256] if has_linear_layers else []
    head_layers = reader.consume_value("hiddens", default_head_layers)
    all_layers = layers + head_layers
    arguments[_LAYERS_KEY] = all_layers
    if has_linear_layers and head_layers:
        arguments[_ACTIVATION_KEY] = "relu"
        return [
            f"linear layers cannot be mixed with the ReLU head, so all of {all_layers} use ReLU"
        ]
    return []


def _configure_actor_and_critic(reader: ConfigReader, arguments: dict[str, Any]) -> None:
    layers = arguments.get(_LAYERS_KEY, _DEFAULT_LAYERS[reader.algorithm])
    reader.reject_combination(_LAYERS_KEY, "actor_hiddens", "critic_hiddens")
    if isinstance(layers, list):
        arguments[_LAYERS_KEY] = {
            "pi": reader.consume_value("actor_hiddens", layers),
            "qf": reader.consume_value("critic_hiddens", layers),
        }
    reader.reject_combination("twin_q", "policy_kwargs/n_critics")
    twin_q = reader.consume_value("twin_q")
    if twin_q is not None:
        arguments["policy_kwargs/n_critics"] = 2 if twin_q else 1


def _configure_exploration(reader: ConfigReader, arguments: dict[str, Any]) -> None:
    if reader.peek_value("exploration_config/type") in _EXPLORATION_TYPES[reader.algorithm]:
        reader.consume_value("exploration_config/type")
    # SB3 takes random actions exactly until `learning_starts`, so no other value can be applied.
    if reader.peek_value("exploration_config/random_timesteps") == arguments.get("learning_starts"):
        reader.consume_value("exploration_config/random_timesteps")
    reader.reject_combination("initial_alpha", "ent_coef")
    initial_alpha = reader.consume_value("initial_alpha")
    if initial_alpha:
        arguments["ent_coef"] = f"auto_{initial_alpha}"
    action_noise = _read_action_noise(reader)
    if action_noise:
        arguments["action_noise"] = action_noise


def _read_action_noise(reader: ConfigReader) -> Any:
    """Return a `NoiseConfig`, the user's noise object or reference, or None for no noise."""
    has_deterministic_policy = reader.algorithm in ("TD3", "DDPG")
    if has_deterministic_policy and _requests_ou_noise(reader):
        theta, sigma, scale = (
            reader.consume_value(key, default) for key, default in _OU_NOISE_DEFAULTS.items()
        )
        # RLlib multiplies by the width of the action range, which SB3 scales to 2.
        return NoiseConfig(2 * sigma * scale, theta)
    # SB3's default is no noise, with which a deterministic policy never explores.
    default_noise = 0.1 if has_deterministic_policy else None
    noise = reader.consume_value("action_noise", default_noise)
    if not noise:
        return None
    if isinstance(noise, float):
        return NoiseConfig(noise)
    return noise


def _requests_ou_noise(reader: ConfigReader) -> bool:
    exploration_type = reader.peek_value("exploration_config/type")
    if exploration_type is None:
        return any(reader.peek_value(key) is not None for key in _OU_NOISE_DEFAULTS)
    return bool(exploration_type == "OrnsteinUhlenbeckNoise")


def _build_schedules(
    reader: ConfigReader,
    arguments: dict[str, Any],
    get_horizon: HorizonGetter,
    spec_directory: str,
) -> dict[str, Schedule]:
    schedules: dict[str, Schedule] = {}

    def add_schedule(name: str, default: float | None = None, overridden_by: str = "") -> None:
        setting_name = name
        if reader.peek_value(overridden_by):
            setting_name = overridden_by
        value = reader.consume_value(setting_name, default)
        if value is not None:
            get_setting_horizon = partial(get_horizon, setting_name)
            schedules[name] = build_schedule(value, get_setting_horizon, spec_directory)

    algorithm = reader.algorithm
    optimizer_rates = []
    if algorithm in ACTOR_CRITIC:
        optimizer_rates = ["actor_lr", "critic_lr"]
    if algorithm == "SAC" and isinstance(arguments.get("ent_coef", "auto"), str):
        optimizer_rates.append("alpha_lr")  # The entropy coefficient is learned.
    for name in optimizer_rates:
        add_schedule(name)
    if optimizer_rates and all(name in schedules for name in optimizer_rates):
        # No optimiser would use the user's `learning_rate`, so it stays unapplied.
        schedules["learning_rate"] = schedules["actor_lr"]
    else:
        add_schedule("learning_rate", _DEFAULT_LEARNING_RATES[algorithm], "lr_schedule")
    if algorithm in ON_POLICY:
        add_schedule("ent_coef", 0.0, "entropy_coeff_schedule")
    if algorithm == "PPO":
        add_schedule("clip_range", 0.2)
        add_schedule("clip_range_vf")
    if algorithm == "DQN":
        add_schedule("epsilon")
        if "epsilon" not in schedules:
            schedules["epsilon"] = build_epsilon_schedule(reader, get_horizon)
    return schedules


def build_epsilon_schedule(
    reader: ConfigReader, get_horizon: HorizonGetter
) -> PiecewiseLinearSchedule:
    """Consume DQN's exploration settings in `reader`. `get_horizon` gives the run's length."""
    reader.reject_combination("exploration_fraction", _EPSILON_TIMESTEPS_KEY)
    decay_steps = reader.consume_value(_EPSILON_TIMESTEPS_KEY)
    if decay_steps is None:
        decay_steps = 10_000
        has_fraction = reader.peek_value("exploration_fraction") is not None
        if has_fraction or reader.peek_value("schedule_max_timesteps"):
            fraction = reader.consume_value("exploration_fraction", 0.1)
            decay_steps = fraction * get_horizon("exploration_fraction")
    initial_epsilon = reader.consume_value("exploration_initial_eps", 1.0)
    final_epsilon = reader.consume_value("exploration_final_eps", 0.02)
    return PiecewiseLinearSchedule(((0, initial_epsilon), (decay_steps, final_epsilon)))
