cartpole:
  run: agent.py:Agent
  env: CartPole-v1
  config:
    noise: {grid_search: [0.05, 0.5]}
    elite_share: {grid_search: [0.2, 0.5, 0.8]}
  stop: {episode_reward_mean: 450, timesteps_total: 60_000}
  metric: episode_reward_mean
  mode: max
  checkpoint_at_end: true
