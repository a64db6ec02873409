cartpole-a2c:
  run: A2C
  env: CartPole-v1
  config:
    lr: 2e-3
    num_envs_per_worker: 16
    rollout_fragment_length: 10
    metrics_smoothing_episodes: 20
  stop: {episode_reward_mean: 150, timesteps_total: 200000}
  metric: episode_reward_mean
  mode: max
  pass_criteria: {episode_reward_mean: 150}  # Acting at random scores about 22.
