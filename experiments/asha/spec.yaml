# Trains 40 networks. At epochs 1, 3 and 9, only the best third continue.
asha:
  run: train.py:train
  config:
    lr: {loguniform: [1e-5, 1]}
    alpha: {loguniform: [1e-6, 10]}
    width: {choice: [8, 32, 128]}
  num_samples: 40
  seed: 0
  stop: {training_iteration: 27}
  metric: accuracy
  mode: max
  scheduler: {type: asha, reduction_factor: 3}
  pass_criteria: {accuracy: 0.95}
