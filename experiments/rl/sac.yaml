pendulum-sac:
  run: SAC
  env: Pendulum-v1
  config:
    lr: 3e-3
    gamma: 0.95
    n_step: 3
    tau: 0.05
    num_envs_per_worker: 5
    train_batch_size: 128
    learning_starts: 1000
    model: {fcnet_hiddens: [64, 64]}
    metrics_smoothing_episodes: 10
  stop: {episode_reward_mean: -350, timesteps_total: 30000}
  metric: episode_reward_mean
  mode: max
  pass_criteria: {episode_reward_mean: -350}  # Acting at random scores about -1,250.
