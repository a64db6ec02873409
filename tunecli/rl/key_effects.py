"""Classifies RLlib's config keys since 2017 by their effect on learning.

A key with no effect is dropped with a note. Any other key is applied or is an error.
"""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

#: These configure frameworks, processes, devices, logging or fault tolerance.
_INERT_KEYS = """
    framework framework_str use_pytorch eager eager_* enable_* _enable_* _disable_execution_plan_api
    _fake_gpus torch_compile_* torch_ddp_kwargs *tf_session_args tf_debug_inf_or_nan devices gpu
    gpu_fraction num_gpus num_gpus_* num_cpus_* custom_resources_* memory memory_per_worker
    object_store_memory* placement_strategy extra_python_environs_* local_gpu_idx num_learners
    num_learner_workers num_aggregat* num_data_loader_buffers num_multi_gpu_tower_stacks
    num_gpu_loader_threads max_*requests_in_flight_* create_* validate_* recreate_failed_*
    restart_failed_* ignore_*_failures max_num_*_restarts delay_between_* num_consecutive_*
    *_timeout *_timeout_s timeout_s_* remote_* *_env_runner_states use_env_runner_state_server
    env_runner_state_* sample_async sampler_perf_stats_ema_coef gym_env_vectorize_mode
    episodes_to_numpy compress_observations synchronize_filters *_worker_filter_stats render_env
    record_env monitor disable_env_checking auto_wrap_old_gym_envs log_level log_sys_usage
    log_gradients logger_config write_logs print_freq full_trace_* simple_optimizer policy_map_ca*
    multiagent/policy_map_ca* output output_* evaluation_num_workers evaluation_num_env_runners
    evaluation_parallel_to_training evaluation_auto_* evaluation_error_* evaluation_force_*
    always_attach_evaluation_results min_iter_time_s min_time_s_per_* keep_per_episode_*
    export_native_model_files checkpoint_trainable_policies_only store_buffer_in_checkpoints
    materialize_* *_batches_kwargs use_state_preprocessor model/always_check_shapes
    replay_buffer_config/_enable_replay_buffer_api verbose tensorboard_log
"""
#: These change the algorithm, and Stable-Baselines3 has no equivalent.
_ALGORITHM_KEYS = """
    _* torch_skip_nan_gradients worker_* env_runner_cls async_updates sample_collector batch_mode
    episode_lookback_horizon add_default_connectors_* *_connector preprocessor_pref
    observation_space action_space action_mask_key normalize_actions clip_actions soft_horizon
    is_atari env_task_fn explore exploration_enabled callbacks callbacks_* fake_sampler optimizer
    optimizer_class grad_clip_by shuffle_* never_skip_update learner_* rl_module* stats_cls_lookup
    multiagent/* policies policies_to_train policy_mapping* policy_states_are_swappable
    observation_fn count_steps_by agent_to_module_mapping_fn algorithm_config_overrides_per_module
    input input_* input_config/* offline_* *_offline_eval_* prelearner_* dataset_num_iters_*
    ignore_final_observation actions_in_input_normalized postprocess_inputs ope_* in_evaluation
    off_policy_estimation_methods evaluation_config/* custom_*eval*_function
    min_train_timesteps_per_* use_critic use_gae use_kl_loss kl_coeff kl_target vf_clip_param
    vf_share_layers microbatch_size rollout_batchsize min_steps_per_task load_checkpoint double_q
    dueling noisy sigma0 num_atoms v_min v_max td_error_loss_fn burn_in burn_in_len
    categorical_distribution_temperature before_learn_on_batch soft_q softmax_temp parameter_noise
    per_worker_exploration prioritized_replay prioritized_replay_* replay_mode
    final_prioritized_replay_beta beta_annealing_fraction replay_batch_size replay_sequence_length
    smooth_target_policy use_huber huber_threshold l2_reg noise_scale exploration_noise_type
    exploration_should_anneal exploration_final_scale exploration_gaussian_sigma exploration_ou_*
    exploration_theta exploration_sigma act_noise actor_loss_coeff critic_loss_coeff
    Q_model/* policy_model/* q_model_config/* policy_model_config/* value_model_config/*
"""
_MODEL_KEYS = """
    _* conv_* post_fcnet_* head_fcnet_* fusionnet_* fcnet_*_initializer* fcnet_use_layernorm lstm_*
    attention_* custom_* use_lstm use_attention max_seq_len state_shape vf_share_layers free_log_std
    free_logstd log_std_clip_param no_final_linear squash_to_range framestack num_framestacks
    grayscale zero_mean channel_major encoder_latent_dim
"""
_ALGORITHM_KEYS_BY_GROUP = {
    "model": _MODEL_KEYS,
    "model_config": _MODEL_KEYS,
    "exploration_config": """
        temperature warmup_timesteps initial_scale final_scale scale_timesteps *_schedule
        initial_stddev sub_exploration feature_* inverse_net_* forward_net_* beta eta lr
        embeds_dim encoder_net_config rho k_nn
    """,
    "replay_buffer_config": """
        type alpha beta prioritized_replay prioritized_replay_* replay_* storage_unit
        worker_side_prioritization no_local_replay_buffer underlying_buffer_config
    """,
}

#: These set the length of an iteration. Only RLlib applies them.
ITERATION_TIME_KEYS = ("min_time_s_per_iteration", "min_iter_time_s", "min_time_s_per_reporting")
#: `fnmatch` patterns, with nested keys written `a/b`.
_INERT_PATTERNS = tuple(_INERT_KEYS.split())
#: The patterns of all keys that no Stable-Baselines3 algorithm applies.
RLLIB_ONLY_PATTERNS = (
    *_INERT_PATTERNS,
    *_ALGORITHM_KEYS.split(),
    *(f"{group}/{key}" for group, keys in _ALGORITHM_KEYS_BY_GROUP.items() for key in keys.split()),
)

#: The values that describe what both back ends do without the key.
_COMMON_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "preprocessor_pref": ("deepmind",),
    "soft_horizon": (False,),
    "exploration_enabled": (True,),
    "input": ("sampler",),
    "evaluation_config/input": ("sampler",),
    "noisy": (False,),
    "soft_q": (False,),
    "parameter_noise": (False,),
    "per_worker_exploration": (False,),
    "worker_side_prioritization": (False,),
    "replay_buffer_config/worker_side_prioritization": (False,),
    "replay_buffer_config/replay_sequence_length": (1,),
    "replay_sequence_length": (1,),
    "use_gae": (True,),
    "vtrace_drop_last_ts": (False,),
    "shuffle_sequences": (True,),
    "model/use_attention": (False,),
    "model/no_final_linear": (False,),
    "model/squash_to_range": (False,),
    "model/framestack": (True,),
    "model/grayscale": (True,),
    "model/zero_mean": (False,),
}
#: The values that describe what Stable-Baselines3 does.
_SB3_DEFAULTS: dict[str, tuple[Any, ...]] = {
    **_COMMON_DEFAULTS,
    "batch_mode": ("truncate_episodes",),
    "count_steps_by": ("env_steps",),
    "explore": (True,),
    "clip_actions": (True,),
    "grad_clip_by": ("global_norm",),
    "shuffle_batch_per_epoch": (True,),
    "use_critic": (True,),
    "use_kl_loss": (False,),
    "kl_coeff": (0,),
    "vf_share_layers": (False,),
    "double_q": (False,),
    "dueling": (False,),
    "num_atoms": (1,),
    "td_error_loss_fn": ("huber",),
    "prioritized_replay": (False,),
    "replay_buffer_config/prioritized_replay": (False,),
    "replay_buffer_config/type": ("ReplayBuffer", "MultiAgentReplayBuffer", "EpisodeReplayBuffer"),
    "use_huber": (False,),
    "l2_reg": (0,),
    "model/use_lstm": (False,),
    "model/vf_share_layers": (False,),
    "model/free_log_std": (True,),
    "model/conv_activation": ("relu",),
}
_SB3_ACTOR_CRITIC_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "normalize_actions": (True,),
    "clip_actions": (True, False),  # The actor's output is always within the bounds.
    "target_network_update_freq": (0, 1),
}
_SB3_DEFAULTS_BY_ALGORITHM: dict[str, dict[str, tuple[Any, ...]]] = {
    "PPO": {"normalize_actions": (False,)},
    "A2C": {"normalize_actions": (False,)},
    "DQN": {"normalize_actions": (True, False), "clip_actions": (True, False)},
    "SAC": _SB3_ACTOR_CRITIC_DEFAULTS,
    "TD3": {**_SB3_ACTOR_CRITIC_DEFAULTS, "smooth_target_policy": (True,)},
    "DDPG": {**_SB3_ACTOR_CRITIC_DEFAULTS, "smooth_target_policy": (False,)},
}
#: The parameters of a feature; the key that enables it; its value when disabled; its default.
_FEATURE_PARAMETERS = (
    ("kl_target", "kl_coeff", 0, 0.2),
    ("kl_target kl_coeff", "use_kl_loss", False, True),
    ("*prioritized_replay_* beta_annealing_fraction", "prioritized_replay", False, True),
    ("v_min v_max", "num_atoms", 1, 1),
    ("sigma0", "noisy", False, False),
    ("huber_threshold", "use_huber", False, False),
    ("model/lstm_* model/max_seq_len", "model/use_lstm", False, False),
    ("model/attention_*", "model/use_attention", False, False),
)


def is_rllib_only(key: str) -> bool:
    """Return whether the config key `key` matches one of `RLLIB_ONLY_PATTERNS`."""
    return _matches_any(key, RLLIB_ONLY_PATTERNS)


def is_inert(key: str) -> bool:
    """Return whether the config key `key`, or its group, never affects learning."""
    group = key.partition("/")[0]
    return _matches_any(key, _INERT_PATTERNS) or _matches_any(group, _INERT_PATTERNS)


def unify_model_group(key: str) -> str:
    """Return `key` with RLlib's newer group name, `model_config`, replaced by `model`."""
    if key.startswith("model_config/"):
        return key.replace("model_config/", "model/", 1)
    return key


def is_disabled_parameter(key: str, values: Mapping[str, Any]) -> bool:
    """Return whether `key` configures a feature that the flat config `values` leaves disabled."""
    unified_values = {unify_model_group(name): value for name, value in values.items()}
    for patterns, switch, disabled_value, default in _FEATURE_PARAMETERS:
        is_parameter = _matches_any(unify_model_group(key), patterns.split())
        if is_parameter and unified_values.get(switch, default) == disabled_value:
            return True
    return False


def is_common_default(key: str, value: Any) -> bool:
    """Return whether both back ends behave as `value` of `key` specifies without being told."""
    return _is_unset(value) or value in _COMMON_DEFAULTS.get(unify_model_group(key), ())


def is_sb3_default(algorithm: str, key: str, value: Any) -> bool:
    """Return whether SB3's `algorithm` always behaves as `value` of `key` specifies."""
    defaults = _SB3_DEFAULTS | _SB3_DEFAULTS_BY_ALGORITHM[algorithm]
    return _is_unset(value) or value in defaults.get(unify_model_group(key), ())


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, dict) and not value)


def _matches_any(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
