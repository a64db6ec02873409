# Two PPO policies play game.py. How well do they coordinate, given what the second one observes?
doors:
  run: PPO
  env: game.py:Doors
  config:
    env_config:
      column_sees: {grid_search: [nothing, own_reward, partner_action, prize]}
    lr: 1e-2
    gamma: 0.5
    train_batch_size: 480
    minibatch_size: 240
    num_epochs: 4
    num_envs_per_env_runner: 8
    model_config: {fcnet_hiddens: [16]}
  repeats: 5
  stop: {training_iteration: 8}
  metric: custom_metrics/coordination_mean
  mode: max
