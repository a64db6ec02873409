cartpole-dqn:
  run: DQN
  env: CartPole-v1
  config:
    lr: 2e-3
    n_step: 3
    num_envs_per_worker: 4
    rollout_fragment_length: 1
    train_batch_size: 64
    target_network_update_freq: 250
    exploration_config: {epsilon_timesteps: 4000}
    model: {fcnet_hiddens: [64, 64]}
    metrics_smoothing_episodes: 20
  stop: {episode_reward_mean: 150, timesteps_total: 80000}
  metric: episode_reward_mean
  mode: max
  pass_criteria: {episode_reward_mean: 150}  # Acting at random scores about 22.
