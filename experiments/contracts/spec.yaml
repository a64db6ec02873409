# Try --set config.batch_size=0.5, or misspell a key: the trial fails before it loads any data.
contracts:
  run: train.py:Classifier
  config:
    lr: {grid_search: [0.1, 1]}
    batch_size: 32
  stop: {training_iteration: 10}
  metric: accuracy
  mode: max
  pass_criteria: {accuracy: 0.85}
