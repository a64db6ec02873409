# Run it with: tunecli run spec.yaml
starter:
  run: train.py:train           # a function or class, relative to this file
  config:
    lr: {loguniform: [1e-3, 1]} # sampled for each trial
    momentum: {grid_search: [0, 0.9]}
  num_samples: 4                # four samples of each grid value: 8 trials
  stop: {training_iteration: 30}
  metric: loss
  mode: min
