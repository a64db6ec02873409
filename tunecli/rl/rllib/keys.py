"""Tables of how config keys reach the attributes of RLlib 2.61's `AlgorithmConfig`."""

OFFLINE_ALGORITHMS = ("BC", "MARWIL", "CQL", "IQL")
ASYNCHRONOUS_ALGORITHMS = ("APPO", "IMPALA")
REPLAY_ALGORITHMS = ("DQN", "SAC", "TQC")
MULTI_AGENT_ALGORITHMS = ("PPO", "APPO", "IMPALA", "DQN", "SAC", "TQC")

#: The SB3 algorithm whose aliases and value checks each algorithm shares. The default is PPO.
SIMILAR_ALGORITHMS = {"DQN": "DQN", "SAC": "SAC", "TQC": "SAC", "CQL": "SAC", "IQL": "SAC"}

_COMMON_ATTRIBUTES = {
    "gamma": "gamma",
    "seed": "seed",
    "max_grad_norm": "grad_clip",
    "min_sample_timesteps_per_iteration": "min_sample_timesteps_per_iteration",
    "stats_window_size": "metrics_num_episodes_for_smoothing",
    "evaluation_interval": "evaluation_interval",
}
_REPLAY_ATTRIBUTES = {
    **_COMMON_ATTRIBUTES,
    "batch_size": "train_batch_size_per_learner",
    "learning_starts": "num_steps_sampled_before_learning_starts",
    "n_steps": "n_step",
    "tau": "tau",
    "training_intensity": "training_intensity",
}
#: By similar algorithm, the attribute that gets the value of each `Setting.name` unchanged.
ATTRIBUTES_BY_SETTING = {
    "PPO": {
        **_COMMON_ATTRIBUTES,
        "gae_lambda": "lambda_",
        "vf_coef": "vf_loss_coeff",
        "batch_size": "minibatch_size",
        "n_epochs": "num_epochs",
        "train_batch_size": "train_batch_size_per_learner",
        "rollout_fragment_length": "rollout_fragment_length",
    },
    "DQN": {**_REPLAY_ATTRIBUTES, "target_update_interval": "target_network_update_freq"},
    "SAC": {
        **_REPLAY_ATTRIBUTES,
        "target_entropy": "target_entropy",
        "initial_alpha": "initial_alpha",
        "twin_q": "twin_q",
    },
}

#: Keys whose attribute has another name.
RENAMED_KEYS = {
    "callbacks": "callbacks_class",
    "custom_eval_function": "custom_evaluation_function",
    "env_to_module_connector": "_env_to_module_connector",
    "module_to_env_connector": "_module_to_env_connector",
    "learner_connector": "_learner_connector",
    "learner_class": "_learner_class",
    "rl_module_spec": "_rl_module_spec",
    "min_iter_time_s": "min_time_s_per_iteration",
    "min_time_s_per_reporting": "min_time_s_per_iteration",
    "min_train_timesteps_per_reporting": "min_train_timesteps_per_iteration",
    "minibatch_buffer_size": "circular_buffer_num_batches",
}
#: Keys of `model` that `DefaultModelConfig` has under another name.
RENAMED_MODEL_KEYS = {
    "post_fcnet_hiddens": "head_fcnet_hiddens",
    "post_fcnet_activation": "head_fcnet_activation",
    "free_logstd": "free_log_std",
}
#: The keys of `multiagent`. Each may also be at the top level.
MULTI_AGENT_KEYS = ("policies", "policy_mapping", "policy_mapping_fn", "policies_to_train")
#: The attributes that RLlib's learners read separately for each policy.
PER_POLICY_ATTRIBUTES = (
    "lr",
    "actor_lr",
    "critic_lr",
    "alpha_lr",
    "grad_clip",
    "entropy_coeff",
    "clip_param",
    "vf_clip_param",
    "vf_loss_coeff",
    "kl_coeff",
    "kl_target",
)

#: Attributes that RLlib accepts and then ignores in its new API stack, or that need a Ray instance.
#: Any value but the default is an error.
_UNUSED_ATTRIBUTES = """
    optimizer opt_type decay momentum epsilon replay_proportion replay_buffer_num_slots sigma0
    categorical_distribution_temperature before_learn_on_batch observation_fn preprocessor_pref
    use_gae action_mask_key sample_collector fake_sampler observation_space action_space
    off_policy_estimation_methods offline_evaluation_interval input_filesystem shuffle_buffer_size
    offline_data_class replay_sequence_length algorithm_config_overrides_per_module
    _separate_vf_optimizer _lr_vf _disable_preprocessor_api _disable_action_flattening
"""
_EPOCH_ATTRIBUTES = "num_epochs minibatch_size shuffle_batch_per_epoch"
_UNUSED_ATTRIBUTES_BY_ALGORITHM = {
    **dict.fromkeys((*REPLAY_ALGORITHMS, *OFFLINE_ALGORITHMS), _EPOCH_ATTRIBUTES),
    "DreamerV3": f"{_EPOCH_ATTRIBUTES} lr grad_clip train_batch_size_per_learner",
}
#: Of the unused attributes, those that the old API stack's DQN does read.
OLD_STACK_ATTRIBUTES = ("sigma0", "categorical_distribution_temperature")


def list_unused_attributes(algorithm: str) -> list[str]:
    """Return the attributes of the config of `algorithm` that cannot take effect."""
    names = f"{_UNUSED_ATTRIBUTES} {_UNUSED_ATTRIBUTES_BY_ALGORITHM.get(algorithm, '')}".split()
    if algorithm == "DQN":
        names.remove("epsilon")  # For IMPALA and APPO, it is a parameter of RMSProp.
    return names
