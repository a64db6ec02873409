# The budget is ten full trainings. `auto` spends it on short evaluations of about fifty networks,
# pauses each, and trains the most promising to the end.
auto:
  run: train.py:train
  config:
    width: {lograndint: [8, 129]}
    alpha: {loguniform: [1e-6, 10]}
    optimiser:
      choice:
        - {solver: adam, learning_rate_init: {loguniform: [1e-5, 1]}}
        - {solver: sgd, learning_rate_init: {loguniform: [1e-4, 1]}, momentum: {uniform: [0, 0.99]}}
  search_alg: auto
  iteration_budget: 200
  stop: {training_iteration: 20}
  metric: accuracy
  mode: max
  seed: 0
  keep_checkpoints_num: 1
  pass_criteria: {accuracy: 0.95}
