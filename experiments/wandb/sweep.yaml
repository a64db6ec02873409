# A W&B sweep file, unchanged: tunecli run experiments/wandb/sweep.yaml
program: train.py
method: bayes
run_cap: 16
metric:
  name: val_accuracy
  goal: maximize
early_terminate:
  type: hyperband
  min_iter: 3
parameters:
  epochs:
    value: 12
  learning_rate:
    distribution: log_uniform_values
    min: 1e-4
    max: 1e-1
  width:
    distribution: q_uniform
    min: 16
    max: 128
    q: 16
