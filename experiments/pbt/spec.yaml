# Every network starts with a learning rate that is far too small. PBT finds a better schedule.
pbt:
  run: train.py:Digits
  config:
    lr: {loguniform: [1e-4, 1e-3]}
  num_samples: 8
  seed: 0
  stop: {training_iteration: 28}
  metric: accuracy
  mode: max
  keep_checkpoints_num: 1
  checkpoint_at_end: true
  scheduler:
    type: pbt
    time_attr: training_iteration
    perturbation_interval: 4
    synch: true
    quantile_fraction: 0.5
    perturbation_factors: [3, 0.5]
    hyperparam_mutations:
      lr: {loguniform: [1e-4, 1]}
      batch_size: [16, 32, 64, 128]   # Not in the config, so drawn from here at the start.
  pass_criteria: {accuracy: 0.9}
