cartpole-ppo:
  run: PPO
  env: CartPole-v1
  config:
    lr: {grid_search: [1e-3, 3e-3]}
    num_envs_per_worker: 8
    train_batch_size: 1024
    sgd_minibatch_size: 256
    metrics_smoothing_episodes: 20
  stop: {episode_reward_mean: 150, timesteps_total: 50000}
  metric: episode_reward_mean
  mode: max
  pass_criteria: {episode_reward_mean: 150}  # Acting at random scores about 22.
  export_formats: [model]
