"""The config keys that the built-in algorithms apply, with their aliases and parsers."""

from functools import cache

from msgspec import Struct

from tunecli.rl import value_parsers as parsers

ON_POLICY = ("PPO", "A2C")
#: The off-policy algorithms that have separate actor and critic networks.
ACTOR_CRITIC = ("SAC", "TD3", "DDPG")
OFF_POLICY = ("DQN", *ACTOR_CRITIC)
ALL_ALGORITHMS = (*ON_POLICY, *OFF_POLICY)


class Setting(Struct, frozen=True):
    """Defines one setting of `algorithms`: the config keys that set it, and its parser."""

    algorithms: tuple[str, ...]
    #: The equivalent config keys, separated by spaces. Nested keys are written `a/b`.
    aliases: str
    parse: parsers.Parser

    @property
    def keys(self) -> list[str]:
        """The config keys in `aliases`."""
        return self.aliases.split()

    @property
    def name(self) -> str:
        """The first of `keys`, which identifies the setting in `ConfigReader`."""
        return self.keys[0]


def _nest_keys(groups: tuple[str, ...], keys: tuple[str, ...]) -> str:
    """Return the aliases `group/key` for every combination of `groups` and `keys`."""
    return " ".join(f"{group}/{key}" for group in groups for key in keys)


# RLlib's newer name comes first.
_ACTOR_GROUPS = ("policy_model_config", "policy_model")
_CRITIC_GROUPS = ("q_model_config", "Q_model")
_SIZE_KEYS = ("fcnet_hiddens", "hidden_layer_sizes")
_ACTIVATION_KEYS = ("fcnet_activation", "hidden_activation")
_parse_auto = parsers.make_choice_parser("auto")

#: The arguments of SB3's constructors. Each is followed by RLlib's keys of the same meaning.
ARGUMENT_SETTINGS = (
    Setting(ALL_ALGORITHMS, "gamma", parsers.parse_fraction),
    Setting(ALL_ALGORITHMS, "seed", parsers.make_number_parser(0, 2**32 - 1, integer=True)),
    Setting(ALL_ALGORITHMS, "device", parsers.parse_string),
    Setting(
        ALL_ALGORITHMS,
        "policy",
        parsers.make_union_parser(
            parsers.make_choice_parser("MlpPolicy", "CnnPolicy", "MultiInputPolicy"),
            parsers.parse_reference,
        ),
    ),
    Setting(
        (*ON_POLICY, "DQN"), "max_grad_norm grad_clip grad_norm_clipping", parsers.parse_positive
    ),
    Setting((*ON_POLICY, "SAC"), "use_sde", parsers.parse_boolean),
    Setting((*ON_POLICY, "SAC"), "sde_sample_freq", parsers.parse_count_or_minus_one),
    Setting(ON_POLICY, "n_steps", parsers.parse_count),
    Setting(ON_POLICY, "gae_lambda lambda lambda_", parsers.parse_fraction),
    Setting(ON_POLICY, "vf_coef vf_loss_coeff", parsers.parse_non_negative),
    Setting(ON_POLICY, "normalize_advantage", parsers.parse_boolean),
    Setting(ON_POLICY, "rollout_buffer_class", parsers.parse_reference),
    Setting(ON_POLICY, "rollout_buffer_kwargs", parsers.parse_mapping),
    Setting(
        ("PPO",),
        "batch_size minibatch_size sgd_minibatch_size sgd_batchsize",
        parsers.make_number_parser(2, integer=True),
    ),
    Setting(("PPO",), "n_epochs num_epochs num_sgd_iter", parsers.parse_count),
    Setting(("PPO",), "target_kl", parsers.parse_positive),
    Setting(("A2C",), "use_rms_prop", parsers.parse_boolean),
    Setting(("A2C",), "rms_prop_eps", parsers.parse_positive),
    Setting(
        OFF_POLICY, "batch_size train_batch_size train_batch_size_per_learner", parsers.parse_count
    ),
    Setting(OFF_POLICY, "buffer_size replay_buffer_config/capacity", parsers.parse_count),
    Setting(
        OFF_POLICY,
        "learning_starts num_steps_sampled_before_learning_starts "
        "replay_buffer_config/learning_starts",
        parsers.parse_count_or_zero,
    ),
    Setting(
        OFF_POLICY,
        "n_steps n_step",
        parsers.make_union_parser(parsers.parse_count, parsers.parse_range),
    ),
    Setting(OFF_POLICY, "tau", parsers.parse_fraction),
    Setting(
        OFF_POLICY,
        "train_freq rollout_fragment_length sample_batch_size",
        parsers.make_union_parser(parsers.parse_frequency, _parse_auto),
    ),
    Setting(OFF_POLICY, "gradient_steps", parsers.parse_count_or_minus_one),
    Setting(OFF_POLICY, "optimize_memory_usage", parsers.parse_boolean),
    Setting(OFF_POLICY, "replay_buffer_class", parsers.parse_reference),
    Setting(OFF_POLICY, "replay_buffer_kwargs", parsers.parse_mapping),
    Setting(
        ("DQN",), "target_update_interval target_network_update_freq", parsers.parse_count_or_zero
    ),
    Setting(("SAC",), "target_update_interval", parsers.parse_count),
    Setting(
        ("SAC",),
        "ent_coef",
        parsers.make_union_parser(parsers.parse_non_negative, parsers.parse_learned_entropy),
    ),
    Setting(
        ("SAC",), "target_entropy", parsers.make_union_parser(parsers.parse_number, _parse_auto)
    ),
    Setting(("SAC",), "use_sde_at_warmup", parsers.parse_boolean),
    Setting(("TD3",), "policy_delay", parsers.parse_count),
    Setting(("TD3",), "target_policy_noise target_noise", parsers.parse_non_negative),
    Setting(("TD3",), "target_noise_clip", parsers.parse_non_negative),
    Setting(
        ALL_ALGORITHMS,
        "policy_kwargs/net_arch model/fcnet_hiddens model_config/fcnet_hiddens",
        parsers.parse_architecture,
    ),
    Setting(
        (*ON_POLICY, "DQN"),
        "policy_kwargs/activation_fn model/fcnet_activation model_config/fcnet_activation",
        parsers.parse_activation,
    ),
    Setting(
        ACTOR_CRITIC,
        "policy_kwargs/activation_fn model/fcnet_activation model_config/fcnet_activation "
        "actor_hidden_activation critic_hidden_activation "
        f"{_nest_keys(_ACTOR_GROUPS, _ACTIVATION_KEYS)} "
        f"{_nest_keys(_CRITIC_GROUPS, _ACTIVATION_KEYS)}",
        parsers.parse_activation,
    ),
    Setting(ALL_ALGORITHMS, "policy_kwargs/features_extractor_class", parsers.parse_reference),
    Setting(ALL_ALGORITHMS, "policy_kwargs/features_extractor_kwargs", parsers.parse_mapping),
    Setting(ALL_ALGORITHMS, "policy_kwargs/optimizer_class", parsers.parse_reference),
    Setting(ALL_ALGORITHMS, "policy_kwargs/optimizer_kwargs", parsers.parse_mapping),
    Setting(ALL_ALGORITHMS, "policy_kwargs/normalize_images", parsers.parse_boolean),
    Setting(
        (*ON_POLICY, *ACTOR_CRITIC), "policy_kwargs/share_features_extractor", parsers.parse_boolean
    ),
    Setting((*ON_POLICY, "SAC"), "policy_kwargs/log_std_init", parsers.parse_number),
    Setting((*ON_POLICY, "SAC"), "policy_kwargs/use_expln", parsers.parse_boolean),
    Setting(ON_POLICY, "policy_kwargs/ortho_init", parsers.parse_boolean),
    Setting(ON_POLICY, "policy_kwargs/full_std", parsers.parse_boolean),
    Setting(ON_POLICY, "policy_kwargs/squash_output", parsers.parse_boolean),
    Setting(("SAC",), "policy_kwargs/clip_mean", parsers.parse_non_negative),
    Setting(ACTOR_CRITIC, "policy_kwargs/n_critics", parsers.parse_count),
)

#: The settings that `translation` converts to arguments, or that the trainable applies itself.
TRANSLATED_SETTINGS = (
    # Learning rates and other schedules
    Setting(ALL_ALGORITHMS, "learning_rate lr sgd_stepsize", parsers.parse_schedule),
    Setting(ALL_ALGORITHMS, "lr_schedule", parsers.parse_points),
    Setting(ACTOR_CRITIC, "actor_lr optimization/actor_learning_rate", parsers.parse_schedule),
    Setting(ACTOR_CRITIC, "critic_lr optimization/critic_learning_rate", parsers.parse_schedule),
    Setting(("SAC",), "alpha_lr optimization/entropy_learning_rate", parsers.parse_schedule),
    Setting(ON_POLICY, "ent_coef entropy_coeff", parsers.parse_schedule),
    Setting(ON_POLICY, "entropy_coeff_schedule", parsers.parse_points),
    Setting(("PPO",), "clip_range clip_param", parsers.parse_schedule),
    Setting(("PPO",), "clip_range_vf", parsers.parse_schedule),
    Setting(ALL_ALGORITHMS, "schedule_max_timesteps", parsers.parse_count),
    Setting(("DQN",), "adam_epsilon", parsers.parse_positive),
    # Batches
    Setting(
        ON_POLICY,
        "train_batch_size train_batch_size_per_learner timesteps_per_batch",
        parsers.parse_count,
    ),
    Setting(
        ON_POLICY,
        "rollout_fragment_length sample_batch_size",
        parsers.make_union_parser(parsers.parse_count, _parse_auto),
    ),
    Setting(OFF_POLICY, "training_intensity", parsers.parse_positive),
    Setting(
        ALL_ALGORITHMS,
        "min_sample_timesteps_per_iteration min_sample_timesteps_per_reporting "
        "timesteps_per_iteration",
        parsers.parse_count_or_zero,
    ),
    # Networks
    Setting(("DQN",), "hiddens", parsers.parse_layers),
    Setting(
        ACTOR_CRITIC, f"actor_hiddens {_nest_keys(_ACTOR_GROUPS, _SIZE_KEYS)}", parsers.parse_layers
    ),
    Setting(
        ACTOR_CRITIC,
        f"critic_hiddens {_nest_keys(_CRITIC_GROUPS, _SIZE_KEYS)}",
        parsers.parse_layers,
    ),
    Setting(ACTOR_CRITIC, "twin_q", parsers.parse_boolean),
    # Exploration
    Setting(
        ("DQN",), "epsilon", parsers.make_union_parser(parsers.parse_fraction, parsers.parse_points)
    ),
    Setting(
        ("DQN",),
        "exploration_initial_eps exploration_config/initial_epsilon",
        parsers.parse_fraction,
    ),
    Setting(
        ("DQN",), "exploration_final_eps exploration_config/final_epsilon", parsers.parse_fraction
    ),
    Setting(("DQN",), "exploration_config/epsilon_timesteps", parsers.parse_count_or_zero),
    Setting(("DQN",), "exploration_fraction", parsers.parse_fraction),
    Setting(("SAC",), "initial_alpha", parsers.parse_positive),
    Setting(
        ALL_ALGORITHMS,
        "exploration_config/type",
        parsers.make_union_parser(parsers.parse_string, parsers.parse_reference),
    ),
    Setting(
        ACTOR_CRITIC,
        "exploration_config/random_timesteps pure_exploration_steps",
        parsers.parse_non_negative,
    ),
    Setting(
        ACTOR_CRITIC,
        "action_noise exploration_config/stddev",
        parsers.make_union_parser(parsers.parse_non_negative, parsers.parse_reference),
    ),
    Setting(("TD3", "DDPG"), "exploration_config/ou_theta", parsers.parse_non_negative),
    Setting(("TD3", "DDPG"), "exploration_config/ou_sigma", parsers.parse_non_negative),
    Setting(("TD3", "DDPG"), "exploration_config/ou_base_scale", parsers.parse_non_negative),
    # Environments
    Setting(
        ALL_ALGORITHMS,
        "env",
        parsers.make_union_parser(parsers.parse_string, parsers.parse_reference),
    ),
    Setting(ALL_ALGORITHMS, "env_config env_kwargs", parsers.parse_mapping),
    Setting(ALL_ALGORITHMS, "n_envs", parsers.parse_count),
    Setting(
        ALL_ALGORITHMS,
        "num_env_runners num_rollout_workers num_workers",
        parsers.parse_count_or_zero,
    ),
    Setting(
        ALL_ALGORITHMS, "num_envs_per_env_runner num_envs_per_worker num_envs", parsers.parse_count
    ),
    Setting(ALL_ALGORITHMS, "horizon", parsers.parse_count),
    Setting(ALL_ALGORITHMS, "no_done_at_end", parsers.parse_boolean),
    Setting(ALL_ALGORITHMS, "model/dim", parsers.make_number_parser(36, 210, integer=True)),
    Setting(
        ALL_ALGORITHMS,
        "clip_rewards",
        parsers.make_union_parser(parsers.parse_boolean, parsers.parse_positive),
    ),
    Setting(
        ALL_ALGORITHMS,
        "observation_filter",
        parsers.make_choice_parser("NoFilter", "MeanStdFilter", "ConcurrentMeanStdFilter"),
    ),
    # Reporting
    Setting(
        ALL_ALGORITHMS,
        "stats_window_size metrics_num_episodes_for_smoothing metrics_smoothing_episodes",
        parsers.parse_count,
    ),
    Setting(ALL_ALGORITHMS, "evaluation_interval", parsers.parse_count_or_zero),
    Setting(
        ALL_ALGORITHMS,
        "evaluation_duration evaluation_num_episodes",
        parsers.make_union_parser(parsers.parse_count, _parse_auto),
    ),
    Setting(
        ALL_ALGORITHMS,
        "evaluation_duration_unit",
        parsers.make_choice_parser("episodes", "timesteps"),
    ),
    Setting(ALL_ALGORITHMS, "evaluation_config/env_config", parsers.parse_mapping),
    Setting((*ON_POLICY, "DQN", "SAC"), "evaluation_config/explore", parsers.parse_boolean),
)

_SETTINGS = (*ARGUMENT_SETTINGS, *TRANSLATED_SETTINGS)
#: The keys that at least one algorithm applies.
KNOWN_KEYS = frozenset(key for setting in _SETTINGS for key in setting.keys)


@cache
def get_settings_by_key(algorithm: str) -> dict[str, Setting]:
    """Return the settings of `algorithm`, with an entry for each of their keys."""
    settings_by_key = {}
    for setting in _SETTINGS:
        if algorithm in setting.algorithms:
            for key in setting.keys:
                settings_by_key[key] = setting
    return settings_by_key
