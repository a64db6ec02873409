digits:
  run: train.py:train
  config:
    learning_rate: {loguniform: [1e-4, 1e-1]}
    hidden: {choice: [16, 32, 64]}
    alpha: {loguniform: [1e-6, 1e-1]}
  num_samples: 12
  seed: 0
  stop: {training_iteration: 15}
  metric: accuracy
  mode: max
  pass_criteria: {accuracy: 0.95}
